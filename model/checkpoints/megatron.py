"""Megatron's GPT as ruGPT2, ru-gpts, DeepSpeed, Megatron-LM 0 to 3 and NeMo save it."""

import re
from typing import Any

import torch
from torch import Tensor

from mpu_compat.files.stored import StoredTensor, aligned_empty

from ..errors import ModelError, Unsupported
from ..networks.config import Activation, GPTConfig
from . import gpt2
from .locate import Source, missing_shard
from .options import Options, as_options, count, epsilon, find_options, shown
from .record import (
    Checkpoint,
    Tensors,
    Weight,
    check_weights,
    count_layers,
    matrix_shape,
    refuse_features,
)
from .sparsity import find_sparsity

_LAYER = r"transformer\.layers\.(\d+)\."
_QKV = "transformer.layers.0.attention.query_key_value.weight"
_FEATURES_BY_WEIGHT = {
    r"tokentype_embeddings|pooler\.|binary_head|lm_head\.dense|bert\.": "a BERT encoder",
    r"inter_attention|enc_dec_model": "an encoder and a decoder (T5)",
    r"rotary|inv_freq": "rotary position embeddings",
    r"experts|router|_moe\.": "a mixture of experts",
    r"dense_h_to_4h_2": "a gated MLP (SwiGLU or GeGLU)",
    r"linear_qkv": "the Megatron Core layout",
    r"output_layer\.": "an untied output layer",
}
# Each switch with the values under which the network is GPT-2; absent and None count as those.
_FEATURES_BY_SWITCH: dict[str, tuple[tuple[Any, ...], str]] = {
    "use_rotary_position_embeddings": ((False,), "rotary position embeddings"),
    "position_embedding_type": (("learned_absolute", "absolute"), "rotary or relative positions"),
    "add_position_embedding": ((True,), "no position embeddings"),
    "swiglu": ((False,), "SwiGLU"),
    "glu_activation": ((), "a gated MLP (SwiGLU or GeGLU)"),
    "squared_relu": ((False,), "squared ReLU"),
    "activation": (("gelu",), "an activation other than GELU, such as SwiGLU"),
    "num_experts": ((0, 1, [1]), "a mixture of experts"),
    "num_moe_experts": ((0, 1), "a mixture of experts"),
    "apply_residual_connection_post_layernorm": ((False,), "residuals taken after LayerNorm"),
    "transformer_block_type": (("pre_ln",), "another placing of LayerNorm"),
    "apply_layernorm_1p": ((False,), "LayerNorm1P"),
    "normalization": (("layernorm", "LayerNorm"), "another normalisation than LayerNorm"),
    "untie_embeddings_and_output_weights": ((False,), "an untied output layer"),
    "share_embeddings_and_output_weights": ((True,), "an untied output layer"),
    "add_bias_linear": ((True,), "layers without biases"),
    "bias": ((True,), "layers without biases"),
    "attention_type": (("multihead",), "multi-query attention"),
    "group_query_attention": ((False,), "grouped-query attention"),
    "normalize_attention_scores": ((True,), "unscaled attention scores"),
    "parallel_attn": ((False,), "attention in parallel with the MLP"),
    "window_size": ((), "sliding-window attention"),
}


def recognises(names: Tensors) -> bool:
    return any(re.search(r"word_embeddings|\.query_key_value\.", name) for name in names)


def read(source: Source, root: Options, stages: list[list[Tensors]]) -> Checkpoint:
    names = [name for stage in stages for name in stage[0]]
    nested = any("language_model." in name for name in names)
    options = as_options(root.get("args"))
    nemo = {}
    if nested and not options:
        nemo = find_options(source.settings, "hidden_size")
        options = nemo = nemo or find_options(root.get("hyper_parameters"), "hidden_size")
    for switch, (plain, feature) in _FEATURES_BY_SWITCH.items():
        if options.get(switch) is not None and options[switch] not in plain:
            raise Unsupported(f"{feature} ({switch} is {shown(options[switch])})")
    refuse_features(names, _FEATURES_BY_WEIGHT)

    version = root.get("checkpoint_version")
    if version is None:  # later code left other traces of its row order
        late = "bias_gelu_fusion" in options or any(".self_attention." in name for name in names)
        version = 2 if nested and late else 0
    if not isinstance(version, int | float) or version not in (0, 1, 2, 3):
        raise Unsupported("a checkpoint version past 3")

    ranks = _join_stages(source, stages, options)
    sparse = {name: tensor for name, tensor in ranks[0].items() if "master_layout" in name}
    weights = {
        name: _merge(name, [rank[name] for rank in ranks], version)
        for name in ranks[0]
        if name not in sparse
    }
    if "position_embeddings.weight" not in weights and "word_embeddings.weight" in weights:
        raise Unsupported("no position table (rotary or ALiBi positions)")
    vocab, width = matrix_shape(weights, "word_embeddings.weight")
    inner = matrix_shape(weights, "transformer.layers.0.mlp.dense_4h_to_h.weight")[1]
    if matrix_shape(weights, "transformer.layers.0.mlp.dense_h_to_4h.weight")[0] == 2 * inner:
        raise Unsupported("a gated MLP (SwiGLU or GeGLU)")

    notes: list[str] = []
    layers = count_layers(weights, _LAYER)
    if count(options, "num_layers") not in (0, layers):
        raise ModelError(
            f"The checkpoint's settings give {options['num_layers']} layers, and its weights "
            f"{layers}. Give a complete one."
        )
    context = matrix_shape(weights, "position_embeddings.weight")[0]
    config = GPTConfig(
        layers=layers,
        width=width,
        inner=inner,
        heads=count(options, "num_attention_heads"),
        context=context,
        vocab=vocab,
        activation=_gelu(options, bool(nemo), names, notes) if nested else "gelu_tanh",
        eps=epsilon(options, "layernorm_epsilon", "norm_epsilon"),
    )
    check_weights(weights, config.shapes())
    if not nested:
        config = find_sparsity(source, config, list(sparse), "module" in root, notes)
    layout = f"Megatron-LM, version {version:.0f}" if nested else "ruGPT (Megatron-LM of 2019)"
    return Checkpoint(
        "NeMo" if nemo else f"DeepSpeed, {layout}" if "module" in root else layout,
        config,
        weights,
        gpt2.standard_form,
        heads_open=True,
        tensor_shards=len(ranks),
        pipeline_stages=len(stages),
        qkv_by_head=version >= 2,
        megatron=True,
        notes=notes,
    )


def _gelu(options: Options, nemo: bool, names: list[str], notes: list[str]) -> Activation:
    if nemo:
        fused = options.get("bias_activation_fusion", options.get("bias_gelu_fusion", True))
    elif options:
        fused = options.get("bias_gelu_fusion")
    else:
        fused = any(".self_attention." in name for name in names)  # on by default by then
        notes.append(
            f"The checkpoint does not say which GELU it used; taking the default of its time, the "
            f"{'tanh' if fused else 'exact'} form. The other would move logits only slightly."
        )
    return "gelu_tanh" if fused or options.get("openai_gelu") else "gelu"


def _plain_name(name: str, first_layer: int) -> str:
    if table := re.search(r"(?:^|\.)((?:word|position)_embeddings)(?:_for_head)?\.weight$", name):
        return f"{table[1]}.weight"
    if found := re.search(r"(?:transformer|encoder)\.layers\.([0-9]{1,6})\.(.*)", name):
        rest = re.sub(r"^self_attention\.", "attention.", found[2])
        return f"transformer.layers.{int(found[1]) + first_layer}.{rest}"
    return re.sub(r".*(?:transformer|encoder)\.(?=final_layernorm\.)", "transformer.", name)


def _join_stages(source: Source, stages: list[list[Tensors]], options: Options) -> list[Tensors]:
    """One set of plainly named weights for each tensor rank."""
    ranks: list[Tensors] = [{} for _ in stages[0]]
    for stage in stages:
        first_layer = count_layers(ranks[0], _LAYER)
        for rank, tensors in zip(ranks, stage):
            for name, tensor in tensors.items():
                plain = _plain_name(name, first_layer)
                if plain not in rank:
                    rank[plain] = tensor
                elif plain != "word_embeddings.weight" or stage is stages[0]:  # the head's copy
                    raise Unsupported(f"more than one network ({plain} occurs twice)")

    first_file = source.stages[0][0]
    if _QKV in ranks[0]:
        rows, width = matrix_shape(ranks[0], _QKV)
        if 3 * width % rows == 0 and 3 * width // rows > len(ranks):
            raise missing_shard(first_file, len(ranks), 0)
    staged = count(options, "pipeline_model_parallel_size") > len(stages) or re.search(
        r"_rank_\d{3}|_rank_\d\d_\d{3}", first_file.name
    )
    if staged and "transformer.final_layernorm.weight" not in ranks[0]:
        raise missing_shard(first_file, 0, len(stages))
    shapes = [{name: (t.shape, t.dtype) for name, t in rank.items()} for rank in ranks]
    if any(other != shapes[0] for other in shapes):
        raise ModelError(
            f"The shards beside {first_file.name} are of different models. Copy them again."
        )
    return ranks


def _merge(name: str, parts: list[StoredTensor], version: float) -> Weight:
    first = parts[0]
    qkv = "query_key_value" in name
    by_rows = qkv or name == "word_embeddings.weight" or "dense_h_to_4h" in name
    by_columns = name.endswith(("attention.dense.weight", "dense_4h_to_h.weight"))
    dim = int(by_columns)
    if len(first.shape) <= dim or (qkv and first.shape[0] % 3):
        return Weight.of(first)  # malformed: the check of shapes will name it
    weight = Weight.of(first)
    if len(parts) > 1 and (by_rows or by_columns):  # the rest is the same in every shard
        shape = tuple(n * len(parts) if i == dim else n for i, n in enumerate(first.shape))

        def read() -> Tensor:
            whole: Tensor = aligned_empty(shape, first.dtype)
            thirds = qkv and version == 0  # each shard is [q, k, v]; later ones are whole heads
            view = whole.unflatten(0, (3, -1)) if thirds else whole
            for target, part in zip(torch.chunk(view, len(parts), dim + thirds), parts):
                target.copy_(part.read().view(target.shape))
            return whole

        weight = Weight(shape, first.dtype, read)
    if qkv and version == 1:
        return weight.then(lambda rows: rows.unflatten(0, (-1, 3)).transpose(0, 1), weight.shape)
    return weight
