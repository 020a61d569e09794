"""Chooses the hyperparameters that the options leave open, from the model and the data."""

import math
import random
import statistics
from dataclasses import dataclass

from ...checkpoints.record import Checkpoint
from ..data.samples import Samples, targets_in
from ..options import Method, Options, in_steps

_UPDATES_IN_AN_EPOCH = 200  # the target for the batch size, within the limits below
_LEAST_UPDATE, _LARGEST_UPDATE = 512, 1 << 15  # tokens
_LARGE_CORPUS = 20_000_000  # tokens, for which one epoch is enough
_GPT2_WIDTH = 768  # the learning rates below are for this width; wider models get lower ones
_FULL_RATE, _LORA_RATE, _NEW_MODEL_RATE, _HIGHEST_RATE = 1e-4, 1e-3, 6e-4, 2e-3
_PATIENCE = 3
_REPLAY = 0.1  # more keeps the model from taking on the style of the data
# Adam's steps do not depend on the size of the weights, so small weights need a lower rate.
_RATE_FOR_SCALE, _MATRICES_MEASURED = 0.01, 24


@dataclass(frozen=True)
class Recipe:
    """A run's hyperparameters. Intervals are in steps, and 0 means never."""

    batch_size: int
    steps_per_epoch: int
    steps: int
    learning_rate: float
    warmup_steps: int
    patience: int
    log_every: int
    eval_every: int
    sample_every: int
    save_every: int
    replay: float = 0  # the weight of the base's own texts in the loss


def _batch_size(samples: Samples, options: Options) -> int:
    count, tokens = len(samples.training), targets_in(samples.training)
    wanted = min(max(tokens // _UPDATES_IN_AN_EPOCH, _LEAST_UPDATE), _LARGEST_UPDATE)
    return min(options.batch_size or max(1, min(round(wanted * count / tokens), count // 8)), count)


def weight_scale(checkpoint: Checkpoint) -> float:
    """Returns the median root mean square of some of the blocks' matrices."""
    named, vocab = checkpoint.weights.items(), checkpoint.config.vocab
    matrices = [
        w for _, w in named if len(w.shape) == 2 and vocab not in w.shape and 1 not in w.shape
    ]
    some = random.Random(0).sample(matrices, min(len(matrices), _MATRICES_MEASURED))
    scales = [weight.read()[:256].float().square().mean().sqrt().item() for weight in some]
    return statistics.median(scales or [0])


def choose_recipe(
    samples: Samples, method: Method, width: int, options: Options, scale: float | None = None
) -> Recipe:
    """`scale` is the model's `weight_scale`, given if the defaults against forgetting apply."""
    size = _batch_size(samples, options)
    per_epoch = -(-len(samples.training) // size)
    limits = [options.max_steps, options.epochs and math.ceil(round(options.epochs * per_epoch, 6))]
    given = [max(1, int(limit)) for limit in limits if limit is not None]
    steps = min(given, default=_epochs(samples, per_epoch, options) * per_epoch)
    warmup = min(steps // 10, 1000) if options.from_scratch else min(steps // 20, 100)
    eval_every = in_steps(options.eval_every, per_epoch, min(-(-steps // 10), 500))
    return Recipe(
        batch_size=size,
        steps_per_epoch=per_epoch,
        steps=steps,
        learning_rate=_rate(method, width, options, scale),
        warmup_steps=warmup if options.warmup_steps is None else options.warmup_steps,
        patience=(0 if given else _PATIENCE) if options.patience is None else options.patience,
        log_every=in_steps(options.log_every, per_epoch, min(-(-steps // 50), 50)),
        eval_every=eval_every,
        sample_every=in_steps(options.sample_every, per_epoch, eval_every),
        save_every=in_steps(options.save_every, per_epoch, min(-(-steps // 10), 500)),
        replay=_replay(samples, options, is_default=scale is not None),
    )


def _replay(samples: Samples, options: Options, is_default: bool) -> float:
    """With lines or conversations, a model is meant to stop writing general text."""
    if options.replay is not None:
        return options.replay
    is_running_text = not (options.line_by_line or len(samples.corpus.chats))
    return _REPLAY if is_default and is_running_text else 0


def _epochs(samples: Samples, per_epoch: int, options: Options) -> int:
    """Returns the default number of epochs, which is higher for little data to get enough steps."""
    if targets_in(samples.training) > _LARGE_CORPUS:
        return 1
    updates, most = (2000, 50) if options.from_scratch else (200, 20)
    return min(max(3, -(-updates // per_epoch)), most)


def _rate(method: Method, width: int, options: Options, scale: float | None) -> float:
    if options.learning_rate is not None:
        return options.learning_rate
    narrowness = _GPT2_WIDTH / (width or _GPT2_WIDTH)
    if options.from_scratch:
        rate = _NEW_MODEL_RATE * narrowness
    else:
        rate = _FULL_RATE * narrowness if method == "full" else _LORA_RATE * math.sqrt(narrowness)
    if scale and math.isfinite(scale):
        rate = min(rate, _RATE_FOR_SCALE * scale)
    return float(f"{min(rate, _HIGHEST_RATE):.1e}")
