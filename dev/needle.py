"""Measures how often a model recalls a passkey that is hidden in text, by length and depth.

A passkey counts only if each of its tokens is the likeliest one, so that greedy sampling would give
it. Other flags, such as --cp and --window, are the trainer's.
"""

import argparse
import json
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import weights  # noqa: F401  # first: it says what to do if a package is missing

# isort: split
import numpy as np
from convert import open_model
from figures import figure, short
from notes import Problem, printable
from runs import ROOT, add_trainer_flag, count, launcher, log_path, read_log
from shards import FIRST, MASKED, NOT_PREDICTED, ShardWriter
from staging import staged
from vocabulary import BYTES, Vocabulary

# What is hidden, and what ends the sequence. A model of bytes has to learn the task from sequences
# of 16 tokens, so it gets a marker. A pretrained model gets words.
MARKER = "#{}", "#{}"
SENTENCES = "\nThe secret passkey is {}.\n", "\nAs was said above, the secret passkey is {}"
DEFAULT_TEXT = ROOT / "data/sample.txt"


class Haystack:
    """Makes sequences whose only targets are the five digits of their passkey."""

    def __init__(self, path: Path, vocabulary: Vocabulary, seed: int):
        try:
            text = re.sub(r"[\d#]", "", path.read_text("utf-8-sig"))
        except UnicodeError as error:
            raise Problem(f"{path} is not UTF-8 text: {error}") from error
        if "\0" in text or not text.strip():
            raise Problem(f"{path} must be UTF-8 text, with more in it than digits")
        self.tokens = np.array(vocabulary.encode([text], special_as_text=True)[0], np.uint32)
        self.vocabulary, self.random = vocabulary, random.Random(seed)
        self.needle, self.question = MARKER if vocabulary.hash == BYTES else SENTENCES

    def sequence(self, length: int, depth: float) -> Any:
        key = "".join(self.random.sample("0123456789", 5))
        texts = (
            self.needle.format(key),
            self.question.format(key),
            self.question.format("").rstrip(),
        )
        needle, answered, asked = self.vocabulary.encode(list(texts))
        start = [self.vocabulary.document_start] if self.vocabulary.adds_bos else []
        room = length - len(start) - len(needle) - len(answered)
        if room < 0:
            raise Problem(f"a length of {length} is too short: a passkey needs {length - room}")
        offset, before = self.random.randrange(len(self.tokens)), round(depth * room)
        text = self.tokens.take(offset + np.arange(room), mode="wrap")
        ids = np.concatenate([start, text[:before], needle, text[before:], answered])
        ids = ids.astype(np.uint32)
        ids[: length - len(answered) + len(asked)] |= NOT_PREDICTED
        ids[0] |= FIRST
        return ids

    def write(self, prefix: Path, length: int, depths: Iterable[float]) -> Path:
        """Writes a masked shard with one sequence for each depth."""
        writer = ShardWriter(prefix, 1 << 30, length)
        for depth in depths:
            writer.write(self.sequence(length, depth), MASKED)
        writer.close()
        return Path(f"{prefix}_000000.bin")


def evaluate(command: list[str], shard: Path, length: int) -> dict[str, Any]:
    """Returns the validation's line of the log."""
    with tempfile.TemporaryDirectory(dir=shard.parent) as out:
        data = ["--eval", "--doc-mask", "-j", str(shard), "-t", str(length), "-o", out]
        if subprocess.call([*command, *data], stdout=subprocess.DEVNULL) != 0:
            raise Problem(f"the trainer failed at a length of {length}: {shlex.join(command)}")
        return read_log(log_path(Path(out)))[-1]


def draw(result: dict[str, Any], path: Path) -> None:
    canvas, (axes,) = figure(1, height=2.6)
    shares = np.array([cell["accuracy"] for cell in result["cells"]])
    grid = shares.reshape(len(result["lengths"]), -1).T
    axes.imshow(grid, cmap="RdYlBu", vmin=-0.15, vmax=1.15, aspect="auto")
    for (row, column), share in np.ndenumerate(grid):
        colour = "white" if abs(share - 0.5) > 0.4 else "black"
        axes.text(column, row, f"{share:.0%}", ha="center", va="center", color=colour)
    axes.set_xticks(range(grid.shape[1]), map(short, result["lengths"]))
    axes.set_yticks(range(grid.shape[0]), [f"{depth:.0%}" for depth in result["depths"]])
    axes.set(xlabel="Sequence length, in tokens", ylabel="Depth of the passkey")
    axes.set_title(f"Passkeys recalled, of {result['keys']} in each cell")
    canvas.savefig(path, dpi=100, metadata={"Software": None})


def measure(args: argparse.Namespace, flags: list[str], folder: Path) -> dict[str, Any]:
    model, vocabulary = open_model(args.weights, args.tokenizer, folder)
    command = [*launcher(args.ranks), args.trainer, "-e", str(model), *flags]
    haystack = Haystack(args.text, vocabulary, args.seed)
    depths = np.linspace(0, 1, args.depths).tolist()
    print(f"hiding {haystack.needle!r} in {args.text}, and asking {haystack.question!r}")
    if len(haystack.tokens) < max(args.lengths):
        print(f"note: the text has {len(haystack.tokens):,} tokens, so it is repeated")
    print("length" + "".join(f"{depth:7.0%}" for depth in depths) + "    all")
    cells: list[dict[str, Any]] = []
    for length in args.lengths:
        for depth in depths:
            shards = (haystack.write(folder / "key", length, [depth]) for _ in range(args.keys))
            lines = [evaluate(command, shard, length) for shard in shards]
            accuracy = sum(line["val_accuracy"] == 1 for line in lines) / args.keys
            cells.append({"length": length, "depth": depth, "accuracy": accuracy})
        row = [cell["accuracy"] for cell in cells[-len(depths) :]]
        shares = "".join(f"{share:7.0%}" for share in [*row, np.mean(row)])
        print(f"{short(length):>6}{shares}", flush=True)
    method = {"weights": args.weights, "flags": flags, "text": str(args.text), "seed": args.seed}
    return method | {"keys": args.keys, "lengths": args.lengths, "depths": depths, "cells": cells}


def check_replaceable(folder: Path) -> None:
    """The two files may replace only those of an earlier measurement."""
    try:
        earlier = json.loads((folder / "needle.json").read_bytes())
        is_ours = {"weights", "keys", "lengths", "depths", "cells"} <= earlier.keys()
    except (OSError, ValueError, AttributeError):
        is_ours = False
    for path in (folder / "needle.json", folder / "needle.png"):
        if path.exists() and not is_ours:
            raise Problem(
                f"{path} is there already, and is not from this tool; choose another --out"
            )


def counts(text: str) -> list[int]:
    return sorted(set(map(count, text.split(","))))


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("weights", help="weights, a run's folder, or a Hugging Face name or folder")
    parser.add_argument("--lengths", type=counts, required=True, help="such as 4K,32K,128K")
    parser.add_argument("--out", type=Path, required=True, help="for needle.json and needle.png")
    parser.add_argument("--depths", type=count, default=5, help="evenly spaced, from the start [5]")
    parser.add_argument("--keys", type=count, default=4, help="for each length and depth [4]")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="[data/sample.txt]")
    parser.add_argument("--seed", type=int, default=0, help="[0]")
    parser.add_argument("--tokenizer", help="[the model's own]")
    parser.add_argument(
        "--ranks", type=count, default=1, help="for the trainer's --cp and --tp [1]"
    )
    add_trainer_flag(parser)
    args, flags = parser.parse_known_args(words)
    args.out.mkdir(parents=True, exist_ok=True)  # now, and not after a long measurement
    check_replaceable(args.out)
    with tempfile.TemporaryDirectory() as folder:
        result = measure(args, flags, Path(folder))
    with staged(args.out) as partial:
        (partial / "needle.json").write_text(json.dumps(result, indent=1) + "\n")
        draw(result, partial / "needle.png")
    print(f"wrote {args.out / 'needle.json'} and {args.out / 'needle.png'}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main(sys.argv[1:])
    except (Problem, OSError) as problem:
        sys.exit(f"error: {printable(problem)}")
    except KeyboardInterrupt:
        sys.exit(130)
