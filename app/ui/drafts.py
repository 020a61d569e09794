"""The Write tab's drafts."""

from typing import Any

from pydantic import Field, SkipValidation

from app.ui.shelf import Item, Refusals, Shelf
from model import ModelError
from mpu_compat.messages import Message

FORMAT = 3  # format 2 lacks the branches, and format 1 the caret, the passages and the places too
MAX_CHARACTERS = 5_000_000


def check_length(text: str) -> None:
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise ModelError(
            Message("A draft can have {:,} characters at most. Split the text.", MAX_CHARACTERS)
        )


class Draft(Item):
    text: SkipValidation[str]  # pydantic would reject the whole text over a lone surrogate
    settings: dict[str, Any] = Field({})
    caret: int | None = None
    passages: list[Any] = Field([])  # these three are described in static/passages.js
    places: dict[str, Any] = Field({})
    branches: list[Any] = Field([])

    def content(self) -> Any:
        return self.text, self.places, self.branches, self.settings

    def beginning(self) -> str:
        if not isinstance(self.text, str):
            raise ValueError
        return self.text[:80]

    def check_length(self) -> None:
        check_length(self.text)


shelf = Shelf(
    Draft,
    FORMAT,
    "drafts",
    "deleted",
    Refusals(
        Message("That draft is no longer there. Another tab may have moved it."),
        Message("Another tab has changed this draft. Look at it, and try again."),
        Message("There is a draft called {} already. Choose another name.", ""),
    ),
)
