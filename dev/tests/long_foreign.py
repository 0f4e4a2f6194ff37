"""CUTLASS's Hopper GEMM and attention kernels, unmodified, give right results on the simulator, and
fault there when one kind of wait or fence is removed. Each program takes minutes to compile."""

import re

import pytest
from gpusim_simulator import program
from harness import simulate

PROGRAMS = {
    "k-major": "hopper_gemm",
    "mn-major": "hopper_gemm",
    "registers": "hopper_gemm",
    "multicast": "hopper_gemm",
    "forward-64": "hopper_fmha",
    "forward-128": "hopper_fmha",
    "backward-64": "hopper_fmha",
}

# The PTX of a wait or fence, and what replaces it. A removed mbarrier wait succeeds at once.
REMOVALS = {
    "mbarrier": (rb"mbarrier\.try_wait\S* (\S+), [^;]*;", rb"setp.eq.u32 \1, 0, 0;"),
    "wgmma.wait": (rb"wgmma\.wait_group[^;]*;", b""),
    "wgmma.fence": (rb"wgmma\.fence[^;]*;", b""),
    "bar.sync": (rb"\bbar\.sync[^;]*;", b""),
    "fence.proxy": (rb"fence\.proxy\.async[^;]*;", b""),
    "bulk.wait": (rb"cp\.async\.bulk\.wait_group[^;]*;", b""),
    "barrier.cluster": (rb"barrier\.cluster\.[^;]*;", b""),
}

# By the PTX ISA, the backward kernel has races: a wgmma reads dS, which other warps of its
# warpgroup wrote, with no barrier between, and Q's stage is released while a wgmma still reads it.
# These edits wait for every wgmma, and add a barrier for the warpgroup after each proxy fence.
BACKWARD_REPAIRS = [
    (rb"(wait_group\S*) 1;", rb"\1 0;"),
    (
        rb"\.loc[^\n]*\s+\{\s+fence\.proxy\.async\S*",
        rb"{.reg.b32 w;shr.u32 w,%tid.x,7;fence.proxy.async;bar.sync w,128;",
    ),
]


def overwritten(binary, pattern, replacement):
    """The binary's PTX is plain text, so it can be edited in place if its length is kept."""
    edited, count = re.subn(pattern, lambda m: m.expand(replacement).ljust(len(m[0])), binary)
    assert count > 0 and len(edited) == len(binary)
    return edited


def race_free_copy(folder, kernel, *edits):
    """A copy of the kernel's program, with the repairs that it needs and then the given edits."""
    binary = program(PROGRAMS[kernel]).read_bytes()
    for edit in (*(BACKWARD_REPAIRS if kernel == "backward-64" else []), *edits):
        binary = overwritten(binary, *edit)
    copy = folder / kernel
    copy.write_bytes(binary)
    copy.chmod(0o755)
    return copy


def check_results(path, kernel, options=""):
    for seed in (0, 1, 2):
        result = simulate(f"--gpu h100 --seed {seed} {options}", path, kernel).succeeds()
        assert result.out.startswith(f"{kernel}:"), str(result)
    return result.out.strip()


@pytest.mark.parametrize("kernel", PROGRAMS)
def test_gives_right_results(note, kernel):
    options = "--allow-races" if kernel == "backward-64" else ""
    if PROGRAMS[kernel] == "hopper_gemm":  # it needs thread 0 to be the one that is elected
        options = "--elect-lowest"
    note(check_results(program(PROGRAMS[kernel]), kernel, options))


def test_backward_races_until_repaired(tmp):
    simulate("--gpu h100", program("hopper_fmha"), "backward-64").faults("race: ", "wgmma read")
    check_results(race_free_copy(tmp, "backward-64"), "backward-64")


@pytest.mark.parametrize(
    "kernel, removal",
    [
        *(
            (kernel, removal)
            for kernel in PROGRAMS
            for removal in ("mbarrier", "wgmma.wait", "wgmma.fence", "bar.sync")
        ),
        # These kernels store their results with TMA.
        *(
            (kernel, removal)
            for kernel in ("mn-major", "multicast", "forward-64", "forward-128", "backward-64")
            for removal in ("fence.proxy", "bulk.wait")
        ),
        ("multicast", "barrier.cluster"),
    ],
)
def test_faults_without(note, tmp, kernel, removal):
    copy = race_free_copy(tmp, kernel, REMOVALS[removal])
    result = simulate("--gpu h100", copy, kernel).faults()
    assert "not simulated" not in result.err and "in this PTX" not in result.err, str(result)
    note(result.err.splitlines()[0].removeprefix("gpusim: fault on GPU 0: ")[:80])
