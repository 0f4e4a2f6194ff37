"""--eval, samples, and a model that has to look at another rank's tokens."""

import json
import math
import random
import re
import struct

import pytest
from harness import SMALL, checkpoint, close, read_log, sample_text, train
from test_input import HTML, LFS, shard

LAYOUTS = [
    (3, "--cp 3 --cp-layout striped -b 2"),
    (4, "--cp 2 --cp-scheme ulysses"),
    (4, "--cp 2 --cp-scheme megatron --tp 2 --sp --loss-chunk 3"),
    (3, "--cp 3 --cp-scheme balanced -b 2"),
]


def trained(tmp, flags="-t 50 -b 4 -x 30 -l 1e-2"):
    train("-i", sample_text(tmp), SMALL, flags, "-o", tmp / "run").succeeds()
    return "-e", max((tmp / "run").glob("step*"))


def by_position(folder):
    return [bucket["loss"] for bucket in read_log(folder, "by_position")[0]]


def samples(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("ranks, layout", LAYOUTS)
def test_any_layout_evaluates_and_samples_alike(tmp, ranks, layout):
    flags = *trained(tmp), "--eval -j", sample_text(tmp, 777), "--prompt 'The kettle' -g 60 -o"
    train(*flags, tmp / "one").succeeds()
    train(*flags, tmp / "many", layout, ranks=ranks).succeeds()
    assert close(by_position(tmp / "many"), by_position(tmp / "one"), 1e-6)
    assert read_log(tmp / "many", "val_accuracy") == read_log(tmp / "one", "val_accuracy")
    assert samples(tmp / "many") == samples(tmp / "one")
    assert len(set(samples(tmp / "one")[0]["sample"])) > 5
    assert not list((tmp / "one").glob("step*"))


def test_loss_by_position(tmp):
    """The first 8 targets of a long sequence have the loss of a sequence of 8 tokens."""
    model, text = trained(tmp), sample_text(tmp, 51)
    out = train(*model, "--eval -j", text, "-o", tmp / "long").succeeds().out
    short = train(*model, "-i", text, "-j", text, "-t 8 -m 1 -x 0 -o", tmp / "short").succeeds().out
    buckets = read_log(tmp / "long", "by_position")[0]
    assert [(b["first"], b["end"]) for b in buckets] == list(
        zip([0, 1, 2, 4, 8, 16, 32], [1, 2, 4, 8, 16, 32, 50])
    )
    sums = [bucket["loss"] * bucket["targets"] for bucket in buckets]
    assert close([sum(sums[:4]) / 8], read_log(tmp / "short", "val_loss"), 1e-6)
    assert close([sum(sums) / 50], read_log(tmp / "long", "val_loss"), 1e-12)
    state_kib = [float(re.search(r": (\S+) KiB of weights", text)[1]) for text in (out, short)]
    assert state_kib[0] < state_kib[1] / 3.9


def test_greedy_sample_continues_what_was_learned(tmp):
    (tmp / "text").write_text("the quick brown fox jumps over a lazy dog. " * 50)
    flags = "-t 24 -b 8 -x 150 -l 1e-2 --prompt 'quick bro' --temperature 0 -g 40 --cp 2"
    out = train("-i", tmp / "text", SMALL, flags, ranks=2).succeeds().out
    assert "\nquick brown fox jumps over a lazy dog. the quick \n" in out, out


def test_samples_follow_the_softmax(tmp):
    (tmp / "text").write_bytes(bytes(random.Random(0).choices(b"ab", [4, 1], k=20000)))
    train(
        "-i", tmp / "text", SMALL, "-t 8 -b 64 -x 200 -l 1e-2 -q 0 --prompt a -g 2000 -o", tmp
    ).succeeds()
    share = samples(tmp)[0]["sample"].count("b") / 2000
    assert abs(share - 0.2) < 0.035


def test_sampling_leaves_training_alone(tmp):
    flags = "-i", sample_text(tmp), SMALL, "--arch gpt2 -t 50 -b 2 -x 4 --cp 2 -o"
    train(*flags, tmp / "plain", ranks=2).succeeds()
    train(*flags, tmp / "sampled", "-s 3 -g 5", ranks=2).succeeds()
    assert read_log(tmp / "sampled") == read_log(tmp / "plain")
    assert [line["step"] for line in samples(tmp / "sampled")] == [3, 4]


def test_an_untrained_model_cannot_drive_the_terminal(tmp):
    flags = SMALL, "--vocab 1001 -t 16 -x 1 -s 1 -g 2000 -o"
    out = train("-i", sample_text(tmp), *flags, tmp / "bytes").succeeds().out
    assert "\\x1b" in out and not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\ufffd]", out)
    assert 1900 < len(samples(tmp / "bytes")[0]["sample"]) <= 2000  # so no id was past the bytes

    (tmp / "ids.bin").write_bytes(shard(range(1001)))
    out = train("-i", tmp / "ids.bin", *flags, tmp / "ids", "--tp 2", ranks=2).succeeds().out
    assert 990 < max(map(int, samples(tmp / "ids")[0]["sample"].split())) < 1001
    assert out.index("saved") < out.index("sample 1") and "--tokenizer" in out


def test_tokenizer_file(tmp):
    (tmp / "ids.bin").write_bytes(shard([0, 1, 2] * 9))
    table = struct.pack("<256i", 20240328, 1, 3, *[0] * 253) + b"\3one\3two\5three"
    flags = "-i", tmp / "ids.bin", SMALL, "-t 8 -x 1 -s 1 --tokenizer", tmp / "table"
    (tmp / "table").write_bytes(table)
    assert re.search("\n(one|two|three){65}\n", train(*flags).succeeds().out)
    for content, phrase in [(b"", "empty"), (table[:-1], "cut short"), (HTML, "web"), (LFS, "lfs")]:
        (tmp / "table").write_bytes(content)
        train(*flags).rejects("table", phrase)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("scheme", ["ring", "ulysses", "megatron"])
def test_recall_across_ranks(tmp, note, scheme):
    """Each sequence has a letter at 20, and again at 62. No layout has 20 and 61 on one rank."""
    fill = "".join(map(chr, range(33, 94)))  # each of these follows from the token before it
    for name, sequences in (("train", 3000), ("val", 200)):
        letters = random.Random(name).choices("abcdefgh", k=sequences)
        (tmp / name).write_text("".join(f"{fill[:20]}{x}{fill[20:]}{x}\n" for x in letters) + ".")

    def loss_of_the_answer(name, window):
        layout = f"--cp 2 --cp-scheme {scheme}"
        flags = f"{SMALL} --layers 1 --arch llama --untied -t 64 -b 8 -x 500 -l 1e-2 -u 20 -q 0.1"
        flags += f" --window {window} {layout} -o"
        train("-i", tmp / "train", flags, tmp / name, ranks=2).succeeds()
        model = "-e", checkpoint(tmp / name, 500)
        train("--eval", *model, "-j", tmp / "val", layout, "-o", tmp / "eval", ranks=2).succeeds()
        return 32 * by_position(tmp / "eval")[-1]

    seeing, blind = loss_of_the_answer("all", 0), loss_of_the_answer("window", 16)
    assert seeing < 0.3 and blind > 0.95 * math.log(8)
    note(f"{seeing:.2f} nats, and with a window {blind:.2f}, where a guess has {math.log(8):.2f}")


def test_the_sample_log_keeps_text_and_escapes_control_codes(tmp):
    prompt = "caf\xe9 \x85\x9b"
    train("-i", sample_text(tmp), SMALL, "-t 16 -x 1 -g 1 -o", tmp, ["--prompt", prompt]).succeeds()
    assert '"caf\xe9 \\u0085\\u009b"' in (tmp / "samples.jsonl").read_text()
    assert samples(tmp)[0]["prompt"] == prompt
