"""Hugging Face folders on our own network, against transformers."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import model
from model import ModelError
from model.loading import export
from tests.hugging_face import ATTENDING, save_model
from tests.support import assert_close

GROUPED = ATTENDING | {"num_key_value_heads": 2}
IDS = torch.randint(320, (90,), generator=torch.Generator().manual_seed(0)).tolist()
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
OLD = {"without": ["rope_parameters", "layer_types"]}  # as transformers 4 wrote it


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
}  # fmt: skip
THEIRS = {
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
