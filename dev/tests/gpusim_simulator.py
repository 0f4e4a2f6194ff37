"""dev/gpusim catches each kind of fault, and passes the same program without it."""

import re
from pathlib import Path

import pytest
from harness import ROOT, make_once, need_cuda, simulate

WRONG = None  # the fault is not reported as such, but shows in the result


def program(name):
    need_cuda()
    path = Path("build/gpusim/tests") / name
    return make_once(path, path)


def check_with_and_without_fault(name, fault, report, options="", **launch):
    """Seeds 0 and 1 run the work in opposite orders. A wrong result must show in one of them."""
    statuses = []
    for seed in (0, 1):
        simulated = f"--seed {seed} {options}", program(name), fault
        simulate(*simulated, "good", **launch).succeeds()
        bad = simulate(*simulated, "bad", **launch)
        statuses.append(bad.status)
        if report is not WRONG:
            bad.faults(report)
    assert report is not WRONG or (3 in statuses and set(statuses) <= {0, 3}), statuses


@pytest.mark.parametrize(
    "fault, report, options",
    [
        ("poison", WRONG, ""),
        ("shared-poison", WRONG, ""),
        (
            "host-touch",
            "the host touched device memory, at offset 0 of an allocation of 256 bytes",
            "",
        ),
        ("host-pointer", "which is not device memory", ""),
        ("bounds", "a write of 4 bytes at offset 256 of an allocation of 256 bytes", ""),
        ("shared-bounds", "at offset 252 of 252 bytes of shared memory", ""),
        ("copy-bounds", "the destination is out of bounds: 257 bytes", ""),
        ("copy-kind", "the kind is wrong for a copy from host to device", ""),
        ("freed", "of a freed allocation", ""),
        ("alignment", "misaligned: a write of 16 bytes", ""),
        ("grid", "the grid (1, 65536, 1)", ""),
        ("empty-grid", "the grid (0, 1, 1)", ""),
        ("block", "a block of (1025, 1, 1)", ""),
        ("launch-bounds", "allow 1 to 64 threads", ""),
        ("registers", "a block of (1024, 1, 1)", ""),
        ("shared-opt-in", "50176 bytes of dynamic shared memory, over its limit of 49152", ""),
        ("shared-size", "the rtx4090 has 101376 for a block", "--gpu rtx4090"),
        ("memory-size", WRONG, "--gpu rtx4090"),
        ("read-race", "race: a ", ""),
        ("write-race", "race: a ", ""),
        ("warp-race", "race: a read of shared byte", ""),
        ("async-wait", "before the wait for the cp.async", ""),
        ("async-barrier", "with no barrier since the cp.async", ""),
        ("divergence", "needs lanes of the warp that never reach it", ""),
        ("barrier", "deadlock: every warp waits at a barrier", ""),
        ("barrier-shared", "barrier 1 is over-subscribed", ""),
        ("barrier-twice", "barrier 1 is over-subscribed", ""),
        ("barrier-count", "barrier 1, which has 32 of its 64 threads", ""),
        ("async-mbarrier", "before the wait for the cp.async", ""),
        ("block-wait", "warp 0: a change to the memory that it reads", ""),
        ("block-release", "with no release and acquire since the write of thread", ""),
        ("block-acquire", "with no release and acquire since the write of thread", ""),
        ("tickets", WRONG, ""),
        ("global-race", "race: a read of global memory at offset 0", ""),
        ("global-race", "race: a read of global memory at offset 0", "--edges 1"),
        ("shared-flag", "race: a read of shared byte", ""),
        ("lane-spin", "deadlock: every warp waits for something", ""),
        ("same-value", "race: a write of shared byte 0", ""),
        ("reader-0", "race: a ", ""),
        ("reader-1", "race: a ", ""),
        ("reader-2", "race: a ", ""),
        ("assert", "an assert failed", ""),
        ("event-wait", WRONG, ""),
        ("event-record", WRONG, ""),
        ("early-reuse", WRONG, ""),
        ("pinned-reuse", WRONG, ""),
        ("pageable-copy", WRONG, ""),
        ("huge-index", "out of bounds: a write of 1 bytes", "--edges 2"),
        ("instruction", "'pmevent' is not simulated, in unknown_instruction", ""),
        ("call", "cudaGraphCreate is not simulated", ""),
    ],
)
def test_kernel_fault(fault, report, options):
    check_with_and_without_fault("faults", fault, report, options)


def test_only_a_cooperative_launch_can_count_on_all_its_blocks():
    simulate("--seed 2", program("faults"), "residency good").succeeds()
    simulate("--seed 2", program("faults"), "residency bad").faults("7 more blocks cannot start")


def test_allow_races_warns_once():
    result = simulate("--allow-races", program("faults"), "read-race bad")
    assert result.status in (0, 3) and "warning: race: a " in result.err, str(result)
    assert result.err.count("warning") <= 3, str(result)


@pytest.mark.parametrize(
    "fault, report",
    [
        ("init-fence", "no fence.mbarrier_init or fence.proxy.async since its mbarrier.init"),
        ("init-barrier", "the mbarrier at shared byte"),
        ("empty-wait", "race: a bulk write of shared byte"),
        ("full-wait", "race: a "),
        ("few-bytes", "is not ordered after a wait for the mbarrier phase"),
        ("many-bytes", "whose phase 0 lacks 0 of 1 arrivals and 16 bytes"),
        ("first-wgmma-fence", "no wgmma.fence comes before the first wgmma"),
        ("wgmma-fence", "no wgmma.fence between this wgmma and the access to its A register"),
        ("early-release", "is not ordered after a wgmma.wait_group"),
        ("early-accumulator", "an accumulator register of a wgmma in flight"),
        ("early-a", "an A register of a wgmma in flight"),
        ("proxy-fence", "with no fence.proxy.async since the write"),
        ("store-barrier", "race: a "),
        ("store-wait", "is not ordered after a cp.async.bulk.wait_group that"),
        ("read-wait", "is not ordered after a cp.async.bulk.wait_group without .read"),
        ("exit-store", "no cp.async.bulk.wait_group covers this one"),
        ("exit-load", "nothing waited for this copy's mbarrier phase"),
        ("registers", "warps 0 to 3: registers that no other warp of the block gives up"),
        ("turn-acquire", "follows a flag that was not acquired"),
        ("cluster-start", "has not been initialized"),
        ("cluster-end", "of the cluster, which has exited"),
    ],
)
def test_hopper_fault(fault, report):
    for seed in (0, 1):
        simulate(f"--gpu h100 --seed {seed}", program("hopper_faults"), fault, "bad").faults(report)


@pytest.mark.parametrize("name", ["full-wait", "cluster-end", "turn-wait", "layouts", "types"])
def test_hopper_programs_without_their_faults(name):
    """The faults above are variants of the first three of these."""
    for seed in (0, 1, 2, 3, 7):
        simulate(f"--gpu h100 --seed {seed}", program("hopper_faults"), name, "good").succeeds()


def test_seed_changes_the_order_of_bulk_reductions():
    check_with_and_without_fault("hopper_faults", "unordered", WRONG, "--gpu h100")


def test_seed_chooses_the_elected_lane():
    check_with_and_without_fault("hopper_faults", "elected-lane", WRONG, "--gpu h100")
    assumes_lane_0 = program("hopper_faults"), "elected-lane", "bad"
    simulate("--gpu h100 --seed 1 --elect-lowest", *assumes_lane_0).succeeds()


def test_a_slow_reduction_is_passed_by_one_that_does_not_wait_its_turn():
    def status(seed):
        return simulate(
            f"--gpu h100 --seed {seed}", program("hopper_faults"), "turn-wait bad"
        ).status

    assert status(0) == 0 and 3 in map(status, (3, 7, 11, 15))


def test_allow_races_also_allows_a_missing_fence_after_an_init():
    result = simulate("--gpu h100 --allow-races", program("hopper_faults"), "init-fence bad")
    assert "warning: missing fence: a bulk copy uses the mbarrier" in result.succeeds().err


def line_with(words):
    lines = (ROOT / "dev/gpusim/tests/faults.cu").read_text().splitlines()
    return 1 + next(i for i, text in enumerate(lines) if words in text)


def test_report_names_the_callers_of_an_inlined_function():
    line = line_with("a report must also name")
    simulate("", program("faults"), "wrapper bad").faults(f"`, from faults.cu:{line}\n")


def test_report_names_kernel_line_and_thread():
    line = line_with("a report must name")
    simulate("", program("faults"), "bounds bad").faults(
        "in fill, at ", f"faults.cu:{line} `st.global", "by thread (0, 0, 0) of block (2, 0, 0)"
    )


def test_limits_are_those_of_the_named_gpu():
    for fault in ("shared-size", "memory-size"):
        simulate("--gpu a100", program("faults"), fault, "bad").succeeds()


@pytest.mark.parametrize(
    "fault, report",
    [("grid", "the grid"), ("freed", "argument 0 points"), ("copy-bounds", "out of bounds")],
)
def test_dry_run_checks_but_computes_nothing(fault, report):
    simulate("--dry", program("faults"), fault, "bad").faults(report)
    assert simulate("--dry", program("faults"), fault, "good").status == 3


def read_counters(result, kernel):
    report = result.succeeds().err.split(f": {kernel}\n")[1].split("gpusim:")[0]
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", report)}


def test_counters():
    """Two accesses of one column, in one bank or in 32; and 32 words, apart or together."""
    names = "launches", "memory", "shared_cycles", "bank_conflicts", "sectors", "bytes_used"
    for variant, pitch, expected in ("bad", 32, (64, 62, 32)), ("good", 33, (2, 0, 4)):
        result = simulate("--counters", program("faults"), "slow", variant)
        counters = read_counters(result, f"transpose<{pitch}>")
        assert [counters[name] for name in names] == [1, 5, *expected, 128], str(result)


def test_command_line():
    simulate("--gpu v100", "true").rejects("h100, rtx3060, rtx4090, rtx5090", "v100")
    simulate("--gpus many", "true").rejects("--gpus", "many")
    simulate("--fast", "true").rejects("--fast")
    result = simulate("", "true")
    assert result.status == 1 and "-cudart shared" in result.err, str(result)
    simulate("", "sh -c '\"$0\" bounds bad; true'", program("faults")).faults("out of bounds")
