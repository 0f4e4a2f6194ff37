"""A chat template, and what small sample conversations show of it.

Templates differ in the forms of message that they take, and in how they begin and end a turn. All
of that is found from the text that they render, and never from their source.
"""

import contextlib
import functools
import inspect
import json
import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from notes import Problem, one_line, warn
from rows import Conversation, Message, as_function, to_json
from vocabulary import Vocabulary, any_of

MARK = "8157390246"  # it stands for a message's text, and digits survive every filter
QUESTION = {"role": "user", "content": MARK}
ANSWER = {"role": "assistant", "content": MARK}
PLAIN_QUESTION = {"role": "user", "content": "Why?"}
PLAIN_ANSWER = {"role": "assistant", "content": "So."}
TOOL = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
THINK, END_THINK = "<think>", "</think>"
BREAK = "\udfff"  # no text has it; it stands inside a control token that is to stay text


def warn_of_specials(found: list[str], as_text: bool, where: str) -> None:
    if not found:
        return
    if as_text:
        message = "was kept as text; --no-special-as-text is for data that is already rendered"
    else:
        message = "became a control token, and --doc-mask cuts a text at each EOT"
    warn(f"a special token in the data {message}", f"{where}: {found[0]}", len(found))


@dataclass
class Frame:
    """What a template puts around an answer. An assistant's turn begins with a header, after which
    there may be more text, and that text can depend on the turn's place."""

    in_prompt: str  # in the generation prompt: R1's distillations have "<think>\n"
    in_last: str  # before the last answer: Qwen3 has an empty block of reasoning
    in_earlier: str  # before an earlier answer: Mistral has a space, there and in the last
    ending: str  # after the last answer


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary):
        self.vocabulary = vocabulary
        self.frames: dict[str, Frame] = {}

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool) -> str:
        options = variables | {"add_generation_prompt": prompt, "tokenize": False}
        try:
            return str(self.vocabulary.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:
            raise Problem(f"is rejected by the chat template: {one_line(error)}") from error

    def sample(self, *messages: Message, prompt: bool = False, **variables: Any) -> str:
        """The text is empty if the template rejects the messages. Some templates work only with a
        system prompt or with tools, so it is tried with those too."""
        with contextlib.suppress(Problem):
            return self.render(list(messages), variables, prompt)
        if messages[0]["role"] != "developer":
            messages = ({"role": "system", "content": "Hi."}, *messages)
        with contextlib.suppress(Problem):
            return self.render(list(messages), {"tools": [as_function(TOOL)]} | variables, prompt)
        return ""

    # ----------------------------------------------------------------------------------------------
    # How a turn begins and ends

    def frame(self, variables: dict[str, Any]) -> Frame:
        settings = {k: v for k, v in variables.items() if k not in ("tools", "documents")}
        if (key := to_json(settings)) not in self.frames:
            self.frames[key] = self.find_frame(settings)
        return self.frames[key]

    def find_frame(self, settings: dict[str, Any]) -> Frame:
        prompt = self.sample(QUESTION, prompt=True, **settings).rpartition(MARK)[2]
        last = self.sample(QUESTION, ANSWER, **settings).split(MARK)
        earlier = self.sample(QUESTION, ANSWER, PLAIN_QUESTION, **settings).split(MARK)
        if len(last) < 3:
            self.render([QUESTION, ANSWER], settings, prompt=False)  # for the template's own error
            raise Problem("is rejected, as the chat template cannot show a question and its answer")
        starts = [prompt, last[-2], earlier[-2] if len(earlier) > 2 else last[-2]]
        header = len(commonprefix(starts))
        return Frame(starts[0][header:], starts[1][header:], starts[2][header:], last[-1])

    def end_of_turn(self) -> int | None:
        """The token at which generation stops, if the template ends an answer with one."""
        ending = self.sample(PLAIN_QUESTION, ANSWER).partition(MARK)[2]
        ids = self.vocabulary.encode([ending.strip() or ending])[0]
        controls = {self.vocabulary.eot, *self.vocabulary.added_tokens}
        stops = [token for token in ids if token in controls or len(ids) == 1]
        return int(stops[0]) if stops else None

    @functools.cached_property
    def controls(self) -> re.Pattern[str]:
        """Matches what a message could forge a turn with: a special token, or one that the template
        puts between turns. The tags of reasoning belong to the answer."""
        between = self.sample(QUESTION, ANSWER, QUESTION).partition(MARK)[2]
        return any_of(
            token.content
            for token in self.vocabulary.added_tokens.values()
            if token.special or (token.content.strip() and token.content in between)
            if token.content not in (THINK, END_THINK)
        )

    # ----------------------------------------------------------------------------------------------
    # Which forms of message it takes

    @functools.cached_property
    def has_developer_role(self) -> bool:
        return MARK in self.sample({"role": "developer", "content": MARK}, PLAIN_QUESTION)

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        for key in REASONING_KEYS:
            if MARK in self.sample(PLAIN_QUESTION, PLAIN_ANSWER | {key: MARK}):
                return key
        return None

    @functools.cached_property
    def has_think_tags(self) -> bool:
        tokens = [token.content for token in self.vocabulary.added_tokens.values()]
        return THINK in tokens or THINK in self.sample(QUESTION, prompt=True)

    def sample_call(self, arguments: Any, flat: bool = False, content: Any = "") -> str:
        call = {"id": "123456789", "name": "f", "arguments": arguments}
        calls, tools = ([item if flat else as_function(item)] for item in (call, TOOL))
        turn = {"role": "assistant", "content": content, "tool_calls": calls}
        return self.sample(PLAIN_QUESTION, turn, tools=tools)

    @functools.cached_property
    def takes_objects(self) -> bool:
        """Some templates print the arguments as they are, which gives Python's spelling."""
        text = self.sample_call({"key": MARK})
        return MARK in text and str({"key": MARK}) not in text

    @property
    def sample_arguments(self) -> Any:
        return {"key": MARK} if self.takes_objects else json.dumps({"key": MARK})

    @functools.cached_property
    def shows_calls(self) -> bool:
        return MARK in self.sample_call(self.sample_arguments)

    @functools.cached_property
    def takes_flat_calls(self) -> bool:
        return MARK in self.sample_call(self.sample_arguments, flat=True)

    @functools.cached_property
    def takes_calls_without_content(self) -> bool:
        return MARK in self.sample_call(self.sample_arguments, content=None)

    @functools.cached_property
    def takes_object_results(self) -> bool:
        result = {"role": "tool", "content": {"key": MARK}}
        return f'"key": "{MARK}"' in self.sample(PLAIN_QUESTION, PLAIN_ANSWER, result)

    # ----------------------------------------------------------------------------------------------
    # Fitting a conversation to it. A message changes only if the template cannot show it as it is.

    def protect(self, chat: Conversation, as_text: bool, where: str) -> None:
        """Counts the control tokens that the row spells out, and with `as_text` breaks them."""

        def protected(value: Any) -> Any:
            if isinstance(value, dict):
                return {protected(key): protected(item) for key, item in value.items()}
            if isinstance(value, list):
                return [protected(item) for item in value]
            if not isinstance(value, str):
                return value
            warn_of_specials(self.controls.findall(value), as_text, where)
            broken = self.controls.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
            return broken if as_text else value

        chat.messages, chat.variables = protected(chat.messages), protected(chat.variables)

    def fit(self, chat: Conversation, where: str) -> None:
        options = inspect.signature(self.vocabulary.tokenizer.apply_chat_template).parameters
        reserved = {*options, "messages", "conversations", "self", "prompt"}
        reserved -= {"tools", "documents"}
        if named := reserved & chat.variables.keys():
            raise Problem(f"has '{min(named)}' in 'chat_template_kwargs', which a row may not set")
        if "tools" in chat.variables and self.shows_calls and not self.takes_flat_calls:
            chat.variables["tools"] = [as_function(tool) for tool in chat.variables["tools"]]
        for message in chat.messages:
            if message["role"] == "developer" and not self.has_developer_role:
                message["role"] = "system"
            if "tool_calls" in message:
                self.fit_calls(message)
            if not isinstance(message.get("content", ""), str) and not self.takes_object_results:
                message["content"] = to_json(message["content"])
            for key in REASONING_KEYS:
                if isinstance(message.get(key), str) and message[key].strip():
                    self.fit_reasoning(message, key, where)

    def fit_calls(self, message: Message) -> None:
        if not self.takes_calls_without_content:
            message.setdefault("content", "")
        if not self.takes_flat_calls:
            message["tool_calls"] = [as_function(call) for call in message["tool_calls"]]
        for call in message["tool_calls"]:
            function = call.get("function", call)
            if "arguments" in function and not self.takes_objects:
                function["arguments"] = to_json(function["arguments"])

    def fit_reasoning(self, message: Message, key: str, where: str) -> None:
        reasoning, content = message.pop(key), message.get("content", "")
        if self.reasoning_key:
            message[self.reasoning_key] = reasoning
        elif self.has_think_tags and END_THINK not in content:
            message["content"] = f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{content}"
        else:
            warn(f"'{key}' was left out, because the chat template has no place for it", where)
