"""The values that loading a model accepts. It needs no torch."""

from numbers import Real

from mpu_compat.messages import Message

from .errors import SettingError

DEFAULT_MODEL = "openai-community/gpt2"
BACKENDS = ("auto", "kernels", "torch")
PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8", "int4")
MAX_ADAPTER_STRENGTH = 10


def check_adapter_strength(strength: object) -> None:
    if not isinstance(strength, Real) or not 0 <= float(strength) <= MAX_ADAPTER_STRENGTH:
        raise SettingError(
            Message(
                "--adapter-strength must be a number from 0 to {}: 0 is the base, and 1 is the "
                "adapter as it was trained.",
                MAX_ADAPTER_STRENGTH,
            ),
            "adapter_strength",
        )
