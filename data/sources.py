"""From the inputs on the command line to records, which the encoder turns into tokens."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from conversations import render
from files import Finder, Reader, Stream, Unreadable, in_chunks
from notes import Problem, warn
from rows import Conversation, LabelledIds, RowReader
from template import ChatTemplate
from vocabulary import Vocabulary

Span = tuple[Any, Any]  # a text or an array of ids, and whether its tokens are targets


@dataclass
class Record:
    """A text is one document, in chunks. A conversation may be several, each a list of spans."""

    input: int  # its index on the command line
    where: str  # its file, and its line or row
    content: Stream | list[list[Span]]


def cut_up(text: Stream, limit: int) -> Iterator[Stream]:
    """A text as documents of about `limit` characters, cut at line ends where there are some."""
    rest = ""
    for more in text.chunks:
        if not isinstance(more, str):
            raise Problem("--cut is for text; split an array of ids into rows instead")
        rest += more
        while len(rest) > limit:
            at = rest.rfind("\n", limit // 2, limit) + 1 or limit
            yield in_chunks(rest[:at])
            rest = rest[at:]
    yield in_chunks(rest)


class Sources:
    """The inputs are numbered from 0, and those of --val come after the others."""

    def __init__(self, args: argparse.Namespace, vocabulary: Vocabulary):
        self.args, self.vocabulary = args, vocabulary
        self.reader = Reader(args.format, args.encoding, args.config)
        self.template = ChatTemplate(vocabulary)
        self.has_used_template = False
        finder = Finder()
        val_files = [finder.find(name) for name in args.val]  # first, so that training lacks them
        self.files = [finder.find(name) for name in args.inputs] + val_files
        self.unread = dict.fromkeys(file for files in self.files for file in files)

    def records(self, inputs: range) -> Iterator[Record]:
        for number in inputs:
            split = self.args.split if number < len(self.args.inputs) else "validation"
            for file in self.files[number]:
                for where, content in self.contents(file, split):
                    if self.args.cut and isinstance(content, Stream):
                        yield from (
                            Record(number, where, c) for c in cut_up(content, self.args.cut)
                        )
                    else:
                        yield Record(number, where, content)
                self.unread.pop(file, None)

    def contents(self, file: Path | str, split: str) -> Iterator[tuple[str, Any]]:
        if self.args.skip_bad and isinstance(file, Path) and (fault := self.reader.fault_of(file)):
            warn(f"a file was left out: {fault}", str(file))
            return
        row_reader = RowReader(self.args.field)
        for where, row in self.reader.rows(file, split):
            try:
                content: Any = row_reader.read(row, where)
                if isinstance(content, LabelledIds):
                    self.vocabulary.check_ids(content.ids, where)
                    content = [[(content.ids, content.predicted)]]
                elif isinstance(content, Conversation):
                    content = self.documents_of(content, where)
            except Problem as problem:
                if not self.args.skip_bad:
                    raise
                warn("a row that cannot be used was left out", str(problem))
            else:
                yield where, content

    def documents_of(self, chat: Conversation, where: str) -> list[list[Span]]:
        if self.vocabulary.chat_template:
            self.has_used_template = True
            self.template.protect(chat, self.args.special_as_text, where)
            return render(chat, self.template, where)
        if not chat.has_plain_form:
            raise Problem(
                f"{where} is a conversation, but the tokenizer '{self.vocabulary.name}' has no "
                "chat template; use an instruction-tuned model's tokenizer, or give "
                "--chat-template FILE"
            )
        self.template.protect(chat, self.args.special_as_text, where)
        prompt, answer = (message["content"] for message in chat.messages)
        if not answer.strip():
            warn("an assistant turn that is empty is not trained on", where)
            return []
        has_start = self.vocabulary.adds_bos or not prompt
        start = np.array([self.vocabulary.document_start] if has_start else [], int)
        end = np.array([self.vocabulary.eot])
        return [[(start, False), (prompt + chat.separator, False), (answer, True), (end, True)]]

    def all_faults(self, first: Unreadable) -> Problem:
        """One attempt names every file that cannot be read."""
        paths = [file for file in self.unread if isinstance(file, Path)]
        faults = list(dict.fromkeys([str(first), *filter(None, map(self.reader.fault_of, paths))]))
        if len(faults) > 1:
            heading = f"{len(faults)} files cannot be read; mend them, or give --skip-bad to leave "
            return Problem(heading + "them out:" + "".join(f"\n  {fault}" for fault in faults))
        has_others = sum(map(len, self.files)) > 1
        return Problem(f"{first}. --skip-bad leaves such files out" if has_others else str(first))
