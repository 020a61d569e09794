"""Chooses the fastest method and layout that the options allow and that fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import psutil
import torch

from mpu_compat.messages import Message

from ...checkpoints.record import Checkpoint
from ...errors import ModelError, SettingError
from ...loading.placement import CPU, Gpu, arithmetic_for
from ...machine.memory import free_memory
from ...networks.config import RECURRENT_CONTEXT, ConvConfig
from ...networks.formats import BF16, FORMATS, FP16, FP32, INT4, INT8, WeightFormat
from ..data.corpus import Corpus
from ..data.samples import Samples
from ..options import Method, Options
from .memory import Layout, estimate
from .recipe import Recipe, choose_recipe, weight_scale

_LONGEST_DEFAULT_BLOCK, _RECURRENT_BLOCK, _SHORTEST_BLOCK = 2048, 512, 128
_TOKENS_IN_A_PASS = {"cpu": 1024, "cuda": 8192}  # more would be no faster
_SMALL_MODEL = 20_000_000  # parameters; below this, a LoRA would save next to nothing
_WEIGHTS_PER_TOKEN = 50  # with more parameters per training token, a LoRA does nearly as well
_USABLE = 0.95  # of free memory
_FOR_SPEED = 0.8  # of the budget, for larger micro-batches: speed is not worth a VRAM spill


@dataclass(frozen=True)
class Work:
    """What is known of the data."""

    tokens: int
    longest: int  # an upper bound on a sample's length, in tokens
    batch_size: int | None = None


@dataclass(frozen=True)
class Planner:
    checkpoint: Checkpoint
    options: Options
    gpu: Gpu | None
    work: Work

    @cached_property
    def _held(self) -> int:
        """The memory that this process already uses.

        On the CPU, estimates include it, so that they match a task manager's figure.
        """
        return 0 if self.gpu else psutil.Process().memory_info().rss

    @cached_property
    def budget(self) -> float:
        free = self._held + _USABLE * (self.gpu.free if self.gpu else free_memory())
        return min(free, self.options.max_memory * 2**30) if self.options.max_memory else free

    def need(self, layout: Layout) -> int:
        accumulates = self.work.batch_size is None or layout.rows < self.work.batch_size
        length = min(layout.block_size, self.work.longest)
        return self._held + estimate(self.checkpoint, layout, self.options, length, accumulates)

    def choose(self) -> Layout:
        if layout := self._first_that_fits():
            return layout
        least = min(map(self.need, self._layouts()))
        what = {"full": Message("Training every weight"), "lora": Message("A LoRA")}.get(
            self.options.method, Message("This run")
        )
        where = Message("VRAM") if self.gpu else Message("RAM")
        raise ModelError(
            Message(
                "{} needs about {:.1f} GiB, but only {:.1f} GiB of {} is available. {}",
                what,
                least / 2**30,
                self.budget / 2**30,
                where,
                self._advice(),
            )
        )

    def _first_that_fits(self) -> Layout | None:
        for layout in self._layouts():
            optional_rows = layout.rows > 1 and not self.options.micro_batch_size
            if self.need(layout) <= self.budget * (_FOR_SPEED if optional_rows else 1):
                return layout
        return None

    def _advice(self) -> str:
        options, offers = self.options, {}
        freed = {"checkpointing": "auto", "micro_batch_size": None}
        changes = [freed, freed | {"block_size": None}]
        if not options.from_scratch:
            lora = freed | {"method": "lora", "precision": "auto"}
            changes += [lora, lora | {"block_size": None}]
        for change in changes:
            other = replace(self, options=options.model_copy(update=change))
            if (layout := other._first_that_fits()) and layout.method not in offers:
                offers[layout.method] = (
                    f"{_as_flags(layout)} ({other.need(layout) / 2**30:.1f} GiB)"
                )
        if offers:
            return Message("These options would fit: {}.", "; or ".join(offers.values()))
        on_cpu = replace(self, gpu=None)._first_that_fits() if self.gpu else None
        if on_cpu:
            return Message(
                "Close other programs, take a smaller model, or give --device cpu, "
                "which is far slower."
            )
        return Message("Close other programs, or take a smaller model.")

    def _layouts(self) -> Iterator[Layout]:
        """Yields the candidate layouts in order of preference."""
        device = self.gpu.device if self.gpu else CPU
        ways = {"auto": (False, True), "on": (True,), "off": (False,)}[self.options.checkpointing]
        for block in self.block_sizes():
            for method in self._methods():
                for format, arithmetic in self._types(method):
                    for checkpointing in ways:
                        for rows in self._rows(block, device):
                            yield Layout(
                                device, method, format, arithmetic, block, rows, checkpointing
                            )

    def block_sizes(self) -> list[int]:
        context, given = self.checkpoint.config.context, self.options.block_size
        if given and given > context:
            raise SettingError(
                Message(
                    "--block-size is {}, more than the model's context. Give {} at most.",
                    given,
                    context,
                ),
                "block_size",
            )
        usual = _RECURRENT_BLOCK if context == RECURRENT_CONTEXT else context
        sizes = [given or min(usual, _LONGEST_DEFAULT_BLOCK)]
        fixed = given or self.options.from_scratch == "gpt"  # it is built with that context
        while not fixed and sizes[-1] >= 2 * _SHORTEST_BLOCK:
            sizes.append(sizes[-1] // 2)
        return sizes

    def _methods(self) -> list[Method]:
        options, weights = self.options, self.checkpoint.parameters
        quantised = options.precision in (INT8.name, INT4.name)
        if options.from_scratch and options.method == "lora":
            raise SettingError(
                "A LoRA needs a trained model, and this one is new. Leave out --method.", "method"
            )
        if options.from_scratch or options.method == "full":
            if quantised:
                raise SettingError(
                    Message(
                        "Weights in {} cannot be trained themselves. Leave out --precision, "
                        "or use --method lora on a trained model.",
                        options.precision,
                    ),
                    "precision",
                )
            return ["full"]
        worth_all = weights < max(_SMALL_MODEL, _WEIGHTS_PER_TOKEN * self.work.tokens)
        tuned_lora = options.model_fields_set & {"lora_rank", "lora_alpha"}
        automatic = options.method == "auto" and not (quantised or tuned_lora)
        return ["full", "lora"] if automatic and worth_all else ["lora"]

    def _types(self, method: Method) -> list[tuple[WeightFormat, torch.dtype]]:
        """Returns the candidate pairs of weight format and compute dtype, best first."""
        half = BF16 if self.checkpoint.dtype == torch.bfloat16 else FP16
        if self.options.precision != "auto":
            formats = [FORMATS[self.options.precision]]
        elif self._arithmetic(half, half) == torch.float32:
            formats = [FP32, half, INT8, INT4]
        else:
            formats = [half, INT8, INT4]
        if method == "full":
            return [(FP32, self._arithmetic(formats[0], half))]
        if isinstance(self.checkpoint.config, ConvConfig):  # it has no quantised form
            formats = list(dict.fromkeys(format if format.dtype else half for format in formats))
        return [(format, self._arithmetic(format, half)) for format in formats]

    def _arithmetic(self, format: WeightFormat, half: WeightFormat) -> torch.dtype:
        format = format if format.dtype else half
        if format == BF16 and self.gpu and self.gpu.capability < (8, 0):
            format = FP16  # if it overflows, the run goes on in float32
        return arithmetic_for(format, self.gpu)

    def _rows(self, block: int, device: torch.device) -> list[int]:
        given = self.options.micro_batch_size
        most = given or max(1, _TOKENS_IN_A_PASS[device.type] // min(block, self.work.longest))
        counts = [min(most, self.work.batch_size or most)]
        while not given and counts[-1] > 1:
            counts.append(counts[-1] // 2)
        return counts


@dataclass(frozen=True)
class Plan:
    layout: Layout
    memory: int  # bytes, by the estimate
    samples: Samples
    recipe: Recipe


def plan(checkpoint: Checkpoint, corpus: Corpus, gpu: Gpu | None, options: Options) -> Plan:
    """Plans a run.

    Memory decides the block size, which decides the samples and then the batch size. The batch size
    in turn limits the micro-batch size.
    """
    work = Work(corpus.training_tokens, corpus.longest(options.line_by_line), options.batch_size)
    layout = Planner(checkpoint, options, gpu, work).choose()
    samples = Samples.of(corpus, layout.block_size, options)
    is_ours_to_choose = layout.method == "lora" and options.learning_rate is None
    is_large = checkpoint.parameters >= _SMALL_MODEL
    scale = weight_scale(checkpoint) if is_ours_to_choose and is_large else None
    recipe = choose_recipe(samples, layout.method, checkpoint.config.width, options, scale)
    layout = replace(layout, rows=min(layout.rows, recipe.batch_size))
    known = Planner(checkpoint, options, gpu, replace(work, batch_size=recipe.batch_size))
    return Plan(layout, known.need(layout), samples, recipe)


def _as_flags(layout: Layout) -> str:
    flags = [f"--method {layout.method}", f"--block-size {layout.block_size}"]
    if layout.method == "lora":
        flags.append(f"--precision {layout.format.name}")
    if layout.checkpointing:
        flags.append("--checkpointing on")
    return " ".join([*flags, f"--micro-batch-size {layout.rows}"])
