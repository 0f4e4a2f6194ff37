"""Times a training step of `tiny` beside PyTorch's, one after the other on the same cores."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(command: list[str]) -> tuple[str, float]:
    """Returns a program's output and its peak resident memory in MiB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"error: this failed: {' '.join(command)}")
    return output, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def time_ours(text: Path, tokens: int, steps: int, precision: str) -> tuple[float, float]:
    make = ["make", "-C", str(ROOT), "DEVICE=cpu", f"PRECISION={precision}", "programs"]
    run(make)
    out = text.with_name(precision)
    program = ROOT / f"build/cpu-{precision}/train_gpt_cp"
    flags = ["-i", text, "-t", tokens, "-x", steps, "-o", out]
    _, memory = run([str(word) for word in [program, *flags]])
    lines = (out / "log.jsonl").read_text().splitlines()
    return min(json.loads(line)["seconds"] for line in lines), memory


def time_peer(
    python: str, text: Path, tokens: int, steps: int, precision: str
) -> tuple[float, float]:
    script = Path(__file__).with_name("torch_step.py")
    output, memory = run([python, str(script), str(text), str(tokens), str(steps), precision])
    return min(json.loads(output.splitlines()[-1])), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--steps", type=int, default=1, help="the fastest counts")
    parser.add_argument("--precision", nargs="+", choices=["bf16", "fp32"], default=["bf16"])
    parser.add_argument("--python", default=sys.executable, help="one with torch and transformers")
    args = parser.parse_args()
    probe = subprocess.run([args.python, "-c", "import torch, transformers"], capture_output=True)
    if probe.returncode != 0:
        sys.exit(
            f"error: {args.python} lacks the peer; `pip install torch transformers`, "
            "or name another Python: make bench ARGS='--python PATH'"
        )

    print(f"{'tiny at ' + str(args.tokens):<20}{'seconds':>10}{'peak MiB':>10}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text.txt"
        text.write_bytes(bytes(random.Random(0).choices(range(32, 127), k=args.tokens + 1)))
        for precision in args.precision:
            ours = time_ours(text, args.tokens, args.steps, precision)
            print(f"{'ours ' + precision:<20}{ours[0]:>10.2f}{ours[1]:>10.0f}", flush=True)
            peer = time_peer(args.python, text, args.tokens, args.steps, precision)
            print(
                f"{'PyTorch ' + precision:<20}{peer[0]:>10.2f}{peer[1]:>10.0f}"
                f"   {peer[0] / ours[0]:.2f}x the time, {peer[1] / ours[1]:.2f}x the memory",
                flush=True,
            )


if __name__ == "__main__":
    main()
