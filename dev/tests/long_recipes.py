"""Dry runs of the launch recipes, at their full size."""

import itertools

from gpusim_cuda import RECIPES, dry_run_recipe
from harness import cases


@cases(*itertools.product(RECIPES, ["a100", "h100"]))
def test_dry_run(tmp, recipe, gpu):
    return dry_run_recipe(tmp, recipe, gpu)
