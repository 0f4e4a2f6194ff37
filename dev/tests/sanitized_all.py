"""The parsers under libFuzzer, for FUZZ_SECONDS each, and whole jobs under ASan and UBSan."""

import os
import struct
import time

import pytest
from harness import SMALL, build, checkpoint, launch, run, sample_text, train, unchecked
from test_input import TEXT, masked_shard, shard

SANITIZE = "-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"
ENV = {"ASAN_OPTIONS": "detect_leaks=0"}  # Open MPI leaks, and so does an exit on bad input
OPTIONS = [
    "-e d6 --arch llama -t 128K -b 2 -d 1M --cp 4 --ulysses 2 --tp 2 --sp --offload all -l 3e-4",
    "--rope-scaling=llama3 --rope-factor 8 --doc-mask --eot 10 -j a b --prompt é -g 1K -y 0",
]


def seeds(tmp, target):
    if target == "safetensors":
        model = "--layers 1 --channels 8 --heads 1 --hidden 1 --vocab 2 --arch llama -t 4 -x 0"
        (tmp / "bits").write_bytes(b"\1\0\1\1\0")
        train("-i", tmp / "bits", model, "-o", tmp / "run").succeeds()
        whole = checkpoint(tmp / "run", 0).read_bytes()
        return [whole, unchecked(whole).replace(b'hash":"bytes', b'hash":"other')]
    return {
        "shard": [
            shard(TEXT[:20]),
            shard(TEXT[:20], 20240801, 7, "I"),
            masked_shard([3 << 30, 1, 1 << 31, 2], 4),
            b"\1\0\2\0",
        ],
        "text": [b"\xef\xbb\xbfone\r\ntwo\r", "wide".encode("utf-16")],
        "tokenizer": [struct.pack("<256i", 20240328, 2, 2, *[0] * 253) + b"\1a\2bc"],
        "record": [b'{"tokenizer_hash":"1","tokenizer_name":"\\ud83d\\ude00","tokenizer_eot":"1"}'],
        "options": [line.encode() for line in OPTIONS],
    }[target]


@pytest.mark.parametrize(
    "target", ["safetensors", "shard", "text", "tokenizer", "record", "options"]
)
def test_fuzz(tmp, note, target):
    variables = (
        "MPICC=env OMPI_CC=clang mpicc",
        f"CFLAGS={SANITIZE} -fsanitize=fuzzer-no-link -Wno-pass-failed",
    )
    folder = build(
        "fp32", "fuzz", *variables, "ONEDNN=0", "CPU_FLAGS=", targets="@dev/fuzz/parsers"
    )
    (tmp / "text").write_bytes(TEXT)
    (tmp / "shard.bin").write_bytes(shard([0, 1, 1]))
    (tmp / "corpus").mkdir()
    for i, seed in enumerate(seeds(tmp, target)):
        (tmp / f"corpus/{i}").write_bytes(seed)
    end, runs = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 3)), 0
    while (left := end - time.monotonic()) > 0:  # anew now and then, because of those leaks
        limits = (
            f"-runs=30000 -max_total_time={min(int(left) + 1, 120)} -timeout=10 -close_fd_mask=1"
        )
        command = folder / "dev/fuzz/parsers", "corpus -max_len=16384", limits
        result = run(*command, cwd=tmp, env=ENV | {"FUZZ_TARGET": target}).succeeds()
        runs += int(result.err.rpartition("Done ")[2].split()[0])
    note(f"{runs} inputs")


def sanitized(program, *flags, precision, ranks):
    folder = build(precision, "asan", f"CFLAGS={SANITIZE}", "ONEDNN=0", targets="programs")
    return launch(folder / program, *flags, ranks=ranks, env=ENV)


@pytest.mark.parametrize(
    "precision, ranks, layout",
    [
        ("bf16", 3, "--cp 3 --cp-layout striped --doc-mask -z 1 -r 1 --arch llama"),
        ("bf16", 4, "--cp 4 --ulysses 2 --cp-layout contiguous --kv-heads 1 --window 9 -r 2"),
        ("bf16", 3, "--cp 3 --cp-scheme balanced --doc-mask"),
        ("bf16", 8, "--cp 2 --cp-scheme megatron --tp 2 --sp -z 1 --arch gpt2 --vocab 259"),
        ("bf16", 4, "--cp 2 --tp 2 --sp --offload all --layers 4 --arch qwen3"),
        ("bf16", 3, "--cp 3 --cp-scheme ulysses --heads 4 --kv-heads 2"),
    ],
)
def test_ranks(tmp, precision, ranks, layout):
    options = {"precision": precision, "ranks": ranks}
    flags = SMALL, "-t 173 -b 2 -d 519 --loss-chunk 20", layout
    sanitized("test_gpt_cp", *flags, "-x 2", **options).passes()
    text = sample_text(tmp, 999)
    outputs = "-n 1 --keep 1 -g 3 --prompt ab --trace", tmp / "trace", "-o", tmp / "run"
    for more in ("-x 2", "-x 3 --resume"):
        sanitized(
            "train_gpt_cp", "-i", text, "-j", text, *flags, *outputs, more, **options
        ).succeeds()
    model = "-e", checkpoint(tmp / "run", 3)
    sanitized("train_gpt_cp", *model, "--eval -j", text, *flags, **options).succeeds()
