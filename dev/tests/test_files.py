"""A run replaces only its own files, and continues only the run that its command describes."""

import json
import os
import shutil
import struct

import pytest
from harness import SMALL, check, checkpoint, read_log, sample_text, train, unchecked


@pytest.fixture
def done(tmp):
    """A folder with text.txt, a run of four steps in run/, and its last checkpoint as `weights`."""
    sample_text(tmp).rename(tmp / "text.txt")
    train("-i text.txt", SMALL, "-t 32 -x 4 -n 2 -o run", cwd=tmp).succeeds()
    shutil.copy(checkpoint(tmp / "run", 4), tmp / "weights")
    return tmp


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("-e weights --dump-grads weights", "already reads"),
        ("-e weights --dump-grads run/../symbolic", "already reads"),
        ("-e weights --trace hard", "already reads"),
        ("--trace ./text.txt", "already reads"),
        ("--dump-grads weights", "is not a gradient file"),
        ("--dump-grads notes", "is not a gradient file"),
        ("--trace notes.partial", "is not a trace"),
        ("--trace run/log.jsonl", "is not a trace"),
        ("--trace new --dump-grads ./new", "already reads or writes"),
        ("-o new --trace new/log.jsonl", "already reads or writes"),
        ("-o other", "is not a record of settings"),
        ("-j other/log.jsonl -o other", "already reads"),
    ],
)
def test_an_output_replaces_no_other_file(done, flags, phrase):
    (done / "symbolic").symlink_to("weights")
    os.link(done / "weights", done / "hard")
    (done / "other").mkdir()
    for name in ["notes.partial", "other/run_settings.json"] + ["other/log.jsonl"] * (
        "-j" in flags
    ):
        (done / name).write_text('mine: "thread_name" "seq-len" "gpt_cp_content":"gradients"\n')
    before = contents(done)
    train("-i text.txt -t 32 -x 1", flags, cwd=done).rejects(phrase)
    assert before.items() <= contents(done).items()


def test_an_output_replaces_its_own_kind(done):
    (done / "gradients").touch()
    for _ in range(2):
        flags = "-i text.txt -e weights -x 1"
        train(flags, "--dump-grads gradients --trace trace", cwd=done).succeeds()
    check(flags, "--reference gradients --dump-grads gradients", cwd=done).rejects("already reads")


@pytest.mark.parametrize("streams", [">&-", "<&- >&- 2>&-", ">>trace"])
def test_standard_streams_are_not_outputs(done, streams):
    shell = ["sh", "-c", f'exec "$@" {streams}', "sh"]
    result = train("--resume -x 6 -o run --trace trace", under=[shell], cwd=done)
    if "trace" in streams:
        result.rejects("already reads or writes trace")
    else:
        assert result.status == 0 and read_log(done / "run", "step") == [1, 2, 3, 4, 5, 6]
        assert json.loads((done / "trace").read_text())


def test_a_log_outlives_its_checkpoints(done):
    for step in (2, 4):
        checkpoint(done / "run", step).rename(done / f"run/saved{step}")
    log = (done / "run/log.jsonl").read_text()
    train("--eval -e run/saved4 -j text.txt -o run", cwd=done).rejects("a run's folder")
    assert (done / "run/log.jsonl").read_text() == log
    assert "log.jsonl.old" in train("-e weights -i text.txt -x 1 -o run", cwd=done).succeeds().out
    assert (done / "run/log.jsonl.old").read_text() == log and read_log(done / "run", "step") == [1]


def test_a_checkpoint_under_another_name(done):
    out = done / "run"
    shutil.copy(checkpoint(out, 2), checkpoint(out, 100))
    before = contents(out)
    train("--resume -x 8 --keep 1 -o run", cwd=done).rejects("step_00000100", "holds step 2")
    assert contents(out) == before
    checkpoint(out, 100).rename(checkpoint(out, 1))
    train("--resume -x 8 --keep 1 -o run", cwd=done).succeeds()
    assert sorted(out.glob("step*")) == [checkpoint(out, 1), checkpoint(out, 8)]


def test_resuming_checks_the_model_of_the_command(done):
    resume = "-i text.txt --resume -x 5 -o run"
    train(resume, "-e d12", cwd=done).rejects("-e d12 has --layers 12", "has 2")
    train("-i text.txt --arch llama", SMALL, "-t 32 -x 0 -o llama", cwd=done).succeeds()
    train(resume, "-e", checkpoint(done / "llama", 0), cwd=done).rejects("--arch llama", "has gpt")
    for same in [f"-e tiny {SMALL}", "-e weights", "-e deleted"]:
        assert "resumes" in train(resume, same, cwd=done).succeeds().out


def test_messages_name_the_cause(done):
    train("--resume -o", done / "run").rejects("text.txt", "working directory", "--train")
    train("-i", done / "text.txt", "-e HuggingFaceTB/SmolLM2-135M").rejects("convert.py import")
    said = train("-e", done / "weights", "-g 1 --prompt", "x" * 40).succeeds().out
    assert "the prompt has 40 tokens, and the model sees only the last 32" in said


def test_tensors_must_fill_the_file(done):
    whole = unchecked((done / "weights").read_bytes())
    (length,) = struct.unpack_from("<Q", whole)
    header = json.loads(whole[8 : 8 + length])
    header["final_norm.bias"] = header["final_norm.weight"]
    text = json.dumps(header).encode()
    overlapping = struct.pack("<Q", len(text)) + text + whole[8 + length :]
    for content, phrase in [(overlapping, "overlap"), (whole + b"more", "after its last tensor")]:
        (done / "weights").write_bytes(content)
        train("-i text.txt -e weights", cwd=done).rejects(phrase)


def test_the_folder_records_the_settings(done):
    flags = "-i text.txt -e weights -x 0 --rope-scaling yarn --rope-factor 4 --cp 2 -o long"
    said = train(flags, cwd=done, ranks=2).succeeds().out
    assert "theta 10000, with yarn scaling by 4 from a length of 32" in said
    settings = json.loads((done / "long/run_settings.json").read_text())
    expected = {"rope-scaling": "yarn", "rope-length": "32", "cp": "2", "ranks": "2"}
    assert expected.items() <= settings.items()


def test_a_sample_ends_at_the_stop_token(done):
    def sample(*flags):
        train("-e weights --prompt a -g 20 -o sample", *flags, cwd=done).succeeds()
        text = json.loads((done / "sample/samples.jsonl").read_text())["sample"]
        return "".join(c if c.isascii() else "?" for c in text)

    whole = sample()
    stop = next(c for c in whole[5:] if c != "?")
    assert sample("--stop-token", ord(stop)).strip("?") == whole.partition(stop)[0].strip("?")
