"""Our network's weights, stored as each of Megatron's descendants stores them.

Written from their sources, apart from the reader: here the files are cut, and there joined.
"""

import argparse
import re
import shutil

import torch

from tests.support import SAVED

CORE_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "post_attention_layernorm.": "mlp.linear_fc1.layer_norm_",
    "attention.query_key_value.": "self_attention.linear_qkv.",
    "attention.dense.": "self_attention.linear_proj.",
    "attention.": "self_attention.",
    "mlp.dense_h_to_4h.": "mlp.linear_fc1.",
    "mlp.dense_4h_to_h.": "mlp.linear_fc2.",
}


def with_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(SAVED / "mcore-gpt2" / name, folder)
    return folder


def save(value, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def shard(config, weights, rank=0, ranks=1, by_group=True, gate_second=False, less_one=False):
    """One tensor rank's weights, still under our names."""

    def own(tensor, axis=0):
        return tensor.chunk(ranks, axis)[rank].clone()

    parts = {}
    for name, weight in weights.items():
        if "query_key_value" in name:
            kinds = weight.split([config.query_width, config.kv_width, config.kv_width])
            groups = zip(*(kind.chunk(config.kv_heads) for kind in kinds))
            grouped = torch.cat([part for group in groups for part in group])
            weight = own(grouped) if by_group else torch.cat([own(kind) for kind in kinds])
        elif "h_to_4h" in name and config.gated:
            weight = torch.cat([own(half) for half in weight.chunk(2)][:: -1 if gate_second else 1])
        elif re.search("h_to_4h|word_embeddings|^head", name):
            weight = own(weight)
        elif name.endswith(("attention.dense.weight", "4h_to_h.weight")):
            weight = own(weight, 1)
        elif less_one and name.endswith("layernorm.weight"):
            weight = weight - 1
        parts[name] = weight
    return parts


def layer_of(weights, layer):
    start = f"transformer.layers.{layer}."
    return {n.removeprefix(start): w for n, w in weights.items() if n.startswith(start)}


def part_of(weights, start, instead=""):
    return {instead + n.removeprefix(start): w for n, w in weights.items() if n.startswith(start)}


def as_core(weights, layers, first=True, last=True):
    """`layers` are those of one stage, which counts them from 0."""
    state = {}
    for number, layer in enumerate(layers):
        for name, weight in layer_of(weights, layer).items():
            ours = next(start for start in CORE_NAMES if name.startswith(start))
            state[f"decoder.layers.{number}.{name.replace(ours, CORE_NAMES[ours])}"] = weight
        state[f"decoder.layers.{number}.mlp.linear_fc1._extra_state"] = torch.zeros(0).byte()
    if first:
        state |= {f"embedding.{n}": w for n, w in weights.items() if "_embeddings" in n}
    if last:
        state |= part_of(weights, "transformer.final_layernorm.", "decoder.final_layernorm.")
        if (head := weights.get("head.linear.weight")) is not None or not first:
            state["output_layer.weight"] = (
                weights["word_embeddings.weight"] if head is None else head
            )
    return state


def stacked(state):
    """As `torch_dist` has them: all layers of a weight in one tensor."""
    layers = {}
    for name, weight in state.items():
        if "_extra_state" not in name:
            layers.setdefault(re.sub(r"layers\.\d+\.", "layers.", name), []).append(weight)
    return {
        name: torch.stack(own) if ".layers." in name else own[0] for name, own in layers.items()
    }


def save_distributed(state, folder, common):
    """By torch's own writer."""
    import torch.distributed.checkpoint as dcp

    optimizer = {"optimizer.state.exp_avg": torch.zeros(7), "rng_state": {"seed": 1}}
    dcp.save(stacked(state) | optimizer, checkpoint_id=folder, no_dist=True)
    torch.save(common, folder / "common.pt")


def as_legacy(weights, layers, prefix="language_model."):
    state = {f"embedding.{n}": w for n, w in weights.items() if "_embeddings" in n}
    for layer in range(layers):
        for name, weight in layer_of(weights, layer).items():
            state[f"encoder.layers.{layer}.{re.sub('^attention', 'self_attention', name)}"] = weight
    state |= part_of(weights, "transformer.final_layernorm.", "encoder.final_layernorm.")
    state |= part_of(weights, "head.linear.", "output_layer.")
    return {prefix + name: weight for name, weight in state.items()}


def steps(weights, layers, norm="", head="lm_head.", attention="self_attention"):
    """A DeepSpeed pipeline's steps that have weights, by number. They pass 99."""
    tables = {n: w for n, w in weights.items() if "_embeddings" in n}
    found = {1: tables | part_of(weights, "embedding_layernorm.", "word_embeddings.norm.")}
    for layer in range(layers):
        own = layer_of(weights, layer).items()
        found[98 + layer] = {re.sub("^attention", attention, name): w for name, w in own}
    found[200] = part_of(weights, "transformer.final_layernorm.", norm)
    found[201] = part_of(weights, "head.linear.", head)
    return {number: state for number, state in found.items() if state}


def save_pipeline(ranks, args, folder):
    for rank, own in enumerate(ranks):
        for number, state in own.items():
            save(state, folder / f"layer_{number:02}-model_{rank:02}-model_states.pt")
        about = {"module": None, "args": args, "checkpoint_version": 3.0}
        save(about, folder / f"mp_rank_{rank:02}_model_states.pt")


def args_of(config, **more):
    sizes = {
        "num_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "max_position_embeddings": config.context,
        "layernorm_epsilon": config.eps,
    }
    return argparse.Namespace(**sizes | more)
