"""The sample texts of a run. All have one prompt and one seed, so only the model differs."""

from ... import report
from ...engine import Model
from ...tokenization.base import Tokenizer
from ..data.samples import Samples
from ..learners.learner import Learner
from ..learners.origin import Origin
from ..options import Options

_TOKENS, _WORDS, _CHARACTERS = 60, 4, 40


class Previews:
    def __init__(
        self, learner: Learner, origin: Origin, samples: Samples, options: Options
    ) -> None:
        self._learner, self._origin, self._seed = learner, origin, options.seed
        self._prompt = options.sample_prompt
        if self._prompt is None:
            self._prompt = _first_words(samples, origin.tokenizer, options.line_by_line)

    def write(self) -> tuple[str, str]:
        """Returns the prompt and its continuation by the current weights."""
        self._learner.network.eval()
        with report.held_back():
            model = Model(self._learner.backend(), self._origin.tokenizer, self._origin.rows, {})
            [sample] = model.generate(self._prompt or "", max_new_tokens=_TOKENS, seed=self._seed)
        return sample.prompt, sample.text


def _first_words(samples: Samples, tokenizer: Tokenizer, whole: bool) -> str:
    """Returns the first words of a sample, preferably a held-out one, to use as a prompt.

    Unless `whole` is set, a sample may start mid-line, so its partial start is skipped.
    """
    start, end = (samples.held_out if len(samples.held_out) else samples.training)[0].tolist()
    ids = samples.corpus.read(start, min(end, start + 500)).tolist()
    special = {*tokenizer.end_ids, *tokenizer.encode(""), tokenizer.unknown_id}
    special |= {tokenizer.start_id} if tokenizer.end_ids else set()
    text = tokenizer.decode([token for token in ids if token not in special]).replace("\ufffd", "")
    lines = [words for line in text.split("\n") if (words := line.split())] or [[]]
    if not whole and start:
        lines = lines[1:] or [lines[0][1:]]
    return " ".join(lines[0][:_WORDS])[:_CHARACTERS]
