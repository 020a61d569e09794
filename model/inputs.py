"""Validates the texts and token ids that Python callers pass."""

import operator
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from mpu_compat.messages import Message

from .errors import ModelError

MAX_TEXTS = 1_000_000


def as_list(given: Any) -> list[Any]:
    """Returns one text, or any iterable of texts, as a list."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return [given]
    if isinstance(given, Mapping) or hasattr(given, "columns"):  # iterating would give their keys
        raise ModelError(
            Message("Give one column of the {}, as in table['prompt'].", type(given).__name__)
        )
    texts = list(given if isinstance(given, list | tuple) else islice(given, MAX_TEXTS + 1))
    if len(texts) > MAX_TEXTS and not isinstance(given, list | tuple):
        raise ModelError(
            Message("There are more than {:,} texts. Give a part of them at a time.", MAX_TEXTS)
        )
    return texts


def as_text(text: object, limit: int) -> str:
    if not isinstance(text, str):
        step = (
            Message(" Drop the empty cells first.")
            if isinstance(text, float) and text != text
            else ""
        )
        raise ModelError(Message("A prompt must be text, not {}.{}", type(text).__name__, step))
    if len(text) > limit:
        raise ModelError(
            Message("The text is over the limit of {:,} characters. Give a part of it.", limit)
        )
    try:
        text.encode("utf-8")
    except UnicodeEncodeError:
        raise ModelError(
            "The text contains bytes that are not characters. Give it in a file saved as UTF-8."
        ) from None
    return text


def check_known(unknown: set[str], known: int) -> None:
    """Refuses the characters that a model with a vocabulary of `known` characters lacks."""
    if unknown:
        raise ModelError(
            Message(
                "The model knows only the {} characters that it was trained on, and not "
                "{}. Write the text without them.",
                known,
                ", ".join(map(repr, sorted(unknown)[:10])),
            )
        )


def as_ids(ids: Iterable[int]) -> list[int]:
    try:
        return list(map(operator.index, ids))
    except TypeError:
        raise ModelError("Ids must be a list of whole numbers, as `encode` gives.") from None
