"""Finds world info's keys in a text."""

import re
import time
import unicodedata
from collections import defaultdict

import regex

from mpu_compat.messages import Message

from ...errors import SettingError
from ...lorebook import Entry, Logic
from ..characters import UNSPACED
from .inflection import forms_of

# In the scripts that have no spaces, each character counts as a word.
_WORD = rf"[{UNSPACED}]|[^\W{UNSPACED}]+"
_WORDS, _KEY_WORDS = re.compile(_WORD), re.compile(rf"(?:{_WORD})\*?")
_PATTERN = re.compile(r"/(.+)/([gimsuy]*)", re.DOTALL)  # a regular expression, as in JavaScript
_FLAGS = {"i": regex.IGNORECASE, "m": regex.MULTILINE, "s": regex.DOTALL}
_MAX_SECONDS = 2  # for all the regular expressions together


def _plain(text: str) -> str:
    """Removes stress marks, and writes ё as е."""
    return unicodedata.normalize("NFC", text).translate(str.maketrans("ёЁ", "еЕ", "\u0301"))


class Haystack:
    def __init__(self, text: str) -> None:
        self._given, self._text = text, _plain(text)
        self._found = list(_WORDS.finditer(self._text))
        self._words = [found[0].lower() for found in self._found]
        self._places = defaultdict[str, list[int]](list)
        for place, word in enumerate(self._words):
            self._places[word].append(place)
        self._seconds_left = float(_MAX_SECONDS)

    def latest_call(self, entry: Entry) -> int | None:
        """Returns where the last of the entry's keys stands, or None if it is not called up."""
        places = [at for key in entry.keys if (at := self._last(key, entry)) is not None]
        others = [key for key in entry.secondary_keys if key.strip()] if entry.selective else []
        if places and others:
            found = [self._last(key, entry) is not None for key in others]
            holds = all(found) if entry.logic in (Logic.ALL, Logic.NOT_ALL) else any(found)
            if holds == (entry.logic in (Logic.NONE, Logic.NOT_ALL)):
                return None
        return max(places, default=None)

    def _last(self, key: str, entry: Entry) -> int | None:
        if pattern := _PATTERN.fullmatch(key.strip()):
            return self._last_match(*pattern.groups())
        key = _plain(key.strip())
        words = _KEY_WORDS.findall(key)
        at = self._last_phrase(words, entry.case_sensitive) if words else None
        if at is None and key and not (words and entry.whole_words):
            text, key = (
                (self._text, key) if entry.case_sensitive else (self._text.lower(), key.lower())
            )
            return text.rfind(key) if key in text else None
        return at

    def _last_phrase(self, words: list[str], case_sensitive: bool) -> int | None:
        starts = self._places_of(words[0], case_sensitive)
        for distance, word in enumerate(words[1:], 1):
            if starts:
                starts &= {place - distance for place in self._places_of(word, case_sensitive)}
        return self._found[max(starts)].start() if starts else None

    def _places_of(self, word: str, case_sensitive: bool) -> set[int]:
        stem = word.removesuffix("*")
        if stem != word:
            forms = {known for known in self._places if known.startswith(stem.lower())}
        else:
            forms = self._places.keys() & forms_of(word.lower(), word[0].isupper())
        places = {place for form in forms for place in self._places[form]}
        if case_sensitive:
            case = stem[0].isupper(), stem.isupper()
            written = ((place, self._found[place][0]) for place in places)
            return {at for at, one in written if (one[0].isupper(), one.isupper()) == case}
        return places

    def _last_match(self, pattern: str, letters: str) -> int | None:
        flags, began = sum(_FLAGS.get(letter, 0) for letter in set(letters)), time.monotonic()
        try:
            found = regex.finditer(pattern, self._given, flags, timeout=max(self._seconds_left, 0))
            return max((one.start() for one in found), default=None)
        except (regex.error, TimeoutError, RecursionError) as error:
            raise SettingError(
                Message(
                    "The world info's key /{}/ cannot be used ({}). Fix it.", pattern[:100], error
                ),
                "world_info",
            ) from None
        finally:
            self._seconds_left -= time.monotonic() - began
