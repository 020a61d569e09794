"""Asks for a chat's reply, and turns the updates of its samples into those of replies."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from .. import report
from ..chat.format import ChatFormat
from ..chat.messages import Turn
from ..chat.prompts import Asking, prompt_for
from ..chat.replies import ReplySplitter
from ..settings import Settings
from .request import Request, Sample, UpdateOrWait


@dataclass(frozen=True)
class Reply(Sample):
    """`text` is the answer alone. `ids` include the reasoning's tokens."""

    reasoning: str = ""


class Question:
    """A conversation that is ready to be answered. Making one takes no model step."""

    def __init__(
        self,
        chat: ChatFormat,
        turns: list[Turn],
        settings: Settings,
        context: int,
        continues: bool = True,
        values: dict[str, Any] | None = None,
    ) -> None:
        """`continues` and `values` are as in `Asking`."""
        self._chat, self._is_constrained = chat, settings.constraint is not None
        asking = Asking(settings.max_new_tokens, continues, not self._is_constrained, values)
        self.prompt = prompt_for(chat, turns, context, asking)
        stop = () if self._is_constrained else settings.stop + chat.stop_strings
        self.settings, self._stop_ids = settings.model_copy(update={"stop": stop}), chat.stop_ids

    def asked(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Completes the requests that were made from `prompt.ids` and `settings`."""
        if notice := self.prompt.notice:
            report.notice(notice)
        for request in requests:
            pinned, stop_ids = (
                request.pinned or self.prompt.pinned,
                request.stop_ids + self._stop_ids,
            )
            yield replace(request, prompt=self.prompt.text, pinned=pinned, stop_ids=stop_ids)

    def splitter(self) -> ReplySplitter:
        return ReplySplitter(self._chat, self.prompt, self._is_constrained)

    def replies(self, updates: Iterable[UpdateOrWait]) -> Iterator[UpdateOrWait]:
        """Moves each update's reasoning out of its text, and makes each sample a `Reply`."""
        splitters = defaultdict[int, ReplySplitter](self.splitter)
        for update in updates:
            if update is not None:
                own = splitters[update.index]
                update.reasoning, update.text = own.push(update.text, update.ends)
                if update.sample:
                    parts: dict[str, Any] = {"text": own.text, "reasoning": own.reasoning}
                    update.sample = Reply(**vars(update.sample) | parts)
            yield update
