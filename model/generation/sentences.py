"""Finds sentence boundaries in English and Russian. An ambiguous case is not a boundary."""

import regex

# ruGPT2 puts a space before a closing quote or bracket.
_ENDING = regex.compile(r"""([.!?…。！？]+)((?: ?[»”)\]]|["'’*_」])*)""")
_NEXT_WORD = regex.compile(r"""\s[\s—–\-"'«“„‘(\[*_]*""")
_WORD_BEFORE = regex.compile(r"\w*\Z")
_LIST_NUMBER = regex.compile(r"(?:\A|[\n:])\s*\d{1,2}\Z")
_LOOK_BACK = 24  # characters
_ABBREVIATIONS = frozenset(
    """mr mrs ms messrs dr prof st mt ft jr sr vs etc cf approx dept vol fig pp gen sen rep gov lt
    col sgt capt cpl maj rev hon inc ltd co corp bros ave jan feb aug sept oct nov dec www
    ул пер просп пл кв обл пос гг вв др пр см ср стр рис табл гл ст тыс млн млрд руб коп проф акад
    доц тов св гр ок напр англ нем фр лат греч им""".split()  # noqa: SIM905
)


def _is_abbreviation(before: str, word: str) -> bool:
    initial = len(word) == 1 and word.isalpha() and word not in ("I", "я")
    if initial and before[-2:-1] in ("'", "’"):  # as in "can't."
        return False
    return initial or word.lower() in _ABBREVIATIONS or bool(_LIST_NUMBER.search(before))


class Sentences:
    """Finds sentence ends in a streamed continuation. Offsets count its characters."""

    def __init__(self, prompt: str) -> None:
        self._text = prompt[-_LOOK_BACK:]  # the undecided text, and a little before it
        self._first = -len(self._text)  # the offset of `_text`
        self._has_capitals = False
        self.end = 0  # the offset where the latest complete sentence ends
        self.undecided = 0  # no further sentence can end at or before this offset

    def push(self, text: str, final: bool = False) -> None:
        self._text += text
        self._has_capitals |= text != text.lower()
        at = len(self._text)
        for ending in _ENDING.finditer(self._text, self.undecided - self._first):
            ends = self._ends(ending, final)
            if ends is None:
                at = ending.start()
                break
            if ends:
                self.end = self._first + ending.end()
        self.undecided, dropped = self._first + at, max(0, at - _LOOK_BACK)
        self._text, self._first = self._text[dropped:], self._first + dropped

    def _ends(self, ending: regex.Match[str], final: bool) -> bool | None:
        """Returns whether `ending` ends a sentence, or None if that depends on later text."""
        before = self._text[max(0, ending.start() - _LOOK_BACK) : ending.start()]
        after, word = self._text[ending.end() :], _WORD_BEFORE.findall(before)[0]
        gap = found[0] if (found := _NEXT_WORD.match(after)) else ""
        following, bare_dot = after[len(gap) : len(gap) + 1], ending[0] == "."
        if not following and "\n" not in gap and not final:
            return None
        if bare_dot and _is_abbreviation(before, word):
            return False
        if "\n" in gap or ending[1][-1] in "。！？":
            return True
        if not following:
            return bool(gap) or not (bare_dot and word.isdigit())  # "3." may be the start of "3.5"
        if not gap or not following.isalnum() or (word == "No" and following.isdigit()):
            return False
        # Some models write only in lower case.
        return not following.islower() or (bare_dot and len(word) > 3 and not self._has_capitals)
