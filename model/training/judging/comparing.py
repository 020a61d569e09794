"""The report on any two models and any texts, for the `compare` command."""

import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from mpu_compat.messages import Message

from ... import report
from ...chat.examples import counts
from ...errors import ModelError, SettingError
from ...files.faults import file_faults
from ...files.paths import lasting_name
from ...loading.assemble import Opened
from ...readers.content import Conversation, Document
from ...readers.formats import Format
from ...readers.reader import Item
from ..data import summary
from ..data.chats import for_the_template
from ..data.selection import Selection
from ..options import Options
from ..steps.previews import opening_words
from ..storage.run_folder import RunFolder
from . import of_a_run, stored
from .findings import Report
from .measuring import Exam, Load, Measurements, Prompt
from .passages import Chat, Text

_PASSAGE_BYTES, _MOST_BYTES = 1200, 48_000  # of one passage, and of those of one kind
_MOST_PASSAGES, _EARLIER_TURNS, _PROMPTS, _GENERAL_TEXTS = 256, 5, 3, 32


def open_base_of(
    name: str, tuned: Opened, given: str | None, open_it: Callable[[str, str | None, float], Opened]
) -> tuple[str, Opened]:
    """Returns the model that `tuned` was made from, and its name.

    `open_it` takes a model's name, an adapter's base, and an adapter's strength.
    """
    if adapter := tuned.source.adapter:
        with report.held_back():  # the base's notices came with the adapter's
            base = open_it(name, given, 0)
        return str(
            given or adapter.settings.get("base_model_name_or_path") or base.source.place
        ), base
    if given:
        return given, open_it(given, None, 1)
    for folder in map(RunFolder, tuned.source.nearby()[:2]):
        if (record := folder.record()) and record.options.model:
            if (base_of_run := of_a_run.base_of(folder, record)[1]) is None:
                raise ModelError(of_a_run.BASE_IS_GONE)
            return record.options.model, base_of_run
    raise SettingError(
        Message(
            "{} does not say which model it was tuned from. Give that first, as another --model.",
            name,
        ),
        "model",
    )


def of_a_saved_run(
    path: Path,
    device: str,
    precision: str,
    base: str | None = None,
    check_stop: Callable[[], None] = lambda: None,
    backend: str = "auto",
) -> Report:
    """Measures a run on its own texts, and saves the report in its folder."""
    folder = RunFolder(path)
    with file_faults():
        if not path.exists():
            raise ModelError(
                Message("There is no run in {}. For any other model, give --data.", path)
            )
        if folder.record() is None or not folder.data.is_dir():
            raise SettingError("Give --data, the texts to compare on.", "data")
        with folder.claimed():
            record = folder.record()
            if record and base:
                record.options = record.options.model_copy(update={"model": lasting_name(base)})
            if not (record and (begun := of_a_run.from_the_log(folder, record))):
                raise of_a_run.no_result(folder)
            whole = of_a_run.completed(
                begun, folder, record, device, precision, check_stop, thorough=True, backend=backend
            )
            stored.save(folder, whole)
    return whole


def exam_of(options: Options) -> Exam:
    """Reads `data` as the training text, and `eval_data` as held-out text."""
    with file_faults(), Selection(options) as selection:
        selection.find_speaker()
        selection.start_again()
        training, share = _some(selection, selection.training)
        held_out, _ = _some(selection, selection.held_out)
        for message in summary.short_form(selection):
            report.notice(message)
        if selection.measures_on_training:
            held_out = []
    if not (training or held_out):
        raise ModelError("These files contain no text to compare on. Give others.")
    return Exam(training, held_out, list(_prompts([*held_out, *training])), _GENERAL_TEXTS, share)


def compare(exam: Exam, names: tuple[str, str], base: Load, tuned: Load) -> Report:
    measured = Measurements(exam, base, tuned, lambda: None)
    return Report(
        base=names[0],
        model=names[1],
        learned=measured.learned(),
        forgot=measured.forgot(),
        copied=measured.copied() if exam.training else None,
        side_by_side=measured.side_by_side(),
        complete=True,
        thorough=True,
    )


def _some(selection: Selection, items: list[Item]) -> tuple[list[Text | Chat], float]:
    """Returns a seeded, even sample of the files' passages, and its share of them all."""
    readable = (item for item in items if item[0].format != Format.TOKEN_IDS)
    found = (p for item in readable for one in selection.documents(item) for p in _passages(one))
    kept, chance = list[Text | Chat](), random.Random(0)
    number = 0
    for number, passage in enumerate(found):
        if number < _MOST_PASSAGES:
            kept.append(passage)
        elif (place := chance.randrange(number + 1)) < _MOST_PASSAGES:
            kept[place] = passage
    chance.shuffle(kept)
    size = 0
    kept = [one for one in kept if (size := size + _size(one)) - _size(one) < _MOST_BYTES]
    return kept, len(kept) / (number + 1)


def _size(passage: Text | Chat) -> int:
    texts = [passage.text] if isinstance(passage, Text) else [t["content"] for t in passage.turns]
    return sum(len(text.encode()) for text in texts)


def _passages(document: Document) -> Iterator[Text | Chat]:
    if isinstance(document, Conversation):
        turns = [t | {"content": t["content"][:_PASSAGE_BYTES]} for t in for_the_template(document)]
        system = [turn for turn in turns[:1] if turn["role"] == "system"]
        for at, turn in enumerate(turns):
            earlier = turns[max(len(system), at - _EARLIER_TURNS) : at]
            asked = [n for n, one in enumerate(earlier) if one["role"] == "user"]
            if counts(turn) and turn["content"].strip() and asked:
                yield Chat([*system, *earlier[asked[0] :], turn])
        return
    for part in document:
        most = _PASSAGE_BYTES * len(part) // max(1, len(part.encode()))  # characters
        # A passage ends at a line break if it can, and else at a space.
        cuts = rf".{{1,{most}}}\Z|.{{{most // 2},{most}}}\n|.{{1,{most}}}(?=\s)|.{{1,{most}}}"
        found = re.findall(cuts, part, re.DOTALL) if part else []
        yield from (Text(text) for text in found if text.strip())


def _prompts(passages: list[Text | Chat]) -> Iterator[Prompt]:
    seen: list[Prompt] = []
    for passage in passages:
        prompt = passage.turns[:-1] if isinstance(passage, Chat) else opening_words(passage.text)
        if prompt not in seen and len(seen) < _PROMPTS:
            seen.append(prompt)
            yield prompt
