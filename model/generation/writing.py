"""The sequence that generates a sample, with its own settings, random stream and window."""

import random
import time
import zlib
from collections import deque
from collections.abc import Iterable

import numpy as np

from mpu_compat.messages import Message

from ..backends.draws import Choice, Draw
from ..report import WindowSlid
from ..tokenization.base import END
from ..window import window_start
from .constraints.text import ConstrainedText
from .penalties import Penalties
from .request import FinishReason, Request, Sample, Update, Vocabulary
from .sentences import Sentences
from .sequence import Sequence

_NO_SENTENCE = Message(
    "No sentence ended in a sample, so it is left unfinished. Raise the length limit."
)


_CUT_OFF = Message(
    "A sample reached the length limit, so it may not fit its schema, regex or grammar. Raise the "
    "length limit."
)


def random_stream(seed: int, prompt: list[int]) -> random.Random:
    """Seeds a generator from the seed and the prompt, so that prompts get unrelated streams."""
    return random.Random(f"{seed}/{zlib.crc32(np.array(prompt, '<i8').tobytes())}")


class SentenceGate:
    """Holds updates back until their sentence is whole. The first sentence is kept in any case."""

    def __init__(self, prompt: str) -> None:
        self.sentences, self._held = Sentences(prompt), deque[Update]()
        self.characters = self.tokens = 0  # released so far

    def push(self, update: Update, final: bool) -> list[Update]:
        self._held.append(update)
        self.sentences.push(update.text, final)
        end = self.sentences.end or self.sentences.undecided
        passed = []
        while self._held and (self.characters < end or (final and not self.sentences.end)):
            passed.append(first := self._held.popleft())
            room = end - self.characters
            first.text, rest = first.text[:room], first.text[room:]
            if rest:
                self._held.appendleft(Update(first.index, rest))
            self.characters += len(first.text)
            self.tokens += first.choice is not None
        return passed


class Writing(Sequence):
    samples = True

    def __init__(self, index: int, request: Request, vocabulary: Vocabulary, context: int) -> None:
        settings, tokenizer = request.settings, vocabulary.tokenizer
        self._prompt = request.ids or [tokenizer.start_id]
        super().__init__(list(self._prompt))
        self._index, self._request, self._context = index, request, context
        self._written: list[int] = []
        self._end_ids = request.end_ids(tokenizer)
        self._limit = len(self.ids) + settings.max_new_tokens
        self._penalties = Penalties(request, vocabulary)
        constraint = self._penalties.constraint
        self._text = ConstrainedText(constraint) if constraint else request.continuation(tokenizer)
        self._gate = SentenceGate(request.prompt) if settings.whole_sentences else None
        self._random = random_stream(request.seed, self.ids).random
        self._draw = Draw(settings, self._penalties.no_history, 0, request.alternatives)
        self._began = time.perf_counter()

    def begin(self) -> None:
        if self._penalties.is_complete:
            self.finish("eos")
        elif len(self.ids) == self._limit:
            self.finish("length")
        else:
            self._slide()
            self._draw.uniform = self._random()

    def take(self, choices: Iterable[Choice]) -> None:
        """Appends tokens that were chosen elsewhere, such as by beam search."""
        for choice in choices:
            if not self.done:
                self._append(choice)

    def reusable(self) -> int:
        return len(self.ids) - self.start - 1

    def draw(self) -> Draw:
        """Returns the sampler's inputs. They stay the same until `advance`, so a step can retry."""
        self._draw.edits = self._penalties.edits(self.start)
        return self._draw

    def advance(self, choice: Choice) -> None:
        """Appends the sampled token, and slides the window if it is full."""
        self._append(choice)
        self._draw.uniform = self._random()
        if len(self.ids) - self.start > self._context and not self.done:
            self._slide()

    def _append(self, choice: Choice) -> None:
        token, text = choice.token, self._text
        others = self._previews(choice) if choice.alternatives else ()
        self.ids.append(token)
        self._written.append(token)
        self._penalties.append(token)
        ended = token in self._end_ids
        update = Update(self._index, "" if ended else text.push(token), choice)
        if choice.logprob is not None:
            update.pieces = ("" if ended else text.piece, *others)
        ended = ended or self._penalties.is_complete
        if ended or text.stopped or len(self.ids) == self._limit:
            self.finish("eos" if ended else "length", update)
        elif self._gate:
            self.output.extend(self._gate.push(update, final=False))
        else:
            self.output.append(update)

    def _previews(self, choice: Choice) -> list[str]:
        tokens = (token for token, _ in choice.alternatives)
        return [END if t in self._end_ids else self._text.preview(t) for t in tokens]

    def _slide(self) -> None:
        """Slides the window if the text has outgrown the context.

        The memory then replaces the window's first tokens.
        """
        if start := window_start(len(self.ids), self._context):
            self.start, pinned = start, self._request.pinned
            self.ids[start : start + pinned] = self._prompt[:pinned]
            self.notify(WindowSlid.at(self._context))

    def cancel(self) -> None:
        self.finish("cancelled")

    def fail(self, error: Exception) -> None:
        self.done = True
        self.output.append(Update(self._index, "", error=error))

    def finish(self, reason: FinishReason, last: Update | None = None) -> None:
        self.done, last = True, last or Update(self._index, "")
        last.text += self._text.finish() if reason == "eos" else self._text.break_off()
        updates, text, ids = [last], self._text.text, self._written
        if gate := self._gate:
            updates = gate.push(last, final=True) or [Update(self._index, "")]
            text, ids = text[: gate.characters], ids[: gate.tokens]
            if reason == "length" and text and not gate.sentences.end:
                self.notify(_NO_SENTENCE)
        constraint = self._penalties.constraint
        cut_off = constraint is not None and reason != "eos"
        if cut_off and reason == "length":
            self.notify(_CUT_OFF)
        seconds = max(time.perf_counter() - self._began, 1e-6)
        updates[-1].sample = Sample(
            prompt=self._request.prompt,
            text=text,
            prompt_ids=list(self._prompt),
            ids=ids,
            finish_reason="stop" if self._text.stopped else reason,
            seed=self._request.seed,
            tokens_per_second=round(len(self._written) / seconds, 2),
            cut_off=cut_off,
        )
        self.output.extend(updates)
