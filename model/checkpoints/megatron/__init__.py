"""Megatron's GPT: ruGPT, Megatron-LM, Megatron Core, NeMo, and the forks that use DeepSpeed."""

import re
from dataclasses import replace

from mpu_compat.messages import Message

from ...errors import GIVE_A_WRITER, ModelError, Unsupported
from ...networks.config import BLOCK_BIASES, Biased, GPTConfig, SlidingWindow
from ...networks.positions import Rotary
from ..checks import check_weights, count_layers, matrix_shape, refuse_features
from ..families import standard_form
from ..locate import Source, missing_shard
from ..options import Options, as_options, find_options
from ..record import HEAD, Checkpoint, Tensors
from ..sparsity import find_sparsity
from ..state import is_bare
from . import arguments, gpt_neox, names, nemo
from .merging import merged
from .recipe import Recipe

_FIRST = "transformer.layers.0."
_NOT_GENERATIVE = {
    r"tokentype_embeddings|pooler\.|binary_head|lm_head\.dense|bert\.": Message("a BERT encoder"),
    r"inter_attention|cross_attention|enc_dec_model": Message("an encoder and a decoder (T5)"),
}
_FEATURES = {
    r"experts|router|_moe\.": Message("a mixture of experts"),
    r"\.mixer\.": Message("Mamba layers"),
    r"(^|\.)mtp\.": Message("multi-token prediction"),
    r"linear_kv_(up|down)_proj": Message("multi-latent attention"),
    r"attention\.key_value\.": Message("separate query and key_value matrices"),
    r"adapter_layer|\.adapter\.linear_": Message("a NeMo adapter"),
}
_BIASES: dict[Biased, str] = {
    "query_key_value": "attention.query_key_value",
    "dense": "attention.dense",
    "mlp": "mlp.dense_h_to_4h",
    "norm": "input_layernorm",
}
_BUFFERS = re.compile(r"rotary_(pos_)?emb\.inv_freq$|alibi_embed\.slopes$")  # we compute these


def wrote(tensors: Tensors, described: bool, root: Options) -> bool:
    """Whether Megatron saved these weights.

    BLOOM and other Hugging Face models have similar names, so the test is stricter if there is a
    config.json (`described`).
    """
    pattern = r"word_embeddings|\.(query_key_value|linear_qkv)\."
    if described:
        pattern = r"(transformer|encoder|decoder)\.layers\.\d+\.\w+\.(query_key_value|linear_qkv)\."
    return not (described and is_bare(root)) and any(re.search(pattern, n) for n in tensors)


def read(source: Source, root: Options, stages: list[list[Tensors]]) -> Checkpoint:
    if source.split == "layers":
        stages = [names.from_layers(stages[1:])]
    elif any(name.startswith("sequential.") for name in stages[0][0]):
        stages = [names.from_sequence(stages[0])]
    stored = [name for stage in stages for name in stage[0]]
    refuse_features(stored, _NOT_GENERATIVE, GIVE_A_WRITER)
    recipe = _recipe(source, root, stored)
    refuse_features(stored, _FEATURES)

    ranks = names.by_rank(stages)
    _check_whole(source, recipe, ranks, len(stages))
    markers = [name for name in ranks[0] if "master_layout" in name]
    unused = [*markers, *filter(_BUFFERS.search, ranks[0])]
    if any("inv_freq" in name for name in unused) and recipe.positions != "rotary":
        raise Unsupported("rotary positions that its settings do not describe")
    if recipe.tied and HEAD in ranks[0]:
        unused.append(HEAD)  # a copy of the embedding
    ranks = [{n: weight for n, weight in rank.items() if n not in unused} for rank in ranks]

    config = _config(recipe, ranks[0], len(ranks))
    heads_open = _heads_change_no_shape(config)
    weights, shapes = merged(ranks, config, recipe, sort_heads=not heads_open), config.shapes()
    if HEAD in weights or recipe.tied is False:
        shapes[HEAD] = (config.vocab, config.width)
    check_weights(weights, shapes)
    notes = list(recipe.notes)
    if markers or recipe.may_be_sparse:
        config = find_sparsity(source, root, config, markers, notes)
    # These layouts do not have one file per pipeline stage, so the settings give the count.
    by_settings = source.is_distributed or source.split == "layers"
    return Checkpoint(
        recipe.layout,
        config,
        weights,
        standard_form,
        heads_open=heads_open,
        tensor_shards=recipe.tensor_shards if source.is_distributed else len(ranks),
        pipeline_stages=recipe.stages if by_settings else len(stages),
        qkv_by_head=heads_open and recipe.qkv_order == "by group",
        text=recipe.text,
        notes=notes,
    )


def _recipe(source: Source, root: Options, stored: list[str]) -> Recipe:
    args = as_options(root.get("args"))
    core = any(".linear_qkv." in name for name in stored)
    piped = any(name.startswith(names.PIPED) for name in stored)
    nested = any("language_model." in name for name in stored)
    if piped and not args.keys() & {"layernorm_epsilon", "norm_epsilon"}:
        return gpt_neox.recipe(source, args, stored)
    if (core or nested) and not args:
        if as_options(source.settings.get("config")).get("_target_"):
            return nemo.second_recipe(source.settings)
        config = find_options(source.settings, "hidden_size")
        if config := config or find_options(root.get("hyper_parameters"), "hidden_size"):
            return nemo.recipe(config, core)
    if core and not args:
        raise ModelError(
            "This Megatron Core checkpoint stores no settings, and its weights do not show its "
            "activation, norm or positions. Give it as it was saved, with its common.pt, or with "
            "NeMo's model_config.yaml or context folder."
        )
    era: arguments.Era = "core" if core else "piped" if piped else "nested" if nested else "flat"
    return arguments.recipe(root, args, era, stored)


def _check_whole(source: Source, recipe: Recipe, ranks: list[Tensors], stages: int) -> None:
    first_file = source.stages[-1 if source.split == "layers" else 0][0]
    dense = _FIRST + "attention.dense.weight"
    if dense in ranks[0] and not source.is_distributed:
        width, own = matrix_shape(ranks[0], dense)  # each rank has its own heads' columns
        whole = recipe.heads * recipe.head_size or width
        if whole % own == 0 and whole // own > len(ranks):
            raise missing_shard(first_file, len(ranks), 0)
    staged = recipe.stages > stages or re.search(r"_rank_\d{3}|_rank_\d\d_\d{3}", first_file.name)
    if staged and source.split == "ranks" and "transformer.final_layernorm.weight" not in ranks[0]:
        raise missing_shard(first_file, 0, stages)
    shapes = [{name: (w.shape, w.dtype) for name, w in rank.items()} for rank in ranks]
    if any(other != shapes[0] for other in shapes):
        raise ModelError(
            Message(
                "The shards beside {} are of different models. Copy them again.", first_file.name
            )
        )
    layers = count_layers(ranks[0], names.LAYER)
    if recipe.layers not in (0, layers):
        step = (
            Message("Copy every layer_ file.")
            if source.split == "layers"
            else Message("Give a complete one.")
        )
        raise ModelError(
            Message(
                "The checkpoint's settings give {} layers, and its weights {}. {}",
                recipe.layers,
                layers,
                step,
            )
        )


def _config(recipe: Recipe, shard: Tensors, ranks: int) -> GPTConfig:
    """Takes the sizes and biases from the weights, and everything else from the recipe."""
    rows, width = matrix_shape(shard, "word_embeddings.weight")
    query_width = ranks * matrix_shape(shard, _FIRST + "attention.dense.weight")[1]
    present = {part for part, name in _BIASES.items() if f"{_FIRST}{name}.bias" in shard}
    config = GPTConfig(
        layers=count_layers(shard, names.LAYER),
        width=width,
        inner=ranks * matrix_shape(shard, _FIRST + "mlp.dense_4h_to_h.weight")[1],
        heads=recipe.heads,
        context=_context(recipe, shard),
        vocab=ranks * rows,
        activation=recipe.activation,
        eps=recipe.eps,
        norm=recipe.norm,
        positions="learned" if recipe.positions == "learned" else "alibi",
        gated=recipe.gated,
        query_groups=recipe.groups if 0 < recipe.groups != recipe.heads else None,
        channels_per_head=query_width // max(recipe.heads, 1) if query_width != width else None,
        biases=BLOCK_BIASES if recipe.all_biases else frozenset(present),
        embedding_norm="embedding_layernorm.weight" in shard,
        qk_norm=recipe.qk_norm,
        parallel_residual=recipe.parallel_residual,
    )
    if config.embedding_norm and recipe.positions == "learned":
        raise Unsupported("a norm between the token embedding and the position embedding")
    doubled = ranks * matrix_shape(shard, _FIRST + "mlp.dense_h_to_4h.weight")[0] > config.inner
    if doubled != recipe.gated:
        raise Unsupported("a gated MLP (SwiGLU or GeGLU) in only one of its weights and settings")
    if not _heads_change_no_shape(config) and (
        not recipe.heads or query_width % recipe.heads or recipe.heads % config.kv_heads
    ):
        raise ModelError(
            Message(
                "The checkpoint's settings give {} attention heads, which do not fit its "
                "weights. Give it with the settings that it was saved with.",
                recipe.heads or "no",
            )
        )
    if recipe.positions == "rotary":
        config = replace(config, positions=_rotary(recipe, config.head_size))
    if recipe.window:
        sliding = frozenset(filter(recipe.slides, range(config.layers)))
        config = replace(config, sparsity=SlidingWindow(recipe.window, sliding))
    return config


def _heads_change_no_shape(config: GPTConfig) -> bool:
    """Whether any head count fits the weights, so that it may still be given or measured."""
    sized = config.query_groups or config.channels_per_head is not None or config.qk_norm
    return config.positions == "learned" and not sized


def _context(recipe: Recipe, shard: Tensors) -> int:
    table = "position_embeddings.weight"
    if recipe.positions == "learned":
        if table not in shard:
            raise Unsupported("no position table, and no setting for rotary or ALiBi positions")
        return matrix_shape(shard, table)[0]
    if table in shard:
        raise Unsupported(Message("{} positions together with a position table", recipe.positions))
    if not 0 < recipe.context < 1 << 31:
        raise ModelError("The checkpoint's settings give no sequence length. Give complete ones.")
    return recipe.context


def _rotary(recipe: Recipe, head_size: int) -> Rotary:
    channels = int(head_size * min(recipe.rotary_share, 1))
    if channels % 2 or not channels or recipe.rotary_base <= 1:
        raise Unsupported(
            Message("rotary positions on {} channels, to the base {}", channels, recipe.rotary_base)
        )
    return Rotary(channels, recipe.rotary_base, recipe.rotary_interleaved, recipe.rotary_scaling)
