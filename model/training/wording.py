"""Builds a training run's messages, its warnings and its start event."""

from pathlib import Path

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError, NotFinite, OutOfMemory, reason_of, some
from ..files.faults import may_be_held
from .data.corpus import Corpus
from .learners.learner import Learner, untrained_rows
from .learners.origin import Origin
from .options import Options
from .planning.placement import Plan
from .storage.journal import Event


def duration(seconds: float) -> str:
    if seconds < 60:
        return Message("less than a minute")
    if (minutes := round(seconds / 60)) <= 100:
        return Message("about {:minute|minutes}", minutes)
    if (hours := round(seconds / 3600)) <= 48:
        return Message("about {:hour|hours}", hours)
    return Message("about {:day|days}", round(seconds / 86400))


def start_event(origin: Origin, planned: Plan, learner: Learner, options: Options) -> Event:
    layout, samples, recipe = planned.layout, planned.samples, planned.recipe
    return {
        "model": options.model or origin.checkpoint.layout,
        "method": layout.method,
        "trained_weights": sum(weight.numel() for weight in learner.weights().values()),
        "device": str(layout.device),
        "precision": layout.format.name,
        "arithmetic": str(layout.arithmetic).removeprefix("torch."),
        "tokens": samples.targets(samples.training),
        "held_out_tokens": samples.targets(samples.held_out),
        "samples": len(samples.training),
        "chats": bool(len(samples.corpus.chats)),
        "block_size": layout.block_size,
        "epochs": recipe.steps / recipe.steps_per_epoch,
        "micro_batch_size": layout.rows,
        "checkpointing": layout.checkpointing,
        "memory": planned.memory,
        "steps": recipe.steps,
        "batch_size": recipe.batch_size,
        "peak_learning_rate": recipe.learning_rate,
        "warmup_steps": recipe.warmup_steps,
        "replay": recipe.replay,
    }


def plan(start: Event, step: int) -> Message:
    method = Message("all {:,} weights", start["trained_weights"])
    if start["method"] == "lora":
        method = Message(
            "a LoRA of {:,} weights (the base model stays frozen, in {})",
            start["trained_weights"],
            start["precision"],
        )
    held = Message(
        "{:,} more tokens are held out (set aside) to test the model", start["held_out_tokens"]
    )
    if not start["held_out_tokens"]:
        held = Message("none are held out, so the result is the last model")
    savings = Message(" and gradient checkpointing") if start["checkpointing"] else ""
    return Message(
        "Training {}, on {} in {}.\n  Data:   {:,} tokens in {:,} samples of up to {}; {}\n  "
        "Steps:  {:,} with a batch size of {} ({:.3g} epochs), at a learning rate of {:g}{}\n  "
        "Memory: about {:.1f} GiB, with a micro-batch size of {}{}{}",
        method,
        start["device"],
        start["arithmetic"],
        start["tokens"],
        start["samples"],
        start["block_size"],
        held,
        start["steps"],
        start["batch_size"],
        start["epochs"],
        start["peak_learning_rate"],
        Message(", with a replay of {:g}", start["replay"]) if start["replay"] else "",
        start["memory"] / 2**30,
        start["micro_batch_size"],
        savings,
        Message("\n  Resuming from step {}.", step) if step else "",
    )


def worsening(best_step: int, still_learning: bool, has_gained: bool) -> Message:
    if not has_gained:
        return Message(
            "The model is getting worse on the held-out text, and has not improved since training "
            "began. A lower --learning-rate would help, or more text."
        )
    if still_learning:
        return Message(
            "The model has started to overfit: since step {} its training loss falls and "
            "its held-out loss rises. The best model is kept. More text would help.",
            best_step,
        )
    return Message(
        "Both losses have risen since step {}. The best model is kept. A lower "
        "--learning-rate would help.",
        best_step,
    )


def failure(
    error: NotFinite | OutOfMemory | OSError, output: Path, saved: int | None
) -> ModelError:
    left = (
        Message("The last good save is checkpoint-{}.", saved)
        if saved
        else Message("Nothing was saved yet.")
    )
    if isinstance(error, NotFinite):
        return NotFinite(
            Message("{} {} Continue with --resume and a lower --learning-rate.", error, left)
        )
    if isinstance(error, OutOfMemory):
        return OutOfMemory(Message("{} {} Continue with --resume.", error, left))
    step = Message("Make room on its disk, and continue with --resume.")
    if may_be_held(error):
        step = Message("Close any program that has its files open, and continue with --resume.")
    return ModelError(
        Message("Cannot write to {}: {}. {} {}", output, reason_of(error), left, step)
    )


def warn_of_long_lines(corpus: Corpus, block_size: int) -> None:
    if count := corpus.longer_than(block_size):
        report.notice(
            Message(
                "{:line or row is|lines or rows are} longer than the block of {} tokens, and cut "
                "into several samples.",
                count,
                block_size,
            )
        )


def warn_of_lora_limits(origin: Origin, learner: Learner, corpus: Corpus) -> None:
    frozen = [] if origin.fairseq else untrained_rows(learner.embedding())
    if used := corpus.holds(frozen):
        tokens = some(origin.tokenizer.decode([token]) for token in used)
        report.notice(
            Message(
                "The texts contain tokens that the model has never learned ({}). A LoRA trains "
                "them only if you give them as --special-tokens.",
                tokens,
            )
        )
    if learner.writes_adapter and origin.opened and origin.opened.source.adapter:
        report.notice(
            "The model has an adapter already, which is merged into the new adapter's base. Keep "
            "the result's base folder with it. On the original model, the new adapter lacks the "
            "earlier training."
        )
