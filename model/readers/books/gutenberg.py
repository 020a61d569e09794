"""Drops the licence and the credits that Project Gutenberg puts around each book.

Nothing marks where the header begins or where the licence ends, and a file may hold other text
beside them. So each reaches from its marker only as far as Gutenberg keeps being mentioned.
"""

import re

_START = re.compile(
    r"(?im)^\W{0,8}\*\*\* ?START OF (?:THE|THIS) PROJECT GUTENBERG[^*]{0,400}\*+"
    r"|^\*END\*? ?THE SMALL PRINT.*"
)
_CREDITS = re.compile(
    r"(?i)\s*(?:Produced by|E-?text prepared by|This e-?(?:text|book) was (?:produced|prepared)"
    r"|Transcribed from)(?:.+\n){1,8}(?=\s*\n)"
)
_END = re.compile(r"(?im)^\W{0,8}END OF (?:THE |THIS )?PROJECT GUTENBERG")
_MENTION = re.compile(r"(?i)gutenberg|END: FULL LICENSE")
_TITLE = re.compile(r"(?i)\W*(The )?Project Gutenberg('s| eBook| Etext)(?! is)\b")
_REST_OF_PARAGRAPH = re.compile(r".*(?:(?:\n.+){1,6}(?=\n\n|\n?\Z))?")
_LONGEST_GAP = 3000  # characters between two mentions, in a header or a licence


def may_be_in_wrapper(text: str, position: int) -> bool:
    return bool(_MENTION.search(text, max(0, position - _LONGEST_GAP)))


def _header_start(before: str) -> int:
    """Returns where the header begins, in the text before a start marker."""
    start, follows_a_book = len(before), _END.search(before)
    for mention in reversed([*_MENTION.finditer(before)]):
        if start - mention.end() > _LONGEST_GAP:
            break
        start = mention.start()
        if follows_a_book and _TITLE.match(before, before.rfind("\n", 0, start) + 1):
            break
    if start == len(before) <= _LONGEST_GAP:  # only a title and a date
        return 0
    return before.rfind("\n", 0, start) + 1


def _licence_end(text: str, end: int) -> int:
    """Returns where the licence ends. `end` is the end of the marker before it."""
    while mention := _MENTION.search(text, end, end + _LONGEST_GAP):
        end = mention.end()
    rest = _REST_OF_PARAGRAPH.match(text, end)
    return rest.end() if rest else end


class Wrapper:
    """Works on a text in consecutive chunks. A file may hold several books, one after another."""

    def __init__(self) -> None:
        self.dropped = 0  # characters
        self.lacks_end = False
        self._in_book = False

    def strip(self, chunk: str) -> str:
        kept, position = [], 0
        for start in _START.finditer(chunk):
            before = chunk[position : start.start()]
            kept.append(self._without_licence(before[: _header_start(before)]))
            position = (_CREDITS.match(chunk, start.end()) or start).end()
            self._in_book = True
            self.lacks_end = "START" in start[0].upper()  # the oldest books may have no end marker
        kept.append(self._without_licence(chunk[position:]))
        self.dropped += len(chunk) - sum(map(len, kept))
        return "".join(kept)

    def _without_licence(self, text: str) -> str:
        if not (self._in_book and (end := _END.search(text))):
            return text
        self._in_book = self.lacks_end = False
        return text[: end.start()] + text[_licence_end(text, end.end()) :]
