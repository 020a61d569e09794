"""SentencePiece's rules in the terms of the `tokenizers` library, for GGUF files and `convert`."""

from collections.abc import Mapping
from typing import Any

from tokenizers import decoders, normalizers

SPACE = "\u2581"  # stands for a space in a piece
_LONGEST_MERGED = 256  # characters; longer pieces get no merges, which bounds the time to find them


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece's BPE joins the two neighbours that make the piece with the highest score.

    Among equal scores it takes the leftmost pair, so that a run of spaces grows from its start.
    Trying the longest left part first does the same.
    """
    ranked = sorted(
        (-score, -cut, piece)
        for piece, score in scores.items()
        for cut in range(1, len(piece) if len(piece) <= _LONGEST_MERGED else 0)
        if piece[:cut] in scores and piece[cut:] in scores
    )
    return [(piece[:-cut], piece[-cut:]) for _, cut, piece in ranked]


def mark_spaces(core: Any, steps: list[Any], has_prefix: bool) -> None:
    """With `has_prefix`, a space is put before a text, and after each special token in it."""
    prefix = [normalizers.Prepend(" ")] if has_prefix else []
    core.normalizer = normalizers.Sequence([*steps, *prefix, normalizers.Replace(" ", SPACE)])
    core.decoder = decoders.Sequence(
        [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            *([decoders.Strip(" ", 1, 0)] if has_prefix else []),
        ]
    )
