"""Prepares a book or a text file for training, and notices text that is not worth learning."""

import re
from collections.abc import Iterable, Iterator

from mpu_compat.messages import Message

from ...readers.books import gutenberg, wrapping
from ...readers.content import Account

_CHUNK = 1 << 20  # characters that are tidied at once
_WRAPPER = 1 << 17  # characters by which a chunk may grow, to hold a licence whole
_PART = 1 << 16  # characters that are tokenised at once
_WORD_END = re.compile(r"(?s).*\w(?= )")  # no token spans this boundary
_JUNK = re.compile(
    r"""</?[a-zA-Z?!][^<>]{0,1000}>|[A-Za-z0-9+/=]{60,}|"\w+": ?|[{}\[\]]|(?:=[0-9A-F]{2}){2,}"""
)


def _chunks(parts: Iterable[str]) -> Iterator[str]:
    """Regroups a text into large chunks that end between paragraphs, or at least between lines."""
    held = ""
    for part in parts:
        held += part
        if len(held) >= _CHUNK:
            cut = held.rfind("\n\n") + 1 or held.rfind("\n") + 1 or len(held)
            if len(held) > _CHUNK + _WRAPPER or not gutenberg.may_be_in_wrapper(held, cut):
                yield held[:cut]
                held = held[cut:]
    yield held


def tidied(parts: Iterable[str], account: Account, may_be_wrapped: bool) -> Iterator[str]:
    wrapper, joins = gutenberg.Wrapper(), 0
    for chunk in _chunks(parts):
        text = wrapper.strip(chunk)
        if may_be_wrapped:
            text, joined = wrapping.unwrapped(text)
            joins += joined
        yield text
    if wrapper.dropped:
        account.note(
            Message(
                "Project Gutenberg's header and licence ({:character|characters}) are left out "
                "of {}.",
                wrapper.dropped,
                account.name,
            )
        )
    if wrapper.lacks_end:
        account.note(
            Message("{} lacks Gutenberg's end marker, so it may be cut short.", account.name)
        )
    if joins:
        account.note(
            Message(
                "{} is hard-wrapped, so its lines are joined into paragraphs. To keep them, give "
                "--as-is.",
                account.name,
            )
        )


def junk_characters(text: str) -> int:
    """Returns how much of a text is tags, JSON's punctuation, base64 or quoted-printable."""
    return len(text) - len(_JUNK.sub("", text))


def in_parts(texts: Iterable[str]) -> Iterator[str]:
    """Splits a text into parts at word ends, without leading blank lines or trailing whitespace."""
    held, begun = "", False
    for text in texts:
        for start in range(0, len(text), _PART):
            held += text[start : start + _PART]
            if not begun:
                held = re.sub(r"\A\s*\n", "", held)
                begun = bool(held.strip())
            if len(held) > _PART:
                word = _WORD_END.match(held)
                cut = word.end() if word else held.rfind("\n", 1) + 1 or _PART
                yield held[:cut]
                held = held[cut:]
    if held := held.rstrip():
        yield held
