"""Tokenized documents in a temporary file, and the choice of those for training and validation.

The choice is made when all their lengths are known, and it works on an index of the documents.
"""

import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CHUNK = 1 << 18  # tokens


class Entry(NamedTuple):
    """A document in the index. A text has no start token or EOT yet, and no marks."""

    offset: int  # in the file, in bytes
    length: int
    input: int  # its index on the command line
    token_bytes: int
    has_mask: bool
    continues: bool  # it is from the same conversation as the document before it

    def part(self, start: int, end: int) -> "Entry":
        offset = self.offset + start * self.token_bytes
        return self._replace(offset=offset, length=min(end, self.length) - start)


ENTRY = struct.Struct("<qqib??")
INDEX = np.dtype(list(zip(Entry._fields, ["<i8", "<i8", "<i4", "i1", "?", "?"])))


class Corpus:
    def __init__(self, folder: Path):
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.entries = bytearray()
        self.tokens = 0
        self.is_complete = False  # its inputs were read to their end

    def add(self, entry: Entry, chunks: Iterable[Any]) -> Iterator[int]:
        """Appends a document, and yields the tokens of each chunk. The index always has what has
        been written, so the caller may stop in the middle."""
        entry = entry._replace(offset=self.file.tell(), length=0)
        at = len(self.entries)
        if not entry.has_mask:
            self.tokens += 1  # its start token
        for ids in chunks:
            self.file.write(np.asarray(ids, f"<u{entry.token_bytes}").tobytes())
            entry = entry._replace(length=entry.length + len(ids))
            self.entries[at:] = ENTRY.pack(*entry)
            self.tokens += len(ids)
            yield len(ids)

    def index(self) -> Any:
        self.file.flush()
        return np.frombuffer(self.entries, INDEX)

    def read(self, entry: Entry) -> Iterator[Any]:
        for start in range(0, entry.length, CHUNK):
            part = entry.part(start, start + CHUNK)
            data = os.pread(self.file.fileno(), part.length * part.token_bytes, part.offset)
            yield np.frombuffer(data, f"<u{part.token_bytes}").astype(np.uint32)


def entries_of(index: Any) -> Iterator[Entry]:
    return (Entry(*row.item()) for row in index)


def sizes(index: Any) -> Any:
    """A text counts with its start token."""
    return np.where(index["has_mask"], index["length"], index["length"] + 1)


def first_tokens(index: Any, tokens: float) -> Any:
    """The first documents, with about this many tokens. Only a long text is cut for that."""
    ends = np.cumsum(sizes(index))
    taken = index[: np.searchsorted(ends, tokens) + 1].copy()
    if len(taken) == 0 or taken["has_mask"][-1]:
        return taken
    extra = ends[len(taken) - 1] - tokens
    if extra > 256:
        taken["length"][-1] = max(1, taken["length"][-1] - int(extra))
    return taken


def hold_out(index: Any, share: float) -> tuple[Any, Any]:
    """Returns the indexes for training and for validation, which has this share of the tokens.

    Validation takes evenly spaced texts and conversations, unless one is too long for it. If they
    are not enough, it also takes the longest of the others, or the end of a text.
    """
    record_of = np.cumsum(~index["continues"]) - 1
    firsts = np.flatnonzero(~index["continues"])  # each record's first document
    lengths = np.bincount(record_of, sizes(index))
    wanted = share * lengths.sum()
    tolerance = max(64, wanted / 10)

    is_held = np.zeros(len(lengths), bool)
    evenly_spaced = np.diff(np.floor(np.arange(len(lengths) + 1) * share + 1e-9)) > 0
    for record in np.flatnonzero(evenly_spaced):
        if lengths[record] <= wanted + tolerance:
            is_held[record] = True
            wanted -= lengths[record]

    index, tails = index.copy(), []
    for record in np.argsort(-lengths, kind="stable"):
        if wanted <= tolerance:
            break
        entry = Entry(*index[firsts[record]].item())
        if is_held[record]:
            continue
        if lengths[record] <= wanted + tolerance:
            is_held[record] = True
            wanted -= lengths[record]
        elif not entry.has_mask:
            cut = entry.length - int(wanted)
            index[firsts[record]] = entry.part(0, cut)
            tails.append(entry.part(cut, entry.length))
            break
    val = np.concatenate([index[is_held[record_of]], np.array(tails, INDEX)])
    return index[~is_held[record_of]], val
