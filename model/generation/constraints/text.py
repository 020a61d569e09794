"""The text of a constrained sample: exactly the bytes that its grammar has accepted."""

import codecs
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # llguidance is imported only for a constrained text
    from .matching import Constraint


class ConstrainedText:
    """Stands in for a `Continuation`. Stop strings do not apply, as they would break the form."""

    stopped = False

    def __init__(self, constraint: "Constraint") -> None:
        self._constraint = constraint
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._released: list[str] = []
        self._held = ""  # a space that is written only if the text goes on
        self.piece = ""

    @property
    def text(self) -> str:
        return "".join(self._released)

    def preview(self, token: int) -> str:
        return self._constraint.pieces.text_bytes[token].decode(errors="replace")

    def push(self, token: int) -> str:
        constraint = self._constraint
        text = self._held + self._decoder.decode(constraint.pieces.text_bytes[token])
        if constraint.drops_first_space and not self._released:
            text = text.removeprefix(" ")
        self.piece = text.removesuffix(" ") if constraint.drops_last_space else text
        self._held = text[len(self.piece) :]
        self._released.append(self.piece)
        return self.piece

    def finish(self) -> str:
        return ""

    def break_off(self) -> str:
        return ""
