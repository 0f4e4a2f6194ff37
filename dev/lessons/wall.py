"""Runs wall.c for naive attention and FlashAttention, and plots memory and time against length."""

import math
import subprocess
import sys
from pathlib import Path

from figures import figure, label_powers_of_two, save

NAMES = {"naive": "naive attention", "flash": "FlashAttention"}


def main(program: str, picture: str, *patience: str) -> None:
    canvas, (memory, time) = figure(2)
    checksums: dict[float, float] = {}
    for kind, name in NAMES.items():
        output = subprocess.check_output([program, kind, *patience], text=True)
        device, *lines = output.splitlines()
        rows = [[float(word) for word in line.split()] for line in lines]
        print(f"{name} on {device}\n{'tokens':>10}{'MiB':>10}{'seconds':>10}")
        for tokens, size, seconds, checksum in rows:
            print(f"{tokens:10.0f}{size / 2**20:10.1f}{seconds:10.4f}")
            if not math.isclose(checksums.setdefault(tokens, checksum), checksum, rel_tol=5e-3):
                sys.exit(f"error: the two kinds of attention disagree at {tokens:.0f} tokens")
        lengths = [row[0] for row in rows]
        memory.loglog(lengths, [row[1] / 2**20 for row in rows], "o-", label=name)
        time.loglog(lengths, [row[2] for row in rows], "o-", label=name)
    memory.set(title="Memory: T² against T", ylabel="MiB")
    time.set(title="Time: T² for both", ylabel="seconds")
    for axes in (memory, time):
        label_powers_of_two(axes, "tokens, T")
    memory.legend()
    save(canvas, Path(picture))


if __name__ == "__main__":
    main(*sys.argv[1:])
