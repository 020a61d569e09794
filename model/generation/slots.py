"""Assigns KV cache slots and reuses cached prefixes, matched when a sequence joins the batch."""

from dataclasses import dataclass

from ..backends import Backend
from ..tokenization.base import shared_prefix

_CHEAP_TO_COPY = 128  # tokens
_SMALL_EDIT = 8
_RESERVED_AT_ONCE = 64  # tokens, so that memory is not counted at every step


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    tokens: list[int]  # the tokens in its KV cache
    start: int  # the position of `tokens[0]` in its text
    prompt_length: int  # the window's length when the slot was taken
    reserved: int  # tokens for which memory is reserved
    disposable: bool = False  # its KV cache will not be reused, so it is evicted first


class Slots:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._busy: list[Slot] = []
        self._idle: list[Slot] = []  # in order of eviction

    def __len__(self) -> int:
        return len(self._busy) + len(self._idle)

    def take(self, window: list[int], start: int, reusable: int) -> Slot | None:
        """Returns a slot with the longest cached prefix of `window[:reusable]`.

        Returns None while the busy slots leave no memory for the window.
        """
        if self._busy and not self._has_room(self._busy, len(window)):
            return None
        source, length = self._best_prefix(window[:reusable])
        if source and source in self._idle and self._goes_on_from(source, length, len(window)):
            self._idle.remove(source)
            number = source.number
        else:
            number = self._vacate(source)
        while not self._has_room(self._busy + self._idle, len(window)) and (
            victim := self._victim(source)
        ):
            self.drop(victim)
        self._backend.keep(number, source.number if source else number, length)
        self._busy.append(Slot(number, window[:length], start, len(window), len(window)))
        return self._busy[-1]

    def extend(self, slot: Slot) -> bool:
        """Reserves memory for a busy slot's next tokens, and drops idle slots for it if need be.

        Returns False if the other busy slots leave no room. A text that runs alone always has room.
        """
        wanted = (len(slot.tokens) // _RESERVED_AT_ONCE + 1) * _RESERVED_AT_ONCE
        others = [other for other in self._busy if other is not slot]
        if others and not self._has_room(others, wanted):
            return False
        while not self._has_room(others + self._idle, wanted) and (victim := self._victim(None)):
            self.drop(victim)
        slot.reserved = wanted
        return True

    def release(self, slot: Slot, keep: bool = True) -> None:
        """Makes a slot idle. Unless `keep` is set, it is the first to be evicted."""
        if not slot.tokens:
            return self.drop(slot)
        self._busy.remove(slot)
        slot.disposable = not keep
        self._idle.insert(len(self._idle) if keep else 0, slot)

    def drop(self, slot: Slot) -> None:
        (self._busy if slot in self._busy else self._idle).remove(slot)
        self._backend.drop(slot.number)

    def reset(self) -> None:
        self._busy, self._idle = [], []
        self._backend.reset()

    def _has_room(self, slots: list[Slot], length: int) -> bool:
        held = [len(s.tokens) if s in self._idle else max(len(s.tokens), s.reserved) for s in slots]
        return self._backend.has_room([*held, length])

    def _best_prefix(self, wanted: list[int]) -> tuple[Slot | None, int]:
        """Returns the slot with the longest reusable prefix of `wanted`, and that length.

        A tie goes to the shortest idle slot, which is the likeliest to be reused without a copy.
        """
        best, most = None, 0
        for slot in (*sorted(self._idle, key=lambda slot: len(slot.tokens)), *self._busy):
            length = shared_prefix(slot.tokens, wanted)
            whole = length == len(slot.tokens)
            if length > most and (whole or self._backend.can_rewind(slot.number)):
                best, most = slot, length
        return best, most

    def _goes_on_from(self, source: Slot, shared: int, length: int) -> bool:
        """Whether to truncate the idle `source` and reuse it in place, rather than copy from it."""
        if shared == len(source.tokens) or source.disposable:
            return True
        retried = shared >= source.prompt_length - _SMALL_EDIT
        stepped_back = shared >= length - _SMALL_EDIT and len(source.tokens) - shared <= shared // 8
        same_text = shared > _CHEAP_TO_COPY and (retried or stepped_back)
        only_place = self._idle == [source] and len(self) == self._backend.limits.slots
        return same_text or only_place or not self._has_room([*self._busy, source], length)

    def _victim(self, spared: Slot | None) -> Slot | None:
        others = (slot for slot in self._idle if slot is not spared)
        return min(others, key=lambda slot: not slot.disposable, default=None)

    def _vacate(self, spared: Slot | None) -> int:
        """Returns the number of a slot to overwrite, evicting an idle one if necessary."""
        victim = self._victim(spared)
        if victim and (victim.disposable or len(self) == self._backend.limits.slots):
            self._idle.remove(victim)
            return victim.number
        used = {slot.number for slot in (*self._busy, *self._idle)}
        return min(set(range(self._backend.limits.slots)) - used)
