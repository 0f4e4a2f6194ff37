"""What can be known of the attention kernels' speed without a GPU."""

import re

import pytest
from gpusim_basics import train
from gpusim_simulator import program
from harness import build_cuda, need_cuda, run, sample_text, simulate

CONSUMER_GPUS = {86: "rtx3060", 89: "rtx4090", 120: "rtx5090"}


def compile_ampere_kernels(architecture):
    """Returns each kernel's bytes of stack, which hold its spills, and its registers."""
    need_cuda()
    target = f"build/test-spills-{architecture}/llmc/cuda/attention_sm80.o"
    settings = f"GPU_COMPUTE_CAPABILITY={architecture} BUILD=build/test-spills-{architecture}"
    report = run("make -B NVCC_FLAGS=-Xptxas=-v", settings, target).succeeds().err
    found = re.findall(r"properties for (\w+)\s+(\d+) bytes stack.*\n.*Used (\d+) reg", report)
    assert len(found) == 10, report
    return {
        re.search(r"\w+_kernel(<.*>)?", run("c++filt", name).out)[0]: (int(stack), registers)
        for name, stack, registers in found
    }


def warps_on_an_sm(architecture, threads, registers, shared_bytes):
    numbers = *divmod(architecture, 10), threads, registers, shared_bytes
    return int(run(program("occupancy"), *numbers).succeeds().out)


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 120])
def test_spills_and_occupancy(tmp, note, architecture):
    """On sm_120 one kernel of --atomic-dq, which is not the default, spills a few registers."""
    kernels = compile_ampere_kernels(architecture)
    spilling = [name for name, (stack, _) in kernels.items() if stack]
    assert all(architecture == 120 and name.endswith("<64, true>") for name in spilling), kernels
    if architecture not in CONSUMER_GPUS:
        return
    warps = {}
    for head_size in (64, 128):
        options = f"--dry --counters --gpu {CONSUMER_GPUS[architecture]}"
        report = train(
            options, "-i", sample_text(tmp), f"-x 1 -t 8 --heads 1 --channels {head_size}"
        ).err
        pattern = r"(flash_.*)\n.* threads=(\d+) shared_bytes=(\d+)"
        for name, threads, shared in re.findall(pattern, report):
            warps[name] = warps_on_an_sm(architecture, threads, kernels[name][1], shared)
    assert len(warps) == 6 and min(warps.values()) >= 8, warps
    note(f"at least {min(warps.values())} warps on an SM")


def test_the_occupancy_calculation_sees_a_block_that_is_just_too_large():
    assert [warps_on_an_sm(86, 128, 255, size) for size in (50176, 50304)] == [8, 4]


def test_ptxas_accepts_the_hopper_kernels():
    """It only notes that it serializes wgmma or ignores setmaxnreg, though either is very slow."""
    need_cuda()
    target = "build/test-spills-90/llmc/cuda/attention_sm90.o"
    settings = "GPU_COMPUTE_CAPABILITY=90 BUILD=build/test-spills-90"
    report = run("make -B NVCC_FLAGS=-Xptxas=-v", settings, target).succeeds().err
    assert re.findall(r"(\d+) bytes stack frame", report) == ["0"] * 5, report
    assert not re.search("Performance Loss|wgmma|setmaxnreg", report), report


@pytest.mark.parametrize(
    "head_size, atomic", [(64, ""), (128, ""), (64, "atomic"), (128, "atomic")]
)
def test_memory_accesses(note, head_size, atomic):
    """Causal, at 1,024 tokens and 3 heads. What is not coalesced is one float for each query."""
    bench = build_cuda("bf16") / "dev/bench/attention"
    report = simulate("--counters", bench, 1024, 3, head_size, atomic).succeeds().err
    pattern = (
        r"(flash_\w+)_kernel.*\n.*\n.*\n.* bank_conflicts=(\d+) sectors=(\d+) bytes_used=(\d+)"
    )
    kernels = re.findall(pattern, report)
    assert len(kernels) == (2 if atomic else 3), report
    used = {name: int(used) / 32 / int(sectors) for name, _, sectors, used in kernels}
    assert all(kernel[1] == "0" for kernel in kernels) and min(used.values()) > 0.95, report
    note(", ".join(f"{name} uses {share:.1%} of its sectors" for name, share in used.items()))
