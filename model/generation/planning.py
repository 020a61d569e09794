"""Plans what each running sequence feeds the network in one step (chunked prefill).

Every decoding sequence feeds its latest token. Prefills then share one chunk of tokens, by priority
and then shortest first, so a long prompt delays the others by at most one chunk per step.
"""

from ..backends import Backend, Feed
from ..tokenization.base import shared_prefix
from .sequence import Sequence
from .slots import Slot, Slots
from .task import Priority, Task

_WORTH_WAITING_FOR = 16  # tokens


class StepPlan:
    def __init__(self, backend: Backend, slots: Slots, running: dict[Sequence, Task]) -> None:
        self.feeds: dict[Sequence, Feed] = {}
        self.joining: Sequence | None = None  # set while its slot is taken, which can fail
        self._backend, self._slots, self._running = backend, slots, running

    def add(self, sequences: list[Sequence]) -> None:
        others = []
        for sequence in sequences:
            slot, ids = sequence.slot, sequence.ids
            if (
                slot
                and sequence.samples
                and slot.start == sequence.start
                and slot.start + len(slot.tokens) + 1 == len(ids)
            ):
                if len(slot.tokens) < slot.reserved or self._find_room(sequence, slot):
                    self.feeds[sequence] = Feed(slot.number, len(slot.tokens), ids[-1:], 1)
            else:
                others.append(sequence)
        if others:
            self._add_prompts(*self._give_slots(others))

    def _find_room(self, sequence: Sequence, slot: Slot) -> bool:
        """Lets a KV cache grow by preempting the sequences that come after it, the last first.

        Those prefill their texts again once there is room. Returns False if this one must wait.
        """
        running = list(self._running)
        later = running[running.index(sequence) + 1 :]
        while not self._slots.extend(slot):
            if not later:
                return False
            if (last := later.pop()).slot:
                self._slots.drop(last.slot)
                last.slot = None
        return True

    def _give_slots(self, sequences: list[Sequence]) -> tuple[dict[Sequence, Slot], set[Sequence]]:
        """Assigns slots to the sequences that need a prefill.

        Returns the sequences that have a slot, and those among them whose KV cache a duplicate
        prompt is waiting to copy.
        """
        for sequence in sequences:
            if sequence.slot and sequence.slot.start != sequence.start:  # its window has slid
                self._slots.release(sequence.slot, keep=False)
                sequence.slot = None
        prefilling = {sequence: sequence.slot for sequence in sequences if sequence.slot}
        awaited = set()
        for sequence in sequences:
            if sequence in prefilling:
                continue
            window = sequence.ids[sequence.start :]
            if leader := _about_to_prefill(prefilling, window[: sequence.reusable()]):
                if leader.ids[leader.start :] == window:
                    awaited.add(leader)
                continue
            self.joining = sequence
            sequence.slot = self._slots.take(window, sequence.start, sequence.reusable())
            self.joining = None
            if sequence.slot is None:
                break  # later sequences must not overtake one that waits for memory
            prefilling[sequence] = sequence.slot
        return prefilling, awaited

    def _add_prompts(self, prefilling: dict[Sequence, Slot], awaited: set[Sequence]) -> None:
        def pending(sequence: Sequence) -> int:
            return len(sequence.ids) - sequence.start - len(prefilling[sequence].tokens)

        spent = 0
        for sequence in sorted(prefilling, key=lambda s: (self._running[s].priority, pending(s))):
            slot, count = prefilling[sequence], pending(sequence)
            held, without_logits = len(slot.tokens), sequence.reusable() - len(slot.tokens)
            if count > 1:
                room = self._chunk_for(sequence, held) - spent
                count = min(count, without_logits + self._backend.limits.logits, room)
                # Stop before the last token, so that duplicate prompts all decode it in one step.
                if sequence in awaited and without_logits:
                    count = min(count, without_logits)
                if count < 1:
                    continue
                spent += count
            tokens = sequence.ids[sequence.start + held : sequence.start + held + count]
            self.feeds[sequence] = Feed(slot.number, held, tokens, max(0, count - without_logits))

    def _chunk_for(self, sequence: Sequence, position: int) -> int:
        own = self._running[sequence]
        served = (self._running[other] for other, feed in self.feeds.items() if feed.wanted)
        shared = any(task is not own and task.priority != Priority.BACKGROUND for task in served)
        return self._backend.chunk_at(position, shared)


def _about_to_prefill(prefilling: dict[Sequence, Slot], wanted: list[int]) -> Sequence | None:
    """Returns a sequence that is about to prefill all or much of `wanted`, if there is one.

    Waiting to copy its KV cache is cheaper than prefilling the same tokens again.
    """
    for other, slot in prefilling.items():
        shared = shared_prefix(other.ids[other.start :], wanted)
        to_come = shared - len(slot.tokens)
        if to_come > (0 if shared == len(wanted) else _WORTH_WAITING_FOR):
            return other
    return None
