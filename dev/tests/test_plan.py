"""--plan against real runs, and the memory that -r and CP save."""

import re
from typing import NamedTuple

import pytest
from harness import ANY_MPIRUN, SMALL, checkpoint, read_log, run, sample_text, train


class Plan(NamedTuple):
    memory: int
    nccl: int
    host: int
    sent: int
    balance: float
    seconds: float


def plans(*flags):
    """Each layout's flags and its plan, in the order listed."""
    out = train(*flags, "--all-layouts", precision="bf16").succeeds().out
    layout = r"--cp.*-r \d(?: --offload \w+)?"
    rows = re.findall(
        rf"^ *(\S+) +(\d+) +(\d+) +(\d+) +(\d+) +(\S+) .*?  ({layout})", out, re.MULTILINE
    )
    return {r[6]: Plan(*map(int, r[1:5]), float(r[5]), float(r[0])) for r in rows}


@pytest.mark.parametrize("sample", range(12))
def test_matches_the_run(tmp, note, sample):
    model = "--channels 96 --heads 12 --kv-heads 3 -t 301 -b 2 -d 1505"
    ranks = (4, 6, 8)[sample % 3]
    listed = plans(model, "--plan", ranks)
    flags = sorted(listed)[sample * 37 % len(listed)]
    options = {"ranks": ranks, "precision": "bf16"}
    train("-i", sample_text(tmp), model, flags, "-x 1 -o", tmp, **options).succeeds()
    if "balanced" not in flags:  # it sends less for the last micro-batch, which is not full
        assert read_log(tmp, "cp_bytes") == [listed[flags].sent]
    assert read_log(tmp, "peak_bytes") == [listed[flags].memory]
    note(flags)


def test_matches_a_balanced_run(tmp):
    model = "--channels 96 --heads 12 --kv-heads 3 -t 301 -b 2 -d 1204 --window 99"
    flags = "--cp 6 --cp-scheme balanced --ulysses 2 -z 0 -r 0"
    listed = plans(model, "--plan 6")
    train(
        "-i", sample_text(tmp), model, flags, "-x 1 -o", tmp, ranks=6, precision="bf16"
    ).succeeds()
    assert read_log(tmp, "cp_bytes") == [listed[flags].sent]
    assert read_log(tmp, "peak_bytes") == [listed[flags].memory]
    for layout, plan in listed.items():
        assert plan.memory <= listed[layout.replace("balanced", "megatron")].memory, layout


@pytest.mark.parametrize(
    "mask, contiguous, zigzag, striped",
    [
        ("", 1.88, 1.00, 1.01),
        ("--window 512", 1.25, 1.27, 3.99),
    ],
)
def test_balance(mask, contiguous, zigzag, striped):
    """As counted tile by tile over the whole mask."""
    listed = plans("-t 128K --plan 8 --cp 8 --ulysses 1 -z 0 -r 0", mask)
    kinds = "contiguous", "zigzag", "striped"
    balances = [listed[f"--cp 8 --cp-layout {kind} -z 0 -r 0"].balance for kind in kinds]
    assert balances == [contiguous, zigzag, striped]


def test_the_command_runs(tmp):
    text = sample_text(tmp).rename(tmp / "it's text")
    out = train("-i", text, SMALL, "-t 2K -x 1 --plan 2 -o", tmp / "run").succeeds().out
    assert "estimate" in out and not (tmp / "run").exists()
    run(["sh", "-c", out.splitlines()[-1]], env=ANY_MPIRUN).succeeds()
    assert checkpoint(tmp / "run", 1).exists()


def test_the_best_ten_are_readable():
    flags = "-e d12 -t 128K --plan 8 --gpu h100"
    out = train(flags, "-x 1000", precision="bf16").succeeds().out
    rows = re.findall(r"^ *\S+ +\S+ GiB +\S+ .iB .*?  (--cp.*)", out, re.MULTILINE)
    assert rows == list(plans(flags))[:10] and "--all-layouts" in out, out
    assert "The run has 1000 steps" in out and "with 78.4 GiB free each" in out, out
    assert out.endswith(f'-x 1000 -i "$DATA" -d 131072 {rows[0]}\n'), out


def test_the_command_has_each_flag_of_the_layout_once():
    layout = "--cp 2 --tp 2 --sp -z 1 -r 2 --offload activations --loss-chunk 512"
    command = train("-t 4K --plan 4", layout).succeeds().out.splitlines()[-1].split()
    for flag in re.findall(r"-[-a-z]+", layout):
        assert command.count(flag) == 1, command


def test_the_estimate_follows_the_kernels():
    def seconds(*flags):
        return plans("-e d12 -t 128K --plan 1 --gpu h100", *flags)["--cp 1 -z 0 -r 0"].seconds

    hopper, ampere, plain = (seconds("--attention", k) for k in ("hopper", "ampere", "plain"))
    assert seconds("--atomic-dq") < seconds() == hopper < ampere < plain
    for gpu, kernels in (("h100", "hopper"), ("a100", "ampere")):
        assert f"the {kernels} attention" in train("--plan 1 --gpu", gpu, precision="bf16").out
    train("--plan 1 --gpu a100 --attention hopper", precision="bf16").rejects("--attention auto")


def test_the_default_loss_chunk():
    for machine, chunk in (("--gpu h100", 8192), ("", 1280)):
        flags = "-e d12 -t 16K --plan 1", machine
        assert plans(*flags) == plans(*flags, "--loss-chunk", chunk)


def test_zero_with_one_replica():
    flags = "--plan 2 --tp 2 -r 0"
    assert all("-z 0" in layout for layout in plans(flags))
    assert list(plans(flags, "-z 1")) == [layout.replace("-z 0", "-z 1") for layout in plans(flags)]


def test_machines():
    assert "-r 0" in next(iter(plans("-e d12 -t 128K --plan 1 --gpu h100")))
    assert "-r 2" in next(iter(plans("-e d12 -t 128K --plan 1 --gpu rtx4090")))
    assert "None fits" in train("-e d12 -t 128K --plan 1 --gpu-memory 2").succeeds().out
    for network, has_idle_ranks in ((50, False), (0.1, True)):
        best = next(
            iter(plans("-e d24 -t 128K --plan 16 --gpu a100 --network-gbs", network, "--tp 1"))
        )
        assert best.startswith("--cp 16") != has_idle_ranks, best
    assert len(plans("-e d24 -t 16M --plan 4096 --gpu h100")) > 1000
    train("--plan 2 --gpu a1000").rejects("H100", "--gpu-memory")
    train("--plan 3 --cp 2").rejects("no layout of 3")


def test_the_rejection_quotes_a_layout(tmp):
    train("-i", sample_text(tmp), "-e d48 -t 16K -b 10000").rejects("needs", "-r 2", "--plan")


@pytest.mark.parametrize("scheme", ["--cp-scheme ring", "--cp-scheme ulysses"])
def test_activations_fall_with_cp(scheme):
    """Past the parameters, and logits for one chunk of tokens."""
    for recompute in range(3):
        flags = "-e d24 -t 128K --ulysses 1" if "ring" in scheme else "-e d24 -t 128K"
        flags += f" {scheme} -z 0 -r {recompute} --tp 1"
        fixed = min(plans(flags, "-t 8K --plan 2 --cp 2").values())[0]
        memory = {p: min(plans(flags, f"--plan {p} --cp {p}").values())[0] for p in (2, 4, 8)}
        fixed -= (memory[2] - fixed) / 15  # what 4K tokens take
        assert all((memory[p] - fixed) * p < 1.15 * (memory[2] - fixed) * 2 for p in memory), memory


def test_recomputing_the_cheap_tensors_keeps_the_bits(tmp):
    for level in "012":
        flags = SMALL, "--layers 4 --arch llama -t 300 -x 2 -r", level, "-o", tmp / level
        train("-i", sample_text(tmp), *flags, precision="bf16").succeeds()
    assert checkpoint(tmp / "0", 2).read_bytes() == checkpoint(tmp / "1", 2).read_bytes()
    peaks = [read_log(tmp / level, "peak_bytes")[0] for level in "012"]
    assert peaks[0] > peaks[1] > peaks[2]
