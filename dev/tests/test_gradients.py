"""test_gpt_cp over the layouts, and proof that it can fail."""

import itertools
import random

import pytest
from harness import SMALL, check, launch, mutant, sample_text, train, unchecked

SCHEMES = [
    "--cp-layout contiguous",
    "--cp-layout zigzag",
    "--cp-layout striped",
    "--cp-scheme ulysses",
    "--cp-scheme megatron",
    "--cp-scheme megatron --cp-comm p2p",
    "--cp-scheme balanced",
]
ARCHS = ["--arch gpt", "--arch gpt2", "--arch llama --untied"]
MASKS = ["", "--doc-mask", "--window 37", "--doc-mask --window 20"]
PRECISIONS = ["fp32", "bf16"]
MODEL = "--channels 96 --heads 12 --kv-heads 6 --hidden 100 --vocab 101"
YARN = "--rope-scaling yarn --rope-factor 4 --rope-length 64"
YARN_OPTIONS = (
    "--yarn-beta-fast 4 --yarn-beta-slow 0.5 --yarn-truncate 0 --yarn-attention-factor 0.9"
)

# The ranks, and the mesh that they form with DP.
MESHES = [
    (2, "--cp 2"),
    (3, "--cp 3 -z 1"),
    (4, "--cp 2 -z 1"),
    (4, "--cp 2 --tp 2"),
    (5, "--cp 5"),
    (6, "--cp 6"),
    (6, "--cp 2 --tp 3 --sp"),
    (8, "--cp 8 -z 1"),
]


def matrix():
    """Every scheme on every mesh in both precisions. Architectures and masks take turns, so that
    each scheme meets every pair of them."""
    for s, scheme in enumerate(SCHEMES):
        turns = itertools.islice(itertools.cycle(itertools.product(ARCHS, MASKS)), 5 * s, None)
        for (ranks, mesh), precision in itertools.product(MESHES, PRECISIONS):
            arch, mask = next(turns)
            yield (
                precision,
                ranks,
                f"{mesh} {scheme} {arch} {mask} -r {(s + ranks + len(arch)) % 3}",
            )


@pytest.mark.sweep(5)
@pytest.mark.parametrize("precision, ranks, flags", list(matrix()))
def test_matrix(precision, ranks, flags):
    check(
        MODEL, "-t 173 -b 2 -d 519 --loss-chunk 50", flags, ranks=ranks, precision=precision
    ).passes()


@pytest.mark.sweep(3)
@pytest.mark.parametrize("scheme, mask", list(itertools.product(SCHEMES, MASKS)))
def test_every_mask_in_fp32(scheme, mask):
    """A window that is off by one gives an error that bf16's tolerance can hide."""
    check(MODEL, "-t 173 -b 2 --cp 3", scheme, mask, ranks=3).passes()


@pytest.mark.sweep(5)
@pytest.mark.parametrize("precision, arch, mask", list(itertools.product(PRECISIONS, ARCHS, MASKS)))
def test_one_rank(precision, arch, mask):
    check("-t 600", arch, mask, precision=precision).passes()


@pytest.mark.sweep(5)
@pytest.mark.parametrize("precision, scheme", list(itertools.product(PRECISIONS, SCHEMES)))
def test_ten_steps_on_every_axis(precision, scheme):
    """CP 2 x TP 2 x SP x DP 2, with clipping and weight decay at work."""
    optimizer = "-x 10 -u 3 -q 0.1 -c 0.1 --clip 0.5 -l 1e-3"
    zero = f"-z {SCHEMES.index(scheme) % 2}"
    flags = f"--channels 64 --heads 4 -t 256 --cp 2 --tp 2 --sp {zero} {optimizer}"
    check(flags, scheme, ranks=8, precision=precision).passes()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_many_steps(precision):
    """At the trainer's default rate, rounding alone would fail this."""
    check("-t 256 -x 30", precision=precision).passes()


SPECIAL = [
    (3, "-t 100 -d 700 -b 2 -z 1 -x 10 --arch gpt2"),  # DP alone, with a ragged last micro-batch
    (3, "-t 100 -d 100"),  # DP groups with no sequence at all
    (2, "-t 100 --tp 2 -x 10 --arch llama"),
    (8, "-t 99 --tp 8 --sp --heads 8 --vocab 20 --hidden 9 --arch gpt2"),  # ranks with no ids
    (4, "-t 5 --cp 4"),  # ranks with no target
    (4, "-t 1 --cp 4 --cp-scheme megatron"),
    (2, "-t 50 -b 3 --cp 2 --cp-scheme ulysses"),
    (7, "-t 200 --cp 7 --cp-layout striped --window 1"),
    (7, "-t 200 --cp 7 --cp-scheme ulysses --channels 72 --heads 9 --kv-heads 3"),
    (8, "-t 200 --cp 8 --cp-scheme ulysses --channels 96 --heads 12 --kv-heads 1"),
    (4, "-t 131 -b 2 --cp 4 --ulysses 2 --cp-layout striped --doc-mask"),
    (6, f"-t 131 -b 2 --cp 6 --ulysses 3 --cp-layout contiguous {MODEL} --window 30"),
    (6, "-t 131 --cp 6 --ulysses 2 --cp-scheme megatron --kv-heads 1 -z 1 -x 10"),
    (8, f"-t 131 -b 3 --cp 4 --ulysses 2 --tp 2 --sp --cp-scheme megatron --cp-comm p2p {MODEL}"),
    (4, "-t 3 --cp 4 --cp-scheme balanced"),
    (2, "-t 64 -b 2 --cp 2 --cp-scheme balanced"),  # no key is sent
    (8, f"-t 331 -b 3 --cp 4 --ulysses 2 --tp 2 --sp --cp-scheme balanced --doc-mask {MODEL}"),
    (2, "-t 300 --cp 2 --rope-scaling linear --rope-factor 3"),
    (2, "-t 300 --cp 2 --arch llama --rope-scaling llama3 --rope-factor 8 --rope-length 100"),
    (4, f"-t 131 --cp 2 --tp 2 --sp -z 1 -x 3 --arch qwen2 {YARN} {MODEL}"),
    (4, f"-t 131 --cp 2 --tp 2 --arch qwen3 --head-size 24 -r 2 --cp-scheme ulysses {MODEL}"),
    (4, "-t 131 --cp 2 --tp 2 --sp -z 1 -x 3 --arch qwen3 --head-size 16 --cp-scheme balanced"),
    (1, f"-t 300 --channels 40 --heads 3 --head-size 32 {YARN} {YARN_OPTIONS}"),
    (2, "-t 2500 --cp 2 --heads 1 --layers 1"),  # head size 128, and many tiles
    (2, "-t 1M --cp 2 --window 3 --layers 1 --channels 8 --heads 1 --hidden 8 --vocab 8"),  # RoPE
]


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "precision, ranks, flags", [(precision, *case) for case in SPECIAL for precision in PRECISIONS]
)
def test_special(precision, ranks, flags):
    check(flags, ranks=ranks, precision=precision).passes()


def random_case(seed):
    r = random.Random(seed)
    tp, ulysses, ring, dp = r.choice(
        [m for m in itertools.product(range(1, 9), repeat=4) if 1 < m[0] * m[1] * m[2] * m[3] <= 8]
    )
    kv_heads = tp * r.randint(1, 3)
    heads = kv_heads * r.randint(-(-ulysses * tp // kv_heads), ulysses + 1)
    size = r.choice([size for size in range(8, 129, 8) if size * heads <= 256] or [8])
    length = r.randint(2, 300)
    flags = [
        f"--heads {heads} --kv-heads {kv_heads} --channels {heads * size} --seed {seed}",
        f"--layers {r.randint(1, 3)} --hidden {r.randint(16, 200)} --vocab {r.randint(16, 600)}",
        f"-t {length} -b {r.randint(1, 3)} -d {length * r.randint(1, 4)} -z {r.randint(0, 1)}",
        f"--cp {ulysses * ring} --ulysses {ulysses} --tp {tp}",
        r.choice([scheme for scheme in SCHEMES if "ulysses" not in scheme]),
        r.choice(["", "--sp"] if tp > 1 else [""]),
        r.choice(ARCHS),
        r.choice(["", "--doc-mask"]),
        r.choice(["", f"--window {r.randint(1, length)}"]),
        f"-r {r.randint(0, 2)} --loss-chunk {r.randint(5, 99)}",
    ]
    return tp * ulysses * ring * dp, " ".join(flags)


@pytest.mark.sweep(5)
@pytest.mark.parametrize("seed", range(40))
def test_random_shape(seed):
    ranks, flags = random_case(seed)
    check(flags, ranks=ranks, precision=PRECISIONS[seed % 2]).passes()


@pytest.mark.sweep(4)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_bf16_error_does_not_grow_with_cp(note, scheme):
    one = check("--heads 8", precision="bf16").passes().errors()
    eight = check("--heads 8 --cp 8", scheme, ranks=8, precision="bf16").passes().errors()
    worst = max(eight[name] / one[name] for name in one)
    assert worst <= 1.5, f"CP 1: {one}\nCP 8: {eight}"
    note(f"the worst tensor's error is {worst:.2f}x that of CP 1")


# Step 1 sees no keys, forward and backward alike: a consistent model, but the wrong one.
DROPPED_RING_STEP = (
    "llmc/cp/cp.c",
    "    device_upload(on_device",
    "if (step == 1) memcpy(first + n, first, n * sizeof *first);\ndevice_upload(on_device",
)
FAULTS = {
    "a dropped ring step": (*DROPPED_RING_STEP, 4, "--cp 4"),
    "a lost part of dKV": ("llmc/cp/ring.c", "if (step > 1) {", "if (step > 2) {", 4, "--cp 4"),
    "a chunk that is not fetched": (
        "llmc/cp/balanced.c",
        "earliest[shard->owner] = mask_earliest_key(mask, shard->first);",
        "earliest[shard->owner] = mask_earliest_key(mask, shard->first) + 16;",
        4,
        "--cp 4 --cp-scheme balanced",
    ),
    "a chunk of dKV that is not returned": (
        "llmc/cp/balanced.c",
        "if (step >= steps.first &&",
        "if (e->tokens[r->row] > 0 && step >= steps.first &&",
        4,
        "--cp 4 --cp-scheme balanced",
    ),
    "a shifted target": (
        "train_gpt_cp.cu",
        "= batch->targets[token];",
        "= batch->inputs[gpt->cp.my_tokens[min64(i + 1, N - 1)]];",
        2,
        "--cp 2",
    ),
    "a missing SP reduction": ("llmc/params.c", "(params->sp &&", "(0 &&", 2, "--tp 2 --sp"),
    "local RoPE positions": ("train_gpt_cp.cu", "? 0 : token %", "? 0 : i %", 2, "--cp 2"),
    "another layer's mask": (
        "train_gpt_cp.cu",
        "gpt->weights.blocks[l].kind == LOCAL_LAYER",
        "gpt->weights.blocks[1 - l].kind == LOCAL_LAYER",
        2,
        "--cp 2 --layer-pattern SL --window 500",
    ),
    "a step that a window still sees": (
        "llmc/cp/cp.c",
        "places) < mask->window",
        "places) + 1 < mask->window",
        4,
        "--cp 4 -t 256 --layer-pattern SL --window 34",
    ),
    "a window one too long": ("llmc/cp/layout.c", "window + 1", "window", 1, "--window 500"),
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_catches(tmp, note, fault):
    *edit, ranks, flags = FAULTS[fault]
    errors = launch(mutant(tmp, *edit), flags, ranks=ranks).mismatches().errors()
    note(f"the worst error is {max(errors.values()):.1e}")


def test_reference_file(tmp):
    text, grads = sample_text(tmp), tmp / "grads.safetensors"
    flags = "-i", text, SMALL, "-t 300 -d 600 --window 90"
    train(*flags, "-x 1 --init sharp --tp 2 -z 1 --dump-grads", grads, ranks=4).succeeds()
    against = *flags, "--reference", grads
    check(*against).passes()
    check(*against, "--cp 3 --cp-layout striped", ranks=3).passes()
    check(*against, "--cp 2", ranks=2, precision="bf16").passes()

    check(*against, "--seed 1").rejects("other weights")
    check(*against, "--shuffle 0").rejects("another batch")
    check(*against, "--window 91").rejects("--window=90", "91")
    check(*against, "-x 2").rejects("-x 1")
    train("-i", text, "-e", grads).rejects("is a gradients file")

    grads.write_bytes(unchecked(grads.read_bytes())[:-4] + b"\0\0\x80\x3f")
    errors = check(*against).mismatches().errors()
    assert [name for name, error in errors.items() if error > 1e-5] == ["final_norm.bias"]


def test_states_its_cost_first():
    out = check(SMALL, "-t 64").passes().out
    assert out.index("against  float64: ") < out.index("tokens.weight")


@pytest.mark.parametrize("flags", ["--window 1", "-t 1"])
def test_noise_in_a_zero_gradient_is_no_mismatch(flags):
    assert "whose gradient is zero" in check(flags, "-x 2").passes().out
