"""Puts world info and the author's note into a prompt.

    memory, constant entries | the story | entries that its keys call up, the note | its last lines

A change anywhere in a prompt invalidates the KV cache from there on. So all that changes as the
story grows stands near the end, and is put in as tokens, which leaves the story's own as they are.
Nothing marks these lines: when they stood in brackets, GPT-2 wrote brackets in 48 of 80 samples.
"""

import re
from dataclasses import dataclass, replace

from mpu_compat.messages import Message

from ... import inputs, lorebook, report
from ...errors import ModelError, SettingError
from ...lorebook import Entry
from ...settings import Settings
from ...tokenization.base import Tokenizer, shared_prefix
from ..characters import begins_inside_a_character
from ..request import Part, Request
from .keys import Haystack

_MOST_SCANNED, _LARGEST_BUDGET = 1024, 1024  # tokens, for models with a long context
_LARGEST_STEP = 64  # tokens; the note moves on this far at a time
_SENTENCE_END = re.compile(r"[.!?…。！？][\"»”)]?$")


@dataclass(frozen=True)
class Chosen:
    constant: list[Entry]
    called: list[Entry]
    over_budget: list[Entry]


class Story:
    """`memory` is the number of tokens that the memory takes."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings, context: int, memory: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._start = tokenizer.encode("")
        self._break = "" if tokenizer.unknown_characters("\n") else "\n"
        book = lorebook.parse(settings.world_info)
        self._entries = [one for one in book.entries if one.content.strip() and not one.disabled]
        self._note, self._has_warned = settings.authors_note.strip(), False
        note = len(self._line(self._note, "authors_note")) if self._note else 0
        if note and (room := context // 2 - memory) < note:
            raise SettingError(
                Message(
                    "The author's note has {} tokens, but the limit is {}, because it shares half "
                    "of the model's context with the memory. Shorten it.",
                    note,
                    room,
                ),
                "authors_note",
            )
        budget = book.token_budget or min(context // 4, _LARGEST_BUDGET)
        self._budget = min(budget, context // 2 - memory - note)

    def added_to(self, request: Request) -> Request:
        """Returns the request with the entries and the note in its ids, and listed in its parts."""
        if not (self._entries or self._note):
            return request
        ids = request.ids
        first = max(request.pinned, shared_prefix(ids, self._start or [self._tokenizer.start_id]))
        chosen = self._choose(self._tokenizer.decode(ids[first:][-self._scanned :]))
        place = first + self._place_in(ids[first:])
        starts_line = place == first or self._piece(ids[place - 1]).endswith("\n")

        new, parts = ids[:first], []

        def add(kind: str, name: str, text: str, on_own_line: bool) -> None:
            tokens = self._line(text, kind, on_own_line)
            parts.append(Part(kind, name, len(new), len(new) + len(tokens)))
            new.extend(tokens)

        for entry in chosen.constant:
            add("world_info", entry.name, entry.content, on_own_line=True)
        pinned = len(new) if chosen.constant else request.pinned
        new += ids[first:place]
        for entry in chosen.called:
            add("world_info", entry.name, entry.content, starts_line)
        if self._note:
            add("authors_note", "", self._note, starts_line)
        left_out = tuple(entry.name for entry in chosen.over_budget)
        return replace(
            request, ids=new + ids[place:], pinned=pinned, parts=tuple(parts), left_out=left_out
        )

    def preface(self, text: str) -> str:
        """Returns the lines that go before a chat's last question. `text` is the whole chat."""
        recent = self._tokenizer.encode(text[-12 * self._scanned :])[-self._scanned :]
        chosen = self._choose(self._tokenizer.decode(recent))
        lines = [*(entry.content for entry in chosen.constant + chosen.called), self._note]
        return "".join(line.strip() + self._break for line in lines if line)

    @property
    def _scanned(self) -> int:
        return max(1, min(self._context // 2, _MOST_SCANNED))

    def _choose(self, recent: str) -> Chosen:
        """Spends the budget on constant entries, then by their order, then on the latest keys."""
        haystack, ranked = Haystack(recent), []
        for number, entry in enumerate(self._entries):
            if (at := 0 if entry.constant else haystack.latest_call(entry)) is not None:
                ranked.append((not entry.constant, -entry.order, -at, number))
        room, kept, over_budget = self._budget, [], []
        for *_, number in sorted(ranked):
            entry = self._entries[number]
            if room > 0 and (size := len(self._line(entry.content, "world_info"))) <= room:
                room -= size
                kept.append((entry.order, number))
            else:
                over_budget.append(entry)
        if over_budget and not self._has_warned:
            self._has_warned = True
            report.notice(
                Message(
                    "These entries do not fit in the world info's budget of {:token|tokens}, so "
                    "they are left out: {}.",
                    max(0, self._budget),
                    "; ".join(entry.name[:60] for entry in over_budget[:10]),
                )
            )
        entries = [self._entries[number] for _, number in sorted(kept)]
        constant, called = ([e for e in entries if e.constant == kind] for kind in (True, False))
        return Chosen(constant, called, over_budget)

    def _place_in(self, ids: list[int]) -> int:
        """Returns where the note goes: at the start of a line, or else of a sentence or a word.

        The search begins at a multiple of the step, so that the place stays while the text grows.
        """
        step = max(4, min(_LARGEST_STEP, self._context // 16))
        latest = max(0, len(ids) - step // 4) // step * step
        places = range(latest, max(0, latest - 2 * step), -1)
        for place in places:
            if self._piece(ids[place - 1]).endswith("\n"):
                return place
        if latest <= step:
            return 0
        words = [place for place in places if self._is_between_words(*ids[place - 1 : place + 1])]
        sentences = (at for at in words if _SENTENCE_END.search(self._piece(ids[at - 1]).rstrip()))
        return next(sentences, words[0] if words else self._between_characters(ids, latest))

    def _is_between_words(self, before: int, after: int) -> bool:
        if self._tokenizer.spaces_trail:
            return self._piece(before).endswith(" ")
        return self._piece(after).startswith(" ") or self._piece(before).endswith(
            ("。", "！", "？")
        )

    def _between_characters(self, ids: list[int], place: int) -> int:
        while place and begins_inside_a_character(self._tokenizer.piece(ids[place])):
            place -= 1
        return place

    def _piece(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="replace")

    def _line(self, text: str, setting: str, on_own_line: bool = True) -> list[int]:
        try:
            inputs.as_text(text, lorebook.MAX_CHARACTERS)
            inputs.check_known(self._tokenizer.unknown_characters(text), self._tokenizer.size)
        except ModelError as error:
            raise SettingError(str(error), setting) from None
        text = text.strip()
        return self._tokenizer.encode(text + self._break if on_own_line else f" {text}")[
            len(self._start) :
        ]
