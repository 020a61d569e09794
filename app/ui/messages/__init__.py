"""The errors and notices of the other packages, as the page words them.

They are written once, in English and for the command line. Here each sentence is looked up in
`ru.toml` or `en.toml`, whose keys have {} for what varies. In a value, {!f} turns a flag or a
setting into its field's label, {!t} looks a part up in its turn, and {} leaves it as it is. So a
name or a path is never changed. A sentence that is not listed stays in English.
"""

import re
import string
import tomllib
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

_BETWEEN_SENTENCES = re.compile(r"(?<=\.)(\s+)")
_FLAG = re.compile(r"(?<!\S)--[a-z-]+")
_MOST_JOINED = 4  # a file's name can hold what looks like the end of a sentence


@cache
def catalogue(language: str) -> dict[str, str]:
    tables = tomllib.loads(Path(__file__).with_name(f"{language}.toml").read_text("utf-8"))
    return {key: value for table in tables.values() for key, value in table.items()}


@cache
def _patterns(language: str, sentences: bool) -> list[tuple[str, re.Pattern[str], str]]:
    """Of whole sentences or of parts, the most particular first. Each is its longest fixed
    text, its pattern and its wording."""
    patterns = []
    for key in sorted(catalogue(language), key=lambda key: -len(key.replace("{}", ""))):
        if key.endswith(".") == sentences:
            fixed = key.split("{}")
            pattern = re.compile("(.*?)".join(map(re.escape, fixed)), re.DOTALL)
            patterns.append((max(fixed, key=len), pattern, catalogue(language)[key]))
    return patterns


class Messages(string.Formatter):
    def __init__(self, language: str, label_of: Callable[[str], str]) -> None:
        self._language, self._label_of = language, label_of

    def reworded(self, message: str) -> str:
        pieces, done = _BETWEEN_SENTENCES.split(message), ""  # the gaps are at odd places
        while pieces:
            text, used = self._first_sentence(pieces)
            done += text and text + "".join(pieces[used : used + 1])
            del pieces[: used + 1]
        return done.rstrip(" ")

    def _first_sentence(self, pieces: list[str]) -> tuple[str, int]:
        """Reworded, and how many pieces it took."""
        counts = range(1, min(len(pieces), 2 * _MOST_JOINED) + 1, 2)
        for sentences, count in product((True, False), counts):
            if (found := self._look_up("".join(pieces[:count]), sentences)) is not None:
                return found, count
        return _FLAG.sub(lambda flag: self._label_of(flag[0]), pieces[0]), 1

    def _look_up(self, text: str, sentences: bool) -> str | None:
        for fixed, pattern, wording in _patterns(self._language, sentences):
            if fixed in text and (found := pattern.fullmatch(text)):
                return self.format(wording, *found.groups())
        return None

    def convert_field(self, value: str, conversion: str | None) -> str:
        if conversion == "t":
            return self._look_up(value, sentences=False) or self.reworded(value)
        return self._label_of(value) if conversion == "f" else value
