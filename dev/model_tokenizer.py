"""A model's tokenizer, chat template and stop token, from an import to an export."""

import json
from pathlib import Path
from typing import Any

from notes import Problem
from pretrained import find_file
from template import ChatTemplate
from vocabulary import BYTES, GENERIC_CLASS, Vocabulary, load, recorded
from weights import Settings

TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"
SAMPLE = " In 2024, they'd paid $1,234.50  (ÉTÉ, e\u0301te\u0301)\n\n\tif x==y:\r\n漢字 🙂 "
# For some kinds of model, AutoTokenizer overrides the class in the tokenizer's config, unless that
# config also names a module. It imports the module only under trust_remote_code=True.
MODULE, MODULE_TEXT = "tokenization_generic", f"from transformers import {GENERIC_CLASS}\n"


def imported_record(source: str, given: str | None) -> Settings:
    """What an import records of the model's tokenizer, or of the one that was given."""
    if not given and not any(find_file(source, name) for name in TOKENIZER_FILES):
        print("note: the model has no tokenizer, so the file records none and takes any shards")
        return {}
    vocabulary, plain_bytes = Vocabulary(given or source), Vocabulary(BYTES)
    if vocabulary.size == 256 and vocabulary.token_bytes() == plain_bytes.token_bytes():
        record = plain_bytes.record()
        if vocabulary.chat_template:
            record["tokenizer_template"] = json.dumps(vocabulary.chat_template)
    else:
        record = vocabulary.record()
    if "tokenizer_config" in record:  # shards replace that key, but not this one
        record["hf_tokenizer_config"] = record["tokenizer_config"]
    return record | {"hf_eot": record.get("tokenizer_eot", "")}


def find_tokenizer(settings: Settings, given: str | None) -> Vocabulary | None:
    """The tokenizer, template and EOT that training used. A file that does not hold its tokenizer
    takes the copy beside the shards, or else the recorded name."""
    name = settings.get("tokenizer_name", "")
    beside = Path(settings.get("tokenizer_file", "/nowhere/file")).with_name("tokenizer")
    eot = settings.get("tokenizer_eos", settings.get("tokenizer_eot"))
    eot_id = int(eot) if eot else None
    if not given and not name:
        return None
    if "tokenizer_json" in settings and not given:
        vocabulary = recorded(settings, eot_id)
    elif given:
        vocabulary = first_match(settings, [given], eot_id)
    else:
        places = [str(beside), name] if beside.is_dir() else [name]
        vocabulary = first_match(settings, places, eot_id)

    if "tokenizer_template" in settings:
        vocabulary.use_chat_template(json.loads(settings["tokenizer_template"]))
    elif template := template_beside_shards(beside):
        vocabulary.use_chat_template(template)
    return vocabulary


def first_match(settings: Settings, places: list[str], eot: int | None) -> Vocabulary:
    for place in places:
        try:
            vocabulary = Vocabulary(place, eot)
        except Problem as problem:
            raise Problem(f"{problem}; name a copy of it with --tokenizer") from problem
        if vocabulary.hash == settings.get("tokenizer_hash", vocabulary.hash):
            return vocabulary
    raise Problem(
        f"the model is for the tokenizer '{settings['tokenizer_name']}', and '{places[-1]}' differs"
    )


def template_beside_shards(tokenizer: Path) -> str | None:
    """Shards whose record has no tokenizer in it keep their template only in this folder."""
    path, record = tokenizer / "chat_template.jinja", tokenizer.with_name("shards.json")
    if (
        path.exists()
        and record.exists()
        and "tokenizer_json" not in json.loads(record.read_bytes())
    ):
        return path.read_text("utf-8")
    return None


def stop_token(vocabulary: Vocabulary) -> int:
    """The token that ends an answer in a chat, or else a document."""
    end_of_turn = ChatTemplate(vocabulary).end_of_turn() if vocabulary.chat_template else None
    return vocabulary.eot if end_of_turn is None else end_of_turn


def behaviour(tokenizer: Any) -> Any:
    """What two tokenizers must agree on."""
    text = SAMPLE + "".join(token.content for token in tokenizer.added_tokens_decoder.values())
    backend = getattr(tokenizer, "backend_tokenizer", None)
    steps = [backend.normalizer, backend.pre_tokenizer] if backend else []
    ids = [tokenizer(part, verbose=False)["input_ids"] for part in (text, text.strip())]
    return ids, len(tokenizer), [step and step.__getstate__() for step in steps]


def export_tokenizer(vocabulary: Vocabulary, folder: Path, length: int) -> None:
    """The folder must have the model's config. `AutoTokenizer` may rebuild a tokenizer by the rules
    of its class or of its model, so this loads it again, and keeps a config that is right."""
    config = vocabulary.save(folder, length)
    expected = behaviour(vocabulary.as_transformers())
    generic = config | {"tokenizer_class": GENERIC_CLASS}
    pinned = generic | {"auto_map": {"AutoTokenizer": [None, f"{MODULE}.{GENERIC_CLASS}"]}}
    own = config | {"tokenizer_class": vocabulary.own_class or config["tokenizer_class"]}
    for candidate in (own, generic, pinned):
        (folder / "tokenizer_config.json").write_text(json.dumps(candidate, indent=2) + "\n")
        try:
            if behaviour(load(str(folder))) != expected:
                continue
        except Problem:
            continue
        if candidate is pinned:
            (folder / f"{MODULE}.py").write_text(MODULE_TEXT)
        return
    raise Problem(f"AutoTokenizer would not give this model the ids of '{vocabulary.name}'")
