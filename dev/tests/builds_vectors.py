"""The CPU back end against float64, on every vector path that this machine can run."""

import shutil
from pathlib import Path

import pytest
from harness import build, run
from test_backend import PRECISIONS, check_kernels, own_kernels, processor_flags

KERNEL_TESTS = "@dev/tests/attention @dev/tests/operations @test_gpt_cp"
AVX512 = "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma"
MODEL = "-march=native -Wno-psabi -isystem dev/tests/avx512_model -D__AVX512F__ -D__AVX512DQ__"

# name: the processor flag that it needs, the compiler flags, and how the back end describes itself
X86_PATHS = {
    "sse2": ("sse2", "-march=x86-64", "128-bit vectors,"),
    "avx2": ("avx2", "-mavx2 -mfma", "AVX2,"),
    "avx512": ("avx512vl", AVX512, "AVX-512,"),
    "avx512-bf16": ("avx512_bf16", f"{AVX512} -mavx512bf16", "AVX-512 with bf16"),
    "avx512-modelled": ("avx2", MODEL, "AVX-512,"),
    "avx512-bf16-modelled": ("avx2", f"{MODEL} -D__AVX512BF16__", "AVX-512 with bf16"),
}


@pytest.mark.parametrize(
    "name, precision",
    [(name, p) for name in X86_PATHS for p in PRECISIONS if "bf16" not in name or p == "bf16"],
)
def test_vector_path(name, precision):
    needed, flags, description = X86_PATHS[name]
    if "modelled" in name and X86_PATHS[name.removesuffix("-modelled")][0] in processor_flags():
        pytest.skip("the real instructions are tested instead")
    variables = f"CPU_FLAGS={flags}", "ONEDNN=0", *own_kernels(precision, name)
    if needed not in processor_flags():
        build(precision, name, *variables, targets="@llmc/cpu/attention.o @llmc/cpu/matmul.o")
        pytest.skip(f"it compiles, but this processor has no {needed}")
    check_kernels(build(precision, name, *variables, targets=KERNEL_TESTS), description)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_neon_emulated(precision):
    """These runs call neither MPI nor zlib, so they link without Arm builds of those."""
    jansson = Path("/usr/lib/aarch64-linux-gnu/libjansson.a")
    if not (
        shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64") and jansson.exists()
    ):
        pytest.skip("it needs gcc-aarch64-linux-gnu, libjansson-dev:arm64 and qemu-user")
    mpi = run("mpicc --showme:compile").succeeds().out.strip()
    variables = [
        "MPICC=aarch64-linux-gnu-gcc " + mpi,
        "CPU_FLAGS=-march=armv8-a",
        "LDFLAGS=-static -Wl,--unresolved-symbols=ignore-all",
        "ONEDNN=0",
        f"COMMON_LIBS={jansson} -lm",
    ]
    check_kernels(
        build(precision, "neon", *variables, targets=KERNEL_TESTS), "NEON", "qemu-aarch64"
    )
