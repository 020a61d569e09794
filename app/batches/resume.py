"""Finds where an interrupted batch stopped, from the prompts and seeds in its output file."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from app.batches.forms import Foreign, Record, Stored, Text, as_cell
from app.batches.prompts import Prompts
from app.batches.results import ResultFile
from model import ModelError, report
from model.settings import Settings

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Request, Update

_OR_ANEW = "or another --output-file, or --overwrite in place of --resume."


class Resumed(NamedTuple):
    settings: Settings  # with the earlier run's seed
    # The file's text for each sample up to the last whole one. It is "" for one that is missing.
    parts: tuple[str, ...] = ()


def find(results: ResultFile, loaded: "Model", prompts: Prompts, settings: Settings) -> Resumed:
    """Raises ModelError unless the file is the beginning of what this run would write."""
    try:
        content = results.content()
        stored = list(results.form.stored(content))
        if stored and settings.seed is None:
            settings = settings.model_copy(update={"seed": stored[0].record.get("seed")})
        places = list(_places(stored, loaded, prompts, settings, results))
        if isinstance(results.form, Text):
            _check_last_text(content, stored, loaded, prompts, settings)
    except Foreign:
        raise ModelError(
            f"{results.path} does not hold results of these prompts with this --seed and "
            f"--num-samples, so it is left as it is. Give those of the first run, {_OR_ANEW}"
        ) from None
    starts = [len(results.form.head), *(sample.end for sample in stored)]
    records, parts = {}, {}
    for place, sample, start in zip(places, stored, starts):
        if sample.record.get("finish_reason") != "cancelled":
            records[place], parts[place] = sample.record, content[start : sample.end]
    if records and (settings.seed is not None or settings.takes_likeliest):
        _check_model(results, loaded, prompts, settings, records)
    kept = [place for place in parts if all(p in parts for p in settings.group_of(place))]
    parts = {place: parts[place] for place in kept}
    return Resumed(settings, tuple(parts.get(p, "") for p in range(max(kept, default=-1) + 1)))


def write_again(
    loaded: "Model", texts: list[str], settings: Settings, places: Collection[int]
) -> dict[int, "Update"]:
    """Returns the last update of each of these samples of the whole run."""
    wanted = sorted({other for place in places for other in settings.group_of(place)})
    is_wanted, numbered = set(wanted), enumerate(loaded.requests(texts, settings))
    requests = (request for place, request in numbered if place in is_wanted)
    return {wanted[update.index]: update for update in loaded.run(requests) if update.ends}


def _places(
    stored: list[Stored], loaded: "Model", prompts: Prompts, settings: Settings, results: ResultFile
) -> Iterator[int]:
    """Yields each stored sample's index in the whole run. Failed samples leave gaps."""
    numbered = enumerate(loaded.requests(prompts.texts, settings))
    for record, _ in stored:
        for place, request in numbered:
            if _is_for(record, request, prompts.carried(place // settings.num_samples), results):
                yield place
                break
        else:
            raise Foreign


def _is_for(record: Record, request: "Request", carried: Record, results: ResultFile) -> bool:
    if record.get("seed", request.seed) != request.seed:
        return False
    if not results.stores(request.prompt, record["prompt"]):
        return False
    if isinstance(results.form, Text):  # it holds no rows
        return True
    given, kept = carried.get("columns", {}), record.get("columns", {})
    return (
        record.get("row") == carried.get("row")
        and isinstance(kept, dict)
        and all(results.stores(as_cell(given.get(n)), as_cell(kept.get(n))) for n in given | kept)
    )


def _check_last_text(
    content: str, stored: list[Stored], loaded: "Model", prompts: Prompts, settings: Settings
) -> None:
    """Raises Foreign if a text file's last sample is too long for these settings.

    That sample is about to be overwritten, so it must not be the user's own text.
    """
    prompt = prompts.texts[len(stored) // settings.num_samples]
    last = Text.first_text(content[stored[-1].end if stored else 0 :], prompt)
    # A text can be cut into more tokens than the model wrote: a stray byte becomes three.
    if len(loaded.tokenizer.encode(last)) > 4 * settings.max_new_tokens + 8:
        raise Foreign


def _check_model(
    results: ResultFile,
    loaded: "Model",
    prompts: Prompts,
    settings: Settings,
    records: dict[int, Record],
) -> None:
    """Checks the model and settings by generating stored samples again.

    It uses the longest sample, and any whose prompt is too long to be stored whole.
    """
    places = {max(records, key=lambda place: len(str(records[place]["text"])))}
    places |= {p for p in records if results.cuts(prompts.texts[p // settings.num_samples])}

    def agrees(tried: Settings) -> bool:
        again = write_again(loaded, prompts.texts, tried, places)
        samples = ((again[place].sample, records[place]["text"]) for place in places)
        return all(sample and results.stores(sample.text, text) for sample, text in samples)

    # Commit 1f76f71 had no `spare_words`, so its files were written with that setting off.
    if agrees(settings) or (
        "spare_words" not in settings.model_fields_set
        and agrees(settings.model_copy(update={"spare_words": False}))
    ):
        return
    fault = f"A sample in {results.path} is not what this model and these settings write."
    if loaded.scheduler.backend.repeats_exactly:
        raise ModelError(f"{fault} Give those of the first run, {_OR_ANEW}")
    report.notice(f"{fault} If they are those of the first run, rounding on this device did that.")
