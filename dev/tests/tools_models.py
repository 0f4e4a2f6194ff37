"""dev/reference.py and dev/convert.py: the trainer against `transformers`, and files both ways."""

import json
import math
import shlex
import struct
import sys
from contextlib import contextmanager

import convert
import pytest
import reference
import safetensors.torch
import torch
import transformers
import weights
from harness import ROOT, SMALL, build, check, checkpoint, read_log, run, sample_text, train
from test_gradients import YARN, YARN_OPTIONS
from test_masks import MODEL, SEQUENCES, pack

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
SCHEMES = [
    "--cp-scheme ring",
    "--cp-scheme ulysses",
    "--cp-scheme megatron",
    "--cp-scheme balanced",
]
OPTIMIZER = "-u 3 -q 0.1 -c 0.1 --clip 0.5 -l 1e-3"


def tool(script, *words, **options):
    return run([sys.executable, ROOT / script], *words, **options)


@contextmanager
def rejection(*phrases):
    with pytest.raises(weights.Problem) as raised:
        yield
    for phrase in phrases:
        assert phrase in str(raised.value)


def write_reference(path, flags, steps):
    settings, start, paths = reference.starting_point(str(build("fp32") / "train_gpt_cp"), flags)
    sequences = reference.read_sequences(paths, settings)
    weights.write(path, "gradients", *reference.run(settings, start, sequences, steps, "cpu"))


@pytest.mark.parametrize(
    "steps, model",
    [
        (10, "--arch gpt --kv-heads 2 -t 256 -d 512"),
        (10, "--arch gpt2 -t 256 -d 512"),
        (10, "--arch llama --kv-heads 2 --untied -t 256 -d 512"),
        (1, "--arch gpt -t 4K --window 1000 --rope-scaling linear --rope-factor 4"),
        (1, "--arch llama -t 4K --rope-scaling llama3 --rope-factor 8 --rope-length 512"),
        (1, "--arch gpt2 -t 300 --untied --doc-mask --eot 46 --window 50 --shuffle 0"),
    ],
)
def test_matches_pytorch(tmp, note, steps, model):
    flags = ["-i", str(sample_text(tmp)), *shlex.split(f"--heads 4 {model} {OPTIMIZER}")]
    write_reference(tmp / "torch", flags, steps)
    against = flags, "-x", steps, "--cp 2 --reference", tmp / "torch"
    errors = [check(*against, scheme, ranks=2).passes().errors() for scheme in SCHEMES]
    if steps > 1:
        check(*against, "-l 2e-3", ranks=2).rejects("--lr=0.001")
    note(f"the worst gradient is off by {max(max(e.values()) for e in errors):.1e}")


@pytest.mark.parametrize(
    "model",
    [
        f"--arch qwen2 {YARN}",
        f"--arch qwen3 --head-size 24 {YARN} {YARN_OPTIONS}",
        "--arch llama --head-size 8 --window 50",  # Mistral
        "--arch llama --layers 3 --layer-pattern LS --window 50",  # Ministral
        f"--arch llama --layers 4 --layer-pattern LLLN {YARN}",  # SmolLM3
        "--arch llama --layers 3 --layer-pattern SNL --window 20 --doc-mask --eot 46",
        "--arch qwen2 --layer-pattern LS --window 50",
        "--arch qwen3 --layer-pattern SL --window 20 --doc-mask --eot 46",
    ],
)
def test_other_families_match_pytorch_under_tp(tmp, note, model):
    flags = ["-i", str(sample_text(tmp)), *shlex.split(f"--heads 8 --kv-heads 4 -t 200 {model}")]
    write_reference(tmp / "torch", flags, 1)
    against = flags, "--cp 2 --tp 2 --sp --reference", tmp / "torch"
    errors = [check(*against, scheme, ranks=4).passes().errors() for scheme in SCHEMES]
    note(f"the worst gradient is off by {max(max(e.values()) for e in errors):.1e}")


@pytest.mark.parametrize("sizes", ["-t 60 -d 180 --doc-mask", "-t 120 -d 360 --doc-mask=0"])
def test_masked_shards_match_pytorch(tmp, sizes):
    (tmp / "packed.bin").write_bytes(pack(SEQUENCES, 60))
    flags = ["-i", str(tmp / "packed.bin"), *shlex.split(f"{MODEL} {sizes}")]
    write_reference(tmp / "torch", flags, 3)
    check(flags, "-x 3 --cp 2 --cp-scheme balanced --reference", tmp / "torch", ranks=2).passes()
    with rejection("step 3 has no targets"):
        write_reference(tmp / "never", [*flags, *shlex.split("-t 60 -d 60 --shuffle 0")], 3)


def test_reference_command(tmp):
    """With the optimizer's defaults, on a folder whose files are documents."""
    (tmp / "texts").mkdir()
    for length in (100, 150):
        sample_text(tmp / "texts", length)
    flags = "-i", tmp / "texts", SMALL, "--arch gpt2 --doc-mask -t 64 -b 3 -x 20"
    trainer = "--trainer", build("fp32") / "train_gpt_cp"
    tool("dev/reference.py", *flags, *trainer, "--dump-grads", tmp / "torch").succeeds()
    check(*flags, "--reference", tmp / "torch").passes()


SHAPE = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 0}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 40}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20}
LOCAL_THEN_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"]}
SMOLLM3 = GROUPED | {"pad_token_id": 1, "no_rope_layer_interval": 2}


def random_model(folder, kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def their_loss(model, tokens):
    with torch.no_grad():
        ids = torch.tensor(list(tokens))
        return torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:]).item()


def our_loss(folder, file, data, flags="", **options):
    train("--eval -e", file, "-j", data, "--cp 2 -o", folder, flags, ranks=2, **options).succeeds()
    return read_log(folder, "val_loss")[-1]


def exported(file, folder):
    convert.export_model(file, folder, None)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("gpt2", {}),
        ("gpt2", {"n_inner": 50, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
        ("starcoder2", GROUPED | {"sliding_window": 20}),
        ("llama", GROUPED | {"rope_parameters": LLAMA3}),
        ("llama", GROUPED | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("mistral", GROUPED | {"sliding_window": 20, "head_dim": 16}),
        ("mistral", GROUPED | {"sliding_window": None}),
        ("qwen2", GROUPED | {"sliding_window": 20, "rope_parameters": dict(YARN_ROPE)}),
        ("qwen2", GROUPED | QWEN_WINDOW | {"max_window_layers": 2}),
        ("qwen2", GROUPED | QWEN_WINDOW | {"max_window_layers": 1}),
        ("qwen3", GROUPED | QWEN_WINDOW | LOCAL_THEN_GLOBAL),
        ("ministral", GROUPED | LOCAL_THEN_GLOBAL | {"sliding_window": 20, "head_dim": 8}),
        ("smollm3", SMOLLM3 | {"num_hidden_layers": 5}),
        ("smollm3", SMOLLM3 | QWEN_WINDOW | LOCAL_THEN_GLOBAL),
        ("qwen3", GROUPED | QWEN_WINDOW | {"max_window_layers": 0, "head_dim": 24}),
        (
            "qwen3",
            GROUPED | {"rope_parameters": YARN_ROPE | {"mscale": 2.0, "mscale_all_dim": 1.0}},
        ),
        ("llama", GROUPED | {"rope_parameters": YARN_ROPE | {"beta_fast": 4.0, "truncate": False}}),
    ],
)
def test_there_and_back(tmp, kind, settings):
    model, text = random_model(tmp / "theirs", kind, **settings), sample_text(tmp, 129)
    convert.import_model(str(tmp / "theirs"), tmp / "ours", None)
    loss = their_loss(model, text.read_bytes())
    assert math.isclose(our_loss(tmp, tmp / "ours", text), loss, rel_tol=1e-5)
    again = exported(tmp / "ours", tmp / "again")
    assert type(again) is type(model) and their_loss(again, text.read_bytes()) == loss
    assert all(torch.equal(x, again.state_dict()[name]) for name, x in model.state_dict().items())


@pytest.mark.parametrize("arch", ["llama", "qwen2", "qwen3"])
def test_a_window_and_yarn_are_exported(tmp, arch):
    model, text = random_model(tmp / "theirs", arch, **GROUPED), sample_text(tmp, 129)
    convert.import_model(str(tmp / "theirs"), tmp / "ours", None)
    (tmp / "ids.bin").write_bytes(struct.pack("<129H", *text.read_bytes()))
    flags = "-i", tmp / "ids.bin", "-j", tmp / "ids.bin", YARN, YARN_OPTIONS, "--window 9 -x 0 -o"
    train("-e", tmp / "ours", *flags, tmp / "run").succeeds()
    again = exported(checkpoint(tmp / "run", 0), tmp / "again")
    loss = their_loss(again, text.read_bytes())
    assert math.isclose(read_log(tmp / "run", "val_loss")[0], loss, rel_tol=1e-5)
    assert not math.isclose(their_loss(model, text.read_bytes()), loss, rel_tol=1e-4)
    ids = torch.tensor(list(text.read_bytes()))
    correct = again(ids[None, :-1]).logits[0].argmax(-1) == ids[1:]
    assert read_log(tmp / "run", "val_accuracy") == [correct.sum().item() / 128]


@pytest.mark.parametrize(
    "kind, flags, becomes",
    [
        ("llama", "--layer-pattern SL --window 9", "ministral"),
        ("llama", "--layer-pattern SN --window 9", "smollm3"),
        ("mistral", "--layer-pattern LS --window 9", "ministral"),
        ("qwen3", "--layer-pattern SL --window 9", "qwen3"),
        ("smollm3", "--layer-pattern NS --window 9", "smollm3"),
    ],
)
def test_a_new_pattern_is_exported(tmp, kind, flags, becomes):
    model = random_model(tmp / "theirs", kind, **GROUPED, pad_token_id=None)
    convert.import_model(str(tmp / "theirs"), tmp / "ours", None)
    text = sample_text(tmp, 129).read_bytes()
    (tmp / "ids.bin").write_bytes(struct.pack("<129H", *text))
    data = "-i", tmp / "ids.bin", "-j", tmp / "ids.bin"
    train("-e", tmp / "ours", *data, flags, "-x 0 -o", tmp / "run").succeeds()
    again = exported(tmp / "run", tmp / "again")
    loss = their_loss(again, text)
    assert again.config.model_type == becomes
    assert math.isclose(read_log(tmp / "run", "val_loss")[0], loss, rel_tol=1e-5)
    assert not math.isclose(their_loss(model, text), loss, rel_tol=1e-4)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("gpt2", {"initializer_range": 0.5}),
        ("starcoder2", GROUPED | {"sliding_window": 20}),
        ("llama", GROUPED | {"rope_parameters": LLAMA3}),
        ("mistral", GROUPED | {"sliding_window": 20, "head_dim": 16}),
        ("ministral", GROUPED | LOCAL_THEN_GLOBAL | {"sliding_window": 20, "head_dim": 8}),
        ("smollm3", SMOLLM3 | QWEN_WINDOW | LOCAL_THEN_GLOBAL),
        ("qwen2", GROUPED | QWEN_WINDOW | {"max_window_layers": 1}),
        ("qwen3", GROUPED | {"rope_parameters": dict(YARN_ROPE)}),
    ],
)
def test_greedy_tokens(tmp, kind, settings):
    """The window's edge moves through the prompt of 13 tokens, and then through the new ones."""
    torch.manual_seed(0)
    model = random_model(tmp / "theirs", kind, **settings, tie_word_embeddings=False)
    convert.import_model(str(tmp / "theirs"), tmp / "ours", None)
    prompt = b"The kettle is"
    ids = torch.tensor([list(prompt)])
    ids = model.generate(
        ids,
        max_new_tokens=40,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=None,
        attention_mask=torch.ones_like(ids),
    )
    expected = bytes(ids[0, len(prompt) :].tolist())
    assert len(expected) == 40 and len(set(expected)) > 3
    flags = (
        "-e",
        tmp / "ours",
        ["--prompt", prompt.decode()],
        "-g 40 --temperature 0 -o",
        tmp / "run",
    )
    layouts = [(1, ""), *((2, f"--cp 2 {scheme}") for scheme in SCHEMES), (2, "--tp 2 --sp")]
    for ranks, layout in layouts:
        train(*flags, layout, ranks=ranks).succeeds()
        assert weights.original_bytes(json_in(tmp / "run/samples.jsonl")["sample"]) == expected


def json_in(path):
    return json.loads(path.read_text())


def test_what_training_did_not_change_comes_back(tmp, capsys):
    ids = {"bos_token_id": 1, "eos_token_id": [1, 2], "pad_token_id": 3}
    others = {"attention_dropout": 0.1, "rope_theta": 5e4, "remark": "né"}
    model = random_model(tmp / "theirs", "llama", **GROUPED, **ids, **others)
    model.generation_config.update(do_sample=True, top_p=0.9)
    model.bfloat16().save_pretrained(tmp / "theirs")
    convert.import_model(str(tmp / "theirs"), tmp / "ours", None)
    assert "have no effect: remark" in capsys.readouterr().out
    config = json_in(tmp / "theirs/config.json")
    config |= {"rope_theta": 5e4, "rope_scaling": None, "torch_dtype": "bfloat16"}  # for version 4
    convert.export_model(tmp / "ours", tmp / "same", None)
    assert json_in(tmp / "same/config.json") == config
    before, after = ((tmp / name / "model.safetensors").read_bytes() for name in ("theirs", "same"))
    assert before == after

    (tmp / "ids.bin").write_bytes(struct.pack("<300H", *[i % 200 for i in range(300)]))
    flags = "-t 256 --rope-scaling linear --rope-factor 2 -x 1 -o"
    train("-e", tmp / "ours", "-i", tmp / "ids.bin", flags, tmp / "run").succeeds()
    train("--resume -x 2 -o", tmp / "run").succeeds()
    convert.export_model(checkpoint(tmp / "run", 2), tmp / "longer", None)
    assert "no longer exact in bfloat16" in capsys.readouterr().out
    scaling = {"rope_type": "linear", "factor": 2.0}
    config |= {"rope_scaling": scaling, "rope_parameters": scaling | {"rope_theta": 5e4}}
    config |= {"max_position_embeddings": 256, "dtype": "float32", "torch_dtype": "float32"}
    assert json_in(tmp / "longer/config.json") == config
    name = "generation_config.json"
    assert json_in(tmp / "longer" / name) == json_in(tmp / "theirs" / name)


def test_choice_of_dtype(tmp):
    train("-i", sample_text(tmp), SMALL, "-x 0 -o", tmp).succeeds()
    settings, tensors = weights.read(checkpoint(tmp, 0))
    convert.export_model(checkpoint(tmp, 0), tmp / "out", None, "bfloat16")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp / "out")
    assert torch.equal(model.lm_head.weight, tensors["tokens.weight"].bfloat16())
    assert model.dtype == torch.bfloat16
    tensors["tokens.weight"] *= 1e9
    weights.write(tmp / "large", "weights", settings, tensors)
    with rejection("embed_tokens", "--dtype float16"):
        convert.export_model(tmp / "large", tmp / "never", None, "float16")


def test_no_tensor_is_dropped(tmp):
    random_model(tmp / "theirs", "llama", **GROUPED)
    convert.import_model(str(tmp / "theirs"), tmp / "ours", None)
    settings, tensors = weights.read(tmp / "ours")
    for phrase, changed_settings, changed_tensors in [
        ("blocks.0.q_norm.weight", {}, {"blocks.0.q_norm.weight": torch.ones(8)}),
        ("model.norm.weight", {}, {"final_norm.weight": torch.ones(8)}),
        ("rope-scaling = other", {"rope-scaling": "other"}, {}),
    ]:
        weights.write(
            tmp / "odd", "weights", settings | changed_settings, tensors | changed_tensors
        )
        with rejection(phrase):
            convert.export_model(tmp / "odd", tmp / "never", None)

    path, name = tmp / "theirs/model.safetensors", "model.layers.1.self_attn.q_proj.bias"
    state = safetensors.torch.load(path.read_bytes()) | {name: torch.ones(32)}
    safetensors.torch.save_file(state, path, {"format": "pt"})
    with rejection(name):
        convert.import_model(str(tmp / "theirs"), tmp / "never", None)
    assert not (tmp / "never").exists()


def test_the_wrong_path_is_named(tmp):
    transformers.AutoConfig.for_model("llama", **SHAPE).save_pretrained(tmp)
    for path in (tmp / "model.safetensors", checkpoint(tmp, 9), checkpoint(tmp, 10)):
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with rejection("step_00000010.safetensors"):
        convert.export_model(tmp, tmp / "never", None)
    with rejection("git lfs pull"):
        convert.export_model(path, tmp / "never", None)
    for source in (tmp, path):
        with rejection("git lfs pull"):
            convert.import_model(str(source), tmp / "never", None)


def test_an_extended_model_is_exported_whole(tmp):
    text = sample_text(tmp, 257)
    train("-i", text, SMALL, "--arch llama -t 64 -x 2 --init sharp -o", tmp / "a").succeeds()
    longer = "-t 256 -x 2 --rope-theta 5e4 --rope-scaling llama3 --rope-factor 4 --dump-grads"
    train("-i", text, "-e", checkpoint(tmp / "a", 2), longer, tmp / "g", "-o", tmp / "b").succeeds()
    tool("dev/convert.py", "export", checkpoint(tmp / "b", 2), tmp / "out").succeeds()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp / "out")
    convert.import_model(str(tmp / "out"), tmp / "back", None)
    assert model.config.max_position_embeddings == 256
    assert model.config.rope_parameters["original_max_position_embeddings"] == 64
    assert tokenizer.encode("né \n\0") == list("né \n\0".encode())
    theirs = their_loss(model, tokenizer.encode(text.read_text(), verbose=False))
    assert math.isclose(our_loss(tmp / "c", tmp / "back", text), theirs, rel_tol=1e-5)
    norm = math.hypot(*(p.detach().norm() for p in exported(tmp / "g", tmp / "grads").parameters()))
    assert math.isclose(norm, read_log(tmp / "b", "grad_norm")[0], rel_tol=1e-5)


@pytest.mark.parametrize("version, dtype", [(3, torch.float32), (5, torch.bfloat16)])
def test_llmc_model(tmp, version, dtype):
    state = random_model(tmp / "theirs", "gpt2").transformer.to(dtype).state_dict()
    parts = [torch.cat([state["wte.weight"], torch.ones(8, 32, dtype=dtype)]), state["wpe.weight"]]
    for layer in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
        parts += [state[f"h.{n}.{layer}.{kind}"].t() for kind in ("weight", "bias") for n in (0, 1)]
    data = torch.cat([x.flatten() for x in [*parts, state["ln_f.weight"], state["ln_f.bias"]]])
    header = struct.pack("<256i", 20240326, version, 128, 256, 2, 4, 32, 264, *[0] * 248)
    (tmp / "model.bin").write_bytes(header + data.view(torch.uint8).numpy().tobytes())
    convert.import_model(str(tmp / "model.bin"), tmp / "ours", None)
    again = exported(tmp / "ours", tmp / "again").transformer.state_dict()
    assert all(torch.equal(x.float(), again[name]) for name, x in state.items())
    (tmp / "cut.bin").write_bytes((tmp / "model.bin").read_bytes()[:-2])
    with rejection("cut.bin", "its header makes"):
        convert.import_model(str(tmp / "cut.bin"), tmp / "never", None)


@pytest.mark.parametrize(
    "kind, settings, phrase",
    [
        ("gemma", {}, "model_type = gemma"),
        ("smollm3", SMOLLM3 | QWEN_WINDOW, "a sliding window without RoPE"),
        ("smollm3", SMOLLM3 | LOCAL_THEN_GLOBAL | {"sliding_window": 20}, "do not fit a smollm3"),
        ("qwen2", LOCAL_THEN_GLOBAL, "sliding_window = None"),
        ("starcoder2", LOCAL_THEN_GLOBAL | {"sliding_window": 20}, "do not fit a starcoder2"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("gpt2", {"activation_function": "relu"}, "activation_function = relu"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("starcoder2", {"use_bias": False}, "use_bias"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"head_dim": 256}, "head size is 256"),
        ("llama", {"sliding_window": 16}, "sliding_window = 16"),
        ("llama", {"is_causal": False}, "is_causal = False"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved = True"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "= dynamic"),
        ("llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 8.0}}, "high_freq_factor"),
    ],
)
def test_import_rejects(tmp, kind, settings, phrase):
    transformers.AutoConfig.for_model(kind, **SHAPE | settings).save_pretrained(tmp)
    with rejection(phrase):
        convert.import_model(str(tmp), tmp / "never", None)


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--arch gpt2 --kv-heads 1", "--kv-heads 1"),
        ("--arch gpt2 --window 9", "--window 9"),
        ("--arch gpt --window 9 --layer-pattern SL", "a window in only some layers"),
        ("--arch qwen3 --layer-pattern LN", "layers without RoPE, which no class"),
    ],
)
def test_export_rejects(tmp, flags, phrase):
    train("-i", sample_text(tmp), SMALL, flags, "-x 0 -o", tmp).succeeds()
    with rejection(phrase):
        convert.export_model(checkpoint(tmp, 0), tmp / "never", None)
    assert not (tmp / "never").exists()


def test_any_path_and_prompt_stay_text(tmp):
    """The safetensors library reads the header, and its checksums agree with zlib's."""
    odd = sample_text(tmp).rename(tmp / 'a"\\\x1b\udcff\uf7ff')
    train("-i", odd, SMALL, "-t 16 -x 1 -g 1 --prompt", ["\udc80é\n"], "-o", tmp / "a").succeeds()
    assert weights.read(checkpoint(tmp / "a", 1))[0]["prompt"] == "\uf780é\n"
    assert json.loads((tmp / "a/samples.jsonl").read_text())["prompt"] == "\uf780é\n"
