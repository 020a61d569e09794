"""Drops the licence and the credits that Project Gutenberg puts around each book."""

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
_LONGEST_HEADER = 30_000  # characters


class Wrapper:
    """Works on a text in consecutive chunks. A file may hold several books, one after another."""

    def __init__(self) -> None:
        self.was_found = False
        self._is_first, self._in_licence = True, False

    def strip(self, chunk: str) -> str:
        if self._is_first:
            header = chunk[:_LONGEST_HEADER]
            self._is_first, self._in_licence = False, bool(_START.search(header))
        kept, position = [], 0
        while True:
            if self._in_licence:
                if not (start := _START.search(chunk, position)):
                    break
                credits = _CREDITS.match(chunk, start.end())
                position, self.was_found = (credits or start).end(), True
            end = _END.search(chunk, position) if self.was_found else None
            kept.append(chunk[position : end.start() if end else None])
            self._in_licence = end is not None
            if end is None:
                break
            position = end.end()
        return "".join(kept)
