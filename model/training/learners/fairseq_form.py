"""Writes a LightConv checkpoint for fairseq, with the source's settings and weight names."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch

from ...checkpoints.options import CLASS_KEY, as_options
from ...checkpoints.record import HEAD, Tensors, Weight
from ...networks.config import RECURRENT_CONTEXT, ConvConfig
from ..options import Options

_HEADS = ("embed_out", "output_projection.weight")  # the second is stored even if it is tied
_DEEPEST, _MOST_VALUES = 6, 100_000


@dataclass(frozen=True)
class FairseqFile:
    settings: dict[str, Any]  # `args`, or in later releases `cfg`
    tensors: Tensors

    @classmethod
    def new(cls, config: ConvConfig, weights: Tensors, options: Options) -> "FairseqFile":
        args = {
            "arch": "lightconv_lm",
            "task": "language_modeling",
            "criterion": "cross_entropy",
            "data": ".",
            "tokens_per_sample": options.block_size or 512,
            "max_target_positions": RECURRENT_CONTEXT,
            "output_dictionary_size": -1,
            "decoder_layers": config.layers,
            "decoder_embed_dim": config.width,
            "decoder_ffn_embed_dim": config.inner,
            "decoder_attention_heads": config.heads,
            "decoder_kernel_size_list": list(config.kernels),
            "decoder_conv_type": "dynamic" if config.dynamic else "lightweight",
            "decoder_glu": config.glu,
            "weight_softmax": config.softmax,
            "share_decoder_input_output_embed": False,
            "no_token_positional_embeddings": False,
            "attention_dropout": 0.0,
        } | options.model_dump(
            include={"dropout", "input_dropout", "relu_dropout", "weight_dropout"}
        )
        tensors = {f"decoder.{_HEADS[0] if n == HEAD else n}": w for n, w in weights.items()}
        tensors["decoder.version"] = Weight.in_memory(torch.tensor([2.0]))
        tensors["decoder.embed_positions._float_tensor"] = Weight.zeros((1,), torch.float32)
        return cls({"args": args}, tensors)

    def holding(self, weights: Tensors) -> dict[str, Any]:
        """Returns the checkpoint to pass to `torch.save`, with `weights` and no optimiser state."""
        model = {}
        for stored_name, stored in self.tensors.items():
            name = stored_name.partition("decoder.")[2]
            ours = name.replace("adaptive_softmax.", "head.linear.")
            if name in _HEADS:
                ours = HEAD if HEAD in weights else "embed_tokens.weight"
            tensor = weights.get(ours, stored).read()
            is_filter = name.endswith(".conv.weight")  # 2-D in fairseq's CUDA layers
            model[f"decoder.{name}"] = tensor.view(stored.shape) if is_filter else tensor
        args, sections = (_plain(self.settings.get(key), [_MOST_VALUES]) for key in ("args", "cfg"))
        history = {
            "criterion_name": "CrossEntropyCriterion",
            "optimizer_name": "FairseqAdam",
            "lr_scheduler_state": {"best": None},
            "num_updates": 0,
        }
        if isinstance(sections, dict) and _was_namespace(self.settings["cfg"]):
            sections["model"] = Namespace(**sections["model"])
        return {
            "args": Namespace(**args) if args else None,
            **({"cfg": sections} if sections else {}),
            "model": model,
            "optimizer_history": [history],
            "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
        }


def _was_namespace(sections: Any) -> bool:
    """Whether `cfg.model` was a Namespace, which fairseq needs it to be again."""
    return as_options(as_options(sections).get("model")).get(CLASS_KEY) == "argparse.Namespace"


def _plain(value: Any, budget: list[int], depth: int = 0) -> Any:
    """Copies only plain data, so that no object from the source's pickle ends up in our file."""
    budget[0] -= 1
    if isinstance(value, str | int | float | None):
        return value
    if depth == _DEEPEST or budget[0] < 0:
        return None
    if isinstance(value, list | tuple):
        items = (as_options({"": item})[""] for item in value)  # unwraps OmegaConf's nodes
        return type(value)(_plain(item, budget, depth + 1) for item in items)
    options = as_options(value)
    plain = {k: _plain(v, budget, depth + 1) for k, v in options.items() if k != CLASS_KEY}
    return plain if plain or isinstance(value, dict) else None
