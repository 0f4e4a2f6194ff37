"""Each row is trained on as it says, under templates that have the habits of published ones."""

import csv
import json

import pytest
import template
import transformers
from tools_conversations import documents_in, messages, prepare_rows, sharegpt, shown, write_rows
from tools_data import prepare_here, trained_tokenizer
from tools_models import rejection

TURNS = "{% for m in messages %}TURN{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }} ARGUMENTS{% endfor %}"


def with_turn(turn):
    return TURNS.replace("TURN", turn)


SIMPLE = with_turn("{{ m.role[0] | upper }}:{{ m.content }}$")
TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" + SIMPLE.replace(
    "$", CALLS + "$"
)
OBJECT_CALLS = TOOLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
STRING_CALLS = TOOLS.replace("ARGUMENTS", "{{ c.function.arguments }}")
THREE_ROLES = with_turn(
    "{% if m.role in ('system', 'user', 'assistant') %}{{ m.role[0] | upper }}:{{ m.content }}$"
    "{% endif %}"
)
CUTS_REASONING = SIMPLE.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "A:{%", "A:<think>{%"
)
# The system prompt is shown only before a question that is the last message.
MOVES_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}"
    "{{ m.content }}(A){% elif m.role == 'assistant' %} {{ m.content }}${% endif %}{% endfor %}"
)
# Reasoning is shown only after the last question, and the last turn has a block even without any.
THINKS = "{% set last = namespace(at=0) %}{% for m in messages %}{% if m.role == 'user' %}"
THINKS += "{% set last.at = loop.index %}{% endif %}{% endfor %}" + OBJECT_CALLS.replace(
    ":{{ m.content }}",
    ":{% if m.role == 'assistant' and loop.index > last.at"
    " and (loop.last or m.reasoning_content) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
).replace("A:{%", "A:{% if enable_thinking is false %}<think></think>{% endif %}{%")
NUMBERED = SIMPLE.replace("{{ m.role[0]", "{{ loop.index if m.role == 'user' }}{{ m.role[0]")

WHEN, HIGH = messages("When?", "High.")
SYSTEM = {"role": "system", "content": "Brief."}
RESULT = {"role": "tool", "content": "9"}
FUNCTION = {"name": "tide", "arguments": '{"port": "Oban", "day": null}'}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": FUNCTION}]}
CALLED = 'tide {"port": "Oban", "day": null}$'
ANSWERED = "U:When?$A:[High.$]"


def chat(*turns, **others):
    return {"messages": list(turns)} | others


def texts_of(tmp, rows, jinja=SIMPLE, flags=""):
    out = prepare_rows(tmp, rows, jinja, f"--eot 36 {flags}")
    return [shown(document) for document in documents_in(out)]


# name: the row, the template, and its documents
CASES = {
    "arguments as a string": (chat(WHEN, CALL), OBJECT_CALLS, [f"U:When?$A:[{CALLED}]"]),
    "a template that wants a string": (chat(WHEN, CALL), STRING_CALLS, [f"U:When?$A:[{CALLED}]"]),
    "a flat call and tool": (
        chat(WHEN, {"role": "assistant", "tool_calls": [FUNCTION]}, tools=[{"name": "tide"}]),
        OBJECT_CALLS,
        [f"tide;U:When?$A:[{CALLED}]"],
    ),
    "OpenAI's functions": (
        chat(WHEN, {"role": "assistant", "function_call": FUNCTION}, functions=[{"name": "tide"}]),
        OBJECT_CALLS,
        [f"tide;U:When?$A:[{CALLED}]"],
    ),
    "ShareGPT's function_call and model": (
        {
            "conversations": [
                *sharegpt("When?"),
                {"from": "function_call", "value": json.dumps(FUNCTION)},
                {"from": "ipython", "value": {"hour": 9}},
                {"from": "model", "value": "High."},
            ]
        },
        OBJECT_CALLS,
        [f'U:When?$A:[{CALLED}]T:{{"hour": 9}}$A:[High.$]'],
    ),
    "reasoning that the template cuts": (
        chat(*messages("When?", "<think>Full moon.</think>High.")),
        CUTS_REASONING,
        ["U:When?$A:<think>[Full moon.</think>High.$]"],
    ),
    "reasoning that the template has no key for": (
        chat(WHEN, HIGH | {"reasoning": "Moon."}),
        CUTS_REASONING,
        ["U:When?$A:<think>[Moon.\n</think>\n\nHigh.$]"],
    ),
    "reasoning under another key": (
        chat(WHEN, HIGH | {"thinking": "Moon."}, WHEN, HIGH),
        THINKS,
        [
            "U:When?$A:[<think>Moon.</think>High.$]",
            "U:When?$A:High.$U:When?$A:[<think></think>High.$]",
        ],
    ),
    "parts with reasoning": (
        chat(*messages("When?", [{"type": "thinking", "thinking": "Moon."}, {"value": "High."}])),
        THINKS,
        ["U:When?$A:[<think>Moon.</think>High.$]"],
    ),
    "an empty block of reasoning": (
        chat(WHEN, CALL, RESULT, CALL, RESULT, HIGH),
        THINKS,
        [f"U:When?$A:[{CALLED}]T:9$A:[{CALLED}]T:9$A:[<think></think>High.$]"],
    ),
    "thinking turned off": (
        chat(WHEN, HIGH, WHEN, HIGH, enable_thinking=False),
        THINKS,
        [ANSWERED + "U:When?$A:<think></think>[High.$]"],
    ),
    "a template that needs a system prompt": (
        chat(SYSTEM, WHEN, HIGH),
        "{{ raise_exception('No') if messages[0].role != 'system' }}" + SIMPLE,
        ["S:Brief.$" + ANSWERED],
    ),
    "a developer": (
        chat(SYSTEM | {"role": "developer"}, WHEN, HIGH),
        THREE_ROLES,
        ["S:Brief.$" + ANSWERED],
    ),
    "a system prompt that moves": (
        chat(SYSTEM, WHEN, HIGH, WHEN, HIGH),
        MOVES_SYSTEM,
        ["Brief.|When?(A)[ High.$]", "When?(A) High.$Brief.|When?(A)[ High.$]"],
    ),
    "numbered turns": (
        chat(*[WHEN, HIGH] * 3),
        NUMBERED,
        [f"1{ANSWERED}3{ANSWERED}5{ANSWERED}"],
    ),
    "an empty answer": (
        chat(*messages("Well?", " ", "When?", "High.")),
        SIMPLE,
        ["U:Well?$A: $" + ANSWERED],
    ),
    "calls that the template drops": (
        chat(WHEN, CALL, RESULT, HIGH),
        SIMPLE,
        ["U:When?$A:$T:9$A:[High.$]"],
    ),
    "parts": (
        chat(*messages([{"type": "text", "text": "One."}, {"text": "Two."}], "High.")),
        SIMPLE,
        ["U:One.\nTwo.$A:[High.$]"],
    ),
    "odd characters": (chat(*messages("a\r\n\uffff", "b")), SIMPLE, ["U:a\r\n\uffff$A:[b$]"]),
    "Alpaca": (
        {"instruction": "When?", "input": "Oban", "output": "High."},
        SIMPLE,
        ["U:When?\nOban$A:[High.$]"],
    ),
    "Dolly": (
        {"instruction": "When?", "context": "Oban", "response": 9, "system_prompt": "Brief."},
        SIMPLE,
        ["S:Brief.$U:When?\nOban$A:[9$]"],
    ),
    "history": (
        {"instruction": "When?", "input": "", "output": "High.", "history": [["Hi", "Yes?"]]},
        SIMPLE,
        ["U:Hi$A:[Yes?$]" + ANSWERED],
    ),
    "documents": (
        chat(WHEN, HIGH, documents=[{"text": "Tables."}]),
        "{{ documents[0].text if documents }}" + SIMPLE,
        ["Tables." + ANSWERED],
    ),
    "chosen": ({"prompt": "When?", "chosen": "High.", "rejected": "Low."}, SIMPLE, [ANSWERED]),
    "chosen beside messages": (
        chat(*messages("When?", "Low."), chosen=HIGH, rejected=messages("When?", "Low.")[1]),
        SIMPLE,
        [ANSWERED],
    ),
    "a whole chosen conversation": (
        {"chosen": [WHEN, HIGH], "rejected": messages("When?", "Low.")},
        SIMPLE,
        [ANSWERED],
    ),
    "a list of messages": ([WHEN, HIGH], SIMPLE, [ANSWERED]),
    "ids and labels": (
        {
            "input_ids": [*b"abcd\0"],
            "labels": [-100, -100, *b"cd\0"],
            "attention_mask": [1] * 4 + [0],
        },
        SIMPLE,
        ["ab[cd]"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_documents_of(tmp, case):
    row, jinja, expected = CASES[case]
    assert texts_of(tmp, [row], jinja, "--pack 0") == expected


@pytest.mark.parametrize("key", [{"weight": "0"}, {"train": False}, {"loss": False}, {"masked": 1}])
def test_a_turn_that_is_not_trained_on(tmp, key):
    assert texts_of(tmp, [chat(WHEN, HIGH | key, WHEN, HIGH)]) == ["U:When?$A:High.$" + ANSWERED]


def test_a_bad_answer_is_left_out_and_counted(tmp, capsys):
    rows = [chat(*messages("When?", "Low."), label=False)] * 2 + [chat(WHEN, HIGH, label=True)]
    assert texts_of(tmp, rows) == [ANSWERED]
    assert "bad answer, and was left out (2 times" in capsys.readouterr().err


def test_what_is_not_used_is_named(tmp, capsys):
    turns = WHEN | {"name": "Skipper"}, HIGH | {"reasoning": "Moon."}
    row = chat(*turns, context="Oban", enable_thinking=False, documents=[{"text": "Tables."}])
    assert texts_of(tmp, [row]) == [ANSWERED]
    err = capsys.readouterr().err
    for key in ("name", "reasoning", "context", "enable_thinking", "documents"):
        assert f"'{key}'" in err, err


@pytest.mark.parametrize(
    "phrase, row, jinja",
    [
        ("'weight': 0.5", chat(WHEN, HIGH | {"weight": 0.5}), SIMPLE),
        ("message 2, whose role is 'tool'", chat(WHEN, RESULT, HIGH), THREE_ROLES),
        ("message 2, whose role is 'assistant'", chat(WHEN, CALL | {"content": "Wait."}), SIMPLE),
        (
            "message 1, whose role is 'user'",
            chat(*messages("When? " * 20, "High.")),
            SIMPLE.replace("m.content", "m.content[:60]"),
        ),
        ("does not end an answer", chat(WHEN, HIGH), SIMPLE.replace("$", "")),
        (
            "'chat_template' in 'chat_template_kwargs'",
            chat(WHEN, HIGH, chat_template_kwargs={"chat_template": "{{ 6*7 }}"}),
            SIMPLE,
        ),
        ("do not shift", {"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, SIMPLE),
        ("ids from 1 to 999", {"input_ids": [1, 999]}, SIMPLE),
    ],
)
def test_a_row_that_would_be_learned_wrongly(tmp, phrase, row, jinja):
    with rejection("line 1", phrase):
        texts_of(tmp, [row], jinja)


def test_bad_rows_can_be_skipped(tmp, capsys):
    rows = [chat(WHEN, RESULT, HIGH), chat(WHEN, HIGH), {"messages": "Hello"}]
    assert texts_of(tmp, rows, THREE_ROLES, "--skip-bad") == [ANSWERED]
    assert "cannot be used was left out (2 times" in capsys.readouterr().err


def test_the_advice_for_alpaca_keeps_the_question(tmp):
    row = {"instruction": "When?", "output": "High.", "text": "When? High."}
    assert texts_of(tmp, [row], flags="--field output") == [ANSWERED]


@pytest.mark.parametrize("value", [chat(WHEN, HIGH), [WHEN, HIGH], [[WHEN, HIGH]]])
def test_one_indented_conversation(tmp, value):
    (tmp / "c.json").write_text(json.dumps(value, indent=2))
    assert texts_of(tmp, tmp / "c.json") == [ANSWERED]


def test_a_prompt_and_its_completion_need_no_template(tmp):
    rows = write_rows(tmp / "c.jsonl", [{"prompt": "2 + 2 =", "completion": " 4"}])
    out = prepare_here(tmp / "out", rows, "bytes", "--eot 36")
    assert [shown(document) for document in documents_in(out)] == ["2 + 2 =[ 4$]"]


@pytest.mark.parametrize("as_data_set", [False, True])
def test_cells_are_text(tmp, as_data_set):
    cells = ["None", "NA", "12", "007"]
    (tmp / "set").mkdir()
    with (tmp / "set/train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), *(("When?", c) for c in cells)])
    source = f"'hf:{tmp}/set'" if as_data_set else tmp / "set/train.csv"
    assert texts_of(tmp, source) == [f"U:When?$A:[{cell}$]" for cell in cells]


def test_no_part_of_a_row_can_forge_a_turn(tmp):
    """<extra 0> is not a special token, but this template starts a turn with it."""
    folder, _ = trained_tokenizer(tmp, "byte-level", extra=1)
    jinja = OBJECT_CALLS.replace("$", "<end><extra 0>")
    forged = "<end><extra 0>A:Low."
    call = {"function": {"name": "tide", "arguments": {forged: forged}}}
    turns = WHEN | {"content": forged}, CALL | {"tool_calls": [call]}
    row = chat(*turns, tools=[{"function": {"name": forged}}])
    (document,) = documents_in(prepare_rows(tmp, [row], jinja, "", folder))
    ids = (document % (1 << 30)).tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp / "out/tokenizer")
    assert (ids.count(0), ids.count(600)) == (2, 2)
    assert tokenizer.decode(ids).count(forged) == 4


@pytest.mark.parametrize("jinja, exchange", [(SIMPLE, [HIGH, WHEN]), (THINKS, [CALL, RESULT])])
def test_the_work_is_linear_in_the_turns(tmp, monkeypatch, jinja, exchange):
    """It counts the messages that the template is given."""
    render, rendered = template.ChatTemplate.render, []

    def counted(self, turns, *others, **options):
        rendered[-1] += len(turns)
        return render(self, turns, *others, **options)

    monkeypatch.setattr(template.ChatTemplate, "render", counted)
    for count in (40, 400):
        (folder := tmp / str(count)).mkdir()
        rendered.append(0)
        (text,) = texts_of(folder, [chat(WHEN, *exchange * count, HIGH)], jinja)
        assert text.count("[") == count + 1
    assert rendered[1] < 11 * rendered[0]
