"""A PyTorch run, by the classes of `transformers`, for `test_gpt_cp --reference FILE`.

Every flag but those below is the trainer's: give test_gpt_cp the same. The trainer only turns them
into settings and starting weights; the data, the model and the optimizer are PyTorch's from there.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import weights  # first: it says what to do if a package is missing

# isort: split
import numpy as np
import torch
import transformers
from notes import Problem, printable
from runs import add_trainer_flag
from shards import HEADER_BYTES, MASKED, NOT_PREDICTED, SHARD_16, SHARD_32, STARTS_DOCUMENT
from tensors import Tensors
from weights import Settings

SHARDS = {magic: dtype for magic, _, dtype in (SHARD_16, SHARD_32, MASKED)}
NO_TARGET = -100  # as PyTorch's cross_entropy has it


def starting_point(trainer: str, flags: list[str]) -> tuple[Settings, Tensors, list[Path]]:
    """Returns the settings, the weights and the training files of a run with no step."""
    model_flag = argparse.ArgumentParser(allow_abbrev=False)
    model_flag.add_argument("-e", "--model", default="tiny")
    from_file = Path(model_flag.parse_known_args(flags)[0].model).exists()
    sharp = [] if from_file else ["--init", "sharp"]
    with tempfile.TemporaryDirectory() as name:
        command = [trainer, *sharp, *flags, "-x", "0", "-o", name]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode != 0:
            sys.exit(1)
        files = json.loads(Path(name, "run_settings.json").read_bytes())["train_files"]
        paths = [Path(os.fsdecode(weights.original_bytes(line))) for line in files.split("\n")]
        return *weights.read(weights.newest_checkpoint(Path(name))), paths


def read_sequences(paths: list[Path], s: Settings) -> Any:
    """Returns (sequences, length + 1) tokens, which all have the marks of a masked shard."""
    files_are_documents = s["doc-mask"] == s["file-documents"] == "1" and len(paths) > 1
    arrays, any_masked = [], False
    for path in paths:
        data = path.read_bytes()
        magic = int.from_bytes(data[:4], "little")
        if magic in SHARDS:
            ids = np.frombuffer(data, SHARDS[magic], offset=HEADER_BYTES)
        elif path.name.lower().endswith(".bin"):
            ids = np.frombuffer(data, "<u2")
        else:
            text = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            ids = np.frombuffer(text, np.uint8)
        marked = ids.astype(np.uint32)
        if magic == MASKED[0]:
            any_masked = True
        else:
            marked[marked == int(s["eot"])] |= STARTS_DOCUMENT
        is_text = ids.dtype == np.uint8
        if files_are_documents and is_text and len(ids) and ids[0] != int(s["eot"]):
            marked[0] |= STARTS_DOCUMENT | NOT_PREDICTED
        arrays.append(marked)
    length = int(s["seq-len"])
    if any_masked:  # a last short sequence is padded, and otherwise it is dropped
        arrays.append(np.full(length - 1, NOT_PREDICTED, np.uint32))
    return np.lib.stride_tricks.sliding_window_view(np.concatenate(arrays), length + 1)[::length]


def hash64(seed: int, value: int) -> int:
    x = (seed + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def sequence_of(n: int, sequences: int, s: Settings) -> int:
    """Which of the data's sequences is the run's n-th, as llmc/run/loader.c shuffles them."""
    key, sequence = hash64(int(s["seed"]), n // sequences), n % sequences
    half = 1 << max(1, ((sequences - 1).bit_length() + 1) // 2)
    while s["shuffle"] == "1":
        left, right = divmod(sequence, half)
        for turn in range(8):
            left, right = right, left ^ hash64(hash64(key, turn), right) % half
        sequence = left * half + right
        if sequence < sequences:
            break
    return sequence


def learning_rate(step: int, steps: int, s: Settings) -> float:
    warmup, peak = int(s["warmup"]), float(s["lr"])
    if step < warmup:
        return peak * (step + 1) / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    decayed = {
        "cosine": (1 - math.cos(math.pi * progress)) / 2,
        "linear": progress,
        "constant": 0,
        "wsd": math.sqrt(max(0, 5 * step / steps - 4)),
    }[s["schedule"]]
    return peak * (1 - decayed * (1 - float(s["final-lr-frac"])))


def use_float64_angles(rotary: Any, s: Settings) -> None:
    """The stock fp32 angles alone would put gradients off by more than the tolerance at 4K."""
    pairs = len(rotary.inv_freq)
    plain = float(s["rope-theta"]) ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    kept = ((plain * int(s["rope-length"]) / (2 * math.pi) - 1) / 3).clamp(0, 1)
    if s["rope-scaling"] == "yarn":
        turns = torch.tensor([float(s["yarn-beta-fast"]), float(s["yarn-beta-slow"])]).double()
        limits = (int(s["rope-length"]) / (2 * math.pi * turns)).log() * pairs
        low, high = (limits / math.log(float(s["rope-theta"]))).tolist()
        if s["yarn-truncate"] == "1":
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        kept = 1 - ((torch.arange(pairs).double() - low) / (high - low or 1e-3)).clamp(0, 1)
    frequencies = plain * (kept + (1 - kept) / float(s["rope-factor"]))
    torch.testing.assert_close(frequencies.float(), rotary.inv_freq, rtol=1e-5, atol=0)

    def forward(x: Any, position_ids: Any) -> tuple[Any, Any]:
        angles = position_ids[..., None] * frequencies.repeat(2).to(x.device)
        scale = rotary.attention_scaling
        return (scale * angles.cos()).to(x.dtype), (scale * angles.sin()).to(x.dtype)

    rotary.forward = forward


def attention_mask(starts_document: Any, s: Settings) -> Any:
    """None where the model's own masks are the right ones. GPT-2 has no window of its own."""
    letters = weights.layer_letters(s)
    if s["doc-mask"] == "0" and ("S" not in letters or s["arch"] != "gpt2"):
        return None
    index = torch.arange(len(starts_document), device=starts_document.device)
    distance = index[:, None] - index
    seen = distance >= 0
    if s["doc-mask"] == "1":
        document = starts_document.cumsum(0)
        seen &= document[:, None] == document
    if "S" not in letters:
        return seen[None, None]
    near = seen & (distance < int(s["window"]))
    if set(letters) == {"S"}:
        return near[None, None]
    return {"full_attention": seen[None, None], "sliding_attention": near[None, None]}


def position_ids(starts_document: Any, s: Settings) -> Any:
    index = torch.arange(len(starts_document), device=starts_document.device)
    if s["doc-mask"] == s["doc-positions"] == "1":
        return index - (index * starts_document).cummax(0).values
    return index


def build_model(s: Settings, tensors: Tensors) -> Any:
    gets_its_mask = s["arch"] == "gpt2" and set(weights.layer_letters(s)) == {"S"}
    config = weights.to_config(s | {"window": "0"} if gets_its_mask else s)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    state, parameters = weights.to_transformers(s, tensors), dict(model.named_parameters())
    assert state.keys() == parameters.keys()
    for name, parameter in parameters.items():
        parameter.data = state[name].clone()
    if s["arch"] != "gpt2":
        use_float64_angles(model.model.rotary_emb, s)
    return model.eval()  # without dropout


def batch_of(step: int, sequences: Any, s: Settings) -> Any:
    """That step's sequences, with their marks."""
    batch = int(s["tokens-per-step"]) // int(s["seq-len"])
    order = [sequence_of(step * batch + i, len(sequences), s) for i in range(batch)]
    return torch.tensor(sequences[order].astype(np.int64))


def split_marks(marked: Any) -> tuple[Any, Any, Any]:
    """Returns the inputs, their targets, and which of the inputs start a document."""
    tokens = marked % STARTS_DOCUMENT
    targets = tokens.masked_fill(marked >= NOT_PREDICTED, NO_TARGET)
    starts_document = (marked & STARTS_DOCUMENT) > 0
    return tokens[..., :-1], targets[..., 1:], starts_document[..., :-1]


def summed_loss(model: Any, marked: Any, s: Settings) -> Any:
    inputs, targets, starts_document = split_marks(marked)
    logits = model(
        inputs[None],
        attention_mask=attention_mask(starts_document, s),
        position_ids=position_ids(starts_document, s)[None],
        use_cache=False,
    ).logits[0]
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none").double().sum()


def run(
    s: Settings, start: Tensors, sequences: Any, steps: int, device: str
) -> tuple[Settings, Tensors]:
    model = build_model(s, start).to(device)
    named = dict(model.named_parameters())
    matrices = [p for p in named.values() if p.ndim == 2]
    vectors = [p for p in named.values() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": float(s["weight-decay"])}, {"params": vectors}]
    optimizer = torch.optim.AdamW(
        groups, betas=(float(s["beta1"]), float(s["beta2"])), weight_decay=0
    )
    found, weights_hash = {"precision": "fp32", "steps": str(steps)}, 0
    for tensor in start.values():
        weights_hash = weights.crc(tensor, weights_hash)

    for step in range(steps):
        optimizer.zero_grad()
        marked = batch_of(step, sequences, s)
        targets, total = int((marked[:, 1:] < NOT_PREDICTED).sum()), 0.0
        if targets == 0:
            raise Problem(f"step {step + 1} has no targets, and so no gradients; use a larger -d")
        for sequence in marked.to(device):
            loss = summed_loss(model, sequence, s) / targets
            loss.backward()
            total += loss.item()
        if step == 0:
            gradients = {name: p.grad.cpu().clone() for name, p in named.items()}
            result = dict(weights.from_transformers(s, gradients))
            batch_hash = weights.crc((marked & ~STARTS_DOCUMENT).int(), 0)
            found |= {"weights_hash": str(weights_hash), "batch_hash": str(batch_hash)}
        norm = math.sqrt(sum(p.grad.double().square().sum().item() for p in named.values()))
        found["loss" if step == 0 else f"loss.{step + 1}"] = repr(total)
        found[f"norm.{step + 1}"] = repr(norm)
        print(f"step {step + 1}/{steps} | loss {total:.6f} | norm {norm:.4f}", flush=True)
        torch.nn.utils.clip_grad_norm_(named.values(), float(s["clip"]) or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, steps, s)
        optimizer.step()
    if steps > 1:
        updated = weights.from_transformers(s, {k: p.cpu() for k, p in named.items()})
        result |= {f"updated.{name}": tensor for name, tensor in updated.items()}
    return s | found, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dump-grads", required=True, type=Path, metavar="FILE")
    parser.add_argument("-x", "--steps", type=int, default=1, help="of AdamW [1]")
    parser.add_argument("-u", "--warmup", type=int, help="steps [as in the trainer]")
    parser.add_argument("--device", default="cpu", help="PyTorch's [cpu]")
    add_trainer_flag(parser)
    args, flags = parser.parse_known_args()
    if args.steps < 1:
        raise Problem("it needs -x 1 or more")
    if args.dump_grads.exists() and args.dump_grads.stat().st_size > 0:
        try:
            content = weights.read_settings(args.dump_grads).get("gpt_cp_content")
        except Problem:
            content = None
        if content != "gradients":
            raise Problem(f"{args.dump_grads} is there already, and is not a gradient file")
    settings, start, paths = starting_point(args.trainer, flags)
    # Only this default depends on the number of steps, which was 0 for the trainer.
    default_warmup = min(args.steps // 5, 1000)
    settings["warmup"] = str(default_warmup if args.warmup is None else args.warmup)
    results = run(settings, start, read_sequences(paths, settings), args.steps, args.device)
    weights.write(args.dump_grads, "gradients", *results)


if __name__ == "__main__":
    try:
        main()
    except (Problem, OSError) as problem:
        sys.exit(f"error: {printable(problem)}")
