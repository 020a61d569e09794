"""fairseq's `lightconv_lm`, with lightweight or dynamic convolutions."""

import math
import re
from typing import Any

from mpu_compat.messages import Message

from ..errors import ModelError, Unsupported
from ..networks.config import RECURRENT_CONTEXT, ConvConfig, Shapes, with_biases
from .checks import check_weights, count_layers, matrix_shape, refuse_features
from .options import Options, as_options, count, shown
from .record import HEAD, Checkpoint, Tensors, TextHints, Weight, no_standard_form

_FEATURES = {
    r"^encoder\.": Message("an encoder: it is a translation model"),
    r"self_attn|convolutions\.": Message("a fairseq architecture other than lightconv_lm"),
    r"embed_tokens\.embeddings\.": Message("adaptive input embeddings (adaptive_input)"),
    r"char_embeddings": Message("character embeddings"),
    r"project_(in|out)_dim": Message(
        "input or output projections (project_in_dim, project_out_dim)"
    ),
}
_NOT_WEIGHTS = re.compile(r"(version|_float_tensor)$")


def recognises(tensors: Tensors) -> bool:
    return any(name.startswith("decoder.embed_tokens.") for name in tensors)


def read(root: Options, tensors: Tensors) -> Checkpoint:
    sections = as_options(root.get("cfg"))
    options = as_options(root.get("args"))
    options = options or as_options(sections.get("task")) | as_options(sections.get("model"))
    for switch in ("adaptive_input", "tie_adaptive_weights", "character_embeddings"):
        if options.get(switch):
            raise Unsupported(Message("fairseq's option {}", switch))
    refuse_features(tensors, _FEATURES)
    weights = _stored_weights(tensors, options)
    if not any(".conv." in name for name in weights):
        raise Unsupported(Message("the fairseq architecture {}", shown(options.get("arch"))))
    heads = count(options, "decoder_attention_heads")
    vocab, width = matrix_shape(weights, "embed_tokens.weight")
    if not heads or width % heads:
        raise ModelError("The checkpoint lacks its settings. Give the file that fairseq saved.")

    glu = matrix_shape(weights, "layers.0.linear1.weight")[0] == 2 * width
    inner = matrix_shape(weights, "layers.0.fc1.weight")[0]
    shapes: Shapes = {"embed_tokens.weight": (vocab, width)}
    kernels = []
    for layer in range(count_layers(weights, r"layers\.(\d+)\.")):
        at = f"layers.{layer}."
        if "layers.0.conv.weight" in weights:  # [heads, 1, K], or [heads, K] from CUDA
            fixed = weights.get(f"{at}conv.weight", weights["layers.0.conv.weight"])
            kernels.append(max(1, math.prod(fixed.shape) // heads))
            flat = (heads, kernels[-1])
            shapes[f"{at}conv.weight"] = flat if len(fixed.shape) == 2 else (heads, 1, kernels[-1])
        else:
            kernels.append(
                max(1, matrix_shape(weights, f"{at}conv.weight_linear.weight")[0] // heads)
            )
            shapes[f"{at}conv.weight_linear.weight"] = (heads * kernels[-1], width)
        parts: Shapes = {
            "conv_layer_norm": (width,),
            "linear1": ((1 + glu) * width, width),
            "linear2": (width, width),
            "final_layer_norm": (width,),
            "fc1": (inner, width),
            "fc2": (width, inner),
        }
        shapes |= with_biases({at + name: shape for name, shape in parts.items()})

    context = RECURRENT_CONTEXT
    if learned := "embed_positions.weight" in weights:
        rows = matrix_shape(weights, "embed_positions.weight")[0]
        shapes["embed_positions.weight"], context = (max(rows, 4), width), rows - 2
    shapes |= _output_shapes(weights, options, vocab, width)
    check_weights(weights, shapes)
    weights = dict(_as_ours(name, weight, heads) for name, weight in weights.items())
    bands = range(count_layers(weights, r"head\.linear\.tail\.(\d+)\."))
    no_positions = options.get("no_token_positional_embeddings")
    config = ConvConfig(
        width=width,
        inner=inner,
        heads=heads,
        context=context,
        vocab=vocab,
        kernels=tuple(kernels),
        dynamic="layers.0.conv.weight" not in weights,
        glu=glu,
        softmax=_is_on(options.get("weight_softmax", True)),
        positions="learned" if learned else "none" if no_positions else "sinusoidal",
        tied=not any(name.startswith("head.") for name in weights),
        bands=tuple(matrix_shape(weights, f"head.linear.tail.{band}.2.weight") for band in bands),
    )
    return Checkpoint(
        f"fairseq lightconv_lm, {'dynamic' if config.dynamic else 'lightweight'}",
        config,
        weights,
        lambda _: no_standard_form("lightconv_lm"),
        text=TextHints(dictionary_start=0 if options.get("add_bos_token") else 2),
    )


def _stored_weights(tensors: Tensors, options: Options) -> Tensors:
    """Returns the weights under the names of fairseq 0.12.2.

    Later versions renamed the head and store it even if it is tied. They also give dynamic
    convolutions a [1, 1, width] bias that is never initialised or applied, so it is dropped.
    """
    weights = {
        name.removeprefix("decoder."): weight
        for name, weight in tensors.items()
        if not _NOT_WEIGHTS.search(name)
        and not (name.endswith(".conv.conv_bias") and weight.shape[:-1] == (1, 1))
    }
    head = weights.pop("output_projection.weight", None)
    if head and not options.get("share_decoder_input_output_embed"):
        weights["embed_out"] = head
    return weights


def _as_ours(name: str, weight: Weight, heads: int) -> tuple[str, Weight]:
    if name.endswith(".conv.weight"):
        return name, weight.then(lambda filters: filters, (heads, 1, weight.shape[-1]))
    return HEAD if name == "embed_out" else name.replace(
        "adaptive_softmax.", "head.linear."
    ), weight


def _is_on(value: Any) -> bool:
    return value.lower() in ("true", "1") if isinstance(value, str) else bool(value)


def _output_shapes(weights: dict[str, Weight], options: Options, vocab: int, width: int) -> Shapes:
    if "adaptive_softmax.tail.0.2.weight" not in weights:
        tied = options.get("share_decoder_input_output_embed")
        return {} if tied else {"embed_out": (vocab, width)}
    bands = count_layers(weights, r"adaptive_softmax\.tail\.(\d+)\.")
    shapes: Shapes = {}
    for band in range(bands):
        band_size, band_width = matrix_shape(weights, f"adaptive_softmax.tail.{band}.2.weight")
        shapes[f"adaptive_softmax.tail.{band}.0.weight"] = (band_width, width)
        shapes[f"adaptive_softmax.tail.{band}.2.weight"] = (band_size, band_width)
        vocab -= band_size
    return shapes | {"adaptive_softmax.head.weight": (vocab + bands, width)}
