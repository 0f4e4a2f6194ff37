"""Training on masked shards."""

import math
import random
import re

import pytest
from harness import SMALL, check, checkpoint, read_log, read_safetensors, train
from test_input import TEXT, masked_shard, shard

START, UNPREDICTED = 1 << 30, 1 << 31
PADDING = START | UNPREDICTED
MODEL = "--channels 32 --heads 4 --kv-heads 2 --arch llama"


def conversation(length, seed):
    """Turns of five tokens, of which every second is predicted. Token 0, the EOT, is common."""
    ids = random.Random(seed).choices([0, 0, *range(1, 9)], k=length)
    marked = [token | (0 if i // 5 % 2 else UNPREDICTED) for i, token in enumerate(ids)]
    return [marked[0] | START, *marked[1:]]


def pack(sequences, length):
    joined = [sum(conversations, []) for conversations in sequences]
    return masked_shard([t for s in joined for t in s + [PADDING] * (length - len(s))], length)


# Of 60 tokens each: one full, one mostly padding, one with no target, and one conversation alone.
LENGTHS = [[20, 10, 30], [8], [4, 5], [17, 29], [60]]
SEQUENCES = [[conversation(n, seed=n) for n in lengths] for lengths in LENGTHS]
TARGETS = sum(token < UNPREDICTED for s in SEQUENCES for c in s for token in c)


@pytest.fixture
def packed(tmp):
    (tmp / "0.bin").write_bytes(pack(SEQUENCES[:2], 60))
    (tmp / "1.bin").write_bytes(pack(SEQUENCES[2:], 60))
    return tmp / "?.bin"


@pytest.mark.parametrize(
    "ranks, flags",
    [
        (1, "-t 60 -d 300 --doc-mask"),
        (1, "-t 60 -d 300 --doc-mask=0"),
        (2, "-t 120 -d 360 --cp 2 --doc-mask --window 12"),
        (3, "-t 60 -d 300 --cp 3 --cp-layout contiguous --doc-mask -b 2 -r 2"),
        (2, "-t 60 -d 300 --cp 2 --cp-scheme ulysses --doc-mask --loss-chunk 7"),
        (4, "-t 60 -d 300 --cp 2 --cp-scheme megatron --tp 2 --sp --doc-mask"),
        (4, "-t 60 -d 240 --cp 2 -z 1 --doc-mask -x 3"),
        (3, "-t 120 -d 360 --cp 3 --cp-scheme balanced --doc-mask --loss-chunk 4"),
    ],
)
def test_gradients(packed, note, ranks, flags):
    errors = check("-i", packed, MODEL, flags, ranks=ranks).passes().errors()
    note(f"the worst gradient is off by {max(errors.values()):.1e}")


def test_packing_does_not_change_the_loss(tmp, packed):
    train("-i", packed, MODEL, "--init sharp -t 60 -x 0 -o", tmp / "run").succeeds()

    def evaluate(data, flags):
        out = train("--eval -e", checkpoint(tmp / "run", 0), "-j", data, flags).succeeds().out
        loss, targets = re.search(r"loss (\S+) over (\d+) targets", out).groups()
        assert int(targets) == TARGETS
        return float(loss)

    (tmp / "alone.bin").write_bytes(pack([[c] for s in SEQUENCES for c in s], 60))
    alone = evaluate(tmp / "alone.bin", "-t 60")
    for length in (60, 120, 600):
        assert math.isclose(evaluate(packed, f"-t {length} --doc-mask"), alone, abs_tol=1e-5)
    assert not math.isclose(evaluate(packed, "-t 60 --doc-mask=0"), alone, abs_tol=1e-4)


def test_an_epoch_has_every_packed_sequence(tmp, packed):
    flags = "-t 60 -d 300 --doc-mask -l 0 -o"
    result = train("-i", packed, "-j", packed, MODEL, flags, tmp / "run").succeeds()
    assert "300 tokens in 5 sequences" in result.out and "is not packed" not in result.out, (
        result.out
    )
    assert read_log(tmp / "run") == pytest.approx(read_log(tmp / "run", "val_loss"), abs=1e-6)


def test_a_step_with_no_target_changes_no_weight(tmp, packed):
    flags = "-t 60 -d 60 --doc-mask --shuffle 0 --cp 2 -z 1 -c 0.1 -n 1 --keep 0 -o"
    out = train("-i", packed, MODEL, flags, tmp / "run", ranks=2).succeeds().out
    assert "note: step 3 has no targets" in out and "nan" not in out, out
    targets = [sum(token < UNPREDICTED for c in s for token in c) for s in SEQUENCES]
    assert read_log(tmp / "run", "targets") == targets
    assert read_log(tmp / "run", "tokens") == [60, 120, 180, 240, 300]
    tensors = [read_safetensors(checkpoint(tmp / "run", step))[1] for step in (2, 3, 4)]
    assert tensors[0] == tensors[1] != tensors[2]


def test_positions_count_from_the_start_of_the_document(tmp, packed):
    train("-i", packed, MODEL, "-t 60 -x 0 --doc-mask -o", tmp / "run").succeeds()
    model = "--eval -e", checkpoint(tmp / "run", 0), "-j", packed
    train(*model, "-t 300 -o", tmp / "eval").succeeds()
    assert read_log(tmp / "eval", "by_position")[0][-1]["end"] == 64


def test_conversations_are_not_cut_silently(tmp, packed):
    train("-i", packed, SMALL, "-t 30").rejects("packed to 60", "-t 60", "--pack 30")
    train("-i", packed, SMALL, "-t 64").rejects("packed to 60", "-t 60", "--pack 64")
    (tmp / "+.bin").write_bytes(shard(TEXT[:70]))
    train("-i", packed, SMALL, "-t 60").rejects("0.bin", "the 70 tokens before it")
    (tmp / "loose.bin").write_bytes(masked_shard(conversation(99, seed=0)))
    out = train("-i", tmp / "loose.bin", SMALL, "-t 60 -x 1").succeeds().out
    assert "is not packed" in out, out
