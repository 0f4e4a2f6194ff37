"""Dry runs of the published shapes at long context, with no Parallel or Memory flag."""

import re

import pytest
from gpusim_basics import train
from gpusim_cluster import read_totals
from gpusim_offload import read_moves
from harness import sample_text
from test_plan import plans

PCIE_RATE = 25e9


def dry_run(tmp, note, gpu, ranks, model, tokens, options=""):
    """Returns the plan of the layout that the trainer chose, which must match the run."""
    text = sample_text(tmp, tokens + 1)
    flags = model, "-t", tokens, "-d", tokens, "-x 1 -o none --host-memory 4000 -i", text
    options = f"--dry --counters --gpu {gpu} {options}"
    result = train(options, *flags, ranks=ranks, timeout=3000).succeeds()
    layout = re.search(r"\nlayout +(.*-r \d(?: --offload \w+)?)", result.out)[1]
    plan = plans(*flags, "--plan", ranks, "--gpu", gpu)[layout]
    peak = max(read_totals(result, gpu)["peak_bytes"] for gpu in range(ranks))
    assert "step    1/1" in result.out and abs((plan.memory + plan.nccl) / peak - 1) < 0.01
    note(f"{layout}: {peak / 2**30:.1f} GiB, and {plan.host / 2**30:.1f} GiB on the host")
    return plan


@pytest.mark.parametrize("gpu, model", [("rtx3060", "qwen3-0.6b"), ("rtx4090", "llama3.2-3b")])
def test_a_consumer_gpu_at_128k(tmp, note, gpu, model):
    plan = dry_run(tmp, note, gpu, 1, f"-e {model}", 128 << 10, f"--log '{tmp}/log'")
    moves = read_moves(tmp / "log.0", until_the_end=True)
    exposed = sum(int(name.split()[2]) for name, overlaps in moves if not overlaps)
    share = exposed / PCIE_RATE / plan.seconds
    assert 0 < share < 0.05
    note(f"{exposed / 1e9:.1f} GB cannot overlap, which is {share:.2%} of {plan.seconds:.0f} s")


@pytest.mark.parametrize(
    "ranks, model, tokens",
    [
        (1, "-e llama3-8b", 512 << 10),
        (8, "-e qwen3-8b", 1 << 20),
        (8, "-e qwen3-8b --gpu-memory 40", 1 << 20),
        (8, "-e llama3-8b", 3 << 20),
        (8, "-e llama3-8b", 4 << 20),
    ],
)
def test_h100s(tmp, note, ranks, model, tokens):
    dry_run(tmp, note, "h100", ranks, model, tokens)
