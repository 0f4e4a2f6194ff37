"""Times our causal attention beside PyTorch's, where this Python has it, in TFLOP/s.

As in the FlashAttention papers, a pair of query and key that the mask lets through counts
4 x head size FLOPs forward and 10 backward.
"""

import argparse
import importlib.util
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
Seconds = tuple[float, float]  # forward and backward


def time_ours(args: argparse.Namespace, heads: int, size: int, *extra: str) -> Seconds:
    program = f"build/{args.device}-{args.precision}/dev/bench/attention"
    make = ["make", "-s", f"DEVICE={args.device}", f"PRECISION={args.precision}", program]
    subprocess.run(make, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    command = [program, str(args.tokens), str(heads), str(size), *extra]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    forward, backward = map(float, re.findall(r"ward +(\S+) s", output))
    return forward, backward


def fastest(work: Callable[[], object], wait: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times[1:]) < 1:
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return min(times)


def time_peer(args: argparse.Namespace, heads: int, size: int, backend: str) -> Seconds:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    shape = 4, 1, args.tokens, heads, size
    *inputs, dout = torch.randn(shape, dtype=dtype, device=args.device).transpose(2, 3)
    q, k, v = (x.detach().requires_grad_() for x in inputs)
    wait = getattr(torch, args.device).synchronize
    attend = torch.nn.functional.scaled_dot_product_attention
    with sdpa_kernel(getattr(SDPBackend, backend)):
        out = attend(q, k, v, is_causal=True)
        return (
            fastest(lambda: attend(q, k, v, is_causal=True), wait),
            fastest(lambda: torch.autograd.grad(out, (q, k, v), dout, retain_graph=True), wait),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--channels", type=int, default=128, help="heads x head size")
    args = parser.parse_args()

    entries: list[tuple[str, Callable[..., Seconds], list[str]]] = [("ours", time_ours, [])]
    peers = {"PyTorch flash": "FLASH_ATTENTION"}
    if args.device == "cuda":
        entries.append(("ours, --atomic-dq", time_ours, ["atomic"]))
        peers["PyTorch cuDNN"] = "CUDNN_ATTENTION"
    if importlib.util.find_spec("torch"):
        entries += [(name, time_peer, [backend]) for name, backend in peers.items()]
    else:
        print("skipped: PyTorch, which this Python lacks")

    for size in (64, 128):
        heads = args.channels // size
        unit = args.tokens * (args.tokens + 1) / 2 * heads * size / 1e12
        print(f"{f'{args.tokens} x {heads} x {size}':<20}   forward  backward      both")
        for name, timer, extra in entries:
            try:
                forward, backward = timer(args, heads, size, *extra)
            except RuntimeError as refusal:
                print(f"{name:<20}skipped: {str(refusal).splitlines()[0]}")
                continue
            rates = 4 / forward, 10 / backward, 14 / (forward + backward)
            print(f"{name:<20}" + "".join(f"{rate * unit:>10.3f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
