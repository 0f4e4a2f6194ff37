"""Writing token shards, and packing documents into sequences. docs/reference.md has the formats."""

import bisect
import itertools
import struct
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from notes import note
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
        self.files = self.count = 0  # the count is of the tokens in the open file

    def write(self, ids: Any, shard_format: tuple[int, int, str]) -> None:
        while len(ids):
            if not self.file or self.count == self.size or shard_format != self.format:
                self.close()
                self.file = Path(f"{self.prefix}_{self.files:06}.bin").open("wb")  # noqa: SIM115
                self.file.seek(HEADER_BYTES)
                self.format, self.files, self.count = shard_format, self.files + 1, 0
            part, ids = ids[: self.size - self.count], ids[self.size - self.count :]
            self.file.write(np.asarray(part, shard_format[2]).tobytes())
            self.count += len(part)

    def close(self) -> None:
        if self.file:
            self.file.seek(0)
            self.file.write(struct.pack("<4i", *self.format[:2], self.count, self.packed_length))
            self.file.close()
        self.file = None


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


class Split:
    """The training or the validation shards.

    Text goes into llm.c's shards, where the token that starts a document also ends the one before
    it. In a masked shard each document stands alone, so a text there ends with its own EOT.
    """

    def __init__(self, folder: Path, name: str, vocabulary: Vocabulary, size: int, pack: int):
        self.name, self.vocabulary, self.pack = name, vocabulary, pack
        self.writer = ShardWriter(folder / name, size, pack)
        self.masked = pack > 0  # also from the first conversation on
        self.waiting: list[Any] = []  # documents that are not packed yet
        self.waiting_tokens = self.total = self.targets = self.padding = 0
        self.documents: Counter[int] = Counter()  # by the bit length of their length
        self.tokens: Counter[int] = Counter()

    def add_conversation(self, chunks: Iterable[Any], where: str) -> None:
        self.masked = True
        ids = np.concatenate(list(chunks))
        if self.pack and len(ids) > self.pack:
            message = "a conversation that is longer than --pack was left out"
            note(message, f"{where}: {len(ids):,} tokens")
        elif len(ids):
            self.add_masked(ids)

    def add_text(self, chunks: Iterable[Any], where: str) -> None:
        start, eot = self.vocabulary.document_start, self.vocabulary.eot
        if start != eot:  # the input may have its BOS already
            first = next(chunks := iter(chunks))
            chunks = itertools.chain([first[1:] if start in first[:1] else first], chunks)
        if self.pack:
            self.add_packed_text(chunks, where)
            return
        plain = SHARD_16 if self.vocabulary.size <= 1 << 16 else SHARD_32
        shard_format, marks = (MASKED, FIRST) if self.masked else (plain, 0)
        ending = [[eot]] if self.masked or start != eot else []
        before = self.total
        for ids in itertools.chain([[start | marks]], chunks, ending):
            self.writer.write(ids, shard_format)
            self.total += len(ids)
        self.count_document(self.total - before, self.total - before - self.masked)

    def add_packed_text(self, chunks: Iterable[Any], where: str) -> None:
        """A text that is too long becomes several documents, each with its own start token."""
        start = np.array([self.vocabulary.document_start], np.uint32)
        rest, cuts = start, 0
        for ids in itertools.chain(chunks, [np.array([self.vocabulary.eot], np.uint32)]):
            rest = np.concatenate([rest, ids])
            while len(rest) > self.pack:
                self.add_masked(rest[: self.pack].copy())
                rest, cuts = np.concatenate([start, rest[self.pack :]]), cuts + 1
        self.add_masked(rest)
        note("a text that is longer than --pack was cut into several documents", where, cuts > 0)

    def add_masked(self, ids: Any) -> None:
        ids[0] |= FIRST
        self.total += len(ids)
        self.count_document(len(ids), np.count_nonzero(ids < NOT_PREDICTED))
        if not self.pack:
            self.writer.write(ids, MASKED)
            return
        self.waiting.append(ids)
        self.waiting_tokens += len(ids)
        if self.waiting_tokens > max(32 * self.pack, 1 << 21):
            self.write_packed(keep_emptiest=True)

    def write_packed(self, keep_emptiest: bool) -> None:
        """The emptiest sequence may wait, since later documents can still fill it."""
        bins = best_fit([len(ids) for ids in self.waiting], self.pack)
        sequences = [[self.waiting[i] for i in indices] for indices in bins]
        emptiest = min(sequences, key=lambda documents: sum(map(len, documents)), default=[])
        self.waiting = emptiest if keep_emptiest else []
        self.waiting_tokens = sum(map(len, self.waiting))
        for documents in sequences:
            if documents is not self.waiting:
                room = self.pack - sum(map(len, documents))
                padding = np.full(room, self.vocabulary.eot | FIRST, np.uint32)
                self.writer.write(np.concatenate([*documents, padding]), MASKED)
                self.padding += room

    def count_document(self, length: int, targets: int) -> None:
        self.documents[length.bit_length()] += 1
        self.tokens[length.bit_length()] += length
        self.targets += targets

    def close(self) -> None:
        self.write_packed(keep_emptiest=False)
        self.writer.close()

    def report(self) -> None:
        print(f"{self.name}: {self.total:,} tokens in {self.documents.total():,} documents")
        for bits, count in sorted(self.documents.items()):
            span = f"{1 << bits - 1:,} to {(1 << bits) - 1:,}"
            share = self.tokens[bits] / self.total
            print(f"{span:>28} tokens long: {count:>9,} documents, {share:6.1%} of the tokens")
        if self.masked and self.total:
            print(f"  {self.targets:,} targets, {self.targets / self.total:.1%} of the tokens")
        if self.pack and self.total:
            slots = self.total + self.padding
            print(
                f"  packed into {slots // self.pack:,} sequences of {self.pack:,}, with "
                f"{self.padding:,} tokens of padding ({self.padding / slots:.2%})"
            )
