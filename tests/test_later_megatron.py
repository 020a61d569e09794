"""Megatron's descendants in mixes that no fixture has, against the naive network."""

import enum
import json
import shutil
import tarfile
from dataclasses import replace

import pytest
import torch
import transformers as hf
import yaml

import model
from model import ModelError
from model.loading import export
from model.networks.config import GPTConfig, SlidingWindow
from model.networks.positions import LinearScaling, Llama3Scaling, Rotary
from mpu_compat.files import stored
from tests import megatron_files as files
from tests import naive
from tests.support import (
    SAVED,
    assert_close,
    assert_matches_saved,
    copy_saved,
    random_weights,
    remove,
    write_files,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
IDS = list(range(5, 45))
TEXT = "A snail in 1984,\n\n cafe\u0301"
GPT2 = GPTConfig(4, 32, 128, 4, 64, 384)
NONE, NORM = frozenset(), frozenset({"norm"})
ROPE = {"position_embedding_type": "rope"}
UNBIASED = {"add_bias_linear": False}
LLAMA_ARGS = (
    ROPE | UNBIASED | {"normalization": "RMSNorm", "swiglu": True, "bias_gelu_fusion": False}
)
LLAMA = replace(GPT2, positions=Rotary(8), norm="rms", gated=True, activation="silu", biases=NONE)
FUSED = {"bias_gelu_fusion": True}


def grouped(groups):
    return {"group_query_attention": True, "num_query_groups": groups}


CORE = {  # a block, Core's arguments for it, and the family that `convert` writes
    "exact GELU": (
        replace(GPT2, activation="gelu"),
        {"openai_gelu": True, "num_query_groups": 1},
        "gpt2",
    ),
    "one group": (replace(GPT2, query_groups=1), FUSED | grouped(1), "gpt_bigcode"),
    "learned, gated": (replace(GPT2, gated=True, activation="silu"), {"swiglu": True}, None),
    "interleaved": (
        replace(LLAMA, positions=Rotary(8, 500, interleaved=True), query_groups=2),
        LLAMA_ARGS | grouped(2) | {"rotary_interleaved": True, "rotary_base": 500},
        "llama",
    ),
    "Llama 3": (
        replace(LLAMA, positions=Rotary(8, 5e5, scaling=Llama3Scaling(8, 8192, 1, 4))),
        LLAMA_ARGS | {"use_rope_scaling": True, "rotary_base": 5e5},
        "llama",
    ),
    "interpolated": (
        replace(LLAMA, positions=Rotary(8, scaling=LinearScaling(2))),
        LLAMA_ARGS | {"rotary_seq_len_interpolation_factor": 2, "mtp_detach_heads": False},
        "llama",
    ),
    "not interpolated before 0.19": (
        LLAMA,
        LLAMA_ARGS | {"rotary_seq_len_interpolation_factor": 2},
        "llama",
    ),
    "window": (
        replace(LLAMA, sparsity=SlidingWindow(8, frozenset(range(4)))),
        LLAMA_ARGS | {"window_size": (7, 0)},
        "mistral",
    ),
    "window in some layers": (
        replace(LLAMA, sparsity=SlidingWindow(8, frozenset({0, 2}))),
        LLAMA_ARGS | {"window_size": (7, 0), "window_attn_skip_freq": 2},
        "qwen2",
    ),
    "QKV bias": (replace(LLAMA, biases=frozenset({"query_key_value"})), LLAMA_ARGS, "llama"),
    "QK norms": (
        replace(LLAMA, qk_norm=True, channels_per_head=16, positions=Rotary(16, interleaved=True)),
        LLAMA_ARGS | {"qk_layernorm": True, "kv_channels": 16, "rotary_interleaved": True},
        "qwen3",
    ),
    "half turned": (
        replace(LLAMA, positions=Rotary(4)),
        LLAMA_ARGS | {"rotary_percent": 0.5},
        "phi3",
    ),
    "RMS, squared": (
        replace(LLAMA, gated=False, activation="squared_relu"),
        LLAMA_ARGS | {"swiglu": False, "squared_relu": True, "layernorm_zero_centered_gamma": True},
        "arcee",
    ),
    "rotary GPT": (
        replace(GPT2, positions=Rotary(4), biases=NORM),
        ROPE | FUSED | UNBIASED | {"rotary_percent": 0.5, "apply_layernorm_1p": True},
        "gpt_neox",
    ),
    "grouped GPT": (
        replace(GPT2, positions=Rotary(8), query_groups=2),
        ROPE | FUSED | grouped(2),
        "nemotron",
    ),
    "QK LayerNorms": (
        replace(GPT2, positions=Rotary(4), qk_norm=True),
        ROPE | FUSED | {"qk_layernorm": True, "rotary_percent": 0.5},
        "persimmon",
    ),
    "LayerNorm, gated": (
        replace(LLAMA, norm="layer", biases=NORM, query_groups=2),
        LLAMA_ARGS | grouped(2) | {"normalization": "LayerNorm"},
        "stablelm",
    ),
}


def weights_of(config, tied=False):
    weights = random_weights(config)
    return weights | (
        {} if tied else {"head.linear.weight": weights["word_embeddings.weight"].roll(1, 1)}
    )


def assert_computes(path, config, weights):
    loaded = model.load(path, device="cpu")
    assert_close(loaded.logits(IDS), naive.gpt_logits(config, weights, IDS))
    return loaded


def save_core(folder, config, weights, arguments, ranks, turns):
    """Two stages, or with `turns` an interleaved schedule of them."""
    untied = {"untie_embeddings_and_output_weights": "head.linear.weight" in weights}
    args = files.args_of(config, **arguments, **untied)
    less_one = any("1p" in key or "zero_centered" in key for key in arguments)
    for rank in range(ranks):
        own = files.shard(config, weights, rank, ranks, less_one=less_one)
        for stage in range(2):
            state = {"model": files.as_core(own, [[0], [1, 2, 3]][stage], not stage, stage)}
            if turns:
                state = {
                    f"model{turn}": files.as_core(own, [layer], layer == 0, layer == 3)
                    for turn, layer in enumerate((stage, stage + 2))
                }
            state |= {"args": args, "checkpoint_version": 3.0, "optimizer": {"fp32": torch.ones(3)}}
            files.save(
                state, folder / f"iter_0000001/mp_rank_{rank:02}_{stage:03}/model_optim_rng.pt"
            )
    return files.with_tokenizer(folder)


@pytest.mark.parametrize("name", CORE)
@pytest.mark.slow
def test_core_blocks_in_both_formats_and_as_hugging_face_folders(name, tmp_path, notices):
    config, arguments, family = CORE[name]
    odd = list(CORE).index(name) % 2
    weights = weights_of(config, tied=odd)
    source = save_core(
        tmp_path / "torch", config, weights, arguments, ranks=2 + 2 * odd, turns=not odd
    )
    ids = assert_computes(source, config, weights).encode(TEXT)

    less_one = any("1p" in key or "zero_centered" in key for key in arguments)
    whole = files.as_core(files.shard(config, weights, less_one=less_one), range(4))
    common = {"args": files.args_of(config, **arguments), "checkpoint_version": 3.0}
    files.save_distributed(whole, files.with_tokenizer(tmp_path / "dist") / "release", common)
    assert_computes(tmp_path / "dist", config, weights)

    if family is None:
        with pytest.raises(ModelError, match=r"no family.*a gated MLP"):
            export.convert(source, tmp_path / "out")
        return
    export.convert(source, tmp_path / "out")
    theirs, faults = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert theirs.config.model_type == family and not any(faults.values())
    assert theirs.config.architectures == [type(theirs).__name__]
    assert_close(theirs(torch.tensor([IDS])).logits[0], naive.gpt_logits(config, weights, IDS))
    assert assert_computes(tmp_path / "out", config, weights).encode(TEXT) == ids
    warned = any("Qwen's rules" in notice for notice in notices)
    assert (hf.AutoTokenizer.from_pretrained(tmp_path / "out").encode(TEXT) != ids) == warned


@pytest.mark.parametrize(
    "setting",
    [
        {"num_experts": 8},
        {"mtp_num_layers": 1},
        {"window_size": (4, 4)},
        {"no_rope_freq": 4},
        {"activation_func_clamp_value": 7.0},
        {"spec": ["own", "spec"]},
        {"experimental_attention_variant": "dsa"},
        {"hybrid_override_pattern": "M*-"},
        {"rope_type": "yarn"},
        {"multi_latent_attention": True},
        {"qk_l2_norm": True},
        {"attention_output_gate": True},
        {"quick_geglu": True},
        {"use_mup": True},
        {"softmax_type": "off-by-one"},
        {"glu_linear_offset": 1.0},
        {"position_embedding_type": "mrope"},
        {"rope_scaling_factor": 32.0, "use_rope_scaling": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(setting, tmp_path):
    folder = save_core(tmp_path, LLAMA, weights_of(LLAMA), LLAMA_ARGS | setting, 1, turns=False)
    with pytest.raises(ModelError, match=next(iter(setting))):
        model.load(folder)


class PositionEmbeddingType(enum.Enum):
    rotary = 1
    absolute = 2


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        (GPT2, FUSED | {"position_embedding_type": PositionEmbeddingType.absolute}),
        (
            replace(GPT2, positions=Rotary(8), gated=True, activation="gelu"),
            {"position_embedding_type": PositionEmbeddingType.rotary, "glu_activation": "geglu"}
            | {"max_position_embeddings": None, "seq_length": 64},
        ),
        (
            replace(LLAMA, positions=Rotary(8, 777), query_groups=2),
            UNBIASED
            | {"use_rotary_position_embeddings": True, "rope_theta": 777, "num_key_value_heads": 2}
            | {"swiglu": True, "normalization": "rmsnorm", "num_experts": [1]}
            | {"untie_embeddings_and_output_weights": True, "add_position_embedding": False},
        ),
    ],
    ids=["BigScience, learned", "BigScience, rotary", "Microsoft"],
)
def test_deepspeed_forks_with_and_without_a_pipeline(config, arguments, tmp_path):
    weights = weights_of(config, tied="swiglu" not in arguments)
    args, second = files.args_of(config, **arguments), "glu_activation" in arguments
    ranks = [files.shard(config, weights, rank, 2, gate_second=second) for rank in range(2)]
    files.save_pipeline([files.steps(own, 4) for own in ranks], args, tmp_path / "a/global_step7")
    assert assert_computes(files.with_tokenizer(tmp_path / "a"), config, weights).context == 64
    for rank, own in enumerate(ranks):
        state = {"module": files.as_legacy(own, 4), "args": args, "checkpoint_version": 3.0}
        files.save(state, tmp_path / f"b/global_step7/mp_rank_{rank:02}_model_states.pt")
    assert_computes(files.with_tokenizer(tmp_path / "b"), config, weights)


NEOX = {
    "Pythia": (
        replace(GPT2, positions=Rotary(2), parallel_residual=True),
        {"pos-emb": "rotary", "rotary-pct": 0.25, "gpt-j-residual": True, "bias-gelu-fusion": True},
    ),
    "one norm": (
        replace(GPT2, positions="alibi", parallel_residual=True, activation="gelu"),
        {"pos_emb": "alibi", "gpt_j_residual": True, "gpt_j_tied": True},
    ),
    "fused gate": (
        replace(LLAMA, query_groups=2, eps=1e-8),
        {"pos_emb": "rotary", "norm": "rmsnorm", "activation": "swiglu", "num_kv_heads": 2}
        | {"use_bias_in_mlp": False},
    ),
    "w1 and w3": (
        replace(LLAMA, eps=1e-8),
        {"pos_emb": "rotary", "norm": "rmsnorm", "activation": "silu"},
    ),
}


def neox_steps(name, config, weights, rank):
    own = files.shard(config, weights, rank, 2, not config.query_groups, name == "fused gate")
    for key in own:
        if config.parallel_residual and key.endswith(("attention.dense.bias", "4h_to_h.bias")):
            own[key] = own[key] * (0.25, 0.75)[rank]
        elif "layernorm" in key:
            own[key] = own[key] + (0.125, -0.125)[rank]
    steps = files.steps(own, 4, "norm.", "final_linear.", "attention")
    for state in steps.values():
        for key in list(state):
            if config.norm == "rms" and key.endswith("norm.weight"):
                state[key.replace(".weight", ".scale")] = state.pop(key)
            elif name == "one norm" and "post_attention" in key:
                state[key] = state[key] * 0
        if name == "w1 and w3" and "mlp.dense_h_to_4h.weight" in state:
            state["mlp.w1.weight"], state["mlp.w3.weight"] = state.pop(
                "mlp.dense_h_to_4h.weight"
            ).chunk(2)
            state["mlp.w2.weight"] = state.pop("mlp.dense_4h_to_h.weight")
    return steps


@pytest.mark.parametrize("name", NEOX)
def test_gpt_neox_with_and_without_a_pipeline(name, tmp_path):
    config, settings = NEOX[name]
    weights = weights_of(config)
    if name == "one norm":
        first = {n: w for n, w in weights.items() if ".input_layernorm" in n}
        weights |= {n.replace(".input_", ".post_attention_"): w for n, w in first.items()}
    args = {"num_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 64}
    ranks = [neox_steps(name, config, weights, rank) for rank in range(2)]
    files.save_pipeline(ranks, args, piped := files.with_tokenizer(tmp_path / "a") / "global_step7")
    with pytest.raises(ModelError, match=r"Put the \.yml files"):
        model.load(piped)
    settings = args | settings | {"no_weight_tying": True, "attention_config": [[["flash"], 4]]}
    configs = {
        "configs/model.yml": f"# a comment\n{json.dumps(settings)}",
        "configs/local.yml": "{a: 1}",
    }
    assert_computes(write_files(piped, configs), config, weights)

    for rank, steps in enumerate(ranks):
        state = {f"sequential.{n}.{key}": w for n, own in steps.items() for key, w in own.items()}
        files.save(
            {"module": state, "args": args}, tmp_path / f"b/mp_rank_{rank:02}_model_states.pt"
        )
    assert_computes(write_files(files.with_tokenizer(tmp_path / "b"), configs), config, weights)
    write_files(
        piped, {"configs/model.yml": json.dumps(settings | {"attention_config": [[["local"], 4]]})}
    )
    with pytest.raises(ModelError, match="'local'"):
        model.load(piped)


def assert_computes_packed_too(folder, config, weights):
    assert_computes(folder, config, weights)
    with tarfile.open(folder.with_suffix(".nemo"), "w") as archive:
        archive.add(folder, ".")
    shutil.rmtree(folder)
    assert_computes(folder.with_suffix(".nemo"), config, weights)


NEMO = {
    "num_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "encoder_seq_length": 64,
    "position_embedding_type": "rope",
    "share_embeddings_and_output_weights": False,
    "tokenizer": {"vocab_file": "nemo:vocab.json", "merge_file": "nemo:merges.txt"},
}


@pytest.mark.parametrize("activation", ["swiglu", "fast-swiglu"])
@pytest.mark.parametrize("legacy", [False, True])
def test_nemos_own_model(activation, legacy, tmp_path):
    config = replace(LLAMA, norm="layer", positions=Rotary(4))
    weights, folder = weights_of(config), files.with_tokenizer(tmp_path / "gpt")
    for rank in range(2):
        own = files.shard(config, weights, rank, 2, by_group=not legacy, less_one=True)
        state = files.as_legacy(own, 4, "model.language_model.")
        for name in [name for name in state if "h_to_4h" in name and activation == "swiglu"]:
            state[name], state[name.replace("4h.", "4h_2.")] = state[name].chunk(2)
        state["model.language_model.rotary_pos_emb.inv_freq"] = torch.ones(2)
        files.save(state, folder / f"mp_rank_{rank:02}/model_weights.ckpt")
    settings = {"activation": activation, "megatron_legacy": legacy, "normalization": "layernorm1p"}
    settings |= {"bias": False, "rotary_percentage": 0.5}
    write_files(folder, {"model_config.yaml": yaml.safe_dump(NEMO | settings)})
    assert_computes_packed_too(folder, config, weights)


def test_nemo_with_core(tmp_path):
    config = replace(LLAMA, query_groups=2)
    weights, folder = weights_of(config), files.with_tokenizer(tmp_path / "gpt")
    state = files.as_core(files.shard(config, weights), range(4))
    files.save_distributed(
        {f"model.{n}": w for n, w in state.items()}, folder / "model_weights", {}
    )
    settings = {"mcore_gpt": True, "activation": "fast-swiglu", "normalization": "rmsnorm"}
    settings |= {"bias": False, "num_query_groups": 2}
    write_files(folder, {"model_config.yaml": yaml.safe_dump(NEMO | settings)})
    assert_computes_packed_too(folder, config, weights)


def test_nemo_2(tmp_path):
    config = replace(LLAMA, positions=Rotary(8, 5e5, scaling=Llama3Scaling(32, 8192, 1, 4)))
    weights, folder = weights_of(config, tied=True), tmp_path / "gpt"
    state = files.as_core(files.shard(config, weights), range(4))
    files.save_distributed({f"module.{n}": w for n, w in state.items()}, folder / "weights", {})
    files.with_tokenizer(folder / "context/nemo_tokenizer")

    def describe(module):
        settings = NEMO | UNBIASED | {"normalization": "RMSNorm", "gated_linear_unit": True}
        settings |= {"activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"}}
        settings |= {"share_embeddings_and_output_weights": True, "rotary_base": 500_000}
        name = f"nemo.collections.llm.gpt.model.{module}.{module.title()}"
        described = {
            "_target_": f"{name}Model",
            "config": settings | {"_target_": f"{name}Config", "scale_factor": 32},
        }
        write_files(folder, {"context/model.yaml": yaml.safe_dump(described)})

    describe("gemma")
    with pytest.raises(ModelError, match="NeMo class GemmaModel"):
        model.load(folder)
    describe("llama")
    assert_computes_packed_too(folder, config, weights)


def test_sparse_markers_under_language_model(tmp_path, notices):
    state = files.as_legacy(files.shard(GPT2, random_weights(GPT2)), 4)
    state["language_model.encoder.layers.1.self_attention.sparse.master_layout"] = torch.ones(
        1
    ).long()
    root = {"module": state, "args": files.args_of(GPT2), "checkpoint_version": 3.0}
    files.save(root, path := files.with_tokenizer(tmp_path) / "mp_rank_00_model_states.pt")
    with pytest.raises(ModelError, match="DeepSpeed config"):
        model.load(path)
    sparse = {"ds_config": {"sparse_attention": {"block": 4, "num_local_blocks": 2}}}
    files.save(root | sparse, path)
    assert export.open_model(path, None, None).checkpoint.config.sparsity.layers == {1}


@pytest.mark.parametrize(
    ("name", "gone", "message"),
    [
        ("mcore-dist", ".metadata", "hidden file"),
        ("mcore-dist", "__1_0.distcp", "missing: __1_0.distcp"),
        ("mcore-llama-tp2", "mp_rank_01", "missing.*mp_rank_01"),
        ("mcore-gpt2", "mp_rank_00_001", "missing.*mp_rank_00_001"),
        ("deepspeed-pipe", "layer_04-model_01*", "missing.*layer_04-model_01"),
        ("deepspeed-pipe", "*model_01*", "missing.*model_01"),
        ("deepspeed-pipe", "layer_04*", "3 layers, and its weights 2"),
        ("deepspeed-pipe", "layer_07*", "lacks.*final_layernorm"),
        ("deepspeed-pipe", "mp_rank*", "missing.*mp_rank_00"),
    ],
)
def test_a_missing_part_is_named(name, gone, message, tmp_path):
    for path in list((folder := copy_saved(name, tmp_path)).rglob(gone)):
        remove(path)
    with pytest.raises(ModelError, match=message):
        model.load(folder)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"metadata.json": '{"sharded_backend": "zarr"}', "common.pt": "x"}, "zarr"),
        ({"zero_pp_rank_0_mp_rank_00_model_states.pt": "x"}, "zero_to_fp32"),
    ],
)
def test_other_formats_are_refused_by_name(contents, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        model.load(write_files(tmp_path, contents))


def test_a_chunk_outside_the_folder_is_refused(tmp_path):
    index = copy_saved("mcore-dist", tmp_path) / "iter_0000300/.metadata"
    shutil.copy(index.with_name("__1_0.distcp"), index.parents[1] / "_0.distcp")
    index.write_bytes(index.read_bytes().replace(b"__1_0.distcp", b"../_0.distcp"))
    with pytest.raises(ModelError, match="outside its folder"):
        model.load(index.parent)


def test_optimizer_state_is_never_read(tmp_path, monkeypatch):
    shapes, read = [], stored.StoredTensor.read
    monkeypatch.setattr(stored.StoredTensor, "read", lambda t: shapes.append(t.shape) or read(t))
    common = {"args": files.args_of(GPT2), "optimizer": {"step": torch.zeros(7)}}
    files.save_distributed(files.as_core(random_weights(GPT2), range(4)), tmp_path, common)
    model.load(files.with_tokenizer(tmp_path), device="cpu")
    assert shapes and (7,) not in shapes


@pytest.mark.parametrize("name", ["megatron-norm-names", "mcore-llama-tp2"])
def test_a_head_count_that_contradicts_the_stored_one_gets_a_warning(name, notices):
    loaded = model.load(SAVED / name, num_attention_heads=2, device="cpu")
    stores = 4 if name == "megatron-norm-names" else 8
    assert f"--num-attention-heads is 2, but the checkpoint stores {stores}" in notices[0]
    if stores == 8:  # where the count shapes the network, the flag cannot change it
        assert_matches_saved(loaded, name)
