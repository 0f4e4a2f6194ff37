"""Data files, and one clear message for every bad flag, layout and file."""

import array
import gzip
import json
import os
import re
import shlex
import struct
import zlib
from pathlib import Path

import pytest
from harness import (
    ROOT,
    SMALL,
    build,
    check,
    checkpoint,
    endless_run,
    launch,
    read_log,
    read_safetensors,
    run,
    sample_text,
    stalling,
    train,
    unchecked,
)

TEXT = "Two households, née Verona.\nBoth alike in dignity.\n".encode() * 20


def shard(tokens, magic=20240520, version=1, code="H", count=None):
    header = struct.pack("<256i", magic, version, count or len(tokens), *[0] * 253)
    return header + array.array(code, list(tokens)).tobytes()


def masked_shard(marked, packed_length=0):
    header = struct.pack("<256i", 20261225, 1, len(marked), packed_length, *[0] * 252)
    return header + array.array("I", marked).tobytes()


def losses(out, *data):
    train("-i", *data, SMALL, "-t 50 -b 4 -x 7 -o", out).succeeds()
    return read_log(out)


FORMS = {
    "llm.c shard": {"a.bin": shard(TEXT)},
    "Llama 3 shard": {"a.bin": shard(TEXT, 20240801, 7, "I")},
    "nanoGPT": {"a.bin": array.array("H", list(TEXT)).tobytes()},
    "byte-order mark and CRLF": {"a.txt": b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n")},
    "several files": {"a 2.txt": TEXT[333:], "Z.bin": shard(TEXT[:7]), "a 10": TEXT[7:333]},
    "an odd name": {os.fsdecode(b'[1] "q\\" \xc3\xa9 \xff.txt'): TEXT},
}


@pytest.mark.parametrize("form", FORMS)
def test_same_tokens_from(tmp, form):
    (tmp / "plain.txt").write_bytes(TEXT)
    (tmp / "data").mkdir()
    paths = [tmp / "data" / name for name in FORMS[form]]
    for path, content in zip(paths, FORMS[form].values()):
        path.write_bytes(content)
    expected = losses(tmp / "plain", tmp / "plain.txt")
    assert losses(tmp / "listed", *paths) == expected
    assert losses(tmp / "globbed", tmp / "data/*") == expected
    metadata, _ = read_safetensors(checkpoint(tmp / "listed", 7))
    assert metadata["train"] == "\n".join(map(str, paths)).replace("\udcff", "\uf7ff")
    train("--resume -x 8 -o", tmp / "listed").succeeds()


def test_sequences_in_order(tmp):
    """With --shuffle 0, step i trains on sequence i, and the data wraps around."""
    (tmp / "all").write_bytes(TEXT[:160])
    (tmp / "third").write_bytes(TEXT[100:151])
    for name in ("all", "third"):
        flags = "-t 50 -x 5 -l 0 --shuffle 0 -o"
        train("-i", tmp / name, SMALL, flags, tmp / f"{name}.out").succeeds()
    loss = read_log(tmp / "all.out")
    assert (
        loss[2] == read_log(tmp / "third.out")[0] and loss[3:] == loss[:2] and len(set(loss)) == 3
    )


def test_shard_past_four_billion_tokens(tmp):
    """A sparse file of 16 GiB: it must be mapped, and indexed in 64 bits."""
    count, offset = 1 << 33, 3 << 31
    with (tmp / "big.bin").open("wb") as file:
        file.truncate(2 * count)
        file.seek(2 * offset)
        file.write(struct.pack("<H", 299))
    flags = "-i", tmp / "big.bin", SMALL, "-t 64 -x 2"
    assert f"{count} tokens" in train(*flags, "--vocab 300").succeeds().out
    train(*flags).rejects(f"token 299 at offset {offset}", "big.bin")


HTML = b"<!DOCTYPE html>\n<html><body>404 Not Found</body></html>\n"
NPY_HEADER = b"\x93NUMPY\1\0v\0" + b"{'descr': '<u2', 'shape': (600,)}".ljust(117) + b"\n"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n"


@pytest.mark.parametrize(
    "name, phrase, content",
    [
        ("empty.txt", "is empty", b""),
        ("short.txt", "has 5 tokens", b"short"),
        ("cut.bin", "cut short", shard(TEXT)[:-10]),
        ("cut-header.bin", "cut short", shard(TEXT)[:100]),
        ("long.bin", "too long", shard(TEXT, count=100)),
        ("version.bin", "version 2", shard(TEXT, version=2)),
        ("odd.bin", "not whole 16-bit", b"\1\0" * 500 + b"\1"),
        ("range.bin", "token 256 at offset 3", shard([1, 2, 3, 256] * 99)),
        ("huge.bin", "token 4294967295", shard([2**32 - 1] * 99, 20240801, 7, "I")),
        ("uint32.bin", "not uint16", array.array("I", range(5000)).tobytes()),
        ("int64.bin", "not uint16", array.array("q", range(5000)).tobytes()),
        ("llama3.bin", "not uint16", array.array("I", range(0, 128000, 25)).tobytes()),
        ("two-ids.bin", "not uint16", array.array("i", [0, 1, 1] * 99).tobytes()),
        ("marked.bin", "token 256 at offset 1", masked_shard([1, 3 << 30 | 256] * 99)),
        ("cut-masked.bin", "cut short", masked_shard(list(TEXT))[:-4]),
        ("model.bin", "an llm.c model", shard(TEXT, magic=20240326)),
        ("page.bin", "a web page", HTML),
        ("pointer.bin", "git lfs pull", LFS),
        ("pointer.txt", "git lfs pull", LFS),
        ("text.bin", "is text", TEXT),
        ("wide.txt", "UTF-16", TEXT.decode().encode("utf-16")),
        ("wide-no-mark.txt", "UTF-16", TEXT.decode().encode("utf-16-le")),
        ("text.gz", "unpack it", gzip.compress(TEXT)),
        ("tokens.npy", "data/prepare.py", NPY_HEADER + array.array("H", range(300, 900)).tobytes()),
        ("table.parquet", "data/prepare.py", b"PAR1\x15" + zlib.compress(TEXT, 1) * 9 + b"PAR1"),
        ("zeros.txt", "binary data", TEXT + bytes(500)),
        ("chinese.txt", "UTF-16", ("\u4e2d\u6587" * 20).encode("utf-16")),
        ("tokens.dat", "binary data", array.array("I", range(2000, 4000)).tobytes()),
    ],
)
def test_bad_data(tmp, name, phrase, content):
    (tmp / name).write_bytes(content)
    train("-i", tmp / name, SMALL, "-t 16 -x 1").rejects(name, phrase)


def test_another_encoding_is_pointed_out(tmp):
    (tmp / "old.txt").write_bytes(TEXT.decode().encode("cp1252"))
    out = train("-i", tmp / "old.txt", SMALL, "-t 16 -x 1").succeeds().out
    assert "is not UTF-8 (at byte 17)" in out and "--encoding" in out, out


@pytest.mark.parametrize("separator", [b"\0", b"\x1b[0m\n"])
def test_control_codes_in_another_encoding_are_text(tmp, separator):
    (tmp / "old.txt").write_bytes(TEXT.decode().encode("cp1252").replace(b"\n", separator))
    assert "is not UTF-8" in train("-i", tmp / "old.txt", SMALL, "-t 16 -x 1").succeeds().out


def test_bad_paths(tmp):
    data = "-i", sample_text(tmp), SMALL, "-t 16 -x 1"
    os.mkfifo(tmp / "pipe")
    train("-i", tmp / "absent.txt", ranks=3).rejects("absent.txt", "No such file")
    train("-i", tmp / "*.bin").rejects("no file matches")
    train("-i", tmp / "pipe").rejects("is a pipe")
    train(*data, "-j", tmp / "absent").rejects("absent")
    assert (
        "| loss"
        not in train(*data, "-o", tmp / "pipe/run", ranks=2).rejects("cannot write", "-o").out
    )
    assert "step " not in train(*data, "--dump-grads", tmp / "no/g").rejects("cannot write").out


def test_too_many_files(tmp):
    limit = Path("/proc/sys/vm/max_map_count")
    if not limit.exists() or int(limit.read_text()) > 70000:
        pytest.skip("this system can map 70,000 files")
    for i in range(700):
        (tmp / f"{i}.txt").write_bytes(b"text\n")
    train("-i", [tmp / "*.txt"] * 100, "--unique-files 0").rejects(
        "70000 files", "vm.max_map_count", "data/prepare.py"
    )


def test_folders_with_different_eot_tokens(tmp):
    for name, eot in (("a", 10), ("b", 46), ("masked", 32)):
        (tmp / name).mkdir()
        content = masked_shard(list(TEXT)) if name == "masked" else shard(TEXT)
        (tmp / name / "0.bin").write_bytes(content)
        record = {"tokenizer_name": "bytes", "tokenizer_hash": "bytes", "tokenizer_eot": str(eot)}
        (tmp / name / "shards.json").write_text(json.dumps(record))
    flags = SMALL, "-t 16 -x 1 -i", tmp / "a/0.bin"
    train(*flags, tmp / "b/0.bin", "--doc-mask").rejects("/b start", "46", "/a with 10")
    train(*flags, "-j", tmp / "b/0.bin", "--doc-mask").rejects("/a start", "10", "/b with 46")
    train(*flags, tmp / "b/0.bin").succeeds()
    train(*flags, tmp / "masked/0.bin", "--doc-mask -o", tmp / "run").succeeds()
    assert read_safetensors(checkpoint(tmp / "run", 1))[0]["eot"] == "10"


@pytest.mark.parametrize("fault", ["missing", "different"])
def test_one_rank_alone_has_a_bad_file(tmp, fault):
    if fault == "different":
        (tmp / "other").write_bytes(TEXT)
    program = build("fp32") / "train_gpt_cp"
    good, bad = (program, "-t 16 -i", sample_text(tmp)), (program, "-t 16 -i", tmp / "other")
    launcher = ROOT / "scripts/mpirun.sh"
    run(launcher, 1, *good, ": -np 2", *bad, ": -np 1", *good, timeout=60).rejects("other")


def test_bad_model_file(tmp):
    data = "-i", sample_text(tmp), "-t 16 -x 1"
    train(*data, SMALL, "-o", tmp).succeeds()
    good = unchecked(checkpoint(tmp, 1).read_bytes())
    foreign = b'{"w":{"dtype":"BF16","shape":[1,1,1],"data_offsets":[0,2]}}'
    for content, phrase in [
        (b"", "is empty"),
        (HTML, "a web page"),
        (LFS, "git lfs pull"),
        (b"\1\2\3", "not a safetensors file"),
        (good[:500], "cut short"),
        (good[:-1], "cut short"),
        (good.replace(b'"shape":[', b'"shape":(', 1), "damaged header"),
        (good.replace(b'"gpt_cp_version":"1"', b'"gpt_cp_version":"9"'), "format version 9"),
        (good.replace(b'"layers":"2"', b'"layers":"3"'), "no tensor blocks.2"),
        (good.replace(b'"layers":"2"', b'"layers":"1"'), "has the tensor blocks.1"),
        (good.replace(b'"layers":"2"', b'"layers":"x"'), "--layers takes"),
        (good.replace(b'"hidden":"128"', b'"hidden":"127"'), "127 x 32"),
        (struct.pack("<Q", len(foreign)) + foreign + b"\0\0", "another program"),
    ]:
        (tmp / "bad.safetensors").write_bytes(content)
        train(*data, "-e", tmp / "bad.safetensors").rejects("bad.safetensors", phrase)


@pytest.mark.parametrize(
    "ranks, flags, phrases",
    [
        (3, "--cp 2", ["2 does not divide the 3 ranks", "mpirun -np 4"]),
        (1, "--cp 2", ["the 1 rank ", "mpirun -np 2"]),
        (6, "--cp 2 --tp 2", ["= 4 does not divide the 6"]),
        (4, "--cp 4 --cp-scheme ulysses", ["4 ranks", "are 2"]),
        (4, "--cp 2 --tp 2 --cp-scheme ulysses", ["is 1 on each TP rank"]),
        (3, "--tp 3", ["2 heads", "--tp 3"]),
        (4, "--tp 4 --heads 8 --kv-heads 2", ["2 KV heads", "--tp 4"]),
        (4, "--cp 4 --ulysses 3", ["3 is not a factor of --cp 4"]),
        (1, "--heads 3", ["128 channels over 3 heads"]),
        (1, "--channels 272", ["head size of 136"]),
        (1, "--heads 4 --kv-heads 3", ["4 heads", "3 KV heads"]),
        (1, "-d 20", ["-d 20", "-t 16"]),
    ],
)
def test_impossible_setting(tmp, ranks, flags, phrases):
    """The message ends with flags that do work."""
    data = "-i", sample_text(tmp), "-t 16 -x 1"
    error = train(*data, flags, ranks=ranks, timeout=60).rejects(*phrases).err
    advice = re.search(r"(?:try|, or) (-[^\n]*)", error)[1]
    train(*data, flags, advice, ranks=ranks).succeeds()


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--bogus", "unknown flag --bogus"),
        ("-tp 2", "did you mean --tp"),
        ("--cp_scheme ring", "did you mean --cp-scheme"),
        ("-x 1 stray", "'stray'"),
        ("-t", "needs a value"),
        ("-t --sp", "needs a value"),
        ("-t 12x", "128K"),
        ("-t 0", "from 1 to"),
        ("-t 99999999999999999999", "from 1 to"),
        ("-b 1.5", "whole number"),
        ("-l 3,0e-4", "3e-4"),
        ("-l nan", "a number"),
        ("-z 2", "0|1"),
        ("-o ''", "empty"),
        ("-i x", "given twice"),
        ("--cp-scheme rign", "ring|ulysses|megatron|balanced"),
        ("-e d13", "d12"),
        ("--sp", "--tp"),
        ("--cp-comm p2p", "megatron"),
        ("--cp-scheme megatron --cp-layout striped", "needs --cp-scheme ring"),
        ("--eot 1", "--doc-mask"),
        ("--doc-mask --eot 256", "below 256"),
        ("--arch gpt2 --rope-theta 5", "learns its positions"),
        ("--rope-scaling linear", "--rope-factor"),
        ("--rope-factor 2", "--rope-scaling"),
        ("--eval", "-j GLOB"),
        ("-g 5", "-s N"),
        ("--prompt a --prompt-file b", "only prompt"),
        ("--resume -o none", "-o DIR"),
        ("-n 5 -o none", "a run that saves"),
        ("-k constant -q 0.1", "-k cosine"),
        ("--atomic-dq", "DEVICE=cuda"),
        ("-v 5", "-j"),
        ("--reference x", "test_gpt_cp"),
        ("--attention plain", "DEVICE=cuda"),
        ("-t 1M -b 2000", "lower -b"),
        ("-e d48 -t 16K -b 10000", "this run needs"),
    ],
)
def test_bad_flag(tmp, flags, phrase):
    train("-i", sample_text(tmp), flags).rejects(phrase)


def test_help(tmp):
    train().rejects("-i FILE", "--help")
    out = train("--help", ranks=2).succeeds().out
    assert out.count("Trains a GPT") == 1 and "mpirun -np" in out
    assert re.search(r"--beta1 X +decay of the first moment \[0.9\]", out)
    assert max(map(len, out.splitlines())) <= 100
    assert "--reference" in check("--help").succeeds().out
    assert re.fullmatch(r"train_gpt_cp \d+\.\d+\.\d+ \(fp32\)\n", train("--version").out)
    assert "1 x 2048 tokens" in train("-i", sample_text(tmp), "--seq-len=2k -x 0").succeeds().out


def test_a_stalled_peer_ends_the_job(tmp):
    command = build("fp32") / "train_gpt_cp", *endless_run(tmp)
    launch(*stalling(tmp), *command, ranks=2, timeout=60).rejects("3 s", "--comm-timeout")


@pytest.mark.parametrize("name", ["c.jsonl", "it's.txt"])
def test_rows_of_json_are_not_trained_on_as_text(tmp, name):
    (tmp / name).write_text('{"id": 1, "messages": [{"role": "user", "content": "Hi"}]}\n' * 9)
    result = train("-i", tmp / name, SMALL, "-t 8 -x 1").rejects("rows of JSON")
    assert shlex.split(result.err.partition("data/prepare.py")[2])[0] == str(tmp / name)


def test_escape_codes_in_a_name_stay_text(tmp):
    text = sample_text(tmp).rename(tmp / "a\x1b[2J.txt")
    out = train("-i", text, SMALL, "-t 8 -x 1 -o", tmp / "run\x1b[2J").succeeds().out
    assert "\x1b" not in out and "run\\x1b[2J" in out, out
