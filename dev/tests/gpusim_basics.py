"""A quick check of the CUDA back end on dev/gpusim. gpusim_cuda.py has the rest."""

import pytest
from harness import SMALL, build_cuda, need_cuda, run, sample_text, simulate
from test_training import TRACED, check_trace


def check(options, *flags, precision="bf16", **run_options):
    return simulate(options, build_cuda(precision) / "test_gpt_cp", *flags, **run_options)


def train(options, *flags, precision="bf16", **run_options):
    return simulate(options, build_cuda(precision) / "train_gpt_cp", *flags, **run_options)


@pytest.mark.parametrize("scheme", ["ring", "ulysses", "megatron", "balanced"])
def test_gradients(scheme):
    flags = f"-t 256 --layers 1 --heads 4 --cp 2 --cp-scheme {scheme} --tp 2 --sp -z 1"
    assert ", NCCL\n" in check("--seed 2", flags, ranks=4).passes().out


def test_ranks_share_a_gpu():
    out = check("--gpus 1", SMALL, "-t 300 --cp 3 -z 1 -x 2", ranks=3).passes().out
    assert "note: there are more ranks than GPUs" in out


def test_trace(tmp):
    flags = "-i", sample_text(tmp), SMALL, TRACED, tmp / "trace"
    train("--seed 1", *flags, ranks=2).succeeds()
    check_trace(tmp / "trace")


def test_no_driver(tmp):
    need_cuda()
    if run("sh -c 'command -v nvidia-smi'").status == 0:
        pytest.skip("this machine has a driver")
    trainer = build_cuda("bf16") / "train_gpt_cp"
    run(trainer, "-i", sample_text(tmp)).rejects("no NVIDIA driver", "make DEVICE=cpu")
