"""Log-probabilities token by token, with texts that join up to the reply's."""

import re
from collections import deque
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Update

_SPACES = re.compile(r"\s*")
_MOST_SKIPPED = 40  # characters that a tokenizer may have dropped before a piece


class Entry(NamedTuple):
    text: str
    token: int
    logprob: float | None = None  # None for a prompt's first token
    alternatives: tuple["Entry", ...] = ()

    def named_alternatives(self) -> dict[str, float | None]:
        """Returns log-probabilities by text, for the alternatives and the token itself.

        An alternative whose text is empty, incomplete or ambiguous is named by its id.
        """
        named: dict[str, float | None] = {}
        for text, token, logprob, _ in self.alternatives:
            if token == self.token:
                text = self.text
            elif not text or "\ufffd" in text or text in named or text == self.text:
                text = f"token_id:{token}"
            named[text] = logprob
        return named | {self.text: self.logprob}


class Aligned:
    """Aligns a sample's tokens with its text, which a stop string can delay or cut short."""

    def __init__(self) -> None:
        self._waiting, self._text = deque[Entry](), ""

    def push(self, update: "Update") -> tuple[str, list[Entry]]:
        if choice := update.choice:
            own, *pieces = update.pieces
            others = (Entry(piece, *other) for piece, other in zip(pieces, choice.alternatives))
            self._waiting.append(Entry(own, choice.token, choice.logprob, tuple(others)))
        text, at, ready = self._text + update.text, 0, []
        while self._waiting and (update.ends or at + len(self._waiting[0].text) <= len(text)):
            entry = self._waiting.popleft()
            end = len(text) if update.ends and not self._waiting else at + len(entry.text)
            ready.append(entry._replace(text=text[at:end]))
            at = end
        at = len(text) if update.ends else at
        self._text = text[at:]
        return text[:at], ready


def as_typed(entries: list[Entry], typed: str) -> list[Entry]:
    """Replaces the entries' texts with the matching parts of the prompt as it was typed.

    They differ where the tokenizer changed the case or the spaces.
    """
    at, aligned = 0, []
    for entry in entries:
        end = at
        if typed.startswith(entry.text, at):
            end += len(entry.text)
        elif word := entry.text.strip().lower():
            start = next(_SPACES.finditer(typed, at)).end()
            found = typed[start : start + _MOST_SKIPPED + len(word)].lower().find(word)
            end = at if found < 0 else start + found + len(word)
        aligned.append(entry._replace(text=typed[at:end]))
        at = end
    if aligned:
        aligned[-1] = aligned[-1]._replace(text=aligned[-1].text + typed[at:])
    return aligned


def of_prompt(
    loaded: "Model", ids: list[int], top: int | None, cancelled: Callable[[], bool]
) -> Generator[None, None, list[Entry]]:
    """Returns an entry for each prompt token, with log-probabilities unless `top` is None.

    It yields None whenever it needs the scheduler to take a step.
    """
    from model.generation.scoring import check_stride, logprob_tables
    from model.tokenization.continuation import Continuation

    text = Continuation(loaded.tokenizer, "", [])
    entries = [Entry(text.push(token), token) for token in (ids if top is None else ids[:1])]
    if top is None:
        return entries
    stride = check_stride(None, loaded.context)
    for scored in logprob_tables(loaded.scheduler, ids, stride, cancelled):
        if scored is None:
            yield None
            continue
        first, table = scored
        for token, row in zip(ids[first : first + len(table)], table.cpu()):
            best = row.topk(min(top, len(row)))
            pairs = zip(best.indices.tolist(), best.values.tolist())
            others = tuple(Entry(text.preview(other), other, logprob) for other, logprob in pairs)
            entries.append(Entry(text.push(token), token, row[token].item(), others))
    return entries
