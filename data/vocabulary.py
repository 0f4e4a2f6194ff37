"""A tokenizer, and what our files record of it."""

import base64
import functools
import hashlib
import json
import re
import struct
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from notes import Problem, one_line, warn

BYTES = "bytes"
TABLE_MAGIC = 20240328
GENERIC_CLASS = "PreTrainedTokenizerFast"  # it takes tokenizer.json as it is
LARGEST_RECORD = 12 << 20  # a safetensors header of the trainer has room for 16 MiB


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")


def byte_alphabet() -> list[str]:
    """The character that byte-level BPE shows each byte as: itself, if that is printable."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    return [chr(byte if byte in plain else 256 + others.index(byte)) for byte in range(256)]


class Vocabulary:
    """`name` is "bytes", or a Hugging Face tokenizer's name, folder or tokenizer.json."""

    def __init__(self, name: str, eot: int | None = None, tokenizer: Any = None):
        self.name = str(Path(name).resolve()) if name != BYTES and Path(name).exists() else name
        self.tokenizer: Any = None
        self.own_class = ""  # if it was made from a record, the class that it had before
        self.size, self.hash, self.eot = 256, BYTES, eot or 0
        if name != BYTES:
            self.tokenizer = load(self.name) if tokenizer is None else tokenizer
            ids = self.tokenizer.get_vocab()
            self.size = max(ids.values()) + 1
            self.hash = hashlib.sha256(json.dumps(sorted(ids.items())).encode()).hexdigest()[:16]
            own = self.tokenizer.eos_token_id, self.tokenizer.sep_token_id, -1
            self.eot = next(token for token in (eot, *own) if token is not None)

    @property
    def chat_template(self) -> Any:
        return self.tokenizer.chat_template if self.tokenizer else None

    @property
    def model_length(self) -> int:
        """It is very large if the tokenizer does not say."""
        return int(self.tokenizer.model_max_length) if self.tokenizer else 1 << 62

    @functools.cached_property
    def added_tokens(self) -> dict[int, Any]:
        return dict(self.tokenizer.added_tokens_decoder) if self.hash != BYTES else {}

    @functools.cached_property
    def adds_bos(self) -> bool:
        """Whether the tokenizer puts a token before every text, as Llama's do."""
        plain = self.encode(["a"])[0]
        return self.hash != BYTES and self.tokenizer("a")["input_ids"][: len(plain)] != plain

    @functools.cached_property
    def document_start(self) -> int:
        return int(self.tokenizer("a")["input_ids"][0]) if self.adds_bos else self.eot

    @functools.cached_property
    def specials(self) -> re.Pattern[str]:
        """Matches the spelling of any special token."""
        return any_of(token.content for token in self.added_tokens.values() if token.special)

    def as_transformers(self) -> Any:
        """For bytes it is made only when it is needed, as importing the library takes seconds."""
        self.tokenizer = self.tokenizer or byte_tokenizer()
        return self.tokenizer

    def use_chat_template(self, template: Any) -> None:
        self.as_transformers().chat_template = template

    def record(self) -> dict[str, str]:
        """The keys of docs/reference.md, from which `recorded` makes this tokenizer again."""
        values = {"name": self.name, "hash": self.hash, "size": self.size}
        if self.eot != -1:
            values |= {"eot": self.eot, "eos": self.eot}
        if self.hash != BYTES and hasattr(self.tokenizer, "backend_tokenizer"):
            with tempfile.TemporaryDirectory() as folder:
                config = self.save(Path(folder)) | {"chat_template": self.chat_template}
            whole = zlib.compress(self.tokenizer.backend_tokenizer.to_str().encode())
            if len(text := base64.b64encode(whole).decode()) < LARGEST_RECORD:
                values |= {"config": json.dumps(config), "json": text}
        return {f"tokenizer_{key}": str(value) for key, value in values.items()}

    def check_ids(self, ids: Any, where: str) -> None:
        if len(ids) and (ids.min() < 0 or ids.max() >= self.size):
            raise Problem(
                f"{where} has ids from {ids.min()} to {ids.max()}, but {self.name} has {self.size}"
            )

    def encode(self, texts: list[str], special_as_text: bool = False) -> list[Any]:
        if self.hash == BYTES:
            return [list(text.encode()) for text in texts]
        options = {"add_special_tokens": False, "split_special_tokens": special_as_text}
        return list(self.tokenizer(texts, verbose=False, **options)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        if self.hash == BYTES:
            return bytes(ids).decode()
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def token_bytes(self) -> list[bytes]:
        if self.hash == BYTES:
            return [bytes([byte]) for byte in range(256)]
        # A token's space shows only behind another token.
        before = self.encode(["a"])[0]
        rows = [before] + [[*before, token] for token in range(self.size)]
        prefix, *texts = self.tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
        table = [text.removeprefix(prefix).encode() for text in texts]
        alphabet = {character: byte for byte, character in enumerate(byte_alphabet())}
        for spelling, token in self.tokenizer.get_vocab().items():
            if "\ufffd" in texts[token]:  # part of a character
                if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
                    table[token] = bytes.fromhex(spelling[3:5])
                elif set(spelling) <= set(alphabet):
                    table[token] = bytes(alphabet[character] for character in spelling)
        return table

    def write_table(self, path: Path) -> None:
        """llm.c's tokenizer file, which has room for 255 bytes a token."""
        header = struct.pack("<256i", TABLE_MAGIC, 2, self.size, self.eot, *[0] * 252)
        entries = (bytes([len(text[:255])]) + text[:255] for text in self.token_bytes())
        path.write_bytes(header + b"".join(entries))

    def save(self, folder: Path, length: int = 0) -> dict[str, Any]:
        """Saves it for a model of this length, if one is given. Returns the config."""
        tokenizer = self.as_transformers()
        tokenizer.model_max_length = length or tokenizer.model_max_length
        tokenizer.save_pretrained(folder)

        # Version 4 of transformers needs these in its own spelling, which version 5 reads too.
        path = folder / "tokenizer_config.json"
        config: dict[str, Any] = json.loads(path.read_text("utf-8"))
        if config["tokenizer_class"] == "TokenizersBackend":
            config["tokenizer_class"] = GENERIC_CLASS
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if config["tokenizer_class"] == "LlamaTokenizer":
            config["add_bos_token"] = self.adds_bos
        config["model_input_names"] = tokenizer.model_input_names
        config.pop("auto_map", None)  # that code was never run
        path.write_text(json.dumps(config, indent=2) + "\n")
        return config


def recorded(record: dict[str, str], eot: int | None) -> Vocabulary:
    """The tokenizer of a record, exactly. An imported model keeps its own special tokens."""
    import transformers

    try:
        config = json.loads(record.get("hf_tokenizer_config", record["tokenizer_config"]))
        whole = zlib.decompress(base64.b64decode(record["tokenizer_json"]))
        with tempfile.TemporaryDirectory() as folder:
            generic = config | {"tokenizer_class": GENERIC_CLASS}
            Path(folder, "tokenizer_config.json").write_text(json.dumps(generic))
            Path(folder, "tokenizer.json").write_bytes(whole)
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:
        raise Problem(
            f"the file's record of its tokenizer is damaged: {one_line(error)}"
        ) from error
    vocabulary = Vocabulary(record["tokenizer_name"], eot, tokenizer)
    vocabulary.own_class = config["tokenizer_class"]
    return vocabulary


def load(name: str) -> Any:
    import transformers

    try:
        if Path(name).is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise Problem(f"cannot load the tokenizer '{name}': {one_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # made up from a config.json alone
        raise Problem(f"cannot load the tokenizer '{name}': it has no vocabulary file")
    if GENERIC_CLASS not in str(tokenizer.init_kwargs.get("auto_map", GENERIC_CLASS)):
        warn(f"the tokenizer's own code is never run; {type(tokenizer).__name__} was used", name)
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    if model and getattr(model, "dropout", None):
        model.dropout = None
        warn("BPE dropout was turned off, because it makes the ids random", name)
    return tokenizer


def byte_tokenizer() -> Any:
    import tokenizers
    import transformers

    ids = {character: byte for byte, character in enumerate(byte_alphabet())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
