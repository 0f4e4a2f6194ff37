"""Which files data/prepare.py reads, and how it divides them between training and validation."""

import json
import shlex

import pytest
import staging
from harness import sample_text
from tools_conversations import FORGETFUL, documents_in, messages, prepare_rows
from tools_data import as_bytes, letters, prepared, tokens_in


def val_share(folder):
    train, val = len(tokens_in(folder)), len(tokens_in(folder, "val"))
    return val / (train + val)


def test_a_file_is_read_once_and_in_one_split(tmp):
    (tmp / "corpus").mkdir()
    for name in ("train", "val"):
        (tmp / f"corpus/{name}.jsonl").write_text(json.dumps({"text": name}))
    (tmp / "corpus/again.jsonl").symlink_to("train.jsonl")
    prepared(tmp / "out", tmp / "corpus", "--val", tmp / "corpus/../corpus/val.jsonl").succeeds()
    assert tokens_in(tmp / "out") == as_bytes(["train"])
    assert tokens_in(tmp / "out", "val") == as_bytes(["val"])


def test_one_file_gives_validation_data(tmp):
    prepared(tmp / "out", sample_text(tmp)).succeeds()
    assert val_share(tmp / "out") == pytest.approx(0.05, abs=0.001)
    both = tokens_in(tmp / "out")[1:] + tokens_in(tmp / "out", "val")[1:]
    assert bytes(both) == sample_text(tmp).read_bytes()


@pytest.mark.parametrize("lengths", [[8] * 19 + [600000], [600000] + [8] * 19, [30000] * 30])
def test_validation_is_a_share_of_the_tokens(tmp, lengths):
    prepared(tmp / "out", letters(tmp, "a", lengths)).succeeds()
    assert val_share(tmp / "out") == pytest.approx(0.05, abs=0.005)
    assert (tokens_in(tmp / "out") + tokens_in(tmp / "out", "val")).count(ord("a")) == sum(lengths)


def test_a_conversation_counts_whichever_of_its_documents_are_kept(tmp):
    rows = [{"messages": messages("a", "think~b", "c", "d" * 100)}] * 40
    out = prepare_rows(tmp, rows, FORGETFUL, "--min-length 100 --val-fraction 0.25")
    assert (len(documents_in(out)), len(documents_in(out, "val"))) == (30, 10)


def test_weights_hold_for_a_long_text(tmp):
    (tmp / "big.txt").write_text("b" * 500000)
    (tmp / "a.txt").write_text("a" * 6000)
    prepared(tmp / "out", tmp / "big.txt", tmp / "a.txt", "--weights 1,3").succeeds()
    tokens = tokens_in(tmp / "out")
    assert tokens.count(ord("b")) / len(tokens) == pytest.approx(0.25, abs=0.005)
    assert val_share(tmp / "out") == pytest.approx(0.05, abs=0.005)


def test_a_folder_gives_its_data(tmp):
    for name in ("set/train.jsonl", "set/README.md", "set/LICENSE", "more/b.jsonl"):
        (tmp / name).parent.mkdir(exist_ok=True)
        (tmp / name).write_text(json.dumps({"text": name}))
    (tmp / "set/link").symlink_to(tmp / "more")
    (tmp / "more/loop").symlink_to(tmp / "set")
    err = prepared(tmp / "out", tmp / "set").succeeds().err
    assert tokens_in(tmp / "out") == as_bytes(["more/b.jsonl", "set/train.jsonl"])
    assert "README.md" in err and "LICENSE" in err, err


def test_a_data_set_with_the_name_of_a_format(tmp):
    (tmp / "secret.txt").write_text("secret")
    prepared(tmp / "out", "hf:text", cwd=tmp).rejects("no folder text")
    (tmp / "text").mkdir()
    (tmp / "text/train.txt").write_text("public")
    prepared(tmp / "out", "hf:text", cwd=tmp).succeeds()
    assert tokens_in(tmp / "out") == as_bytes(["public"])


def test_every_bad_file_is_named_at_once(tmp):
    (tmp / "in").mkdir()
    files = {"a.pdf": b"%PDF-1.4", "b.txt": b"good", "c.txt": b"late " * 30000 + b"caf\xe9 noir"}
    for name, content in files.items():
        (tmp / "in" / name).write_bytes(content)
    failed = prepared(tmp / "out", tmp / "in").rejects("2 files", "--skip-bad")
    skipped = prepared(tmp / "out", tmp / "in", "--skip-bad").succeeds()
    for result in (failed, skipped):
        assert "a.pdf is a PDF" in result.err and "c.txt is not utf-8" in result.err, str(result)
    assert tokens_in(tmp / "out") == as_bytes(["good"])


def test_the_format_can_be_given(tmp):
    (tmp / "c.txt").write_text(row := json.dumps({"text": "a"}))
    for name, text in (("json", "a"), ("text", row)):
        prepared(tmp / name, tmp / "c.txt", "--format", name).succeeds()
        assert tokens_in(tmp / name) == as_bytes([text])


def test_escape_codes_stay_text(tmp):
    (tmp / "a\x1b[2J.jsonl").write_text(json.dumps({"text": "a", "\x1b[31m": "b"}))
    (tmp / "b.jsonl").write_text(json.dumps({"\x1b[31m": "b", "c": "d"}))
    good = prepared(tmp / "it's", tmp / "a\x1b[2J.jsonl").succeeds()
    for result in (good, prepared(tmp / "never", tmp / "b.jsonl")):
        assert "\x1b" not in result.out + result.err and "\\x1b[31m" in result.err, str(result)
    assert shlex.split(good.out.partition("Train with:")[2]) == ["-i", str(tmp / "it's")]


def test_a_huge_packed_length_is_refused(tmp):
    result = prepared(tmp / "out", sample_text(tmp), "--pack 1G")
    assert result.status == 2 and "--pack is from 2 to 64M" in result.err, str(result)


def test_two_jobs_cannot_share_a_folder(tmp):
    with staging.locked(tmp / "out"):
        prepared(tmp / "out", sample_text(tmp)).rejects("another job")
    prepared(tmp / "out", sample_text(tmp)).succeeds()
