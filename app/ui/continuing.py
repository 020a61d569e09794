"""Turns the editor's text into generation requests. Generation only ever appends to that text."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from model.errors import SettingError
from model.settings import Settings

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Request
    from model.tokenization.continuation import OpenContinuation

ALTERNATIVES = 8
_MOST_SKIPPED = 3  # leading tokens to try skipping, since they may start inside a character


class Token(NamedTuple):
    id: int
    text: str  # as the editor has it


def shown(text: str) -> str:
    """Removes carriage returns, which a browser's text field would turn into line feeds."""
    return text.replace("\r", "")


def requests(
    loaded: "Model", text: str, lead: list[Token], pick: Token | None, settings: Settings
) -> tuple[list["Request"], str]:
    """Returns requests that continue `text`, `lead` and `pick`, and the text that `pick` adds.

    The world info and the author's note are added last, since `lead` is part of the recent text.
    """
    story = loaded.story(settings)
    plain, added = _without_story(loaded, text, lead, pick, settings.without_story())
    first = story.added_to(plain[0])
    return [replace(first, seed=request.seed) for request in plain], added


def _without_story(
    loaded: "Model", text: str, lead: list[Token], pick: Token | None, settings: Settings
) -> tuple[list["Request"], str]:
    """Continues from the ids of `lead` where it can.

    That preserves a partial character and a word's tokenisation. But the ids may be
    another model's, so they are used only if they decode to what the editor shows.
    """
    if pick and settings.constraint:
        raise SettingError(
            "A token cannot be replaced while a schema, regex or grammar is set. Use Retry.",
            settings.constraint[0],
        )
    lead = [token for token in lead if token.text or token.id not in loaded.tokenizer.end_ids]
    for skipped in dict.fromkeys([*range(min(len(lead), _MOST_SKIPPED + 1)), len(lead)]):
        prompt = text + _spelled(lead[:skipped])
        plain, begun = _plain(loaded, prompt, settings)
        if not _replays(loaded, begun, lead[skipped:], pick):
            continue
        picked = [pick.id] if pick else []
        added, begun.must_add = shown(begun.replay(picked)), not pick
        ids = [*plain[0].ids, *(token.id for token in lead[skipped:]), *picked]
        prompt += _spelled(lead[skipped:]) + added
        return [replace(request, prompt=prompt, ids=ids, begun=begun) for request in plain], added

    text += _spelled(lead)
    added = pick.text.replace("\ufffd", "") if pick else ""
    added = added.removeprefix(" ") if text.endswith(" ") else added
    plain, begun = _plain(loaded, text + added, settings)
    return [replace(request, begun=begun) for request in plain], added


def _spelled(tokens: list[Token]) -> str:
    return "".join(token.text for token in tokens)


def _plain(
    loaded: "Model", prompt: str, settings: Settings
) -> tuple[list["Request"], "OpenContinuation"]:
    from model.tokenization.continuation import OpenContinuation

    plain = list(loaded.requests([prompt], settings, ALTERNATIVES))
    ids, tokenizer = plain[0].ids, loaded.tokenizer
    begun = OpenContinuation(tokenizer, prompt, ids, settings.stop, settings.tidy_spaces)
    return [replace(request, ids=ids or [tokenizer.start_id]) for request in plain], begun


def _replays(
    loaded: "Model", begun: "OpenContinuation", lead: list[Token], pick: Token | None
) -> bool:
    known = range(min(loaded.vocab, loaded.tokenizer.size))
    return (
        all(token.id in known for token in [*lead, *filter(None, [pick])])
        and shown(begun.replay([token.id for token in lead])) == _spelled(lead)
        and (pick is None or shown(begun.preview(pick.id)) == pick.text)
    )
