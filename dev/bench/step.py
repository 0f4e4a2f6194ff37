"""Times a training step beside PyTorch's, one after the other on the same cores or GPU."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHAPE_FLAGS = "layers", "channels", "heads", "vocab"
MODELS = {"tiny": (2, 128, 2, 256), "d12": (12, 768, 12, 50257)}


def run(command: list[str]) -> tuple[str, float]:
    """Returns a program's output and its peak resident memory in MiB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"error: this failed: {' '.join(command)}")
    return output, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def time_ours(text: Path, args: argparse.Namespace, precision: str) -> tuple[float, float]:
    run(["make", "-C", str(ROOT), f"DEVICE={args.device}", f"PRECISION={precision}", "programs"])
    out = text.with_name(precision)
    program = ROOT / f"build/{args.device}-{precision}/train_gpt_cp"
    shape = [f"--{name}={value}" for name, value in zip(SHAPE_FLAGS, MODELS[args.model])]
    flags = [*shape, "-i", text, "-t", args.tokens, "-x", args.steps, "-o", out]
    _, resident = run([str(word) for word in [program, *flags]])
    steps = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    memory = resident if args.device == "cpu" else steps[-1]["peak_bytes"] / 2**20
    return min(step["seconds"] for step in steps), memory


def time_peer(text: Path, args: argparse.Namespace, precision: str) -> tuple[float, float]:
    script = Path(__file__).with_name("torch_step.py")
    words = [script, text, args.device, precision, args.tokens, args.steps, *MODELS[args.model]]
    output, resident = run([args.python, *map(str, words)])
    result = json.loads(output.splitlines()[-1])
    return min(result["seconds"]), result["gpu_bytes"] / 2**20 or resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", choices=list(MODELS), default="tiny")
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--steps", type=int, default=1, help="the fastest counts")
    parser.add_argument("--precision", nargs="+", choices=["bf16", "fp32"], default=["bf16"])
    parser.add_argument("--python", default=sys.executable, help="one with torch and transformers")
    args = parser.parse_args()
    if subprocess.run([args.python, "-c", "import torch, transformers"]).returncode != 0:
        sys.exit(
            f"error: {args.python} lacks the peer; `pip install torch transformers`, "
            "or name another Python: make bench ARGS='--python PATH'"
        )

    print(
        f"{args.model + ' at ' + str(args.tokens):<20}{'seconds':>10}{'peak MiB':>10}", flush=True
    )
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text.txt"
        text.write_bytes(bytes(random.Random(0).choices(range(32, 127), k=args.tokens + 1)))
        for precision in args.precision:
            ours = time_ours(text, args, precision)
            print(f"{'ours ' + precision:<20}{ours[0]:>10.3f}{ours[1]:>10.0f}", flush=True)
            peer = time_peer(text, args, precision)
            print(
                f"{'PyTorch ' + precision:<20}{peer[0]:>10.3f}{peer[1]:>10.0f}"
                f"   {peer[0] / ours[0]:.2f}x the time, {peer[1] / ours[1]:.2f}x the memory",
                flush=True,
            )


if __name__ == "__main__":
    main()
