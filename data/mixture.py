"""Tokenizes as much of each input as is needed, and puts the training documents in order."""

import argparse
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from corpus import Corpus, Entry, entries_of, first_tokens, hold_out, sizes
from encoder import Encoder
from notes import Problem, warn
from shards import NOT_PREDICTED
from sources import Sources
from tqdm import tqdm

LONGEST_DEFAULT_PACK = 1 << 17


@dataclass(eq=False)
class Part:
    """Inputs that are read in a row, and their share of the training tokens."""

    inputs: range
    weight: float
    corpus: Corpus
    train: Any = field(init=False)  # the two indexes
    val: Any = field(init=False)


def first_turns(ids: Any, limit: int, where: str) -> Any:
    """A conversation that is too long keeps its first whole turns."""
    if len(ids) <= limit:
        return ids
    is_target = ids[: limit + 1] < NOT_PREDICTED
    turn_ends = np.flatnonzero(is_target[:-1] & ~is_target[1:]) + 1
    fate = "keeps only its first turns" if len(turn_ends) else "was left out, as no answer fits"
    message = f"a conversation that is longer than --pack {limit} {fate}"
    warn(message, f"{where}: {len(ids):,} tokens")
    return ids[: turn_ends.max(initial=0)]


class Mixture:
    def __init__(self, args: argparse.Namespace, sources: Sources, folder: Path):
        self.args, self.sources, self.vocabulary = args, sources, sources.vocabulary
        self.val_share = 0 if args.val else args.val_fraction
        self.passes: Counter[int] = Counter()  # by input
        self.longest_pack = args.pack or min(self.vocabulary.model_length, LONGEST_DEFAULT_PACK)

        count = len(args.inputs)
        self.given_val = Part(range(count, count + len(args.val)), 0, Corpus(folder))
        if args.weights:
            shares = enumerate(weight / sum(args.weights) for weight in args.weights)
            self.parts = [Part(range(i, i + 1), share, Corpus(folder)) for i, share in shares]
        else:
            self.parts = [Part(range(count), 1, Corpus(folder))]

    # ----------------------------------------------------------------------------------------------
    # Tokenizing

    def min_length_of(self, number: int) -> int:
        """The inputs for validation have none."""
        lengths: list[int] = self.args.min_length
        if number >= len(self.args.inputs):
            return 0
        return lengths[0] if len(lengths) == 1 else lengths[number]

    def checked_chunks(self, document: Any, chunks: Iterator[Any]) -> Iterator[Any] | None:
        """Returns None if the document is left out."""
        number, where = document.record.input, document.record.where
        if document.has_mask:
            ids = np.concatenate(list(chunks))
            start = [ids if self.args.pack == 0 else first_turns(ids, self.longest_pack, where)]
            if len(start[0]) and not (start[0][1:] < NOT_PREDICTED).any():
                warn("a row with no target was left out", where)
                return None
        else:
            start = [next(chunks)]
            if self.vocabulary.adds_bos and self.vocabulary.document_start in start[0][:1]:
                start[0] = start[0][1:]  # it has its BOS already

        least = self.min_length_of(number)
        length = len(start[0])
        while length < max(least, 1):
            if (ids := next(chunks, None)) is None:
                if length > 0:
                    warn("a document that is shorter than --min-length was left out", where)
                return None
            start.append(ids)
            length += len(ids)
        return itertools.chain(start, chunks)

    def tokenize_part(self, part: Part) -> Iterator[int]:
        """Fills the part's corpus, and yields the tokens of each chunk."""
        encoder = Encoder(self.vocabulary, self.args.special_as_text)
        text_bytes = 2 if self.vocabulary.size <= 1 << 16 else 4
        last_record = None
        for document, all_chunks in encoder.tokenize(self.sources.records(part.inputs)):
            if chunks := self.checked_chunks(document, all_chunks):
                record, has_mask = document.record, document.has_mask
                token_bytes = 4 if has_mask else text_bytes
                entry = Entry(0, 0, record.input, token_bytes, has_mask, record is last_record)
                yield from part.corpus.add(entry, chunks)
                last_record = record
        part.corpus.is_complete = True

    def tokenize(self) -> None:
        """The next chunk is always from the part that is furthest below its share."""
        limit = self.args.max_tokens or math.inf
        wanted = limit / (1 - self.val_share) if self.val_share < 1 else math.inf
        streams = {part: self.tokenize_part(part) for part in self.parts}
        options = {"unit": " tokens", "unit_scale": True, "leave": False, "disable": None}
        with tqdm(total=self.args.max_tokens, **options) as progress:
            for tokens in self.tokenize_part(self.given_val):
                progress.update(tokens)
            while streams:
                part = min(streams, key=lambda part: part.corpus.tokens / part.weight)
                progress.update(next(streams[part], 0))
                if part.corpus.is_complete and not self.args.max_tokens:
                    break
                if part.corpus.is_complete or part.corpus.tokens >= wanted * part.weight:
                    del streams[part]

        if self.args.weights and not self.args.max_tokens:
            name = self.args.inputs[part.inputs[0]]
            warn("the mixture ends with the first source that ends; see --max-tokens", name)
            wanted = part.corpus.tokens / part.weight
        for part in self.parts:
            used = first_tokens(part.corpus.index(), wanted * part.weight)
            part.train, part.val = hold_out(used, self.val_share)
        self.given_val.val = self.given_val.corpus.index()
        for part in self.parts:
            if self.args.weights and len(part.train) == 0 and part.corpus.is_complete:
                name = self.args.inputs[part.inputs[0]]
                raise Problem(f"{name} has a weight, but gives no training tokens")

    # ----------------------------------------------------------------------------------------------
    # What goes into the shards

    def indexes(self) -> list[Any]:
        return [self.given_val.val, *(i for part in self.parts for i in (part.train, part.val))]

    def has_masks(self) -> bool:
        return any(index["has_mask"].any() for index in self.indexes())

    def packed_length(self) -> int:
        """By default, conversations are packed to a power of two that holds every document."""
        if self.args.pack is not None or not self.has_masks():
            return int(self.args.pack or 0)
        longest = 2
        for index in self.indexes():
            with_eot = np.where(index["has_mask"], sizes(index), sizes(index) + 1)
            longest = int(with_eot.max(initial=longest))
        return int(min(1 << (longest - 1).bit_length(), self.longest_pack))

    def val_documents(self) -> Iterator[tuple[Corpus, Entry]]:
        for part in (self.given_val, *self.parts):
            for entry in entries_of(part.val):
                yield part.corpus, entry

    def train_documents(self) -> Iterator[tuple[Corpus, Entry]]:
        total = self.args.max_tokens or min(sizes(p.train).sum() / p.weight for p in self.parts)
        streams = [self.share_of(part, total * part.weight) for part in self.parts]
        for _, corpus, entry in heapq.merge(*streams, key=lambda item: item[0]):
            yield corpus, entry

    def share_of(self, part: Part, tokens: float) -> Iterator[tuple[float, Corpus, Entry]]:
        """Yields each document with its place in the mixture. An input that is too short for its
        share of --max-tokens starts again."""
        repeats = self.args.weights and self.args.max_tokens and part.corpus.is_complete
        tokens, done = round(tokens), 0
        while done < tokens:
            self.passes[part.inputs[0]] += 1
            for entry in entries_of(first_tokens(part.train, tokens - done)):
                yield done / part.weight, part.corpus, entry
                done += entry.length if entry.has_mask else entry.length + 1
            if not repeats:
                return
