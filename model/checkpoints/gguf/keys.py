"""Typed access to the metadata keys of a file's architecture, such as `llama.block_count`."""

from typing import Any, NoReturn

from mpu_compat.messages import Message

from ...errors import ModelError, Unsupported
from ..options import Options, shown

# Keys that do not change what llama.cpp computes for our architectures.
_IGNORED = (
    *("vocab_size", "tensor_data_layout", "vision.", "mm.", "attention.sliding_window"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),  # of the other norm
)
_NEUTRAL: Options = {  # other keys change nothing only while they have these values
    **dict.fromkeys(("expert_count", "expert_used_count", "pooling_type"), 0),
    **dict.fromkeys(("attention.clamp_kqv", "attention.scale"), 0),
    "attention.causal": True,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
}


class Keys:
    """It notes which keys were read, so that any other can be refused."""

    def __init__(self, architecture: str, metadata: Options) -> None:
        self._prefix = prefix = f"{architecture}."
        self._values = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }
        self._unread = set(self._values)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        if (value := self._values.get(name, default)) is None:
            raise ModelError(
                Message("The GGUF file lacks the key {}. Download it again.", self._prefix + name)
            )
        return value

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value < 1 << 31:
            self.refuse(name)
        return int(value)

    def number(self, name: str, default: float | None = None, above: float = -1e-30) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not above < value < 1e30:
            self.refuse(name)
        return float(value)

    def refuse(self, name: str) -> NoReturn:
        value = self._values.get(name)
        value = (
            f"[{', '.join(map(shown, value[:8]))}, …]" if isinstance(value, list) else shown(value)
        )
        raise Unsupported(Message("the GGUF setting {} = {}", self._prefix + name[:100], value))

    def refuse_unread(self) -> None:
        for name in sorted(self._unread):
            if not name.startswith(_IGNORED) and self._values[name] != _NEUTRAL.get(name):
                self.refuse(name)
