"""Checks that a checkpoint's weights are those of the network that it describes."""

import re
from collections.abc import Mapping
from typing import Any

from mpu_compat.messages import Message

from ..errors import ModelError, Unsupported, some
from ..networks.config import Shapes
from .record import Tensors, Weight


def lacks_weight(name: str) -> ModelError:
    return ModelError(Message("The checkpoint lacks the weight {}. Give a complete one.", name))


def check_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise Unsupported(Message("a {} of shape {}, not {}", name, list(shape), list(wanted)))


def refuse_features(names: Any, features: Mapping[str, str], *step: str) -> None:
    """`features` maps a pattern of weight names to what such a weight reveals."""
    for pattern, feature in features.items():
        if any(re.search(pattern, name) for name in names):
            raise Unsupported(feature, *step)


def matrix_shape(weights: Tensors, name: str) -> tuple[int, int]:
    if name not in weights:
        raise lacks_weight(name)
    shape = weights[name].shape
    if len(shape) != 2 or 0 in shape:
        raise ModelError(
            Message("The weight {} has the shape {}: the file is damaged.", name, list(shape))
        )
    return shape[0], shape[1]


def count_layers(names: Any, pattern: str) -> int:
    return len({found[1] for name in names if (found := re.match(pattern, name))})


def unknown_weights(names: Any) -> Unsupported:
    return Unsupported(
        Message("weights that this kind of network does not have ({})", some(names)),
        Message("If they are not used for generating text, save the language model without them."),
    )


def check_weights(weights: dict[str, Weight], shapes: Shapes) -> None:
    """Raises if a weight is unexpected, missing, of the wrong shape or quantised."""
    if extra := weights.keys() - shapes.keys():
        raise unknown_weights(extra)
    if missing := shapes.keys() - weights.keys():
        if all(name.endswith(".bias") for name in missing) and len(missing) > 1:
            raise Unsupported(Message("layers without biases (it lacks {})", some(missing)))
        raise ModelError(
            Message("The checkpoint lacks the weights {}. Give a complete one.", some(missing))
        )
    for name, weight in weights.items():
        check_shape(name, weight.shape, shapes[name])
        if not weight.dtype.is_floating_point or weight.dtype.itemsize == 1:
            raise Unsupported(Message("quantised weights ({} is {})", name, weight.dtype))
