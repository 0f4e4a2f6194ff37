"""dev/needle.py and `make needle`."""

import json

import needle
import numpy as np
import pytest
from harness import build, slow
from lessons import passkey
from shards import NOT_PREDICTED
from vocabulary import BYTES, Problem, Vocabulary


@pytest.mark.parametrize("depth, at", [(0, 0), (0.5, 44), (1, 88)])
def test_a_sequence(depth, at):
    ids = needle.Haystack(needle.DEFAULT_TEXT, Vocabulary(BYTES), 0).sequence(100, depth)
    text = bytes((ids & 255).astype(np.uint8))
    key = bytes(ids[ids < NOT_PREDICTED].astype(np.uint8))
    assert len(text) == 100 and len(set(key)) == 5 and key.isdigit()
    assert text[at : at + 6] == text[-6:] == b"#" + key
    assert sum(byte in b"0123456789#" for byte in text) == 12


@pytest.mark.parametrize(
    "content, length, phrase",
    [("text".encode("utf-16"), 64, "UTF-8"), (b"123", 64, "digits"), (b"text", 11, "needs 12")],
)
def test_bad_input(tmp, content, length, phrase):
    (tmp / "text").write_bytes(content)
    with pytest.raises(Problem, match=phrase):
        needle.Haystack(tmp / "text", Vocabulary(BYTES), 0).sequence(length, 0)


def test_only_its_own_files_are_replaced(tmp):
    (tmp / "needle.json").write_text('{"notes": "mine"}')
    with pytest.raises(Problem, match="not from this tool"):
        needle.main(["model", "--lengths=16", "--out", str(tmp), "--trainer=true"])
    assert (tmp / "needle.json").read_text() == '{"notes": "mine"}'


@slow
def test_a_model_recalls_only_what_it_can_see(tmp, monkeypatch):
    """After the first stage of `make needle`. Two local layers reach only 6 tokens back."""
    monkeypatch.setattr(passkey, "STAGES", passkey.STAGES[:1])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    trainer = str(build("fp32") / "train_gpt_cp")
    model = passkey.train(trainer, 1, tmp)

    def accuracies(*flags):
        sizes = "--lengths=16", "--depths=2", "--keys=2"
        needle.main([model, *sizes, "--trainer", trainer, "--out", str(tmp), *flags])
        return [cell["accuracy"] for cell in json.loads((tmp / "needle.json").read_text())["cells"]]

    assert accuracies("--ranks=2", "--cp=2") == [1, 1]
    assert accuracies("--layer-pattern=S")[0] == 0
    assert (tmp / "needle.png").read_bytes().startswith(b"\x89PNG")
