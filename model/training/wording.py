"""What a run says of itself."""

from pathlib import Path

from ..errors import ModelError, NotFinite, OutOfMemory
from ..files.faults import may_be_held
from .data.samples import targets_in
from .learners.learner import Learner
from .learners.origin import Origin
from .options import Options
from .planning.placement import Plan
from .storage.journal import Event


def duration(seconds: float) -> str:
    if seconds < 60:
        return "less than a minute"
    for unit, length, most in (("minute", 60, 100), ("hour", 3600, 48)):
        if (count := round(seconds / length)) <= most:
            return f"about {count} {unit}{'s' * (count > 1)}"
    return f"about {round(seconds / 86400)} days"


def start_event(origin: Origin, planned: Plan, learner: Learner, options: Options) -> Event:
    layout, samples, recipe = planned.layout, planned.samples, planned.recipe
    return {
        "model": options.model or origin.checkpoint.layout,
        "method": layout.method,
        "trained_weights": sum(weight.numel() for weight in learner.weights().values()),
        "device": str(layout.device),
        "precision": layout.format.name,
        "arithmetic": str(layout.arithmetic).removeprefix("torch."),
        "tokens": targets_in(samples.training),
        "held_out_tokens": targets_in(samples.held_out),
        "samples": len(samples.training),
        "block_size": layout.block_size,
        "epochs": recipe.steps / recipe.steps_per_epoch,
        "micro_batch_size": layout.rows,
        "checkpointing": layout.checkpointing,
        "memory": planned.memory,
        "steps": recipe.steps,
        "batch_size": recipe.batch_size,
        "peak_learning_rate": recipe.learning_rate,
        "warmup_steps": recipe.warmup_steps,
    }


def plan(start: Event, step: int) -> str:
    method = f"all {start['trained_weights']:,} weights"
    if start["method"] == "lora":
        method = (
            f"a LoRA of {start['trained_weights']:,} weights over frozen {start['precision']} ones"
        )
    held = f"{start['held_out_tokens']:,} are held out to choose the best model"
    if not start["held_out_tokens"]:
        held = "none are held out, so the result is the last model"
    savings = ", with checkpointing" if start["checkpointing"] else ""
    return (
        f"Training {method}, on {start['device']} in {start['arithmetic']}.\n"
        f"  Data:   {start['tokens']:,} tokens in {start['samples']:,} samples of up to "
        f"{start['block_size']}; {held}\n"
        f"  Steps:  {start['steps']:,} with a batch of {start['batch_size']} "
        f"({start['epochs']:.3g} epochs), at a learning rate of {start['peak_learning_rate']:g}\n"
        f"  Memory: about {start['memory'] / 2**30:.1f} GiB, for {start['micro_batch_size']} "
        f"at a time{savings}" + f"\n  Going on from step {step}." * (step > 0)
    )


def worsening(best_step: int, still_learning: bool) -> str:
    if still_learning:
        return (
            f"The model has started to overfit: since step {best_step} its training loss falls and "
            "its held-out loss rises. The best model is kept. More text would help."
        )
    return (
        f"Both losses have risen since step {best_step}. The best model is kept. "
        "A lower --learning-rate would help."
    )


def failure(
    error: NotFinite | OutOfMemory | OSError, output: Path, saved: int | None
) -> ModelError:
    left = f"The last good save is checkpoint-{saved}." if saved else "Nothing was saved yet."
    if isinstance(error, NotFinite):
        return NotFinite(f"{error} {left} Go on with --resume and a lower --learning-rate.")
    if isinstance(error, OutOfMemory):
        return OutOfMemory(f"{error} {left} Go on with --resume.")
    step = "Make room on its disk, and go on with --resume."
    if may_be_held(error):
        step = "Close any program that has its files open, and go on with --resume."
    return ModelError(f"Cannot write to {output}: {error.strerror or error}. {left} {step}")
