"""data/prepare.py, and the tools for a run: dev/sample.py, plot.py and board.py."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import signal
import struct
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from contextlib import suppress

import convert
import notes
import numpy as np
import prepare
import pyarrow
import pyarrow.parquet
import pytest
import sample
import tokenizers
import torch
import transformers
from harness import (
    ROOT,
    SMALL,
    build,
    checkpoint,
    read_safetensors,
    run,
    sample_text,
    train,
    words_of,
)
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from tools_models import GROUPED, json_in, random_model, rejection, tool

DOCUMENTS = ["Née “Verona”, €5.\nSecond line.\n", "Another one\n\n", "A third…"]
TEXT = DOCUMENTS[0]


def prepared(folder, *words, tokenizer="bytes", **options):
    return tool("data/prepare.py", *words, "--tokenizer", tokenizer, "--out", folder, **options)


def tokens_in(folder, split="train"):
    tokens = []
    for path in sorted(folder.glob(f"{split}_*.bin")):
        magic, _, count = struct.unpack_from("<3i", path.read_bytes())
        ids = np.fromfile(path, "<u2" if magic == 20240520 else "<u4", offset=1024).tolist()
        assert len(ids) == count
        tokens += ids
    return tokens


def as_bytes(documents):
    return [byte for text in documents for byte in b"\0" + text.encode()]


def lines(field="text", end="\n", **others):
    return "".join(json.dumps(others | {field: d}, ensure_ascii=False) + end for d in DOCUMENTS)


def written(write, *args):
    write(*args, stream := io.BytesIO())
    return stream.getvalue()


def as_table(delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [("id", "text"), *enumerate(DOCUMENTS)]
    )
    return text.getvalue()


TABLE = pyarrow.table({"id": list("abc"), "text": DOCUMENTS})
ONE = {
    "a plain.txt": TEXT.encode(),
    "windows.txt": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "unmarked.txt": TEXT.encode("utf-16-be"),
    "text.bin": TEXT.encode(),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.bz2": bz2.compress(TEXT.encode()),
    "ids.npy": written(lambda stream: np.save(stream, list(TEXT.encode()))),
}
SEVERAL = {
    "a.jsonl": lines(id="x").encode(),
    "blank lines.JSONL": lines(end="\r\n \r\n").encode("utf-8-sig"),
    "wide.jsonl": lines().encode("utf-16"),
    "other field.jsonl.xz": lzma.compress(lines("content", id=1).encode()),
    "a.jsonl.zst": pyarrow.compress(lines().encode(), "zstd", asbytes=True),
    "a.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=1).encode(),
    "a.parquet": written(pyarrow.parquet.write_table, TABLE),
    "a.csv": as_table(",").encode(),
    "with a blank line.csv": (as_table(",") + "  \n").encode(),
    "from a spreadsheet.csv": as_table(";").encode("utf-8-sig"),
    "a.tsv.gz": gzip.compress(as_table("\t").encode()),
}


@pytest.mark.parametrize("name", [*ONE, *SEVERAL])
def test_same_tokens_from(tmp, name):
    (tmp / name).write_bytes((ONE | SEVERAL)[name])
    assert "val split is empty" in prepared(tmp / "out", tmp / name).succeeds().err
    assert tokens_in(tmp / "out") == as_bytes([TEXT] if name in ONE else DOCUMENTS)


@pytest.mark.parametrize(
    "name, phrase, content, can_be_read",
    [
        ("old.txt", "--encoding windows-1252", TEXT.encode("cp1252"), True),
        ("two.jsonl", "--field", lines("body", title="x").encode(), True),
        ("part-00000.gz", "--format json", gzip.compress(lines(id="a").encode()), False),
        ("ragged.csv", "row 3 has 3 cells", b"id,text\n1,a\n2,b, and c\n", False),
        ("bad.jsonl", "line 4 is not", lines().encode() + b'{"text": "cut', False),
        (
            "cut.gz",
            "cannot read",
            gzip.compress(random.Random(0).randbytes(9999).hex().encode())[:-99],
            False,
        ),
        ("noise", "binary data", random.Random(0).randbytes(999), False),
        ("late.jsonl", "give --field", b'{"id": "a"}\n' + lines(id="b").encode(), False),
        ("null.jsonl", "--field", b'{"url": "u", "content": null}\n{"content": "text"}', False),
        ("squad.json", "version, data", b'{"version": "1.1", "data": [{"title": "T"}]}', False),
        ("id.jsonl", "id, turns", b'{"id": "c1", "turns": [{"say": "Hello"}]}', False),
        ("url.jsonl", "line 2 has 'body'", b'{"url": "u"}\n{"url": "v", "body": "b"}', False),
        ("chat.jsonl", "--chat-template", b'[{"role": "user", "content": "a"}]', False),
        ("empty.txt", "no text", b"", False),
        ("big.npy", "ids from 1 to 256", written(lambda stream: np.save(stream, [1, 256])), False),
    ],
)
def test_says_why_not(tmp, name, phrase, content, can_be_read):
    (tmp / name).write_bytes(content)
    result = prepared(tmp / "out", tmp / name)
    assert result.status == 1 and phrase in result.err, str(result)
    assert "Traceback" not in result.err, str(result)
    assert not list((tmp / "out").iterdir())
    if can_be_read:
        prepared(
            tmp / "out", tmp / name, "--encoding windows-1252" * ("old" in name), "--field body"
        ).succeeds()
        assert tokens_in(tmp / "out")[: len(as_bytes([TEXT]))] == as_bytes([TEXT])


def test_folders_splits_and_shards(tmp):
    texts = [f"document {i} " * (i + 1) for i in range(10)]
    (tmp / "in/sub").mkdir(parents=True)
    (tmp / "in/.DS_Store").write_bytes(bytes(99))
    for i, text in enumerate(texts):
        (tmp / f"in/sub/{i}.txt").write_text(text)
    out = prepared(tmp / "out", tmp / "in", "--val-fraction 0.2 --shard-size 100").succeeds().out
    assert tokens_in(tmp / "out", "val") == as_bytes(texts[4::5])
    assert tokens_in(tmp / "out") == as_bytes(texts[:4] + texts[5:9])
    assert "in 8 documents" in out and "64 to 127 tokens long" in out, out
    prepared(tmp / "out", tmp / "in").rejects("there already")
    prepared(tmp / "cut", sample_text(tmp), "--cut 1K --val", tmp / "in/sub/0*").succeeds()
    chunks = bytes(tokens_in(tmp / "cut")).split(b"\0")
    assert b"".join(chunks) == sample_text(tmp).read_bytes() and max(map(len, chunks)) <= 1024


def test_data_set(tmp):
    (tmp / "set").mkdir()
    (tmp / "set/train.jsonl").write_text(lines())
    (tmp / "set/validation.jsonl").write_text('{"text": "held out"}\n')
    prepared(tmp / "out", [f"hf:{tmp}/set", "--val", f"hf:{tmp}/set"]).succeeds()
    assert tokens_in(tmp / "out") == as_bytes(DOCUMENTS)
    assert tokens_in(tmp / "out", "val") == as_bytes(["held out"])


def test_a_guess_is_printed(tmp):
    (tmp / "a.jsonl").write_text(lines("body", tags=["x"]) + '{"body": null}')
    err = prepared(tmp / "out", tmp / "a.jsonl").succeeds().err
    assert "taken from 'body'" in err and "nothing in 'body'" in err and "line 4" in err, err
    assert tokens_in(tmp / "out") == as_bytes(DOCUMENTS)


def test_a_data_set_that_needs_its_configuration(tmp):
    (tmp / "set").mkdir()
    card = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("en", "fr"))
    (tmp / "set/README.md").write_text(f"---\nconfigs:\n{card}---\n")
    for name in ("en", "fr"):
        (tmp / f"set/{name}.jsonl").write_text(json.dumps({"text": name}))
    prepared(tmp / "out", [f"hf:{tmp}/set"]).rejects("'en', 'fr'", "--config")
    prepared(tmp / "out", [f"hf:{tmp}/set"], "--config fr").succeeds()
    assert tokens_in(tmp / "out") == as_bytes(["fr"])


def test_a_gated_model(tmp, monkeypatch):
    def gated(name, **options):
        raise OSError(f"This is a gated repo.\nAsk at the page of {name}.")

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", gated)
    with rejection("Ask at the page of some/model", "hf auth login"):
        prepare_here(tmp / "out", sample_text(tmp), "some/model")


def test_stopping_early_in_parquet(tmp):
    (tmp / "set").mkdir()
    table = pyarrow.table({"text": [f"{i} " * 200 for i in range(20000)]})
    pyarrow.parquet.write_table(table, tmp / "set/train.parquet", row_group_size=1000)
    for i in range(2):  # a hang at exit would not come every time
        prepared(tmp / str(i), [f"hf:{tmp}/set"], "--max-tokens 1K").succeeds()
        assert tokens_in(tmp / str(i)) == as_bytes(table["text"][:3].to_pylist())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(tmp, number):
    endless = sample_text(tmp), "--weights 1 --max-tokens 999G --shard-size 1K --tokenizer bytes"
    command = words_of([sys.executable, ROOT / "data/prepare.py"], *endless, "--out", tmp / "out")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(tmp.glob("out/.partial-*/train_*")):
            time.sleep(0.01)
        process.send_signal(number)
        err = process.communicate(timeout=60)[1]
    assert process.returncode == -number and "Traceback" not in err, err
    assert not list((tmp / "out").iterdir())


@pytest.mark.parametrize("name", ["o[1]", "it's *", "a\\b"])
def test_the_printed_flags_work(tmp, name):
    out = prepared(tmp / name, sample_text(tmp), "--cut 500 --pack 512").succeeds().out
    flags = out.partition("Train with:")[2]
    out = train(flags, SMALL, "-x 1").succeeds().out
    assert "\nval " in out and " x 512 tokens" in out, out


def letters(folder, letter, lengths):
    """Documents of these lengths, not counting their EOT."""
    path = folder / f"{letter}.jsonl"
    path.write_text("".join(json.dumps({"text": letter * n}) + "\n" for n in lengths))
    return path


def test_tokens_by_source(tmp):
    a, b = letters(tmp, "a", [99] * 30), letters(tmp, "b", [99])
    out = prepared(tmp / "out", a, b, "--max-tokens 1000").succeeds().out
    assert f"1,000 100.0%  {a}" in out and f"0   0.0%  {b}" in out, out


def test_mixing(tmp):
    sources = letters(tmp, "a", [9, 99] * 20), letters(tmp, "b", [9] * 500)
    flags = "--weights 3,1 --min-length 50,0 --val-fraction 0.1"
    result = prepared(tmp / "once", *sources, flags).succeeds()
    assert "shorter than --min-length was left out (20 times" in result.err, str(result)
    documents = Counter(bytes(tokens_in(tmp / "once")).split(b"\0")[1:])
    assert documents == {b"a" * 99: 18, b"b" * 9: 60}

    out = prepared(tmp / "again", *sources, flags, "--max-tokens 8000").succeeds().out
    assert f"6,000  75.0%  {sources[0]}, in 4 passes" in out, out
    assert bytes(tokens_in(tmp / "again", "val")).count(b"a") == 2 * 99
    prepared(tmp / "never", *sources, "--weights 1,1 --min-length 50").rejects("b.jsonl", "weight")


@pytest.mark.parametrize("flags", [[], ["--pack=1K"]])
def test_memory_does_not_grow_with_a_document(tmp, flags):
    def peak(length):
        words = "data/prepare.py", sample_text(tmp, length), "--out", tmp / str(length), *flags
        # From a small parent, since a process starts with its parent's peak.
        script = "import runs, sys; print(runs.measure(sys.argv[1:])[1])"
        command = [sys.executable, "-c", script, sys.executable, *words, "--tokenizer=bytes"]
        return float(run(command, env={"PYTHONPATH": "dev"}).succeeds().out)

    assert peak(40 << 20) < peak(5 << 20) + 10


def trained_tokenizer(folder, kind, extra=0):
    """GPT-2's kind, or Llama 2's, which puts a space before whatever it is given."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    special, alphabet = ["<end>"], []
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        special += [f"<0x{byte:02X}>" for byte in range(256)]
        spaces = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
        tokenizer.normalizer, tokenizer.decoder = (
            normalizers.Sequence([*spaces]),
            decoders.Metaspace(),
        )
    settings = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, **settings)
    tokenizer.train_from_iterator(sample_text(folder).read_text().splitlines(True), trainer)
    tokenizer.add_tokens([f"<extra {i}>" for i in range(extra)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>"
    ).save_pretrained(folder / kind)
    return folder / kind, tokenizer


def prepare_here(out, text, tokenizer, *flags):
    out.mkdir()
    notes.counts.clear()  # a test that ended in an error has left some
    notes.first_seen.clear()
    words = words_of(text, "--tokenizer", tokenizer, "--out", out, "--val-fraction 0", *flags)
    prepare.prepare(prepare.parse_arguments(words), out)
    return out


@pytest.mark.parametrize("kind, extra", [("byte-level", 0), ("spaces", 0), ("byte-level", 66000)])
def test_a_long_document_has_the_tokens_of_the_whole(tmp, kind, extra):
    folder, tokenizer = trained_tokenizer(tmp, kind, extra)
    prose = sample_text(tmp, 300000).read_text()
    text = prose + "漢字" * 50000 + "".join(prose.split()) + "<extra 65999>"
    (tmp / "long").write_text(text)
    assert tokens_in(prepare_here(tmp / "out", tmp / "long", folder)) == [
        0,
        *tokenizer.encode(text).ids,
    ]


def changed_tokenizer(folder, change):
    path, tokenizer = trained_tokenizer(folder, "byte-level")
    change(tokenizer)
    tokenizer.save(str(path / "tokenizer.json"))
    return path, tokenizer


def test_special_tokens_in_a_text(tmp, capsys):
    folder, tokenizer = trained_tokenizer(tmp, "byte-level")
    (tmp / "text").write_text("one <end> two <end>")
    ids = tokens_in(prepare_here(tmp / "a", tmp / "text", folder))
    assert ids.count(0) == 1 and tokenizer.decode(ids[1:]) == "one <end> two <end>"
    err = capsys.readouterr().err
    assert "kept as text" in err and "(2 times, first in" in err, err
    ids = tokens_in(prepare_here(tmp / "b", tmp / "text", folder, "--no-special-as-text"))
    assert ids.count(0) == 3 and "--doc-mask cuts" in capsys.readouterr().err


def test_each_document_starts_with_bos(tmp):
    def add_bos(tokenizer):
        tokenizer.add_special_tokens(["<begin>"])
        tokenizer.post_processor = processors.TemplateProcessing(
            "<begin> $A", special_tokens=[("<begin>", 600)]
        )

    folder, tokenizer = changed_tokenizer(tmp, add_bos)
    (tmp / "a.jsonl").write_text(lines() + '{"text": "<begin>has one"}')
    out = prepare_here(tmp / "out", tmp / "a.jsonl", folder, "--no-special-as-text")
    texts = [*DOCUMENTS, "has one"]
    assert tokens_in(out) == [token for text in texts for token in [*tokenizer.encode(text).ids, 0]]
    train("-i", out / "train_*", SMALL, "-t 16 -x 1 --doc-mask -o", tmp / "run").succeeds()
    assert read_safetensors(checkpoint(tmp / "run", 1))[0]["eot"] == "600"
    convert.export_model(checkpoint(tmp / "run", 1), tmp / "hf", None)
    config = json_in(tmp / "hf/config.json")
    assert (config["bos_token_id"], config["eos_token_id"]) == (600, 0)
    vocabulary = prepare.Vocabulary(str(folder))
    assert sample.encode("the kettle", vocabulary, False) == tokenizer.encode("the kettle").ids


def pretrained(tmp):
    """A model's folder, with its tokenizer in it."""
    folder, _ = trained_tokenizer(tmp, "byte-level")
    torch.manual_seed(0)
    return folder, random_model(folder, "llama", **GROUPED, vocab_size=600)


def test_an_export_stops_where_the_documents_end(tmp):
    folder, _ = pretrained(tmp)
    convert.import_model(str(folder), tmp / "model", None)
    data = prepare_here(tmp / "data", sample_text(tmp), folder, "--eot 7") / "train_*"
    train("-e", tmp / "model", "-i", data, "-x 1 -o", tmp / "run").succeeds()
    convert.export_model(checkpoint(tmp / "run", 1), tmp / "out", None)
    for name in ("config.json", "generation_config.json"):
        assert json_in(tmp / "out" / name)["eos_token_id"] == [0, 7]
    assert json_in(tmp / "out/tokenizer_config.json")["tokenizer_class"] != "TokenizersBackend"


def test_a_text_prompt(tmp):
    folder, model = pretrained(tmp)
    with rejection("--chat needs", "there is none"):
        sample.encode("Hi", prepare.Vocabulary(str(folder)), True)
    (folder / "chat_template.jinja").write_text("user: {{ messages[0].content }}<end>")
    trainer = "--trainer", build("fp32") / "train_gpt_cp", "--ranks 2 --cp 2"
    flags = "--chat -g 5 --temperature 0 -o", tmp / "run"
    tool("dev/sample.py", folder, ["the kettle é"], *trainer, *flags).succeeds()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(prompt := "user: the kettle é<end>")
    for _ in range(5):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    line = json_in(tmp / "run/samples.jsonl")
    assert line["prompt"] == prompt
    assert ascii_of(line["sample"]) == ascii_of(tokenizer.decode(ids[-5:])) != b""


def ascii_of(text):
    """A random model's tokens may be parts of characters."""
    return text.encode("ascii", "ignore")


def test_a_tokenizer_that_loses_text_or_is_random(tmp, capsys):
    def spoil(tokenizer):
        tokenizer.model.dropout = 0.5
        tokenizer.normalizer = normalizers.Replace(" ", "")

    folder, tokenizer = changed_tokenizer(tmp, spoil)
    tokenizer.model.dropout = None
    ids = tokens_in(prepare_here(tmp / "out", sample_text(tmp), folder))
    assert ids == [0, *tokenizer.encode(sample_text(tmp).read_text()).ids]
    err = capsys.readouterr().err
    assert "do not decode to its text" in err and "dropout was turned off" in err, err


def test_the_tokenizer_goes_with_the_model(tmp):
    (tmp / "text").write_text("漢 " + sample_text(tmp).read_text())
    (tmp / "prompt").write_text("kettle 漢字 é")
    ours, other = (trained_tokenizer(tmp, kind)[0] for kind in ("byte-level", "spaces"))

    def shards(*args):
        return prepare_here(*args) / "train_000000.bin"

    data, wrong = shards(tmp / "a", tmp / "text", ours), shards(tmp / "b", tmp / "text", other)
    prompt = "--prompt-file", shards(tmp / "p", tmp / "prompt", ours)
    out = train("-i", data, SMALL, "-t 32 -x 1 -o", tmp / "run", *prompt).succeeds().out
    assert "vocabulary 600" in out and "\n<end>kettle 漢字 é" in out, out
    model = checkpoint(tmp / "run", 1)
    assert read_safetensors(model)[0]["tokenizer_name"] == str(ours)

    train("-e", model, "-i", wrong).rejects("byte-level", "spaces", "data/prepare.py")
    train("-e", model, "-i", tmp / "text").rejects("'bytes'", "byte-level")
    train("-i", data, "-j", wrong).rejects("byte-level", "spaces")
    train("-e", model, "--prompt x").rejects("--prompt-file")
    train("-e", model, "-i", wrong.rename(tmp / "bare.bin"), "-x 1").succeeds()

    ours.rename(tmp / "moved")
    with rejection("differs"):
        convert.export_model(model, tmp / "never", str(other))
    convert.export_model(model, tmp / "out", None)
    encoded = transformers.AutoTokenizer.from_pretrained(tmp / "out").encode("kettle 漢字 é")
    assert [0, *encoded] == tokens_in(tmp / "p")


def test_plot(tmp):
    text = sample_text(tmp, 999)
    train("-i", text, "-j", text, SMALL, "-t 32 -x 3 -o", tmp / "a").succeeds()
    train("--eval -j", text, "-e", checkpoint(tmp / "a", 3), "-o", tmp / "b").succeeds()
    tool("dev/plot.py", tmp / "a", tmp / "b", "--out", tmp / "plot.svg").succeeds()
    for title in ("Loss (dots", "Tokens a second", "Loss by position"):
        assert title in (tmp / "plot.svg").read_text()
    tool("dev/plot.py", tmp).rejects("log.jsonl")


def test_tensorboard_follows_a_log(tmp):
    def write_log(*losses):
        rows = (json.dumps({"step": i, "loss": loss}) + "\n" for i, loss in enumerate(losses, 1))
        (tmp / "run/log.jsonl").write_text("".join(rows) + '{"step": 9, "lo')

    def wait_for(losses):
        path, shown = "data/plugin/scalars/scalars?run=run&tag=loss", None
        deadline = time.monotonic() + 60
        while shown != losses:
            assert time.monotonic() < deadline, shown
            time.sleep(0.1)
            with suppress(urllib.error.HTTPError), opener.open(url + path) as reply:
                shown = [value for _, _, value in json.load(reply)]

    (tmp / "run").mkdir()
    write_log(4, 3, 2)
    tool("dev/board.py", tmp / "run", "--out", tmp / "events").succeeds()
    assert len(list(tmp.glob("events/run/events.out.tfevents.*"))) == 1
    tool("dev/board.py", tmp).rejects("log.jsonl")
    flags = "--host 127.0.0.1 --port 0 --reload_interval 1"
    command = words_of([sys.executable, ROOT / "dev/board.py"], tmp / "run", flags)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[3].rstrip(";")
            wait_for([4, 3, 2])
            write_log(4, 3, 2, 1)
            wait_for([4, 3, 2, 1])
            write_log(4, 5)  # as after --resume from step 1
            wait_for([4, 5])
        finally:
            process.terminate()
    assert process.returncode == 0
