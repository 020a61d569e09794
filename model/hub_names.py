"""Names a file in the Hugging Face cache by its hub id, which is what the user typed."""

import re
from pathlib import PurePath

from mpu_compat.messages import Message

_IN_SNAPSHOT = re.compile(r".*[\\/]models--([^\\/]+)[\\/]snapshots[\\/][0-9a-f]{40}(?=$|[\\/])(.*)")


def by_id(path: str | PurePath) -> str:
    """Names a path in the cache by its hub id, as in `owner/name/tokenizer.json`."""
    if found := _IN_SNAPSHOT.fullmatch(str(path)):
        return found[1].replace("--", "/", 1) + found[2].replace("\\", "/")
    return str(path)


def with_ids(text: str) -> str:
    """Returns a message in which every path in the cache is named by its hub id."""
    if type(text) is not Message or "models--" not in text or not text.arguments:
        return text
    return Message(text.template, *map(_argument_by_id, text.arguments))


def _argument_by_id(argument: object) -> object:
    if isinstance(argument, Message):
        return with_ids(argument)
    return by_id(argument) if isinstance(argument, str | PurePath) else argument
