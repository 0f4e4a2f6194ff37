"""A case of dev/check.py for a whole model. The reference is transformers' model in float64."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import convert
import numpy as np
import reference
import torch
import transformers
import weights
from attention_case import attention, draw_positions
from judge import BATCH, REFERENCE
from notes import Problem
from reference import NO_TARGET
from runs import count_or_zero
from shards import SHARD_32, ShardWriter
from tensors import write_safetensors
from weights import Settings

Batch = dict[str, Any]  # input_ids, targets and position_ids, each (sequences, length)


def draw_batch(s: Settings) -> Batch:
    """The first quarter of each document has no targets, as a prompt has none. The ranks then have
    different numbers of targets, so a loss that averages each rank's own mean comes out wrong."""
    length = int(s["seq-len"])
    sequences = int(s["tokens-per-step"]) // length
    torch.manual_seed(int(s["seed"]))
    input_ids = torch.randint(int(s["vocab"]), (sequences, length))
    positions = draw_positions(sequences, length, 4 if s["doc-mask"] == "1" else 1)
    documents = (positions == 0).flatten().cumsum(0).view_as(positions)
    lengths = documents.flatten().bincount()[documents]
    has_target = (positions >= lengths // 4) & (positions < lengths - 1)
    targets = input_ids.roll(-1, 1).where(has_target, NO_TARGET)
    return {"input_ids": input_ids, "targets": targets, "position_ids": positions}


def read_batch(s: Settings, paths: list[Path]) -> Batch:
    """The batch of the trainer's first step."""
    marked = reference.batch_of(0, reference.read_sequences(paths, s), s)
    input_ids, targets, starts_document = reference.split_marks(marked)
    positions = torch.stack([reference.position_ids(row, s) for row in starts_document])
    return {"input_ids": input_ids, "targets": targets, "position_ids": positions}


def settle(trainer: str, flags: list[str], scratch: Path) -> tuple[Settings, Any, Batch]:
    """The trainer turns the flags into settings and sharp weights. For that it needs some data."""
    peek = argparse.ArgumentParser(allow_abbrev=False, add_help=False, exit_on_error=False)
    peek.add_argument("-i", "--train", nargs="+")
    peek.add_argument("-e", "--model")
    peek.add_argument("-t", "--seq-len", type=count_or_zero, default=1024)
    try:
        given = peek.parse_known_args(flags)[0]
    except argparse.ArgumentError as error:
        raise Problem(error) from error
    if not given.model:  # most implementations have Llama, and a later --arch overrides this
        flags = ["--arch", "llama", *flags]
    if not given.train:
        writer = ShardWriter(scratch / "zeros", 1 << 31, 0)
        writer.write(np.zeros(min(given.seq_len, 1 << 30) + 1, np.uint8), SHARD_32)
        writer.close()
        flags = ["-i", str(scratch / "zeros_000000.bin"), "-t", str(given.seq_len), *flags]

    s, tensors, paths = reference.starting_point(trainer, flags)
    if s["doc-mask"] == "1" and s["doc-positions"] == "0":
        raise Problem("a case marks its documents by position_ids, so leave out --doc-positions 0")
    batch = read_batch(s, paths) if given.train else draw_batch(s)
    return s, tensors, batch


def use_reference_attention(model: Any, s: Settings, positions: Any) -> None:
    """Replaces the attention of transformers, whose masks would take T x T memory."""
    letters = weights.layer_letters(s)

    def forward(module: Any, *inputs: Any, **_: Any) -> tuple[Any, None]:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in inputs[:3])
        window = int(s["window"]) if letters[module.layer_idx] == "S" else 0
        out, _lse = attention(q, k, v, positions.flatten(), window)
        return out.unflatten(0, positions.shape), None

    transformers.AttentionInterface.register("reference", forward)
    model.set_attn_implementation("reference")


def reference_results(folder: Path, s: Settings, batch: Batch, args: argparse.Namespace) -> Any:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    model.to(args.device).eval()
    if args.float64_angles and s["arch"] != "gpt2":
        reference.use_float64_angles(model.model.rotary_emb, s)
    input_ids, targets, positions = (x.to(args.device) for x in batch.values())
    use_reference_attention(model, s, positions)
    logits = model(input_ids, position_ids=positions, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    results = {name: parameter.grad for name, parameter in model.named_parameters()}
    results["loss"] = loss.detach()
    return {name: x.float().cpu() for name, x in results.items()}


def write(folder: Path, args: argparse.Namespace, flags: list[str]) -> str:
    """Returns what the user has to do with the case."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        s, tensors, batch = settle(args.trainer, flags, scratch)
        targets = int((batch["targets"] != NO_TARGET).sum())
        if targets == 0:
            raise Problem("the batch has no targets, and so no gradients; use a larger -t or -b")

        # The weights are exact in bf16, so one case serves both dtypes.
        rounded = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        with contextlib.redirect_stdout(io.StringIO()):  # these two name the scratch files
            weights.write(scratch / "weights", "weights", s, rounded)
            convert.export_model(scratch / "weights", folder / "model", None, "float32")
    write_safetensors(folder / BATCH, batch, {})

    results = reference_results(folder / "model", s, batch, args)
    write_safetensors(folder / REFERENCE, results, {"case": "model", "tokens": str(targets)})
    return (
        f"model/ is a Hugging Face folder, and {BATCH} has input_ids, targets and position_ids as "
        f"{tuple(batch['targets'].shape)}.\n"
        f"A document starts at each position 0. The loss is the mean over the {targets} targets "
        "that are not -100.\n"
        "Save each gradient in a safetensors file, by its name in named_parameters()."
    )
