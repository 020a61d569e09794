"""Turns a text into the ids that training reads, with its start and end tokens."""

from collections.abc import Iterator

from mpu_compat.messages import Message

from ... import report
from ...errors import ModelError
from ...readers.content import Text
from ...tokenization.base import Tokenizer

_MANY_UNKNOWN, _TOO_MANY_UNKNOWN = 0.01, 0.5


class Encoder:
    """Tokenises documents, and counts the text that the vocabulary cannot represent."""

    def __init__(self, tokenizer: Tokenizer, line_by_line: bool) -> None:
        self._tokenizer, self._line_by_line = tokenizer, line_by_line
        self._prefix = tokenizer.encode("")
        self._word = len(tokenizer.encode("a"))
        self._gap = tokenizer.encode("a\n" if line_by_line else "a\n\n")[self._word :]
        self._ending = list(tokenizer.end_ids[:1]) or self._gap
        self._documents = self._tokens = self._unknown = 0
        self._dropped: set[str] = set()

    def encode(self, document: Text) -> Iterator[list[int]]:
        """Yields a document's ids in parts. They start like a prompt, and end with an end token."""
        last: list[int] = []
        for number, part in enumerate(document):
            ids = self._encode_part(part, goes_on=number > 0)
            if ids and not last:
                opening = self._opening()
                before = opening or (self._ending if self._follows_another else [])
                if before and before != self._gap and ids[: len(before)] == before:
                    ids = ids[len(before) :]  # the text has its start token already
                last = before
                yield opening
            last = ids or last
            yield ids
        if last and not (self._tokenizer.end_ids and last[-1] in self._tokenizer.end_ids):
            yield self._ending

    @property
    def _follows_another(self) -> bool:
        return self._documents > 1 and not self._line_by_line

    def _opening(self) -> list[int]:
        self._documents += 1
        if self._line_by_line:  # every other sample shows how to begin from an empty prompt
            return self._prefix or [self._tokenizer.start_id] * (self._documents % 2 == 0)
        follows_its_prefix = self._prefix == self._ending and self._follows_another
        return [] if follows_its_prefix else self._prefix

    def _encode_part(self, part: str, goes_on: bool) -> list[int]:
        tokenizer = self._tokenizer
        if goes_on and part.startswith(" "):  # a leading space may be tokenised differently
            ids = tokenizer.encode(f"a{part}")[self._word :]
        else:
            ids = tokenizer.encode(part)[len(self._prefix) :]
        self.count_unknown(part, ids)
        return ids

    def count_unknown(self, part: str, ids: list[int]) -> None:
        tokenizer, lost = self._tokenizer, 0
        if dropped := tokenizer.unknown_characters(part):
            self._dropped |= dropped
            lost = sum(map(part.count, dropped))
        unknown = tokenizer.unknown_id
        if unknown is not None and unknown not in tokenizer.end_ids:
            self._unknown += ids.count(unknown)
        self._unknown += lost
        self._tokens += len(ids) + lost

    def report_unknown(self) -> None:
        share = self._unknown / max(1, self._tokens)
        examples = ", ".join(map(repr, sorted(self._dropped)[:10]))
        problem = Message("The model's vocabulary has no token for {:.1%} of the data", share)
        if share > _TOO_MANY_UNKNOWN:
            raise ModelError(
                Message("{}. Give a model of its language, or use --from-scratch.", problem)
            )
        if self._dropped:
            report.notice(
                Message("{}, such as {}. Those characters are left out.", problem, examples)
            )
        elif share > _MANY_UNKNOWN:
            report.notice(
                Message("{}, so the model will learn to write its unknown token.", problem)
            )
        if not self._tokenizer.end_ids:
            report.notice(
                "This tokenizer has no end token, so the model cannot learn to stop. "
                'To add one, give --special-tokens "<|endoftext|>".'
            )
