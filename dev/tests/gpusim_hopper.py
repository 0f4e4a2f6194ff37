"""The Hopper attention kernels on the simulated H100. long_hopper.py has the slow cases."""

import re

import pytest
from gpusim_basics import check, train
from harness import SMALL, build_cuda, checkpoint, mutant, sample_text, simulate

ORDERS = [f"--seed {seed} --sms {sms}" for seed, sms in enumerate([2, 2, 3, 4, 132, 1])]


def attention(options, words):
    """Returns the hash of the results."""
    program = build_cuda("bf16") / "dev/tests/attention"
    out = simulate(f"--gpu h100 {options}", program, "hopper", words).succeeds().out
    return re.search(r"results: (\w+)", out)[1]


@pytest.mark.parametrize("seed", [0, 1])
def test_pipelines(seed):
    """With two SMs, each persistent thread block takes several tiles."""
    program = build_cuda("bf16") / "dev/tests/attention"
    simulate(f"--gpu h100 --sms 2 --seed {seed}", program, "hopper pipelines").succeeds()


def test_operations():
    attention("--seed 3 --sms 3", "short")


def test_atomic_dq():
    assert len({attention(order, "pipelines atomic") for order in ORDERS[:3]}) > 1


def test_the_order_of_work_does_not_change_the_bits():
    assert len({attention(order, "pipelines") for order in ORDERS}) == 1


@pytest.mark.parametrize(
    "seed, ranks, flags",
    [
        (0, 2, "--cp 2 --channels 128 --heads 1 -t 601 --doc-mask"),
        (1, 3, "--cp 3 --cp-layout striped --channels 128 --heads 2 --kv-heads 1 -t 500"),
        (2, 2, "--cp 2 --cp-scheme ulysses --channels 48 --heads 3 --kv-heads 1 -t 300"),
        (3, 2, "--cp 2 --cp-scheme megatron --channels 64 --heads 1 -t 600 --window 150"),
        (4, 3, "--cp 3 --cp-scheme balanced --channels 64 --heads 1 -t 400 --doc-mask"),
    ],
)
def test_gradients(seed, ranks, flags):
    result = check(f"--gpu h100 --seed {seed}", "--layers 1 --hidden 32", flags, ranks=ranks)
    assert "hopper attention" in result.passes().out


def test_training_has_the_same_bits_for_every_seed(tmp):
    flags = "-i", sample_text(tmp), SMALL, "--layers 1 --kv-heads 1 -t 600 --cp 2 -x 1 -o"
    for seed in "01":
        train(f"--gpu h100 --seed {seed}", *flags, tmp / seed, ranks=2).succeeds()
    assert checkpoint(tmp / "0", 1).read_bytes() == checkpoint(tmp / "1", 1).read_bytes()


def test_faulty_kernels_give_way_to_the_ampere_ones(tmp):
    edit = "llmc/cuda/attention_sm90.cu", "dp.for_each([&]", "p.for_each([&]"
    flags = mutant(tmp, *edit, device="cuda", precision="bf16"), SMALL, "-t 8"
    result = simulate("--gpu h100", *flags).passes()
    assert "warning: the hopper attention fails its self-check" in result.err
    assert "bf16, ampere attention" in result.out
    simulate("--gpu h100", *flags, "--attention hopper").rejects("dQ", "--attention ampere")


def test_a_fault_in_the_self_check_names_the_flag():
    result = check("--gpu h100 --refuse cudaStreamSynchronize", SMALL, "-t 8")
    result.rejects("did not finish its self-check", "--attention ampere")


def test_a_launch_that_blocks_in_the_self_check_is_timed(tmp):
    edit = "llmc/cuda/attention.cu", "SELF_CHECK_SECONDS = 90", "SELF_CHECK_SECONDS = 3"
    flags = mutant(tmp, *edit, device="cuda", precision="bf16"), SMALL, "-t 8"
    result = simulate("--gpu h100 --hang hopper_backward --timeout 60", *flags)
    result.rejects("did not finish its self-check: it hangs", "--attention ampere")
