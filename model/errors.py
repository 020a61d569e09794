"""What the package raises for faults in its input. Code tells them apart by type, never by text."""

import re
from collections.abc import Mapping

GIVE_A_WRITER = "Give a model that continues text, such as a GPT."


class ModelError(Exception):
    """Something is wrong with what was given. The message names the cause and the next step."""


class Unsupported(ModelError):
    """The checkpoint is sound, but holds a network that is not implemented."""

    def __init__(
        self,
        feature: str,
        step: str = "If a Hugging Face version of the model exists, give that instead.",
    ) -> None:
        super().__init__(f"This checkpoint uses {feature}, which is not supported. {step}")


class SettingError(ModelError):
    """The message calls settings by their Python names. `setting` is the one to change."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting

    def renamed(self, names: Mapping[str, str]) -> "SettingError":
        """The same in the words of another interface."""
        message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(self))
        return SettingError(message, self.setting and names.get(self.setting, self.setting))


class OutOfMemory(ModelError):
    """While a model ran. It is still loaded."""


class GpuLost(ModelError):
    """A kernel has ruined the CUDA context. Only a new process can use the GPU again."""


class NotFinite(ModelError):
    """A text's logits were NaN or infinite, in float32 too."""


class UnsuitableProcessor(ImportError):
    """The CPU kernels cannot run here, and no install would change that."""


def cause_of(error: BaseException) -> str:
    """The first line of another library's error, to quote in a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
