"""What a cluster needs of the CUDA back end, on dev/gpusim: overlap, memory and timeouts."""

import os
import re
import shutil
from collections import defaultdict

import pytest
from gpusim_basics import train
from harness import (
    ROOT,
    SMALL,
    build_cuda,
    checkpoint,
    mutant,
    run,
    sample_text,
    simulate,
)
from test_plan import plans

ATTENTION = "hopper_|flash_|plain_"


def read_totals(result, gpu=0):
    line = re.search(rf"GPU {gpu}: (host_waits=.*)", result.succeeds().err)[1]
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)}


def test_a_dry_run_estimates_the_bytes_moved(tmp, note):
    flags = "-i", sample_text(tmp), "--layers 1 -t 128 -b 16 -x 1"
    moved = []
    for options in ("--counters", "--counters --dry"):
        result = train(options, *flags)
        kernels = re.findall(r"GPU 0: (.*)\n.* bytes_moved=(\d+)", result.err)
        moved.append(sum(int(count) for name, count in kernels if not re.search(ATTENTION, name)))
        assert read_totals(result)["kernel_bytes"] == sum(int(count) for _, count in kernels)
    assert abs(moved[1] / moved[0] - 1) < 0.02
    note(f"{moved[1] / moved[0]:.3f} of a full execution's")


def test_the_table_of_one_step():
    """In each of 2 layers, a ring of 2 sends KV in both passes, and then dKV."""
    trainer = build_cuda("bf16") / "train_gpt_cp"
    out = run("python3 dev/bench/counters.py 2", trainer, "-t 256 --cp 2").succeeds().out
    assert "| groups of sends and receives | 6 |" in out and "| host waits | 1 |" in out, out
    assert "adamw" in out and "hopper" not in out, out


# ---------------------------------------------------------------------------------------------
# What the streams queue


def read_streams(log):
    """Returns the names of the work in a file of --log, in the order queued. With each comes the
    set of the work that must finish before it starts, as an integer with a bit for each index."""
    names, before = [], []
    entries = defaultdict(list)  # of each stream: a position, and the work that has finished there
    seen_by_host = 0

    def finished_at(point):
        stream, position = point.split(":")
        return next((done for at, done in reversed(entries[stream]) if at <= int(position)), 0)

    for line in log.read_text().splitlines():
        point, name = line.split(" ", 1)
        is_wait = name.startswith("wait ")
        awaited = finished_at(name.removeprefix("wait ")) if is_wait else 0
        if point == "host":
            seen_by_host |= awaited
            continue
        done = finished_at(point) | awaited | seen_by_host
        if not is_wait:
            before.append(done)
            done = done | 1 << len(names)
            names.append(name)
        stream, position = point.split(":")
        entries[stream].append((int(position), done))
    return names, before


def can_overlap(before, a, b):
    return not before[a] & 1 << b and not before[b] & 1 << a


def overlaps(tmp, program, flags):
    """For each of the ring's transfers, the attention kernels that can run at the same time. They
    are numbered from 0, and must be queued after the transfer, so that it gets its SMs first."""
    options = f"--dry --gpu h100 --log '{tmp}/log'"
    simulate(options, program, "--layers 1 -t 1K --cp 4 --attention hopper", flags, ranks=4)
    names, before = read_streams(tmp / "log.1")
    transfers = [i for i, name in enumerate(names) if name.startswith("ncclSendRecv")][1:]
    assert {names[i] for i in transfers} == {"ncclSendRecv on 8 blocks"}
    kernels = [i for i, name in enumerate(names) if "hopper_" in name and i > transfers[0]]
    return [
        [n for n, k in enumerate(kernels) if k > i and can_overlap(before, i, k)] for i in transfers
    ]


def test_a_ring_step_overlaps_its_transfer(tmp):
    """Kernels 0 to 3 are the forward pass. KV is sent during the first three steps of each pass.
    A step's dKV is sent during the next step, so only the last one has nothing to overlap."""
    program = build_cuda("bf16") / "test_gpt_cp"
    assert overlaps(tmp, program, SMALL) == [[0], [1], [2], [4], [5], [6], [6], [7], []]

    old = "    gpu.transfer_in_flight = true;"
    new = old + "stream_wait_stream(gpu.compute, gpu.transfers);"
    program = mutant(tmp, "llmc/cuda/nccl.c", old, new, device="cuda", precision="bf16")
    assert overlaps(tmp, program, SMALL) == [[]] * 9


def test_a_group_has_one_message_for_each_peer_and_direction(tmp):
    def groups(program):
        flags = SMALL, "--layers 1 -t 2K --cp 3 --cp-scheme balanced"
        simulate(f"--dry --log '{tmp}/log'", program, *flags, ranks=3)
        return "".join(log.read_text() for log in tmp.glob("log.*"))

    log = groups(build_cuda("fp32") / "test_gpt_cp")
    assert "ncclSendRecv" in log and "several messages" not in log
    edit = "llmc/cuda/nccl.c", "[m->is_send]++ != n", "[m->is_send] != n"
    assert "several messages" in groups(mutant(tmp, *edit, device="cuda"))


def test_ranks_that_share_a_gpu_can_use_nccl():
    """As scripts/gpu_check.sh starts them."""
    exports = "NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK"
    command = ["sh", "-c", f'{exports} exec "$@"', "sh"], build_cuda("bf16") / "test_gpt_cp"
    out = simulate("--gpus 1 --gpu h100", *command, SMALL, "-t 300 --cp 2", ranks=2).passes().out
    assert ", NCCL\n" in out, out


@pytest.mark.parametrize("layout, expected", [("-z 0", 1), ("--tp 2 --sp -z 1", 3)])
def test_collectives_for_a_layers_gradients_and_weights(tmp, layout, expected):
    """They are the ones that a second step adds, but a second micro-batch does not."""

    def count(layers, steps, micro_batches):
        flags = f"--layers {layers} -x {steps} -d {64 * micro_batches} -t 64 --cp 2 --heads 4"
        ranks = 4 if "--tp" in layout else 2
        result = train("--dry --counters", "-i", sample_text(tmp), flags, layout, ranks=ranks)
        return read_totals(result)["collectives"]

    one, three = (count(layers, 2, 1) - count(layers, 1, 2) for layers in (1, 3))
    assert three - one == 2 * expected


# ---------------------------------------------------------------------------------------------
# Stalls, memory and repeatability


def test_the_watchdog_ends_a_job_whose_cuda_calls_all_block(tmp):
    """A watchdog whose timer also polls the GPU blocks with them, until the simulator gives up."""
    options = "--dry --queue 4 --stall 7 --timeout 6"
    flags = SMALL, "-t 64 --cp 2 --comm-timeout 1"
    program = build_cuda("bf16") / "test_gpt_cp"
    simulate(options, program, *flags, ranks=2).rejects("not answered for 1 s")

    old = "        const bool active ="
    new = "if (watchdog.polls[0]) { watchdog.polls[0](); }" + old
    program = mutant(tmp, "llmc/job/watchdog.c", old, new, device="cuda", precision="bf16")
    simulate(options, program, *flags, ranks=2).faults("still waits for a stalled collective")


@pytest.mark.parametrize(
    "layout, ranks, nccl_mib",
    [
        ("--cp 1", 1, 0),
        ("--cp 4 --cp-layout zigzag", 4, 12 * 8 * (1 + 2)),
        ("--cp 8 --cp-scheme ulysses", 8, 12 * (32 * 7 + 8 * 2)),
    ],
)
def test_free_memory_is_what_nccl_leaves(tmp, layout, ranks, nccl_mib):
    """An H100 has 81,559 MiB. The context takes 1,024, the workspace 32, and 256 stay free."""
    flags = "-i", sample_text(tmp), "--channels 512 --heads 8 -t 16K -b 50000", layout
    free = f"{(81559 - 1024 - 32 - 256 - nccl_mib) / 1024:.1f} GiB"
    train("--dry --gpu h100", *flags, ranks=ranks).rejects(f"a rank can have {free}")
    listed = plans(*flags, "--gpu h100 --plan", ranks)
    assert listed[f"{layout} -z 0 -r 0"].nccl == nccl_mib << 20


def test_nvlink_sharp_is_off_unless_asked_for(tmp):
    def weights(seed, sharp):
        folder = tmp / f"{seed}-{sharp}"
        flags = "-i", sample_text(tmp), SMALL, "--layers 1 -t 16 -x 1 --attention plain -o", folder
        env = {"NCCL_NVLS_ENABLE": sharp}
        train(f"--gpu h100 --seed {seed}", *flags, ranks=3, env=env).succeeds()
        return checkpoint(folder, 1).read_bytes()

    assert weights(0, None) == weights(1, None)
    assert weights(0, "1") != weights(1, "1")


def gpu_check(tmp, programs=None, **env):
    """Runs a copy of the script, with shell scripts in place of nvidia-smi, make and `programs`."""
    gpus = "'0, GPU-aaa, 12288, 8.6' '1, GPU-bbb, 81920, 8.0' '2, GPU-ccc, 81559, 9.0'"
    smi = f"case $1 in *=name) echo Card ;; *) printf '%s\\n' {gpus} ;; esac"
    for name, script in ({"nvidia-smi": smi, "make": "true"} | (programs or {})).items():
        (tmp / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp / name).chmod(0o755)
    for name in ("scripts/gpu_check.sh", "data/sample.txt"):
        (tmp / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp / name)
    env["PATH"] = f"{tmp}:{os.environ['PATH']}"
    return run(tmp / "scripts/gpu_check.sh", tmp / "report", env=env)


def test_a_skipped_check_shows_in_the_verdict(tmp):
    result = gpu_check(tmp, NO_MULTI_GPU="1", ONLY="transfers")
    assert result.status == 2 and "| INCOMPLETE: 0 failed, 1 skipped |" in result.out, str(result)


def test_gpu_check_goes_on_with_the_next_kernels_and_ends_with_a_table(tmp):
    step = "step 3/3 | loss 9.5 | norm 2.1 | lr 1e-3 | 3.2 s | 41k tok/s | 300TFLOP/s | MFU 30.3%"
    programs = {
        "build/cuda-bf16/dev/tests/attention": '[ "$1" != hopper ]',
        "build/cuda-bf16/dev/bench/attention": "printf '%sward 1 s 250000 GFLOP/s\\n' for back",
        "build/cuda-bf16/train_gpt_cp": f"echo '{step}'",
    }
    result = gpu_check(tmp, programs, CUDA_VISIBLE_DEVICES="2", ONLY="attention bf16|ring of|d12")
    assert result.status == 1 and "--attention ampere" in (tmp / "report").read_text()
    for row in (
        "| Card, ampere attention | Measured |",
        "16384 × 12 × 64 | 250 forward, 250 backward TFLOP/s |",
        "one GPU | 3.2 s, 41k tok/s, MFU 30.3% |",
        "| FAIL: 1 failed, 1 skipped |",
    ):
        assert row in result.out, str(result)


@pytest.mark.parametrize(
    "visible, gpus, has_hopper",
    [
        (None, 3, False),
        ("2,0", 2, True),
        ("GPU-cc", 1, True),
        ("1,7,2", 1, False),
        ("", 0, False),
    ],
)
def test_gpu_check_uses_the_visible_gpus(tmp, visible, gpus, has_hopper):
    out = gpu_check(tmp, CUDA_VISIBLE_DEVICES=visible, ONLY="^$").succeeds().out
    assert f"visible GPUs: {gpus}\n" in out, out
    assert ("needs compute capability 9.0" not in out) == has_hopper, out
