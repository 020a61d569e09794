"""Replay: the base model's own texts, trained on beside the data so that less is forgotten.

Before training, the base writes a pool of short texts. For each position it also draws several next
tokens, and the mean loss on those estimates the cross-entropy against its whole distribution. That
is far less noisy than the loss on the one token that it wrote, so a small pool can be reused.

The beginning of each text is only context. If it counted, the model would learn to answer any short
prompt as its base does, and would seldom write in the style of the data.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from mpu_compat.messages import Message

from ... import report
from ...engine import Model
from ...errors import ModelError
from ...generation.request import Sample
from ...settings import parse_settings
from ..data.samples import Batch
from ..storage.records import saved_by_a_newer_release

FORMAT = 1
_FILE = "replay.npz"
_LENGTH, _DRAWS = 128, 32  # tokens in a text, and next tokens drawn at each position
_UNCOUNTED_SHARE = 0.5  # of a text
_DATA_TOKENS_FOR_EACH = 8  # an update replays one token for this many of the data
_USES, _FEWEST_TEXTS, _MOST_TEXTS = 8, 8, 512  # each text is replayed about `_USES` times
_FIRST_SEED = 1 << 40  # the report measures on other texts, from low seeds
_UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "no_repeat_ngram_size": 0}


def own_samples(
    model: Model, count: int, length: int, seed: int, check_stop: Callable[[], None]
) -> list[Sample]:
    """Returns texts drawn from the model's unfiltered distribution, with no prompt."""
    lengths = {"min_new_tokens": length, "max_new_tokens": length}
    settings = parse_settings(_UNFILTERED | lengths | {"num_samples": count, "seed": seed})
    samples: dict[int, Sample] = {}
    for update in model.run(model.requests([""], settings)):
        check_stop()
        if update.error:
            raise update.error
        if update.sample:
            samples[update.index] = update.sample
    return [samples[index] for index in sorted(samples)]


def texts_in_an_update(data_tokens: int) -> int:
    return max(1, round(data_tokens / _DATA_TOKENS_FOR_EACH / _LENGTH))


@dataclass(frozen=True)
class Replay:
    inputs: Tensor  # [texts, length]
    targets: Tensor  # [texts, length, draws]

    @classmethod
    def made_by(
        cls, base: Model, replays: int, block_size: int, check_stop: Callable[[], None]
    ) -> Self:
        """Makes the pool for a run that will replay `replays` texts in all."""
        count = min(max(replays // _USES, _FEWEST_TEXTS), _MOST_TEXTS, replays)
        length = max(1, min(_LENGTH, block_size, base.context - 1))
        random, inputs, targets = torch.Generator().manual_seed(0), list[list[int]](), []
        while len(inputs) < count:
            report.progress(report.Stage.PREPARING_REPLAY, len(inputs), count)
            some = min(16, count - len(inputs))
            for sample in own_samples(base, some, length, _FIRST_SEED + len(inputs), check_stop):
                # Like a block of the data, a text lacks the token that stands for an empty prompt.
                ids = (base.encode("") + sample.ids)[:length]
                cumulative = base.logits(ids).softmax(-1).cumsum(-1)
                offsets = torch.rand(length, 1, generator=random)  # stratified draws vary less
                points = (torch.arange(_DRAWS) + offsets) / _DRAWS * cumulative[:, -1:]
                targets.append(torch.searchsorted(cumulative, points).clamp(max=base.vocab - 1))
                inputs.append(ids)
        report.progress(report.Stage.PREPARING_REPLAY, count, count)
        return cls(torch.tensor(inputs), torch.stack(targets))

    def save(self, folder: Path) -> None:
        inputs, targets = self.inputs.int().numpy(), self.targets.int().numpy()
        np.savez(folder / _FILE, format=FORMAT, inputs=inputs, targets=targets)

    @classmethod
    def open(cls, folder: Path) -> Self:
        try:
            with (folder / _FILE).open("rb") as file, np.load(file, allow_pickle=False) as stored:
                if stored["format"] > FORMAT:
                    raise saved_by_a_newer_release(folder / _FILE)
                return cls(*(torch.from_numpy(stored[key]).long() for key in ("inputs", "targets")))
        except (BadZipFile, EOFError, KeyError, ValueError):
            raise ModelError(
                Message("{} is damaged. Copy it again, or begin a new run.", folder / _FILE)
            ) from None

    @property
    def counted(self) -> int:
        """How many tokens at the end of each text count in the loss."""
        return math.ceil(self.inputs.shape[1] * (1 - _UNCOUNTED_SHARE))

    def batches(
        self, step: int, texts: int, most_tokens: int, device: torch.device
    ) -> Iterator[Batch]:
        """Yields a step's texts in micro-batches of at most `most_tokens` tokens, or of one row."""
        chosen = torch.arange(step * texts, (step + 1) * texts) % len(self.inputs)
        for rows in chosen.split(max(1, most_tokens // self.inputs.shape[1])):
            inputs = self.inputs[rows].to(device)
            real = torch.zeros_like(inputs, dtype=torch.bool)
            real[:, -self.counted :] = True
            yield Batch(inputs, self.targets[rows].to(device), real)
