"""Finding the earlier places where a text went on from the tokens that it now ends with."""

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
    """Returns, for each token that would go on with a run, the longest such run and the latest.

    No run reaches back over a place for which `is_barrier` is true.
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
