"""The trainer's safetensors files, and the same models as `transformers` describes them."""

import json
import math
import re
import sys
import zlib
from pathlib import Path
from typing import Any

from runs import INSTALL

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "data"))
try:
    import safetensors
    import torch
    import transformers
    from files import reject_lfs_pointer
    from notes import Problem, listed, one_line, printable
    from staging import staged
    from tensors import LazyTensors, Tensors, open_safetensors, write_safetensors
except ImportError as missing:
    sys.exit(f"error: {missing}; {INSTALL}")

Settings = dict[str, str]  # a file's metadata
ARCHS = {"gpt2": "gpt2", "starcoder2": "gpt", "llama": "llama", "mistral": "llama"}  # by model_type
ARCHS |= {"qwen2": "qwen2", "qwen3": "qwen3", "ministral": "llama", "smollm3": "llama"}
# The letters of --layer-pattern that each class can mix in one model.
MIXES = {"gpt2": ["L"], "starcoder2": ["L", "S"], "llama": ["L"], "mistral": ["L", "S"]}
MIXES |= {"qwen2": ["SL"], "qwen3": ["SL"], "ministral": ["SL"], "smollm3": ["SLN"]}
SCALINGS = "linear", "llama3", "yarn"
# YaRN's options in a config, with their defaults. The flag for `beta_fast` is --yarn-beta-fast.
YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True, "attention_factor": 0.0}

# Our flag, and its name in the config of GPT-2, Starcoder2 and the others.
FLAGS = {
    "layers": ("n_layer", "num_hidden_layers", "num_hidden_layers"),
    "channels": ("n_embd", "hidden_size", "hidden_size"),
    "heads": ("n_head", "num_attention_heads", "num_attention_heads"),
    "kv-heads": ("n_head", "num_key_value_heads", "num_key_value_heads"),
    "hidden": ("n_inner", "intermediate_size", "intermediate_size"),
    "vocab": ("vocab_size",) * 3,
    "norm-eps": ("layer_norm_epsilon", "norm_epsilon", "rms_norm_eps"),
}
# What their configs must say. The first value is the one that an export writes.
GELU = "gelu_pytorch_tanh", "gelu_new", "gelu_fast"
FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_new", *GELU),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "starcoder2": {"hidden_act": GELU, "use_bias": (True,)},
    "llama": {"hidden_act": ("silu",), "attention_bias": (False,), "mlp_bias": (False,)},
    "mistral": {"hidden_act": ("silu",)},
    "ministral": {"hidden_act": ("silu",)},
    "smollm3": {"hidden_act": ("silu",), "attention_bias": (False,), "mlp_bias": (False,)},
    "qwen2": {"hidden_act": ("silu",)},
    "qwen3": {"hidden_act": ("silu",), "attention_bias": (False,)},
}
# Our layer, and its name in GPT-2 and in the others. GPT-2 has Q, K and V in one.
LAYERS = {
    "tokens": ("wte", "embed_tokens"),
    "positions": ("wpe", ""),
    "attention_norm": ("ln_1", "input_layernorm"),
    "q": ("attn.c_attn", "self_attn.q_proj"),
    "k": ("attn.c_attn", "self_attn.k_proj"),
    "v": ("attn.c_attn", "self_attn.v_proj"),
    "q_norm": ("", "self_attn.q_norm"),
    "k_norm": ("", "self_attn.k_norm"),
    "attention_out": ("attn.c_proj", "self_attn.o_proj"),
    "mlp_norm": ("ln_2", "post_attention_layernorm"),
    "gate": ("", "mlp.gate_proj"),
    "up": ("mlp.c_fc", "mlp.up_proj"),
    "down": ("mlp.c_proj", "mlp.down_proj"),
    "final_norm": ("ln_f", "norm"),
}


def exact(value: float) -> str:
    """As the trainer writes a number."""
    spellings = (f"{value:.{digits}g}" for digits in (15, 16, 17))
    return next(text for text in spellings if float(text) == value)


def crc(tensor: Any, start: int = 0) -> int:
    return zlib.crc32(tensor.contiguous().numpy(), start)


def metadata_crc(settings: Settings) -> str:
    pairs = (f"{key}={value}" for key, value in settings.items() if key != "crc32")
    return f"{sum(zlib.crc32(original_bytes(pair)) for pair in pairs) % 2**32:08x}"


def newest_checkpoint(path: Path) -> Path:
    """A run's folder stands for its newest checkpoint, and a file for itself."""
    if not path.is_dir():
        return path
    found = [p for p in path.iterdir() if re.fullmatch(r"step_\d{8,}\.safetensors", p.name)]
    if not found:
        raise Problem(f"{path} is a folder with no checkpoint")
    return max(found, key=lambda p: int(p.stem.removeprefix("step_")))


def original_bytes(text: str) -> bytes:
    """In the trainer's JSON, the character U+F700 + N stands for a byte N that is not UTF-8."""
    stray = {0xF700 + byte: 0xDC00 + byte for byte in range(128, 256)}
    return text.translate(stray).encode(errors="surrogateescape")


def read_settings(path: Path) -> Settings:
    reject_lfs_pointer(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            settings: Settings = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise Problem(f"cannot read {path}: {one_line(error)}") from error
    if settings.get("gpt_cp_version") != "1":
        raise Problem(f"{path} is not one of train_gpt_cp's files, in format version 1")
    return settings


def open_weights(path: Path) -> tuple[Settings, Tensors]:
    """Leaves out the optimizer's moments, and the updated weights of a reference file."""
    settings = read_settings(path)

    def check(key: str, checksum: str) -> None:
        if "crc32" in settings and settings.get(key) != checksum:
            raise Problem(f"{path} is damaged: its checksum {key} does not match")

    def load(name: str) -> Any:
        tensor = stored[name]
        check(f"crc32.{name}", f"{crc(tensor):08x}")
        return tensor

    check("crc32", metadata_crc(settings))
    require(settings, {"arch": tuple(ARCHS.values()), "rope-scaling": ("none", *SCALINGS)})
    try:
        stored, needed = open_safetensors(path), names(settings)
    except (KeyError, ValueError) as error:
        raise Problem(f"cannot read {path}: {one_line(error)}") from error
    if missing := needed - stored.keys():
        raise Problem(f"{path} lacks the weights {listed(missing)}")
    known = {prefix + name for prefix in ("", "adam_m.", "adam_v.", "updated.") for name in needed}
    if unused := stored.keys() - known:
        raise Problem(f"{path} has tensors that its model does not use: {listed(unused)}")
    plain = {key: value for key, value in settings.items() if not key.startswith("crc32")}
    return plain, LazyTensors(needed, load)


def read(path: Path) -> tuple[Settings, dict[str, Any]]:
    settings, tensors = open_weights(path)
    return settings, {name: tensor.clone() for name, tensor in tensors.items()}


def write(path: Path, content: str, settings: Settings, tensors: Tensors) -> None:
    floats = LazyTensors(tensors, lambda name: tensors[name].float())
    settings = settings | {"gpt_cp_version": "1", "gpt_cp_content": content}
    settings |= {f"crc32.{name}": f"{crc(floats[name]):08x}" for name in floats}
    settings |= {"crc32": metadata_crc(settings)}
    with staged(path.parent) as partial:
        write_safetensors(partial / path.name, floats, settings)
    print(printable(f"wrote {path}"))


def names(settings: Settings) -> list[str]:
    """The model's tensors, in the trainer's order."""
    arch = settings["arch"]
    is_gpt = arch in ("gpt", "gpt2")
    block = ["attention_norm", "q", "k", "v"]
    if arch == "qwen3":
        block += ["q_norm", "k_norm"]
    block += ["attention_out", "mlp_norm"]
    block += ["up", "down"] if is_gpt else ["gate", "up", "down"]
    layers = [f"blocks.{n}.{layer}" for n in range(int(settings["layers"])) for layer in block]

    tensors = ["tokens.weight"]
    if arch == "gpt2":
        tensors.append("positions.weight")
    for layer in [*layers, "final_norm"]:
        tensors.append(f"{layer}.weight")
        if is_gpt or (arch == "qwen2" and layer.endswith((".q", ".k", ".v"))):
            tensors.append(f"{layer}.bias")
    if settings["untied"] == "1":
        tensors.append("head.weight")
    return tensors


def their_name(name: str, arch: str) -> str:
    *block, layer, kind = name.split(".")
    if layer == "head":
        return "lm_head.weight"
    if arch == "gpt2":
        prefix = f"transformer.h.{block[1]}" if block else "transformer"
        return f"{prefix}.{LAYERS[layer][0]}.{kind}"
    theirs = LAYERS[layer][1]
    if arch == "gpt":
        theirs = theirs.replace("up_proj", "c_fc").replace("down_proj", "c_proj")
    prefix = f"model.layers.{block[1]}" if block else "model"
    return f"{prefix}.{theirs}.{kind}"


def is_transposed(name: str, arch: str, tensor: Any) -> bool:
    """GPT-2 keeps its blocks' matrices as (inputs, outputs)."""
    return arch == "gpt2" and name.startswith("blocks.") and tensor.ndim == 2


def to_transformers(settings: Settings, tensors: Tensors) -> Tensors:
    arch = settings["arch"]
    our_names: dict[str, list[str]] = {}
    for name in names(settings):
        our_names.setdefault(their_name(name, arch), []).append(name)

    def load(theirs: str) -> Any:
        parts = [(name, tensors[name]) for name in our_names[theirs]]
        turned = [t.T if is_transposed(name, arch, t) else t for name, t in parts]
        return torch.cat(turned, -1) if len(turned) > 1 else turned[0].contiguous()

    return LazyTensors(our_names, load)


def from_transformers(settings: Settings, state: Tensors) -> Tensors:
    arch = settings["arch"]

    def load(name: str) -> Any:
        tensor = state[their_name(name, arch)].detach()
        if "c_attn" in their_name(name, arch):
            tensor = tensor.chunk(3, -1)["qkv".index(name.split(".")[2])]
        return tensor.T if is_transposed(name, arch, tensor) else tensor

    return LazyTensors(names(settings), load)


def their_shapes(settings: Settings) -> dict[str, Any]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(to_config(settings))
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def check_shape(name: str, tensor: Any, shape: Any) -> None:
    if tensor.shape != shape:
        raise Problem(f"{name} is {tuple(tensor.shape)}, but its model needs {tuple(shape)}")


def dropouts(config: Any) -> list[str]:
    return [key for key in config.to_dict() if key.endswith(("dropout", "pdrop"))]


def yarn_flag(option: str) -> str:
    return "yarn-" + option.replace("_", "-")


def to_rope(settings: Settings) -> dict[str, Any]:
    scaling = settings["rope-scaling"]
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(settings["rope-theta"])}
    if scaling != "none":
        rope |= {"rope_type": scaling, "factor": float(settings["rope-factor"])}
    if scaling in ("llama3", "yarn"):
        rope["original_max_position_embeddings"] = int(settings["rope-length"])
    if scaling == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if scaling == "yarn":
        for option, default in YARN.items():
            value = float(settings[yarn_flag(option)])
            if value != default:
                rope[option] = type(default)(value)
    return rope


def from_rope(rope: dict[str, Any], length: int) -> dict[str, Any]:
    require(rope, {"rope_type": ("default", *SCALINGS), "partial_rotary_factor": (1,)})
    require(rope, {"low_freq_factor": (1,), "high_freq_factor": (4,)})
    scaling = rope.get("rope_type", "default").replace("default", "none")
    original = rope["original_max_position_embeddings"] if scaling in ("llama3", "yarn") else 0
    factor = 1.0
    if scaling != "none":
        factor = rope["factor"] or length / original
    yarn = dict(YARN)
    if scaling == "yarn":
        yarn |= {key: rope[key] for key in YARN if rope.get(key)}
    yarn["truncate"] = bool(rope.get("truncate", True))
    if not yarn["attention_factor"] and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (1 + 0.1 * rope[k] * math.log(factor) for k in ("mscale", "mscale_all_dim"))
        yarn["attention_factor"] = above / below
    values = {"rope-theta": rope.get("rope_theta", 10000), "rope-factor": factor}
    values |= {"rope-length": original} | {yarn_flag(key): value for key, value in yarn.items()}
    return {flag: exact(value) for flag, value in values.items()} | {"rope-scaling": scaling}


def config_keys(model_type: str) -> dict[str, str]:
    """The name of each of our flags in a config of this type."""
    column = {"gpt2": 0, "starcoder2": 1}.get(model_type, 2)
    return {flag: keys[column] for flag, keys in FLAGS.items()}


def layer_letters(settings: Settings) -> str:
    """The letter of --layer-pattern for each layer. Without a window, an S is an L."""
    pattern = settings.get("layer-pattern", "auto").replace("auto", "S")
    letters = "".join(pattern[n % len(pattern)] for n in range(int(settings["layers"])))
    return letters if int(settings["window"]) else letters.replace("S", "L")


def model_type(settings: Settings) -> str:
    """The type that the model was imported from if it still fits, or else the first that does."""
    arch, letters = settings["arch"], set(layer_letters(settings))
    imported = json.loads(settings.get("hf_config", "{}")).get("model_type")
    kinds = [kind for kind in (imported, *ARCHS) if ARCHS.get(kind) == arch]
    for kind in kinds:
        if any(letters <= set(mix) for mix in MIXES[kind]):
            return str(kind)
    lacks = "layers without RoPE" if "N" in letters else "a window in only some layers"
    raise Problem(
        f"--layer-pattern {settings['layer-pattern']} has {lacks}, which no class of transformers "
        f"has for --arch {arch}; a model with --arch llama can be exported with any pattern"
    )


def layers_to_config(settings: Settings, kind: str) -> dict[str, Any]:
    letters, window = layer_letters(settings), int(settings["window"])
    if kind in ("gpt2", "llama"):
        return {}
    values: dict[str, Any] = {"sliding_window": window if "S" in letters else None}
    if kind in ("starcoder2", "mistral"):
        return values
    values["layer_types"] = ["sliding_attention" if x == "S" else "full_attention" for x in letters]
    if kind != "ministral":
        values["use_sliding_window"] = "S" in letters
    if kind.startswith("qwen") and "S" in letters:
        values["max_window_layers"] = letters.index("S")
    if kind == "smollm3":  # in spite of its name, this list has a 1 for each layer with RoPE
        values |= {"no_rope_layers": [int(x != "N") for x in letters], "pad_token_id": None}
    return values


def layers_from_config(said: dict[str, Any], layers: int) -> dict[str, str]:
    kind, window = said["model_type"], said.get("sliding_window") or 0
    if kind in ("gpt2", "llama"):
        require(said, {"sliding_window": (None,)})
    uniform = "sliding_attention" if window else "full_attention"
    types = said.get("layer_types") or [uniform] * layers
    has_rope = said["no_rope_layers"] if kind == "smollm3" else [1] * layers
    allowed = {uniform}
    if kind not in ("gpt2", "llama", "starcoder2") and said.get("use_sliding_window", True):
        allowed.add("full_attention")
    elif kind == "smollm3":
        allowed = {"full_attention"}
    if set(types) - allowed or min(len(types), len(has_rope)) < layers:
        raise Problem(
            f"the model has layer_types = {listed(set(types))} for {len(types)} of its {layers} "
            f"layers, which do not fit a {kind} with sliding_window = {window or None}"
        )
    letters = ""
    for layer_type, rope in list(zip(types, has_rope))[:layers]:
        if layer_type == "full_attention":
            letters += "L" if rope else "N"
        elif rope:
            letters += "S"
        else:
            raise Problem("the trainer cannot run a layer with a sliding window without RoPE")
    period = next(n for n in range(1, layers + 1) if letters[n:] == letters[:-n])
    pattern = "auto" if letters[:period] in ("S", "L") else letters[:period]
    return {"layer-pattern": pattern, "window": str(window if "S" in letters else 0)}


def to_config(settings: Settings) -> Any:
    arch, window = settings["arch"], int(settings["window"])
    width, heads = int(settings["channels"]), int(settings["heads"])
    size = int(settings.get("head-size", width // heads))
    if arch == "gpt2":
        for flag, is_used in (
            ("kv-heads", settings["kv-heads"] != settings["heads"]),
            ("window", window > 0),
            ("head-size", size * heads != width),
        ):
            if is_used:
                raise Problem(f"GPT2 in transformers has nothing for --{flag} {settings[flag]}")
    kind = model_type(settings)
    values: dict[str, Any] = {key: allowed[0] for key, allowed in FIXED[kind].items()}
    for flag, key in config_keys(kind).items():
        values[key] = float(settings[flag]) if flag == "norm-eps" else int(settings[flag])
    values["tie_word_embeddings"] = settings["untied"] == "0"
    values["bos_token_id"] = int(settings.get("tokenizer_eot", settings.get("eot", 0)))
    values["eos_token_id"] = int(settings.get("tokenizer_eos", values["bos_token_id"]))
    if arch == "gpt2":
        values["n_positions"] = int(settings["max-positions"])
    else:
        values["max_position_embeddings"] = int(settings.get("trained_length", settings["seq-len"]))
        values["rope_parameters"] = to_rope(settings)
    if size * heads != width or kind in ("qwen3", "ministral"):
        values["head_dim"] = size
    values |= layers_to_config(settings, kind)
    config = transformers.AutoConfig.for_model(kind, **values)
    config.update(dict.fromkeys(dropouts(config), 0.0))
    return config


def require(said: dict[str, Any], allowed: dict[str, tuple[Any, ...]]) -> None:
    for key, values in allowed.items():
        if said.get(key) is not None and said[key] not in values:
            options = " or ".join(map(str, dict.fromkeys(values)))
            raise Problem(f"the model has {key} = {said[key]}, and the trainer has only {options}")


def from_config(config: Any) -> Settings:
    said = config.to_dict()
    require(said, {"model_type": tuple(ARCHS), "quantization_config": ("unquantized weights",)})
    kind = said["model_type"]
    arch = ARCHS[kind]
    values = {flag: said[key] for flag, key in config_keys(kind).items()}
    values["hidden"] = values["hidden"] or 4 * values["channels"]
    size = values["channels"] // values["heads"]
    if kind == "gpt2":
        require(said, {"head_dim": (size,)})
    size = said.get("head_dim") or size
    require(said, FIXED[kind] | {"is_causal": (True,)})
    require(said, {"partial_rotary_factor": (1,), "rope_interleaved": (False,)})
    require(said, {"auto_map": ("the code of transformers itself",)})
    if size % 8 or size > 128:
        raise Problem(f"the model's head size is {size}; the trainer has multiples of 8 up to 128")
    length = config.max_position_embeddings
    values |= {
        "head-size": size,
        "max-positions": length if arch == "gpt2" else 0,
        "untied": not config.tie_word_embeddings,
        "seq-len": length,
        "trained_length": length,
    }
    texts = {flag: exact(value) for flag, value in values.items()}
    texts |= layers_from_config(said, values["layers"])
    return texts | {"arch": arch} | from_rope(said.get("rope_parameters") or {}, length)
