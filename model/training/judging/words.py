"""A report in plain words. It needs no torch."""

from collections.abc import Iterator

from mpu_compat.messages import Message

from ...perplexity import perplexity_of
from .findings import NEGLIGIBLE, Copied, Forgot, Learned, Report, Training

FEWEST_WORDS = 7  # in a copy; shorter stretches are mostly set phrases
_MUCH_FORGOTTEN = 0.3  # nats per token
_ENOUGH_WORDS = 2000  # of data, so that its held-out part can show a difference
_ENOUGH_HELD_OUT = 100  # tokens, which is about what those words give


def _perplexity(loss: float) -> str:
    value = perplexity_of(loss)
    return Message("{:.1f}", value) if value < 1e6 else Message("{:.1e}", value)


def headline(report: Report) -> str:
    verdict = report.learned.verdict
    if verdict == "better" and report.base is None:
        return Message("The new model has learned from the text.")
    return {
        "better": Message("The result is better than its base."),
        "same": Message("The result is the same as its base."),
        "worse": Message("The result is worse than its base."),
        "unmeasured": Message("Whether the result is better than its base cannot be measured."),
    }[verdict]


def _learned(learned: Learned) -> str:
    if learned.loss is None and learned.tokens:
        return Message("The run ended before its first evaluation.")
    if learned.base_loss is None or learned.loss is None:
        return Message("No text was held out to measure on.")
    return Message(
        "On {:token|tokens} of {}, the loss went from {:.3f} to {:.3f}, and the perplexity from "
        "{} to {}. A change of up to {:.3f} in the loss could be chance.",
        learned.tokens,
        Message("held-out text") if learned.held_out else Message("the given text"),
        learned.base_loss,
        learned.loss,
        _perplexity(learned.base_loss),
        _perplexity(learned.loss),
        learned.margin,
    )


def _forgot(forgot: Forgot) -> str:
    rise = forgot.loss - forgot.base_loss
    amount = (
        Message("It forgot a lot.") if rise > _MUCH_FORGOTTEN else Message("It forgot a little.")
    )
    if rise <= max(forgot.margin, NEGLIGIBLE):
        amount = Message("No forgetting was found.")
    return Message(
        "{} On general text that the base itself wrote, the perplexity went from {} to {}.",
        amount,
        _perplexity(forgot.base_loss),
        _perplexity(forgot.loss),
    )


def _copied(copied: Copied, has_base: bool) -> str:
    training, held_out = copied.training, copied.held_out
    finding = Message("No memorised text was found.")
    if copied.flagged:
        finding = Message("It repeats its training text.")
    elif training.by_model:
        finding = Message("It repeats some of the text, which its base knew already.")
    said = Message(
        "{} It reproduces at least {} words in a row, or a whole line, in {} of {:training "
        "passage|training passages}.",
        finding,
        FEWEST_WORDS,
        training.by_model,
        training.passages,
    )
    if has_base:
        said = Message("{} The base does so in {}.", said, training.by_base)
    if copied.share < 0.995:
        said = Message("{} These passages are {:.2g}% of the text.", said, 100 * copied.share)
    if held_out.passages:
        said = Message(
            "{} In held-out passages, it does so in {} of {}.",
            said,
            held_out.by_model,
            held_out.passages,
        )
    return said


def findings(report: Report) -> list[tuple[str, str]]:
    """Returns a label and a few sentences for each part. They quote none of the user's text."""
    rows: list[tuple[str, str]] = [(Message("Learned"), _learned(report.learned))]
    if report.forgot:
        rows.append((Message("Forgot"), _forgot(report.forgot)))
    if report.copied:
        has_base = any(pair.before is not None for pair in report.side_by_side)
        rows.append((Message("Copied"), _copied(report.copied, has_base)))
    return rows


def _after_a_run(learned: Learned, run: Training) -> str:
    if learned.verdict == "worse":
        return Message(
            "The learning rate was probably too high: begin a new run with --learning-rate {:g}. "
            "If that is worse too, the text is too short, or unlike its held-out part.",
            run.learning_rate / 10,
        )
    if learned.verdict == "same":
        return Message(
            "Training made no clear difference. Raise --learning-rate from {:g}, or train for "
            "longer. If that does not help, the model already knew this kind of text.",
            run.learning_rate,
        )
    if learned.loss is None and learned.tokens:
        return Message("Resume the run.")
    if learned.verdict == "unmeasured" and learned.held_out and learned.tokens >= _ENOUGH_HELD_OUT:
        return Message(
            "There is too little held-out text to tell whether the model has improved. Add more "
            "text."
        )
    if learned.verdict == "unmeasured" and run.conversations and learned.held_out:
        return Message("Only whole conversations are held out. To measure it, give more of them.")
    if learned.verdict == "unmeasured":
        return Message(
            "To measure it, train on {:,} words or more with a part held out, or give other "
            "texts as --eval-data.",
            _ENOUGH_WORDS,
        )
    if not run.was_improving:
        return Message(
            "The held-out loss was lowest at step {}, so more text would help more than more "
            "steps.",
            run.best_step,
        )
    return Message("The held-out loss had not begun to rise, so training further may help.")


def advice(report: Report) -> Iterator[str]:
    run, forgot = report.training, report.forgot
    if run:
        yield _after_a_run(report.learned, run)
        if run.replay and report.learned.verdict in ("worse", "same"):
            yield Message(
                "Setting the learning rate yourself turns off replay, which reduces forgetting. "
                "To keep it, give --replay {:g}.",
                run.replay,
            )
    elif not report.learned.held_out:
        yield Message(
            "A model predicts the text that it was trained on well in any case. For a fair "
            "verdict, give other texts of the same kind as --eval-data."
        )
    elif report.learned.verdict == "unmeasured":
        yield Message("Give more text to measure on.")
    if report.copied and report.copied.flagged:
        yield Message(
            "Anyone who has this model can get parts of the text out of it, so do not share it if "
            "the text is private. Fewer epochs and fewer repeated passages make it copy less."
        )
    elif report.copied and report.copied.training.by_model:
        yield Message(
            "If the base was itself tuned on private text, this model can repeat that too."
        )
    has_forgotten = forgot and forgot.loss - forgot.base_loss > _MUCH_FORGOTTEN
    if run and has_forgotten and report.learned.verdict != "worse":
        if run.adapter:
            yield Message(
                "To keep more of what the base knew, load it with --adapter-strength 0.5."
            )
        else:
            yield Message(
                "To keep more of what the base knew, lower --learning-rate or raise --replay."
            )
