"""Maps Megatron's weight names, stages and layer files to our names, for each tensor rank."""

import re
from collections import defaultdict

from mpu_compat.messages import Message

from ...errors import Unsupported
from ..checks import count_layers
from ..record import HEAD, Tensors, Weight

LAYER = r"transformer\.layers\.(\d+)\."
PIPED = "pipeline."  # the prefix of the names that we give a DeepSpeed pipeline's weights
_STORED_LAYER = re.compile(r"(?:transformer|encoder|decoder)\.layers\.([0-9]{1,6})\.(.*)")
_LINEAR_HALF = "mlp.linear_half."
_IN_A_LAYER = (
    (r"^self_attention\.", "attention."),
    (r"^(attention\.linear_qkv\.layer_norm_|input_norm\.)", "input_layernorm."),
    (
        r"^(mlp\.linear_fc1\.layer_norm_|(pre_mlp_layernorm|post_attention_norm)\.)",
        "post_attention_layernorm.",
    ),
    (r"\.linear_qkv\.", ".query_key_value."),
    (r"\.linear_proj\.", ".dense."),
    (r"^mlp\.(w3|dense_h_to_4h_2)\.", _LINEAR_HALF),
    (r"^mlp\.linear_fc1\.(weight|bias)_v$", rf"{_LINEAR_HALF}\1"),
    (r"^mlp\.(linear_fc1|linear1|w1)\.(weight|bias)(_w)?$", r"mlp.dense_h_to_4h.\2"),
    (r"^mlp\.(linear_fc2|linear2|w2)\.", "mlp.dense_4h_to_h."),
    (r"norm\.scale$", "norm.weight"),
)
_ELSEWHERE = (
    (r"(?:.*\.)?((?:word|position)_embeddings)(?:_for_head)?\.weight", r"\1.weight"),
    (r"(?:.*\.)?word_embeddings\.norm\.(\w+)", r"embedding_layernorm.\1"),
    (
        r".*(?:transformer|encoder|decoder)\.final_(?:layer)?norm\.(\w+)",
        r"transformer.final_layernorm.\1",
    ),
    (r"(?:.*\.)?(?:output_layer|lm_head|final_linear)\.weight", HEAD),
)


def from_layers(layers: list[list[Tensors]]) -> list[Tensors]:
    """Names the weights of DeepSpeed's layer files. Only a file's keys show what it holds."""
    ranks: list[Tensors] = [{} for _ in layers[0]]
    blocks = 0
    for layer in layers:
        is_block = any("attention." in name or "mlp." in name for name in layer[0])
        for rank, tensors in zip(ranks, layer):
            for name, weight in tensors.items():
                if is_block:
                    name = f"transformer.layers.{blocks}.{name}"
                elif found := re.fullmatch(r"(?:norm\.)?(weight|bias|scale)", name):
                    name = f"transformer.final_layernorm.{found[1].replace('scale', 'weight')}"
                if PIPED + name in rank and "_embeddings." not in name:  # a tied head's copy
                    raise Unsupported(
                        Message("more than one network ({} occurs twice)", name[:120])
                    )
                rank.setdefault(PIPED + name, weight)
        blocks += is_block
    return ranks


def from_sequence(ranks: list[Tensors]) -> list[Tensors]:
    """Without a pipeline, GPT-NeoX stores the same layers in one file, as `sequential.N.`."""
    layers: dict[int, list[Tensors]] = defaultdict(lambda: [{} for _ in ranks])
    for rank, tensors in enumerate(ranks):
        for name, weight in tensors.items():
            found = re.fullmatch(r"sequential\.([0-9]{1,6})\.(.*)", name)
            layers[int(found[1]) if found else -1][rank][found[2] if found else name] = weight
    return from_layers([layers[number] for number in sorted(layers)])


def by_rank(stages: list[list[Tensors]]) -> list[Tensors]:
    ranks: list[Tensors] = [{} for _ in stages[0]]
    for position, stage in enumerate(_in_layer_order(stages)):
        done = count_layers(ranks[0], LAYER)
        numbers = [int(found[1]) for name in stage[0] if (found := _STORED_LAYER.search(name))]
        first_layer = 0 if min(numbers, default=0) == done else done  # most stages count from 0
        for rank, tensors in zip(ranks, stage):
            for name, weight in tensors.items():
                plain = _plain_name(name, first_layer)
                if plain not in rank:
                    rank[plain] = weight
                elif plain != "word_embeddings.weight" or not position:  # the head's copy
                    raise Unsupported(
                        Message("more than one network ({} occurs twice)", plain[:120])
                    )
    for rank in ranks:
        for name in [name for name in rank if _LINEAR_HALF in name]:
            if (whole := name.replace(_LINEAR_HALF, "mlp.dense_h_to_4h.")) in rank:
                rank[whole] = Weight.stacked([rank[whole], rank.pop(name)])
    return ranks


def _in_layer_order(stages: list[list[Tensors]]) -> list[list[Tensors]]:
    """An interleaved schedule runs `model0` of every stage, then `model1` of every stage."""
    parts: dict[tuple[int, int], list[Tensors]] = defaultdict(lambda: [{} for _ in stages[0]])
    for number, stage in enumerate(stages):
        for rank, tensors in enumerate(stage):
            for name, weight in tensors.items():
                turn = re.match(r"model([0-9]{1,4})\.", name)
                parts[int(turn[1]) if turn else 0, number][rank][name] = weight
    return [parts[key] for key in sorted(parts)]


def _plain_name(name: str, first_layer: int) -> str:
    if found := _STORED_LAYER.search(name):
        rest = found[2]
        for theirs, ours in _IN_A_LAYER:
            rest = re.sub(theirs, ours, rest)
        return f"transformer.layers.{int(found[1]) + first_layer}.{rest}"
    for theirs, ours in _ELSEWHERE:
        if found := re.fullmatch(theirs, name):
            return found.expand(ours)
    return name.removeprefix(PIPED)
