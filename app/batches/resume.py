"""Where an earlier run stopped. The file itself tells: each sample has its prompt and its seed."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from app.batches.forms import Foreign, Form, Stored
from app.batches.results import ResultFile
from model import ModelError, report
from model.settings import Settings

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Request

_COMPARED = 4000  # characters: a workbook cuts long texts
_OR_ANEW = "or another --output-file, or --overwrite in place of --resume."


class Resumed(NamedTuple):
    settings: Settings  # with the earlier run's seed
    samples: int = 0  # that need not be written again
    content: str = ""  # of those


def find(results: ResultFile, loaded: "Model", prompts: list[str], settings: Settings) -> Resumed:
    try:
        content = results.content()
        stored = list(results.form.stored(content))
        if stored and settings.seed is None:
            settings = settings.model_copy(update={"seed": stored[0].record.get("seed")})
        places = list(_places(stored, loaded.requests(prompts, settings), results.form))
    except Foreign:
        raise ModelError(
            f"{results.path} does not hold results of these prompts with this --seed and "
            f"--num-samples. Give those of the first run, {_OR_ANEW}"
        ) from None
    whole = {
        place: sample
        for place, sample in zip(places, stored)
        if sample.record.get("finish_reason") != "cancelled"
    }
    together = settings.samples_together
    kept = next(place for place in range(len(whole) + 1) if place not in whole)
    kept -= kept % together
    if whole and (settings.seed is not None or settings.takes_likeliest):
        place = max(whole, key=lambda place: len(whole[place].record["text"]))
        first = place - place % together
        requests = islice(loaded.requests(prompts, settings), first, first + together)
        ends = {update.index: update.sample for update in loaded.run(requests) if update.sample}
        again = ends.get(place - first)
        if not again or not _same(results.form.as_stored(again.text), whole[place].record["text"]):
            _differs(results, loaded)
    return Resumed(settings, kept, content[: whole[kept - 1].end] if kept else "")


def _same(text: str, stored: object) -> bool:
    return text.replace("\r", "")[:_COMPARED] == str(stored).replace("\r", "")[:_COMPARED]


def _places(stored: list[Stored], requests: Iterator["Request"], form: Form) -> Iterator[int]:
    """Of the stored samples in the whole run. One that failed has left a gap."""
    numbered = enumerate(requests)
    for record, _ in stored:
        for place, request in numbered:
            same_seed = record.get("seed", request.seed) == request.seed
            if same_seed and _same(form.as_stored(request.prompt), record["prompt"]):
                yield place
                break
        else:
            raise Foreign


def _differs(results: ResultFile, loaded: "Model") -> None:
    fault = f"A sample in {results.path} is not what this model and these settings write."
    if loaded.scheduler.backend.repeats_exactly:
        raise ModelError(f"{fault} Give those of the first run, {_OR_ANEW}")
    report.notice(f"{fault} If they are those of the first run, rounding on this device did that.")
