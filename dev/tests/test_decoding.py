"""The KV cache: its logits, its size, what a token sends, and what happens when it is full."""

import json
import re
import subprocess

import pytest
from harness import QUICK, SMALL, build, checkpoint, launch, sample_text, train, words_of
from test_inference import samples, trained

DECODED = (
    "--channels 48 --heads 6 --kv-heads 2 --layers 3 --init sharp --layer-pattern SNL --window 9 "
    "--prompt 'The kettle is on.'"
)
DECODING_LAYOUTS = [
    (1, ""),
    (3, "--cp 3"),
    (4, "--cp 2 --cp-layout striped -z 3"),  # with DP
    (4, "--cp 4 --cp-scheme ulysses"),  # the heads do not divide, and ranks share KV heads
    (4, "--cp 2 --cp-scheme megatron --tp 2 --sp"),
    (6, "--cp 6 --cp-scheme balanced --ulysses 3"),
    (2, "--cp 2 --cp-layout contiguous --offload all"),
]


def compare_logits(*flags, ranks=1, precision="fp32"):
    out = launch(build(precision) / "dev/tests/decode", *flags, ranks=ranks).passes().out
    return re.search(r"at most \S+", out)[0]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("arch", ["gpt", "llama", "qwen3"])
@pytest.mark.parametrize("ranks, layout", DECODING_LAYOUTS)
def test_cached_logits(note, ranks, layout, arch):
    note(compare_logits(DECODED, "-g 30 --arch", arch, layout, ranks=ranks))


def test_cached_logits_in_other_cases(tmp):
    compare_logits(DECODED, "-g 30 --cp 2", ranks=2, precision="bf16")
    compare_logits(SMALL, "--init sharp --prompt a -g 9 --cp 5", ranks=5)  # ranks with no key
    compare_logits("--init sharp -g 4 -t 4K --cp 2 --prompt-file", sample_text(tmp, 3001), ranks=2)

    # With four ids, new tokens often start a document.
    (tmp / "prompt.bin").write_bytes(b"\1\0\2\0\0\0\3\0")
    documents = "--arch gpt2 --vocab 4 --doc-mask --eot 0 --temperature 9 --prompt-file"
    compare_logits(SMALL, "--init sharp -g 40 --cp 3", documents, tmp / "prompt.bin", ranks=3)


def cache_kib(*flags, ranks):
    out = train("--heads 4 -t 8K -g 8000 --stop-token 0 --prompt a", *flags, ranks=ranks).out
    size, unit = re.search(r"\ncache +(\S+) (\w+)", out).groups()
    return float(size) * {"KiB": 1, "MiB": 1024}[unit]


@pytest.mark.parametrize("scheme", ["ring", "ulysses", "megatron", "balanced"])
def test_a_rank_has_its_share_of_the_cache(scheme):
    whole = 8001 * 2 * 256 * 4 / 1024  # tokens, layers, columns of K and V, bytes
    assert cache_kib("--cp 4 --cp-scheme", scheme, ranks=4) == pytest.approx(whole / 4, rel=0.01)


def test_what_a_token_sends_does_not_grow_with_the_prompt(tmp):
    def sent(prompt, tokens):
        flags = (
            SMALL,
            "--cp 2 -z 0 -r 0 -t 4K -g",
            tokens,
            "--prompt-file",
            sample_text(tmp, prompt),
        )
        train(*flags, "--trace", tmp / "trace", ranks=2).succeeds()
        events = json.loads((tmp / "trace").read_text())
        return sum(e["args"].get("bytes", 0) for e in events if e["ph"] == "X" and e["pid"] == 1)

    ten_tokens = 10 * 2 * 2 * (16 + 8) * 4  # layers, heads, a partial result, bytes
    assert sent(40, 12) - sent(40, 2) == sent(4000, 12) - sent(4000, 2) == ten_tokens


def test_sampling_changes_no_bit_of_the_weights(tmp):
    flags = "-i", sample_text(tmp), SMALL, "--layers 3 -t 50 -x 3 --cp 2 --offload all -o"
    for name, more in (("plain", ""), ("sampled", "-s 1 -g 70")):
        train(*flags, tmp / name, more, ranks=2, precision="bf16").succeeds()
    plain, sampled = (checkpoint(tmp / name, 3).read_bytes() for name in ("plain", "sampled"))
    tensors = len(plain) - 8 - int.from_bytes(plain[:8], "little")
    assert plain[-tensors:] == sampled[-tensors:]


def test_a_full_cache_starts_again_from_its_last_half(tmp):
    model = trained(tmp, "-t 20 -b 8 -x 60 -l 1e-2")

    def continued(prompt, tokens):
        flags = ["--prompt", prompt], "--temperature 0 -t 20 -g", tokens, "-o", tmp / "sample"
        train(*model, *flags).succeeds()
        return prompt + samples(tmp / "sample")[0]["sample"]

    text = continued("The kettle", 40)
    assert continued(text[11:21], 11) == text[11:32]


def test_a_cache_that_does_not_fit_is_an_error_before_any_step(tmp):
    flags = "-i", sample_text(tmp, 1 << 17), "--layers 24 -t 64K -s 1 -g 64K --gpu-memory 1 -o none"
    result = train(*flags, "--cp 1 -z 0 -r 2").rejects("KV cache for a sample's 65536 tokens")
    assert "step " not in result.out


def test_text_is_printed_as_it_is_generated():
    """The sample would take hours."""
    command = words_of(build("fp32") / "train_gpt_cp", SMALL, "--prompt start -t 64 -g 16M")
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=QUICK) as process:
        try:
            while process.stdout.readline() not in (b"---\n", b""):
                pass
            assert process.stdout.read(100).startswith(b"start") and process.poll() is None
        finally:
            process.kill()


def test_a_character_that_spans_tokens_is_printed_whole(tmp):
    (tmp / "text").write_text("é日本😀 " * 300)
    flags = "-t 26 -b 8 -x 100 -l 1e-2 --prompt é --temperature 0 -g 24"
    assert (
        "\n---\né日本😀 é日本😀 \n---\n" in train("-i", tmp / "text", SMALL, flags).succeeds().out
    )
