"""The CPU kernels: one compiled function that runs a table of operations on several threads.

An operation is cut into tasks. A thread takes those of its own share first and then anyone's, so
it never waits for a thread that the system has not scheduled, only for a task already begun.
Each number is computed in one fixed order: threads, batching and caching do not change a bit.
"""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray

from . import attention, matmul, operations, vectors
from .cache import compile_cached
from .operations import ADD, ATTEND, FINISH, GATE, MATMUL, NORMALISE, PACK, ROTATE, ROW, STORE_KV
from .simd import atomic_add, atomic_read, integer_pointer, relax
from .vectors import compiled, inlined

PLACE_FIELDS = 4  # see `attention`

_CACHE_LINE = 8  # integers
_SPINS_BEFORE_GIVING_WAY = 2000
_YIELDS_BEFORE_SLEEPING = 4000  # a few milliseconds: longer than the gap between two tokens


@compiled
def _task_count(code: int, record: int, tokens: int) -> Any:
    if code == PACK:
        return matmul.pack_tasks(operations.product_at(record), tokens)
    if code == MATMUL:
        return matmul.matmul_tasks(operations.product_at(record), tokens)
    return tokens * operations.attention_at(record).heads if code == ATTEND else tokens


@inlined
def _do(code: int, record: int, task: int, places: Any, scratch: int) -> None:
    """`record` is the address of the operation's fields."""
    if code == PACK:
        matmul.pack(operations.product_at(record), task, len(places))
    elif code == MATMUL:
        matmul.matmul(operations.product_at(record), task, len(places), scratch)
    elif code == FINISH:
        matmul.finish(operations.product_at(record), task)
    elif code == GATE:
        vectors.gate(operations.gate_at(record), task)
    elif code == ADD:
        vectors.add(operations.add_at(record), task)
    elif code == NORMALISE:
        vectors.normalise(operations.norm_at(record), task)
    elif code == ROTATE:
        vectors.rotate(operations.rope_at(record), task)
    elif code == STORE_KV:
        attention.store_kv(operations.attention_at(record), task, places[task])
    else:
        head, t = divmod(task, len(places))
        if places[t, 3]:
            attention.attend(operations.attention_at(record), t, head, places[t], scratch)


@compiled
def _work(job: int, me: int) -> None:
    """Take part in a job until all of it is done. See `new_job` for its layout."""
    ops, tokens, threads, scratch_floats = carray(integer_pointer(job), 4)
    program = carray(integer_pointer(job + 8 * 4), (ops, ROW))
    places = carray(integer_pointer(job + 8 * (4 + program.size)), (tokens, PLACE_FIELDS))
    counters = job + 8 * (4 + program.size + places.size + _CACHE_LINE)
    memory = np.empty(scratch_floats + 16, np.float32)
    scratch = (np.int64(memory.ctypes.data) + 63) // 64 * 64
    for index in range(ops):
        code, record = program[index, 0], job + 8 * (4 + index * ROW + 1)
        tasks, finished = _task_count(code, record, tokens), 0
        if tasks == 0:
            continue
        for turn in range(threads):
            share = (me + turn) % threads
            first, end = tasks * share // threads, tasks * (share + 1) // threads
            taken = counters + 8 * (share * (ops + _CACHE_LINE) + index)
            while first + atomic_read(taken) < end:
                task = first + atomic_add((taken, 1))
                if task < end:
                    _do(code, record, task, places, scratch)
                    finished += 1
        done = counters + 8 * (threads * (ops + _CACHE_LINE) + index)
        atomic_add((done, finished))
        spins = 0
        while atomic_read(done) < tasks:
            spins += 1
            relax(spins > _SPINS_BEFORE_GIVING_WAY)
    memory[0] = 0  # a last use, so that it is not freed while only its address is held


def new_job(program: Any, places: Any, threads: int, scratch_floats: int) -> Any:
    """Four sizes, the operations, each token's place, then zeroed counters.

    For each operation there is a count of the tasks taken from each thread's share, and one of
    the tasks done. Each thread gets `scratch_floats` of its own.
    """
    sizes = (len(program), len(places), threads, scratch_floats)
    counters = np.zeros((threads + 2) * (len(program) + _CACHE_LINE), np.int64)
    return np.concatenate((sizes, program, places, counters), axis=None)


def _compile(version: int) -> Any:
    """numba's cache watches only this file, but a closure's values are part of its key."""

    def run(mailbox: Any, job: Any, me: int) -> None:
        """Thread 0 posts `job` and does it. Any other helps with posted jobs until they pause.

        The mailbox holds the latest job's address, and how many helpers are looking at any job.
        """
        if version < 0:
            return  # never reached; using `version` puts it in the closure
        posted = np.int64(mailbox.ctypes.data)
        visitors, latest, idle = posted + 8, 0, 0
        if me == 0:
            latest = np.int64(job.ctypes.data)  # type: ignore[assignment]
            if job[2] > 1:
                atomic_add((posted, latest - atomic_read(posted)))
            _work(latest, me)
        while me and idle < _SPINS_BEFORE_GIVING_WAY + _YIELDS_BEFORE_SLEEPING:
            idle += 1
            if atomic_read(posted) == latest:
                relax(idle > _SPINS_BEFORE_GIVING_WAY)
                continue
            atomic_add((visitors, 1))
            latest = atomic_read(posted)
            if me < atomic_read(latest + 8 * 2):
                _work(latest, me)
                idle = 0
            atomic_add((visitors, -1))

    signature = "void(int64[::1], int64[::1], int64)"
    return compile_cached(run, signature, nogil=True, error_model="numpy")


def _version() -> int:
    """Cached code also names its module, which is under `model` or under `solotron`."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return zlib.crc32(b"".join([__name__.encode(), *map(Path.read_bytes, sources)]))


run = _compile(_version())
