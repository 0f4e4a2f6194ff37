"""From documents to tokens, a chunk at a time, so that memory does not grow with a document.

A chunk is tokenized together with the text just before it, whose tokens are then dropped. So the
chunks' tokens, joined, are those of the whole text.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np
from files import CHUNK, Stream
from notes import warn
from shards import NOT_PREDICTED
from sources import Record, Span
from template import BREAK, warn_of_specials
from vocabulary import Vocabulary

CONTEXT = 256  # characters on either side of a cut that could change the tokens there


@dataclass(eq=False)
class Document:
    record: Record
    has_mask: bool


@dataclass
class Chunk:
    document: Document
    context: str
    content: Any  # text, or ids
    predicted: Any = True  # for all its tokens, or for each


@dataclass
class Encoder:
    vocabulary: Vocabulary
    special_as_text: bool

    def tokenize(self, records: Iterable[Record]) -> Iterator[tuple[Document, Iterator[Any]]]:
        """Yields each document with its arrays of marked tokens, which must be read in turn."""
        chunks = (chunk for record in records for chunk in self.chunks(record))
        encoded = (pair for batch in batches(chunks) for pair in self.encode_batch(batch))
        for document, pairs in itertools.groupby(encoded, lambda pair: pair[0].document):
            yield document, (ids for _, ids in pairs)

    def encode_span(self, text: str) -> list[int]:
        """The ids of a text that a chat template has rendered."""
        _, chunks = next(self.tokenize([Record(0, "the prompt", [[(text, True)]])]))
        return [int(token) for ids in chunks for token in ids]

    def chunks(self, record: Record) -> Iterator[Chunk]:
        if isinstance(record.content, Stream):
            yield from self.text_chunks(Document(record, has_mask=False), record.content)
            return
        for spans in record.content:
            yield from span_chunks(Document(record, has_mask=True), spans)

    def text_chunks(self, document: Document, stream: Stream) -> Iterator[Chunk]:
        context = text = ""
        for more in stream.chunks:
            if not isinstance(more, str):
                self.vocabulary.check_ids(more, document.record.where)
                yield Chunk(document, "", more)
                continue
            text += more
            if len(text) > CHUNK:
                at = self.find_cut(text)
                yield Chunk(document, context, text[:at])
                context, text = text[at - CONTEXT : at], text[at:]
        if text:
            yield Chunk(document, context, text)

    def find_cut(self, text: str) -> int:
        """A place near the end that no token spans, if there is one."""
        end = len(text) - CONTEXT
        words = [found.start() for found in re.finditer(r"(?<=\S) (?=\S)", text[end - 2048 : end])]
        for at in [end - 2048 + at for at in words[-8:]] + list(range(end, end - 64, -1)):
            pair = text[at - CONTEXT : at], text[at : at + CONTEXT]
            if self.encode_after([pair], self.special_as_text)[0] is not None:
                return at
        return end

    def encode_after(self, pairs: list[tuple[str, str]], as_text: bool) -> list[Any]:
        """The ids of each text after its context, or None if a token spans the two."""
        both = [joined for context, text in pairs for joined in (context, context + text)]
        ids = self.vocabulary.encode(both, as_text) if both else []
        return [b[len(a) :] if b[: len(a)] == a else None for a, b in zip(ids[::2], ids[1::2])]

    def encode_batch(self, batch: list[Chunk]) -> Iterator[tuple[Chunk, Any]]:
        as_text = self.special_as_text and not batch[0].document.has_mask
        texts = [
            (chunk.context, chunk.content) for chunk in batch if isinstance(chunk.content, str)
        ]
        encoded = iter(self.encode_after(texts, as_text))
        for i, chunk in enumerate(batch):
            where, ids = chunk.document.record.where, chunk.content
            if isinstance(text := chunk.content, str):
                ids = next(encoded)
                # After a line end, no tokenizer adds the space that some put at a text's start.
                for context in ("\n", ""):
                    if ids is None:
                        ids = self.encode_after([(context, text)], as_text)[0]
                if not chunk.document.has_mask:
                    warn_of_specials(self.vocabulary.specials.findall(text), as_text, where)
                if i < 8:
                    self.check_round_trip(text[:2048], where)
            marks = np.where(chunk.predicted, np.uint32(0), np.uint32(NOT_PREDICTED))
            yield chunk, np.asarray(ids, np.uint32) | marks

    def check_round_trip(self, text: str, where: str) -> None:
        text = max(self.vocabulary.specials.split(text), key=len).strip()
        if (decoded := self.vocabulary.decode(self.vocabulary.encode([text])[0]).strip()) != text:
            at = max(0, len(commonprefix([text, decoded])) - 10)
            example = f"{where}: {text[at : at + 30]!r} became {decoded[at : at + 30]!r}"
            warn("the tokens of a sample do not decode to its text", example)


def span_chunks(document: Document, spans: list[Span]) -> Iterator[Chunk]:
    context = ""
    for content, predicted in spans:
        if not isinstance(content, str):
            yield Chunk(document, "", content, predicted)
            continue
        for part in content.split(BREAK):
            yield Chunk(document, context, part, predicted)
            context = (context + part)[-CONTEXT:]


def batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Enough chunks of one kind at a time for the tokenizer's threads."""
    for _, alike in itertools.groupby(chunks, lambda chunk: chunk.document.has_mask):
        batch, size = [], 0
        for chunk in alike:
            batch.append(chunk)
            size += len(chunk.content) + 100
            if size > 8 * CHUNK:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch
