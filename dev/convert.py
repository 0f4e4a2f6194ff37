"""Converts between the trainer's files and GPT-2, Starcoder2, Llama, Mistral and Qwen models."""

import argparse
import json
import math
import struct
import sys
from pathlib import Path
from typing import Any

import weights  # first: it says what to do if a package is missing

# isort: split
import numpy as np
import safetensors.torch
import torch
import transformers
from staging import staged
from vocabulary import Problem, Vocabulary, one_line
from weights import Settings, Tensors

LLMC_MAGIC = 20240326
DTYPES = "float32", "bfloat16", "float16"
Config = dict[str, Any]  # as in a JSON file


def read_llmc(path: Path) -> tuple[Settings, Tensors]:
    weights.reject_lfs_pointer(path)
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
        if layer in ("tokens", "positions", "final_norm"):
            tensors[name] = flat.view(shape)[: vocab if layer == "tokens" else None]
            continue
        parts = "qkv" if layer == "qkv" else [layer]
        for n, tensor in enumerate(flat.view(shape)):
            tensors |= {
                f"blocks.{n}.{p}.{kind}": t for p, t in zip(parts, tensor.chunk(len(parts)))
            }
    sizes_by_name = {"n_positions": length, "n_layer": layers, "n_head": heads, "n_embd": width}
    ends = {"bos_token_id": None, "eos_token_id": None}
    return weights.from_config(
        transformers.GPT2Config(vocab_size=vocab, **sizes_by_name, **ends)
    ), tensors


def read_transformers(source: str) -> tuple[Settings, Tensors]:
    """The settings keep the model's own configs, which the trainer passes on to its checkpoints."""
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        if files := list(Path(source).glob(pattern)):
            for file in files:
                weights.reject_lfs_pointer(file)
            break
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        settings = weights.from_config(config) | {"hf_config": config.to_json_string()}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True
        )
        optional = {"_raise_exceptions_for_missing_entries": False}
        if path := transformers.utils.cached_file(source, "generation_config.json", **optional):
            settings["hf_generation_config"] = json.dumps(json.loads(Path(path).read_bytes()))
    except Problem:
        raise
    except Exception as error:
        raise Problem(f"cannot load {source}: {one_line(error)}") from error
    if missing := report["missing_keys"]:
        raise Problem(f"{source} lacks the weights {weights.listed(missing)}")
    if unused := report["unexpected_keys"]:
        raise Problem(
            f"{source} has tensors that its config does not use: {weights.listed(unused)}"
        )
    if used := [key for key in weights.dropouts(config) if getattr(config, key)]:
        print(f"note: the trainer has no dropout, so it ignores {weights.listed(used)}")
    defaults = type(config)(bos_token_id=None, eos_token_id=None)
    if unknown := config.to_dict().keys() - defaults.to_dict().keys():
        print(f"note: transformers' model and the trainer do not use {weights.listed(unknown)}")
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    settings["untied"] = str(int(not tied))
    return settings, weights.from_transformers(settings, model.state_dict())


def import_model(source: str, file: Path, tokenizer: str | None) -> None:
    if file.exists():
        raise Problem(f"{file} is there already; name a new file")
    is_llmc = Path(source).is_file()
    settings, tensors = read_llmc(Path(source)) if is_llmc else read_transformers(source)
    try:
        if tokenizer or not is_llmc:
            vocabulary = Vocabulary(tokenizer or source)
            is_bytes = (
                vocabulary.size == 256
                and vocabulary.token_bytes() == Vocabulary("bytes").token_bytes()
            )
            settings |= (Vocabulary("bytes") if is_bytes else vocabulary).record()
            settings["hf_eot"] = settings.get("tokenizer_eot", "")
    except Problem as problem:
        if tokenizer:
            raise
        print(f"note: {problem}; so the file records none, and will take any shards")
    weights.write(file, "weights", settings, tensors)


def find_tokenizer(settings: Settings, given: str | None) -> Vocabulary | None:
    """Uses the copy beside the shards if it is still there, and otherwise the recorded name."""
    places = [given or settings.get("tokenizer_name", "")]
    beside = Path(settings.get("tokenizer_file", "/nowhere/file")).with_name("tokenizer")
    if not given and beside.is_dir():
        places.insert(0, str(beside))
    if not places[0]:
        return None
    for place in places:
        try:
            vocabulary = Vocabulary(place)
        except Problem as problem:
            raise Problem(f"{problem}; name a copy of it with --tokenizer") from problem
        if vocabulary.hash == settings.get("tokenizer_hash", vocabulary.hash):
            return vocabulary
    raise Problem(
        f"the model is for the tokenizer '{settings['tokenizer_name']}', and '{places[-1]}' differs"
    )


def open_model(name: str, tokenizer: str | None, folder: Path) -> tuple[Path, Vocabulary]:
    """Returns a file for the trainer's -e. A Hugging Face model is imported into `folder` first."""
    model = Path(name)
    if not model.exists() and model.suffix != ".safetensors" or (model / "config.json").exists():
        import_model(name, model := folder / "model.safetensors", tokenizer)
    model = weights.newest_checkpoint(model)
    if not (vocabulary := find_tokenizer(weights.read_settings(model), tokenizer)):
        raise Problem(f"{name} records no tokenizer; name one with --tokenizer")
    return model, vocabulary


def export_configs(settings: Settings) -> dict[str, Config]:
    """By their files' names. An imported model gets its own back, with what training changed."""
    model_config = weights.to_config(settings)
    config: Config = json.loads(model_config.to_json_string())
    eos = config["eos_token_id"]
    if "hf_config" in settings:
        original = json.loads(settings["hf_config"])
        imported = settings | weights.from_config(
            transformers.AutoConfig.for_model(**json.loads(settings["hf_config"]))
        )
        untrained = json.loads(weights.to_config(imported).to_json_string())
        config = original | {key: v for key, v in config.items() if v != untrained.get(key)}
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)]
    config["architectures"] = [model_class.__name__]
    files = {"config.json": config}
    if "hf_generation_config" in settings:
        files["generation_config.json"] = json.loads(settings["hf_generation_config"])

    if settings.get("hf_eot", "") not in ("", str(eos)) and "tokenizer_eot" in settings:
        for name, file in files.items():
            ends = file.get("eos_token_id")
            ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
            if eos not in ends:
                file["eos_token_id"] = [*ends, eos]
                print(f"note: the data's documents end with token {eos}, so {name} stops there too")

    if rope := config.get("rope_parameters"):  # version 4 of transformers reads only these two
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config["rope_theta"] = rope["rope_theta"]
        config["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
    return files


def export_state(settings: Settings, tensors: Tensors, dtype: str) -> Tensors:
    state = weights.to_transformers(settings, tensors)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(weights.to_config(settings))
    for name, parameter in model.named_parameters():
        if state[name].shape != parameter.shape:
            raise Problem(f"{name} is {state[name].shape}, but its model needs {parameter.shape}")
        state[name] = state[name].to(getattr(torch, dtype))
        if dtype != "float32" and not state[name].isfinite().all():
            raise Problem(f"{name} has values that are too large for --dtype {dtype}")
    return state


def lossless_dtype(config: Config, tensors: Tensors) -> str:
    """The imported model's dtype if the weights are still exact in it, and otherwise float32."""
    if (dtype := str(config.get("dtype"))) not in DTYPES:
        return "float32"
    if all(torch.equal(t.to(getattr(torch, dtype)).float(), t) for t in tensors.values()):
        return dtype
    print(f"note: the weights are no longer exact in {dtype}; --dtype {dtype} rounds them")
    return "float32"


def export_model(file: Path, folder: Path, tokenizer: str | None, dtype: str | None = None) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise Problem(f"{folder} is not empty; name a new folder")
    file = weights.newest_checkpoint(file)
    settings, tensors = weights.read(file)
    configs = export_configs(settings)
    config = configs["config.json"]
    config["dtype"] = config["torch_dtype"] = dtype = dtype or lossless_dtype(config, tensors)
    state = export_state(settings, tensors, dtype)
    if not (vocabulary := find_tokenizer(settings, tokenizer)):
        print("note: the file records no tokenizer, so none is exported; --tokenizer names one")
    length_key = "n_positions" if "n_positions" in config else "max_position_embeddings"
    length, imported = config[length_key], json.loads(settings.get("hf_config", "{}"))
    with staged(folder) as partial:
        (partial / "model.safetensors").write_bytes(safetensors.torch.save(state, {"format": "pt"}))
        for name, values in configs.items():
            (partial / name).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
        if vocabulary:
            vocabulary.save(partial, 0 if length == imported.get(length_key) else length)
    print(
        f"wrote {folder} from {file}: {config['architectures'][0]} in {dtype}, for {length} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    taking = commands.add_parser("import", help="to a weights file, for the trainer's -e")
    taking.add_argument("source", help="a Hugging Face name or folder, or an llm.c model")
    taking.add_argument("file", type=Path)
    giving = commands.add_parser("export", help="a run's folder, weights or gradients")
    giving.add_argument("file", type=Path)
    giving.add_argument("folder", type=Path)
    giving.add_argument("--dtype", choices=DTYPES, help="[the import's if exact, else float32]")
    for command in (taking, giving):
        command.add_argument("--tokenizer", help="[the model's own]")
    args = parser.parse_args()
    if args.command == "import":
        import_model(args.source, args.file, args.tokenizer)
    else:
        export_model(args.file, args.folder, args.tokenizer, args.dtype)


if __name__ == "__main__":
    try:
        main()
    except (Problem, OSError) as problem:
        sys.exit(f"error: {problem}")
