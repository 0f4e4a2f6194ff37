"""The simulator against code that is not ours, and its CUDA runtime, cuBLASLt and NCCL."""

import pytest
from gpusim_simulator import WRONG, check_with_and_without_fault, program
from harness import simulate, slow_case


@pytest.mark.parametrize("name", [slow_case("cutlass"), "cub", "instructions"])
def test_gives_right_results(note, name):
    for options in ("--gpu a100 --seed 0", "--gpu rtx4090 --seed 1", "--gpu h100 --seed 2"):
        lines = simulate(options, program(name)).succeeds().out.splitlines()
    note(lines[-1])


@pytest.mark.parametrize("name", ["hopper_cub", "hopper_intrinsics", slow_case("hopper_mma")])
def test_gives_right_results_on_hopper(note, name):
    for seed in (0, 1):
        lines = simulate(f"--gpu h100 --seed {seed}", program(name)).succeeds().out.splitlines()
    note(lines[-1])


@pytest.mark.parametrize(
    "calls, report, options",
    [
        ("pitched", "cudaMemset2D: the destination is out of bounds", ""),
        ("symbols", "cudaMemcpyToSymbol: the destination is out of bounds", ""),
        ("async-allocation", "of a freed allocation", ""),
        ("registered", "of a freed allocation", ""),
        ("managed", WRONG, ""),
        ("host-function", "a host function on a stream must not call CUDA", ""),
        ("cooperative", "a cooperative grid of 16 blocks, but only 15", "--dry --sms 5"),
    ],
)
def test_runtime(calls, report, options):
    check_with_and_without_fault("runtime", calls, report, options)


@pytest.mark.parametrize(
    "rule, report",
    [
        ("map-alignment", "the map must be 64-byte aligned"),
        ("address", "the tensor must be 16-byte aligned"),
        ("rank", "the rank is 6"),
        ("size", "globalDim[1] is 4294967297"),
        ("stride", "globalStrides[0] is 136"),
        ("large-stride", "globalStrides[1] is 1099511627776"),
        ("box", "boxDim[1] is 257"),
        ("narrow-box", "the box is 8 bytes wide"),
        ("element-stride", "elementStrides[1] is 9"),
        ("swizzle", "wider than its swizzle of 128"),
        ("interleave", "needs the 32-byte swizzle"),
        ("fill", "only floats can be filled with NaN"),
        ("entry-points", WRONG),
        ("cluster-grid", "is not a multiple of the cluster (4, 1, 1)"),
        ("cluster-size", "where 1 to 8 are allowed"),
        ("required-cluster", "it requires a cluster of (2, 1, 1)"),
        ("implied-cluster", "is not a multiple of the cluster (2, 1, 1)"),
    ],
)
def test_hopper_launch(rule, report):
    check_with_and_without_fault("hopper_launch", rule, report, "--gpu h100")


def test_printf():
    result = simulate("", program("runtime"), "printf good").succeeds()
    assert result.out == "lane 0:  -1 1.50 ff00000000 even%\nlane 1:  -1 2.50 ff00000000 odd%\n"


def test_only_the_h100_runs_sm_90a():
    simulate("--gpu rtx4090", program("hopper_launch"), "other-gpu good").succeeds()


@pytest.mark.parametrize(
    "misuse, report",
    [
        ("alignment", "A is not aligned to the 256 bytes"),
        ("workspace", "the workspace must be 256-byte aligned"),
        ("bounds", "A is out of bounds"),
        ("ld", "with a leading dimension of 39"),
        ("shapes", "the shapes disagree"),
        ("aux-ld", "a multiple of 8"),
        ("mixed-types", WRONG),
        ("bias-type", WRONG),
        ("bias-gradient", WRONG),
        ("split-k", WRONG),
    ],
)
def test_cublaslt(misuse, report):
    check_with_and_without_fault("cublaslt", misuse, report)


@pytest.mark.parametrize(
    "misuse, report, options",
    [
        ("ungrouped", "deadlock: each of these waits for the next", ""),
        ("order", "deadlock: each of these waits for the next", ""),
        ("send-count", "mismatched calls", ""),
        ("kind", "mismatched calls", ""),
        ("count", "mismatched calls", ""),
        ("type", "mismatched calls", ""),
        ("same-buffer", "writes a buffer that ncclSend uses", ""),
        ("in-place", "not as the in-place form requires", ""),
        ("bounds", "the send buffer is out of bounds", ""),
        ("exited", "which has exited", ""),
        ("absent", "has not joined in 3 seconds", "--timeout 3"),
        ("same-gpu", WRONG, ""),
        ("full", WRONG, ""),
    ],
)
def test_nccl(monkeypatch, misuse, report, options):
    # Otherwise mpirun may kill the ranks, when one has exited, before the simulator reports it.
    monkeypatch.setenv("OMPI_MCA_orte_allowed_exit_without_sync", "1")
    check_with_and_without_fault("nccl", misuse, report, options, ranks=3)


def test_dry_run_matches_collectives():
    simulate("--dry", program("nccl"), "send-count bad", ranks=2).faults("mismatched calls")
