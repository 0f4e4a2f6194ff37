"""Dry runs of the launch recipes and of the largest runs, at their full size."""

import itertools
import re

import pytest
from gpusim_basics import train
from gpusim_cluster import read_totals
from gpusim_cuda import RECIPES, dry_run_recipe
from harness import sample_text
from test_plan import plans


@pytest.mark.parametrize("recipe, gpu", list(itertools.product(RECIPES, ["a100", "h100"])))
def test_dry_run(tmp, note, recipe, gpu):
    note(dry_run_recipe(tmp, recipe, gpu))


@pytest.mark.parametrize("model, tokens", [("-e d12", 6 << 20), ("-e llama3-8b", 128 << 10)])
def test_the_best_plan_fits_eight_h100s(tmp, note, model, tokens):
    flags = model, "-t", tokens, "-x 1 -i", sample_text(tmp, tokens + 1)
    layout, plan = next(iter(plans(*flags, "--plan 8 --gpu h100").items()))
    result = train("--dry --counters --gpu h100", *flags, layout, ranks=8, timeout=3000)
    peak = max(read_totals(result, gpu)["peak_bytes"] for gpu in range(8))
    assert abs((plan.memory + plan.nccl) / peak - 1) < 0.02
    note(f"{layout}: {peak >> 20} MiB, planned {plan.memory + plan.nccl >> 20}")


@pytest.mark.parametrize(
    "model, parameters",
    [
        ("-e qwen3-0.6b", "596M"),
        ("--arch qwen2 --layers 24 --channels 896 --heads 14 --kv-heads 2 --hidden 4864", "494M"),
    ],
)
def test_qwen_at_128k(tmp, note, model, parameters):
    """The shapes of Qwen3-0.6B and of Qwen2.5-0.5B, on one H100."""
    rope = "--rope-theta 1e6 --rope-scaling yarn --rope-factor 4 --rope-length 32K"
    flags = model, rope, "--vocab 151936 -t 128K -r 2 -x 1 -i", sample_text(tmp, 140000)
    out = train("--dry --gpu h100", *flags, timeout=900).succeeds().out
    assert f" {parameters} parameters" in out and "step    1/1" in out, out
    note(re.search(r"memory +(\S+ GiB)", out)[1])
