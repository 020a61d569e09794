"""Defines every training option. The flags are derived from this. None lets Solotron choose."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)

from mpu_compat.messages import Message

from ..errors import SettingError
from ..load_options import MAX_ADAPTER_STRENGTH
from ..validation import reason_for

_INTERVAL = re.compile(r"(?P<count>\d+(\.\d+)?)?\s*(?P<epochs>epochs?)|(?P<steps>\d+)\s*(steps?)?")
_MOST = 10**9


def _as_name(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_several(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | os.PathLike) else value


def _checked_interval(text: str) -> str:
    if not _INTERVAL.fullmatch(text):
        raise ValueError("Give a number of steps, as in 200, or of epochs, as in 0.5epochs")
    return text


def in_steps(interval: str | None, steps_per_epoch: int, default: int) -> int:
    """Converts an interval such as "200" or "0.5epochs" to steps. A result of 0 means never."""
    if interval is None or not (found := _INTERVAL.fullmatch(interval)):
        return default
    if found["epochs"]:
        epochs = float(found["count"] or 1)
        return max(1, round(epochs * steps_per_epoch)) if epochs else 0
    return int(found["steps"])


Method = Literal["full", "lora"]
Family = Literal["gpt", "rwkv", "lightconv", "dynamicconv"]
Schedule = Literal["cosine", "linear", "constant", "inverse-sqrt", "exponential"]
Name = Annotated[str, BeforeValidator(_as_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_several)]
Count = Annotated[int, Field(ge=1, le=_MOST)]
CountOrZero = Annotated[int, Field(ge=0, le=_MOST)]
Size = Annotated[int, Field(ge=1, le=1 << 17)]
Share = Annotated[float, Field(ge=0, lt=1)]
Interval = Annotated[str, BeforeValidator(str), AfterValidator(_checked_interval)]


def _option(default: Any, group: str, description: str, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **limits)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # As for `load`.
    model: Name | None = None
    base: Name | None = None
    tokenizer: Name | None = None
    num_attention_heads: Count | None = None
    device: str = "auto"
    precision: str = "auto"
    adapter_strength: float = Field(1, ge=0, le=MAX_ADAPTER_STRENGTH)

    data: Names = _option(
        (), "data", "your texts, books, data sets or chat exports, or folders of them"
    )
    eval_data: Names = _option(
        (), "data", "separate texts to test on, instead of holding out a part of the data"
    )
    held_out: Share = _option(
        0.05, "data", "the share of the data that is kept for testing; 0 is none"
    )
    line_by_line: bool = _option(False, "data", "treat each line or table row as a text of its own")
    text_column: Names = _option(
        (), "data", "the table's column of texts; several are joined by line breaks"
    )
    encoding: str | None = _option(
        None, "data", "the files' encoding, such as cp1251, if it is detected wrongly"
    )
    speaker: str | None = _option(
        None, "data", "the person in a chat export whom the model learns to imitate"
    )
    as_is: bool = _option(
        False, "data", "do not clean the texts: keep wrapped lines, licences and duplicates"
    )
    train_on: Literal["answers", "all"] = _option(
        "answers", "data", "which turns of a conversation the model learns from"
    )
    special_tokens: Names = _option(
        (), "data", "strings to add to the vocabulary, as one token each"
    )

    method: Method | Literal["auto"] = _option(
        "auto", "method", "train all weights, or a LoRA, which needs much less VRAM"
    )
    lora_rank: Size = _option(16, "method", "the size of the LoRA; a larger one can learn more")
    lora_alpha: Count | None = _option(
        None, "method", "the scale of the LoRA's effect (default: twice the rank)"
    )
    replay: float | None = _option(
        None,
        "method",
        "how much to train on the base model's own texts, so that it forgets less; 0 is off",
        ge=0,
        le=100,
    )

    epochs: float | None = _option(
        None,
        "run",
        "how many times to go through the data (default: chosen by its size)",
        gt=0,
        le=1e6,
    )
    max_steps: Count | None = _option(
        None, "run", "stop after this many steps, even if epochs are left"
    )
    patience: CountOrZero | None = _option(
        None, "run", "stop after this many evaluations with no improvement; 0 is never"
    )
    batch_size: Count | None = _option(None, "run", "the number of samples in one step")
    block_size: Size | None = _option(None, "run", "the most tokens in one sample")
    seed: int = _option(
        0, "run", "the random seed for the data's order, dropout and new weights", ge=0, lt=2**64
    )

    learning_rate: float | None = _option(
        None, "optimiser", "the size of the updates, at its highest", ge=0, le=1e12
    )
    schedule: Schedule = _option("cosine", "optimiser", "how the learning rate falls")
    final_learning_rate: float = _option(
        0, "optimiser", "the learning rate at the last step", ge=0, le=1
    )
    warmup_steps: CountOrZero | None = _option(
        None, "optimiser", "the number of steps over which the learning rate rises"
    )
    weight_decay: float = _option(
        0.01, "optimiser", "AdamW's pull of the weights towards zero", ge=0, le=100
    )
    max_grad_norm: float = _option(1, "optimiser", "clip the gradient to this norm; 0 is off", ge=0)
    adam_beta1: Share = _option(0.9, "optimiser", "Adam's decay rate for the mean gradient")
    adam_beta2: Share = _option(
        0.999, "optimiser", "Adam's decay rate for the mean squared gradient"
    )
    adam_epsilon: float = _option(
        1e-8, "optimiser", "Adam's guard against dividing by zero", gt=0, le=1
    )
    label_smoothing: Share = _option(
        0, "optimiser", "the share of each target that is spread over all tokens"
    )
    dropout: Share = _option(
        0, "optimiser", "dropout on the embeddings, attention and each block's output"
    )
    input_dropout: Share = _option(0, "optimiser", "LightConv only: dropout before a convolution")
    relu_dropout: Share = _option(0, "optimiser", "LightConv only: dropout after the ReLU")
    weight_dropout: Share = _option(0, "optimiser", "LightConv only: dropout on the filters")

    log_every: Interval | None = _option(
        None, "reports", "print the loss every N steps; all four also take epochs, as in 0.5epochs"
    )
    eval_every: Interval | None = _option(
        None, "reports", "test the model every N steps; 0 is only at the end"
    )
    sample_every: Interval | None = _option(
        None, "reports", "write a sample every N steps; 0 is never"
    )
    save_every: Interval | None = _option(
        None, "reports", "save every N steps; 0 is only at the end"
    )
    keep_checkpoints: Count = _option(
        2, "reports", "how many of the latest saves to keep, besides the best one"
    )
    sample_prompt: str | None = _option(
        None, "reports", "the prompt for the samples (default: words from the data)"
    )
    report: bool = _option(True, "reports", "measure what the result learned, forgot and copied")

    max_memory: float | None = _option(
        None,
        "memory",
        "plan to use at most this many GiB of VRAM, or of RAM on the CPU",
        gt=0,
        le=1e6,
    )
    micro_batch_size: Count | None = _option(
        None, "memory", "the number of samples in memory at once"
    )
    checkpointing: Literal["auto", "on", "off"] = _option(
        "auto", "memory", "gradient checkpointing, which saves memory but is slower"
    )

    from_scratch: Family | None = _option(
        None, "new model", "train a new model of this family, instead of --model"
    )
    layers: int | None = _option(
        None, "new model", "the number of layers (default: 4, or 6 for LightConv)", ge=1, le=1000
    )
    width: int | None = _option(
        None,
        "new model",
        "the embedding size (default: 256, or 512 for LightConv)",
        ge=4,
        le=1 << 17,
    )
    inner_width: Size | None = _option(
        None, "new model", "the size of the MLP (default: four times the width)"
    )
    kernel_sizes: Annotated[tuple[Size, ...], BeforeValidator(_as_several)] = _option(
        (), "new model", "LightConv only: one for each layer (default: 3 7 15 31 31 …)"
    )
    vocab_size: int | None = _option(
        None,
        "new model",
        "the size of the new vocabulary, if no --tokenizer is given; 0 uses single characters",
        ge=0,
        le=1 << 20,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: Any) -> Any:
        field = cls.model_fields[info.field_name]
        if isinstance(value, str) and field.annotation in (float, float | None):
            return value.replace(",", ".")
        if info.field_name == "checkpointing" and isinstance(value, bool):
            return "on" if value else "off"
        return value

    @property
    def alpha(self) -> int:
        return self.lora_alpha or 2 * self.lora_rank


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_options(values: dict[str, Any]) -> Options:
    try:
        return Options(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            known = ", ".join(Options.model_fields)
            raise SettingError(
                Message("There is no option {}. The options are: {}.", repr(name), known)
            ) from None
        message = Message(
            "{} cannot be {}. {}", flag(name), repr(fault["input"])[:60], reason_for(fault)
        )
        raise SettingError(message, name) from None
