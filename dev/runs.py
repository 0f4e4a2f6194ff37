"""Runs the trainer for the tools, lessons, pictures and benchmarks, and reads what it wrote."""

import argparse
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
INSTALL = f"activate the tools' environment, or pip install -r {ROOT}/dev/requirements.txt"
EOT = 0

# Every way to split a sequence, by the name that the tables give it.
LAYOUTS = {
    "ring, contiguous": "--cp-layout contiguous",
    "ring, zigzag": "--cp-layout zigzag",
    "ring, striped": "--cp-layout striped",
    "Ulysses": "--cp-scheme ulysses",
    "Megatron, all-gather": "--cp-scheme megatron",
    "Megatron, p2p": "--cp-scheme megatron --cp-comm p2p",
    "balanced": "--cp-scheme balanced",
}


@dataclass
class Run:
    log: list[dict[str, Any]]
    spans: list[list[dict[str, Any]]]  # of each rank's trace, in order of their beginning
    resident_mib: float  # the peak of the largest process

    def named(self, name: str) -> list[list[dict[str, Any]]]:
        return [[span for span in spans if span["name"] == name] for spans in self.spans]


def add_trainer_flag(parser: argparse.ArgumentParser) -> None:
    def find(name: str) -> str:
        if not (path := shutil.which(name, path=f"{ROOT}:{os.environ['PATH']}:.")):
            sys.exit(f"error: there is no trainer {name}; run `make`, or name it with --trainer")
        return os.path.abspath(path)

    parser.add_argument("--trainer", type=find, default="train_gpt_cp", help="[train_gpt_cp]")


def count(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]*)([KM]?)", text.strip().upper())):
        raise argparse.ArgumentTypeError(f"'{text}' is not a count such as 20, 4K or 1M")
    return int(match[1]) * {"": 1, "K": 2**10, "M": 2**20}[match[2]]


def count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def launcher(ranks: int) -> list[str]:
    return [str(ROOT / "scripts/mpirun.sh"), str(ranks)] if ranks > 1 else []


def log_path(run: Path) -> Path:
    return run if run.is_file() else run / "log.jsonl"


def read_log(path: Path) -> list[dict[str, Any]]:
    try:
        # What follows the last line end is a line that a running job is still writing.
        lines = path.read_text("utf-8-sig").split("\n")[:-1]
        rows = [json.loads(line) for line in lines if line.strip()]
        if not all(isinstance(row, dict) and isinstance(row.get("step"), int) for row in rows):
            raise ValueError("a line has no step")
        return rows
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {path} as the log of a run with -o: {error}")


def measure(command: list[str]) -> tuple[str, float]:
    """Returns a program's output and its peak resident memory in MiB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"error: this failed: {shlex.join(command)}")
    return output, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def random_text(tokens: int, document: int = 0) -> bytes:
    """Letters, in documents of 1 to twice `document` tokens if that is given."""
    draw = random.Random(0)
    text = bytearray(draw.choices(range(97, 123), k=tokens + 1))
    if document:
        start = draw.randint(1, 2 * document)
        while start < tokens:
            text[start] = EOT
            start += draw.randint(1, 2 * document)
    return bytes(text)


def train(trainer: str, flags: str, text: bytes, ranks: int = 1) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text").write_bytes(text)
        files = ["-i", f"{folder}/text", "-o", name, "--trace", f"{folder}/trace"]
        _, resident = measure([*launcher(ranks), trainer, *shlex.split(flags), *files])
        events = json.loads((folder / "trace").read_text())
        return Run(
            read_log(log_path(folder)),
            [[e for e in events if e["ph"] == "X" and e["pid"] == r + 1] for r in range(ranks)],
            resident,
        )
