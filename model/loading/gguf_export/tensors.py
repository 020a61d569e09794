"""Plans the tensors of a GGUF file: their rows, and the type that each is stored in."""

from dataclasses import dataclass, replace

import torch
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType
from torch import Tensor

from ...checkpoints.gguf.fitting import Fitted
from ...checkpoints.gguf.names import ROPE_DIVISORS
from ...checkpoints.record import EMBEDDING, HEAD, Checkpoint, Weight
from ...networks.formats import FLOAT_FORMATS
from ...networks.quantised import GROUP
from ...tokenization.gguf.writing import Described
from ..building import measure_importance

TYPES = {  # by precision
    "fp32": (Type.F32, LlamaFileType.ALL_F32),
    "fp16": (Type.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, LlamaFileType.MOSTLY_BF16),
    "int8": (Type.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "int4": (Type.Q4_1, LlamaFileType.MOSTLY_Q4_1),
}
_HEAD_BIAS, _FINAL_NORM = "head.linear.bias", "transformer.final_layernorm"
_MUTED_LOGIT = -1000.0  # GPT-2's own logits lie around -100


@dataclass(frozen=True)
class Planned:
    weight: Weight
    type: Type
    importance: Tensor | None = None


def usual_precision(checkpoint: Checkpoint) -> str:
    """Returns the type that the checkpoint stores. A 16-bit one with a LoRA merged in gets fp16."""
    if checkpoint.quantised_as:
        return "int8"
    dtypes = {weight.dtype for weight in checkpoint.weights.values() if len(weight.shape) == 2}
    only = FLOAT_FORMATS.get(dtypes.pop()) if len(dtypes) == 1 else None
    return only.name if only else "fp16"


def plan(
    checkpoint: Checkpoint, fitted: Fitted, described: Described, precision: str
) -> dict[str, Planned]:
    muting_row = _muting_row(fitted) if described.size > described.kept else None
    fitted = _with_rows_for(fitted, described, muting_row)
    importance = measure_importance(checkpoint) if precision == "int4" else {}
    tensors = {}
    for name, weight in fitted.weights.items():
        kind = _type_of(name, weight, fitted, precision)
        if name == HEAD and muting_row is not None:
            kind = Type.F32
        for theirs, part in fitted.parts(name).items():
            tensors[theirs] = Planned(part, kind, importance.get(name))
    if (divisors := fitted.rope_divisors) is not None:
        tensors[ROPE_DIVISORS] = Planned(Weight.in_memory(divisors), Type.F32)
    return tensors


def _type_of(name: str, weight: Weight, fitted: Fitted, precision: str) -> Type:
    """The output layer needs more bits than the rest.

    After a LayerNorm it multiplies a few very large activations, and even Q8_0 spoils it.
    """
    wanted = TYPES[precision][0]
    if len(weight.shape) < 2 or name.startswith("position_embeddings"):
        return Type.F32
    if wanted not in (Type.Q8_0, Type.Q4_1):
        return wanted
    is_head = name == (HEAD if HEAD in fitted.weights else EMBEDDING)
    if weight.shape[1] % GROUP or (is_head and fitted.config.norm == "layer"):
        return Type.F16
    return Type.Q8_0 if name in (HEAD, EMBEDDING) else wanted


def _muting_row(fitted: Fitted) -> Tensor | None:
    """Returns a row for the output layer that always gives `_MUTED_LOGIT`, if there is one.

    A LayerNorm's normalised values add up to zero. So a row that is proportional to the inverse of
    its gain sees only its bias.
    """
    if not (bias := fitted.weights.get(f"{_FINAL_NORM}.bias")):
        return None
    gain = fitted.weights[f"{_FINAL_NORM}.weight"].read().double()
    total = (bias.read().double() / gain).sum()
    return (_MUTED_LOGIT / total / gain).float() if 0.01 < total.abs() < 1e9 else None


def _with_rows_for(fitted: Fitted, described: Described, muting_row: Tensor | None) -> Fitted:
    """Cuts the padding rows, which llama.cpp would sample, and adds rows for the added tokens.

    An added token gets the mean of the other rows, whose logit is never above the average.
    """
    weights, kept, added = dict(fitted.weights), described.kept, described.size - described.kept
    if muting_row is not None:
        weights.setdefault(HEAD, weights[EMBEDDING])

    def resized(weight: Weight, row: Tensor | None) -> Weight:
        def read() -> Tensor:
            rows = weight.read()[:kept]
            if not added:
                return rows
            extra = rows.float().mean(dim=0) if row is None else row
            return torch.cat([rows.float(), extra.expand(added, *weight.shape[1:])])

        return Weight((kept + added, *weight.shape[1:]), weight.dtype, read)

    for name in weights.keys() & {EMBEDDING, HEAD, _HEAD_BIAS}:
        weights[name] = resized(weights[name], muting_row if name == HEAD else None)
    return replace(fitted, weights=weights)
