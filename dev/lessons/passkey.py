"""Teaches `tiny` to recall a passkey, at longer and longer contexts, and tests it up to 128K."""

import argparse
import json
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import needle
from runs import ROOT, count, launcher, log_path, read_log
from vocabulary import BYTES, Vocabulary

# The first layer sees four tokens and has RoPE, so it can tell each digit what came before it. The
# second is global and has no positions. It finds a digit by that content, which looks the same from
# any distance. With a wider window, the first layer alone would solve the shortest stage, and the
# second would never learn to look.
MODEL = "--layer-pattern SN --window 4"

# A sequence has only five targets, so the task is learned where sequences are short and cheap. The
# longer stages only sharpen attention, against more and more keys. The last shows a real step at
# 128K, which the ranks share. The model finds the passkey at that length before it, too.
STAGES = [
    # length, sequences in a step, steps, learning rate
    (16, 64, 1000, 3e-3),
    (24, 32, 600, 2e-3),
    (32, 32, 600, 2e-3),
    (64, 32, 400, 2e-3),
    (256, 16, 300, 1e-3),
    (1024, 4, 200, 5e-4),
    (4096, 2, 40, 3e-4),
    (131072, 1, 1, 2e-5),
]


def random_depth(draw: random.Random, length: int) -> float:
    """A quarter of the passkeys are near the question, where even depths would seldom put one.

    Right before the question is the hardest place to copy from, so the later stages favour it. The
    first stages must not, or the model may never learn to find a passkey that is further back.
    """
    if draw.random() >= 0.25:
        return draw.random()
    distance: float = length ** (draw.random() ** (2 if length >= 256 else 1)) - 1
    return 1 - distance / length


def train(trainer: str, ranks: int, out: Path, seed: int = 0) -> str:
    """Returns the last stage's folder. Stages that are already in `out` are not repeated."""
    vocabulary = Vocabulary(BYTES)
    record, record_path = json.dumps(vocabulary.record()), out / "shards.json"
    if record_path.exists() and record_path.read_text() != record:
        sys.exit(f"error: {record_path} is for other shards; choose another --out")
    record_path.write_text(record)
    model = "tiny"
    for stage, (length, sequences, steps, rate) in enumerate(STAGES, 1):
        start, run = time.monotonic(), out / f"stage_{stage}"
        haystack = needle.Haystack(needle.DEFAULT_TEXT, vocabulary, seed=100 * seed + stage)
        depths = [random_depth(haystack.random, length) for _ in range(sequences * steps)]
        shard = haystack.write(out / f"passkeys_{stage}", length, depths)
        cp = ranks if sequences < 4 else 1  # otherwise the ranks take different sequences
        batch = 1 if cp > 1 else -(-sequences // ranks)
        sizes = f"-t {length} -b {batch} -d {sequences * length} --cp {cp} -z 0 -r 0"
        schedule = f"-x {steps} -l {rate} -u {steps // 20} -c 0 --seed {seed}"
        command = [trainer, "-e", model, "-i", str(shard), "-o", str(run), "--resume"]
        command += shlex.split(f"{MODEL} {sizes} {schedule}")
        print(f"$ mpirun -np {ranks} {shlex.join(command)}", flush=True)
        if status := subprocess.call([*launcher(ranks), *command], stdout=subprocess.DEVNULL):
            sys.exit(status)
        losses, tenth = [line["loss"] for line in read_log(log_path(run))], -(-steps // 10)
        first, last = sum(losses[:tenth]) / tenth, sum(losses[-tenth:]) / tenth
        print(f"  the loss went from {first:.4f} to {last:.4f} in {time.monotonic() - start:.0f} s")
        model = str(run)
    return model


def ask(model: str, flags: list[str], path: Path) -> None:
    """Lets the model generate a passkey from the middle of 128K tokens."""
    haystack = needle.Haystack(needle.DEFAULT_TEXT, Vocabulary(BYTES), seed=0)
    text = bytes((haystack.sequence(STAGES[-1][0], 0.5) % 256).tolist())
    path.write_bytes(text[:-5])
    print(
        f"\nThe passkey in {path} is {text[-5:].decode()}. The model continues that text:",
        flush=True,
    )
    command = [
        sys.executable,
        str(ROOT / "dev/sample.py"),
        model,
        "-",
        "-g",
        "5",
        "--temperature=0",
    ]
    with path.open() as prompt:
        subprocess.run([*command, *flags], stdin=prompt, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer")
    parser.add_argument("--ranks", type=count, default=2, help="[2]")
    parser.add_argument("--out", type=Path, help="[a new folder in runs/]")
    parser.add_argument(
        "--seed", type=int, default=0, help="of the weights and the training data [0]"
    )
    args = parser.parse_args()
    (args.out or Path("runs")).mkdir(parents=True, exist_ok=True)
    out = args.out or Path(tempfile.mkdtemp(prefix="needle-", dir="runs"))
    print(f"If this is stopped, `make needle ARGS='--out {out}'` continues it.")
    model = train(args.trainer, args.ranks, out, args.seed)

    flags = ["--trainer", args.trainer, f"--ranks={args.ranks}", f"--cp={args.ranks}"]
    lengths = "--lengths=1K,2K,4K,8K,16K,32K,64K,128K"
    needle.main([model, *flags, lengths, "--keys=2", f"--out={out}"])
    ask(model, flags, out / "question.txt")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
