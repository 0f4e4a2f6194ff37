"""Ring Attention in PyTorch, forward and backward, on a case from `dev/check.py write --attention`.

    torchrun --standalone --nproc-per-node 4 dev/lessons/ring.py CASE RESULTS [--bf16]

A tensor is (tokens, heads, head size), with the sequences one after the other. In an einsum, q is a
query, k a key, h a KV head, and g one of the query heads that share it.
"""

import argparse
import math
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

parser = argparse.ArgumentParser()
parser.add_argument("case")
parser.add_argument("results")
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
dtype = torch.bfloat16 if args.bf16 else torch.float32
with safe_open(f"{args.case}/batch.safetensors", "pt") as file:
    case = {name: file.get_tensor(name) for name in ("q", "k", "v", "dout", "cu_seqlens")}
    window = int(file.metadata()["window"]) or math.inf
sequences, length, kv_heads, head_size = case["k"].shape
tokens_of = torch.arange(sequences * length).tensor_split(ranks)  # contiguous shards
scale = 1 / math.sqrt(head_size)


def pass_on(block: Any, step: int) -> Any:
    """Sends this step's block to the next rank, and returns the next step's from the one before."""
    if ranks == 1:
        return block
    received = block.new_empty(len(tokens_of[(rank - step - 1) % ranks]), *block.shape[1:])
    sending = dist.isend(block, (rank + 1) % ranks)
    dist.recv(received, (rank - 1) % ranks)
    sending.wait()
    return received


def scores_of(q: Any, k: Any, step: int) -> Any:
    """The mask compares positions in the whole batch. The softmax is in fp32 for any dtype."""
    queries, keys = tokens_of[rank][:, None], tokens_of[(rank - step) % ranks]
    documents = [torch.bucketize(x, case["cu_seqlens"], right=True) for x in (queries, keys)]
    is_seen = (keys <= queries) & (queries - keys < window) & (documents[0] == documents[1])
    scores = torch.einsum("qhgd,khd->qhgk", q, k).float() * scale
    return scores.masked_fill(~is_seen[:, None, None], -math.inf)


def forward(q: Any, kv: Any) -> tuple[Any, Any]:
    out, lse = torch.zeros(q.shape), torch.full((*q.shape[:3], 1), -math.inf)
    for step in range(ranks):  # the rank's own block is first, so lse is finite from then on
        k, v = kv.unbind(1)
        scores = scores_of(q, k, step)
        merged = torch.logaddexp(lse, scores.logsumexp(-1, keepdim=True))
        p = (scores - merged).exp()
        out = out * (lse - merged).exp() + torch.einsum("qhgk,khd->qhgd", p.to(dtype), v)
        lse = merged
        kv = pass_on(kv, step)
    return out.to(dtype), lse


def backward(dout: Any, q: Any, kv: Any, out: Any, lse: Any) -> tuple[Any, Any]:
    delta = (dout.float() * out).sum(-1, keepdim=True)
    dq, dkv = torch.zeros(q.shape), torch.zeros(kv.shape)
    for step in range(ranks):
        k, v = kv.unbind(1)
        p = (scores_of(q, k, step) - lse).exp()
        dp = torch.einsum("qhgd,khd->qhgk", dout, v)
        ds = (p * (dp - delta) * scale).to(dtype)
        dq += torch.einsum("qhgk,khd->qhgd", ds, k)
        dkv[:, 0] += torch.einsum("qhgk,qhgd->khd", ds, q)
        dkv[:, 1] += torch.einsum("qhgk,qhgd->khd", p.to(dtype), dout)
        kv = pass_on(kv, step)
        dkv = pass_on(dkv, step)  # it travels with its block, and the last step brings it home
    return dq.to(dtype), dkv.to(dtype)


mine = {x: case[x].flatten(0, 1)[tokens_of[rank]].to(dtype) for x in ("q", "k", "v", "dout")}
q, dout = (mine[x].unflatten(1, (kv_heads, -1)) for x in ("q", "dout"))
kv = torch.stack([mine["k"], mine["v"]], 1)
out, lse = forward(q, kv)
dq, dkv = backward(dout, q, kv, out, lse)

# Each rank puts its tokens into a tensor of zeros, so the sum over the ranks is the whole result.
results = {"out": out.flatten(1, 2), "lse": lse.flatten(1), "dq": dq.flatten(1, 2)}
results |= {"dk": dkv[:, 0], "dv": dkv[:, 1]}
for name, shard in results.items():
    whole = shard.new_zeros(sequences * length, *shard.shape[1:])
    whole[tokens_of[rank]] = shard
    dist.all_reduce(whole)
    results[name] = whole.unflatten(0, (sequences, length))
if rank == 0:
    save_file(results, args.results)
dist.destroy_process_group()
