"""The CUDA back end on dev/gpusim: its results, its order of work, and its errors."""

import itertools
import re
import tempfile
from pathlib import Path

import harness
import pytest
from gpusim_basics import check, train
from harness import (
    ROOT,
    SMALL,
    build_cuda,
    checkpoint,
    mutant,
    read_log,
    run,
    sample_text,
    simulate,
    slow,
    slow_case,
)
from test_decoding import DECODED, DECODING_LAYOUTS
from test_gradients import ARCHS, MASKS, MODEL, PRECISIONS, SCHEMES, YARN

GPUS = ["a100", "rtx4090", "h100"]


@pytest.mark.parametrize(
    "precision, command, options",
    [
        ("bf16", "operations", "--seed 0"),
        ("bf16", "operations short", "--seed 2"),
        ("bf16", "attention short", "--seed 2"),
        ("bf16", "operations", "--seed 1 --refuse epilogue"),
        ("fp32", "operations", "--seed 1"),
        ("bf16", "attention", "--seed 0 --gpu rtx4090"),
        ("bf16", "attention atomic", "--seed 1 --gpu rtx5090"),
        slow_case("fp32", "attention short", "--seed 1"),
        ("bf16", "far", "--edges 64"),
        ("bf16", "far", "--edges 64 --gpu h100 --sms 2"),
        ("fp32", "far", "--edges 64"),
    ],
)
def test_program(precision, command, options):
    name, _, words = command.partition(" ")
    simulate(options, build_cuda(precision) / "dev/tests" / name, words).succeeds()


@pytest.mark.parametrize("options", ["--gpus 3 --seed 1", "--gpus 2"])
def test_transfers(options):
    simulate(options, build_cuda("bf16") / "dev/tests/transfers", ranks=3).succeeds()


def matrix():
    """Each scheme and precision meets seeds 0 and 1, which are opposites, and a random order."""
    for i, (scheme, precision) in enumerate(itertools.product(SCHEMES, PRECISIONS)):
        turn = i // 2 + i % 2
        model = f"{scheme} {ARCHS[turn % 3]} {MASKS[turn % 4]}"
        every_axis = "--channels 64 --heads 4 -t 96 --cp 2 --tp 2 --sp -z 1 -x 2 -c 0.1 --clip 0.5"
        cases = [(precision, f"--seed {2 + i} --gpu {GPUS[turn % 3]}", f"{model} {every_axis}", 8)]
        for seed in (0, 1):
            cp = 4 if "ulysses" not in scheme else 3
            flags = f"{model} {SMALL} --heads 4 --kv-heads 2 -t 173 -b 2 -d 519 --cp {cp}"
            cases.append((precision, f"--seed {seed}", flags, cp))
        yield from cases
    yield "bf16", "--seed 1", f"--cp 6 --ulysses 3 {MODEL} -t 131 --loss-chunk 9 --layers 1", 6
    yield "bf16", "--seed 0", "--cp 2 --heads 1 -t 600 --layers 1 --atomic-dq", 2
    yield "fp32", "--gpus 2", f"--cp 4 --ulysses 2 --cp-scheme megatron {SMALL} -t 99 -z 1 -x 2", 4
    qwen = f"--arch qwen3 {SMALL} --head-size 24 {YARN} -t 99 --layers 1 --tp 2"
    yield from ((precision, "--seed 1", qwen, 2) for precision in PRECISIONS)
    yield "bf16", "--gpus 1", f"--cp 3 --cp-scheme balanced {SMALL} -t 99 --layers 1", 3
    yield "fp32", "--seed 1", "-t 99 --tp 4 --sp --heads 4 --vocab 20 --hidden 9 --layers 1", 4
    for i, scheme in enumerate(SCHEMES):
        mixed = (
            f"{SMALL} --heads 4 -t 160 --layers 3 --layer-pattern SNL --window 9 --cp 4 {scheme}"
        )
        yield "bf16", f"--seed {i % 4} --gpu {GPUS[i % 3]}", mixed, 4
    yield "bf16", "--seed 0", f"-t 5 --cp 4 {SMALL}", 4


@pytest.mark.parametrize("precision, options, flags, ranks", list(matrix()))
def test_gradients(precision, options, flags, ranks):
    check(options, flags, precision=precision, ranks=ranks).passes()


@pytest.mark.parametrize("i, layout", list(enumerate(DECODING_LAYOUTS[1:])))
def test_decoding(i, layout):
    ranks, mesh = layout
    program = build_cuda(PRECISIONS[i % 2]) / "dev/tests/decode"
    flags = DECODED, "-g 5 --arch qwen3", mesh
    simulate(f"--seed {i % 4} --gpu {GPUS[i % 3]}", program, *flags, ranks=ranks).passes()


FAULTS = {
    "the ring's wait": ("llmc/cp/ring.c", "comm_wait(transfer);", "(void)transfer;"),
    "the ring's wait for KV in the backward pass": (
        "llmc/cp/ring.c",
        "comm_wait(kv_transfer);",
        "(void)kv_transfer;",
    ),
    "the transfer's wait": (
        "llmc/cuda/nccl.c",
        "stream_wait_stream(gpu.transfers,",
        "stream_wait_stream(gpu.compute,",
    ),
    "the computation's wait": (
        "llmc/cuda/nccl.c",
        "cuda_stream(stream), transfer.id",
        "gpu.transfers, transfer.id",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_catches_the_loss_of(tmp, fault):
    program = mutant(tmp, *FAULTS[fault], device="cuda")
    statuses = [
        simulate(f"--seed {seed}", program, SMALL, "-t 99 --cp 3", ranks=3).status
        for seed in (0, 1)
    ]
    assert 2 in statuses


def test_self_check_finds_faulty_kernels(tmp):
    edit = "llmc/cuda/attention_sm80.cu", "lane_key + c / 2 * 8", "lane_key + c / 2 * 8 + 1"
    flags = mutant(tmp, *edit, device="cuda", precision="bf16"), SMALL, "-t 8"
    simulate("", *flags, "--attention ampere").rejects("fails its self-check", "--attention plain")
    result = simulate("", *flags).passes()
    assert "warning: the ampere attention fails its self-check" in result.err
    assert "bf16, plain attention" in result.out


def test_the_kernels_can_be_chosen():
    flags = SMALL, "-t 99 --layers 1 --attention"
    for gpu, name, used in (
        ("a100", "auto", "ampere"),
        ("a100", "plain", "plain"),
        ("h100", "auto", "hopper"),
        ("h100", "ampere", "ampere"),
    ):
        assert f"bf16, {used} attention" in check(f"--gpu {gpu}", *flags, name).passes().out
    check("", *flags, "ampere", precision="fp32").rejects("--attention ampere", "PRECISION=bf16")
    check("--gpu rtx4090", *flags, "hopper").rejects("--attention hopper", "capability 9.0")


def test_the_order_of_work_does_not_change_the_bits(tmp):
    flags = "-i", sample_text(tmp), SMALL, "--kv-heads 1 -t 600 --cp 2 -z 1 -x 2 -o"
    for seed in "012":
        train(f"--seed {seed}", *flags, tmp / seed, ranks=2).succeeds()
    assert len({checkpoint(tmp / seed, 2).read_bytes() for seed in "012"}) == 1


def test_a_run_moves_between_back_ends(tmp):
    text = sample_text(tmp)
    flags = "-i", text, "-j", text, SMALL, "-t 64 -m 2 -l 1e-2 -k constant -o"
    harness.train(*flags, tmp / "cpu", "-x 6").succeeds()
    harness.train(*flags, tmp / "both", "-x 2").succeeds()
    train("", "--resume -x 4 --cp 2 -o", tmp / "both", precision="fp32", ranks=2).succeeds()
    harness.train("--resume -x 6 -o", tmp / "both").succeeds()
    assert harness.close(read_log(tmp / "both"), read_log(tmp / "cpu"), 1e-5)


def test_the_host_waits_once_a_step(tmp):
    def waits(flags):
        mesh = "-t 64 --heads 4 --cp 2 --tp 2 --sp -z 1"
        result = train("--dry --counters", "-i", sample_text(tmp), mesh, flags, ranks=4).succeeds()
        return int(re.search(r"GPU 0: host_waits=(\d+)", result.err)[1])

    assert waits("-x 4 -d 320") - waits("-x 1") == 3


def test_huge_tensors_stay_in_bounds(tmp):
    """The MLP's activations have 3 x 2^30 elements."""
    flags = "-e d12 --layers 1 --vocab 256 -t 1M -x 1 -i", sample_text(tmp, 1 << 20 | 1)
    assert " | MFU " in train("--dry --gpu h100", *flags).succeeds().out


@pytest.mark.parametrize("length, gib", [("128K", 12), ("1M", 72)])
def test_d12_fits_one_gpu(tmp, note, length, gib):
    flags = f"-e d12 -t {length} -r 2 -x 1 -i", sample_text(tmp, 1 << 20 | 1)
    out = train("--dry --gpu h100", *flags).succeeds().out
    allocated = float(re.search(r"memory +(\S+) GiB", out)[1]) + 1 / 32  # with the workspace
    planned = run(build_cuda("bf16") / "train_gpt_cp", *flags, "--plan 1").succeeds().out
    assert (
        allocated <= gib
        and abs(float(re.search(r"\n +\S+ +(\S+) GiB", planned)[1]) / allocated - 1) < 0.01
    )
    note(f"{allocated:.1f} GiB")


@pytest.mark.parametrize(
    "gpu, ranks, length",
    [
        ("rtx3060", 1, "128K"),
        ("rtx4090", 1, "256K"),
        ("rtx5090", 1, "256K"),
        ("a40", 2, "512K"),
        ("h100", 8, "1M"),
    ],
)
def test_the_chosen_layout_fits(tmp, note, gpu, ranks, length):
    """The trainer's table of GPUs lacks the A40, so it cannot give the MFU there."""
    flags = f"-e d12 -t {length} -x 1 -o none -i", sample_text(tmp, 1 << 20 | 1)
    out = train(f"--dry --gpu {gpu}", *flags, ranks=ranks, timeout=1800).succeeds().out
    assert "step    1/1" in out and (" | MFU " in out) == (gpu != "a40"), out
    note(re.search(r"\nlayout +(.*)", out)[1])


@slow
def test_a_chosen_layout_gives_the_losses_of_one_rank(tmp):
    """The step has one sequence, which would leave a rank idle under DP."""
    flags = "-i", sample_text(tmp), SMALL, "--layers 1 -t 1K -d 1K -x 2 --init sharp -o"
    harness.train(*flags, tmp / "one").succeeds()
    out = train("", *flags, tmp / "two", precision="fp32", ranks=2).succeeds().out
    assert "\nlayout   --cp 2 " in out, out
    assert harness.close(read_log(tmp / "two"), read_log(tmp / "one"), 1e-5)


def test_error_messages(tmp):
    data = "-i", sample_text(tmp, 140000)
    small = *data, SMALL, "-t 64 -x 1"
    train("--gpu t4", *small).rejects("T4", "7.5", "PRECISION=fp32")
    train("--gpu t4", *small, precision="fp32").rejects("GPU_COMPUTE_CAPABILITY=75")
    train("", *small, env={"CUDA_VISIBLE_DEVICES": ""}).rejects("no GPU is visible")
    too_large = train("--gpu rtx4090", *data, "-e d12 -t 128K -r 0")
    too_large.rejects("needs 4", "can have 22", "-r 2")
    train("--refuse cublasLtMatmul", *small).rejects("cuBLASLt failed")
    train("--refuse ncclSend", *small, "--cp 2", ranks=2).rejects("NCCL failed", "NCCL_DEBUG")
    endless = *small, "--cp 2 -x 1000000"
    train("--refuse ncclCommGetAsyncError", *endless, ranks=2).rejects("NCCL transfer failed")
    slurm = {"SLURM_STEP_NUM_TASKS": "8"}
    assert "--mpi=pmix" in train("", *small, env=slurm).err


def test_each_rank_may_see_only_its_own_gpu():
    """As under Slurm's --gpus-per-task."""
    script = "sh -c 'CUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_RANK exec \"$@\"' sh"
    program = build_cuda("fp32") / "test_gpt_cp"
    assert ", NCCL\n" in simulate("", script, program, SMALL, "-t 32 --cp 2", ranks=2).passes().out


@pytest.mark.parametrize("options", ["--gpus 2", "--gpus 1"])
def test_a_stalled_peer_ends_the_job(tmp, options):
    command = build_cuda("fp32") / "train_gpt_cp", *harness.endless_run(tmp)
    simulate(options, *harness.stalling(tmp), *command, ranks=2).rejects("not answered for 3 s")


def test_one_gpu_needs_neither_mpi_nor_nccl():
    variables = "NO_MULTI_GPU=1", "MPICC=/nonexistent", "NCCL_HOME=/nonexistent"
    program = build_cuda("fp32", "alone", *variables, targets="@test_gpt_cp") / "test_gpt_cp"
    assert not re.search("mpi|nccl", run("objdump -p", program).succeeds().out.partition("NEED")[2])
    simulate("", program, SMALL, "-t 64 -x 2").passes()
    assert "without NO_MULTI_GPU" in simulate("", program, ranks=2).err


@pytest.mark.parametrize(
    "variables, remedy",
    [
        ("NCCL_HOME=/nonexistent", "NO_MULTI_GPU=1"),
        ("NVCC=/nonexistent/nvcc", "CUDA_HOME="),
        ("MPI_HOME=/nonexistent", "scripts/setup.sh"),
        ("GPU_COMPUTE_CAPABILITY=75 PRECISION=bf16", "use PRECISION=fp32"),
        ("GPU_COMPUTE_CAPABILITY=12", "GPU_COMPUTE_CAPABILITY takes"),
    ],
)
def test_make_names_what_is_missing(variables, remedy):
    harness.need_cuda()
    result = run("make DEVICE=cuda toolchain", variables)
    assert result.status != 0 and remedy in result.err, str(result)


@pytest.mark.parametrize("variable", ["NCCL_HOME", "CONDA_PREFIX"])
def test_make_finds_nccl_under_its_own_prefix(variable):
    harness.need_cuda()
    with tempfile.TemporaryDirectory() as prefix:  # make takes no space in a path
        for name in ("include/nccl.h", "lib/libnccl.so.2"):
            Path(prefix, name).parent.mkdir()
            Path(prefix, name).touch()
        plan = run(
            "make -n DEVICE=cuda BUILD=build/never CUDA_ROOTS=/ CUDA_HOME=", env={variable: prefix}
        )
    assert f"-L{prefix}/lib" in plan.out and "sm_80" in plan.out and "sm_90" in plan.out, str(plan)


@pytest.mark.parametrize("cublas", ["cu{major}", "cublas"])
def test_make_finds_the_libraries_beside_pytorch(cublas):
    """The toolkit here has only the runtime. CUDA 13's wheels share a folder, and 12's do not.
    This machine may have NCCL elsewhere, so that is only seen among the places that make tries."""
    harness.need_cuda()
    with tempfile.TemporaryDirectory() as site:
        cublas = f"{site}/nvidia/{cublas.format(major=99)}"
        for name in (f"{cublas}/include/cublasLt.h", f"{cublas}/lib/libcublasLt.so.99"):
            Path(name).parent.mkdir(parents=True)
            Path(name).touch()
        variables = "BUILD=build/never CUDA_ROOTS=/ CUDA_HOME= CUDA_MAJOR=99"
        plan = run("make -n DEVICE=cuda", variables, env={"PYTHONPATH": site})
    for words in (f"-L{cublas}/lib", "-l:libcublasLt.so.99", f"{site}/nvidia/nccl"):
        assert words in plan.out, str(plan)


def dry_run_recipe(tmp, recipe, gpu, extra=""):
    env = {"TRAINER": str(build_cuda("bf16") / "train_gpt_cp"), "SLURM_NTASKS": "16"}
    command = ROOT / "scripts/train_node.sh", recipe
    if recipe == "slurm":  # with the settings that let mpirun start 16 ranks here
        command = (ROOT / "scripts/train_slurm.sh",)
        env |= harness.ANY_MPIRUN
    options = f"--dry --gpu {gpu} --gpus {16 if recipe == 'slurm' else 8}"
    flags = "-i", sample_text(tmp, 140000), "-x 1", extra
    out = simulate(options, *command, *flags, env=env, timeout=900).succeeds().out
    assert ", NCCL\n" in out and "step    1/1" in out, out
    return re.search(r"memory +(.* per rank)", out)[1]


RECIPES = ["ring", "ulysses", "hybrid", "megatron", "slurm"]


@pytest.mark.parametrize("recipe, gpu", list(zip(RECIPES, itertools.cycle(["a100", "h100"]))))
def test_recipe(tmp, recipe, gpu):
    """Drawing d12's weights on every rank takes long, so long_recipes.py has the full size."""
    dry_run_recipe(tmp, recipe, gpu, "--layers 2 --vocab 1001")
