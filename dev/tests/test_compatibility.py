"""The files of earlier releases give the figures that they gave then.

Those releases wrote the files in format1/, and the README.md there has the commands. Never record
these figures again with newer code: a failure here means that users' runs have changed.
"""

import json
import os
import shutil

import pytest
from harness import ROOT, check, checkpoint, close, read_log, read_safetensors, train, unchecked

FORMAT_1 = ROOT / "dev/tests/format1"
RECORDED = json.loads((FORMAT_1 / "figures.json").read_text())
TOLERANCES = {"fp32": 1e-5, "bf16": 2e-3}

# Sharp weights make the figures depend on which keys each query sees.
SHARDS = "-i 'shards/train_*.bin' -j 'shards/val_*.bin' --channels 32 --heads 4 --init sharp"
GREEDY = "--temperature 0 -g 24"

# name: the precision, the ranks and the flags
COMMANDS = {
    "defaults": ("fp32", 1, "-i text.txt -t 64 -x 3"),
    "shards": ("fp32", 2, f"{SHARDS} --cp 2 --doc-mask -t 200 -b 2 -x 5 -v 2 -m 0 -s 5 -g 12"),
    "eval": (
        "fp32",
        2,
        f"-e gpt/step_00000200.safetensors --eval -j text.txt --cp 2 --prompt 'The ' {GREEDY}",
    ),
    "longer context": (
        "fp32",
        2,
        "-e llama/step_00000200.safetensors -i text.txt --cp 2 -t 101 -x 2 --rope-factor 4 "
        "-s 2 -g 40 --temperature 0.8",
    ),
}

# These give the earlier defaults, as docs/changelog.md says. A command's own flags come after them.
EARLIER_DEFAULTS = "-l 3e-4 -u 0 -q 1 -c 0 --doc-positions 0 --file-documents 0 --unique-files 0"

# The gpt checkpoint has this data file and this prompt. In both, the byte 0xff is not UTF-8.
ODD_NAME = os.fsdecode(b"caf\xc3\xa9 \xff.txt")
ODD_PROMPT = os.fsdecode(b"th\xc3\xa9 \xff")
GRADIENT_FLAGS = (
    "-i text.txt --layers 1 --channels 16 --heads 2 --kv-heads 1 --hidden 12 --vocab 128 "
    "-t 61 -d 610 --window 17"
)


@pytest.fixture
def folder(tmp):
    """A copy of format1/. The commands run in it, because the files hold relative paths."""
    shutil.copytree(FORMAT_1, tmp, dirs_exist_ok=True)
    shutil.copy(tmp / "text.txt", tmp / ODD_NAME)
    return tmp


def read_figures(out):
    """Each kind of figure that a run has written, as a list."""
    figures = {key: read_log(out, key) for key in ("loss", "grad_norm", "lr", "val_loss")}
    figures["by_position"] = [b["loss"] for table in read_log(out, "by_position") for b in table]
    if (out / "samples.jsonl").exists():
        lines = map(json.loads, (out / "samples.jsonl").read_text().splitlines())
        figures["samples"] = [line["prompt"] + line["sample"] for line in lines]
    return {key: values for key, values in figures.items() if values}


def check_figures(out, recorded, precision):
    figures = read_figures(out)
    for key, values in recorded.items():
        expected = values if key == "samples" else pytest.approx(values, rel=TOLERANCES[precision])
        assert figures[key] == expected, key


@pytest.mark.parametrize("name", COMMANDS)
def test_command_gives_the_same_figures(folder, name):
    precision, ranks, flags = COMMANDS[name]
    earlier = EARLIER_DEFAULTS, "-v 20 -m 20" if "-j " in flags and "--eval" not in flags else ""
    train(*earlier, flags, "-o out", cwd=folder, ranks=ranks, precision=precision).succeeds()
    check_figures(folder / "out", RECORDED["commands"][name], precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("run", RECORDED["resumed"])
def test_checkpoint_resumes(folder, run, precision):
    """Each is three steps before its end. Every setting comes from the file."""
    train("--resume --cp 2 -o", run, cwd=folder, ranks=2, precision=precision).succeeds()
    recorded = RECORDED["resumed"][run]
    if precision == "bf16":  # the figures are from fp32, and bf16 moves these small norms by 2%
        recorded = {"loss": recorded["loss"]}
    check_figures(folder / run, recorded, precision)


def test_bytes_that_are_not_utf8_survive_a_resume(folder):
    """The metadata holds such a byte as the character U+F700 plus its value."""
    train("--resume -o gpt", cwd=folder).succeeds()
    for step in (200, 203):
        metadata, _ = read_safetensors(checkpoint(folder / "gpt", step))
        assert metadata["train"] == ODD_NAME.replace("\udcff", "\uf7ff")
        assert metadata["prompt"] == ODD_PROMPT.replace("\udcff", "\uf7ff")


@pytest.mark.parametrize("precision", TOLERANCES)
def test_gradient_file_is_a_reference(folder, precision):
    flags = GRADIENT_FLAGS, "--cp 2 --reference gradients.safetensors"
    check(*flags, cwd=folder, ranks=2, precision=precision).passes()


FORMAT_1_LOSSES = [4.4144808, 4.1774371]


@pytest.mark.parametrize("precision", TOLERANCES)
def test_format_1_still_resumes(tmp, precision):
    """The fixture is two steps of this run, and the losses are those of its next two."""
    shutil.copy(FORMAT_1 / "step_00000002.safetensors", tmp)
    (tmp / "text").write_text("It was saved in the first format. " * 9)
    train("--resume -x 4 --cp 2 -o .", cwd=tmp, ranks=2, precision=precision).succeeds()
    assert close(read_log(tmp), FORMAT_1_LOSSES, TOLERANCES[precision])


def test_a_missing_setting_has_its_default(folder):
    """This is how a file is read after a new flag has been added."""
    path = checkpoint(folder / "gpt", 200)
    file = unchecked(path.read_bytes())
    for key in (b"untied", b"norm-eps", b"rope-theta", b"doc-mask", b"beta1"):
        file = file.replace(b'"%s"' % key, b'"%s"' % key.upper(), 1)
    path.write_bytes(file)
    train("--resume -o gpt --untied", cwd=folder).rejects("--untied 1 differs from the 0")
    train("--resume -o gpt", cwd=folder).succeeds()
    check_figures(folder / "gpt", RECORDED["resumed"]["gpt"], "fp32")
