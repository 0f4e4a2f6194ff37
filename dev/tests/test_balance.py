"""How even the ranks' attention work is, and what the balanced scheme sends."""

import re

import pytest
from harness import SMALL, build, checkpoint, read_log, run, sample_text, train

# A rank's bytes over the ring's, in percent: the mean and the largest. They come from a separate
# model of the scheme that fetches whole chunks of 512 tokens.
MODELLED_BYTES = [(76, 100), (33, 56), (13, 26), (41, 58), (3, 4)]


def test_128k_on_eight_ranks():
    out = run(build("bf16") / "dev/bench/balance", "131072 8 50").succeeds().out
    rows = re.findall(r", (\S+) \| (\d+)%, (\d+)% \|", out)
    assert len(rows) == len(MODELLED_BYTES), out
    for (worst_imbalance, *sent), modelled in zip(rows, MODELLED_BYTES):
        assert float(worst_imbalance) <= 1.05, out
        assert all(int(ours) <= 1.1 * limit for ours, limit in zip(sent, modelled)), out


# At 2,048 tokens there are 16 x 17 / 2 = 136 tiles. With the contiguous layout, a ring of two waits
# for a triangle of 36 and then for a square of 64.
@pytest.mark.parametrize(
    "ranks, flags, expected",
    [
        (1, "", 1),
        (2, "--cp 2 --cp-layout zigzag", 1),
        (2, "--cp 2 --cp-layout contiguous", 100 / 68),
        (4, "--cp 2 --cp-layout contiguous -d 8K", 100 / 68),  # with DP
        (2, "--cp 2 --cp-scheme ulysses --channels 24 --heads 3", 4 / 3),
        (2, "--cp 2 --cp-scheme balanced", 1),
    ],
)
def test_the_log_has_the_imbalance(tmp, ranks, flags, expected):
    model = SMALL, "--layers 1 -t 2K -x 2"
    train("-i", sample_text(tmp), *model, flags, "-o", tmp, ranks=ranks).succeeds()
    assert read_log(tmp, "cp_imbalance") == pytest.approx([expected] * 2)


def test_a_resumed_run_has_the_same_bits(tmp):
    text = sample_text(tmp)
    flags = (
        "-i",
        text,
        SMALL,
        "-t 700 --doc-mask --eot 10 --cp 3 --cp-scheme balanced -k constant -u 0",
    )
    train(*flags, "-x 4 -o", tmp / "whole", ranks=3, precision="bf16").succeeds()
    for steps in ("-x 2", "-x 4"):
        train(*flags, steps, "--resume -o", tmp / "parts", ranks=3, precision="bf16").succeeds()
    assert checkpoint(tmp / "whole", 4).read_bytes() == checkpoint(tmp / "parts", 4).read_bytes()
