"""Continues a text prompt with any model. Other flags, such as -g, are the trainer's."""

import argparse
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import weights  # noqa: F401  # first: it says what to do if a package is missing

# isort: split
from convert import open_model
from encoder import Encoder
from model_tokenizer import stop_token
from notes import Problem, printable
from rows import Conversation
from runs import add_trainer_flag, launcher
from shards import SHARD_32, ShardWriter
from template import ChatTemplate
from vocabulary import Vocabulary


def encode_chat(prompt: str, vocabulary: Vocabulary) -> list[int]:
    """As data/prepare.py would, so a special token in the user's turn is text."""
    if not vocabulary.chat_template:
        raise Problem("--chat needs the model's chat template, and there is none")
    template = ChatTemplate(vocabulary)
    chat = Conversation([{"role": "user", "content": prompt}], [], {})
    template.protect(chat, as_text=True, where="the prompt")
    try:
        text = template.render(chat.messages, {}, prompt=True)
    except Problem as problem:
        raise Problem(f"the prompt {problem}") from problem
    return Encoder(vocabulary, special_as_text=True).encode_span(text)


def encode(prompt: str, vocabulary: Vocabulary, chat: bool) -> list[int]:
    ids = encode_chat(prompt, vocabulary) if chat else vocabulary.encode([prompt])[0]
    start = [vocabulary.document_start]
    needs_bos = not chat and vocabulary.adds_bos and ids[:1] != start
    return start + ids if needs_bos or not ids else ids


def sample(args: argparse.Namespace, flags: list[str], folder: Path) -> int:
    model, vocabulary = open_model(args.model, args.tokenizer, folder)
    prompt = sys.stdin.buffer.read().decode("utf-8-sig") if args.prompt == "-" else args.prompt
    writer = ShardWriter(folder / "prompt", 1 << 30, 0)
    writer.write(encode(prompt.replace("\r\n", "\n"), vocabulary, args.chat), SHARD_32)
    writer.close()
    vocabulary.write_table(folder / "tokenizer.bin")
    files = [f"--prompt-file={folder}/prompt_000000.bin", f"--tokenizer={folder}/tokenizer.bin"]
    stop = [f"--stop-token={stop_token(vocabulary)}"] if args.chat else []
    command = [*launcher(args.ranks), args.trainer, "-e", str(model)]
    return subprocess.call([*command, *files, *stop, *flags])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="weights, a run's folder, or a Hugging Face name or folder")
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument("--chat", action="store_true", help="make it a user's turn")
    parser.add_argument("--tokenizer", help="[the model's own]")
    parser.add_argument("--ranks", type=int, default=1, help="for the trainer's --cp and --tp [1]")
    add_trainer_flag(parser)
    args, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        return sample(args, flags, Path(folder))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Problem, OSError, UnicodeError) as problem:
        sys.exit(f"error: {printable(problem)}")
    except KeyboardInterrupt:
        sys.exit(130)
