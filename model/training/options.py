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
from ..settings import MAX_ADAPTER_STRENGTH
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
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # As for `load`.
    model: Name | None = None
    base: Name | None = None
    tokenizer: Name | None = None
    num_attention_heads: Count | None = None
    device: str = "auto"
    precision: str = "auto"
    adapter_strength: float = Field(1, ge=0, le=MAX_ADAPTER_STRENGTH)

    data: Names = _option((), "data", "texts, books, data sets, chat exports, or folders of them")
    eval_data: Names = _option((), "data", "texts to measure on, instead of a part of the data")
    held_out: Share = _option(0.05, "data", "fraction of the data to measure on; 0 is none")
    line_by_line: bool = _option(False, "data", "each line or row is a sample of its own")
    text_column: Names = _option((), "data", "of a table; several are joined by line breaks")
    encoding: str | None = _option(None, "data", "of the files, if it is not detected")
    speaker: str | None = _option(None, "data", "in a chat export, whom the model learns to be")
    as_is: bool = _option(False, "data", "keep wrapped lines, licences and duplicates")
    train_on: Literal["answers", "all"] = _option(
        "answers", "data", "the turns of a conversation that count in the loss"
    )
    special_tokens: Names = _option((), "data", "strings that become one token each")

    method: Method | Literal["auto"] = _option("auto", "method", "every weight, or a LoRA")
    lora_rank: Size = _option(16, "method", "of each matrix's change")
    lora_alpha: Count | None = _option(None, "method", "scales the change; twice the rank")
    replay: float | None = _option(
        None, "method", "weight of the base's own texts, against forgetting; 0 is off", ge=0, le=100
    )

    epochs: float | None = _option(None, "run", "passes over the data", gt=0, le=1e6)
    max_steps: Count | None = _option(None, "run", "updates; the earlier limit ends the run")
    patience: CountOrZero | None = _option(
        None, "run", "end after this many evaluations with no improvement; 0 is never"
    )
    batch_size: Count | None = _option(None, "run", "samples in one update")
    block_size: Size | None = _option(None, "run", "most tokens in a sample")
    seed: int = _option(0, "run", "of the order, the dropout and new weights", ge=0, lt=2**64)

    learning_rate: float | None = _option(None, "optimiser", "at its peak", ge=0, le=1e12)
    schedule: Schedule = _option("cosine", "optimiser", "how the rate falls")
    final_learning_rate: float = _option(0, "optimiser", "where it falls to", ge=0, le=1)
    warmup_steps: CountOrZero | None = _option(None, "optimiser", "steps for the rate to rise")
    weight_decay: float = _option(0.01, "optimiser", "AdamW's", ge=0, le=100)
    max_grad_norm: float = _option(1, "optimiser", "clips the gradient; 0 is off", ge=0)
    adam_beta1: Share = _option(0.9, "optimiser", "memory of the gradient")
    adam_beta2: Share = _option(0.999, "optimiser", "memory of its square")
    adam_epsilon: float = _option(1e-8, "optimiser", "added to its root", gt=0, le=1)
    label_smoothing: Share = _option(0, "optimiser", "probability spread over all tokens")
    dropout: Share = _option(0, "optimiser", "of embeddings, attention and each block's results")
    input_dropout: Share = _option(0, "optimiser", "LightConv: before a convolution")
    relu_dropout: Share = _option(0, "optimiser", "LightConv: after the ReLU")
    weight_dropout: Share = _option(0, "optimiser", "LightConv: of the filters")

    log_every: Interval | None = _option(None, "reports", "steps, or epochs as in 0.5epochs")
    eval_every: Interval | None = _option(None, "reports", "likewise; 0 is only at the end")
    sample_every: Interval | None = _option(None, "reports", "likewise; 0 is never")
    save_every: Interval | None = _option(None, "reports", "likewise; 0 is only at the end")
    keep_checkpoints: Count = _option(2, "reports", "latest ones to keep, beside the best")
    sample_prompt: str | None = _option(None, "reports", "by default, words from the data")
    report: bool = _option(True, "reports", "measure what the result learned, forgot and copied")

    max_memory: float | None = _option(None, "memory", "GiB to plan for, at most", gt=0, le=1e6)
    micro_batch_size: Count | None = _option(None, "memory", "samples in memory at once")
    checkpointing: Literal["auto", "on", "off"] = _option(
        "auto", "memory", "compute activations twice instead of keeping them"
    )

    from_scratch: Family | None = _option(None, "new model", "train one instead of --model")
    layers: int | None = _option(None, "new model", "4, or 6 for LightConv", ge=1, le=1000)
    width: int | None = _option(None, "new model", "256, or 512 for LightConv", ge=4, le=1 << 17)
    inner_width: Size | None = _option(None, "new model", "of the MLP; four times the width")
    kernel_sizes: Annotated[tuple[Size, ...], BeforeValidator(_as_several)] = _option(
        (), "new model", "LightConv: each layer's; 3 7 15 31 31 …"
    )
    vocab_size: int | None = _option(
        None, "new model", "tokens to learn if no --tokenizer; 0 is characters", ge=0, le=1 << 20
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
