"""-z 3 and --offload on dev/gpusim: their gradients, their waits and what they overlap."""

import re

import pytest
from gpusim_basics import check, train
from gpusim_cluster import can_overlap, read_streams, read_totals
from harness import SMALL, checkpoint, mutant, sample_text, simulate

STEPS = f"{SMALL} --layers 4 -t 32 -d 128 -x 2 -c 0.1 --clip 0.5"


@pytest.mark.parametrize(
    "precision, options, flags, ranks",
    [
        ("bf16", "--seed 0", "--offload all --cp 2 --tp 2 --sp --arch qwen3", 4),
        ("fp32", "--seed 1", "--offload all --cp 2 --cp-scheme ulysses --vocab 700", 2),
        ("bf16", "--seed 2 --gpu rtx3060", "--offload all", 1),
        ("fp32", "--seed 3", "-z 3 --cp 3 --cp-scheme balanced --doc-mask", 3),
        ("fp32", "--seed 1 --gpus 1", "--offload all --cp 2 --cp-scheme megatron", 2),
        ("fp32", "--seed 0", "--offload all --tp 2 --sp", 2),
        ("fp32", "--seed 1", "--offload all --tp 2 --sp", 2),
        ("bf16", "--seed 4 --gpu h100", "--offload activations -z 1 --cp 2", 4),
    ],
)
def test_gradients(precision, options, flags, ranks):
    check(options, STEPS, flags, precision=precision, ranks=ranks).passes()


def test_offloaded_activations_give_the_same_bits(tmp):
    flags = "-i", sample_text(tmp), STEPS, "-d 32 --cp 2 -o"
    train("", *flags, tmp / "r2", "-r 2", ranks=2).succeeds()
    for seed in "01":
        train(f"--seed {seed}", *flags, tmp / seed, "--offload activations", ranks=2).succeeds()
        assert checkpoint(tmp / seed, 2).read_bytes() == checkpoint(tmp / "r2", 2).read_bytes()


# The file, the text that waits, and the mesh of two ranks in which that wait is needed.
WAITS = {
    "a block's, for its copies": ("llmc/offload.c", "comm_wait(buffers->copy);", ""),
    "a block's, for its gather": ("llmc/offload.c", "comm_wait(buffers->gather);", ""),
    "the gather's": ("llmc/offload.c", "comm_wait_on(STREAM_TRANSFERS, buffers->copy);", ""),
    "for the sum over TP": (
        "llmc/offload.c",
        "comm_wait_on(STREAM_COPIES, b->tp_sum);",
        "--tp 2 --arch qwen3",
    ),
    "for the reduce-scatter": (
        "llmc/offload.c",
        "comm_wait_on(STREAM_COPIES, b->replica_sum);",
        "",
    ),
    "the optimizer's": ("llmc/offload.c", "comm_wait(buffers_of(o, 0)->copy);", ""),
    "a copy's, for the computation": (
        "llmc/cuda/device.c",
        "stream_wait_stream(gpu.copies, gpu.compute);",
        "--tp 2",
    ),
}


@pytest.mark.parametrize("wait", WAITS)
def test_catches_the_loss_of_the_wait(tmp, wait):
    path, text, mesh = WAITS[wait]
    program = mutant(tmp, path, text, "", device="cuda")
    flags = SMALL, "--layers 4 -t 16 --offload all", mesh
    statuses = [simulate(f"--seed {seed}", program, *flags, ranks=2).status for seed in (0, 1)]
    assert 2 in statuses


def test_the_host_waits_once_a_step(tmp):
    def waits(flags):
        model = "--layers 4 -t 64 --cp 2 --offload all"
        result = train("--dry --counters", "-i", sample_text(tmp), model, flags, ranks=2)
        return read_totals(result)["host_waits"]

    assert waits("-x 4 -d 192") - waits("-x 1") == 3


def read_moves(log, until_the_end=False):
    """The copies and the collectives of weights and gradients in the last step, up to its last
    matmul. With each comes whether it can run at the same time as a matmul."""
    names, before = read_streams(log)
    first = max(i for i, name in enumerate(names) if "embedding_forward" in name)
    matmuls = [i for i, name in enumerate(names) if name == "cublasLtMatmul" and i > first]
    return [
        (names[i], any(can_overlap(before, i, m) for m in matmuls))
        for i in range(first, len(names) if until_the_end else matmuls[-1])
        if re.match("upload|download|nccl(AllGather|ReduceScatter) on 8 ", names[i])
    ]


@pytest.mark.parametrize("mesh, ranks", [("", 1), ("--cp 2", 2), ("--cp 2 --tp 2", 4)])
def test_copies_and_gathers_overlap_the_blocks(tmp, mesh, ranks):
    """All but the fetch of block 0's weights, which has no block before it. Of 6 blocks, 4 are
    fetched again and 4 have their activations moved twice. 5 are put away during the pass."""
    flags = "-i", sample_text(tmp), "--layers 6 -t 64 -x 2 --offload all -o none", mesh
    train(f"--dry --log '{tmp}/log'", *flags, ranks=ranks).succeeds()
    moves = read_moves(tmp / "log.0")
    copies = [overlaps for name, overlaps in moves if not name.startswith("nccl")]
    gathers = [overlaps for name, overlaps in moves if name.startswith("ncclAllGather")]
    sums = [overlaps for name, overlaps in moves if name.startswith("ncclReduceScatter")]
    assert copies == [False] + [True] * (5 + 4 + 2 * 4 + 5)
    if ranks > 1:
        assert gathers == [False] + [True] * (5 + 4)
        assert sums == [True] * (5 + 1)  # the last norm has a bucket of its own


def test_error_messages(tmp):
    flags = "-i", sample_text(tmp), "--layers 4 -t 64 -x 1 --offload all"
    train("--refuse cudaHostAlloc", *flags).rejects("could not pin", "ulimit -l")
    train("", *flags, "--host-memory 0.001").rejects("of host memory", "that fits is --cp 1 -z 0")
    huge = "-e llama3-8b --layers 400 -t 64 -x 1 -i", sample_text(tmp)
    train("--dry --gpu h100", *huge, "--offload all").rejects("TiB of host memory")
