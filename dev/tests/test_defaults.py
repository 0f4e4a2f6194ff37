"""What a run does when the command leaves a flag out, and which files it reads."""

import json
import math
import os
import re

import pytest
from harness import SMALL, check, checkpoint, read_log, read_safetensors, sample_text, train
from test_input import TEXT, shard
from test_masks import MODEL, SEQUENCES, pack


def settings_of(folder, *keys):
    settings = json.loads((folder / "run_settings.json").read_text())
    return [settings[key] for key in keys]


def evaluate(*flags):
    """Returns the summed loss, and the number of targets."""
    out = train("--eval", *flags).succeeds().out
    loss, targets = re.search(r"loss (\S+) over (\d+) targets", out).groups()
    return float(loss) * int(targets), int(targets)


@pytest.fixture
def trained(tmp):
    """The folder of a run at 64 tokens, beside its text."""
    sample_text(tmp).rename(tmp / "text")
    train("-i text", SMALL, "-t 64 -x 2 -o short", cwd=tmp).succeeds()
    return tmp / "short"


# ---------------------------------------------------------------------------------------------
# The optimizer and validation


@pytest.mark.parametrize("schedule", ["", "-k linear", "-k wsd"])
def test_the_rate_warms_up_and_decays(tmp, schedule):
    out = train("-i", sample_text(tmp), SMALL, "-t 8 -x 400", schedule, "-o", tmp).succeeds().out
    rates = read_log(tmp, "lr")
    assert max(rates) == rates[79] == 0.016 and rates[0] == pytest.approx(0.016 / 80)
    assert rates[-1] == pytest.approx(0.0016, rel=0.15)
    assert re.search(r"\nadamw +-l 0.016 -u 80 -k \w+ -q 0.1 -c 0.1\n", out), out


def test_fine_tuning_has_a_lower_rate_and_no_weight_decay(tmp, trained):
    train("-i text -e short -x 1 -o tuned", cwd=tmp).succeeds()
    assert settings_of(trained, "lr", "weight-decay") == ["0.016", "0.1"]
    assert settings_of(tmp / "tuned", "lr", "weight-decay") == ["0.00052", "0"]


def test_a_given_flag_wins_and_a_resumed_run_keeps_its_values(tmp):
    keys = "lr", "warmup", "final-lr-frac", "weight-decay"
    train("-i", sample_text(tmp), SMALL, "-t 8 -x 50 -l 0.002 -q 1 -c 0 -o", tmp).succeeds()
    first = settings_of(tmp, *keys)
    assert [first[0], *first[2:]] == ["0.002", "1", "0"] and int(first[1]) > 0
    train("--resume -x 500 -o", tmp).succeeds()
    assert settings_of(tmp, *keys) == first


@pytest.mark.parametrize("flags", ["-x 30", "-x 139", "-x 1000", "-x 300 -v 50", "-x 300 -m 10"])
def test_validation_takes_a_twentieth(tmp, flags):
    """A token of validation costs a third of one of training."""
    data = "-i", sample_text(tmp), "-j", sample_text(tmp, 9000)
    out = train(*data, SMALL, "-t 8", flags, "-o", tmp).succeeds().out
    validated = sum(map(int, re.findall(r"over (\d+) targets", out)))
    assert 0.03 < validated / 3 / read_log(tmp, "tokens")[-1] <= 0.05
    assert re.search(r"\nvalidate -v \d+ -m \d+\n", out), out


# ---------------------------------------------------------------------------------------------
# RoPE and the length


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("-t 256", "yarn 4 64"),
        ("-t 96", "yarn 1.5 64"),
        ("-t 64", "none 1 0"),
        ("-t 256 --rope-scaling linear", "linear 4 0"),
        ("-t 256 --rope-factor 8", "yarn 8 64"),
        ("-t 256 --rope-scaling none", "none 1 0"),
        ("-t 256 --rope-theta 1e5", "none 1 0"),
        ("-t 256 --window 64", "none 1 0"),
        ("-t 256 --eval -j text", "none 1 0"),
        ("-t 256 --eval -j text --rope-scaling yarn", "yarn 4 64"),
    ],
)
def test_rope_at_a_longer_length(tmp, trained, flags, expected):
    train("-i text -e short -x 1 -o long", flags, cwd=tmp).succeeds()
    keys = "rope-scaling", "rope-factor", "rope-length"
    assert settings_of(tmp / "long", *keys) == expected.split()


def test_a_scaling_is_raised_in_proportion_and_only_once(tmp, trained):
    train("-i text -e short -t 256 -x 1 -o long", cwd=tmp).succeeds()
    for steps in (1, 2):
        train("-i text -e long -t 512 --resume -o longer -x", steps, cwd=tmp).succeeds()
        assert settings_of(tmp / "longer", "rope-factor", "rope-length") == ["8", "64"]
    check("-i text -e long -t 512", cwd=tmp).passes()


def test_a_prompt_is_whole_within_the_models_length(tmp, trained):
    train("-i text -e short -t 16 -x 1 -o tuned", cwd=tmp).succeeds()
    assert "note" not in train("-e tuned -g 4 --prompt", "x" * 60, cwd=tmp).succeeds().out


def test_a_short_text_is_one_sequence(tmp):
    assert "1 x 299 tokens" in train("-i", sample_text(tmp, 300), SMALL).succeeds().out


# ---------------------------------------------------------------------------------------------
# Documents


def test_packed_shards_give_the_mask_and_the_length(tmp):
    (tmp / "chats.bin").write_bytes(pack(SEQUENCES, 60))
    train("-i chats.bin", MODEL, "-t 600 -x 1 -o base", cwd=tmp).succeeds()
    assert "warning" not in train("-i chats.bin -e base -o plain", cwd=tmp).succeeds().out
    train("-i chats.bin -e base -t 60 --doc-mask -o given", cwd=tmp).succeeds()
    train("-i chats.bin -e base --doc-mask=0 -o off", cwd=tmp).succeeds()
    assert read_log(tmp / "plain") == read_log(tmp / "given") != read_log(tmp / "off")
    assert len(read_log(tmp / "plain")) == len(SEQUENCES)


def test_the_mask_is_inherited(tmp):
    text = sample_text(tmp)
    train("-i", text, SMALL, "-t 64 -x 1 --doc-mask --eot 10 -o first", cwd=tmp).succeeds()
    for name, flags, expected in (("on", "", "1"), ("off", "--doc-mask=0", "0")):
        train("-i", text, "-e first -x 1", flags, "-o", name, cwd=tmp).succeeds()
        assert settings_of(tmp / name, "doc-mask", "eot") == [expected, "10"]


@pytest.mark.parametrize("arch", ["gpt", "gpt2"])
def test_each_file_has_the_loss_that_it_has_alone(tmp, arch):
    files = [tmp / "a.txt", tmp / "b.txt", tmp / "c.txt"]
    for path, text in zip(files, (TEXT[:30], TEXT[7:48], TEXT[3:20])):
        path.write_bytes(text)
    train(
        "-i", sample_text(tmp), SMALL, "--init sharp -t 100 -x 0 --arch", arch, "-o", tmp
    ).succeeds()
    model = "-e", tmp, "--doc-mask -j"
    alone = [evaluate(*model, path) for path in files]
    total, targets = evaluate(*model, *files)
    assert targets == sum(count for _, count in alone) == 85
    assert math.isclose(total, sum(loss for loss, _ in alone), rel_tol=1e-6)
    if arch == "gpt2":
        assert not math.isclose(
            total, evaluate(*model, *files, "--doc-positions 0")[0], rel_tol=1e-5
        )
    assert evaluate(*model, *files, "--file-documents 0")[1] == 87
    check("-i", *files, SMALL, "-t 40 -d 80 --doc-mask --cp 2 --arch", arch, ranks=2).passes()


# ---------------------------------------------------------------------------------------------
# Files and folders


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def files_read(tmp, *flags):
    """The names of the training files, and those of the validation files."""
    out = tmp / f"out{len(list(tmp.glob('out*')))}"
    train(*flags, SMALL, "-t 16 -x 1 -o", out, cwd=tmp).succeeds()
    return [paths.split() for paths in settings_of(out, "train_files", "val_files")]


def test_a_folder_of_shards(tmp):
    names = "pretrain_val_0.bin", "retrieval_train_0.bin", "train.bin", "test.bin", "old/train.bin"
    write_files(tmp / "d", dict.fromkeys(names, shard(TEXT)) | {"README": TEXT})
    training, validation = ["d/retrieval_train_0.bin", "d/train.bin"], ["d/pretrain_val_0.bin"]
    assert files_read(tmp, "-i d") == [training, validation]
    assert files_read(tmp, "-i d -j d/test.bin") == [training, ["d/test.bin"]]
    assert files_read(tmp, "-i d/train.bin -j d") == [["d/train.bin"], validation]
    train("-i d -j d/old", cwd=tmp).rejects("d/old", "*val*.bin")
    (tmp / "d").rename(tmp / "moved")
    assert "\nval     2" in train("--resume -x 2 -i moved -o out0", cwd=tmp).succeeds().out


def test_a_folder_of_texts(tmp):
    write_files(tmp, {"d/b.txt": TEXT, "d/sub/a.md": TEXT, "d/.git/x": b"\0" * 99, "d/empty": b""})
    write_files(tmp, {"elsewhere/c.txt": TEXT})
    (tmp / "d/link").symlink_to("../elsewhere")
    (tmp / "d/sub/loop").symlink_to("..")
    assert files_read(tmp, "-i d") == [["d/b.txt", "d/link/c.txt", "d/sub/a.md"], []]
    assert files_read(tmp, "-i d -j d/sub/a.md")[0] == ["d/b.txt", "d/link/c.txt"]
    (tmp / "nothing").mkdir()
    train("-i nothing", cwd=tmp).rejects("nothing has no files")


def test_a_file_is_read_once_and_in_one_split(tmp):
    write_files(tmp / "d", {"a.txt": TEXT, "val.txt": TEXT[:99]})
    (tmp / "d/b.txt").symlink_to("a.txt")
    os.link(tmp / "d/val.txt", tmp / "d/c.txt")
    flags = "-i 'd/*.txt' d/a.txt -j ./d/val.txt"
    assert files_read(tmp, flags) == [["d/a.txt"], ["./d/val.txt"]]
    assert len(files_read(tmp, flags, "--unique-files 0")[0]) == 5
    out = train("-i d/a.txt -j d/b.txt", SMALL, "-t 16 -x 1", cwd=tmp).succeeds().out
    assert "the validation loss is on training data" in out


def test_resuming_notices_a_small_change_of_the_data(tmp):
    """The change lies between the pieces that `data_hash` covers."""
    text, val = sample_text(tmp, 40 << 20), sample_text(tmp, 500)
    train("-i", text, "-j", val, SMALL, "-t 16 -x 1 -o", tmp).succeeds()
    assert "note: the validation" not in train("--resume -x 2 -o", tmp).succeeds().out
    val.write_bytes(val.read_bytes().upper())
    assert "validation data of -j has changed" in train("--resume -x 3 -o", tmp).succeeds().out
    with text.open("r+b") as file:
        file.seek(20000)
        file.write(b"#")
    train("--resume -x 4 -o", tmp).rejects("the training data", "is not what")


def test_past_4_gib_a_shard_counts_by_the_checksum_in_its_header(tmp):
    def write(checksum):
        with (tmp / "big.bin").open("wb") as file:
            header = shard([], count=2**31 - 1, magic=20240801, version=7)
            file.write(header[:16] + bytes([checksum]) + header[17:])
            file.truncate(1024 + 4 * (2**31 - 1))

    write(1)
    train("-i", tmp / "big.bin", SMALL, "-t 16 -x 1 -o", tmp).succeeds()
    train("--resume -x 2 -o", tmp).succeeds()
    write(2)
    train("--resume -x 3 -o", tmp).rejects("the training data")


def test_a_runs_folder_is_its_newest_checkpoint(tmp, trained):
    train("--resume -x 4 -n 1 -o", trained, cwd=tmp).succeeds()
    assert f"from {checkpoint(trained, 4)}" in train("-e", trained, "--prompt a").succeeds().out
    train("-e", tmp, "--prompt a").rejects("no checkpoint", "convert.py import")
    assert "automatic" not in read_safetensors(checkpoint(trained, 4))[0]


@pytest.mark.parametrize(
    "preset, parameters",
    [
        ("qwen3-0.6b", "596M"),
        ("qwen3-8b", "8.19G"),
        ("llama3.2-1b", "1.24G"),
        ("llama3.2-3b", "3.21G"),
        ("llama3-8b", "8.03G"),
    ],
)
def test_a_preset_has_its_published_size(tmp, preset, parameters):
    result = train("-e", preset, "-i", sample_text(tmp), "--gpu-memory 0.1").rejects("needs")
    assert f" {parameters} parameters" in result.out, str(result)
