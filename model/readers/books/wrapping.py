"""Joins hard-wrapped prose into paragraphs. Verse, plays, lists and code keep their lines.

A line break is taken for a wrap only if the next word would not have fitted on the line. A text
counts as wrapped only if such breaks mostly fall inside sentences.
"""

import re
import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

_WIDTHS = range(55, 121)  # verse seldom reaches the least of these
_SLACK = 0.12  # of the width: people wrap by hand, and later edits shorten lines
_SENTENCE_END = re.compile(r"""[.!?…:]["'”’»)\]_*]*$""")
_PARAGRAPH_END = re.compile(r"""([.!?…:;,—"”’»)\]_*]|--)['\d]*$""")
_SPEAKER = re.compile(r"\s*([^\W\d_]+(?:\.? [^\W\d_]+){0,2})(?: \([^)]*\))?([.:])(?:\s|$)")
_ITEM = re.compile(r"\s*([-–—*•>#|]|--|\d+[.)])\s")
_CODE = re.compile(
    r"[{}]\s*$|\w\([^ ]*[),]| [=!+]?= |\w\.\w+\(|\S\t|\"\"\"|\*/"
    r"|^\s*(//|#\S|/\*|\||import \w+$|from [\w.]+ import )"
)
_MOST_CODE = 0.1  # of a text's lines; source code also has wrapped comments, which must stay
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_ALWAYS_HYPHENATED = re.compile(
    r"(?i)\w+-(либо|нибудь|таки)|кое-\w+|из-(за|под)"
    r"|(кто|кого|кому?|кем|что|чего|чем|чём|(по)?чему|как\w*|где|куда|откуда|когда|зачем|чей|чь\w+)-то"
)


def ends_sentence(line: str) -> bool:
    return bool(_SENTENCE_END.search(line.rstrip()[-12:]))


class Hyphens:
    """Decides from the rest of the text whether a hyphen that ends a line is part of the word."""

    def __init__(self, text: str, usually_breaks_words: bool) -> None:
        self._words = set(_WORD.findall(text.lower()))
        self._usually_breaks_words = usually_breaks_words

    def line_end(self, line: str, following: str) -> str:
        """Returns `line`, ready for `following` to be appended to it."""
        if re.search(r"\S(—|--)$", line[-3:]) or re.match(r"—\w", following):
            return line
        before, after = re.search(r"([^\W\d_]+)-$", line[-40:]), _WORD.match(following)
        if not (before and after):
            return f"{line} "
        compound = f"{before[0]}{after[0]}".lower()
        if (
            compound in self._words
            or _ALWAYS_HYPHENATED.fullmatch(compound)
            or after[0][0].isupper()
        ):
            return line
        is_one_word = f"{before[1]}{after[0]}".lower() in self._words
        return line[:-1] if is_one_word or self._usually_breaks_words else line


def _indent(line: str) -> int:
    line = line.expandtabs(4)
    return len(line) - len(line.lstrip())


def _is_full(line: str, following: str, width: int) -> bool:
    return len(line) + 1 + len(following.split(None, 1)[0]) > width * (1 - _SLACK)


def _wrap_width(lines: list[str]) -> int | None:
    pairs = [(line, following) for line, following in pairwise(lines) if line and following]
    lengths = sorted(len(line) for line, _ in pairs)
    if len(pairs) < 3 or (width := lengths[len(lengths) * 19 // 20]) not in _WIDTHS:
        return None
    if sum(bool(_CODE.search(line)) for line in lines) > _MOST_CODE * len(pairs) + 3:
        return None
    full = [(line, following) for line, following in pairs if _is_full(line, following, width)]
    inside = sum(b.lstrip()[0].islower() and not ends_sentence(a) for a, b in full)
    at_commas = sum(a[-1] in ",;:—" for a, _ in full)  # where lines of verse tend to end
    too_long = sum(len(line) > 1.3 * width for line in lines)
    is_wrapped = inside >= max(3, len(full) / 2) and at_commas < 0.5 * len(full) + 1
    return width if is_wrapped and too_long <= len(lines) // 20 else None


def _speakers(lines: list[str]) -> set[str]:
    """Returns the names that open the speeches of a play."""
    clear, unclear = Counter[str](), Counter[str]()
    for before, line in pairwise(["", *lines]):
        if (label := _SPEAKER.match(line)) and label[1][1:] and label[1][0].isupper():
            if label[1].isupper() or label[2] == ":" or label.end() == len(line):
                clear[label[1]] += 1
            elif len(label[1]) > len("Mrs") and (not before or ends_sentence(before)):
                unclear[label[1]] += 1  # "Name. Speech" could also be a sentence of one word
    names, others = ({n for n, count in seen.items() if count >= 3} for seen in (clear, unclear))
    return names | others if len(others) > 1 else names


class _Unwrapper:
    def __init__(self, lines: list[str], width: int) -> None:
        self._width, self.joins = width, 0
        full = [(a, b) for a, b in pairwise(lines) if a and b and _is_full(a, b, width)]
        self._margin = statistics.mode(_indent(following) for _, following in full)
        first_indents = [
            _indent(line) for line, following in full if _indent(line) > _indent(following)
        ]
        self._first_indent = statistics.mode(first_indents or [self._margin])
        hyphenated = sum(bool(re.search(r"\w-$", line[-2:])) for line, _ in full)
        self._hyphens = Hyphens("\n".join(lines), hyphenated > 0.05 * len(full) + 2)
        self._speakers = _speakers(lines)

    def _is_speech(self, line: str) -> bool:
        label = _SPEAKER.match(line)
        return bool(label and label[1] in self._speakers)

    def _paragraphs(self, block: list[str]) -> Iterator[list[str]]:
        """Splits lines with no blank one among them, where a new paragraph must begin."""
        begun = block[:1]
        for line, following in pairwise(block):
            is_short = not _is_full(line, following, self._width)
            is_item = _ITEM.match(following) and (ends_sentence(line) or is_short)
            if (
                _indent(following) != self._margin
                or is_item
                or self._is_speech(following)
                or (is_short and ends_sentence(line))
            ):
                yield begun
                begun = []
            begun.append(following)
        yield begun

    def _is_prose(self, lines: list[str]) -> bool:
        short = [pair for pair in pairwise(lines) if not _is_full(*pair, self._width)]
        if 2 * len(short) < len(lines):  # later edits leave short lines inside a sentence
            short = [(a, b) for a, b in short if not (a[-1].isalnum() and b.lstrip()[0].islower())]
        is_verse = len(lines) > 3 and all(line.lstrip()[0].isupper() for line in lines)
        is_code = 3 * sum(bool(_CODE.search(line)) for line in lines) >= len(lines)
        ends = _PARAGRAPH_END.search(lines[-1][-12:])
        return bool(ends) and len(short) <= len(lines) // 6 and not (is_verse or is_code)

    def block(self, block: list[str]) -> Iterator[str]:
        """Yields the lines of a block, joined where they are wrapped prose."""
        if self._is_speech(block[0]):
            yield from block
            return
        for lines in self._paragraphs(block):
            if not self._is_prose(lines) or self._is_speech(lines[0]):
                yield from lines
            elif lines[1:]:
                self.joins += len(lines) - 1
                lines = [" ".join(re.split(" +", line.strip())) for line in lines]
                ends = (self._hyphens.line_end(*pair) for pair in pairwise(lines))
                yield "".join([*ends, lines[-1]])
            else:
                yield lines[0].lstrip() if _indent(lines[0]) == self._first_indent else lines[0]


def unwrapped(text: str) -> tuple[str, int]:
    """Returns the text with its wrapped lines joined, and the number of joins."""
    lines = [line.rstrip() for line in text.split("\n")]
    if (width := _wrap_width(lines)) is None:
        return text, 0
    unwrapper, is_fenced = _Unwrapper(lines, width), False
    result: list[str] = []
    block: list[str] = []
    for line in [*lines, ""]:
        is_fence = line.lstrip().startswith(("```", "~~~"))
        if line and not (is_fenced or is_fence):
            block.append(line)
            continue
        result += [*(unwrapper.block(block) if block else ()), line]
        block, is_fenced = [], is_fenced != is_fence
    return ("\n".join(result[:-1]), unwrapper.joins) if unwrapper.joins else (text, 0)
