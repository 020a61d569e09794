"""Incremental detokenization: generated text is released only once it can no longer change."""

from copy import copy
from typing import Self
from weakref import WeakKeyDictionary

from . import tidy
from .base import Tokenizer

_CONTEXT_TOKENS = 16
_BROKEN = "\ufffd"  # what an incomplete UTF-8 character decodes to
_fixed_pieces: WeakKeyDictionary[Tokenizer, dict[int, str | None]] = WeakKeyDictionary()


def beyond(known: str, text: str) -> str:
    """Returns what `text` adds to `known`, even if decoding has since removed some spaces."""
    if text.startswith(known):
        return text[len(known) :]
    non_spaces = len("".join(known.split()))
    at = 0
    while non_spaces and at < len(text):
        non_spaces -= not text[at].isspace()
        at += 1
    trailing = known[len(known.rstrip()) :]
    while trailing and text[at : at + 1] == trailing[0]:
        trailing, at = trailing[1:], at + 1
    return text[at:]


class Continuation:
    """A streaming detokenizer. The strings that `push` and `finish` return add up to `text`.

    Decoding does not always reproduce a prompt, so new text is the difference between two decodings
    of the last few tokens. Of the prompt's own text, only the end matters. Most tokens add the same
    piece in any context, and those skip decoding.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: str,
        prompt_ids: list[int],
        stops: tuple[str, ...] = (),
        tidied: bool = False,
    ) -> None:
        self._tokenizer, self._stops, self._tidied = tokenizer, stops, tidied
        self._known = ""  # the window's text, as far as it has been accounted for
        self._anchor(prompt_ids)
        if not prompt.endswith(_BROKEN):
            self._known = self._known.rstrip(_BROKEN)
        # White space that the user typed and the network did not see is not written twice.
        seen = self._known.endswith(" ") or not tokenizer.spaces_lead
        self._typed_spaces = 0 if seen else len(prompt) - len(prompt.rstrip(" "))
        if prompt[-1:].isspace() and not self._known[-1:].isspace():
            self._typed_spaces = max(1, self._typed_spaces)
        self._pieces = _fixed_pieces.setdefault(tokenizer, {})
        self._settled = False  # no text is pending, so a fixed piece can simply be appended
        self._behind = False  # `_known` lacks the latest fixed pieces
        self._held = ""  # may be the beginning of a stop string
        self._released: list[str] = []
        self.stopped = False
        self.piece = ""  # the latest token's final text, even if a stop string holds it back

    @property
    def text(self) -> str:
        return "".join(self._released)

    def fork(self) -> Self:
        forked = copy(self)
        forked._window, forked._released = list(self._window), list(self._released)
        return forked

    def _anchor(self, ids: list[int]) -> None:
        for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4):  # begin on a whole character
            self._window = ids[-count:]
            self._known = self._tokenizer.decode(self._window)
            if not self._known.startswith(_BROKEN):
                break
        self._known, self._behind = self._polish(self._known), False

    def _polish(self, text: str) -> str:
        return tidy.tidy(text) if self._tidied else text

    def preview(self, token: int) -> str:
        """Returns the text that `token` would add."""
        if self._behind:
            self._anchor(self._window)
        return beyond(self._known, self._tokenizer.decode([*self._window, token]))

    def push(self, token: int) -> str:
        if self._settled:
            if token not in self._pieces:
                self._pieces[token] = self._tokenizer.fixed_piece(token)
            if piece := self._pieces[token]:
                self._window.append(token)
                self.piece, self._behind = piece, True
                if self._stops:
                    return self._cut_at_stops(piece, final=False)
                self._released.append(piece)
                return piece
        return self._push_by_decoding(token)

    def _push_by_decoding(self, token: int) -> str:
        if self._behind:
            self._anchor(self._window)
        self._window.append(token)
        self.piece = ""
        text = self._tokenizer.decode(self._window)
        waiting = max(self._tokenizer.unsettled(text), tidy.unsettled(text) if self._tidied else 0)
        piece = self._release(text[: len(text) - waiting], final=False)
        if not waiting and len(self._window) > 2 * _CONTEXT_TOKENS:
            self._anchor(self._window)
        self._settled = bool(self.piece) and not (waiting or self._tidied or self._typed_spaces)
        return piece

    def finish(self) -> str:
        """Returns the text that was held back, without an incomplete last character."""
        if self.stopped:
            return ""
        if self._behind:
            return self._cut_at_stops("", final=True)
        return self._release(self._tokenizer.decode(self._window).rstrip(_BROKEN), final=True)

    def break_off(self) -> str:
        """Finishes a text that ended for another reason than an end token."""
        return self.finish()

    def _release(self, settled: str, final: bool) -> str:
        settled = self._polish(settled)
        if fresh := beyond(self._known, settled):
            self._known = settled
        while self._typed_spaces and fresh:
            self._typed_spaces = self._typed_spaces - 1 if fresh[0] == " " else 0
            fresh = fresh.removeprefix(" ")
        self.piece += fresh
        return self._cut_at_stops(fresh, final)

    def _cut_at_stops(self, fresh: str, final: bool) -> str:
        text = self._held + fresh
        first, cut = self._stops_count_from(text), len(text)
        if hits := [at for stop in self._stops if (at := text.find(stop, first)) >= 0]:
            cut, self.stopped = min(hits), True
        elif not final and self._stops:
            places = range(first, cut)
            begun = (at for at in places if any(s.startswith(text[at:]) for s in self._stops))
            cut = next(begun, cut)
        self._held = text[cut:]
        self._released.append(text[:cut])
        return text[:cut]

    def _stops_count_from(self, text: str) -> int:
        return 0


class OpenContinuation(Continuation):
    """A detokenizer for an editor, where each sample continues from the previous one's tokens.

    Text that could still change when a sample is cut off is withheld, and the next sample returns
    it once it is final. Many short samples thus give the same text as one long one.
    """

    must_add = False  # stop strings count only after something other than white space

    def replay(self, tokens: list[int]) -> str:
        """Pushes earlier samples' tokens and returns their text, which is left out of `text`."""
        stops, self._stops = self._stops, ()
        text = "".join(map(self.push, tokens))
        self._stops, self._released = stops, []
        return text

    def break_off(self) -> str:
        return "" if self.stopped else self._cut_at_stops("", final=True)

    def _stops_count_from(self, text: str) -> int:
        if not self.must_add:
            return 0
        self.must_add = not text.strip()
        return len(text) - len(text.lstrip()) + 1
