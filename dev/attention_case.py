"""A case of dev/check.py for attention alone, and the float64 attention that is its reference."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from judge import BATCH, REFERENCE
from notes import Problem
from runs import count_or_zero
from tensors import write_safetensors

MOST_SCORES = 1 << 21  # in a chunk, unless that would be very few queries


def add_flags(parser: argparse.ArgumentParser) -> None:
    def add(*names: str, default: int | None, text: str) -> None:
        parser.add_argument(*names, type=count_or_zero, default=default, metavar="N", help=text)

    add("-b", "--batch", default=1, text="sequences [1]")
    add("-t", "--seq-len", default=1024, text="tokens in each sequence [1024]")
    add("--heads", default=8, text="query heads [8]")
    add("--kv-heads", default=None, text="key and value heads [--heads]")
    add("--head-size", default=64, text="the width of a head [64]")
    add("--window", default=0, text="a token sees itself and N-1 before it; 0 is none [0]")
    add("--seed", default=42, text="for the inputs and the documents [42]")
    documents = "each sequence has four documents, and a token attends only to its own"
    parser.add_argument("--doc-mask", action="store_true", help=documents)


def draw_positions(batch: int, length: int, documents: int) -> Any:
    """Returns (batch, length): each token's position in its document. The lengths are random."""
    starts = torch.zeros(batch, length, dtype=torch.int64)
    for row in starts:
        chosen = 1 + torch.randperm(length - 1)[: documents - 1]
        row[chosen] = chosen
    return torch.arange(length) - starts.cummax(1).values


def scores_of(q: Any, k: Any, is_seen: Any) -> Any:
    """In an einsum, h is a KV head, and g one of the query heads that share it."""
    q = q.unflatten(1, (k.shape[1], -1)) / math.sqrt(q.shape[-1])
    return torch.einsum("qhgd,khd->hgqk", q, k).masked_fill(~is_seen, -math.inf)


def output_of(scores: Any, v: Any) -> Any:
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)


def chunks(first_key: Any, heads: int) -> Iterator[tuple[slice, slice, Any]]:
    """Gives a few queries at a time, with all the keys that they see, and their mask."""
    index = torch.arange(len(first_key), device=first_key.device)
    most_keys = int((index - first_key).max()) + 1
    size = min(max(MOST_SCORES // (heads * most_keys), 32), 256)
    for begin in range(0, len(index), size):
        rows = slice(begin, begin + size)
        keys = slice(int(first_key[begin]), begin + size)
        is_seen = (index[keys] >= first_key[rows, None]) & (index[keys] <= index[rows, None])
        yield rows, keys, is_seen


class ChunkedAttention(torch.autograd.Function):  # type: ignore[misc]
    """Autograd runs on one chunk at a time, so any length fits, and nothing has to be merged."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, first_key: Any) -> tuple[Any, Any]:
        ctx.save_for_backward(q, k, v, first_key)
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2])
        for rows, keys, is_seen in chunks(first_key, q.shape[1]):
            scores = scores_of(q[rows], k[keys], is_seen)
            out[rows] = output_of(scores, v[keys])
            lse[rows] = scores.logsumexp(-1).flatten(0, 1).T
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Any, _dlse: Any) -> tuple[Any, Any, Any, None]:
        q, k, v, first_key = ctx.saved_tensors
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for rows, keys, is_seen in chunks(first_key, q.shape[1]):
            its_q, its_k, its_v = (x.detach().requires_grad_() for x in (q[rows], k[keys], v[keys]))
            with torch.enable_grad():
                output_of(scores_of(its_q, its_k, is_seen), its_v).backward(dout[rows])
            dq[rows] = its_q.grad
            dk[keys] += its_k.grad
            dv[keys] += its_v.grad
        return dq, dk, dv, None


def attention(q: Any, k: Any, v: Any, positions: Any, window: int) -> Any:
    """Takes (tokens, heads, head size), and returns the output and the log-sum-exp."""
    reach = positions.clamp(max=window - 1) if window else positions
    first_key = torch.arange(len(q), device=q.device) - reach
    return ChunkedAttention.apply(q, k, v, first_key)


def reference_results(batch: dict[str, Any], positions: Any, window: int, device: str) -> Any:
    inputs = {name: batch[name].to(device, torch.float64).requires_grad_() for name in "qkv"}
    q, k, v = (x.flatten(0, 1) for x in inputs.values())
    out, lse = attention(q, k, v, positions.flatten().to(device), window)
    out.backward(batch["dout"].flatten(0, 1).to(out))
    results = {"out": out.unflatten(0, positions.shape), "lse": lse.unflatten(0, positions.shape)}
    results |= {f"d{name}": x.grad for name, x in inputs.items()}
    return {name: x.detach().float().cpu() for name, x in results.items()}


def write(folder: Path, args: argparse.Namespace) -> str:
    """Returns what the user has to do with the case."""
    kv_heads = args.heads if args.kv_heads is None else args.kv_heads
    if min(args.batch, args.seq_len, args.heads, kv_heads, args.head_size) < 1:
        raise Problem("-b, -t, --heads, --kv-heads and --head-size must be at least 1")
    if args.heads % kv_heads:
        raise Problem(f"--kv-heads {kv_heads} must divide --heads {args.heads}")
    if args.batch * args.seq_len > 1 << 30:
        raise Problem("a case has at most 2^30 tokens, which is -b x -t")

    # The scores have a deviation of 1. The inputs are exact in bf16, so they serve any precision.
    torch.manual_seed(args.seed % 2**64)
    heads = {"q": args.heads, "k": kv_heads, "v": kv_heads, "dout": args.heads}
    batch = {
        name: torch.randn(args.batch, args.seq_len, n, args.head_size).bfloat16().float()
        for name, n in heads.items()
    }
    positions = draw_positions(args.batch, args.seq_len, 4 if args.doc_mask else 1)
    starts = (positions.flatten() == 0).nonzero().flatten().tolist()
    batch["cu_seqlens"] = torch.tensor([*starts, positions.numel()], dtype=torch.int32)
    write_safetensors(folder / BATCH, batch, {"window": str(args.window)})

    results = reference_results(batch, positions, args.window, args.device)
    about = {"case": "attention", "tokens": str(positions.numel())}
    write_safetensors(folder / REFERENCE, results, about)
    window = f", and at most {args.window - 1} tokens before itself" if args.window else ""
    return (
        f"{BATCH} has q and dout as {tuple(batch['q'].shape)}, k and v as "
        f"{tuple(batch['k'].shape)}, and cu_seqlens.\n"
        f"Attention is causal: a token sees its own document{window}.\n"
        "Save out, lse, dq, dk and dv in a safetensors file."
    )
