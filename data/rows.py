"""What a row says: a text, ids with labels, or a conversation.

Every form of conversation becomes the messages that `transformers` documents for chat templates,
with each value as the file has it. A field is removed from the row when it is used, and the report
names those that remain.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from files import Stream, in_chunks
from notes import Problem, note, warn

Message = dict[str, Any]
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
ROLES |= {"observation": "tool", "ipython": "tool", "function": "tool", "function_response": "tool"}

CHATS = "messages", "conversations", "conversation"
QUESTIONS = "prompt", "instruction"
ANSWERS = "completion", "output", "response"
FIELDS = "text", "chosen", *CHATS, *ANSWERS, "input_ids"  # in order of preference
# The keys that say whether a turn is trained on, and the value that means that it is.
LOSS_KEYS = dict.fromkeys(("weight", "train", "training", "loss", "loss_mask"), True)
LOSS_KEYS["masked"] = False
NO_TARGET = -100  # as PyTorch's cross_entropy has it


@dataclass
class Conversation:
    messages: list[Message]
    answers: list[int]  # the turns to train on
    variables: dict[str, Any]  # for the template, such as its tools
    has_plain_form: bool = False  # it is one prompt and its answer, which need no template
    separator: str = ""  # between those two


@dataclass
class LabelledIds:
    ids: Any
    predicted: Any


Content = Stream | Conversation | LabelledIds


def from_json(value: Any) -> Any:
    """Tables often store a list or an object as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def truth(value: Any) -> bool | None:
    """Reads true, false, 1 and 0, also from a string. Anything else gives None."""
    value = from_json(value.lower()) if isinstance(value, str) else value
    return bool(value) if value in (0, 1) else None


def is_filled(value: Any) -> bool:
    return value is not None and value != "" and value != []


# --------------------------------------------------------------------------------------------------
# Messages


def read_parts(parts: list[Any], where: str) -> Message:
    """Returns the content, and the reasoning if there is some. Each part gets its own line."""
    texts: dict[str, list[str]] = {"content": []}
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        is_reasoning = "thinking" in part or part.get("type") in ("thinking", "reasoning")
        keys = [key for key in ("text", "value", "thinking", "content") if key in part]
        is_text = is_reasoning or str(part.get("type", "text")).endswith("text")
        if not (is_text and keys and isinstance(part[keys[0]], str)):
            raise Problem(f"{where} has no text in its part {to_json(part)[:60]}")
        texts.setdefault("reasoning_content" if is_reasoning else "content", []).append(
            part[keys[0]]
        )
    return {key: "\n".join(lines) for key, lines in texts.items()}


def read_calls(calls: Any, where: str) -> list[Any]:
    """OpenAI's files have the arguments as a string of JSON, and templates take an object."""
    calls = from_json(calls)
    calls = calls if isinstance(calls, list) else [calls]
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Problem(f"{where} has a tool call with no name: {to_json(call)[:60]}")
        if isinstance(arguments := function.get("arguments"), str):
            function["arguments"] = from_json(arguments or "{}")
            if not isinstance(function["arguments"], dict):
                raise Problem(f"{where} has arguments that are no JSON object: {arguments[:60]}")
    return list(calls)


def as_function(item: Any) -> Any:
    """A tool or a call, in the form that `transformers` documents."""
    is_flat = isinstance(item, dict) and "function" not in item
    if not is_flat:
        return item
    outer = {"type": "function"} | {key: item[key] for key in ("id",) if key in item}
    return outer | {"function": {key: value for key, value in item.items() if key not in outer}}


def read_message(given: Any, where: str) -> Message:
    if not isinstance(given, dict):
        raise Problem(f"{where} must be an object with a 'role' and a 'content'")
    others = {key: value for key, value in given.items() if value is not None}
    role = others.pop("role" if "role" in others else "from", None)
    if str(role).lower() not in ROLES:
        raise Problem(f"{where} has the role {role!r}; the roles are {', '.join(ROLES)}")
    message: Message = {"role": ROLES[role.lower()]}
    content = others.pop("content" if "content" in others else "value", None)

    if role.lower() == "function_call":  # ShareGPT's form
        others["function_call"], content = content, ""
    if call := others.pop("function_call", None):
        others["tool_calls"] = [as_function(one) for one in read_calls(call, where)]
    if calls := from_json(others.pop("tool_calls", None)):
        others["tool_calls"] = read_calls(calls, where)

    is_parts = isinstance(content, list) and (
        message["role"] != "tool" or all(isinstance(p, dict) and "text" in p for p in content)
    )
    if is_parts:
        message |= read_parts(content, where)
    elif isinstance(content, int | float):
        message["content"] = to_json(content)
    elif isinstance(content, str) or (content is not None and message["role"] == "tool"):
        message["content"] = content
    elif content is not None or not calls:
        raise Problem(f"{where} has no text in 'content' or 'value'")
    return message | others


def read_messages(value: Any, where: str, role_of_text: str = "") -> list[Message]:
    if role_of_text and isinstance(value, str | int | float):
        value = {"role": role_of_text, "content": value}
    messages = [value] if isinstance(value, dict) else from_json(value)
    if not isinstance(messages, list):
        raise Problem(f"{where} must have a list of messages")
    return [read_message(m, f"{where}, message {n}") for n, m in enumerate(messages, 1)]


def take_is_trained(message: Message, where: str) -> bool:
    is_trained: bool = message["role"] == "assistant"
    for key in LOSS_KEYS.keys() & message.keys():
        value = message.pop(key)
        said = truth(value)
        if said is None:
            raise Problem(
                f"{where} has a turn with '{key}': {to_json(value)}, but a turn is trained on in "
                "full or not at all; use 1 or 0"
            )
        if said != LOSS_KEYS[key]:
            is_trained = False
        elif message["role"] != "assistant":
            warn(f"'{key}' was not obeyed: only the assistant's turns are trained on", where)
    return is_trained


# --------------------------------------------------------------------------------------------------
# Conversations


def take_question(row: dict[str, Any], where: str) -> list[Message]:
    """Alpaca's `input` and Dolly's `context` are the rest of the question."""
    field = next((key for key in (*QUESTIONS, *CHATS) if row.get(key) is not None), "prompt")
    question = row.pop(field, None)
    if field in CHATS:
        return read_messages(question, where)
    if isinstance(question, str):
        rest = [row.pop(key) for key in ("input", "context") if isinstance(row.get(key), str)]
        question = "\n".join(part for part in [question, *rest] if part)
    return read_messages(question, where, "user")


def take_history(row: dict[str, Any], where: str) -> list[Message]:
    """Earlier exchanges are messages, or pairs of a question and its answer."""
    history = from_json(row.pop("history", None) or [])
    if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        roles = "user", "assistant"
        history = [{"role": r, "content": text} for pair in history for r, text in zip(roles, pair)]
    return read_messages(history, f"{where}, history")


def take_variables(row: dict[str, Any], where: str) -> dict[str, Any]:
    variables = from_json(row.pop("chat_template_kwargs", None) or {})
    if not isinstance(variables, dict):
        raise Problem(f"{where} must have an object in 'chat_template_kwargs'")
    for key in ("tools", "functions", "documents"):
        if items := from_json(row.pop(key, None)):
            if not isinstance(items, list):
                raise Problem(f"{where} must have a list in '{key}'")
            variables |= (
                {"tools": [*map(as_function, items)]} if key == "functions" else {key: items}
            )
    if (thinks := truth(row.get("enable_thinking"))) is not None:
        variables["enable_thinking"] = thinks
        del row["enable_thinking"]
    return {key: value for key, value in variables.items() if value is not None}


def read_conversation(row: dict[str, Any], field: str, where: str) -> Conversation:
    """The field has a list of messages, or the answer to a question in another field."""
    is_answer = field == "chosen" or (field in ANSWERS and row.keys() & QUESTIONS)
    separator = "\n" if "instruction" in row else ""
    turns = read_messages(row.pop(field), where, "assistant" if is_answer else "")
    context: list[Message] = []  # it is not trained on
    if field == "chosen" and len(turns) > 1 and turns[0]["role"] != "assistant":
        context, turns = turns[:-1], turns[-1:]
    elif is_answer:
        context = take_question(row, where)
        if field == "chosen" and context and context[-1]["role"] == "assistant":
            context.pop()  # it is one of the two answers
    if field == "chosen" and row.pop("rejected", None):
        warn("the answer in 'rejected' was left out, and the one in 'chosen' is trained on", where)

    history = take_history(row, where)
    messages = history + context + turns
    trained = [take_is_trained(message, where) for message in messages]
    trained[len(history) : len(history) + len(context)] = [False] * len(context)
    for key in ("system", "system_prompt"):
        has_system = any(message["role"] == "system" for message in messages)
        if isinstance(row.get(key), str) and row[key] and not has_system:
            messages.insert(0, {"role": "system", "content": row.pop(key)})
            trained.insert(0, False)

    answers = [i for i, is_trained in enumerate(trained) if is_trained]
    chat = Conversation(messages, answers, take_variables(row, where))
    has_only_text = all(message.keys() == {"role", "content"} for message in messages)
    if context and answers == [1] and len(messages) == 2 and has_only_text and not chat.variables:
        chat.has_plain_form, chat.separator = True, separator
    return chat


# --------------------------------------------------------------------------------------------------
# Rows


def read_ids(row: dict[str, Any], where: str) -> LabelledIds:
    """As in `transformers`, a label is the id in its own place, or -100."""
    count = len(ids) if isinstance(ids := from_json(row["input_ids"]), list) else 0

    def take(key: str, if_missing: Any = 1) -> Any:
        if (value := from_json(row.pop(key, None))) is None:
            return np.broadcast_to(if_missing, count)
        if not isinstance(value, list) or len(value) != count or {*map(type, value)} - {int, bool}:
            raise Problem(f"{where} must have a whole number for each token in '{key}'")
        return np.array(value)

    ids = take("input_ids")
    labels = take("labels", ids)
    if ((labels != ids) & (labels != NO_TARGET)).any():
        raise Problem(
            f"{where} has a label that is neither -100 nor its input id; do not shift them"
        )
    predicted = (labels == ids) & (take("completion_mask") != 0) & (take("assistant_masks") != 0)
    kept = take("attention_mask") != 0
    return LabelledIds(ids[kept], predicted[kept])


def read_content(row: dict[str, Any], field: str, is_known: bool, where: str) -> Content:
    value = row[field]
    if not is_filled(value):
        warn(f"a row with nothing in '{field}' was left out", where)
        return Stream([])
    is_text = field == "text" or not is_known
    if not isinstance(value, str | list) and is_text:
        raise no_text(row, field, where)
    is_text = is_text and isinstance(value, str)
    if re.search("[\ud800-\udfff]", value if is_text else to_json(row)):
        raise Problem(f"{where} has half of a surrogate pair, which is not text")
    if is_text:
        return in_chunks(row.pop(field).replace("\r\n", "\n"))
    for key in ("label", "kto_tag"):
        if (is_good := truth(row.get(key))) is False:
            warn(f"a row whose '{key}' is false has a bad answer, and was left out", where)
            return Stream([])
        if is_good:
            del row[key]
    return read_ids(row, where) if field == "input_ids" else read_conversation(row, field, where)


def no_text(row: dict[str, Any], field: str, where: str) -> Problem:
    fields = ", ".join(row)
    return Problem(
        f"{where} has no text in '{field}'; its fields are {fields}: choose one with --field"
    )


def guess_field(row: dict[str, Any], where: str) -> str:
    """The row's only string, unless another field is larger, or is null and so could be text."""
    strings = [key for key, value in row.items() if isinstance(value, str | None)]
    nested = [len(str(value)) for value in row.values() if isinstance(value, list | dict)]
    if len(strings) != 1 or max(nested, default=0) > len(row[strings[0]] or ""):
        raise Problem(
            f"{where} has no 'text', 'messages' or 'input_ids', and no prompt with its answer; "
            f"its fields are {', '.join(row)}: choose one with --field"
        )
    warn(f"the text was taken from '{strings[0]}', the only string; --field chooses", where)
    return strings[0]


@dataclass
class RowReader:
    """Reads the rows of one file."""

    field: str | None
    guess: str | None = None  # the field, if the first row has none that is known
    is_first: bool = True

    def choose_field(self, row: dict[str, Any], known: list[str], where: str) -> str:
        if self.field:
            return self.field
        if self.is_first and not known:
            self.guess = guess_field(row, where)
        self.is_first = False
        filled = [key for key in known if is_filled(row[key])]
        if self.guess:
            others = [k for k, v in row.items() if k != self.guess and isinstance(v, str)] + filled
            if others:
                raise Problem(
                    f"{where} has '{others[0]}', but the first has only '{self.guess}'; "
                    "give --field"
                )
        return self.guess or (filled or known or ["text"])[0]

    def read(self, row: Any, where: str) -> Content:
        if isinstance(row, Stream):
            return row
        row = row if isinstance(row, dict) else {self.field or "text": row}
        has_question = row.keys() & QUESTIONS
        known = [key for key in FIELDS if key in row and (key not in ANSWERS or has_question)]
        if (field := self.choose_field(row, known, where)) not in row:
            raise no_text(row, field, where)
        content = read_content(row, field, field in known, where)
        if field in row:  # so nothing was taken from the row
            return content
        for key, value in row.items():
            if is_filled(value) and key in known and not self.field:
                warn(f"'{field}' was read, and not '{key}'; --field chooses", where)
            elif is_filled(value):
                note(f"the field '{key}' was not used", where)
        return content
