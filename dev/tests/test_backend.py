"""The CPU back end against float64, as it is built here. builds_vectors.py has its other paths."""

import platform
import sys
from pathlib import Path

import pytest
from harness import ROOT, SMALL, build, checkpoint, launch, run, sample_text, train

PRECISIONS = ("fp32", "bf16")


def processor_flags():
    if platform.machine() != "x86_64" or sys.platform != "linux":
        pytest.skip("this is not x86-64 Linux")
    return Path("/proc/cpuinfo").read_text().split()


def own_kernels(precision, name):
    """Returns options for make that compile only llmc/cpu/ in the build `name`. The other objects
    do not depend on the vector instructions, so they are links to those of the usual build."""
    usual, options = build(precision), []
    for path in usual.rglob("*.o"):
        if "llmc/cpu" not in str(path):
            link = usual.with_name(f"test-{name}-{precision}") / path.relative_to(usual)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(path)
            options.append(f"--old-file={link.relative_to(ROOT)}")
    return options


def check_kernels(folder, description, *emulator):
    for program in ("attention", "operations"):
        result = run(
            *emulator, folder / "dev/tests" / program, "short" if emulator else ""
        ).succeeds()
        assert description in result.out, str(result)
    run(*emulator, folder / "test_gpt_cp", "-t 200 --channels 48 --layers 1 --doc-mask").passes()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_as_built_here(precision):
    check_kernels(build(precision), precision)


@pytest.mark.parametrize("name", ["finite_differences", "layouts"])
def test_program(name):
    run(build("fp32") / "dev/tests" / name).succeeds()


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "ranks, precision, single_copy",
    [(2, "fp32", "none"), (3, "bf16", "none"), (3, "fp32", "emulated")],
)
def test_transfers(ranks, precision, single_copy):
    env = {"OMPI_MCA_btl_vader_single_copy_mechanism": single_copy}
    launch(build(precision) / "dev/tests/transfers", ranks=ranks, env=env).succeeds()


def test_threads_do_not_change_the_bits(tmp):
    """With our own matrix products: oneDNN promises the same bits only for the same threads."""
    processor_flags()
    folder = build(
        "fp32", "builtin", "ONEDNN=0", *own_kernels("fp32", "builtin"), targets="@train_gpt_cp"
    )
    for threads in (1, 3):
        flags = f"{SMALL} --kv-heads 1 -t 3000 -x 2 --threads {threads} -o"
        run(folder / "train_gpt_cp", "-i", sample_text(tmp), flags, tmp / str(threads)).succeeds()
    assert checkpoint(tmp / "1", 2).read_bytes() == checkpoint(tmp / "3", 2).read_bytes()


def test_onednn_does_not_emulate_bf16(tmp):
    flags = "-i", sample_text(tmp), SMALL, "-t 16 -x 1"
    limits = {"DNNL_MAX_CPU_ISA": "AVX512_CORE", "ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}
    if "avx512f" not in processor_flags():
        pytest.skip("oneDNN emulates bf16 only with AVX-512")
    assert "built-in matmul" in train(*flags, precision="bf16", env=limits).succeeds().out
