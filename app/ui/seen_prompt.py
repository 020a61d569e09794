"""What the model sees of a draft: how much of it fits in the context, and the prompt's parts."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from model.window import window_start

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Request


def usage(loaded: "Model", request: "Request") -> dict[str, Any]:
    """`used` and `slid` count the tokens inside and outside the window.

    `seen` is the length of the text inside it, in UTF-16 units as a browser counts them.
    """
    slid, text = window_start(len(request.ids), loaded.context), request.prompt
    cut = 0
    if slid:
        room = len(loaded.prompt_ids(text)) - slid
        cut = bisect_left(
            range(len(text)), True, key=lambda at: len(loaded.prompt_ids(text[at:])) <= room
        )
    seen = len(text[cut:].encode("utf-16-le")) // 2
    return {"used": len(request.ids) - slid, "slid": slid, "seen": seen}


def parts(loaded: "Model", request: "Request") -> Iterator[dict[str, Any]]:
    """Yields the parts of the window in order, each with its text and its number of tokens."""
    ids, pinned, added = request.ids, request.pinned, list(request.parts)
    memory = min([pinned, *(part.start for part in added)])
    spans = [("memory" if request.settings.memory.strip() else "text", "", 0, memory)]
    at = memory
    for part in added:
        spans += [("text", "", at, part.start), part]
        at = part.end
    resumes = pinned + window_start(len(ids), loaded.context)  # where the window's story begins
    for kind, name, start, end in [*spans, ("text", "", at, len(ids))]:
        if own := ids[start if end <= pinned else max(start, resumes) : end]:
            text = b"".join(map(loaded.tokenizer.piece, own)).decode(errors="replace")
            yield {"kind": kind, "name": name, "text": text, "tokens": len(own)}
