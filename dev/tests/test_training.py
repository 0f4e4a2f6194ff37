"""The trainer as a user runs it: learning, the log, validation, checkpoints and resuming."""

import json
import math
import re
from collections import Counter

import pytest
from harness import (
    SMALL,
    checkpoint,
    close,
    read_log,
    read_safetensors,
    sample_text,
    train,
)

LAYOUTS = [
    (2, ""),
    (3, "--cp 3 -z 1"),
    (2, "--cp 2 --cp-scheme ulysses -b 3"),
    (8, "--cp 2 --cp-scheme megatron --tp 2 --sp -z 1"),
    (3, "--cp 3 --cp-scheme balanced"),
]


def bigram_entropy(text):
    pairs, firsts = Counter(zip(text, text[1:])), Counter(text[:-1])
    return -sum(n * math.log(n / firsts[a]) for (a, _), n in pairs.items()) / (len(text) - 1)


def test_learns_beyond_bigrams(tmp, note):
    text = sample_text(tmp, 70000).read_bytes()
    lines = text.splitlines(keepends=True)
    (tmp / "train").write_bytes(b"".join(s for i, s in enumerate(lines) if i // 5 % 10))
    (tmp / "val").write_bytes(b"".join(s for i, s in enumerate(lines) if not i // 5 % 10))
    flags = "--channels 64 -t 64 -b 16 -x 500 -l 6e-3 -u 30 -q 0.1 -v 0 --cp 2 -o"
    train("-i", tmp / "train", "-j", tmp / "val", flags, tmp, ranks=2, precision="bf16").succeeds()
    (loss,), bigram = read_log(tmp, "val_loss"), bigram_entropy(text)
    assert loss < bigram - 0.2
    note(f"{loss:.2f} against {bigram:.2f}")


@pytest.mark.parametrize("ranks, layout", LAYOUTS)
def test_layout_does_not_change_the_run(tmp, ranks, layout):
    """Initial weights, data order, validation with a short last sequence, and the files."""
    data = "-i", sample_text(tmp), "-j", sample_text(tmp, 777)
    flags = *data, SMALL, "-t 50 -d 250 -x 4 -v 2 -m 0 --clip 0.1 --arch llama --vocab 250 -o"
    one = train(*flags, tmp / "one").succeeds()
    train(*flags, tmp / "many", layout, ranks=ranks).succeeds()
    assert "over 776 targets" in one.out
    for key in ("loss", "grad_norm", "val_loss"):
        assert close(read_log(tmp / "many", key), read_log(tmp / "one", key), 1e-6), key
    _, expected = read_safetensors(checkpoint(tmp / "one", 4))
    _, tensors = read_safetensors(checkpoint(tmp / "many", 4))
    assert list(tensors) == list(expected) and tensors["tokens.weight"][0] == [250, 32]
    for name, (shape, values) in expected.items():
        assert tensors[name][0] == shape and close(tensors[name][1], values, 1e-4), name


def test_validation_is_the_mean_over_its_targets(tmp):
    text = sample_text(tmp, 301)
    train("-i", text, "-j", text, SMALL, "-t 100 -b 3 -x 1 -l 0 -o", tmp / "a").succeeds()
    assert close(read_log(tmp / "a", "val_loss"), read_log(tmp / "a"), 1e-6)
    train("-i", text, "-j", text, SMALL, "-t 1000 -x 0").rejects("301 tokens")
    for name, flags in (("exact", "-t 300"), ("padded", "-t 1000")):
        train("-i", sample_text(tmp), "-j", text, SMALL, flags, "-x 0 -o", tmp / name).succeeds()
    assert close(read_log(tmp / "padded", "val_loss"), read_log(tmp / "exact", "val_loss"), 1e-6)
    assert "over 200 targets" in train("-i", text, "-j", text, SMALL, "-t 100 -x 0 -m 2").out


def test_what_the_user_sees(tmp):
    text = sample_text(tmp, 1000)
    flags = "-t 100 -b 4 -x 6 -v 4 --doc-mask --eot 10 --cp 2 -o"
    out = train("-i", text, "-j", text, flags, tmp / "new/run", ranks=2).succeeds().out
    for start in ("model    gpt, 430k", "mesh     2 ranks = DP 1 x CP 2", "memory ", "epoch 3"):
        assert f"\n{start}" in f"\n{out}", out
    assert re.search(r"\d\.\d documents per sequence", out), out
    steps = re.findall(r"^step .*loss.*norm.*lr.* s \| .*tok/s.*FLOP/s.*left$", out, re.MULTILINE)
    assert len(steps) == 6, out

    lines = [json.loads(line) for line in (tmp / "new/run/log.jsonl").read_text().splitlines()]
    keys = [
        "step",
        "loss",
        "grad_norm",
        "lr",
        "seconds",
        "tokens_per_s",
        "peak_bytes",
        "host_bytes",
    ]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 4, 5, 6, 6]
    assert list(lines[0]) == [*keys, "cp_bytes", "cp_imbalance", "targets", "tokens"] and list(
        lines[4]
    ) == [
        "step",
        "val_loss",
        "val_accuracy",
    ]
    assert lines[0]["tokens_per_s"] == 400 / lines[0]["seconds"]
    assert "never occurs" in train("-i", text, SMALL, "-t 100 -x 1 --doc-mask").succeeds().out


# Bytes a rank sends in one layer, in fp32 at CP 4: Q and K are its elements of queries and keys.
Q, K = 64 * 64, 64 * 32


@pytest.mark.parametrize(
    "scheme, expected",
    [
        ("", 4 * (2 + 4) * K * 3),
        ("--cp-scheme megatron", 4 * (2 + 4) * K * 3),
        ("--cp-scheme ulysses", 4 * (4 * (Q + K) + 64 * 8) * 3 // 4),  # with a delta for each head
        ("--ulysses 2", 4 * ((4 * (Q + K) + 64 * 8) // 2 + (2 + 4) * K)),
    ],
)
def test_cp_bytes_follow_the_formula(tmp, scheme, expected):
    flags = "--layers 1 --channels 64 --heads 8 --kv-heads 4 -t 256 -x 2 --cp 4"
    train("-i", sample_text(tmp), flags, scheme, "-o", tmp, ranks=4).succeeds()
    assert read_log(tmp, "cp_bytes") == [expected] * 2


TRACED = "-t 512 --layers 1 -x 2 --cp 2 --cp-layout contiguous --trace"


def check_trace(path):
    spans = [event for event in json.loads(path.read_text()) if event["ph"] == "X"]
    pairs = [s["args"]["pairs"] // 2 for s in spans if s["name"] == "attention forward"]
    assert pairs == [256 * 257 // 2, 0, 256 * 257 // 2, 256 * 256] * 2
    for track in (1, 2, 4, 5):  # each rank's third track has copies, and this run has none
        mine, ends = [span for span in spans if span["tid"] == track], [math.inf]
        names = {"ring shift", "all-reduce"} if track % 3 == 2 else {"forward", "loss", "backward"}
        assert names <= {span["name"] for span in mine}
        assert [span["ts"] for span in mine] == sorted(span["ts"] for span in mine)
        for span in mine:  # they nest, as Perfetto requires
            ends = [end for end in ends if end > span["ts"]] + [span["ts"] + span["dur"]]
            assert span["ts"] >= 0 and ends[-1] <= ends[-2], span
    assert any(span["name"] == "wait" for span in spans)
    return spans


def test_trace(tmp):
    flags = "-i", sample_text(tmp), SMALL, "-o", tmp, TRACED
    train(*flags, tmp / "no/trace", ranks=2).rejects("cannot write", "no/trace")
    train(*flags, tmp / "trace", ranks=2).succeeds()
    shifts = [s for s in check_trace(tmp / "trace") if s["name"] == "ring shift" and s["pid"] == 1]
    assert sum(span["args"]["bytes"] for span in shifts) == sum(read_log(tmp, "cp_bytes"))


@pytest.mark.parametrize(
    "name, share",
    [
        ("cosine", lambda s: 0.5 * (1 + math.cos(math.pi * (s - 2) / 18))),
        ("linear", lambda s: 1 - (s - 2) / 18),
        ("constant", lambda s: 1),
        ("wsd", lambda s: 1 - math.sqrt(max(0, s - 16) / 4)),
    ],
)
def test_schedule(tmp, name, share):
    flags = f"-t 8 -x 20 -u 2 -l 0.01 -q {1 if name == 'constant' else 0.25} -k {name} -o"
    train("-i", sample_text(tmp), SMALL, flags, tmp).succeeds()
    expected = [0.005, 0.01] + [0.0025 + 0.0075 * share(step) for step in range(2, 20)]
    assert close(read_log(tmp, "lr"), expected, 1e-12)


def test_initial_weights(tmp):
    train("-i", sample_text(tmp), "-x 0 -o", tmp).succeeds()
    _, tensors = read_safetensors(checkpoint(tmp, 0))
    for name, std in (("q", 0.02), ("up", 0.02), ("attention_out", 0.01), ("down", 0.01)):
        values = tensors[f"blocks.1.{name}.weight"][1]
        assert abs(math.sqrt(sum(v * v for v in values) / len(values)) / std - 1) < 0.03, name
    assert set(tensors["final_norm.weight"][1]) == {1} and set(tensors["final_norm.bias"][1]) == {0}
    assert tensors["blocks.0.q.weight"] != tensors["blocks.1.q.weight"]


@pytest.mark.parametrize(
    "precision, ranks, layout",
    [("fp32", 1, ""), ("bf16", 1, ""), ("bf16", 8, LAYOUTS[3][1]), ("fp32", 3, "--cp 3 -z 1")],
)
def test_resume_is_exact(tmp, precision, ranks, layout):
    """Across an epoch's end, with the settings inherited, and past a step that was never saved."""
    options = {"ranks": ranks, "precision": precision}
    flags = (
        "-i",
        sample_text(tmp, 1500),
        SMALL,
        "-t 50 -d 200 -b 2 -x 10 -n 5 -q 0.1 -c 0.1",
        layout,
    )
    whole, parts = tmp / "whole", tmp / "parts"
    train(*flags, "-o", whole, **options).succeeds()
    train(*flags, "--resume -o", parts, **options).succeeds()
    checkpoint(parts, 10).unlink()
    with (parts / "log.jsonl").open("a") as log:
        log.write('{"step": 1')
    train(layout, "-y 1 -o", parts, **options).succeeds()
    assert checkpoint(parts, 10).read_bytes() == checkpoint(whole, 10).read_bytes()
    for key in ("step", "loss", "grad_norm", "peak_bytes"):
        assert read_log(parts, key) == read_log(whole, key), key
    assert "has done its 10 steps" in train("--resume -o", parts).succeeds().out


def test_resume_in_another_layout(tmp):
    flags = "-i", sample_text(tmp), SMALL, "-t 50 -l 1e-3 -u 0 -k constant"
    train(*flags, "-d 100 -x 9 -o", tmp / "one").succeeds()
    train(*flags, "-x 3 -z 1 -o", tmp / "many", ranks=2).succeeds()
    out = train("--resume -x 6 --cp 3 -z 1 -o", tmp / "many", ranks=3).succeeds().out
    assert "--steps changes from 3 to 6" in out
    train("--resume -x 9 --tp 2 --sp -o", tmp / "many", ranks=2).succeeds()
    assert close(read_log(tmp / "many"), read_log(tmp / "one"), 1e-6)


def test_resume_rejects_another_run(tmp):
    text, out = sample_text(tmp), tmp / "run"
    train("-i", text, SMALL, "-t 50 -x 2 -o", out).succeeds()
    before = {path: path.read_bytes() for path in out.iterdir()}
    changes = "--layers 3", "-t 25", "-d 100", "--seed 1", "--shuffle 0", "--window 9", "--doc-mask"
    for change in changes:
        train("--resume -x 4", change, "-o", out).rejects("differs", "leave the flag out")
    train("--resume -x 4 -i", sample_text(tmp, 19999), "-o", out).rejects("19999", "20000")
    train("-i", text, "-o", out).rejects("holds another run", "--resume")
    assert before == {path: path.read_bytes() for path in out.iterdir()}


def test_new_run_from_a_file(tmp):
    text = sample_text(tmp, 101)
    train("-i", text, SMALL, "-t 100 -x 4 -n 1 --keep 2 -l 1e-2 -o", tmp / "a").succeeds()
    assert sorted((tmp / "a").glob("step*")) == [checkpoint(tmp / "a", step) for step in (3, 4)]
    start = "-i", text, "-e", checkpoint(tmp / "a", 3)
    train(*start, "-x 1 --cp 2 -o", tmp / "b", ranks=2).succeeds()
    assert close(read_log(tmp / "b"), read_log(tmp / "a")[3:], 1e-6)

    train(*start, "-x 1 -t 64 --window 8 --rope-theta 5e5 -o", tmp / "c").succeeds()
    metadata, _ = read_safetensors(checkpoint(tmp / "c", 1))
    assert [metadata[k] for k in ("seq-len", "window", "rope-theta")] == ["64", "8", "500000"]
    train(*start, "--heads 4").rejects("--heads 4", "the 2 in")

    train("-i", text, SMALL, "--arch gpt2 -t 20 -x 1 -o", tmp / "d").succeeds()
    train("-i", text, "-e", checkpoint(tmp / "d", 1), "-t 10 -x 1").succeeds()
    train("-i", text, "-e", checkpoint(tmp / "d", 1), "-t 21").rejects("20 positions")


def test_dumped_gradients_are_raw(tmp):
    """Unclipped, and neither scaled by the degree of DP nor by that of CP."""
    flags = "-i", sample_text(tmp), SMALL, "-t 64 -d 128 -x 2 --clip 0.01 --dump-grads"
    train(*flags, tmp / "dp/grads", "-o", tmp / "dp", ranks=2).succeeds()
    train(*flags, tmp / "cp", "--cp 2", ranks=2).succeeds()
    (metadata, dp), (other, cp) = read_safetensors(tmp / "dp/grads"), read_safetensors(tmp / "cp")
    assert all(close(cp[name][1], values, 1e-5) for name, (_, values) in dp.items())
    assert all(metadata[key] == other[key] for key in ("weights_hash", "batch_hash"))
    norm = math.sqrt(sum(v * v for _, values in dp.values() for v in values))
    assert close([norm], read_log(tmp / "dp", "grad_norm")[:1], 1e-9)
    assert float(metadata["loss"]) == read_log(tmp / "dp")[0]


def test_divergence_is_not_saved(tmp):
    flags = "-t 32 -x 200 -n 1 --keep 1 -l 1000 -c 1000 -o"
    train("-i", sample_text(tmp), SMALL, flags, tmp).rejects("training stops", "lower -l")
    (last,) = tmp.glob("step*")
    assert all(math.isfinite(v) for _, vs in read_safetensors(last)[1].values() for v in vs)
