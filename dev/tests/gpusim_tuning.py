"""What can be known of the attention kernels' speed without a GPU."""

import re

import pytest
from harness import build_cuda, need_cuda, run, simulate


@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_no_spills(architecture):
    need_cuda()
    target = f"build/test-spills-{architecture}/llmc/cuda/attention_sm80.o"
    settings = f"GPU_COMPUTE_CAPABILITY={architecture} BUILD=build/test-spills-{architecture}"
    report = run("make -B NVCC_FLAGS=-Xptxas=-v", settings, target).succeeds().err
    spills = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert spills == [("0", "0")] * 9, report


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
