"""Converts between the trainer's files and the models of `transformers`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import weights  # first: it says what to do if a package is missing

# isort: split
import torch
import transformers
from model_tokenizer import export_tokenizer, find_tokenizer, imported_record, stop_token
from notes import Problem, print_notes, printable
from pretrained import read_llmc, read_transformers
from staging import staged_new
from tensors import LazyTensors, Tensors, write_safetensors
from vocabulary import Vocabulary
from weights import Settings

DTYPES = "float32", "bfloat16", "float16"
Config = dict[str, Any]  # as in a JSON file


def import_model(source: str, file: Path, tokenizer: str | None) -> None:
    if file.exists():
        raise Problem(f"{file} is there already; name a new file")
    is_llmc = Path(source).is_file()
    settings, tensors = read_llmc(Path(source)) if is_llmc else read_transformers(source)
    if tokenizer or not is_llmc:
        settings |= imported_record(source, tokenizer)
    weights.write(file, "weights", settings, tensors)
    print_notes()


def open_model(name: str, tokenizer: str | None, folder: Path) -> tuple[Path, Vocabulary]:
    """Returns a file for the trainer's -e. A Hugging Face model is imported into `folder` first."""
    model = Path(name)
    is_hub_name = not model.exists() and model.suffix != ".safetensors"
    if is_hub_name or (model / "config.json").exists():
        model = folder / "model.safetensors"
        import_model(name, model, tokenizer)
    model = weights.newest_checkpoint(model)
    if not (vocabulary := find_tokenizer(weights.read_settings(model), tokenizer)):
        raise Problem(f"{name} records no tokenizer; name one with --tokenizer")
    return model, vocabulary


def end_tokens(config: Config) -> list[int]:
    ends = config.get("eos_token_id")
    if ends is None:
        return []
    return ends if isinstance(ends, list) else [ends]


def export_configs(settings: Settings, vocabulary: Vocabulary | None) -> dict[str, Config]:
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
    config.pop("transformers_weights", None)  # it names the file that the import read
    files = {"config.json": config}
    if "hf_generation_config" in settings:
        files["generation_config.json"] = json.loads(settings["hf_generation_config"])

    stops = {}
    if settings.get("hf_eot", "") not in ("", str(eos)) and "tokenizer_eot" in settings:
        stops[eos] = "the data's documents"
    if vocabulary and "tokenizer_template" in settings:
        stops[stop_token(vocabulary)] = "the chat template's answers"
    for token, what in stops.items():
        for name, file in files.items():
            ends = end_tokens(file)
            if token not in ends:
                file["eos_token_id"] = [*ends, token]
                print(f"note: {what} end with token {token}, so {name} stops there too")

    if rope := config.get("rope_parameters"):  # version 4 of transformers reads only these two
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config["rope_theta"] = rope["rope_theta"]
        config["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
    return files


def export_state(settings: Settings, tensors: Tensors, dtype: str) -> Tensors:
    """Every tensor is checked now, before anything is written."""
    state, shapes = weights.to_transformers(settings, tensors), weights.their_shapes(settings)
    rounded = LazyTensors(shapes, lambda name: state[name].to(getattr(torch, dtype)))
    for name, tensor in rounded.items():
        weights.check_shape(name, tensor, shapes[name])
        if dtype != "float32" and not tensor.isfinite().all():
            raise Problem(f"{name} has values that are too large for --dtype {dtype}")
    return rounded


def lossless_dtype(config: Config, tensors: Tensors) -> str:
    """The imported model's dtype if the weights are still exact in it, and otherwise float32."""
    if (dtype := str(config.get("dtype"))) not in DTYPES:
        return "float32"
    if all(torch.equal(t.to(getattr(torch, dtype)).float(), t) for t in tensors.values()):
        return dtype
    print(f"note: the weights are no longer exact in {dtype}; --dtype {dtype} rounds them")
    return "float32"


def export_model(file: Path, folder: Path, tokenizer: str | None, dtype: str | None = None) -> None:
    file = weights.newest_checkpoint(file)
    settings, tensors = weights.open_weights(file)
    if not (vocabulary := find_tokenizer(settings, tokenizer)):
        print("note: the file records no tokenizer, so none is exported; --tokenizer names one")
    configs = export_configs(settings, vocabulary)
    config = configs["config.json"]
    dtype = dtype or lossless_dtype(config, tensors)
    config["dtype"] = config["torch_dtype"] = dtype
    state = export_state(settings, tensors, dtype)
    length_key = "n_positions" if "n_positions" in config else "max_position_embeddings"
    length, imported = config[length_key], json.loads(settings.get("hf_config", "{}"))
    with staged_new(folder) as partial:
        for name, values in configs.items():
            (partial / name).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
        if vocabulary:
            new_length = 0 if length == imported.get(length_key) else length
            export_tokenizer(vocabulary, partial, new_length)
        write_safetensors(partial / "model.safetensors", state, {"format": "pt"})
    model_class = config["architectures"][0]
    print(printable(f"wrote {folder} from {file}: {model_class} in {dtype}, for {length} tokens"))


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
        sys.exit(f"error: {printable(problem)}")
