"""From a conversation to the text that the model sees, and to its targets.

A document is what the chat template makes of the messages up to some answer. The targets are what
the template adds after each generation prompt. Usually one document holds all the answers. But a
template may rewrite earlier turns, as Qwen3's drops their reasoning. So the answers are found from
the last to the first, and one that the text does not have whole ends a document of its own.

To check that the text has a message, the template also renders a copy of the conversation with
numbered marks around the message's text.
"""

import contextlib
import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any

from notes import Problem, note, warn
from rows import Conversation, Message
from template import END_THINK, MARK, ChatTemplate

Span = tuple[str, bool]  # a text, and whether its tokens are targets
TAG = re.compile(r"(</?\w+>)")  # a template may cut a text at a tag, such as </think>
NUMBERED_MARK = re.compile(MARK + r"\d{8}")


def with_marks(message: Message, reasoning_key: str | None, numbers: Iterator[int]) -> Message:
    def mark(text: str) -> str:
        if not (inner := text.strip()):
            return text
        return text.replace(inner, f"{MARK}{next(numbers):08}{inner}{MARK}{next(numbers):08}", 1)

    marked = copy.deepcopy(message)
    for key in (reasoning_key, "content"):
        if key and isinstance(marked.get(key), str):
            pieces = TAG.split(marked[key])
            pieces[::2] = map(mark, pieces[::2])
            marked[key] = "".join(pieces)
    for call in marked.get("tool_calls", []):
        function = call.get("function", call)
        function["name"] = mark(function["name"])
    return marked


class Renderer:
    """Renders one conversation. Its errors continue a sentence that starts with the row's place."""

    def __init__(self, chat: Conversation, template: ChatTemplate, where: str):
        template.fit(chat, where)
        self.messages, self.variables = chat.messages, chat.variables
        self.template, self.where = template, where
        self.frame = template.frame(chat.variables)
        self.answers = [i for i in chat.answers if self.can_be_trained(i)]
        self.trained = set(self.answers)
        numbers = itertools.count()
        self.marked = [with_marks(m, template.reasoning_key, numbers) for m in self.messages]

    def can_be_trained(self, i: int) -> bool:
        message = self.messages[i]
        texts = message.get("content"), message.get(self.template.reasoning_key or "content")
        if i == 0:
            warn("an assistant turn with nothing before it is only used as context", self.where)
        elif any(str(text or "").strip() for text in texts):
            return True
        elif "tool_calls" not in message:
            warn("an assistant turn that is empty is not trained on", self.where)
        elif not self.template.shows_calls:
            warn("the chat template drops 'tool_calls', so such a turn has no target", self.where)
        else:
            return True
        return False

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.template.render(messages, self.variables, prompt)

    def up_to_header(self, messages: list[Message]) -> str:
        """The text of the messages, and the header of the assistant's next turn."""
        return self.render(messages, prompt=True).removesuffix(self.frame.in_prompt)

    def last_turn(self, messages: list[Message], context: str) -> str:
        """The text of the last message, from the end of its header."""
        whole = self.render(messages)
        if whole.startswith(context):
            return whole[len(context) :]
        # The answer changes the text before it, as when Mistral's then drops the system prompt.
        other = self.render([*messages[:-1], {"role": "assistant", "content": MARK + "."}])
        return whole[other.rfind(MARK + ".") - len(self.frame.in_last) :]

    def with_its_reasoning(self, message: Message) -> str:
        """The text of a turn, for a template that cuts the reasoning even from the last one."""
        content, opened = message["content"], self.frame.in_prompt
        if opened:
            content = opened + content.lstrip().removeprefix(opened.strip()).lstrip()
        return str(content + self.frame.ending)

    # ----------------------------------------------------------------------------------------------
    # The check

    def missing_from(self, shown: set[str], answer: int) -> list[int]:
        """The messages that the text lacks, from this answer back to the answer before it."""
        missing, i = [], answer
        while i >= 0 and (i == answer or i not in self.trained):
            marks = NUMBERED_MARK.findall(repr(self.marked[i]))
            if self.messages[i]["role"] == "assistant" and i != answer:
                # As context, such a turn needs only the end of its text, and not its reasoning.
                marks = NUMBERED_MARK.findall(self.marked[i].get("content", ""))[-1:]
                marks = [] if self.messages[i].get("content", "").endswith(END_THINK) else marks
            if not shown.issuperset(marks):
                missing.append(i)
            i -= 1
        return missing

    def check_ending(self, turn: str) -> None:
        if not self.frame.ending:
            raise Problem("cannot be trained on: the chat template does not end an answer")
        end = turn.rstrip()
        ends_with_control = any(m.end() == len(end) for m in self.template.controls.finditer(end))
        if not end.endswith(self.frame.ending.rstrip()) and not ends_with_control:
            raise Problem(f"has an answer that the chat template does not end: ...{turn[-40:]!r}")

    def report_unused_keys(self) -> None:
        """A key is unused if the text is the same without it."""
        messages = self.messages[: self.answers[-1] + 1]

        def texts_without(key: str | None) -> Any:
            kept = [{k: v for k, v in message.items() if k != key} for message in messages]
            variables = {k: v for k, v in self.variables.items() if k != key}
            with contextlib.suppress(Problem):
                context = self.template.render(kept[:-1], variables, prompt=True)
                return context, self.template.render(kept, variables, prompt=False)
            return None

        checked = {"role", "content", "tool_calls", self.template.reasoning_key}
        keys = set(self.variables).union(*messages) - checked
        texts = texts_without(None) if keys else None
        for key in sorted(keys):
            if texts_without(key) == texts:
                tell = warn if key in self.variables else note
                tell(f"'{key}' is left out, as the template's text does not change", self.where)

    # ----------------------------------------------------------------------------------------------
    # Documents

    def last_answer(self, answer: int) -> tuple[str, str, set[str]]:
        """Returns the answer's context, its own text, and the marks that those would have."""
        marked = self.marked[: answer + 1]
        context = self.up_to_header(marked[:-1])
        shown = set(NUMBERED_MARK.findall(context + self.last_turn(marked, context)))
        missing = self.missing_from(shown, answer)

        message = self.messages[answer]
        context = self.up_to_header(self.messages[:answer])
        has_reasoning = END_THINK in message.get("content", "") and "tool_calls" not in message
        if missing == [answer] and has_reasoning:
            return context, self.with_its_reasoning(message), shown
        if missing:
            role = self.messages[missing[0]]["role"]
            raise Problem(
                f"would be trained on without all of message {missing[0] + 1}, whose role is "
                f"'{role}', because the chat template drops it or a part of it; change the row, or "
                "give another template with --chat-template"
            )
        return context, self.last_turn(self.messages[: answer + 1], context), shown

    def find_before(self, text: str, end: int, answer: int, following: int, skip_from: int) -> Any:
        """Finds an answer in a text, in which the following answer starts at `end`. Returns where
        it starts and its text, or None. The messages from `skip_from` to the answer are not
        rendered, so that the time does not grow with their number."""
        head = self.messages[:skip_from]
        context = self.up_to_header(head)
        longer = self.up_to_header(head + self.messages[answer:following])
        between = longer[len(context) :]
        if not longer.startswith(context) or not text.endswith(between, 0, end):
            return None
        as_last = self.last_turn([*head, self.messages[answer]], context)
        as_earlier = self.frame.in_earlier + as_last.removeprefix(self.frame.in_last)
        for turn in (as_last, as_earlier):
            if between.startswith(turn):
                return end - len(between), turn
        return None

    def document(self, answers: list[int]) -> list[Span]:
        """Renders the document that ends with the last answer, and removes its answers."""
        first = next(i for i, m in enumerate(self.messages) if i and m["role"] == "assistant")
        following = answers.pop()
        text, turn, shown = self.last_answer(following)
        if not turn.startswith(self.frame.in_prompt):
            warn("an answer does not start with its generation prompt's last text", self.where)
        end, spans = len(text), self.turn_spans(turn)[::-1]
        while answers and not self.missing_from(shown, answers[-1]):
            answer = answers[-1]
            found = self.find_before(text, end, answer, following, skip_from=first)
            found = found or self.find_before(text, end, answer, following, skip_from=answer)
            if not found:
                break
            start, turn = found
            spans += [(text[start + len(turn) : end], False), *self.turn_spans(turn)[::-1]]
            end, following = start, answers.pop()
        spans.append((text[:end], False))
        groups = itertools.groupby(reversed(spans), lambda span: span[1])
        return [("".join(text for text, _ in group), is_target) for is_target, group in groups]

    def turn_spans(self, turn: str) -> list[Span]:
        """The end of the generation prompt is not a target."""
        self.check_ending(turn)
        answer = turn.removeprefix(self.frame.in_prompt)
        return [(turn[: len(turn) - len(answer)], False), (answer, True)]


def render(chat: Conversation, template: ChatTemplate, where: str) -> list[list[Span]]:
    """Returns the conversation's documents."""
    try:
        renderer = Renderer(chat, template, where)
        answers, documents = list(renderer.answers), []
        while answers:
            documents.append(renderer.document(answers))
        if documents:
            renderer.report_unused_keys()
    except Problem as problem:
        raise Problem(f"{where} {problem}") from problem
    if not documents:
        warn("a conversation with no assistant turn to train on was left out", where)
    if len(documents) > 1:
        warn(
            "the chat template rewrites earlier turns, so a conversation became several documents, "
            "which repeat those turns as context",
            where,
        )
    return documents[::-1]
