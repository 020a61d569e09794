"""Closing up the spaces that ruGPT2's tokenizer puts before every run of punctuation.

A spaced hyphen may be a dash, so it is closed only where the words show that it is not.
"""

import re

_SUFFIXES = "то|либо|нибудь|ка|таки"
_RULES = [
    (re.compile(pattern, re.IGNORECASE), new)
    for pattern, new in [
        (r" (?=[:;)\]»…%])", ""),
        (r"(?<=[(\[«]) ", ""),
        (rf"(?<=\w) - (?=(?:{_SUFFIXES})\b)", "-"),
        (r"(?<=\bиз) - (?=(?:за|под)\b)", "-"),
        (r"(?:(?<=\bкое)|(?<=\bпо)|(?<=\bво)|(?<=\bв)) - (?=\w)", "-"),
        (r"(?<=\d) - (?=(?:й|я|е|х|м|ю|го|му|ми)\b)", "-"),
        (r"(?<=\d:) (?=\d)", ""),
    ]
]
_UNSETTLED = re.compile(r"(?: -(?: \w{0,6})?| )\Z")


def tidy(text: str) -> str:
    for pattern, new in _RULES:
        text = pattern.sub(new, text)
    return text


def unsettled(untidied: str) -> int:
    """Returns how many characters at the end could still be tidied differently."""
    found = _UNSETTLED.search(untidied[-10:])
    return len(found[0]) if found else 0
