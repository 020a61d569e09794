"""Finding the tokenizer that goes with a checkpoint."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from .. import report
from ..checkpoints import hub, own_form
from ..checkpoints.generation_settings import GPT2_END
from ..checkpoints.gguf_files import is_gguf
from ..checkpoints.locate import Source, resolve
from ..checkpoints.record import Checkpoint, TextHints
from ..errors import ModelError
from ..files.scratch import as_packed
from ..networks.config import GPTConfig
from .base import Tokenizer
from .chat_template import ChatTemplate
from .kinds import Candidates, from_file, in_folder

_ANY_ROWS = 1 << 30
_PUBLISHED = {  # by embedding rows
    30000: Message("CPM-1's is chinese_vocab.model, in TsinghuaAI/CPM-1-Generate on GitHub"),
    50048: Message("ruGPT2's is vocab_50000.bpe, a separate download"),
    50257: Message(
        "for a fine-tune, that of its base model, such as --tokenizer openai-community/gpt2"
    ),
    50264: Message("for ruGPT-3, try --tokenizer ai-forever/rugpt3small_based_on_gpt2"),
    50277: Message("for RWKV's Pile models, try --tokenizer EleutherAI/gpt-neox-20b"),
    50304: Message("for an English Megatron model, try --tokenizer openai-community/gpt2"),
    65536: Message("RWKV World's is rwkv_vocab_v20230424.txt, in BlinkDL/ChatRWKV on GitHub"),
}


@dataclass(frozen=True)
class Found:
    tokenizer: Tokenizer
    path: Path
    is_embedded: bool = False  # `path` is a GGUF file, and what lies beside it plays no part
    embedded_template: ChatTemplate | None = None

    def chat_template(self) -> ChatTemplate | None:
        if self.is_embedded:
            return self.embedded_template
        try:
            return ChatTemplate.beside(self.path)
        except (ModelError, OSError) as error:  # the model can still continue text
            report.notice(Message("Continuing without a chat template. {}", error))
            return None


def find_tokenizer(
    source: Source, checkpoint: Checkpoint, given: str | os.PathLike[str] | None
) -> Found:
    if given is None:
        found = _embedded(source, checkpoint) or _nearest(source, checkpoint)
        found = found or _from_the_hub(checkpoint)
    else:
        found = _in_path(resolve(given, weights=False, vocabulary=True), checkpoint)
    if found is None:
        hint = _PUBLISHED.get(checkpoint.config.vocab)
        if origin := checkpoint.text.hub_id or checkpoint.text.tuned_from:
            hint = Message("its settings point to {}", origin[:200])
        raise ModelError(
            Message(
                "There is no tokenizer in {} or above it. Put {} there, or give --tokenizer "
                "PATH{}.",
                (source.adapter or source).folder,
                _wanted(checkpoint),
                Message(" ({})", hint) if hint else "",
            )
        )
    _add_end_ids(found.tokenizer, checkpoint)
    return found


def open_tokenizer(path: Path, hints: TextHints) -> Found:
    """Opens a tokenizer for a new model, whose embedding will be sized to fit it."""
    if is_gguf(path):
        return _of_gguf_file(path)
    roomy = Checkpoint("", GPTConfig(1, 1, 1, 1, 1, _ANY_ROWS), {}, own_form.form_of, text=hints)
    candidates = _candidates(path, roomy)
    if len(candidates) > 1:
        names = ", ".join(file.name for file in candidates)
        raise ModelError(
            Message("{} contains several tokenizers ({}). Give one as --tokenizer.", path, names)
        )
    [(file, load)] = candidates.items()
    return Found(load(), file)


def _candidates(path: Path, checkpoint: Checkpoint) -> Candidates:
    candidates = in_folder(path, checkpoint) if path.is_dir() else from_file(path, checkpoint)
    if not candidates:
        raise ModelError(
            Message("There is no tokenizer in {}. Give {}.", path, _wanted(checkpoint))
        )
    return candidates


def _in_path(path: Path, checkpoint: Checkpoint) -> Found:
    if not is_gguf(path):
        return _choose(_candidates(path, checkpoint), checkpoint)
    return _fitting([_of_gguf_file(path)], checkpoint)


def _of_gguf_file(path: Path) -> Found:
    from ..checkpoints.gguf.header import read_header

    return _in_metadata(read_header(Region.whole(path)).metadata, path, _ANY_ROWS)


def _in_metadata(metadata: Mapping[str, Any], path: Path, rows: int) -> Found:
    from .gguf import reading

    tokenizer, template = reading.load(metadata, rows)
    return Found(tokenizer, path, True, template)


def _embedded(source: Source, checkpoint: Checkpoint) -> Found | None:
    """Returns a GGUF file's own tokenizer, unless an adapter on it brings another."""
    if (metadata := checkpoint.text.embedded) is None:
        return None
    if source.adapter and in_folder(source.adapter.folder, checkpoint):
        return None
    return _in_metadata(metadata, source.stages[0][0].path, checkpoint.config.vocab)


def _nearest(source: Source, checkpoint: Checkpoint) -> Found | None:
    """An adapter's own tokenizer comes before its base's, since it may have added tokens."""
    sources = [source.adapter, source] if source.adapter else [source]
    beside = [folder for one in sources for folder in (one.bundled, one.folder) if folder]
    own = [f for one in sources for f in (one.bundled, *one.nearby()) if f and one.includes(f)]
    above = [folder for one in sources for folder in one.nearby()]
    if checkpoint.text.file:  # nanoGPT keeps one tokenizer for each dataset
        named = (folder / checkpoint.text.file for folder in above)
        if file := next(filter(Path.is_file, named), None):
            return _choose(from_file(file, checkpoint), checkpoint)
    for folder in dict.fromkeys([*own, *above]):
        if candidates := in_folder(folder, checkpoint):
            found = _choose(candidates, checkpoint)
            size, rows = found.tokenizer.size, checkpoint.config.vocab
            if folder not in beside and not _explains_rows(size, checkpoint):
                report.notice(
                    Message(
                        "The tokenizer {} is not beside the weights, and it has {} tokens where "
                        "the model's embedding has {} rows. If the text is nonsense, it is "
                        "another model's: give the right one as --tokenizer.",
                        as_packed(str(found.path)),
                        size,
                        rows,
                    )
                )
            return found
    return None


def _explains_rows(size: int, checkpoint: Checkpoint) -> bool:
    """Whether the embedding has `size` rows, allowing for usual padding and ruGPT2's end token."""
    shards, rows = checkpoint.tensor_shards, checkpoint.config.vocab
    steps = (1, 8, 128, 8 * shards, 128 * shards)
    sizes = (size, size + 1) if checkpoint.text.megatron else (size,)
    return any(rows == own + -own % step for own in sizes for step in steps)


def _from_the_hub(checkpoint: Checkpoint) -> Found | None:
    name = checkpoint.text.hub_id
    with suppress(ModelError):
        if name and (reference := hub.parse_id(name)):
            found = _in_path(hub.fetch(reference, weights=False), checkpoint)
            report.notice(
                Message("No tokenizer lies beside the model; using its trainer's, {}.", name)
            )
            return found
    return None


def _wanted(checkpoint: Checkpoint) -> str:
    if checkpoint.text.dictionary_start is not None:
        return Message("the model's dict.txt")
    if checkpoint.text.from_training_text:
        return Message(
            "the text that it was trained on, as input.txt, or the model's tokenizer.json"
        )
    if checkpoint.text.file:
        return Message("nanoGPT's {}, or the model's tokenizer.json", checkpoint.text.file)
    return Message(
        "the model's .bpe vocabulary, its tokenizer.json, its vocab.json and merges.txt, "
        "its vocab.txt or its SentencePiece .model"
    )


def _choose(candidates: Candidates, checkpoint: Checkpoint) -> Found:
    return _fitting([Found(load(), path) for path, load in candidates.items()], checkpoint)


def _fitting(loaded: list[Found], checkpoint: Checkpoint) -> Found:
    rows = checkpoint.config.vocab
    padding = max(512, 128 * checkpoint.tensor_shards, rows // 10)
    if checkpoint.text.dictionary_start is not None:
        padding = 0
    fitting = [found for found in loaded if rows - padding <= found.tokenizer.size <= rows]
    if not fitting:
        raise ModelError(
            Message(
                "The tokenizer {} has {} tokens, and the model's embedding has {} rows. Give "
                "the tokenizer that the model was trained with, using --tokenizer.",
                loaded[0].path,
                loaded[0].tokenizer.size,
                rows,
            )
        )
    if len(fitting) > 1 and len({found.path.read_bytes() for found in fitting}) > 1:
        names = ", ".join(found.path.name for found in fitting)
        raise ModelError(
            Message("Several tokenizers fit this model ({}). Choose with --tokenizer.", names)
        )
    return fitting[0]


def _add_end_ids(tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
    """An end id past the tokenizer's size is a token that was added, and is not padding."""
    hints, size = checkpoint.text, tokenizer.size
    added = [i for i in hints.claimed_end_ids if i == size or (i > size and i != GPT2_END)]
    ids = [i for i in (*hints.end_ids, *added) if 0 <= i < checkpoint.config.vocab]
    tokenizer.end_ids = tuple(dict.fromkeys([*tokenizer.end_ids, *ids]))
