"""Stopping, binding and starting a job. `make test-open-mpi-5` runs these with Open MPI 5 too."""

import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import (
    ANY_MPIRUN,
    QUICK,
    ROOT,
    SMALL,
    build,
    checkpoint,
    read_log,
    run,
    sample_text,
    train,
    words_of,
)
from test_faults import FOREVER, has_printed, started, wait_for


@pytest.mark.parametrize(
    "name, ranks, target",
    [
        ("SIGUSR1", 1, "job"),
        ("SIGTERM", 1, "job"),
        ("SIGINT", 1, "job"),
        ("SIGHUP", 1, "job"),
        ("SIGUSR2", 1, "job"),
        ("SIGQUIT", 1, "job"),
        ("SIGALRM", 1, "job"),
        ("SIGXCPU", 2, "one rank"),
        ("SIGUSR1", 2, "job"),
        ("SIGTERM", 2, "one rank"),
        ("SIGTERM", 2, "job"),
    ],
)
def test_a_signal_saves_the_last_whole_step(tmp, name, ranks, target):
    flags = "-i", sample_text(tmp), SMALL, FOREVER, "-d 1K --cp", ranks, "-o"
    with started(tmp, *flags, tmp / "a", ranks=ranks) as job:
        wait_for(job, has_printed(tmp, "step    3/"))
        pid = job.pid if target == "job" else int((tmp / "pid.1").read_text())
        os.kill(pid, getattr(signal, name))
        status = job.wait(60)
    steps = read_log(tmp / "a", "step")[-1]
    assert status == 75 and has_printed(tmp, f"after step {steps}; --resume")()
    for folder in ("a", "b"):
        train(
            *flags, tmp / folder, "--resume -x", steps + 1, ranks=ranks, precision="bf16"
        ).succeeds()
    assert len({checkpoint(tmp / folder, steps + 1).read_bytes() for folder in "ab"}) == 1
    assert checkpoint(tmp / "a", steps).exists()


@pytest.mark.parametrize("delay", [0.03, 0.1, 0.2, 0.3])
def test_a_signal_during_start_up_is_not_lost(tmp, delay):
    with started(tmp, "-i", sample_text(tmp), SMALL, FOREVER, "-o", tmp, ranks=2) as job:
        time.sleep(delay)
        job.terminate()
        assert job.wait(60) != 0


def test_mpirun_for_one_machine_uses_loopback():
    if "(Open MPI) 4" not in run("mpirun --version").out:
        pytest.skip("only Open MPI 4 has a setting for it")
    uri = run("scripts/mpirun.sh 1 --report-uri - true").succeeds().out
    assert re.findall(r"://([^;]*):\d+", uri) == ["127.0.0.1"], uri


def test_slurm_appends_to_the_output_of_a_requeued_job():
    assert "\n#SBATCH --open-mode=append\n" in (ROOT / "scripts/train_slurm.sh").read_text()


def test_a_signal_abandons_a_long_step(tmp):
    with started(tmp, "-i", sample_text(tmp), SMALL, "-t 32 -d 1024M -o", tmp) as job:
        wait_for(job, (tmp / "log.jsonl").exists)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == 75 and read_log(tmp) == []


@pytest.mark.parametrize("ranks, pipe", [(1, "|"), (2, "|"), (2, "2>&1 |")])
def test_a_closed_pipe_saves(tmp, ranks, pipe):
    piped = ["bash", "-c", '"$@" ' + pipe + ' head -n 20; exit "${PIPESTATUS[0]}"', "bash"]
    result = train("-i", sample_text(tmp), SMALL, FOREVER, "-o", tmp, under=[piped], ranks=ranks)
    assert result.status == 75, str(result)
    assert checkpoint(tmp, read_log(tmp, "step")[-1]).exists()


def test_by_the_clock(tmp):
    flags = "-i", sample_text(tmp), SMALL, FOREVER, "--cp 2 -o", tmp
    result = train(*flags, "--max-minutes 0.08 --checkpoint-minutes 0.005", ranks=2)
    assert result.status == 75 and "stopped by --max-minutes" in result.out, str(result)
    saved = sorted(tmp.glob("step*"))
    assert saved[-1] == checkpoint(tmp, read_log(tmp, "step")[-1]) and 2 <= len(saved) <= 17


def test_a_time_limit_that_allows_no_progress(tmp):
    """The validation after step 2 takes minutes."""
    data = "-i", sample_text(tmp), "-j", sample_text(tmp, 1 << 26)
    flags = *data, SMALL, "-t 32 -x 9 -m 0 -v 2 --resume --max-minutes 0.02 -o", tmp / "run"
    assert train(*flags).status == 75
    train(*flags).rejects("--max-minutes 0.02", "val 2", "no progress")
    assert checkpoint(tmp / "run", 2).exists()


@pytest.fixture
def script_in_a_step(tmp):
    """A function that starts a script as the leader of a process group, as a terminal does, and
    returns it once its trainer has done a step."""
    jobs = []

    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # tests that run in the background ignore it

    def start(*command, **env):
        trainer = {"TRAINER": str(build("bf16") / "train_gpt_cp")}
        options = {"env": os.environ | QUICK | ANY_MPIRUN | trainer | env}
        with (tmp / "output").open("w") as output:
            options |= {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            jobs.append(
                subprocess.Popen(words_of(*command), preexec_fn=as_in_a_terminal, **options)
            )
        wait_for(jobs[-1], has_printed(tmp, "step    1/"))
        return jobs[-1]

    yield start
    for job in jobs:
        job.terminate()
        job.wait(60)


def slow_to_save(tmp):
    """A trainer whose ranks need 2.5 seconds to obey a signal, as in the middle of a long step.
    That is longer than mpirun waits before it kills them."""
    script = tmp / "trainer"
    script.write_text(
        "#!/bin/bash\nset -m\n"
        f"'{build('bf16')}/train_gpt_cp' \"$@\" &\n"
        "trap 'sleep 2.5; kill -USR1 $!' USR1 TERM\n"
        "while kill -0 $! 2>/dev/null; do wait $!; done; wait $!\n"
    )
    script.chmod(0o755)
    return script


def small_run(tmp):
    return (
        "-i",
        sample_text(tmp),
        "--layers 1 --channels 64 --heads 8 --vocab 256",
        FOREVER,
        "-o",
        tmp / "run",
    )


def fake_scontrol(tmp):
    (tmp / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"\n')
    (tmp / "scontrol").chmod(0o755)
    return {"PATH": f"{tmp}:{os.environ['PATH']}", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "123"}


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@pytest.mark.parametrize("script", ["mpirun.sh", "train_node.sh", "train_slurm.sh"])
def test_a_script_saves(tmp, script_in_a_step, script, name):
    """The signal goes to the whole process group, as a terminal's Ctrl-C does."""
    trainer = slow_to_save(tmp)
    first = {"mpirun.sh": [2, trainer], "train_node.sh": ["ring"], "train_slurm.sh": []}[script]
    command = ROOT / "scripts" / script, first, *small_run(tmp), "--resume"
    job = script_in_a_step(*command, TRAINER=str(trainer), **fake_scontrol(tmp))
    os.killpg(job.pid, getattr(signal, name))
    assert job.wait(60) == 75, (tmp / "output").read_text()[-2000:]
    assert checkpoint(tmp / "run", read_log(tmp / "run", "step")[-1]).exists()
    assert not has_printed(tmp, "scontrol")()


@pytest.mark.parametrize("name, kill", [("SIGTERM", os.kill), ("SIGINT", os.killpg)])
def test_the_demo_saves(tmp, script_in_a_step, name, kill):
    """In a copy whose `make` does nothing, with the tests' build."""
    shutil.copytree(ROOT / "scripts", tmp / "scripts")
    (tmp / "Makefile").write_text("all:\n")
    slow_to_save(tmp).rename(tmp / "train_gpt_cp")
    env = {"MODEL": "-e tiny", "OUT": str(tmp / "run"), "DEVICE": "cpu"}
    job = script_in_a_step(tmp / "scripts/demo.sh", sample_text(tmp), **env)
    kill(job.pid, getattr(signal, name))
    assert job.wait(60) == 75, (tmp / "output").read_text()
    assert checkpoint(tmp / "run/short", read_log(tmp / "run/short", "step")[-1]).exists()


@pytest.mark.parametrize("flag", ["--resume", ""])
def test_slurm_requeues_at_its_time_limit(tmp, script_in_a_step, flag):
    command = ROOT / "scripts/train_slurm.sh", *small_run(tmp), flag
    job = script_in_a_step(*command, **fake_scontrol(tmp))
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 75 and has_printed(tmp, "scontrol requeue 123")() == bool(flag)


@pytest.mark.parametrize("names", ["SIGINT SIGINT", "SIGKILL"])
def test_no_rank_outlives_the_script(tmp, script_in_a_step, names):
    """The rank ignores SIGUSR1. It holds a pipe open, which therefore ends when the rank does."""
    os.mkfifo(tmp / "pipe")
    pipe = os.open(tmp / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    rank = ["sh", "-c", 'trap "" USR1; exec 3>"$0/pipe"; echo "step    1/1"; exec sleep 99', tmp]
    job = script_in_a_step(ROOT / "scripts/mpirun.sh", 1, rank)
    assert not select.select([pipe], [], [], 0)[0]
    for name in names.split():
        os.killpg(job.pid, getattr(signal, name))
        time.sleep(0.5)
    job.wait(60)
    assert select.select([pipe], [], [], 30)[0]
    os.close(pipe)


@pytest.mark.parametrize(
    "variables",
    ["SLURM_STEP_NUM_TASKS=4", "SLURM_STEP_NUM_TASKS=4 PMI_RANK=0", "PMI_SIZE=4 PMI_RANK=0"],
)
def test_tasks_that_would_train_alone(tmp, variables):
    """The variables are those of srun without MPI, of `srun --mpi=pmi2`, and of MPICH's mpiexec."""
    env = dict(pair.split("=") for pair in variables.split()) | ANY_MPIRUN
    flags = "-i", sample_text(tmp), SMALL, "-t 16 -x 1"
    train(*flags, env=env).rejects("4 tasks", "1 rank", "--mpi=pmix")
    train(*flags, ranks=2, env={"SLURM_STEP_NUM_TASKS": "4"}).succeeds()  # mpirun in a Slurm job


def threads_of(result):
    return int(re.search(r"(\d+) threads? per rank", result.succeeds().out)[1])


def test_ranks_divide_the_cores(tmp):
    """Under mpirun's own defaults, which bind a lone rank to one core."""
    flags = "-i", sample_text(tmp), SMALL, "-t 16 -x 1"
    env = {"OMP_NUM_THREADS": None}
    cores = threads_of(train(*flags, env=env))
    if sys.platform == "linux" and not Path("/sys/fs/cgroup/cpu.max").exists():
        assert cores == len(os.sched_getaffinity(0))
    assert threads_of(train(*flags, env=env | {"OMP_PROC_BIND": "true"})) == cores
    program = build("fp32") / "train_gpt_cp"
    mpirun = "mpirun --allow-run-as-root --mca plm_rsh_agent false -np 1"
    assert threads_of(run(mpirun, program, *flags, env=env)) >= cores
    assert threads_of(run(ROOT / "scripts/mpirun.sh", 1, program, *flags, env=env)) == cores
    assert threads_of(train(*flags, ranks=2, env=env)) == max(1, cores // 2)
    assert threads_of(train(*flags, ranks=2, env={"OMP_NUM_THREADS": "3"})) == 3
    assert threads_of(train(*flags, "--threads 5", env={"OMP_NUM_THREADS": "3"})) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds ranks")
@pytest.mark.parametrize("binding", ["--bind-to hwthread", "--map-by hwthread"])
def test_a_chosen_binding_is_kept(tmp, binding):
    command = build("fp32") / "train_gpt_cp", "-i", sample_text(tmp), SMALL, "-t 16 -x 1"
    env = ANY_MPIRUN | {"OMP_NUM_THREADS": None}
    given = int(run("mpirun -np 1", binding, "nproc", env=env).succeeds().out)
    assert threads_of(run("mpirun -np 1", binding, *command, env=env)) == given
