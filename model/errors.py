"""The package's exceptions. Code tells them apart by type, never by their text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from mpu_compat.messages import Message, as_message

GIVE_A_WRITER = Message("Give a model that continues text, such as a GPT.")
_GIVE_ANOTHER_VERSION = Message("If a Hugging Face version of the model exists, give that instead.")


class ModelError(Exception):
    """Something is wrong with what was given. The message names the cause and the next step."""

    def __init__(self, *args: object) -> None:
        """Converts text arguments to Messages, so that the page can translate `str(error)`."""
        super().__init__(*(as_message(arg) if isinstance(arg, str) else arg for arg in args))


class Unsupported(ModelError):
    """The checkpoint is sound, but holds a network that is not implemented."""

    def __init__(
        self,
        feature: str,
        step: str = _GIVE_ANOTHER_VERSION,
    ) -> None:
        super().__init__(
            Message(
                "This checkpoint uses {}, which is not supported. {}", as_message(feature), step
            )
        )


class SettingError(ModelError):
    """An invalid setting. The message uses Python names, and `setting` is the one to change."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting

    def renamed(self, names: Mapping[str, str]) -> "SettingError":
        """Returns a copy of the error in which settings have another interface's names."""
        message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(self))
        return SettingError(message, self.setting and names.get(self.setting, self.setting))


class OutOfMemory(ModelError):
    """Memory ran out while a model was running. The model is still loaded."""


class GpuLost(ModelError):
    """A kernel has ruined the CUDA context. Only a new process can use the GPU again."""


class NotFinite(ModelError):
    """A text's logits were NaN or infinite, in float32 too."""


class UnsuitableProcessor(ImportError):
    """The CPU kernels cannot run here, and no install would change that."""


def reason_of(error: OSError) -> str:
    """Returns the operating system's error text as a Message, so that it can be translated."""
    return as_message(error.strerror or str(error))


def cause_of(error: BaseException) -> str:
    """The first line of another library's error, to quote in a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def on_one_line(error: BaseException, limit: int) -> str:
    """Returns another library's whole error on one line, for those whose first line says little."""
    return " ".join(str(error).split())[:limit]


def first_of(names: Sequence[str], most: int = 3) -> str:
    """Lists the first few names for a message, and counts the rest."""
    listed = ", ".join(name[:120] for name in names[:most])
    return Message("{} and {} more", listed, len(names) - most) if names[most:] else listed


def some(names: Iterable[str], most: int = 3) -> str:
    """Does the same as `first_of`, in alphabetical order."""
    return first_of(sorted(names), most)
