"""dev/check.py: right implementations pass, and wrong ones fail at the right place."""

import json
import re
import subprocess
import sys

import check as check_tool
import convert
import harness
import pytest
import torch
import transformers
from harness import ROOT, Result, build, run, sample_text, train, words_of
from safetensors.torch import load_file, save_file
from tools_models import rejection, tool

DTYPES = "float32", "bfloat16"
LESSON = ROOT / "dev/lessons/ring.py"


@pytest.fixture
def call(capsys, monkeypatch):
    """Runs the tool in this process, which saves importing PyTorch each time."""

    def call(*parts):
        monkeypatch.setattr(sys, "argv", words_of("check.py", *parts))
        capsys.readouterr()
        status = check_tool.main()
        output = capsys.readouterr()
        return Result(sys.argv, subprocess.CompletedProcess([], status, *output))

    return call


def write_model(call, folder, *flags):
    call("write", folder, "--trainer", build("fp32") / "train_gpt_cp", *flags).succeeds()


def verdicts(result):
    """Each row of the table: its error, its tolerance, and the rest of its line."""
    rows = re.findall(r"^(\S.*?) +(\S+) +(\S+)  ((?:ok|FAIL).*)$", result.out, re.MULTILINE)
    return {name: (float(error), float(limit), rest) for name, error, limit, rest in rows}


def failed(result):
    return {name.split(",")[0] for name, row in verdicts(result).items() if "FAIL" in row[2]}


def places(result):
    """For each tensor, its wrong places as (sequence, tokens, heads)."""
    found = {}
    for name, *place in re.findall(
        r"^(\w+) +(\d+) +([\d-]+) +\d+  \S+ at \d+ +([\d,-]+)$", result.out, re.M
    ):
        found.setdefault(name, []).append(tuple(place))
    return found


def worst(result):
    return f"{max(error / limit for error, limit, _ in verdicts(result).values()):.0%}"


def run_transformers(case, file, dtype, change=lambda batch: None):
    """As a user would, with the library's own attention and masks."""
    model = transformers.AutoModelForCausalLM.from_pretrained(case / "model", dtype=dtype)
    batch = load_file(case / "batch.safetensors")
    change(batch)
    targets = batch.pop("targets")
    logits = model(**batch, use_cache=False).logits.float()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    save_file({name: p.grad for name, p in model.named_parameters()} | {"loss": loss}, file)
    return file


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--arch llama --heads 4 --kv-heads 2 --untied --doc-mask --window 100 -t 777",
        "--arch llama --layers 3 --layer-pattern SLN --window 50 -t 600",
        "--arch qwen2 --kv-heads 1 -t 2K --rope-scaling yarn --rope-factor 4 --rope-length 512",
        "--arch qwen3 --head-size 32 -t 200 -b 3 --doc-mask",
    ],
)
def test_transformers_passes(tmp, call, note, flags):
    write_model(call, tmp / "case", flags)
    files = [run_transformers(tmp / "case", tmp / dtype, dtype) for dtype in DTYPES]
    results = [call("judge", tmp / "case", file).passes() for file in files]
    call("judge", tmp / "case", files[1], "--precision fp32").mismatches()
    note(f"at {' and '.join(map(worst, results))} of the tolerances")


@pytest.mark.parametrize("flags", ["--arch gpt", "--arch gpt2 -t 700 -b 2 --doc-mask"])
def test_transformers_passes_under_autocast(tmp, call, note, flags):
    """These have LayerNorm, whose bf16 kernel for CPUs loses digits in the weights' gradients."""
    case = tmp / "case"
    write_model(call, case, flags)
    call("judge", case, run_transformers(case, tmp / "fp32", "float32")).passes()
    with torch.autocast("cpu", torch.bfloat16):
        file = run_transformers(case, tmp / "bf16", "float32")
    assert "give --precision bf16" in call("judge", case, file).mismatches().out
    note(f"at {worst(call('judge', case, file, '--precision bf16').passes())} of the tolerance")


def test_the_trainer_passes_with_the_same_measure(tmp, call):
    """It shares no code with the reference. Both checks must have the same tolerances."""
    flags = "-i", sample_text(tmp), "--arch qwen2 --doc-mask --eot 46 -b 2 -t"
    for precision, length in ("fp32", 2048), ("bf16", 256), ("bf16", 255):
        case, folder = tmp / f"case{length}", tmp / f"export{length}"
        write_model(call, case, *flags, length, "--float64-angles")
        convert.import_model(str(case / "model"), case / "weights", None)
        ours = *flags, length, "-e", case / "weights", "-x 1"
        train(*ours, "--dump-grads", case / "grads", precision=precision).succeeds()
        convert.export_model(case / "grads", folder, None)
        result = call(
            "judge", case, folder / "model.safetensors", "--precision", precision
        ).passes()
        if precision == "fp32":
            ours = *ours, "-t 64"  # its float64 model is slower
        in_c = verdicts(harness.check(*ours, precision=precision).passes())
        assert verdicts(result)["model.norm.weight"][1] == in_c["final_norm.weight"][1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_wrong_models_fail(tmp, call, dtype):
    case, file = tmp / "case", tmp / "grads"
    write_model(call, case, "--arch llama --doc-mask --window 64 -t 512")
    right = load_file(run_transformers(case, file, dtype))

    def judge(changes):
        save_file(right | changes, file)
        return call("judge", case, file).mismatches()

    result = judge({name: 4 * x for name, x in right.items() if name != "loss"})
    assert failed(result) == right.keys() - {"loss"}
    assert re.search(r"norm.weight .*it is (4|3\.99|4\.01) times the reference", result.out)
    name = "model.layers.1.self_attn.k_proj.weight"
    for factor, words in (0, "all zero"), (torch.nan, "not finite"):
        result = judge({name: right[name] * factor})
        assert failed(result) == {name} and words in verdicts(result)[name][2]
    assert failed(judge({"loss": right["loss"] * 1.01})) == {"loss"}
    call("judge --without loss", case, file).passes()

    run_transformers(case, file, dtype, lambda batch: batch.pop("position_ids"))
    assert name in failed(call("judge", case, file).mismatches())
    config = json.loads((case / "model/config.json").read_text())
    (case / "model/config.json").write_text(json.dumps(config | {"sliding_window": 65}))
    assert name in failed(call("judge", case, run_transformers(case, file, dtype)).mismatches())


def run_sdpa(case, file, dtype, window=0):
    batch = load_file(case / "batch.safetensors")
    inputs = {f"d{x}": batch[x].to(getattr(torch, dtype)).requires_grad_() for x in "qkv"}
    sequences, length = batch["q"].shape[:2]
    index = torch.arange(length)
    starts = torch.isin(torch.arange(sequences * length), batch["cu_seqlens"])
    document = starts.view(sequences, length).cumsum(1)
    distance = index[:, None] - index
    mask = (distance >= 0) & (distance < (window or length))
    mask = mask & (document[:, :, None] == document[:, None])
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in inputs.values()), mask[:, None], enable_gqa=True
    ).transpose(1, 2)
    out.backward(batch["dout"].to(out))
    save_file({"out": out.contiguous()} | {n: x.grad.contiguous() for n, x in inputs.items()}, file)
    return file


@pytest.mark.parametrize(
    "flags, window",
    [
        ("-t 3000 --heads 2", 0),
        ("-t 701 -b 2 --heads 6 --kv-heads 2 --head-size 160 --doc-mask", 100),
        ("-t 70 -b 8 --head-size 16 --doc-mask", 0),
        ("-t 100", 1),
        ("-t 1", 0),
    ],
)
def test_sdpa_passes(tmp, call, note, flags, window):
    call("write", tmp / "case", "--attention", flags, "--window", window).succeeds()
    results = []
    for dtype in (*DTYPES, "float16"):
        file = run_sdpa(tmp / "case", tmp / dtype, dtype, window)
        results.append(call("judge", tmp / "case", file, "--without lse").passes())
        assert "without lse" in results[-1].out.splitlines()[-1]
    note(f"at {', '.join(map(worst, results))} of the tolerances")


# Runs several versions of the lesson in one job, since starting one takes most of the time.
DRIVER = """
import json, runpy, sys
import torch.distributed as dist
dist.init_process_group("gloo")
finish = dist.destroy_process_group
dist.init_process_group = dist.destroy_process_group = lambda *_: None
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0])
finish()
"""


def run_lessons(tmp, ranks, case, edits):
    """Returns each edit's files of results, one for each dtype."""
    (tmp / "driver.py").write_text(DRIVER)
    jobs = []
    for name, (old, new) in edits.items():
        assert old in LESSON.read_text(), old
        (tmp / f"{name}.py").write_text(LESSON.read_text().replace(old, new, 1))
        script = f"{tmp}/{name}.py", str(case)
        jobs += [[*script, f"{tmp}/{name}.float32"], [*script, f"{tmp}/{name}.bfloat16", "--bf16"]]
    torchrun = [sys.executable], "-m torch.distributed.run --standalone --nproc-per-node", ranks
    run(*torchrun, tmp / "driver.py", [json.dumps(jobs)]).succeeds()
    return {name: [tmp / f"{name}.{dtype}" for dtype in DTYPES] for name in edits}


def test_the_lesson_and_its_exercises(tmp, call, note):
    call("write", tmp / "case", "--attention").succeeds()
    edits = {
        "right": ("", ""),
        "lost_step": ("range(ranks)", "range(ranks - 1)"),
        "next_key": ("keys <= queries", "keys <= queries + 1"),
        "no_delta": ("dp - delta", "dp"),
        "scaled": ("dq.to(dtype), dkv.to(dtype)", "dq.to(dtype), ranks * dkv.to(dtype)"),
    }
    files = run_lessons(tmp, 4, tmp / "case", edits)
    note(
        ", ".join(worst(call("judge", tmp / "case", file).passes()) for file in files.pop("right"))
    )
    for in_one_dtype in zip(*files.values()):
        results = (call("judge", tmp / "case", file).mismatches() for file in in_one_dtype)
        lost_step, next_key, no_delta, scaled = results
        for name in ("out", "lse", "dq"):
            assert places(lost_step)[name] == [("0", "768-1023", "0-7")], lost_step.out
        assert {"dk", "dv"} < failed(lost_step)
        assert failed(next_key) == {"out", "lse", "dq", "dk", "dv"}
        assert re.search(r"^out +0 +0-\d+ .* at \d ", next_key.out, re.M), next_key.out
        assert failed(no_delta) == {"dq", "dk"}
        assert failed(scaled) == {"dk", "dv"} and "it is 4 times" in verdicts(scaled)["dk"][2]


def test_the_lesson_with_documents_a_window_and_uneven_shards(tmp, call):
    flags = "--attention -t 500 -b 2 --heads 4 --kv-heads 2 --doc-mask --window 64"
    call("write", tmp / "case", flags).succeeds()
    edits = {"right": ("", ""), "window": ("< window", "<= window")}
    files = run_lessons(tmp, 3, tmp / "case", edits)
    bounds = load_file(tmp / "case/batch.safetensors")["cu_seqlens"].tolist()
    first = next(start + 64 for start, end in zip(bounds, bounds[1:]) if end - start > 64)
    for right, wrong in zip(*files.values()):
        call("judge", tmp / "case", right).passes()
        sequence, tokens, _ = places(call("judge", tmp / "case", wrong).mismatches())["out"][0]
        assert 0 <= 500 * int(sequence) + int(tokens.split("-")[0]) - first < 32


def test_a_small_place_cannot_hide(tmp, call):
    call("write", tmp / "case", "--attention -t 2K -b 2 --heads 4").succeeds()
    results = {n: x.bfloat16() for n, x in load_file(tmp / "case/reference.safetensors").items()}
    results["lse"] = results["lse"].mT.contiguous()
    results["dk"][1, 2000:2010, 2] = 0
    results["dq"][0, 77, 1, 5] = torch.nan
    save_file(results, tmp / "results")
    result = call("judge", tmp / "case", tmp / "results").mismatches()
    assert verdicts(result)["dk"][2] == "ok"
    assert places(result) == {"dq": [("0", "77", "1")], "dk": [("1", "2000-2009", "2")]}


def test_lse_in_either_order_with_as_many_heads_as_tokens(tmp, call):
    call("write", tmp / "case", "--attention -t 8 --heads 8").succeeds()
    results = load_file(tmp / "case/reference.safetensors")
    for lse in results["lse"], results["lse"].mT.contiguous():
        save_file(results | {"lse": lse}, tmp / "results")
        call("judge", tmp / "case", tmp / "results").passes()


def test_bad_input(tmp, call):
    case, file = tmp / "case", tmp / "results"
    call("write", case, "--attention -t 40 --heads 2").succeeds()
    right = load_file(case / "reference.safetensors")
    wrong = {"out": right["out"].transpose(1, 2).contiguous(), "dk": right["dk"].int()}
    save_file(wrong | {"lse": right["lse"], "dv": right["dv"], "dQ": right["dq"]}, file)
    shape = "out is (1, 2, 40, 64), but must be (1, 40, 2, 64)"
    tool("dev/check.py", "judge", case, file).rejects("lacks dq", shape, "dk is torch.int32", "dQ")
    torch.save(right, file)
    trainer = "--trainer", build("fp32") / "train_gpt_cp"
    for words, phrase in [
        (["judge", case, file], "not a safetensors file"),
        (["judge", tmp, file], "is not a case"),
        (["judge", case, file, "--without dQ"], "some, but not all"),
        (["judge", case, file, "--tolerance nan"], "--tolerance must be"),
        (["judge", case], "FILE"),
        (["write", case, "--attention"], "is not empty"),
        (["write", tmp / "new", "--attention --kv-heads 3"], "must divide"),
        (["write -t 512", tmp / "new", *trainer], "give DIR first"),
        (["write", tmp / "new", "--device abacus", *trainer], "cannot use --device abacus"),
        (["write", tmp / "new", "--attention -t 0"], "at least 1"),
        (["write", tmp / "new", "--attention --layers 2"], "unknown flags: --layers 2"),
    ]:
        with rejection(phrase):
            call(*words)
    with rejection("no targets"):
        write_model(call, tmp / "new", "-t 1")
    assert not list((tmp / "new").iterdir())

    save_file({name: x * 1.001 for name, x in right.items()}, file)
    assert "--precision bf16" in call("judge", case, file).mismatches().out
    call("judge", case, file, "--tolerance 2e-3").passes()
