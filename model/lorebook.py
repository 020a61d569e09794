"""World info as SillyTavern stores it: a lorebook of entries, each with the keys that call it up.

SillyTavern's own files are read, and so are the `character_book` of a character card and a plain
list of entries with `keys` and `content`. All of them become SillyTavern's own form.
"""

import json
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, Field, ValidationError, field_validator

from mpu_compat.messages import Message

from .errors import SettingError
from .validation import reason_for

MAX_CHARACTERS, MAX_ENTRIES = 5_000_000, 10_000
_FROM_A_CARD = {
    "keys": "key",
    "secondary_keys": "keysecondary",
    "insertion_order": "order",
    "case_sensitive": "caseSensitive",
    "name": "comment",
    "text": "content",
}
_KEY = re.compile(r"\s*/.{1,1000}?/[a-z]*\s*(?=,|$)|[^,]+")  # a /regex/ may have commas in it
_NOT_HONOURED = ("group", "sticky", "cooldown", "delay", "vectorized", "delayUntilRecursion")


class Logic(IntEnum):
    """What must hold of an entry's secondary keys. The numbers are SillyTavern's."""

    ANY = 0
    NOT_ALL = 1
    NONE = 2
    ALL = 3


class Entry(BaseModel, frozen=True, defer_build=True):
    keys: tuple[str, ...] = Field((), alias="key")
    secondary_keys: tuple[str, ...] = Field((), alias="keysecondary")
    selective: bool = True  # whether the secondary keys count
    logic: Logic = Field(Logic.ANY, alias="selectiveLogic")
    title: str = Field("", alias="comment")
    content: str
    constant: bool = False  # it is read whatever the text says
    disabled: bool = Field(False, alias="disable")
    order: float = 100  # a higher one is dropped later, and stands nearer to the end
    case_sensitive: bool = Field(False, alias="caseSensitive")
    whole_words: bool = Field(True, alias="matchWholeWords")

    @field_validator("keys", "secondary_keys", mode="before")
    @classmethod
    def _as_a_list(cls, keys: Any) -> Any:
        return [key.strip() for key in _KEY.findall(keys)] if isinstance(keys, str) else keys

    @property
    def name(self) -> str:
        return self.title or ", ".join(self.keys) or self.content[:30]


@dataclass(frozen=True)
class Lorebook:
    entries: tuple[Entry, ...]
    token_budget: int | None
    stored: dict[str, Any]  # in SillyTavern's form, with the fields that we do not use

    @property
    def notice(self) -> Message | None:
        """Names the features of the file that have no effect here."""
        unused = set[str]()
        for entry in self.stored["entries"].values():
            unused.update(name for name in _NOT_HONOURED if entry.get(name))
            if entry.get("useProbability", True) and entry.get("probability") not in (100, None):
                unused.add("probability")
            if "{{" in entry["content"]:
                unused.add("{{macros}}")
        if not unused:
            return None
        return Message(
            "These features of the world info are not used: {}.", ", ".join(sorted(unused))
        )


def _refusal(cause: str) -> SettingError:
    return SettingError(
        Message(
            "The world info cannot be read: {}. Give a SillyTavern lorebook in JSON, or a list of "
            "entries that each have keys and content.",
            cause,
        ),
        "world_info",
    )


@lru_cache(maxsize=4)
def parse(text: str) -> Lorebook:
    try:
        book = json.loads(text.removeprefix("\ufeff") or "[]")
    except (ValueError, RecursionError) as error:
        raise _refusal(Message("it is not JSON ({})", error)) from None
    for wrapper in ("data", "character_book"):
        if isinstance(book, dict) and "entries" not in book:
            book = book.get(wrapper, book)
    book = book if isinstance(book, dict) else {"entries": book}
    if not isinstance(listed := book.get("entries"), dict | list):
        raise _refusal(Message("it has no entries"))
    if len(listed) > MAX_ENTRIES:
        raise _refusal(Message("it has more than {:,} entries", MAX_ENTRIES))

    stored, entries = {}, []
    for number, given in enumerate(listed.values() if isinstance(listed, dict) else listed):
        fields = _in_sillytaverns_names(given if isinstance(given, dict) else {})
        entries.append(entry := _entry(fields, number))
        own = {"uid": number, "key": entry.keys, "keysecondary": entry.secondary_keys}
        stored[str(number)] = (
            entry.model_dump(by_alias=True, exclude={"whole_words"}) | fields | own
        )
    budget = book.get("token_budget")
    budget = budget if type(budget) is int and budget > 0 else None
    return Lorebook(tuple(entries), budget, book | {"entries": stored})


def _in_sillytaverns_names(given: dict[str, Any]) -> dict[str, Any]:
    fields = {_FROM_A_CARD[name]: value for name, value in given.items() if name in _FROM_A_CARD}
    if "enabled" in given:
        fields["disable"] = not given["enabled"]
    if isinstance(more := given.get("extensions"), dict):  # where a card keeps SillyTavern's own
        fields |= {"matchWholeWords": more.get("match_whole_words")}
        fields |= {
            name: more[name]
            for name in ("selectiveLogic", "probability", *_NOT_HONOURED)
            if name in more
        }
    own = {name: value for name, value in given.items() if name not in (*_FROM_A_CARD, "enabled")}
    if isinstance(own.get("position"), str):  # a card's "before_char" or "after_char"
        own["position"] = int(own["position"] != "before_char")
    return {name: value for name, value in (fields | own).items() if value is not None}


def _entry(fields: dict[str, Any], number: int) -> Entry:
    try:
        return Entry.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = Message("entry {}, field {}. {}", number + 1, fault["loc"][0], reason_for(fault))
        raise SettingError(
            Message("The world info has a fault in {}", cause), "world_info"
        ) from None
