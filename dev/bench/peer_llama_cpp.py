"""llama.cpp's side of bench.py: its own benchmark, on random weights of a model's shape.

Like peer.py, it takes a job as JSON, and prints the seconds or the reason why there are none.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from runs import ROOT

PREFIX = ROOT / "build/llama.cpp"


def find_benchmark() -> str | None:
    """It is taken from the PATH, or installed from conda-forge if micromamba is there."""
    if not shutil.which("llama-bench") and shutil.which("micromamba") and not PREFIX.exists():
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", PREFIX, *channel, "llama.cpp=*=cpu*"],
            stdout=sys.stderr,
        )
    return shutil.which("llama-bench") or shutil.which(PREFIX / "bin/llama-bench")


def write_model(path: Path, shape: dict[str, int], precision: str) -> None:
    import gguf
    import numpy as np

    width, hidden = shape["channels"], shape["hidden"]
    kv_width = width // shape["heads"] * shape["kv-heads"]
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(1 << 17)
    file.add_embedding_length(width)
    file.add_block_count(shape["layers"])
    file.add_feed_forward_length(hidden)
    file.add_head_count(shape["heads"])
    file.add_head_count_kv(shape["kv-heads"])
    file.add_layer_norm_rms_eps(1e-5)
    file.add_vocab_size(shape["vocab"])
    file.add_tokenizer_model("none")

    matrices = {"token_embd": (shape["vocab"], width)}
    norms = ["output_norm"]
    block = {"attn_q": (width, width), "attn_output": (width, width), "ffn_down": (width, hidden)}
    block |= dict.fromkeys(["attn_k", "attn_v"], (kv_width, width))
    block |= dict.fromkeys(["ffn_gate", "ffn_up"], (hidden, width))
    for layer in range(shape["layers"]):
        matrices |= {f"blk.{layer}.{name}": size for name, size in block.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    kind = gguf.GGMLQuantizationType["BF16" if precision == "bf16" else "F32"]
    for name, size in matrices.items():
        values = 0.02 * np.random.default_rng(0).standard_normal(size, np.float32)
        file.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for name in norms:
        file.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def seconds(benchmark: str, model: Path, prompt: int, tokens: int) -> float:
    """Of each of these tokens after a prompt, or with none those of the prompt."""
    sizes = f"-p 0 -n {tokens} -d {prompt}" if tokens else f"-p {prompt} -n 0"
    threads = os.environ.get("OMP_NUM_THREADS") or os.cpu_count()
    flags = f"{sizes} -t {threads} -r 1 --no-warmup -o json".split()
    run = subprocess.run([benchmark, "-m", model, *flags], stdout=subprocess.PIPE, check=True)
    return float(json.loads(run.stdout)[0]["avg_ns"]) / 1e9 / max(tokens, 1)


def generate(model: str, precision: str, shape: dict[str, int], prompt: int, tokens: int) -> object:
    if not (benchmark := find_benchmark()):
        return "there is no llama-bench"
    if not Path(model).exists():
        write_model(Path(model), shape, precision)
    return [seconds(benchmark, Path(model), prompt, tokens)]


if __name__ == "__main__":
    print(json.dumps(generate(*json.loads(sys.argv[1]))))
