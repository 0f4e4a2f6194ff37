"""Finds the files of an input, and reads a file or a data set as one text or as rows."""

import bz2
import csv
import glob
import gzip
import importlib.util
import io
import itertools
import json
import lzma
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from notes import Problem, note, one_line, warn

CHUNK = 1 << 16
FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv"}
ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e(-\w+)?|copying|notice|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json",
    re.IGNORECASE,
)
JSON_ROW = re.compile(
    r'\s*[\[{\s]*\{\s*(".*)?"(text|content|messages|conversations|prompt|instruction|input_ids)"\s*:',
    re.DOTALL,
)


@dataclass
class Stream:
    """A text or an array of ids, in chunks, so that it need not fit in memory."""

    chunks: Iterable[Any]


class Unreadable(Problem):
    """A fault of a whole file, and not of one row in it."""


Row = tuple[str, Any]  # its place in the file, and a Stream or what JSON can hold


def open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, "zstd")


COMPRESSED: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": open_zstd,
}
NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive (as are .docx and .epub); extract its text first",
    rb"%PDF-": "a PDF; extract its text with pdftotext",
    rb"(?s).{257}ustar": "a tar archive; unpack it, and name the folder",
    rb"(\x88\xd8\x34|\xa1\xd9\x34|\x69\x29\x35)\x01": "a token shard; give it to the trainer's -i",
}


def reject_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(512).startswith(b"version https://git-lfs"):
            raise Problem(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")


def by_start(table: dict[bytes, Any], start: bytes) -> Any:
    return next((value for pattern, value in table.items() if re.match(pattern, start)), None)


def in_chunks(whole: Any) -> Stream:
    return Stream(whole[at : at + CHUNK] for at in range(0, len(whole), CHUNK))


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, with null for those it lacks."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def arrow_rows(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", {key: without_nulls(cell) for key, cell in row.items()}


def guarded(name: Path | str, items: Iterable[Any]) -> Iterator[Any]:
    """Names the file in whatever goes wrong while it is read."""
    try:
        yield from items
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise Unreadable(
            f"{name} is not {error.encoding} text near {near!r}; name its encoding, such as "
            "--encoding windows-1252"
        ) from error
    except Problem as problem:
        raise Unreadable(str(problem)) from problem
    except Exception as error:
        raise Unreadable(f"cannot read {name}: {one_line(error)}") from error


# --------------------------------------------------------------------------------------------------
# Which files


class Finder:
    """Gives each file once, under the first input that names it."""

    def __init__(self) -> None:
        self.seen: set[tuple[int, int]] = set()

    def is_new(self, path: Path) -> bool:
        status = path.stat()
        identity = status.st_dev, status.st_ino
        if identity in self.seen:
            note(
                "a file that is named twice was read once, and for --val if it is there", f"{path}"
            )
            return False
        self.seen.add(identity)
        return True

    def find(self, name: str) -> list[Path | str]:
        """Returns the input's files, or else the name of its data set."""
        paths = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))
        on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not Path(name).parent.exists()
        if not paths and (name.startswith("hf:") or on_hub):
            return [name.removeprefix("hf:")]
        if not paths:
            raise Problem(f"there is no file {name}; for a Hugging Face data set, say hf:{name}")
        return [file for path in paths for file in self.files_in(Path(path))]

    def files_in(self, path: Path) -> Iterator[Path]:
        if not self.is_new(path):
            return
        if not path.is_dir():
            yield path
            return
        for entry in sorted(path.iterdir()):
            if entry.name.startswith("."):
                note("a hidden file or folder was left out", str(entry))
            elif ABOUT_THE_DATA.fullmatch(entry.name):
                note(f"{entry.name} describes the data, so it was left out", str(entry))
            elif entry.is_dir() or entry.is_file():
                yield from self.files_in(entry)
            else:
                warn("a broken link, a pipe or a device was left out", str(entry))


# --------------------------------------------------------------------------------------------------
# Reading them


@dataclass
class Reader:
    format: str | None
    encoding: str | None
    config: str | None

    def rows(self, file: Path | str, split: str) -> Iterator[Row]:
        rows = self.file(file) if isinstance(file, Path) else self.data_set(file, split)
        return guarded(file, rows)

    def fault_of(self, file: Path) -> str:
        """Reads the whole file, and returns what is wrong with it, if anything is."""
        try:
            for _, row in guarded(file, self.file(file)):
                deque(row.chunks if isinstance(row, Stream) else [], maxlen=0)
        except Problem as problem:
            return str(problem)
        return ""

    def data_set(self, name: str, split: str) -> Iterator[Row]:
        import datasets

        # To the library, a name such as "text" means every such file in the working directory.
        place = os.path.abspath(name) if os.path.isdir(name) else name
        if place.isidentifier() and importlib.util.find_spec(f"datasets.packaged_modules.{place}"):
            raise Problem(f"there is no folder {name}, and no data set has that name")
        options = {"name": self.config, "split": split, "streaming": True}
        try:
            rows = datasets.load_dataset(place, **options)
            if rows.info.builder_name == "csv":  # so that cells such as NA and 12 stay text
                columns = dict.fromkeys(next(iter(rows)), datasets.Value("string"))
                options |= {"features": datasets.Features(columns), "na_filter": False}
                rows = datasets.load_dataset(place, **options)
        except Exception as error:
            cause = one_line(error)
            remedy = "; name one with --config" if re.search("Config|configs", cause) else ""
            raise Problem(f"{name} is no file, and as a data set: {cause}{remedy}") from error
        yield from arrow_rows(name, rows)

    def file(self, path: Path) -> Iterator[Row]:
        if not path.is_file():
            raise Problem(f"{path} is a pipe or a device; save its contents to a file")
        reject_lfs_pointer(path)
        with path.open("rb") as raw:
            start = raw.read(512)
        if start.startswith(b"PAR1\x15"):
            import pyarrow.parquet

            batches = pyarrow.parquet.ParquetFile(path).iter_batches(64)
            yield from arrow_rows(str(path), (row for b in batches for row in b.to_pylist()))
        elif start.startswith(b"\x93NUMPY"):
            ids = np.load(path, mmap_mode="r")
            if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
                raise Problem(f"{path} holds {ids.dtype} of shape {ids.shape}, not token ids")
            for number, row in enumerate(np.atleast_2d(ids), 1):
                yield f"{path}, row {number}", in_chunks(row)
        else:
            unpack = by_start(COMPRESSED, start)
            suffix = (path.with_suffix("") if unpack else path).suffix.lower()
            with io.BufferedReader(unpack(path) if unpack else path.open("rb", 0)) as stream:
                yield from self.text(path, stream, self.format or FORMATS.get(suffix))

    def text(self, path: Path, stream: Any, file_format: str | None) -> Iterator[Row]:
        start = stream.peek(4096)[:4096]
        if kind := by_start(NOT_TEXT, start):
            raise Problem(f"{path} is {kind}")
        encoding = json.detect_encoding(start)  # by the byte-order mark, or by zero bytes
        if encoding not in ("utf-8-sig", "utf-16", "utf-32"):  # there is no mark
            if not self.encoding and encoding != "utf-8":
                warn(f"a file was read as {encoding}; --encoding chooses", str(path))
            encoding = self.encoding or encoding
        decoded = start.decode(encoding, "replace")
        if len(re.findall("[\0-\x08\x0e-\x1a\x1c-\x1f]", decoded)) > 4 + len(decoded) // 20:
            raise Problem(f"{path} is binary data, not text; leave it out")
        if not file_format and JSON_ROW.match(decoded):
            raise Problem(
                f"{path} looks like rows of JSON; name it *.jsonl or give --format json, or give "
                "--format text to train on the JSON itself"
            )
        text = io.TextIOWrapper(stream, encoding)  # which also turns CRLF into LF
        if file_format == "json":
            yield from json_rows(path, text)
        elif file_format in ("csv", "tsv"):
            yield from table_rows(path, text, "\t" if file_format == "tsv" else ",;\t")
        else:
            yield str(path), Stream(guarded(path, iter(lambda: text.read(CHUNK), "")))


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        {"role", "content"} <= value.keys() or {"from", "value"} <= value.keys()
    )


def json_values(path: Path, text: Any) -> Iterator[Row]:
    """Each line is a value. If the first is not, the whole file is one."""
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    for i, (number, line) in enumerate(lines):
        line = line.lstrip("\ufeff")  # files that were joined keep their marks
        try:
            try:
                value = json.loads(line)
            except json.JSONDecodeError:
                if i > 0:
                    raise
                value = json.loads(line + text.read())
        except json.JSONDecodeError as error:
            if i == 0:
                number += error.lineno - 1
            raise Problem(f"{path}, line {number} is not valid JSON: {error.msg}") from error
        yield f"{path}, line {number}", value


def json_rows(path: Path, text: Any) -> Iterator[Row]:
    """A list of messages is one row, and any other list holds rows."""
    for where, value in json_values(path, text):
        if isinstance(value, list) and any(map(is_message, value)):
            yield where, {"messages": value}
        elif isinstance(value, list):
            for number, item in enumerate(value, 1):
                is_chat = isinstance(item, list)
                yield f"{where}, item {number}", {"messages": item} if is_chat else item
        else:
            yield where, value


def table_rows(path: Path, text: Any, delimiters: str) -> Iterator[Row]:
    """The first line names the columns, and shows the delimiter. Every cell is text."""
    header = text.readline()
    csv.field_size_limit(2**31 - 1)
    delimiter = max(delimiters, key=header.count)
    table = csv.reader(itertools.chain([header], text), delimiter=delimiter, strict=True)
    names = [name.strip() for name in next(table, [])]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise Problem(f"{path} has two columns that are named '{repeated[0]}'")
    for number, cells in enumerate(table, 2):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) != len(names):
            raise Problem(
                f"{path}, row {number} has {len(cells)} cells, but its first line names "
                f"{len(names)} columns; put a text that contains {delimiter!r} in double quotes"
            )
        yield f"{path}, row {number}", {name: c for name, c in zip(names, cells) if name or c}
