"""Every kind of model trains, and its result computes what was trained, here and in its own tools."""

import argparse
import shutil

import peft
import pytest
import torch
import transformers as hf

import model
from model import ModelError
from mpu_compat.safe_load import load
from tests.contract import CONFIGS
from tests.hugging_face import ATTENDING, SMALL, save_model
from tests.support import DATA, assert_close, edit_json, heads_of, read_json, saved_path, write_json
from tests.tuning import (
    ENGLISH,
    RUSSIAN,
    TOKENIZER,
    assert_result_is_what_was_trained,
    assert_same_state,
    events,
    our_gpt,
    sentences,
    text_file,
    tiny_gpt2,
    tune,
)

METHODS = pytest.mark.parametrize("method", ["full", "lora"])
IDS = list(range(5, 25))
OTHERS = {
    "llama": ATTENDING | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen2": ATTENDING | {"num_key_value_heads": 2},
    "gpt_neox": ATTENDING | {"attention_bias": False},
    # These only transformers runs.
    "phi": ATTENDING,
    "gemma2": ATTENDING | {"head_dim": 8, "num_key_value_heads": 2, "final_logit_softcapping": 3.0},
    "mamba": SMALL,
    "falcon": ATTENDING,
    "rwkv": {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 3, "rescale_every": 1},
}


def assert_their_tools_agree(output, ours):
    adapter = (output / "adapter_config.json").exists()
    kind = peft.AutoPeftModelForCausalLM if adapter else hf.AutoModelForCausalLM
    theirs = kind.from_pretrained(output, dtype=torch.float32)
    assert_close(theirs(torch.tensor([IDS])).logits[0], ours.logits(IDS), 2e-4)


def fingerprints(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@METHODS
@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "xglm"])  # no form of ours
@pytest.mark.slow
def test_every_variant_of_the_block(name, method, tmp_path):
    outcome = tune(our_gpt(tmp_path / "source", CONFIGS[name]), tmp_path, method=method)
    loaded = assert_result_is_what_was_trained(outcome)
    if loaded.facts["layout"] == "Solotron GPT":
        assert name in ("sparse", "yarn", "bloom", "grouped alibi", "squared relu", "gated relu")
        with pytest.raises(ValueError, match="solotron_gpt"):
            hf.AutoConfig.from_pretrained(outcome.output)
    else:
        assert_their_tools_agree(outcome.output, loaded)


@METHODS
@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.slow
def test_hugging_face_families_stay_what_they_are(kind, method, tmp_path):
    source = tmp_path / "source"
    save_model(source, kind, OTHERS[kind])
    (source / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-8")
    before = fingerprints(source)
    outcome = tune(
        source, tmp_path, method=method, block_size=24, checkpointing=True, sample_every=3
    )
    loaded = assert_result_is_what_was_trained(outcome)
    assert_their_tools_agree(outcome.output, loaded)
    assert loaded.facts["layout"].startswith(f"Hugging Face {kind}")
    assert fingerprints(source) == before and not (outcome.output / "base").exists()
    assert hf.AutoTokenizer.from_pretrained(outcome.output).chat_template == "{{ messages }}"


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("kind", ["gpt2", "phi", "rwkv"])
@pytest.mark.slow
def test_a_lora_over_narrow_weights_serves_the_whole_ones(kind, precision, tmp_path):
    source = DATA / "rwkv4" if kind == "rwkv" else tmp_path / "source"
    if kind != "rwkv":
        tiny_gpt2(source) if kind == "gpt2" else save_model(source, kind, OTHERS[kind])
    options = {"precision": precision, "max_steps": 12, "learning_rate": 0.01, "sample_every": 12}
    outcome = tune(source, tmp_path, method="lora", **options)
    assert events(outcome.output, "start")[0]["precision"] == precision
    assert_result_is_what_was_trained(outcome, 0.08)


@METHODS
@pytest.mark.parametrize("name", ["lightconv", "dynamicconv_adaptive", "fairseq-later", "rwkv4"])
def test_rwkv_and_fairseq_files_keep_their_sources_names_and_shapes(name, method, tmp_path):
    folder = saved_path(name) if name == "fairseq-later" else DATA / name
    [file] = [folder] if folder.is_file() else folder.glob("*.pt*")
    words = model.load(file).decode(range(4, 60))
    outcome = tune(file, tmp_path, data=text_file(tmp_path, [words] * 9), method=method)
    assert_result_is_what_was_trained(outcome)
    with torch.serialization.safe_globals([argparse.Namespace]):
        ours, theirs = torch.load(next(outcome.output.glob("*.pt*"))), load(file)
    if name != "rwkv4":
        assert ours["args"] == theirs["args"] and ours.get("cfg") == theirs.get("cfg")
        assert "lr_scheduler_state" in ours["optimizer_history"][-1]
        assert ours["extra_state"]["train_iterator"]["epoch"] and "last_optimizer_state" not in ours
        ours, theirs = ours["model"], theirs["model"]
    assert {n: w.shape for n, w in ours.items()} == {n: w.shape for n, w in theirs.items()}


@METHODS
@pytest.mark.parametrize(
    "name", ["rugpt2-mp2", "megatron-v3", "rwkv4", "dynamicconv", "dynamicconv_adaptive", "phi"]
)
def test_special_tokens_join_any_vocabulary(name, method, tmp_path):
    source, heads = DATA / name, None
    if name == "phi":
        save_model(source := tmp_path / "source", name, OTHERS[name])
    else:
        heads = heads_of(name)
    before = model.load(source, num_attention_heads=heads)
    lines = sentences(60, RUSSIAN if "rugpt" in name else ENGLISH)
    if "conv" in name:
        lines = [before.decode(range(4, 12))] * 60
    data = text_file(tmp_path, [f"<q> {line} [конец]" for line in lines])
    options = {"special_tokens": ["<q>", "[конец]"], "num_attention_heads": heads}
    after = assert_result_is_what_was_trained(
        tune(source, tmp_path, data=data, method=method, **options)
    )
    assert after.encode(lines[0]) == before.encode(lines[0])
    assert after.encode("[конец]")[len(after.encode("")) :] == [before.tokenizer.rows + 1]
    assert after.tokenizer.end_ids == before.tokenizer.end_ids
    assert after.decode(after.encode("<q>")) == "<q>"


@pytest.mark.parametrize("kind", ["gpt_neox", "openai-gpt"])
def test_new_rows_are_saved_under_each_familys_names(kind, tmp_path):
    save_model(tmp_path / "source", kind, OTHERS.get(kind) or SMALL | {"num_attention_heads": 4})
    write_json(
        tmp_path / "source/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}
    )
    outcome = tune(
        tmp_path / "source", tmp_path, method="lora", special_tokens="<q>", block_size=24
    )
    assert_their_tools_agree(outcome.output, assert_result_is_what_was_trained(outcome))


def test_a_megatron_adapter_takes_its_base_along_and_can_be_tuned_again(tmp_path):
    data = text_file(tmp_path, sentences(60, RUSSIAN))
    options = {"data": data, "method": "lora", "learning_rate": 0.01}
    first = tune(DATA / "rugpt2-fp16", tmp_path, "first", num_attention_heads=4, **options)
    loaded = assert_result_is_what_was_trained(first)
    assert_their_tools_agree(first.output, loaded)
    moved = shutil.move(first.output, tmp_path / "moved")
    assert torch.equal(model.load(moved / "checkpoint-3").logits(IDS), loaded.logits(IDS))
    second = tune(moved, tmp_path, "second", **options)
    assert second.first_eval_loss == pytest.approx(first.eval_loss, abs=1e-4)
    shutil.rmtree(moved)
    assert_their_tools_agree(second.output, assert_result_is_what_was_trained(second))


SMALL_NEW = {"layers": 2, "width": 32, "block_size": 24, "max_steps": 30, "learning_rate": 0.01}
LIGHTCONV_LM = {
    "schedule": "inverse-sqrt",
    "warmup_steps": 5,
    "adam_beta2": 0.98,
    "weight_decay": 1e-4,
    "max_grad_norm": 0,
    "label_smoothing": 0.1,
    "dropout": 0.1,
    "input_dropout": 0.3,
    "weight_dropout": 0.1,
    "kernel_sizes": [3, 7],
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt", {}),
        ("gpt", {"tokenizer": DATA / "rugpt2-fp16/vocab.bpe"}),
        ("rwkv", {"vocab_size": 0}),
        ("rwkv", {"tokenizer": TOKENIZER, "special_tokens": "<new>"}),
        ("lightconv", {"vocab_size": 0, "special_tokens": "<new>"}),
        ("dynamicconv", LIGHTCONV_LM),
    ],
)
def test_a_new_model_learns_and_resumes(family, options, tmp_path):
    lines = sentences(100, RUSSIAN)
    options = SMALL_NEW | options | {"from_scratch": family, "data": text_file(tmp_path, lines)}
    outcome = tune(None, tmp_path, save_every=20, **options)
    loaded = assert_result_is_what_was_trained(outcome)
    assert outcome.eval_loss < outcome.first_eval_loss / 2
    assert loaded.decode(loaded.encode(lines[0])).replace(" .", ".") == lines[0].replace(" .", ".")
    again = shutil.copytree(outcome.output, tmp_path / "again")
    shutil.rmtree(again / "checkpoint-30")
    model.finetune(output=again, resume=True)
    assert_same_state(again, outcome.output)


@pytest.mark.parametrize(
    "change",
    [
        {"heads": 0},
        {"layers": 10**9},
        {"heads": 5},
        {"norm": "x"},
        {"sparsity": {"window": 0, "layers": []}},
    ],
)
def test_a_malformed_config_of_our_own_form_is_refused(change, tmp_path):
    config = our_gpt(tmp_path / "model", CONFIGS["sparse"]) / "config.json"
    edit_json(config, network=read_json(config)["network"] | change)
    with pytest.raises(ModelError, match="malformed"):
        model.load(config)
    edit_json(config, solotron_format=2)
    with pytest.raises(ModelError, match="newer Solotron"):
        model.load(config)
