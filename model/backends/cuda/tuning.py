"""Autotuning: times each matrix's launch shapes on this GPU once, and caches the fastest."""

import json
from collections import defaultdict
from functools import partial
from statistics import median

from torch import Tensor

from ... import report
from . import store
from .products import Matrix, Products, Shape

# The largest launch shapes to try. The teams of a block share its inputs, which helps more with
# fewer bits per weight and with larger batches.
_LONE_TEAMS = [Shape(2, 1, 128), Shape(2, 1, 256), Shape(4, 1, 128), Shape(4, 1, 256)]
_SEVERAL_TEAMS = [Shape(2, 2, 64), Shape(2, 2, 256), Shape(4, 4, 64), Shape(4, 4, 128)]
_SEVERAL_TEAMS += [Shape(2, 8, 32), Shape(4, 8, 32)]
_MOST_STAGED = 40 << 10  # every GPU has 48 KiB of shared memory for a block
_TIMED_BYTES = 128 << 20  # weight bytes per trial: enough to outweigh the graph's launch
_ROUNDS = 10
_NEARLY = 1.1

_Times = list[list[float]]  # for each candidate, the seconds of each round


def candidates(matrix: Matrix, rows: int) -> list[Shape | None]:
    """Returns the launch shapes to time, with None for cuBLAS.

    cuBLAS rounds its inputs to the compute type, so it is never used for a single row.
    """
    largest = _SEVERAL_TEAMS if rows > 1 else _LONE_TEAMS + _SEVERAL_TEAMS
    shapes = dict.fromkeys(_fitted(shape, matrix, rows) for shape in largest)
    return [*shapes, None] if rows > 1 else [*shapes]


def _fitted(largest: Shape, matrix: Matrix, rows: int) -> Shape:
    """Shrinks the teams to the fewest warps that cover a matrix row in the fewest tiles.

    A tile's size is limited by `largest` and by shared memory.
    """
    room = _MOST_STAGED // matrix.staged_bytes(rows, largest._replace(members=32))
    warps = -(-matrix.inputs // (32 * matrix.per_chunk))  # for a whole row
    tiles = -(-warps // min(largest.members // 32, room))
    return largest._replace(members=-(-warps // tiles) * 32)


def tune(products: Products, matrices: list[Matrix], row_counts: list[int]) -> None:
    """Fill in each matrix's `shapes`."""
    gpu, all_bytes = products.gpu, sum(matrix.weight.nbytes for matrix in matrices)
    alike: dict[str, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        alike[matrix.kind].append(matrix)
    for done, (kind, group) in enumerate(alike.items()):
        first = group[0]
        options = {rows: candidates(first, rows) for rows in row_counts}
        timed = group[: 1 + _TIMED_BYTES // first.weight.nbytes]
        # A step reads the whole model between two uses of a matrix, which pushes it out of L2.
        between = min(all_bytes - len(timed) * first.weight.nbytes, 2 * gpu.l2_bytes)
        source = first.source(1, Shape(1, 1, 32)).text()
        key = f"{gpu.identity} {products.arithmetic} {kind} {between} {options}\n{source}"
        if (stored := store.read(key)) is not None:
            choices = json.loads(stored)
        else:
            report.progress(report.Stage.TUNING, done, len(alike))
            gpu.compile(first.source(rows, s) for rows in options for s in options[rows] if s)
            times = [_times(products, timed, between, rows, options[rows]) for rows in options]
            choices = list(map(_fastest, times))
            if all(map(_is_steady, times)):
                store.write(key, json.dumps(choices).encode())
        for rows, best in zip(row_counts, choices):
            for matrix in group:
                matrix.shapes[rows] = options[rows][best]


def _times(
    products: Products, timed: list[Matrix], between: int, rows: int, shapes: list[Shape | None]
) -> _Times:
    """Times each shape. Before each trial, `between` other bytes are read to flush L2."""
    gpu, first = products.gpu, timed[0]
    x = gpu.empty(rows, first.inputs * (1 + first.gated)).fill_(0.5)
    out, other_memory = gpu.empty(rows, first.outputs), gpu.empty(between // 4).zero_()

    def work(shape: Shape | None) -> Tensor:
        for matrix in timed:
            matrix.shapes[rows] = shape
            products(matrix, x, out=out)
        return out

    return gpu.seconds([partial(work, shape) for shape in shapes], other_memory.sum, _ROUNDS)


def _fastest(times: _Times) -> int:
    medians = list(map(median, times))
    return medians.index(min(medians))


def _is_steady(times: _Times) -> bool:
    """Whether the winner is nearly the best in both halves of the rounds.

    If not, another program was probably using the GPU, and the next load should time it again.
    """
    winner, middle = _fastest(times), _ROUNDS // 2
    for half in (slice(middle), slice(middle, None)):
        medians = [median(own[half]) for own in times]
        if medians[winner] > _NEARLY * min(medians):
            return False
    return True
