"""The beginning of a new run: it opens the model, writes the corpus, and plans the training."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from mpu_compat.messages import Message

from .. import report
from ..chat.format import ChatFormat
from ..errors import ModelError, SettingError
from ..loading.assemble import load_opened
from ..loading.placement import find_gpu
from ..readers.content import parts_of
from .checkpointing import resuming
from .data.chats import ChatWriter, NeedsChatFormat
from .data.corpus import Corpus, write_corpus
from .data.selection import Selection
from .learners.for_chat import chat_format_in, ready_for_chat
from .learners.origin import Origin, open_origin
from .options import Options
from .planning.placement import Plan, Planner, Work, plan
from .steps import heap
from .steps.replay import Replay, texts_in_an_update
from .storage.run_folder import RunFolder


class Preparation:
    """If the data turns out to have conversations, `plan` may change `origin` and `options`."""

    def __init__(
        self,
        folder: RunFolder,
        options: Options,
        selection: Selection,
        check_stop: Callable[[], None],
    ) -> None:
        self.options, self._selection, self._check_stop = options, selection, check_stop
        self._data, self._tokenizer = folder.new_data, folder.new_data / "tokenizer"
        self.origin = self._open()
        if self.origin.opened:
            resuming.check_source_is_outside(folder, self.origin.opened.source)
        self._gpu = find_gpu(options.device)

    def _open(self, more_special_tokens: tuple[str, ...] = ()) -> Origin:
        if more_special_tokens:
            tokens = self.options.special_tokens + more_special_tokens
            self.options = self.options.model_copy(update={"special_tokens": tokens})
        return open_origin(self.options, self._tokenizer, self._texts)

    def _texts(self) -> Iterator[str]:
        self._selection.start_again()
        for item in self._selection.training:
            for document in self._selection.documents(item):
                yield from parts_of(document)

    def plan(self) -> Plan:
        planner = Planner(self.origin.checkpoint, self.options, self._gpu, Work(0, 1, 1))
        planner.choose()  # to fail early
        try:
            return self._write_and_plan(None)
        except NeedsChatFormat:
            self.origin = ready_for_chat(self.origin, self.options, self._tokenizer, self._open)
        chat = chat_format_in(self._tokenizer, self.origin)
        assert chat, "it has been given a template"
        return self._with_conversations(chat, planner.block_sizes()[0])

    def with_replay(self, planned: Plan) -> Plan:
        """Writes the texts to replay. A run that did not ask for them can do without."""
        if not planned.recipe.replay:
            return planned
        try:
            self._texts_to_replay(planned).save(self._data)
        except ModelError as error:
            if self.options.replay:
                raise
            report.notice(Message("Training continues without replay: {}", error))
            planned = replace(planned, recipe=replace(planned.recipe, replay=0))
        heap.make_room()
        return planned

    def _texts_to_replay(self, planned: Plan) -> Replay:
        if self.origin.opened is None:
            raise SettingError("A new model has nothing to forget. Leave out --replay.", "replay")
        samples, recipe, layout = planned.samples, planned.recipe, planned.layout
        update = samples.targets(samples.training) // recipe.steps_per_epoch
        with report.held_back():  # the model's notices have been given
            base = load_opened(self.origin.opened, "", *layout.for_inference())
        replays = recipe.steps * texts_in_an_update(update)
        return Replay.made_by(base, replays, layout.block_size, self._check_stop)

    def _with_conversations(self, chat: ChatFormat, block_size: int) -> Plan:
        """Conversations are cut as they are written, so a smaller block needs a new corpus."""
        with ChatWriter(self._data, chat, block_size, self.options) as chats:
            planned = self._write_and_plan(chats)
        if planned.samples.longest <= planned.layout.block_size:
            return planned
        block_size = planned.layout.block_size
        report.notice(
            Message("Memory allows blocks of {} tokens, so the data is read again.", block_size)
        )
        self.options = self.options.model_copy(update={"block_size": block_size})
        return self._with_conversations(chat, block_size)

    def _write_and_plan(self, chats: ChatWriter | None) -> Plan:
        origin, options = self.origin, self.options
        write_corpus(
            self._data, self._selection, origin.tokenizer, options, self._check_stop, chats
        )
        return plan(origin.checkpoint, Corpus.open(self._data), self._gpu, options)
