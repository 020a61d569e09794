"""How each matrix is best multiplied on this card: timed the first time, and remembered."""

import json
from collections import defaultdict
from functools import partial

from torch import Tensor

from ... import report
from . import store
from .products import Matrix, Products, Shape

# The largest launches to try. Several teams share their block's inputs, which should count for
# more as the weights get narrower and the rows more.
_LONE_TEAMS = [Shape(2, 1, 128), Shape(2, 1, 256), Shape(4, 1, 128), Shape(4, 1, 256)]
_SEVERAL_TEAMS = [Shape(2, 2, 64), Shape(2, 2, 256), Shape(4, 4, 64), Shape(4, 4, 128)]
_MOST_STAGED = 40 << 10  # every card has 48 KiB of shared memory for a block
_TIMED_BYTES = 256 << 20  # of weights: more than any card's cache holds

_Options = dict[int, list[Shape | None]]  # the candidates for each number of rows


def candidates(matrix: Matrix, rows: int) -> list[Shape | None]:
    """None is cuBLAS. It rounds its inputs, so a single row never goes there."""
    largest = _SEVERAL_TEAMS if rows > 1 else _LONE_TEAMS + _SEVERAL_TEAMS
    shapes = dict.fromkeys(_fitted(shape, matrix, rows) for shape in largest)
    return [*shapes, None] if rows > 1 else [*shapes]


def _fitted(largest: Shape, matrix: Matrix, rows: int) -> Shape:
    """Teams of as few warps as read a row in the fewest tiles that shared memory allows."""
    room = _MOST_STAGED // matrix.staged_bytes(rows, largest._replace(members=32))
    warps = -(-matrix.inputs // (32 * matrix.per_chunk))  # for a whole row
    tiles = -(-warps // min(largest.members // 32, room))
    return largest._replace(members=-(-warps // tiles) * 32)


def tune(products: Products, matrices: list[Matrix], row_counts: list[int]) -> None:
    """Fill in each matrix's `shapes`."""
    alike: dict[str, list[Matrix]] = defaultdict(list)
    for m in matrices:
        alike[f"{m.format.name} {m.outputs} {m.inputs} {m.norm.kind} {m.gated}"].append(m)
    for done, (kind, group) in enumerate(alike.items()):
        options = {rows: candidates(group[0], rows) for rows in row_counts}
        source = group[0].source(1, Shape(1, 1, 32)).text()
        key = f"{products.card.identity} {products.arithmetic} {kind} {options}\n{source}"

        def measure(
            done: int = done, group: list[Matrix] = group, options: _Options = options
        ) -> bytes:
            report.progress(report.Stage.TUNING, done, len(alike))
            return json.dumps(_fastest(products, group, options)).encode()

        for rows, best in zip(row_counts, json.loads(store.remembered(key, measure))):
            for matrix in group:
                matrix.shapes[rows] = options[rows][best]


def _fastest(products: Products, group: list[Matrix], options: _Options) -> list[int]:
    """For each number of rows, which of its candidates."""
    card, first = products.card, group[0]
    card.compile(first.source(rows, s) for rows in options for s in options[rows] if s)
    timed = group[: 1 + _TIMED_BYTES // first.weight.nbytes]

    def work(x: Tensor, out: Tensor) -> Tensor:
        for matrix in timed:
            products(matrix, x, out=out)
        return out

    def seconds(rows: int, shape: Shape | None) -> float:
        for matrix in timed:
            matrix.shapes[rows] = shape
        x = card.empty(rows, first.inputs * (1 + first.gated)).fill_(0.5)
        return card.seconds(partial(work, x, card.empty(rows, first.outputs)))

    times = ([seconds(rows, shape) for shape in options[rows]] for rows in options)
    return [each.index(min(each)) for each in times]
