"""Writing token shards, and packing documents into sequences. docs/reference.md has the formats."""

import bisect
import itertools
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from corpus import CHUNK, Corpus, Entry
from vocabulary import Vocabulary

STARTS_DOCUMENT, NOT_PREDICTED = 1 << 30, 1 << 31
FIRST = STARTS_DOCUMENT | NOT_PREDICTED  # nothing in a document predicts its first token
SHARD_16, SHARD_32, MASKED = (20240520, 1, "<u2"), (20240801, 7, "<u4"), (20261225, 1, "<u4")
HEADER_BYTES = 1024


class ShardWriter:
    """Appends tokens to the files NAME_000000.bin and so on, of at most `size` tokens each."""

    def __init__(self, prefix: Path, size: int, packed_length: int):
        self.prefix, self.packed_length = prefix, packed_length
        self.size = max(size // packed_length, 1) * packed_length if packed_length else size
        self.file: Any = None
        self.format = MASKED
        self.files = 0
        self.count = self.crc = 0  # of the tokens in the open file

    def write(self, ids: Any, shard_format: tuple[int, int, str]) -> None:
        while len(ids):
            if not self.file or self.count == self.size or shard_format != self.format:
                self.close()
                self.file = Path(f"{self.prefix}_{self.files:06}.bin").open("wb")  # noqa: SIM115
                self.file.seek(HEADER_BYTES)
                self.format = shard_format
                self.files += 1
                self.count = self.crc = 0
            part, ids = ids[: self.size - self.count], ids[self.size - self.count :]
            data = np.asarray(part, shard_format[2]).tobytes()
            self.file.write(data)
            self.crc = zlib.crc32(data, self.crc)
            self.count += len(part)

    def close(self) -> None:
        if self.file:
            self.file.seek(0)
            header = *self.format[:2], self.count, self.packed_length, self.crc
            self.file.write(struct.pack("<5I", *header))
            self.file.close()
        self.file = None


def counted(documents: int) -> str:
    return "1 document" if documents == 1 else f"{documents:,} documents"


def best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: the longest item goes first, into the fullest bin that has room for it.
    Returns the indices in each bin, with the bins and their items in the order of the input."""
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each bin's room and index, sorted
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        at = bisect.bisect_left(rooms, (lengths[i], 0))
        if at == len(rooms):
            rooms.append((capacity, len(bins)))
            bins.append([])
        room, chosen = rooms.pop(at)
        bins[chosen].append(i)
        bisect.insort(rooms, (room - lengths[i], chosen))
    return sorted(map(sorted, bins))


class Document(NamedTuple):
    """Tokens of a corpus, with those that go before and after them."""

    start: list[int]
    corpus: Corpus
    entry: Entry
    end: list[int]

    @property
    def length(self) -> int:
        return len(self.start) + self.entry.length + len(self.end)


class Split:
    """The training or the validation shards.

    Text goes into llm.c's shards, where the token that starts a document also ends the one before
    it. In a masked shard each document stands alone, so a text there ends with its own EOT.
    """

    def __init__(self, prefix: Path, vocabulary: Vocabulary, size: int, pack: int, masked: bool):
        self.name, self.vocabulary, self.pack = prefix.name, vocabulary, pack
        self.writer = ShardWriter(prefix, size, pack)
        self.masked = masked or pack > 0
        plain = SHARD_16 if vocabulary.size <= 1 << 16 else SHARD_32
        self.format = MASKED if self.masked else plain
        self.waiting: list[Document] = []  # they are not packed yet
        self.waiting_tokens = self.total = self.targets = self.padding = self.cut_texts = 0
        self.by_input: Counter[int] = Counter()  # tokens
        self.documents: Counter[int] = Counter()  # by the bit length of their length
        self.tokens: Counter[int] = Counter()

    def text_documents(self, corpus: Corpus, entry: Entry) -> Iterator[Document]:
        """A text that is too long to pack becomes several, each with its own start token."""
        start, eot = self.vocabulary.document_start, self.vocabulary.eot
        end = [eot] if self.masked or start != eot else []
        if self.pack and entry.length + 2 > self.pack:
            self.cut_texts += 1
        while self.pack and entry.length + 2 > self.pack:
            yield Document([start], corpus, entry.part(0, self.pack - 1), [])
            entry = entry.part(self.pack - 1, entry.length)
        yield Document([start], corpus, entry, end)

    def add(self, corpus: Corpus, entry: Entry) -> None:
        whole = [Document([], corpus, entry, [])]
        for document in whole if entry.has_mask else self.text_documents(corpus, entry):
            self.total += document.length
            self.by_input[entry.input] += document.length
            self.documents[document.length.bit_length()] += 1
            self.tokens[document.length.bit_length()] += document.length
            if not self.pack:
                self.write(document)
                continue
            self.waiting.append(document)
            self.waiting_tokens += document.length
            if self.waiting_tokens > max(32 * self.pack, 1 << 21):
                self.write_packed(keep_emptiest=True)

    def write(self, document: Document) -> None:
        start, end = (np.array(ids, np.uint32) for ids in (document.start, document.end))
        chunks = itertools.chain([start], document.corpus.read(document.entry), [end])
        for i, ids in enumerate(filter(len, chunks)):
            if self.masked and i == 0:
                ids[0] |= FIRST
            self.targets += np.count_nonzero(ids < NOT_PREDICTED)
            self.writer.write(ids, self.format)

    def write_packed(self, keep_emptiest: bool) -> None:
        """The emptiest sequence may wait, since later documents can still fill it."""

        def length(documents: list[Document]) -> int:
            return sum(document.length for document in documents)

        bins = best_fit([document.length for document in self.waiting], self.pack)
        sequences = [[self.waiting[i] for i in indices] for indices in bins]
        self.waiting = min(sequences, key=length) if keep_emptiest else []
        self.waiting_tokens = length(self.waiting)
        for documents in sequences:
            if documents is self.waiting:
                continue
            for document in documents:
                self.write(document)
            room = self.pack - length(documents)
            self.padding += room
            for done in range(0, room, CHUNK):
                padding = np.full(min(CHUNK, room - done), self.vocabulary.eot | FIRST, np.uint32)
                self.writer.write(padding, MASKED)

    def close(self) -> None:
        self.write_packed(keep_emptiest=False)
        self.writer.close()

    def report(self) -> None:
        print(f"{self.name}: {self.total:,} tokens in {counted(self.documents.total())}")
        for bits, count in sorted(self.documents.items()):
            span = f"{1 << bits - 1:,} to {(1 << bits) - 1:,}"
            share = self.tokens[bits] / self.total
            print(f"{span:>28} tokens long: {counted(count):>19}, {share:6.1%} of the tokens")
        if self.masked and self.total:
            print(f"  {self.targets:,} targets, {self.targets / self.total:.1%} of the tokens")
        if self.pack and self.total:
            slots = self.total + self.padding
            print(
                f"  packed into {slots // self.pack:,} sequences of {self.pack:,}, with "
                f"{self.padding:,} tokens of padding ({self.padding / slots:.2%})"
            )
