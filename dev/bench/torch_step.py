"""The peer of step.py: AdamW steps of the same model in transformers, with SDPA attention.

Usage: torch_step.py TEXT DEVICE PRECISION TOKENS STEPS LAYERS CHANNELS HEADS VOCAB
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import Starcoder2Config, Starcoder2ForCausalLM


def main() -> None:
    text, device, precision = sys.argv[1:4]
    length, steps, layers, channels, heads, vocab = map(int, sys.argv[4:])
    config = Starcoder2Config(
        vocab_size=vocab,
        hidden_size=channels,
        intermediate_size=4 * channels,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        max_position_embeddings=length,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
        attn_implementation="sdpa",
    )
    model = Starcoder2ForCausalLM(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0)
    tokens = torch.tensor(list(Path(text).read_bytes()[: length + 1]), device=device)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = torch.nn.functional.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    gpu_bytes = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    print(json.dumps({"seconds": seconds, "gpu_bytes": gpu_bytes}))


if __name__ == "__main__":
    main()
