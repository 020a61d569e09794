"""A plain model of a draft's text for the random walk, written without the page's positions.

Each letter knows whose it is and when it came. A take's branch runs from its first letter up to the
next one that was there before the take.
"""

import itertools
from typing import NamedTuple

OWN = 0
_clock = itertools.count(1)


class Letter(NamedTuple):
    character: str
    run: object  # an unbroken run of the model's words, or OWN
    born: int  # the same for all of one take
    oldest: int  # of this letter, and of those that were erased just before it


def letters_of(text, is_models):
    run, now = object() if is_models else OWN, next(_clock)
    return tuple(Letter(character, run, now, now) for character in text)


def reborn(letters):
    """The same letters as if they came now, in their old order."""
    times = sorted({time for letter in letters for time in (letter.born, letter.oldest)})
    new = {time: next(_clock) for time in times}
    return tuple(one._replace(born=new[one.born], oldest=new[one.oldest]) for one in letters)


class Text(NamedTuple):
    letters: tuple = ()
    compared: int | None = None  # where Compare has just been used

    @property
    def text(self):
        return "".join(letter.character for letter in self.letters)

    @property
    def marked(self):
        return "".join(letter.character for letter in self.letters if letter.run != OWN)

    def spliced(self, start, end, new=()):
        """What follows a cut in a run is a run of its own."""
        before, erased, after = self.letters[:start], self.letters[start:end], self.letters[end:]
        if end and after and self.letters[end - 1].run == after[0].run != OWN:
            rest = object()
            after = tuple(
                one._replace(run=rest) if one.run == after[0].run else one for one in after
            )
        if erased and new:
            new = (new[0]._replace(oldest=erased[0].oldest), *new[1:])
        if erased and after:
            oldest = min(one.oldest for one in (*erased[bool(new) :], after[0]))
            after = (after[0]._replace(oldest=oldest), *after[1:])
        return Text(before + new + after)

    def run_start(self, at):
        return next(n for n, one in enumerate(self.letters) if one.run == self.letters[at].run)

    def branch_end(self, at):
        """The end of the branch of the take that has a letter at `at`."""
        born = self.letters[at].born
        last = max(n for n, one in enumerate(self.letters) if one.born == born and one.run != OWN)
        older = (n for n, one in enumerate(self.letters) if n > last and one.oldest < born)
        return next(older, len(self.letters))

    def replaceable(self, caret, with_heads):
        """The caret's own place, and the branches of the runs that touch it.

        With `with_heads`, a branch begins with its take, whose first words may have been replaced.
        """
        spans = {(caret, caret)}
        for at in (caret - 1, caret):
            if 0 <= at < len(self.letters) and self.letters[at].run != OWN:
                start, end = self.run_start(at), self.branch_end(at)
                spans.add((start, end))
                while (
                    with_heads and start and self.letters[start - 1].born >= self.letters[at].born
                ):
                    start -= 1
                    spans.add((start, end))
        return spans
