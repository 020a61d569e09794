"""Turns a caller's prompts into requests, with the memory and the story, and texts into ids."""

import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mpu_compat.messages import Message

from .. import inputs, report
from ..errors import ModelError, SettingError
from ..generation.request import Request
from ..settings import MAX_PROMPT_CHARACTERS, Settings
from ..tokenization.base import shared_prefix

if TYPE_CHECKING:
    from ..generation.story import Story
    from . import Model

MAX_SCORED_CHARACTERS = 32 << 20


def check(loaded: "Model", prompts: Sequence[Any], settings: Settings) -> None:
    """Validates all the prompts before any is generated."""
    for number, prompt in enumerate(prompts, 1):
        try:
            if isinstance(prompt, list):
                loaded.checked_ids(prompt)
            else:
                loaded.checked_text(prompt, MAX_PROMPT_CHARACTERS)
        except ModelError as error:
            placed = Message("Prompt {} of {}: {}", number, len(prompts), error)
            raise SettingError(placed if len(prompts) > 1 else str(error), "prompt") from None
    if any(token >= loaded.vocab for token, _ in settings.logit_bias):
        raise SettingError(
            Message("The ids in logit_bias must be below {}.", loaded.vocab), "logit_bias"
        )


def requests(
    loaded: "Model", prompts: Sequence[Any], settings: Settings, alternatives: int | None
) -> Iterator[Request]:
    """Returns a request for each sample.

    Sample i of a prompt uses seed + i. A duplicate prompt continues that count, so it gets
    different samples.
    """
    memory = _checked_memory(loaded, settings.memory)
    remembered = loaded.prompt_ids(memory) if memory else []
    seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
    used: Counter[str] = Counter()
    start = loaded.decode(loaded.encode("")) if memory else ""  # the BOS token precedes the memory
    story = story_of(loaded, settings) if settings.has_story else None

    def of(prompt: str | list[int]) -> Iterator[Request]:
        if isinstance(prompt, str):
            text, ids = prompt, loaded.prompt_ids(memory + prompt.removeprefix(start))
        else:
            text = loaded.decode(prompt).rstrip("\ufffd")
            ids = remembered + prompt[shared_prefix(loaded.encode(""), remembered) :]
        pinned = min(len(remembered), len(ids))
        request = Request(text, ids, seed, settings, alternatives, pinned=pinned)
        request = story.added_to(request) if story else request
        for _ in range(settings.num_samples):
            yield replace(request, seed=seed + used[text])
            used[text] += 1

    return (request for prompt in prompts for request in of(prompt))


def story_of(loaded: "Model", settings: Settings) -> "Story":
    from ..generation.story import Story

    memory = _checked_memory(loaded, settings.memory)
    return Story(loaded.tokenizer, settings, loaded.context, len(loaded.prompt_ids(memory)))


def _checked_memory(loaded: "Model", memory: str) -> str:
    """Validates the memory, and adds a line break if needed to separate it from the prompt."""
    if not memory.strip():
        return ""
    parted = memory[-1].isspace() or loaded.tokenizer.unknown_characters("\n")
    memory += "" if parted else "\n"
    try:
        tokens = len(loaded.prompt_ids(memory))
    except ModelError as error:
        raise SettingError(str(error), "memory") from None
    if tokens > loaded.context // 2:
        raise SettingError(
            Message(
                "The memory has {} tokens, but the limit is {}, which is half of the model's "
                "context. Shorten it.",
                tokens,
                loaded.context // 2,
            ),
            "memory",
        )
    return memory


def to_score(loaded: "Model", text: str, context: str | None) -> tuple[list[int], int, int]:
    """Returns the ids, the number of unscored leading ids, and the scored text's bytes."""
    tokenizer, size = loaded.tokenizer, len(inputs.as_text(text, MAX_SCORED_CHARACTERS).encode())
    if context is None:
        ids, given = tokenizer.with_one_start(loaded.encode(text)), 1
        if ids and not tokenizer.encode(""):  # the first token is part of the text
            size -= len(tokenizer.decode(ids[:1]).replace("\ufffd", "?").encode())
    else:
        before, ids = loaded.prompt_ids(context), loaded.encode(context + text)
        ids = tokenizer.with_one_start(ids)
        size += len(context) - len(context.rstrip(" ")) if tokenizer.spaces_lead else 0
        if not (given := shared_prefix(before, ids)):
            ids, given = [tokenizer.start_id, *ids], 1
    if len(ids) <= given:
        least = Message("two tokens") if context is None else Message("a token")
        raise ModelError(Message("The text is too short to score. Give one of {} or more.", least))
    if tokenizer.unknown_id is not None and (lost := ids[given:].count(tokenizer.unknown_id)):
        report.notice(
            Message(
                "The tokenizer has no token for {} parts of the text. They are scored as "
                "its unknown token, so the score does not compare with another "
                "tokenizer's.",
                lost,
            )
        )
    return ids, given, size
