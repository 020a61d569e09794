"""Puts the updates of samples that are generated together in the order of their prompts."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from model.generation.request import Update, UpdateOrWait


def in_order(
    updates: Iterable["UpdateOrWait"], on_finish: Callable[[], object] = lambda: None
) -> Iterator["UpdateOrWait | Update"]:
    """Yields the updates of sample 0, then those of sample 1, and so on. None is passed through."""
    current = 0
    waiting: dict[int, list[Update]] = {}
    try:
        for update in updates:
            if update is None:
                yield update
                continue
            waiting.setdefault(update.index, []).append(update)
            if update.sample:
                on_finish()
            while ready := waiting.pop(current, None):
                yield from ready
                current += ready[-1].ends
    except Exception:  # samples that finished behind a failed one are still worth having
        for index in sorted(waiting):
            if waiting[index][-1].sample:
                yield from waiting[index]
        raise
