"""LoRA folders that peft saved, against peft running them unmerged."""

import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import model
from model import ModelError
from model.loading import export
from tests.hugging_face import ATTENDING, save_model
from tests.support import (
    DATA,
    SAVED,
    assert_close,
    assert_matches_saved,
    copy_saved,
    edit_json,
    load_fixture,
)
from tests.tuning import tune

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IDS = list(range(5, 45))
GPT2 = {"vocab_size": 320, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}
BASES = {
    "gpt2": GPT2,
    "llama": ATTENDING | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "gpt_neox": ATTENDING,
    "opt": ATTENDING | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
}
EVERY = {"target_modules": "all-linear"}
CASES = {
    "square Conv1D": ("gpt2", {"target_modules": ["attn.c_proj"]}),
    "DoRA": ("gpt2", EVERY | {"use_dora": True, "use_rslora": True}),
    "patterns": ("gpt2", EVERY | {"rank_pattern": {"c_fc": 2}, "alpha_pattern": {r"1\.attn.*": 3}}),
    "all biases": ("gpt2", {"bias": "all"}),
    "lora_bias": ("gpt2", EVERY | {"lora_bias": True}),
    "tied head among Conv1D": ("gpt2", {"target_modules": ["c_attn", "lm_head"]}),
    "tied table": ("gpt2", {"target_modules": ["wte", "wpe"]}),
    "DoRA on the table": ("gpt2", {"target_modules": ["wte"], "use_dora": True}),
    "saved table": ("gpt2", {"modules_to_save": ["wte", "ln_f"]}),
    "saved head": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved and tied": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "adapted and tied": (
        "llama",
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "saved block": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
    "added tokens": ("llama", EVERY | {"rows": 324}),
    "trained tokens": ("llama", {"trainable_token_indices": [7, 321], "rows": 324}),
    "DoRA on stacked parts": ("llama", EVERY | {"use_dora": True}),
    "by head": ("gpt_neox", EVERY | {"modules_to_save": ["embed_out", "lm_head"]}),
    "in transformers": ("opt", EVERY | {"use_dora": True}),
}


def save_adapter(base, folder, rows=None, safe=True, **settings):
    """Returns peft's logits. Everything that it would train is made random."""
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    network = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for weight in network.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    network.save_pretrained(folder, safe_serialization=safe)
    return network.eval()(torch.tensor([IDS])).logits[0].detach()


@pytest.mark.parametrize("name", CASES)
def test_the_merged_model_equals_peft(name, tmp_path):
    kind, settings = CASES[name]
    base = save_model(tmp_path / "base", kind, BASES[kind])
    plain = base(torch.tensor([IDS])).logits[0]
    wanted = save_adapter(base, tmp_path / "lora", safe=len(name) % 2, **settings)
    assert (wanted[:, :320] - plain).abs().max() > 0.01
    loaded = model.load(tmp_path / "lora", device="cpu")
    assert_close(loaded.logits(IDS), wanted)
    unadapted = model.load(tmp_path / "base", device="cpu")
    assert loaded.facts["running"]["backend"] == unadapted.facts["running"]["backend"]
    export.convert(tmp_path / "lora", tmp_path / "out")
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(merged(torch.tensor([IDS])).logits[0], wanted)
    assert not list((tmp_path / "out").glob("adapter*"))


@pytest.mark.parametrize(
    "name", ["patterns", "DoRA", "lora_bias", "added tokens", "saved head", "in transformers"]
)
def test_the_strength_scales_as_in_peft_and_0_is_the_base(name, tmp_path, cli):
    kind, settings = CASES[name]
    whole = save_adapter(
        save_model(tmp_path / "base", kind, BASES[kind]), tmp_path / "lora", **settings
    )
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    plain = base(torch.tensor([IDS])).logits[0].detach()
    base.resize_token_embeddings(settings.get("rows"), mean_resizing=False)
    network = peft.PeftModel.from_pretrained(base, tmp_path / "lora")
    for layer in network.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scaling["default"] /= 2
    half = network(torch.tensor([IDS])).logits[0].detach()
    assert (half - whole).abs().max() > 0.01
    for strength, wanted in ((0, plain), (0.5, half), (1, whole)):
        loaded = model.load(tmp_path / "lora", device="cpu", adapter_strength=strength)
        assert_close(loaded.logits(IDS), wanted)
    cli(
        "convert",
        "--model",
        tmp_path / "lora",
        "--adapter-strength",
        0.5,
        "--output",
        tmp_path / "out",
    )
    assert_close(model.load(tmp_path / "out", device="cpu").logits(IDS), half)


def test_the_strength_is_checked_and_is_part_of_a_models_identity(notices):
    adapter = SAVED / "lora-adapter/tuned"
    for strength in (-1, 11, float("nan"), "1"):
        with pytest.raises(ModelError, match="from 0 to 10"):
            model.load(adapter, adapter_strength=strength)
    assert len({model.load(adapter, adapter_strength=x).files_digest for x in (0, 0.5, 1)}) == 3
    model.load(DATA / "rwkv4", adapter_strength=0.5)
    assert "--adapter-strength is not used" in notices[-1]


@pytest.mark.parametrize("strength", [0, 0.5])
def test_training_starts_from_the_scaled_adapter(strength, tmp_path):
    adapter = SAVED / "lora-adapter/tuned"
    output = tune(
        adapter, tmp_path, method="lora", learning_rate=0, adapter_strength=strength
    ).output
    assert_close(
        model.load(output).logits(IDS), model.load(adapter, adapter_strength=strength).logits(IDS)
    )


def test_an_adapter_of_a_converted_model_fits_the_megatron_original(tmp_path):
    for name in ("megatron-v2-tp2", "rugpt2-fp16"):
        heads = load_fixture(name).facts["heads"]
        export.convert(DATA / name, tmp_path / name, num_attention_heads=heads)
        base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        wanted = save_adapter(base, tmp_path / "lora", **EVERY)
        assert_close(load_fixture(name, tmp_path / "lora", base=DATA / name).logits(IDS), wanted)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_narrow_weights_are_rounded_after_merging(precision, tmp_path):
    export.convert(adapter := SAVED / "lora-adapter/tuned", tmp_path / "merged")
    both = [
        model.load(p, device="cpu", precision=precision) for p in (adapter, tmp_path / "merged")
    ]
    assert torch.equal(both[0].logits(IDS), both[1].logits(IDS))


@pytest.mark.parametrize("named", ["/content/drive/base", "D:\\models\\base", r"\\host\base", None])
def test_a_base_that_has_moved_is_asked_for(named, tmp_path, cli):
    folder = copy_saved("lora-adapter", tmp_path)
    edit_json(folder / "tuned/adapter_config.json", base_model_name_or_path=named)
    flags = ("--model", folder / "tuned")
    done = cli("generate", *flags, "--prompt", "a")
    assert done.code == 2 and "--base" in done.err and (named or "not named") in done.err
    flags += ("--base", folder / "base")
    done = cli("generate", *flags, "--prompt", "a", "--max-new-tokens", 2)
    assert done.code == 0 and f"into {folder / 'base'}" in done.err
    assert "adapter_model" in cli("inspect", *flags).out
    assert cli("convert", *flags, "--output", tmp_path / "out").code == 0


def test_a_trainers_adapter_finds_a_base_named_from_where_it_ran(tmp_path, notices):
    folder = copy_saved("lora-adapter", tmp_path)
    edit_json(folder / "tuned/adapter_config.json", base_model_name_or_path=".\\base")
    step = shutil.move(folder / "tuned", folder / "run/checkpoint-20")
    for file in step.glob("tokenizer*"):
        shutil.move(file, folder / "run")
    torch.save({"v_head.summary.weight": torch.ones(1, 32)}, step / "pytorch_model.bin")
    assert_matches_saved(model.load(folder / "run", device="cpu"), "lora-adapter")


def test_the_weights_file_beside_an_adapter_opens_alone_and_says_so(notices):
    folder = SAVED / "adapter-beside-base/base"
    alone = model.load(folder / "model.safetensors", device="cpu").logits(IDS)
    assert "not applied" in notices[0]
    assert (alone - model.load(folder, device="cpu").logits(IDS)).abs().max() > 0.01
    assert_matches_saved(model.load(folder, base=folder, device="cpu"), "adapter-beside-base")
    assert model.load(DATA / "rwkv4", base=folder, device="cpu").facts["layout"] == "RWKV-4"
    assert "--base is not used" in notices[-1]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [4]}, "alora"),
        ({"use_something_new": True}, "use_something_new"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": str(DATA / "rwkv4")}, "does not fit its base"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(setting, message, tmp_path):
    folder = copy_saved("lora-adapter", tmp_path) / "tuned"
    edit_json(folder / "adapter_config.json", **setting)
    with pytest.raises(ModelError, match=message):
        model.load(folder)


FIRST = "base_model.model.transformer.h.0.attn.c_attn"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict.clear, "contains no weights"),
        (lambda w: w.pop(f"{FIRST}.lora_B.weight"), "lacks.*lora_B"),
        (lambda w: w.update({f"{FIRST}.lora_E": torch.ones(2)}), "unknown kind"),
        (lambda w: w.update({f"{FIRST}.lora_C.weight": torch.ones(2)}), "lora_C"),
        (lambda w: w.update({f"{FIRST}.lora_A.weight": torch.ones(2, 48)}), "does not fit"),
    ],
)
def test_every_weight_of_an_adapter_is_accounted_for(change, message, tmp_path):
    file = copy_saved("adapter-beside-base", tmp_path) / "base/adapter_model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    change(weights)
    save_file(weights, file)
    with pytest.raises(ModelError, match=message):
        model.load(file.parent)


def test_a_zip_that_holds_the_base_too_opens_at_a_strength_of_0(tmp_path):
    archive = shutil.make_archive(tmp_path / "both", "zip", SAVED, "lora-adapter")
    loaded = model.load(archive, device="cpu", adapter_strength=0)
    base = model.load(SAVED / "lora-adapter/base", device="cpu")
    assert_close(loaded.logits(IDS), base.logits(IDS))
