"""Reads and writes safetensors files one tensor at a time, so that no model is ever in memory."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
DTYPE_NAMES |= {torch.int32: "I32", torch.int64: "I64"}
Tensors = Mapping[str, Any]


class LazyTensors(Mapping[str, Any]):
    """Each tensor is made anew by `load` whenever it is asked for."""

    def __init__(self, names: Any, load: Callable[[str], Any]):
        self.names, self.load = dict.fromkeys(names), load

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            raise KeyError(name)
        return self.load(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def load_tensor(path: Path, name: str) -> Any:
    """The file is opened each time, because the pages of an open one stay in memory."""
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(name)


def open_safetensors(path: Path) -> Tensors:
    with safetensors.safe_open(path, "pt") as file:
        return LazyTensors(file.keys(), functools.partial(load_tensor, path))


def write_safetensors(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """The library's own writer needs all the tensors at once. This gives the same file."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in sorted(tensors):
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        dtype, shape = DTYPE_NAMES[tensor.dtype], list(tensor.shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        del tensor
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in sorted(tensors):
            file.write(tensors[name].contiguous().view(-1).view(torch.uint8).numpy())
