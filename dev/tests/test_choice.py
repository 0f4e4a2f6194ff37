"""The parallel layout that a run chooses for itself."""

import re

import pytest
from harness import SMALL, check, close, read_log, sample_text, train
from test_input import TEXT, shard
from test_plan import plans

PLAIN = "--cp 1 -z 0 -r 0"


def layout_of(result):
    return re.search(r"^layout +(.*)", result.succeeds().out, re.MULTILINE)[1]


def would_choose(*flags):
    return re.search(r"would choose (.*) by itself", train(*flags).succeeds().out)[1]


@pytest.mark.parametrize(
    "ranks, flags, expected",
    [
        (1, "", PLAIN),
        (2, "-t 64", PLAIN),
        (3, "-t 1K", PLAIN),
        (2, "-t 64 --cp 2", "--cp 2 --cp-layout zigzag -z 0 -r 0"),
        (2, "-t 8K --cp 2", "--cp 2 --cp-layout zigzag -z 0 -r 0"),
        (2, "-t 64 --ulysses 2", "--cp 2 --cp-scheme ulysses -z 0 -r 0"),
        (2, "-t 64 --cp-scheme megatron -r 1", "--cp 1 -z 0 -r 1"),
        (2, "-t 4K -d 4K --cp-scheme megatron", "--cp 2 --cp-scheme megatron -z 0 -r 0"),
        (2, "-t 4K -d 4K --cp 1", "--cp 1 --tp 2 -z 0 -r 0"),
        (2, f"-t 4K -d 4K {PLAIN}", PLAIN),
    ],
)
def test_what_is_fine_stays_and_a_flag_wins(tmp, ranks, flags, expected):
    assert layout_of(train("-i", sample_text(tmp), "-x 0", flags, ranks=ranks)) == expected


def test_one_sequence_uses_every_rank(tmp):
    flags = "-i", sample_text(tmp), SMALL, "-t 4K -d 4K -x 2 -o"
    train(*flags, tmp / "one").succeeds()
    assert layout_of(train(*flags, tmp / "three", ranks=3)).startswith("--cp 3 ")
    assert close(read_log(tmp / "three"), read_log(tmp / "one"), 1e-6)
    model = "--eval -e", tmp / "one", "-j", sample_text(tmp, 4097)
    assert layout_of(train(*model, ranks=3)).startswith("--cp 3 ")


def test_packed_documents_are_balanced(tmp, note):
    flags = "-i", sample_text(tmp, 70000), SMALL, "-t 16K -x 3 --doc-mask --eot 67"
    train(*flags, "-o", tmp / "one").succeeds()
    assert "balanced" in layout_of(train(*flags, "--cp 4 -o", tmp / "chosen", ranks=4))
    assert close(read_log(tmp / "chosen"), read_log(tmp / "one"), 1e-6)
    assert max(imbalance := read_log(tmp / "chosen", "cp_imbalance")) < 1.1
    assert "zigzag" in layout_of(train(*flags, "-x 0 --cp 4 --cp-layout zigzag", ranks=4))
    assert "zigzag" in layout_of(check(*flags, "-t 2K -x 1 --layers 1 --cp 4", ranks=4))
    note(f"an imbalance of at most {max(imbalance):.2f}")


def test_a_run_saves_memory_until_it_fits(tmp):
    flags = "-i", sample_text(tmp), SMALL, "--layers 8 -t 2K -x 2"
    needs = {layout: plan.memory for layout, plan in plans(*flags, "--plan 1").items()}
    assert len(needs) == 3
    for i, (layout, needed) in enumerate(needs.items()):
        limit = "--gpu-memory", needed * 1.001 / 2**30
        assert layout_of(train(*flags, *limit, "-o", tmp / str(i), precision="bf16")) == layout
        assert close(read_log(tmp / str(i)), read_log(tmp / "0"), 1e-4)
    train(*flags, *limit, "-r 0", precision="bf16").rejects("that fits is --cp 1 -z 0 -r 2")


def test_the_logits_shrink_last(tmp):
    flags = "-i", sample_text(tmp), SMALL, "--vocab 16000 -t 4K -x 0 --gpu-memory"
    assert layout_of(train(*flags, 0.5)) == PLAIN
    assert layout_of(train(*flags, 0.2)) == f"{PLAIN} --loss-chunk 1024"


@pytest.mark.parametrize(
    "layout", ["--cp 2 --cp-layout striped -z 1 -r 1", "--cp 1 --tp 2 --sp -z 0 -r 0"]
)
def test_a_resumed_run_keeps_its_layout(tmp, layout):
    train("-i", sample_text(tmp), SMALL, "-t 64 -x 1", layout, "-o", tmp, ranks=2).succeeds()
    assert layout_of(train("--resume -x 2 -o", tmp, ranks=2)) == layout
    assert layout_of(train("--resume -x 3 --cp 2 --cp-scheme ulysses -o", tmp, ranks=2)).startswith(
        "--cp 2 --cp-scheme ulysses"
    )
    assert layout_of(train("--resume -x 4 -o", tmp)) == PLAIN


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("-e d12 -t 128K --plan 1 --gpu h100", PLAIN),
        ("-e d12 -t 256K --plan 1 --gpu rtx4090", "--cp 1 -z 0 -r 2"),
        ("-e qwen3-0.6b -t 32K --plan 1 --gpu rtx4090", "--cp 1 -z 0 -r 2"),
        ("-e d12 -t 1M -d 8M --plan 8 --gpu h100", "--cp 1 -z 0 -r 2"),
        ("-e d12 -t 128K --plan 8 --gpu a100", "--cp 8 --cp-layout zigzag -z 0 -r 0"),
        # On Hopper a ring leaves 8 of the 132 SMs to NCCL, which is over the 5% that is allowed.
        ("-e d12 -t 128K --plan 8 --gpu h100", "--cp 8 --cp-scheme balanced -z 0 -r 0"),
    ],
)
def test_on_gpus(flags, expected):
    assert would_choose(flags) == expected


def test_a_plan_reads_the_data(tmp):
    (tmp / "train.bin").write_bytes(shard(list(TEXT) * 9))
    record = '"tokenizer_name": "a", "tokenizer_hash": "1", "tokenizer_size": "5000"'
    (tmp / "shards.json").write_text("{" + record + ', "tokenizer_eot": "10"}')
    flags = "-i", tmp, SMALL, "-t 2K -x 1 --doc-mask"
    layout = "--cp 2 --cp-scheme balanced -z 0 -r 0"
    plan, whole = (plans(*flags, more, "--plan 2")[layout] for more in ("", "--doc-length 0"))
    train(*flags, layout, "-o", tmp / "run", ranks=2, precision="bf16").succeeds()
    assert read_log(tmp / "run", "peak_bytes") == [plan.memory]
    assert plan.sent < whole.sent / 10 and read_log(tmp / "run", "cp_bytes")[0] < whole.sent / 10


def test_a_plan_for_a_gpu_is_in_bf16():
    flags = "-e d12 -t 128K --plan 8 --gpu h100 --all-layouts"
    fp32, bf16 = (train(flags, precision=p).succeeds().out for p in ("fp32", "bf16"))
    assert fp32.splitlines()[:-1] == bf16.splitlines()[:-1] and "in bf16" in fp32


def test_a_plan_for_evaluation(tmp):
    flags, layout = (SMALL, "-t 4K --plan 2"), "--cp 2 --cp-layout zigzag -z 0 -r 0"
    training, evaluation = (plans(*flags, more)[layout] for more in ("", "--eval"))
    assert evaluation.sent == training.sent / 4 and evaluation.seconds < training.seconds / 2
    run = SMALL, "-t 4K --eval -j", sample_text(tmp), layout
    out = train(*run, ranks=2, precision="bf16").succeeds().out
    assert f"memory   {evaluation.memory / 2**20:.3g} MiB" in out, out
