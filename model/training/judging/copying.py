"""Finds the stretches of a passage that a model would write word for word.

If every token of a stretch is the model's first choice, then a prompt that ends just before it is
continued with it. So one forward pass tries every prompt that the passage begins with.
"""

from collections.abc import Iterator
from itertools import groupby, zip_longest

from numpy.lib.stride_tricks import sliding_window_view

from .findings import Copied, Copies, Copy
from .reading import Reading, Word
from .words import FEWEST_WORDS

_SURE_STRETCH = 1.2  # nats, or a probability of 0.3 for all its words together
# A line that is too short for a stretch is copied if its first words bring back all the rest.
_WORDS_TO_PICK_A_LINE, _FEWEST_IN_A_LINE, _SURE_LINE = 2, 3, 0.3
_WORDS_OF_PROMPT, _MOST_CHARACTERS = 10, 600


def _stretches(reading: Reading) -> Iterator[list[Word]]:
    """In a formulaic text, a few lucky guesses come in a row. So a short stretch must be sure."""
    for foreseen, group in groupby(reading.words, lambda word: word.foreseen):
        if foreseen and len(words := list(group)) >= FEWEST_WORDS:
            losses = sliding_window_view([word.loss for word in words], FEWEST_WORDS).sum(axis=1)
            if len(words) >= 2 * FEWEST_WORDS or losses.min() < _SURE_STRETCH:
                yield words
    rest = reading.words[_WORDS_TO_PICK_A_LINE:]
    is_short_line = _FEWEST_IN_A_LINE <= len(rest) < FEWEST_WORDS
    if is_short_line and sum(word.loss for word in rest) < _SURE_LINE:
        yield rest


def _copies(base: list[Reading], tuned: list[Reading]) -> Copies:
    by_base, by_model = (sum(any(_stretches(r)) for r in each) for each in (base, tuned))
    return Copies(passages=len(tuned), by_base=by_base, by_model=by_model)


def _new_copies(base: Reading | None, tuned: Reading) -> Iterator[Copy]:
    """Leaves out a stretch if the base foresees most of it, as it does a refrain or a proverb."""
    known = {word.key for word in base.words if word.foreseen} if base else set()
    for words in _stretches(tuned):
        if 2 * sum(word.key in known for word in words) <= len(words):
            first = max(0, tuned.words.index(words[0]) - _WORDS_OF_PROMPT)
            prompt = tuned.text[tuned.words[first].start : words[0].start]
            text = tuned.text[words[0].start : words[-1].end]
            yield Copy(
                prompt=prompt.decode(errors="ignore")[-_MOST_CHARACTERS:],
                text=text.decode(errors="ignore")[:_MOST_CHARACTERS],
                words=len(words),
            )


def copied(
    base_training: list[Reading],
    training: list[Reading],
    base_held_out: list[Reading],
    held_out: list[Reading],
    share: float,
) -> Copied:
    """The base's readings are empty if there is no base."""
    pairs = zip_longest(base_training, training)
    found = [copy for base, tuned in pairs for copy in _new_copies(base, tuned)]
    return Copied(
        flagged=bool(found),
        share=share,
        training=_copies(base_training, training),
        held_out=_copies(base_held_out, held_out),
        longest=max(found, key=lambda copy: copy.words, default=None),
    )
