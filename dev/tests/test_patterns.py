"""Local and global layers in one model: gradients, what they send and count, and their flags."""

import itertools
import re

import pytest
from harness import SMALL, check, checkpoint, read_log, read_safetensors, sample_text, train
from test_gradients import MESHES, MODEL, SCHEMES
from test_plan import plans

# At 173 tokens, these windows leave out all but one step of a ring, some steps, and none.
PATTERNS = [
    "--layer-pattern SNL --window 9",
    "--layer-pattern LS --window 40 --doc-mask --arch gpt2",
    "--layer-pattern NS --window 1 --arch llama",
    "--layer-pattern SSN --window 150 --doc-mask --arch qwen3",
    "--layer-pattern SL --window 3",
]
MEMORY = ["-r 0", "-r 1", "--offload activations", "-r 2"]


def matrix():
    """Every scheme on every mesh. The patterns and the ways to save memory take turns."""
    for i, (scheme, (ranks, mesh)) in enumerate(itertools.product(SCHEMES, MESHES)):
        yield ranks, f"{mesh} {scheme} {PATTERNS[i % 5]} {MEMORY[i // 3 % 4]}"
    yield 1, "--layer-pattern N"
    yield 4, f"--cp 4 --cp-scheme megatron --offload all {PATTERNS[0]} -x 3"
    yield 8, f"--cp 8 --ulysses 2 {PATTERNS[0]}"
    yield 8, f"--cp 4 --ulysses 2 --tp 2 --sp --cp-scheme balanced {PATTERNS[3]}"


@pytest.mark.sweep(7)
@pytest.mark.parametrize("ranks, flags", list(matrix()))
def test_gradients(ranks, flags):
    check(MODEL, "--layers 3 -t 173 -b 2", flags, ranks=ranks).passes()


@pytest.mark.parametrize(
    "scheme, blocks",
    [
        ("--cp-layout contiguous", 1),
        ("--cp-scheme ring --cp-layout zigzag", 2),
        ("--cp-layout striped", 3),
        ("--cp-scheme megatron", 2),
    ],
)
def test_a_local_layer_sends_and_computes_only_the_blocks_that_it_sees(tmp, scheme, blocks):
    """The global layer needs the blocks of all 5 other ranks. A block is 50 tokens by 64 columns,
    and is sent twice in bf16, with its gradient in fp32."""
    model = SMALL, "-t 300 -d 300 --layer-pattern SL --window 4 --cp 6 -z 0 -r 0", scheme
    outputs = "--trace", tmp / "trace", "-o", tmp / "run"
    train("-i", sample_text(tmp), *model, "-x 1", *outputs, ranks=6, precision="bf16").succeeds()
    sent = (5 + blocks) * 50 * 64 * (2 + 2 + 4)
    assert read_log(tmp / "run", "cp_bytes") == [sent]
    assert (tmp / "trace").read_text().count('"attention forward"') == 6 * (6 + 1 + blocks)
    plan = next(iter(plans(*model, "--ulysses 1 --plan 6").values()))
    assert plan.sent == sent and [plan.memory] == read_log(tmp / "run", "peak_bytes")


def test_the_balanced_scheme_sends_each_layer_what_its_mask_sees(tmp):
    def sent(pattern):
        model = SMALL, "-t 2K -d 2K --cp 4 --cp-scheme balanced -z 0 -r 0", pattern
        folder = tmp / pattern
        train(
            "-i", sample_text(tmp), *model, "-x 1 -o", folder, ranks=4, precision="bf16"
        ).succeeds()
        return read_log(folder, "cp_bytes")[0]

    both_global = sent("--layer-pattern L")
    assert 0.5 < sent("--layer-pattern SL --window 8") / both_global < 0.55


def test_flops_count_each_layer_by_its_own_mask(tmp):
    def flops(flags):
        model = SMALL, "--layers 4 -t 4K -x 1", flags
        out = train("-i", sample_text(tmp), *model, "-o", tmp / flags).succeeds().out
        rate, unit = re.search(r"([\d.]+)([MG])FLOP/s", out).groups()
        return float(rate) * {"M": 1e6, "G": 1e9}[unit] * read_log(tmp / flags, "seconds")[0]

    hidden_pairs = 4000 * 4001 // 2
    saved = flops("--window 0") - flops("--layer-pattern SSSL --window 96")
    assert saved == pytest.approx(3 * hidden_pairs * 14 * 32, rel=0.01)  # the rate has 3 digits


def test_the_chosen_layout_is_even_at_128k_on_eight_ranks():
    for machine in ("", "--gpu h100"):
        flags = "--layers 4 --layer-pattern SSSL --window 1K -t 128K -d 128K --plan 8", machine
        out = train(*flags, precision="bf16").succeeds().out
        chosen = re.search(r"would choose (.*) by itself", out)[1]
        listed = {" ".join(key.split()): plan for key, plan in plans(*flags).items()}
        assert listed[chosen].balance <= 1.05, out


def test_the_pattern_is_stored_and_inherited(tmp):
    data = "-i", sample_text(tmp)

    def stored(name, *flags):
        train(*data, *flags, "-x 1 -o", tmp / name).succeeds()
        metadata = read_safetensors(checkpoint(tmp / name, 1))[0]
        return [metadata[key] for key in ("layer-pattern", "window", "rope-scaling")]

    assert stored("a", SMALL, "-t 32 --layer-pattern SN --window 4") == ["SN", "4", "none"]
    longer = "-e", tmp / "a", "-t 64"
    assert stored("b", *longer) == ["SN", "4", "none"]  # no layer with RoPE sees any further
    assert stored("c", *longer, "--layer-pattern SL") == ["SL", "4", "yarn"]
    assert stored("d", *longer, "--window 0") == ["SN", "0", "yarn"]
    train("--resume --layer-pattern NS -x 2 -o", tmp / "a").rejects("NS differs from the SN")


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--layer-pattern SL", "needs a --window"),
        ("--layer-pattern LN --window 8", "needs an S in --layer-pattern"),
        ("--layer-pattern sl --window 8", "takes the letters S"),
        ("--layer-pattern S,L --window 8", "takes the letters S"),
        ("--layer-pattern SSSL --window 8", "use --layers 4"),
        ("--layer-pattern LN --arch gpt2", "gpt2 adds them"),
        ("--layer-pattern=", "not an empty string"),
    ],
)
def test_bad_flags(tmp, flags, phrase):
    train("-i", sample_text(tmp), "-t 16 -x 1", flags).rejects(phrase)
