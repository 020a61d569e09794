"""Finds earlier occurrences of a text's suffix, and the tokens that followed them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..backends.draws import Ids


class Run(NamedTuple):
    """The `length` tokens before `place` are also the last ones of the text."""

    place: int
    length: int


def repeated_runs(
    ids: Ids, shortest: int, longest: int, is_barrier: Callable[[int], bool] = lambda place: False
) -> dict[int, Run]:
    """Returns the longest repeat that each next token would extend, and the latest on a tie.

    No repeat reaches back over a position for which `is_barrier` is true.
    """
    runs: dict[int, Run] = {}
    places, length = np.flatnonzero(ids[:-1] == ids[-1:]) + 1, 1
    while len(places) and not is_barrier(len(ids) - length):
        if length >= shortest:
            latest = dict(zip(ids[places].tolist(), places.tolist()))
            runs |= {token: Run(place, length) for token, place in latest.items()}
        if length == longest:
            break
        length += 1
        places = places[places >= length]
        places = places[ids[places - length] == ids[-length]]
    return runs
