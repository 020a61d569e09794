"""Whatever `finetune` writes opens here and in transformers or peft, with the same logits."""

import os
import random
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import model
from model import ModelError
from model.training.learners.transformers_learner import TransformersLearner
from tests.hugging_face import ATTENDING, VISION
from tests.support import assert_close, edit_json, read_json, write_json
from tests.test_training_results import IDS, assert_their_tools_agree
from tests.tuning import TOKENIZER, assert_result_is_what_was_trained, sentences, text_file, tune

GROUPED = ATTENDING | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = ATTENDING | {
    **{"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 8},
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
}
ROUTED = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "n_shared_experts": 1},
}
IDS_OF_ENDS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
GEMMA3 = {"text_config": GROUPED | IDS_OF_ENDS, "vision_config": VISION, "mm_tokens_per_image": 4}
MIXTURES = {
    "mixtral": LOCAL_EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
    "olmoe": ATTENDING | {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": LOCAL_EXPERTS,
    "gpt_oss": LOCAL_EXPERTS,
    "phimoe": LOCAL_EXPERTS,
    "deepseek_v3": LATENT | ROUTED,
    "glm4_moe": GROUPED | ROUTED,
    "jamba": GROUPED
    | {
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
    },
}
WRAPPERS = {
    "gemma3": GEMMA3,
    "gemma3 untied": GEMMA3
    | {"tie_word_embeddings": False}
    | {"text_config": GEMMA3["text_config"] | {"tie_word_embeddings": False}},
}
FAMILIES = {
    **MIXTURES,
    **WRAPPERS,
    **dict.fromkeys(("llama", "mistral", "qwen3", "gemma", "gemma3_text", "smollm3"), GROUPED),
    **dict.fromkeys(("granite", "olmo2", "cohere", "phi3", "starcoder2", "glm4"), GROUPED),
    **dict.fromkeys(("gpt2", "gpt_neox", "phi", "bloom", "gpt_bigcode", "falcon"), ATTENDING),
    "stablelm": ATTENDING | {"num_key_value_heads": 2},
    "gptj": ATTENDING | {"rotary_dim": 4},
    "gpt_neo": ATTENDING | {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "opt": ATTENDING | {"ffn_dim": 48},
    "opt projected": ATTENDING | {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "gemma2": GROUPED,
    "nemotron": GROUPED,
    "xglm": ATTENDING | {"ffn_dim": 48},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba": ATTENDING,
}
WAYS = [(method, added) for method in ("lora", "full") for added in (False, True)]


def cases():
    """CI takes one way for each family, and the hard ways for a few. The rest is exhaustive."""
    draw = random.Random(int(os.getenv("SOLOTRON_FAMILY_SEED", "1"))).choice
    for name in FAMILIES:
        usual = [draw(WAYS[:2] if name in MIXTURES else WAYS), *WAYS * (name == "gemma3")]
        for way in WAYS:
            yield pytest.param(name, *way, marks=[] if way in usual else [pytest.mark.exhaustive])


def saved(name, folder):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name.split()[0], **FAMILIES[name] | IDS_OF_ENDS)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shutil.copy(TOKENIZER, folder)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method", "added"), list(cases()))
def test_the_result_opens_everywhere(name, method, added, tmp_path, notices):
    data = text_file(tmp_path, [f"<q> {line}" for line in sentences(30)])
    options = {"special_tokens": ["<q>"] * added, "block_size": 24, "learning_rate": 0.003}
    outcome = tune(saved(name, tmp_path / "source"), tmp_path, data=data, method=method, **options)
    loaded = assert_result_is_what_was_trained(outcome)
    assert_their_tools_agree(outcome.output, loaded)
    assert loaded.vocab == 320 + added and not [n for n in notices if "not the base" in n]
    if name in MIXTURES and method == "lora":
        factors = load_file(outcome.output / "adapter_model.safetensors")
        of_experts = [w for key, w in factors.items() if "lora_B" in key and w.shape[1] >= 4 * 16]
        assert len(of_experts) >= 2 and all(weight.any() for weight in of_experts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("gemma3", {"target_modules": r".*language_model.*(q_proj|v_proj)", "use_dora": True}),
        ("gemma3", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_pefts_own_adapters_open_and_convert(name, settings, tmp_path, cli):
    base = hf.AutoModelForCausalLM.from_pretrained(saved(name, tmp_path / "source"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **settings))
    for key, weight in adapted.named_parameters():
        if "lora_B" in key or "modules_to_save" in key:
            weight.data.normal_(0, 0.1)
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = model.load(tmp_path / "adapter", device="cpu")
    assert_close(adapted.eval()(torch.tensor([IDS])).logits[0], loaded.logits(IDS), 2e-4)
    assert (
        cli("convert", "--model", tmp_path / "adapter", "--output", tmp_path / "merged").code == 0
    )
    assert_their_tools_agree(tmp_path / "merged", loaded)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_result_that_would_not_open_is_refused_before_training(method, tmp_path, monkeypatch):
    source, steps = saved("falcon", tmp_path / "source"), []
    output = tune(source, tmp_path, method=method).output
    before = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}

    def faulty(learner, folder, base, write=TransformersLearner.write):
        write(learner, folder, base)
        if method == "lora":
            edit_json(folder / "adapter_config.json", use_dora=True)
        else:
            size = read_json(folder / "config.json")["ffn_hidden_size"]
            edit_json(folder / "config.json", ffn_hidden_size=size + 1)

    monkeypatch.setattr(TransformersLearner, "write", faulty)
    with pytest.raises(ModelError, match="would not open"):
        tune(source, tmp_path, method=method, overwrite=True, on_log=steps.append)
    assert not steps and all(path.read_bytes() == stored for path, stored in before.items())
