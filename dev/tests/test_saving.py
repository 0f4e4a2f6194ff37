"""A run that is killed, or that meets an error, has a recent checkpoint without asking for one."""

import re
import signal

import pytest
from harness import (
    SMALL,
    build,
    checkpoint,
    launch,
    read_log,
    read_safetensors,
    run,
    sample_text,
    train,
)
from test_faults import FOREVER, has_printed, started, wait_for
from test_input import masked_shard, shard

# Under this library, each reading of the monotonic clock is 0.1 s after the one before it.
FAST_CLOCK = """
#include <time.h>
int clock_gettime(clockid_t clock, struct timespec* time) {
    static long tenths = 1;
    *time = (struct timespec){tenths / 10, tenths % 10 * 100000000};
    tenths += clock == CLOCK_MONOTONIC;
    return 0;
}
"""


@pytest.fixture(scope="module")
def fast_clock(tmp_path_factory):
    """An environment in which a minute is about a hundred small steps, however long they take."""
    folder = tmp_path_factory.mktemp("clock")
    (folder / "clock.c").write_text(FAST_CLOCK)
    run("mpicc -shared -fPIC clock.c -o clock.so", cwd=folder).succeeds()
    return {"LD_PRELOAD": str(folder / "clock.so")}


def steps_in(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("step_*.safetensors"))


def saved_steps(out):
    return [int(step) for step in re.findall(r"^saved .*step_(\d+)", out, re.MULTILINE)]


@pytest.mark.parametrize("output", ["-o run", ""])
def test_a_killed_run_loses_a_minute(tmp, fast_clock, output):
    flags = "-i", sample_text(tmp), SMALL, FOREVER, output
    with started(tmp, *flags, env=fast_clock, cwd=tmp) as job:
        wait_for(job, lambda: len(saved_steps((tmp / "output").read_text())) >= 4)
        job.kill()
    (folder,) = tmp.glob("run" if output else "runs/*")
    kept, saves = steps_in(folder), saved_steps((tmp / "output").read_text())
    assert 1 <= len(kept) <= 2
    assert read_log(folder, "step")[-1] - kept[-1] <= saves[2] - saves[1] + 1
    # This leaves out the clock's readings between steps.
    seconds_of_a_step = read_log(folder, "seconds")[-1]
    assert 30 < (saves[2] - saves[1]) * seconds_of_a_step <= 60

    end = kept[-1] + 3
    train(*flags, "--resume -x", end, cwd=tmp, precision="bf16").succeeds()
    train(*flags, "-x", end, "-o whole", cwd=tmp, precision="bf16").succeeds()
    assert steps_in(folder) == [end] and read_log(folder) == read_log(tmp / "whole")
    assert checkpoint(folder, end).read_bytes() == checkpoint(tmp / "whole", end).read_bytes()


@pytest.mark.parametrize(
    "flags, kept, has_others",
    [
        ("-n 400", [400, 800, 1000], True),
        ("-n 400 --keep 2", [800, 1000], True),
        ("--checkpoint-minutes 0", [1000], False),
    ],
)
def test_the_checkpoints_that_were_asked_for_stay(tmp, fast_clock, flags, kept, has_others):
    words = "-i", sample_text(tmp), SMALL, "-t 8 -x 1000", flags, "-o", tmp
    out = train(*words, env=fast_clock).succeeds().out
    assert steps_in(tmp) == kept and (len(saved_steps(out)) > 4) == has_others


def test_a_run_without_a_folder(tmp, fast_clock):
    flags = "-i", sample_text(tmp), SMALL, "-t 8 -x 300 -s 10 -g 1"
    assert "saved nothing" in train(*flags, "-x 2", cwd=tmp).succeeds().out
    assert "saved" not in train(*flags, "-o none", cwd=tmp, env=fast_clock).succeeds().out
    train(*flags, "--resume", cwd=tmp).rejects("-o DIR")
    stopped = train(*flags, "-x 10000000 --max-minutes 0.01", cwd=tmp)
    assert stopped.status == 124 and "saved nothing" in stopped.out, str(stopped)
    assert [path.name for path in tmp.iterdir()] == ["text20000.txt"]

    out = train(*flags, cwd=tmp, env=fast_clock).succeeds().out
    folder = tmp / re.search(r"this run saves in (runs/\S+);", out)[1]
    assert steps_in(folder) == [300] and read_log(folder, "step") == list(range(1, 301))
    assert len((folder / "samples.jsonl").read_text().splitlines()) == 30


def test_several_ranks_share_the_new_folder(tmp):
    train("-i", sample_text(tmp), SMALL, "-t 8 -x 3 -n 2", cwd=tmp, ranks=2).succeeds()
    train("--resume -x 4", cwd=tmp, ranks=2).succeeds()
    (folder,) = tmp.glob("runs/*")
    assert steps_in(folder) == [2, 3, 4]


@pytest.mark.parametrize("ranks, bad_split", [(1, "-i"), (2, "-i"), (2, "-j")])
def test_a_bad_token_saves_the_step_before_it(tmp, ranks, bad_split):
    """The token is in sequence 81, and between the pieces that are read at the start."""
    tokens = [1, 2, 3, 4] * (3 << 19)
    (tmp / "good.bin").write_bytes(shard(tokens))
    tokens[81 * 256 + 9] = 999
    (tmp / "bad.bin").write_bytes(shard(tokens))
    data = "-i bad.bin" if bad_split == "-i" else "-i good.bin -j bad.bin -v 40 -m 0"
    flags = data, SMALL, "--layers 1 -t 256 -d 512 --shuffle 0 -x 99 -o run"
    train(*flags, cwd=tmp, ranks=ranks).rejects("token 999 at offset 20745")
    assert steps_in(tmp / "run") == [40] and read_log(tmp / "run", "step")[-1] == 40
    assert read_log(tmp / "run", "val_loss") == []


def test_a_trace_that_cannot_grow_saves(tmp):
    limited = ["sh", "-c", 'ulimit -f 400; exec "$@"', "sh"]
    flags = "--layers 1 --channels 8 --heads 1 -t 8 -x 10000000 --trace trace -o run"
    result = train("-i", sample_text(tmp), flags, under=[limited], cwd=tmp)
    result.rejects("cannot write trace")
    assert steps_in(tmp / "run") == read_log(tmp / "run", "step")[-1:]


def test_a_loss_that_diverges_keeps_the_older_checkpoint(tmp):
    flags = "-t 32 -x 200 -n 2 --keep 1 -l 2 -u 0 -c 2 -o"
    train("-i", sample_text(tmp), SMALL, flags, tmp).rejects("training stops")
    last = read_log(tmp, "step")[-1]
    assert last > 2 and steps_in(tmp) == sorted({last // 2 * 2, last})
    assert read_safetensors(checkpoint(tmp, last))[0]["step"] == str(last)


def test_counting_the_targets_of_a_huge_step_can_be_stopped(tmp):
    (tmp / "masked.bin").write_bytes(masked_shard([1, 2, 3, 4] * 99))
    flags = "-i", tmp / "masked.bin", SMALL, "-t 32 -d 100000M -o", tmp / "run"
    train(*flags, "--max-minutes 0.01", timeout=60).rejects("no time to finish step 1")
    with started(tmp, *flags) as job:
        wait_for(job, has_printed(tmp, "output "))
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 75


def test_a_limit_on_cpu_time_saves(tmp):
    limited = ["bash", "-c", 'ulimit -S -t 1; exec "$@"', "bash"]
    program = build("bf16") / "train_gpt_cp"
    result = launch(program, "-i", sample_text(tmp), SMALL, FOREVER, "-o", tmp, under=[limited])
    assert result.status == 75 and "stopped by SIGXCPU" in result.out, result.err
    assert steps_in(tmp) == read_log(tmp, "step")[-1:]
