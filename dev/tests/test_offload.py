"""-z 3 and --offload on the CPU: their gradients, their bits, their memory and their choice."""

import itertools
import json

import pytest
from harness import SMALL, check, checkpoint, close, read_log, sample_text, train
from test_choice import layout_of, would_choose
from test_gradients import ARCHS, MASKS, MESHES, MODEL, SCHEMES
from test_plan import plans

MODES = ["-z 3", "--offload activations", "-z 3 --offload activations", "--offload all"]

# With five blocks, each of the two buffers is reused in both passes.
DEEP = f"{SMALL} --layers 5"
STEPS = "-x 3 -c 0.1 --clip 0.5 -l 1e-3"


def matrix():
    """Every scheme meets every mode. The meshes, architectures and masks take turns."""
    meshes = itertools.cycle([mesh for mesh in MESHES if mesh[0] <= 6])
    archs = itertools.cycle([*ARCHS, "--arch qwen3", "--arch qwen2"])
    masks = itertools.cycle([*MASKS, ""])
    for i, (scheme, mode) in enumerate(itertools.product(SCHEMES, MODES)):
        ranks, mesh = next(meshes)
        level = f"-r {i % 3}" if mode == "-z 3" else ""
        mesh = mesh.removesuffix(" -z 1")
        yield ranks, f"{mesh} {scheme} {mode} {level} {next(archs)} {next(masks)}"


@pytest.mark.sweep(5)
@pytest.mark.parametrize("ranks, flags", list(matrix()))
def test_gradients(ranks, flags):
    check(MODEL, "--layers 4 -t 61 -b 2 -d 427 --loss-chunk 50", flags, ranks=ranks).passes()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "ranks, flags",
    [
        (1, "--offload all --layers 1"),
        (1, "--offload all --layers 2 --vocab 2000"),  # the embedding is several chunks
        (2, "--offload all --layers 3 --tp 2 --sp --arch qwen3"),  # TP's sum, with one replica
        (3, "-z 3 --layers 5 --untied"),
        (4, "-z 1 --offload activations --layers 4 --cp 2 --tp 2"),
        (8, "--offload all --layers 5 --cp 2 --tp 2 --sp --arch qwen3"),
    ],
)
def test_several_steps(precision, ranks, flags):
    check(SMALL, "-t 128 -d 640", STEPS, flags, ranks=ranks, precision=precision).passes()


@pytest.mark.parametrize(
    "ranks, plain, moved",
    [
        (1, "-r 2", "--offload activations"),
        (3, "--cp 3 -z 1 -r 2", "--cp 3 -z 1 --offload activations"),
        (1, "-r 2 --clip 0", "--offload all --clip 0"),
    ],
)
def test_the_place_of_a_tensor_changes_no_bit(tmp, ranks, plain, moved):
    """On the host the gradient's norm is summed in chunks, so clipping could round differently."""
    flags = "-i", sample_text(tmp), DEEP, "-t 200 -d 600 -x 3"
    for name, layout in (("plain", plain), ("moved", moved)):
        train(*flags, layout, "-o", tmp / name, ranks=ranks, precision="bf16").succeeds()
    assert checkpoint(tmp / "plain", 3).read_bytes() == checkpoint(tmp / "moved", 3).read_bytes()
    assert read_log(tmp / "moved", "peak_bytes") < read_log(tmp / "plain", "peak_bytes")
    assert read_log(tmp / "moved", "host_bytes")[0] > read_log(tmp / "plain", "host_bytes")[0] == 0


def test_a_run_resumes_across_the_modes(tmp):
    """It also validates and samples after every step, which must use the newest weights."""
    text = sample_text(tmp)
    flags = "-i", text, "-j", text, DEEP, "-t 64 -d 192 -l 1e-2 -u 0 -k constant -v 1 -m 1"
    flags += ("-s 1 -g 8 --temperature 0 --prompt the -o",)
    train(*flags, tmp / "plain", "-x 10").succeeds()
    train(*flags, tmp / "mixed", "-x 2 --offload all", ranks=2).succeeds()
    for steps, ranks, layout in [
        (4, 3, "--cp 3 -z 3"),
        (6, 1, "-z 0"),
        (8, 2, "--tp 2 --offload activations"),
        (10, 1, "--offload all"),
    ]:
        train("--resume -x", steps, layout, "-o", tmp / "mixed", ranks=ranks).succeeds()
    for key in ("loss", "val_loss"):
        assert close(read_log(tmp / "mixed", key), read_log(tmp / "plain", key), 1e-5)
    assert (tmp / "mixed/samples.jsonl").read_text() == (tmp / "plain/samples.jsonl").read_text()
    assert layout_of(train("--resume -x 11 -o", tmp / "mixed")).endswith("--offload all")


@pytest.mark.parametrize("ranks, mode", [(2, "--cp 2 -z 3"), (1, "--offload all")])
def test_evaluation_and_gradient_files(tmp, ranks, mode):
    text, grads = sample_text(tmp, 2000), tmp / "grads.safetensors"
    flags = "-i", text, DEEP, "-t 64 -d 128 -x 1 --init sharp"
    train(*flags, mode, "--dump-grads", grads, "-o", tmp / "run", ranks=ranks).succeeds()
    check(*flags, "--reference", grads).passes()

    evaluation = "--eval -e", tmp / "run", "-j", text, "-o"
    train(*evaluation, tmp / "plain").succeeds()
    train(*evaluation, tmp / "moved", mode, ranks=ranks).succeeds()
    assert close(read_log(tmp / "moved", "val_loss"), read_log(tmp / "plain", "val_loss"), 1e-6)


def test_the_trace_has_the_copies(tmp):
    flags = "-i", sample_text(tmp), DEEP, "-t 64 -x 1 --offload activations --trace"
    train(*flags, tmp / "trace").succeeds()
    names = [event["name"] for event in json.loads((tmp / "trace").read_text())]
    assert names.count("put away activations") == names.count("fetch activations") == 3


# ---------------------------------------------------------------------------------------------
# The plan and the choice


@pytest.mark.parametrize("mode", MODES)
def test_the_plan_is_exact(tmp, mode):
    flags = "--layers 5 -t 301 -d 602 --cp 4 --ulysses 2 --cp-scheme ring", mode
    layout, plan = next(iter(plans(*flags, "--plan 4").items()))
    run = "-i", sample_text(tmp), *flags, layout, "-x 1 -o", tmp
    train(*run, ranks=4, precision="bf16").succeeds()
    assert read_log(tmp, "peak_bytes") == [plan.memory]
    assert read_log(tmp, "host_bytes") == [plan.host]


def test_each_is_chosen_only_when_nothing_else_fits(tmp):
    flags = "-i", sample_text(tmp), "--layers 12 -t 512 -d 1K -x 0 --cp 2 --cp-layout zigzag"
    limit = min(plan.memory for plan in plans(*flags, "--plan 2").values())
    for mode in ("-z 3", "--offload activations", "--offload all"):
        memory = "--gpu-memory", (limit - 1) / 2**30
        assert mode in layout_of(train(*flags, *memory, ranks=2, precision="bf16"))
        limit = min(plan.memory for plan in plans(*flags, mode, "--plan 2").values())


@pytest.mark.parametrize(
    "flags",
    [
        "-e qwen3-0.6b -t 128K --plan 1 --gpu rtx3060",
        "-e llama3.2-3b -t 128K --plan 1 --gpu rtx4090",
        "-e llama3-8b -t 512K --plan 1 --gpu h100",
        "-e qwen3-8b -t 1M --plan 8 --gpu h100 --gpu-memory 40",
        "-e llama3-8b -t 4M --plan 8 --gpu h100",
    ],
)
def test_published_shapes_fit(flags):
    assert would_choose(flags).endswith("--offload all")
    assert "None fits" in train(flags, "--host-memory 16").succeeds().out


def test_the_estimate_counts_the_copies():
    """At 1K the update's 34 bytes for each of 596M parameters take far longer than the step."""
    flags = "-e qwen3-0.6b -t 1K --plan 1 --gpu h100"
    (plan,) = plans(flags, "--offload all").values()
    assert 1 < plan.seconds / (596e6 * 34 / 25e9) < 1.3


def test_error_messages(tmp):
    flags = "-i", sample_text(tmp), "-t 2K -x 1"
    train(*flags, "--offload activations -r 1").rejects("implies -r 2")
    train(*flags, "--offload all -z 1").rejects("implies -z 3")
    train(*flags, "-z 2").rejects("0|1|3")
    train(*flags, "--offload all --host-memory 0.01").rejects("of host memory", "have 10.2 MiB")
