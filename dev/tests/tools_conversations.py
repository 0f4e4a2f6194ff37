"""data/prepare.py on conversations, and its packing."""

import json
import random
import struct
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import shards
import transformers
from harness import SMALL, train
from test_masks import START, UNPREDICTED
from tools_data import letters, prepare_here, tokens_in, trained_tokenizer
from tools_models import rejection

PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# Like Qwen3's, this keeps an assistant's reasoning only in the last turn.
FORGETFUL = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('~')[-1]")
# The generation prompt opens the reasoning, which a finished turn does not show.
OPENS_REASONING = PLAIN.replace("assistant: {%", "assistant: (think){%")
WITH_TOOLS = "{{ tools | tojson }}" + PLAIN.replace(
    "<end>", "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<end>"
)


def messages(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": t} for i, t in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def documents_in(folder, split="train"):
    """The marked tokens of each document. Padding is left out."""
    marked = np.array(tokens_in(folder, split))
    documents = np.split(marked, np.flatnonzero(marked & START))[1:]
    assert all(document[0] & UNPREDICTED for document in documents)
    return [document for document in documents if len(document) > 1]


def shown(document, decode=lambda ids: bytes(ids).decode()):
    """A document's text, with its targets in square brackets."""
    runs = np.split(document, np.flatnonzero(np.diff(document < UNPREDICTED)) + 1)
    texts = [decode((run % START).tolist()) for run in runs]
    return "".join(f"[{text}]" if i % 2 else text for i, text in enumerate(texts))


def prepare_rows(tmp, rows, template=PLAIN, flags="", tokenizer="bytes"):
    (tmp / "template").write_text(template)
    data = write_rows(tmp / "chats.jsonl", rows) if isinstance(rows, list) else rows
    return prepare_here(tmp / "out", data, tokenizer, "--chat-template", tmp / "template", flags)


def texts_from(*args, **options):
    return [shown(document) for document in documents_in(prepare_rows(*args, **options))]


ONE_TURN = "user: Hi<end>assistant: [Yes?<end>]"
TWO_TURNS = ONE_TURN + "user: Bye<end>assistant: [Née<end>]"
SECOND_TURN = "user: Hi<end>assistant: Yes?<end>user: Bye<end>assistant: [Née<end>]"
FOUR = messages("Hi", "Yes?", "Bye", "Née")
FORMS = {
    "messages": ({"id": "c1", "messages": FOUR}, TWO_TURNS),
    "ShareGPT": ({"id": "c1", "conversations": sharegpt("Hi", "Yes?", "Bye", "Née")}, TWO_TURNS),
    "a string of JSON": ({"messages": json.dumps(FOUR)}, TWO_TURNS),
    "a prompt as well": ({"prompt": "Hi", "messages": FOUR}, TWO_TURNS),
    "strings": ({"prompt": "Hi", "completion": "Yes?"}, ONE_TURN),
    "lists": ({"prompt": FOUR[:3], "completion": FOUR[3:]}, SECOND_TURN),
    "a weight": ({"messages": [FOUR[0], FOUR[1] | {"weight": 0}, *FOUR[2:]]}, SECOND_TURN),
    "parts": ({"messages": messages([{"type": "text", "text": "Hi"}], "Yes?")}, ONE_TURN),
    "no last answer": ({"messages": FOUR[:3]}, ONE_TURN),
    "a system field": ({"system": "S", "messages": FOUR[:2]}, "system: S<end>" + ONE_TURN),
}


@pytest.mark.parametrize("form", FORMS)
def test_targets_of(tmp, capsys, form):
    row, expected = FORMS[form]
    assert texts_from(tmp, [row], flags="--pack 0") == [expected]
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert len(warnings) == 1 and "no token ends an answer" in warnings[0]
    shard = (tmp / "out/train_000000.bin").read_bytes()
    count, crc = len(expected.encode()) - 2 * expected.count("["), zlib.crc32(shard[1024:])
    assert struct.unpack_from("<256I", shard) == (20261225, 1, count, 0, crc, *[0] * 251)


def test_tool_calls_from_parquet(tmp):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    turns = [FOUR[0], call, {"role": "tool", "content": "3"}, FOUR[1]]
    table = pyarrow.Table.from_pylist([{"messages": turns, "tools": '[{"name": "f"}]'}])
    pyarrow.parquet.write_table(table, tmp / "chats.parquet")
    assert texts_from(tmp, tmp / "chats.parquet", WITH_TOOLS) == [
        '[{"name": "f"}]user: Hi<end>assistant: [[{"name": "f"}]<end>]'
        "tool: 3<end>assistant: [Yes?<end>]"
    ]


def test_a_template_that_rewrites_earlier_turns(tmp, capsys):
    rows = [{"messages": messages("a", "think~b", "c", "d", "e", "ponder~f")}] * 2
    expected = [
        "user: a<end>assistant: [think~b<end>]",
        "user: a<end>assistant: b<end>user: c<end>assistant: [d<end>]"
        "user: e<end>assistant: [ponder~f<end>]",
    ]
    out = prepare_rows(tmp, rows, FORGETFUL, "--val-fraction 0.5")
    for split in ("train", "val"):  # a conversation's documents stay together
        assert [shown(document) for document in documents_in(out, split)] == expected
    assert "became several documents" in capsys.readouterr().err


def test_a_generation_prompt_that_no_turn_starts_with(tmp, capsys):
    texts = texts_from(tmp, [{"messages": FOUR[:2]}], OPENS_REASONING)
    assert texts == ["user: Hi<end>assistant: [Yes?<end>]"]
    assert "does not start with its generation prompt" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["byte-level", "spaces"])
def test_the_prompt_has_the_tokens_that_generation_gives_it(tmp, kind):
    """In the whole text, the prompt's last space would join the answer's first word."""
    folder, tokenizer = trained_tokenizer(tmp, kind)
    out = prepare_rows(tmp, [{"prompt": "Hi", "completion": "the kettle"}], tokenizer=folder)
    (document,) = documents_in(out)
    prompt = tokenizer.encode("user: Hi<end>assistant: ").ids
    assert (document[document >= UNPREDICTED] % START).tolist() == prompt
    answer = document[len(prompt) :].tolist()
    assert tokenizer.decode(prompt + answer).endswith("assistant: the kettle") and answer[-1] == 0


@pytest.mark.parametrize(
    "flags, ends", [("", 2), ("--special-as-text", 2), ("--no-special-as-text", 4)]
)
def test_special_tokens_in_messages(tmp, capsys, flags, ends):
    folder, _ = trained_tokenizer(tmp, "byte-level")
    out = prepare_rows(tmp, [{"prompt": "a<end>", "completion": "<end>b"}], PLAIN, flags, folder)
    (document,) = documents_in(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "tokenizer")
    assert shown(document, tokenizer.decode) == "user: a<end><end>assistant: [<end>b<end>]"
    assert np.count_nonzero(document % START == 0) == ends and tokenizer.chat_template == PLAIN
    assert "(2 times" in capsys.readouterr().err


@pytest.mark.parametrize(
    "phrase, row",
    [
        ("line 2 must have a list", {"messages": "Hello"}),
        ("line 2, message 1 must be an object", {"messages": ["Hi", "Yes?"]}),
        ("line 2, message 2 has the role 'robot'", {"messages": [FOUR[0], {"role": "robot"}]}),
        ("line 2, message 2 has no text", {"messages": messages("Hi", None)}),
        ("line 2, message 1 has no text", {"messages": messages([{"image": "a.png"}], "A cat")}),
        ("line 2 must have a list", {"prompt": None, "completion": "Yes?"}),
        ("line 2 has half of a surrogate", {"messages": messages("Hi", "\ud83d")}),
        ("line 2 has no text", {"turns": FOUR}),
        ("line 2 is rejected by the chat template: Too long", {"messages": FOUR}),
    ],
)
def test_bad_rows(tmp, phrase, row):
    template = "{% if messages[2] %}{{ raise_exception('Too long') }}{% endif %}" + PLAIN
    with rejection(f"chats.jsonl, {phrase}"):
        prepare_rows(tmp, [{"messages": FOUR[:2]}, row], template)


def test_what_is_left_out_is_reported(tmp, capsys):
    rows = [{"messages": turns} for turns in (FOUR[:1], FOUR, FOUR[:2])]
    rows[2]["tools"] = [{"name": "f"}]
    rows.append({"messages": messages("Hi" * 9, "Yes?")})
    assert texts_from(tmp, rows, flags="--pack 40") == [ONE_TURN] * 2
    out, err = capsys.readouterr()
    assert "66 tokens in 2 documents" in out and "14 tokens of padding (17.50%)" in out, out
    for start, end in [
        ("a conversation with no assistant turn", "line 1)"),
        ("--pack 40 keeps only its first turns", "line 2: 67 tokens)"),
        ("--pack 40 was left out", "line 4: 49 tokens)"),
        ("'tools' is left out", "line 3)"),
    ]:
        assert any(start in line and line.endswith(end) for line in err.splitlines()), err


def test_best_fit():
    assert shards.best_fit([3, 7, 5, 2, 5, 8], 10) == [[0, 1], [2, 4], [3, 5]]
    assert shards.best_fit([12, 9, 9, 2], 20) == [[0], [1, 2, 3]]  # first fit puts 2 with 12


def test_packing_keeps_every_document_whole(tmp, note):
    """There are more tokens than are packed at a time, and a shard's size is no multiple."""
    lengths = random.Random(0).choices(range(1, 999), k=6000)
    out = prepare_here(
        tmp / "out", letters(tmp, "a", lengths), "bytes", "--pack 1000 --shard-size 1M"
    )
    for path in out.glob("train_*.bin"):
        _, _, count, packed_length = struct.unpack_from("<4i", path.read_bytes())
        assert count % 1000 == 0 and packed_length == 1000
    marked = np.array(tokens_in(out))
    assert (marked[::1000] & START).all()
    texts = sorted(shown(document) for document in documents_in(out))
    assert texts == sorted(f"\0[{'a' * n}\0]" for n in lengths)
    padding = 1 - (sum(lengths) + 2 * len(lengths)) / len(marked)
    assert padding < 0.02
    note(f"{padding:.2%} padding")


def test_a_long_text_is_cut_and_nothing_is_lost(tmp, capsys):
    out = prepare_here(tmp / "out", letters(tmp, "a", [20]), "bytes", "--pack 10")
    assert [shown(d) for d in documents_in(out)] == ["\0[aaaaaaaaa]"] * 2 + ["\0[aa\0]"]
    assert "longer than --pack 10 was cut" in capsys.readouterr().err


def test_text_and_conversations_together(tmp):
    out = prepare_rows(tmp, [{"text": "first"}, {"messages": FOUR[:2]}, {"text": "last"}])
    assert [shown(d) for d in documents_in(out)] == ["\0[first\0]", ONE_TURN, "\0[last\0]"]
    result = train("--eval -j", out / "train_*.bin", SMALL).succeeds()
    assert f"over {len('first' + 'Yes?<end>' + 'last') + 2} targets" in result.out, str(result)


def test_conversations_are_packed_by_default(tmp):
    out = prepare_rows(tmp, [{"messages": FOUR}, {"messages": FOUR[:2]}] * 2)
    assert struct.unpack_from("<4i", (out / "train_000000.bin").read_bytes())[2:] == (256, 128)
    assert sorted(map(shown, documents_in(out))) == [ONE_TURN] * 2 + [TWO_TURNS] * 2
