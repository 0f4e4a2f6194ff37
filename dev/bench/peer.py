"""PyTorch's side of bench.py. It takes a job as JSON, and prints the result as JSON."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def fastest(work: Callable[[], object], device: str, at_least: int = 1) -> float:
    times: list[float] = []
    while len(times) < at_least or sum(times) < 2:
        start = time.perf_counter()
        work()
        getattr(torch, device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def attention(device: str, precision: str, shape: list[int], backend: str) -> list[float]:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    *inputs, dout = torch.randn((4, 1, *shape), dtype=dtype, device=device).transpose(2, 3)
    q, k, v = (x.detach().requires_grad_() for x in inputs)
    outputs: list[Any] = []

    def forward() -> None:
        outputs[:] = [torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)]

    torch.autograd.grad(2 * q, q, dout)  # the first call imports modules for seconds
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return [
            fastest(forward, device),
            fastest(lambda: torch.autograd.grad(outputs, (q, k, v), dout, True), device),
        ]


def llama_config(shape: dict[str, int], tokens: int) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(
        vocab_size=shape["vocab"],
        hidden_size=shape["channels"],
        intermediate_size=shape["hidden"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv-heads"],
        max_position_embeddings=tokens,
        tie_word_embeddings=True,
    )


def starcoder2_config(shape: list[int], tokens: int) -> Any:
    from transformers import Starcoder2Config

    layers, channels, heads, vocab = shape
    return Starcoder2Config(
        vocab_size=vocab,
        hidden_size=channels,
        intermediate_size=4 * channels,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        max_position_embeddings=tokens,
        bos_token_id=0,
        eos_token_id=0,
    )


def generate(
    device: str, precision: str, shape: dict[str, int], prompt: int, tokens: int
) -> list[float]:
    """The seconds of each of these tokens after a made-up cache, or with none those of a prompt."""
    from transformers import AutoModelForCausalLM, DynamicCache

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    torch.set_grad_enabled(False)
    config = llama_config(shape, prompt + tokens)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    ids = torch.randint(97, 123, (1, prompt), device=device)
    model(ids[:, :8])  # as above
    if tokens == 0:
        return [fastest(lambda: model(ids, logits_to_keep=1), device), 0]

    cache = DynamicCache(config=config)
    size = 1, shape["kv-heads"], prompt, config.head_dim
    for layer in range(shape["layers"]):
        keys, values = (torch.full(size, 0.01, dtype=dtype, device=device) for _ in "kv")
        cache.update(keys, values, layer)
    token = model(ids[:, :1], cache=cache).logits.argmax(-1)
    start = time.perf_counter()
    for _ in range(tokens):
        token = model(token, cache=cache).logits.argmax(-1)
    token.item()
    return [(time.perf_counter() - start) / tokens, 0]


def step(
    device: str, precision: str, shape: Any, tokens: int, steps: int, compiled: bool
) -> list[float]:
    """AdamW on a Llama, or on Starcoder2 as the trainer's default model. bf16 is by autocast."""
    from transformers import AutoModelForCausalLM

    is_llama = isinstance(shape, dict)
    config = llama_config(shape, tokens) if is_llama else starcoder2_config(shape, tokens)
    config.use_cache = False
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), fused=True)
    sequence = torch.randint(97, 123, (tokens + 1,), device=device)

    def loss_of(sequence: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            logits = model(sequence[None, :-1]).logits[0]
            return torch.nn.functional.cross_entropy(logits, sequence[1:])

    loss_of(sequence[:64]).backward()  # as above

    # A layer at a time: compiled whole, transformers builds a dense mask of T x T.
    for layer in model.model.layers if compiled else []:
        layer.compile()

    def one_step() -> None:
        loss_of(sequence).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    seconds = fastest(one_step, device, steps + compiled)
    return [seconds, torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else 0]


if __name__ == "__main__":
    kind, *arguments = json.loads(sys.argv[1])
    try:
        jobs: dict[str, Any] = {"attention": attention, "step": step, "generate": generate}
        print(json.dumps(jobs[kind](*arguments)))
    except RuntimeError as error:
        print(json.dumps(str(error).strip().splitlines()[0]))
