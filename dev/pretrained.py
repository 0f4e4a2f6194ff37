"""Reads a published model: a Hugging Face name or folder, or a model file of llm.c."""

import json
import math
import re
import struct
import zipfile
from pathlib import Path

import numpy as np
import torch
import transformers
import weights
from files import reject_lfs_pointer
from notes import Problem, listed, one_line, printable
from tensors import LazyTensors, Tensors, open_safetensors
from weights import Settings

LLMC_MAGIC = 20240326
# In the order in which from_pretrained looks for them.
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
# Older files also have these, which the model computes for itself.
BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


def read_llmc(path: Path) -> tuple[Settings, Tensors]:
    reject_lfs_pointer(path)
    with path.open("rb") as file:
        header = struct.unpack("<8i", file.read(32).ljust(32, b"\0"))
    magic, version, length, vocab, layers, heads, width, padded = header
    if magic != LLMC_MAGIC or version not in (3, 5) or min(header) < 1:
        raise Problem(
            f"{path} is not an llm.c model of version 3 or 5; for a Hugging Face model, name its "
            "folder, with config.json in it"
        )
    shapes = {"tokens.weight": (padded, width), "positions.weight": (length, width)}
    block = [("attention_norm", width), ("qkv", 3 * width, width), ("attention_out", width, width)]
    block += [("mlp_norm", width), ("up", 4 * width, width), ("down", width, 4 * width)]
    stacked = [(name, (layers, *shape)) for name, *shape in block] + [("final_norm", (width,))]
    all_shapes: dict[str, tuple[int, ...]] = dict(shapes)
    for name, shape in stacked:
        all_shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:2]}
    sizes = [math.prod(shape) for shape in all_shapes.values()]
    expected = 1024 + sum(sizes) * (4 if version == 3 else 2)
    if path.stat().st_size != expected:
        raise Problem(f"{path} has {path.stat().st_size} bytes, but its header makes {expected}")

    data = torch.from_numpy(np.fromfile(path, np.uint8, offset=1024))
    data = data.view(torch.float32 if version == 3 else torch.bfloat16)
    tensors = {}
    for (name, shape), flat in zip(all_shapes.items(), data.split(sizes)):
        layer, kind = name.split(".")
        if layer == "tokens":
            tensors[name] = flat.view(shape)[:vocab]  # without its padding
        elif layer in ("positions", "final_norm"):
            tensors[name] = flat.view(shape)
        else:
            parts = ["q", "k", "v"] if layer == "qkv" else [layer]
            for n, of_block in enumerate(flat.view(shape)):
                for part, tensor in zip(parts, of_block.chunk(len(parts))):
                    tensors[f"blocks.{n}.{part}.{kind}"] = tensor
    sizes_by_name = {"n_positions": length, "n_layer": layers, "n_head": heads, "n_embd": width}
    ends = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.GPT2Config(vocab_size=vocab, **sizes_by_name, **ends)
    return weights.from_config(config), tensors


def find_file(source: str, name: str) -> Path | None:
    path = transformers.utils.cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def weight_files(source: str, config: transformers.PreTrainedConfig) -> list[Path]:
    named = getattr(config, "transformers_weights", None)
    for name in [named] if named else WEIGHT_FILES:
        if not (path := find_file(source, name)):
            continue
        if not name.endswith(".index.json"):
            return [path]
        parts = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return [Path(transformers.utils.cached_file(source, part)) for part in parts]
    raise Problem(f"{source} has no weights: it lacks {named or ', '.join(WEIGHT_FILES)}")


def open_state(paths: list[Path], prefix: str) -> dict[str, tuple[Tensors, str]]:
    """By each tensor's name in the whole model, gives its file and its name in that."""
    places = {}
    for path in paths:
        reject_lfs_pointer(path)
        if path.name.endswith(".safetensors"):
            file = open_safetensors(path)
        else:
            file = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        for name in file:
            is_whole = name.startswith((f"{prefix}.", "lm_head."))
            if not BUFFERS.fullmatch(name):
                places[name if is_whole else f"{prefix}.{name}"] = file, name
    return places


def read_state(source: str, config: transformers.PreTrainedConfig, settings: Settings) -> Tensors:
    """As in `transformers`, an output layer that differs from the embedding becomes untied."""

    def load(name: str) -> torch.Tensor:
        file, its_name = places[name]
        return file[its_name]

    prefix = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].base_model_prefix
    places = open_state(weight_files(source, config), prefix)
    tokens = weights.their_name("tokens.weight", settings["arch"])
    if settings["untied"] == "0" and "lm_head.weight" in places:
        places.setdefault(tokens, places["lm_head.weight"])
        if torch.equal(load(tokens), load("lm_head.weight")):
            del places["lm_head.weight"]
        else:
            settings["untied"] = "1"

    shapes = weights.their_shapes(settings)
    if missing := shapes.keys() - places.keys():
        raise Problem(f"{source} lacks the weights {listed(missing)}")
    if unused := places.keys() - shapes.keys():
        raise Problem(f"{source} has tensors that its config does not use: {listed(unused)}")
    for name, shape in shapes.items():
        weights.check_shape(name, load(name), shape)
    return LazyTensors(places, load)


def read_transformers(source: str) -> tuple[Settings, Tensors]:
    """The settings keep the model's own configs, which the trainer passes on to its checkpoints."""
    try:
        if find_file(source, "adapter_config.json"):
            raise Problem(
                f"{source} has an adapter, by its adapter_config.json; merge that into the weights "
                "with PEFT's merge_and_unload, and import the result"
            )
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        settings = weights.from_config(config) | {"hf_config": config.to_json_string()}
        state = read_state(source, config, settings)
        if path := find_file(source, "generation_config.json"):
            settings["hf_generation_config"] = json.dumps(json.loads(path.read_bytes()))
    except Problem:
        raise
    except Exception as error:
        raise Problem(f"cannot load {source}: {one_line(error)}") from error
    if used := [key for key in weights.dropouts(config) if getattr(config, key)]:
        print(printable(f"note: the trainer has no dropout, so it ignores {listed(used)}"))
    defaults = type(config)(bos_token_id=None, eos_token_id=None)
    if unknown := listed(config.to_dict().keys() - defaults.to_dict().keys()):
        print(printable(f"note: here, as in transformers, these fields have no effect: {unknown}"))
    return settings, weights.from_transformers(settings, state)
