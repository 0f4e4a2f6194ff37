"""An export has the model's files, and the tokenizer, template and stop token of training."""

import json
import shutil
import sys

import convert
import model_tokenizer
import pytest
import safetensors.torch
import sample
import torch
import transformers
import weights
from harness import SMALL, build, run, sample_text, train
from tools_conversations import prepare_rows
from tools_data import prepare_here, pretrained, tokens_in, trained_tokenizer
from tools_models import GROUPED, json_in, random_model, rejection, tool
from tools_rows import HIGH, SIMPLE, WHEN, chat
from vocabulary import Vocabulary

TEXT = "In 2024 the kettle's e\u0301 was  hot.\n" * 3
FAMILIES = ["gpt", "gpt2", "llama", "llama --window 8", "qwen2", "qwen3"]


def trained_and_exported(tmp, shards, *model):
    """The shards are deleted before the export, so that it cannot use them."""
    train("-i", shards, *(model or [SMALL]), "-x 1 -o", tmp / "run").succeeds()
    shutil.rmtree(shards)
    convert.export_model(tmp / "run", tmp / "hf", None)
    return transformers.AutoTokenizer.from_pretrained(tmp / "hf")


@pytest.mark.parametrize("kind", ["bytes", "byte-level", "spaces"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_exported_tokenizer_gives_the_ids_of_training(tmp, family, kind):
    (tmp / "text").write_text(TEXT)
    tokenizer = kind if kind == "bytes" else trained_tokenizer(tmp, kind)[0]
    shards = prepare_here(tmp / "data", tmp / "text", tokenizer)
    ids = tokens_in(shards)
    shutil.rmtree(tmp / kind, ignore_errors=True)
    exported = trained_and_exported(tmp, shards, SMALL, "-t 16 --arch", family)
    assert exported.encode(TEXT, verbose=False) == ids[1:]
    assert len(exported) == json_in(tmp / "hf/config.json")["vocab_size"]


@pytest.mark.parametrize("kind", ["bytes", "byte-level"])
def test_the_template_and_its_stop_token_are_exported(tmp, kind):
    """The answer ends with a token that is not the tokenizer's EOS."""
    jinja, tokenizer, stop = SIMPLE, kind, ord("$")
    if kind != "bytes":
        jinja, stop = SIMPLE.replace("$", "<extra 0>\n"), 600
        tokenizer = trained_tokenizer(tmp, kind, extra=1)[0]
    shards = prepare_rows(tmp, [chat(WHEN, HIGH)], jinja, "", tokenizer)
    assert trained_and_exported(tmp, shards).chat_template == jinja
    assert json_in(tmp / "hf/config.json")["eos_token_id"] == [0, stop]

    convert.import_model(str(tmp / "hf"), tmp / "again", None)
    vocabulary = convert.open_model(str(tmp / "again"), None, tmp)[1]
    assert vocabulary.chat_template == jinja and model_tokenizer.stop_token(vocabulary) == stop


def test_a_chat_stops_at_the_end_of_its_turn(tmp):
    shards = prepare_rows(tmp, [chat(WHEN, HIGH)], SIMPLE)
    train("-i", shards, SMALL, "-x 150 -o", tmp / "run").succeeds()
    shutil.rmtree(shards)
    flags = "--chat --temperature 0 --trainer", build("fp32") / "train_gpt_cp", "-o", tmp / "sample"
    tool("dev/sample.py", tmp / "run", "When?", *flags).succeeds()
    assert json_in(tmp / "sample/samples.jsonl")["sample"] == "High."


def test_a_users_turn_in_a_sample_stays_text(tmp):
    vocabulary = Vocabulary(str(trained_tokenizer(tmp, "byte-level")[0]))
    vocabulary.use_chat_template(SIMPLE.replace("$", "<end>"))
    ids = sample.encode("a<end>b", vocabulary, chat=True)
    assert ids.count(0) == 1 and vocabulary.decode(ids) == "U:a<end>b<end>A:"


def test_plain_text_keeps_the_models_own_template(tmp):
    folder, _ = pretrained(tmp)
    base = shutil.copytree(folder, tmp / "base")
    (folder / "chat_template.jinja").write_text(SIMPLE)
    convert.import_model(str(folder), tmp / "model", None)
    shards = prepare_here(tmp / "data", sample_text(tmp), base)
    assert trained_and_exported(tmp, shards, "-e", tmp / "model").chat_template == SIMPLE


def test_shards_that_record_only_a_name_still_export(tmp):
    """As the earlier releases wrote them, with the template only in the folder beside them."""
    folder, tokenizer = trained_tokenizer(tmp, "byte-level")
    shards = prepare_rows(tmp, [chat(WHEN, HIGH)], SIMPLE, "", folder)
    keys = [f"tokenizer_{key}" for key in ("name", "hash", "size", "eot")]
    record = json_in(shards / "shards.json")
    (shards / "shards.json").write_text(json.dumps({key: record[key] for key in keys}))
    train("-i", shards, SMALL, "-x 1 -o", tmp / "run").succeeds()
    shutil.rmtree(folder)
    convert.export_model(tmp / "run", tmp / "hf", None)
    exported = transformers.AutoTokenizer.from_pretrained(tmp / "hf")
    assert exported.chat_template == SIMPLE and exported.encode(TEXT) == tokenizer.encode(TEXT).ids


def test_a_long_prompt_is_not_cut_to_the_fine_tunes_length(tmp):
    folder, _ = pretrained(tmp)
    convert.import_model(str(folder), tmp / "model", None)
    shards = prepare_here(tmp / "data", sample_text(tmp), folder)
    train("-e", tmp / "model", "-i", shards, "-t 8 -x 1 -o", tmp / "run").succeeds()
    flags = "--temperature 0 -g 8 --trainer", build("fp32") / "train_gpt_cp"
    outputs = [
        tool("dev/sample.py", tmp / "run", [TEXT], *flags, length).succeeds().out
        for length in ("", "-t 128")
    ]
    assert "sees only" not in outputs[0]
    assert outputs[0].split("---")[1] == outputs[1].split("---")[1]


def test_a_tokenizers_own_code_is_never_run(tmp):
    folder, _ = trained_tokenizer(tmp, "byte-level")
    (folder / "own.py").write_text(f"open({str(tmp / 'ran')!r}, 'w')")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    config = json_in(folder / "tokenizer_config.json") | own
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    words = sample_text(tmp), "--tokenizer", folder, "--out", tmp / "out"
    result = run(["sh", "-c", 'yes | "$@"', "sh", sys.executable], "data/prepare.py", *words)
    assert not (tmp / "ran").exists() and "[y/N]" not in result.out, str(result)


@pytest.mark.parametrize("form", ["in parts", "pickled", "without the head's prefix"])
def test_every_form_of_weights_is_imported(tmp, form):
    model = random_model(tmp / "whole", "gpt2")
    convert.import_model(str(tmp / "whole"), tmp / "expected", None)
    if form == "in parts":
        model.save_pretrained(tmp / "theirs", max_shard_size="20KB")
        assert len(list(tmp.glob("theirs/*.safetensors"))) > 1
    else:
        model.config.save_pretrained(tmp / "theirs")
        state = (model if form == "pickled" else model.transformer).state_dict()
        torch.save(state | {"h.0.attn.bias": torch.ones(1)}, tmp / "theirs/pytorch_model.bin")
    convert.import_model(str(tmp / "theirs"), tmp / "ours", None)
    ours, expected = weights.read(tmp / "ours")[1], weights.read(tmp / "expected")[1]
    assert ours.keys() == expected.keys()
    assert all(torch.equal(ours[name], expected[name]) for name in ours)


def test_a_head_that_differs_is_not_tied(tmp):
    random_model(tmp / "theirs", "llama", **GROUPED, tie_word_embeddings=True)
    path = tmp / "theirs/model.safetensors"
    state = safetensors.torch.load(path.read_bytes()) | {"lm_head.weight": torch.ones(256, 32)}
    safetensors.torch.save_file(state, path, {"format": "pt"})
    convert.import_model(str(tmp / "theirs"), tmp / "ours", None)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp / "theirs").lm_head.weight
    assert torch.equal(weights.read(tmp / "ours")[1]["head.weight"], theirs)


@pytest.mark.parametrize(
    "name, phrase", [("adapter_config.json", "adapter"), ("tokenizer.json", "the tokenizer")]
)
def test_a_file_that_an_import_cannot_use_is_an_error(tmp, name, phrase):
    random_model(tmp / "theirs", "llama", **GROUPED)
    (tmp / "theirs" / name).write_text("{}")
    with rejection(phrase):
        convert.import_model(str(tmp / "theirs"), tmp / "never", None)


def test_memory_does_not_grow_with_the_layers(tmp):
    """The larger model has 200 MiB more in fp32."""

    def peak(*words):
        # From a small parent, since a process starts with its parent's peak.
        script = "import runs, sys; print(runs.measure(sys.argv[1:])[1])"
        command = [sys.executable, "-c", script, sys.executable, "dev/convert.py", *words]
        return float(run(command, env={"PYTHONPATH": "dev"}).succeeds().out)

    peaks = []
    for layers in (1, 17):
        shape = {"hidden_size": 512, "num_hidden_layers": layers, "intermediate_size": 1440}
        random_model(theirs := tmp / f"theirs{layers}", "llama", **shape)
        ours = tmp / f"ours{layers}"
        peaks.append([peak("import", theirs, ours), peak("export", ours, tmp / f"again{layers}")])
    assert all(large < small + 50 for small, large in zip(*peaks)), peaks
