"""Kills, signals, full disks and damaged files: none may cost more than the steps since a save."""

import contextlib
import os
import random
import signal
import subprocess
import time

import pytest
from harness import (
    QUICK,
    ROOT,
    SMALL,
    build,
    checkpoint,
    read_log,
    run,
    sample_text,
    train,
    unchecked,
    words_of,
)

FOREVER = "-t 32 -d 128 -x 100000000 -k constant -u 0"  # no default depends on -x


@contextlib.contextmanager
def started(tmp, *flags, ranks=1, env=None, cwd=None):
    """A trainer in the background. Each rank writes its process id to tmp/pid.RANK."""
    launcher = [ROOT / "scripts/mpirun.sh", ranks] if ranks > 1 else []
    script = ["sh", "-c", 'echo $$ >"$0/pid.${OMPI_COMM_WORLD_RANK:-0}"; exec "$@"', tmp]
    command = words_of(*launcher, script, build("bf16") / "train_gpt_cp", *flags)
    with (tmp / "output").open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        job = subprocess.Popen(command, env=os.environ | QUICK | (env or {}), cwd=cwd, **streams)
    try:
        yield job
    finally:
        job.terminate()
        job.wait(60)


def wait_for(job, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline, job.returncode
        time.sleep(0.0005)


def has_printed(tmp, phrase):
    return lambda: phrase in (tmp / "output").read_text(errors="replace")


def test_killed_at_random_moments(tmp, note):
    """KILLS=200 asks for more."""
    kills, draw, out = int(os.environ.get("KILLS", 10)), random.Random(0), tmp / "killed"
    text = sample_text(tmp, 3000)
    flags = (
        "-i",
        text,
        "-j",
        text,
        "-t 64 -d 128 -n 2 --keep 2 -v 2 -m 1 -k constant -u 0 --cp 2 -z 1",
    )
    in_a_save = 0
    for kill in range(kills):
        with started(tmp, *flags, "-x 1000000 --resume -o", out, ranks=2) as job:
            # Every third job runs until a save, so that the run makes progress.
            wait_for(job, has_printed(tmp, "| loss" if kill % 3 else "saved"))
            time.sleep(draw.random() * 0.15)
            if kill % 2:
                wait_for(job, lambda: any(out.glob("*.partial")))
            os.kill(int((tmp / f"pid.{draw.randrange(2)}").read_text()), signal.SIGKILL)
            assert job.wait(60) != 0 and has_printed(tmp, "signal 9")()
        assert not has_printed(tmp, "passing over")()
        in_a_save += any(out.glob("*.partial"))
    steps = int(max(out.glob("step*s")).stem[5:]) + 3
    for folder in (out, tmp / "whole"):
        train(*flags, "-x", steps, "--resume -o", folder, ranks=2, precision="bf16").succeeds()
    assert checkpoint(out, steps).read_bytes() == checkpoint(tmp / "whole", steps).read_bytes()
    for key in ("step", "loss", "val_loss"):
        assert read_log(out, key) == read_log(tmp / "whole", key), key
    assert in_a_save > 0 and len(list(out.glob("step*"))) == 2
    note(f"{kills} kills, {in_a_save} of them in a save, over {steps} steps")


def test_one_job_to_a_folder(tmp):
    flags = "-i", sample_text(tmp), SMALL, FOREVER, "--resume -o", tmp / "run"
    with started(tmp, *flags) as job:
        wait_for(job, has_printed(tmp, "| loss"))
        train(*flags).rejects("another job is writing")
        job.kill()
    assert "starts from the beginning" in train(*flags, "-x 1").succeeds().out


def two_checkpoints(tmp):
    train("-i", sample_text(tmp), SMALL, "-t 32 -x 4 -n 2 -o", tmp / "run").succeeds()
    return tmp / "run", [checkpoint(tmp / "run", step).read_bytes() for step in (2, 4)]


def test_a_file_that_cannot_grow(tmp):
    out, saved = two_checkpoints(tmp)
    limited = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh"]
    train("--resume -x 6 --keep 1 -o", out, under=[limited]).rejects("step_00000006", "too large")
    assert [path.read_bytes() for path in sorted(out.glob("step*"))] == saved


def test_a_full_disk(tmp):
    out, saved = two_checkpoints(tmp)
    (tmp / "disk").mkdir()
    mount = f"mount -t tmpfs -o size={int(2.6 * len(saved[0]))} none disk"
    if run(["sh", "-c", f"unshare -rm {mount}"], cwd=tmp).status != 0:
        pytest.skip("this machine lets no test mount a small file system")
    script = f'{mount}; cp run/* disk; "$@"; status=$?; cp -r disk after; exit $status'
    options = {"under": [["unshare", "-rm", "sh", "-c", script, "sh"]], "cwd": tmp, "ranks": 2}
    train("--resume -x 6 --keep 1 --cp 2 -o disk", **options).rejects("No space left")
    assert [path.read_bytes() for path in sorted((tmp / "after").glob("step*"))] == saved
    train("--resume -x 6 -o", tmp / "after").succeeds()
    assert read_log(tmp / "after", "step") == [1, 2, 3, 4, 5, 6]


def test_a_damaged_checkpoint_is_passed_over(tmp):
    out, (_, whole) = two_checkpoints(tmp)
    draw, header = random.Random(0), 8 + int.from_bytes(whole[:8], "little")
    places = [0, 5, header - 1, len(whole) - 1, whole.index(b'"crc32"') + 2]
    places += [draw.randrange(header) for _ in range(40)] + draw.sample(range(len(whole)), 5)
    flips = [
        whole[:i] + bytes([whole[i] ^ 1 << draw.randrange(8)]) + whole[i + 1 :] for i in places
    ]
    for damaged in [b"", whole[:100], whole[:-1], *flips]:
        checkpoint(out, 4).write_bytes(damaged)
        said = train("--resume -o", out).succeeds().out
        assert f"passing over a checkpoint: {checkpoint(out, 4)}" in said, said
        assert checkpoint(out, 4).read_bytes() == whole and read_log(out, "step") == [1, 2, 3, 4]

    checkpoint(out, 4).write_bytes(flips[-1])
    train("-i", sample_text(tmp), "-e", checkpoint(out, 4)).rejects("damaged", "checksum")
    train("--resume -x 3 --keep 1 --cp 2 -o", out, ranks=2).succeeds()
    assert sorted(out.glob("step*")) == [checkpoint(out, 3), checkpoint(out, 4)]
    checkpoint(out, 3).write_bytes(b"")
    train("--resume -o", out, ranks=2).rejects("every checkpoint", "damaged")
    assert read_log(out, "step") == [1, 2, 3]


def test_a_checkpoint_missing_on_one_rank(tmp):
    out, saved = two_checkpoints(tmp)
    command = build("fp32") / "train_gpt_cp", "--resume -x 6 --cp 2 -o run"
    mpirun = ROOT / "scripts/mpirun.sh", 1, *command, ": -np 1 -wdir /", *command
    run(*mpirun, cwd=tmp).rejects("on rank 1", "step_00000004", "No such file")
    assert [path.read_bytes() for path in sorted(out.glob("step*"))] == saved


def test_data_cut_while_it_is_read(tmp):
    text = sample_text(tmp)
    with started(tmp, "-i", text, SMALL, FOREVER, "-o", tmp) as job:
        wait_for(job, has_printed(tmp, "| loss"))
        text.write_bytes(b"")
        assert job.wait(60) == 1 and has_printed(tmp, "error: a data file was cut short")()
    steps = read_log(tmp, "step")[-1]
    assert checkpoint(tmp, steps).exists()
    sample_text(tmp)
    assert f"step_{steps:08}" in train("--resume -x", steps + 1, "-o", tmp).succeeds().out


def test_weights_that_are_not_finite(tmp):
    _, (_, whole) = two_checkpoints(tmp)
    start = 8 + int.from_bytes(whole[:8], "little")
    (tmp / "nan").write_bytes(unchecked(whole[:start] + b"\xff" * 4 + whole[start + 4 :]))
    train("-i", sample_text(tmp), "-e", tmp / "nan").rejects("NaN", "tokens.weight")


def test_a_damaged_log_line_of_a_later_step_is_dropped(tmp):
    out, _ = two_checkpoints(tmp)
    checkpoint(out, 4).unlink()
    lines = (out / "log.jsonl").read_text().splitlines()
    (out / "log.jsonl").write_text("\n".join([*lines[:2], lines[2][:20], lines[3], ""]))
    train("--resume -o", out).succeeds()
    assert read_log(out, "step") == [1, 2, 3, 4]
