"""The report on a training run, from its log, its corpus, its base and its saved result."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mpu_compat.messages import Message

from ... import report
from ...engine import Model
from ...errors import ModelError
from ...loading.assemble import Opened, load_opened, open_model
from ..checkpointing import reopening
from ..data.corpus import Corpus
from ..data.samples import Samples, Spans
from ..learners.for_chat import chat_format_in
from ..learners.origin import Origin
from ..steps import previews
from ..storage.journal import read_events
from ..storage.records import Record
from ..storage.run_folder import RunFolder
from . import verdict
from .findings import NEGLIGIBLE, Learned, Report, Training
from .measuring import GENERAL_LENGTH, Exam, Measurements, Prompt
from .passages import Tokens

_PROMPTS = 3
BASE_IS_GONE = Message("The run's base has changed or is gone. If it has moved, give it as --base.")
# The report reads one token for this many that were trained on, which keeps it under a tenth of
# the run's time. A model so small that reading is nearly free reads more.
_TRAINED_FOR_EACH_READ, _TRAINED_FOR_EACH_GENERAL = 30, 150
_FREE_WORK = 20_000_000_000  # tokens times parameters
_MOST_READ, _THOROUGHLY_READ, _SHORTEST_PASSAGE = 1 << 14, 1 << 16, 128  # tokens
_FEWEST_GENERAL, _MOST_GENERAL = 4, 32  # texts


def from_the_log(folder: RunFolder, record: Record) -> Report | None:
    """Returns the part of the report that takes no work, or None if there is no result yet."""
    events, result, options = read_events(folder.path), record.result, record.options
    starts, evaluations = ([e for e in events if e.get("event") == k] for k in ("start", "eval"))
    if not (result and starts):
        return None
    learned = Learned(tokens=(tokens := starts[-1]["held_out_tokens"]))
    if evaluations and evaluations[0]["step"] == 0 and result.eval_loss is not None:
        margin = verdict.margin_of([], [], tokens) if result.margin is None else result.margin
        losses = evaluations[0]["eval_loss"], result.eval_loss
        learned = verdict.judged(*losses, margin, tokens, not record.measures_on_training)
        if record.measures_on_training and learned.verdict == "better":
            learned.verdict = "unmeasured"
    training = Training(
        method=options.method,
        adapter="adapter_config.json" in record.result_files,
        learning_rate=starts[-1]["peak_learning_rate"],
        replay=options.replay or 0,
        tokens=starts[-1]["tokens"],
        steps=max(result.step, events[-1]["step"]),
        best_step=result.step,
        was_improving=all(
            e["eval_loss"] <= (result.eval_loss or 0) + NEGLIGIBLE for e in evaluations[-1:]
        ),
        conversations=starts[-1].get("chats", False),
        base_strength=options.adapter_strength,
    )
    return Report(base=options.model, model=folder.path.name, learned=learned, training=training)


def completed(
    begun: Report,
    folder: RunFolder,
    record: Record,
    device: str,
    precision: str,
    check_stop: Callable[[], None],
    thorough: bool = False,
    backend: str = "auto",
) -> Report:
    """Adds what needs the models themselves. `thorough` lifts the limit on its time."""
    options, run = record.options, begun.training
    assert run and options.block_size and options.batch_size
    with report.held_back():
        origin, base = base_of(folder, record)
        if base is None and not options.from_scratch and (thorough or run.adapter):
            raise ModelError(BASE_IS_GONE)  # a report without it would replace a better one
        # An adapter's config still names the place where its base was when the run began.
        has_moved = run.adapter and base and not folder.base()
        result = open_model(
            folder.path, None, None, base.source.place if base and has_moved else None
        )
    if base is None and not options.from_scratch:
        report.notice("The run's base has changed or is gone, so the report does without it.")
    samples = Samples.of(Corpus.open(folder.data), options.block_size, options)
    per_step = run.tokens * options.batch_size / len(samples.training)
    trained = round(run.steps * per_step)
    free = _FREE_WORK // result.checkpoint.parameters
    to_read = min(max(trained // _TRAINED_FOR_EACH_READ, free), _MOST_READ)
    general = trained // _TRAINED_FOR_EACH_GENERAL // GENERAL_LENGTH
    if thorough:
        to_read, general = _THOROUGHLY_READ, _MOST_GENERAL
    passages = _passages(samples, samples.training, to_read)
    exam = Exam(
        passages,
        [] if record.measures_on_training else _passages(samples, samples.held_out, to_read // 4),
        _prompts(
            samples,
            folder,
            origin or Origin(result.checkpoint, result.vocabulary.tokenizer),
            record,
        ),
        min(max(general, _FEWEST_GENERAL), _MOST_GENERAL),
        sum(sum(passage.counted[1:]) for passage in passages) / run.tokens,
        options.seed,
    )

    def load(opened: Opened) -> Model:
        with report.held_back():
            return load_opened(opened, "", device, precision, backend)

    measured = Measurements(
        exam, partial(load, base) if base else None, partial(load, result), check_stop
    )
    rest = {
        "forgot": measured.forgot(),
        "copied": measured.copied(),
        "side_by_side": measured.side_by_side(),
        "complete": True,
        "thorough": thorough,
    }
    return begun.model_copy(update=rest)


def base_of(folder: RunFolder, record: Record) -> tuple[Origin | None, Opened | None]:
    if record.options.from_scratch:
        return None, None
    try:
        origin, is_copy = reopening.reopen_origin(folder, record, named_anew=False)
    except ModelError:
        return None, None
    # The copy that a full fine-tune goes on from has been trained.
    return origin, None if is_copy and record.options.method == "full" else origin.opened


def _passages(samples: Samples, spans: Spans, tokens: int) -> list[Tokens]:
    """Returns the beginnings of samples from all over `spans`, with about `tokens` in all.

    A model knows a text best at the positions where it was trained on it.
    """
    longest, chats = max(_SHORTEST_PASSAGE, tokens // max(1, len(spans))), samples.corpus.chats
    if tokens >= (spans[:, 1] - spans[:, 0]).sum():
        longest = tokens
    passages = []
    for start, end in np.random.default_rng(0).permutation(spans).tolist():
        mask = chats.mask(start, end).tolist() if chats.holds(start) else [True] * (end - start)
        end = min(end, start + mask.index(True) + longest)
        passages.append(Tokens(samples.corpus.read(start, end).tolist(), mask[: end - start]))
        if (tokens := tokens - (end - start)) <= 0:
            break
    return passages


def _prompts(samples: Samples, folder: RunFolder, origin: Origin, record: Record) -> list[Prompt]:
    chat = chat_format_in(folder.data / "tokenizer", origin)
    return previews.prompts(samples, origin.tokenizer, chat, record.options, _PROMPTS)


def no_result(folder: RunFolder) -> ModelError:
    return ModelError(Message("The run in {} has no result yet. Resume it first.", folder.path))
