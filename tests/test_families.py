"""Hugging Face folders on our own network, against transformers."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import model
from model import ModelError, checkpoints
from model.backends import Limits
from model.checkpoints.families.keys import NotOurs
from model.checkpoints.families.table import BY_MODEL_TYPE
from model.checkpoints.record import HEAD
from model.checkpoints.writing import write_safetensors
from model.loading import export
from model.loading.assemble import open_model
from model.loading.building import build_network
from model.loading.placement import CPU, Plan
from model.networks.formats import FP32
from tests.hugging_face import ATTENDING, SMALL, VISION, save_model
from tests.support import assert_close, edit_json, read_json

GROUPED = ATTENDING | {"num_key_value_heads": 2}
IDS = torch.randint(320, (90,), generator=torch.Generator().manual_seed(0)).tolist()
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
OLD = {"without": ["rope_parameters", "layer_types"]}  # as transformers 4 wrote it

NO_PAD = {"pad_token_id": None}
NEO = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 8}
FAIRSEQ = ATTENDING | {"ffn_dim": 48, "init_std": 0.2}
GEMMA = GROUPED | {"head_dim": 16, "sliding_window": 8, "query_pre_attn_scalar": 12}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **values}}


OURS = {
    "llama": ("llama", GROUPED, {}),
    "tied, biased": ("llama", ATTENDING | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}, {}),
    "own head size": ("llama", GROUPED | {"head_dim": 12, "hidden_act": "relu2"}, {}),
    "linear": ("llama", GROUPED | rope("linear", factor=3.0), {}),
    "dynamic": ("llama", GROUPED | rope("dynamic", factor=3.0), {}),
    "llama3": ("llama", GROUPED | rope("llama3", **LLAMA3), {}),
    "old llama3": ("llama", GROUPED, OLD | {"rope_theta": 70, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "defaults": ("llama", ATTENDING, {"without": ["rope_parameters", "rms_norm_eps", "head_dim", "num_key_value_heads", "hidden_act", "tie_word_embeddings"]}),
    "mistral": ("mistral", GROUPED, {}),
    "mistral, sliding": ("mistral", GROUPED | {"sliding_window": 8}, {}),
    "mistral, null window": ("mistral", GROUPED | {"sliding_window": None, "head_dim": 16}, {}),
    "qwen2": ("qwen2", GROUPED | {"tie_word_embeddings": True}, {}),
    "qwen2, unused window": ("qwen2", GROUPED, OLD | SLIDING | {"use_sliding_window": False}),
    "qwen2, sliding": ("qwen2", GROUPED | SLIDING, {}),
    "old qwen2, sliding": ("qwen2", GROUPED, OLD | SLIDING),
    "old yarn": ("qwen2", GROUPED, OLD | {"rope_scaling": {"type": "yarn", "factor": 4.0, **TRAINED}}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 16}, {}),
    "qwen3, biased": ("qwen3", GROUPED | {"attention_bias": True}, {"without": ["head_dim"]}),
    "yarn": ("qwen3", GROUPED | rope("yarn", factor=3.0, beta_fast=4.0, truncate=False, mscale=2.0, mscale_all_dim=1.0, **TRAINED), {}),
    "neox": ("gpt_neox", ATTENDING, {}),
    "neox, serial": ("gpt_neox", ATTENDING | {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast", "tie_word_embeddings": True}, {}),
    "old neox": ("gpt_neox", ATTENDING, OLD | {"rotary_pct": 0.5, "rotary_emb_base": 300, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    "gpt2, relu": ("gpt2", ATTENDING | {"activation_function": "relu", "scale_attn_weights": False}, {}),
    "bigcode": ("gpt_bigcode", ATTENDING, {}),
    "bigcode, all heads": ("gpt_bigcode", ATTENDING | {"multi_query": False, "n_inner": 40, "scale_attn_weights": False}, {}),
    "bloom": ("bloom", SMALL | {"n_head": 4}, {}),
    "old bloom": ("bloom", SMALL | {"hidden_size": 36, "n_head": 6}, {"without": ["hidden_size", "n_head"], "n_embed": 36, "num_attention_heads": 6}),
    "neo": ("gpt_neo", ATTENDING | NEO, {}),
    "gptj": ("gptj", ATTENDING | {"rotary_dim": 4}, {}),
    "opt": ("opt", FAIRSEQ, {}),
    "opt, no biases": ("opt", FAIRSEQ | {"enable_bias": False, "tie_word_embeddings": False}, {}),
    "xglm": ("xglm", FAIRSEQ, {}),
    "xglm, unscaled": ("xglm", FAIRSEQ | {"scale_embedding": False}, {}),
    "phi": ("phi", ATTENDING, {}),
    "old phi, tied": ("phi", GROUPED | {"qk_layernorm": True, "tie_word_embeddings": True}, OLD | {"partial_rotary_factor": 0.75}),
    "phi3": ("phi3", GROUPED | NO_PAD | {"sliding_window": 8, "partial_rotary_factor": 0.5}, {}),
    "arcee": ("arcee", GROUPED | {"mlp_bias": True}, {}),
    "nemotron": ("nemotron", GROUPED, {}),
    "persimmon": ("persimmon", ATTENDING, {}),
    "stablelm": ("stablelm", GROUPED | {"use_qkv_bias": True}, {}),
    "stablelm, parallel": ("stablelm", GROUPED | {"use_parallel_residual": True}, {}),
    "smollm3": ("smollm3", GROUPED | NO_PAD | {"num_hidden_layers": 5}, {}),
    "old smollm3, sliding": ("smollm3", GROUPED | NO_PAD | SLIDING | {"no_rope_layer_interval": 2}, {"without": ["layer_types", "no_rope_layers"]}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, {}),
    "old gemma2": ("gemma2", GEMMA, OLD),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7}, {}),
    "gemma3, wide window": ("gemma3_text", GEMMA | {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"]}, {}),
    "old gemma3": ("gemma3_text", GEMMA, OLD | {"sliding_window_pattern": 2, "rope_theta": 900, "rope_local_base_freq": 30, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3 with vision": ("gemma3", {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4}, {}),
}  # fmt: skip
THEIRS = {
    "norms after": ("opt", FAIRSEQ | {"do_layer_norm_before": False, "word_embed_proj_dim": 16}, {}),
    "projected": ("opt", FAIRSEQ | {"word_embed_proj_dim": 16}, {}),
    "residual from the norm": ("bloom", SMALL | {"n_head": 4, "apply_residual_connection_post_layernorm": True}, {}),
    "phi3 longrope": ("phi3", GROUPED | NO_PAD | TRAINED | rope("longrope", short_factor=[1.5] * 4, long_factor=[1.5] * 4), {}),
    "a norm for each head": ("stablelm", GROUPED | {"qk_layernorm": True}, {}),
    "activation": ("llama", GROUPED | {"hidden_act": "mish"}, {}),
    "longrope": ("llama", GROUPED | rope("longrope", short_factor=[1.5] * 4, long_factor=[2.0] * 4, factor=1.0), {}),
    "odd rotation": ("gpt_neox", ATTENDING, OLD | {"rotary_pct": 0.4}),
    "mixed layers": ("mistral", GROUPED | {"sliding_window": 8}, {"layer_types": ["sliding_attention"] * 2}),
}  # fmt: skip


@pytest.mark.parametrize("name", OURS | THEIRS)
def test_a_family_equals_transformers(name, tmp_path):
    kind, sizes, changes = (OURS | THEIRS)[name]
    theirs = save_model(tmp_path, kind, sizes, **changes)
    loaded = model.load(tmp_path, device="cpu")
    assert (loaded.facts["running"]["backend"] == "CPU kernels") == (name in OURS)
    assert loaded.facts["layout"] == f"Hugging Face {kind}"
    assert_close(loaded.logits(IDS), theirs(torch.tensor([IDS])).logits[0])


def test_every_family_is_tried():
    assert {kind for kind, _, _ in OURS.values()} == BY_MODEL_TYPE.keys()


@pytest.mark.parametrize("name", OURS)
def test_what_the_table_writes_gives_the_same_logits_here_and_in_transformers(name, tmp_path):
    """Only the config and the weights of our network are carried over."""
    kind, sizes, changes = OURS[name]
    wanted = save_model(tmp_path / "source", kind, sizes, **changes)(torch.tensor([IDS])).logits[0]
    ours, family = open_model(tmp_path / "source", None, None).checkpoint, BY_MODEL_TYPE[kind]
    assert family.fitted(ours.config) == ours.config

    (out := tmp_path / "out").mkdir()
    settings = family.write_config(ours.config, tied=HEAD not in ours.weights)
    settings |= {"vision_config": VISION, "mm_tokens_per_image": 4} if kind == "gemma3" else {}
    (out / "config.json").write_text(json.dumps(settings), encoding="utf-8")
    write_safetensors(out / "model.safetensors", family.write_weights(ours.weights, ours.config))
    shutil.copy(tmp_path / "source/tokenizer.json", out)
    assert open_model(out, None, None).checkpoint.config == ours.config
    assert_close(model.load(out, device="cpu").logits(IDS), wanted)
    theirs = hf.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    assert type(theirs).__name__ == family.architecture
    assert_close(theirs(torch.tensor([IDS])).logits[0], wanted)


@pytest.mark.parametrize("name", OURS)
def test_an_absent_key_has_transformers_default(name):
    kind, sizes, _ = OURS[name]
    family, compared = BY_MODEL_TYPE[kind], 0
    whole = json.loads(hf.AutoConfig.for_model(kind, **sizes).to_json_string(use_diff=False))
    text = whole.get("text_config", whole)
    assert family.tied == type(hf.AutoConfig.for_model(kind, **sizes)).tie_word_embeddings
    for key in text.keys() - {"model_type"}:
        rest = {other: value for other, value in text.items() if other != key}
        settings = rest if text is whole else whole | {"text_config": rest}
        try:
            ours = family.read_config(settings)
        except NotOurs:
            continue
        filled = hf.CONFIG_MAPPING[kind].from_dict(json.loads(json.dumps(settings)))
        theirs = family.read_config(json.loads(filled.to_json_string(use_diff=False)))
        assert ours == theirs, key
        compared += 1
    assert compared > 10


@pytest.mark.parametrize("name", OURS)
def test_any_value_of_any_key_is_read_or_left_to_transformers(name):
    kind, sizes, _ = OURS[name]
    whole = json.loads(hf.AutoConfig.for_model(kind, **sizes).to_json_string())
    text, read = whole.get("text_config", whole), 0
    odd = (None, True, -1, 0, 1, 3, 0.5, 1e400, 1 << 39, "x", [], [[]], [[[], 1 << 39]], {"a": {}})
    for key in (*text, "rope_scaling", "layer_types", "head_dim"):
        for value in odd:
            changed = text | {key: value}
            try:
                config = BY_MODEL_TYPE[kind].read_config(
                    changed if text is whole else whole | {"text_config": changed}
                )
            except NotOurs:
                continue
            assert config.heads % config.kv_heads == 0 and config.layers < 8, (key, value)
            read += 1
    assert read


def test_googles_gemma_3_config_leaves_out_the_default_sizes(tmp_path):
    sizes = {
        "vocab_size": 262_208,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "intermediate_size": 8,
    }
    wrapper = {"text_config": sizes, "vision_config": VISION, "mm_tokens_per_image": 4}
    theirs = save_model(tmp_path, "gemma3", wrapper)
    edit_json(tmp_path / "config.json", text_config={k: sizes[k] for k in list(sizes)[1:]})
    assert "vocab_size" not in read_json(tmp_path / "config.json")["text_config"]
    source = checkpoints.find(tmp_path)
    checkpoint = checkpoints.interpret(source, checkpoints.open_files(source))
    network = build_network(checkpoint, Plan(CPU, FP32, torch.float32, Limits()))
    ids = torch.tensor([IDS[:9]])
    assert_close(network.head(network(ids)), theirs(ids).logits)


@pytest.mark.parametrize("name", ["bloom", "opt", "xglm", "neo", "gemma2"])
def test_a_body_that_was_saved_without_its_head_is_read(name, tmp_path):
    """BLOOM's and OPT's own files are such."""
    theirs = save_model(tmp_path, *OURS[name][:2])
    stored = load_file(tmp_path / "model.safetensors")
    bare = {key.partition(".")[2]: weight.clone() for key, weight in stored.items()}
    save_file(bare, tmp_path / "model.safetensors")
    loaded = model.load(tmp_path, device="cpu")
    assert loaded.facts["running"]["backend"] == "CPU kernels"
    assert_close(loaded.logits(IDS), theirs(torch.tensor([IDS])).logits[0])


def rewrite_weights(folder, change):
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def test_the_buffers_of_old_checkpoints_are_passed_over(tmp_path):
    theirs = save_model(tmp_path, "gpt_neox", ATTENDING)
    names = ("bias", "masked_bias", "rotary_emb.inv_freq")
    buffers = {f"gpt_neox.layers.0.attention.{name}": torch.ones(1) for name in names}
    rewrite_weights(tmp_path, lambda weights: weights.update(buffers))
    loaded = model.load(tmp_path, device="cpu")
    assert loaded.facts["running"]["backend"] == "CPU kernels"
    assert_close(loaded.logits(IDS), theirs(torch.tensor([IDS])).logits[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("model.layers.1.mlp.up_proj.weight"), "lacks.*up_proj"),
        (lambda w: w.pop("lm_head.weight"), "lacks.*lm_head"),
        (
            lambda w: w.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}),
            "q_proj.bias",
        ),
    ],
)
def test_a_missing_or_unknown_weight_is_named(tmp_path, change, message):
    save_model(tmp_path, "llama", GROUPED)
    rewrite_weights(tmp_path, change)
    with pytest.raises(ModelError, match=message):
        model.load(tmp_path, device="cpu")


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_convert_keeps_the_family(kind, tmp_path):
    theirs = save_model(tmp_path / "source", kind, ATTENDING)
    export.convert(tmp_path / "source", tmp_path / "out")
    converted = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(converted) is type(theirs)
    assert_close(converted(torch.tensor([IDS])).logits, theirs(torch.tensor([IDS])).logits)
