"""The gradient check at 131,072 tokens, in fp32."""

import functools
import os
import tempfile
from pathlib import Path

from harness import Skip, cases, check, launch, mutant, source_text, train
from test_gradients import DROPPED_RING_STEP

FLAGS = "-t 128K --channels 64 --heads 2"
SCHEMES = ["--cp 4", "--cp 2 --cp-scheme ulysses", "--cp 3 --cp-scheme megatron"]
ALONE = {"timeout": 3600, "env": {"OMP_NUM_THREADS": None}}
kept = tempfile.TemporaryDirectory(prefix="gpt_cp ")


@functools.cache
def one_rank_reference():
    text, grads = source_text(Path(kept.name), 140000), Path(kept.name) / "grads.safetensors"
    train("-i", text, FLAGS, "-x 1 --init sharp --dump-grads", grads, **ALONE).succeeds()
    return "-i", text, "--reference", grads


def worst(result):
    return f"the worst error is {max(result.errors().values()):.1e}"


@cases(*SCHEMES)
def test_matches_one_rank(tmp, scheme):
    ranks = int(scheme.split()[1])
    return worst(check(FLAGS, scheme, *one_rank_reference(), ranks=ranks, **ALONE).passes())


@cases(*SCHEMES)
def test_window_matches_float64(tmp, scheme):
    flags = "-i", source_text(tmp, 140000), FLAGS, "--window 256", scheme
    return worst(check(*flags, ranks=int(scheme.split()[1]), **ALONE).passes())


@cases("one rank", "float64")
def test_catches_a_dropped_ring_step(tmp, against):
    flags = one_rank_reference() if against == "one rank" else ["--window 256"]
    program = mutant(tmp, *DROPPED_RING_STEP)
    return worst(launch(program, FLAGS, "--cp 4", *flags, ranks=4, **ALONE).mismatches())


def test_a_tensor_past_two_billion_elements(tmp):
    """With -r 0 the MLP's activations have that many, and with -r 2 they come in small tiles."""
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") < 20 << 30:
        raise Skip("it needs 20 GiB")
    model = "--layers 1 --channels 8 --heads 1 --hidden 2560 -t 1M --window 2"
    flags = "-i", source_text(tmp, 1 << 20 | 1), model
    train(*flags, "-r 2 -x 1 --init sharp --dump-grads", tmp / "tiled", precision="bf16").succeeds()
    errors = check(*flags, "--reference", tmp / "tiled", precision="bf16").passes().errors()
    assert max(errors.values()) < 1e-4, errors
