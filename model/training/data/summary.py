"""Says in a few notices what was read from the data, and what was left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from mpu_compat.messages import Message, as_message

from ...errors import first_of
from ...readers.content import Account
from .selection import Selection

_MOST_NAMED = 3


def listed(parts: Iterable[str]) -> str:
    """Joins messages with commas, so that each can still be translated."""
    return reduce(lambda left, right: Message("{}, {}", left, right), parts)


def amount(accounts: Sequence[Account]) -> str:
    texts = sum(account.texts for account in accounts)
    conversations = sum(account.conversations for account in accounts)
    parts = [Message("{:text|texts}", texts)] if texts or not conversations else []
    parts += [Message("{:conversation|conversations}", conversations)] if conversations else []
    characters = sum(account.characters for account in accounts)
    return listed([*parts, Message("{:character|characters}", characters)])


def counts(left_out: Counter[str]) -> str:
    return listed(Message("{} ({:,})", kind, count) for kind, count in left_out.items())


def _at_most_a_few(messages: Sequence[str]) -> Iterator[str]:
    yield from messages[:_MOST_NAMED]
    if more := messages[_MOST_NAMED:]:
        yield Message("The same goes for {:more file|more files}.", len(more))


def short_form(selection: Selection) -> Iterator[str]:
    accounts, finder = selection.accounts, selection.finder
    if accounts:
        formats = ", ".join(dict.fromkeys(account.format for account in accounts))
        yield Message("Read {:file|files} ({}): {}.", len(accounts), formats, amount(accounts))
    if selection.reader.speaker:
        yield Message("The model will learn to write like {}.", selection.reader.speaker)
    if validation := [one.source.name for one in selection.files if one.is_validation]:
        yield Message("The validation split is held out: {}.", first_of(validation))
    if left_out := sum((account.left_out for account in accounts), Counter[str]()):
        yield Message("Left out of the text: {}.", counts(left_out))
    by_kind: dict[str, list[str]] = {}
    for reason, names in finder.left_out.items():
        said = Message("Leaving out {}: {}.", first_of(names), reason)
        by_kind.setdefault(as_message(reason).template, []).append(said)
    for refusal in finder.refusals:
        by_kind.setdefault(as_message(refusal).template, []).append(
            Message("Left out: {}", refusal)
        )
    for note in (note for account in accounts for note in account.notes):
        by_kind.setdefault(as_message(note).template, []).append(note)
    for messages in by_kind.values():
        yield from _at_most_a_few(messages)
