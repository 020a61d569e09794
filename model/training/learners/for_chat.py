"""Gets a model ready to learn from conversations: it needs a template and an end-of-turn token."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ... import report
from ...chat.format import ChatFormat
from ...chat.simple_template import simple_template
from ...tokenization import cores
from ...tokenization.base import END
from ...tokenization.chat_template import ChatTemplate
from ...tokenization.sentencepiece import Cpm
from ...tokenization.spelling import Spelling
from ..options import Options
from .origin import Origin, save_tokenizer

# A LoRA that trains one row of the embedding keeps the whole table and its gradient in float32.
_LARGEST_TRAINED_EMBEDDING = 110_000_000  # values


def chat_format_in(folder: Path, origin: Origin) -> ChatFormat | None:
    """Returns the format of the run's tokenizer in `folder`, which its result will have too."""
    template = ChatTemplate.beside(folder / "tokenizer.json")
    return ChatFormat(template, origin.tokenizer) if template else None


def ready_for_chat(
    origin: Origin, options: Options, folder: Path, reopen: Callable[[tuple[str, ...]], Origin]
) -> Origin:
    """Updates the run's tokenizer in `folder`. `reopen` makes it anew with more special tokens."""
    own = chat_format_in(folder, origin)
    start, end = _start_and_end(origin, folder)
    if own:
        wanted = [origin.tokenizer.decode([token]) for token in own.stop_ids] * _trains_rows(
            origin, options
        )
    else:
        wanted = _tokens_to_add(origin, options, folder, start, end)
    if added := tuple(name for name in dict.fromkeys(wanted) if name not in options.special_tokens):
        shutil.rmtree(folder)
        with report.held_back():  # the model's notices have been given
            origin = reopen(added)
    if not own:
        simple_template(origin.tokenizer, start, end).save(folder)
        report.notice(
            "The model has no chat template, so it gets a simple one, which the result keeps."
        )
    elif own.stop_ids and origin.opened:  # so that other tools stop at the end of a turn too
        origin.tokenizer.end_ids += own.stop_ids
        shutil.rmtree(folder)
        folder.mkdir()
        found = replace(origin.opened.vocabulary, tokenizer=origin.tokenizer)
        save_tokenizer(found, origin.rows, folder, origin.opened)
    return origin


def _start_and_end(origin: Origin, folder: Path) -> tuple[str, str]:
    """Returns the names of the start token, or "" if texts have none, and of the end token."""
    tokenizer, file = origin.tokenizer, folder / "tokenizer.json"
    end_id, prefix = next(iter(tokenizer.end_ids), None), tokenizer.encode("")
    if not file.is_file():  # only Solotron reads it, and `Spelling` matches its end token
        spelling = Spelling(tokenizer, {})
        names = (spelling.end_name if i == end_id else spelling.name_of(i) or "<s>" for i in prefix)
        return "".join(names), spelling.end_name
    name_of = cores.from_description(file).id_to_token
    end = None if end_id is None or isinstance(tokenizer, Cpm) else name_of(end_id)
    return "".join(map(name_of, prefix)), end or END


def _trains_rows(origin: Origin, options: Options) -> bool:
    """Whether to train the end-of-turn token's row, which pretraining may never have used."""
    is_small = origin.rows * origin.checkpoint.config.width <= _LARGEST_TRAINED_EMBEDDING
    return origin.opened is not None and options.method != "full" and is_small


def _tokens_to_add(
    origin: Origin, options: Options, folder: Path, start: str, end: str
) -> list[str]:
    """Other tools must read the template's start and end as one token each."""
    tokenizer = origin.tokenizer
    if isinstance(tokenizer, Cpm) or not (folder / "tokenizer.json").is_file():
        return []
    prefix = tokenizer.encode("")
    is_end_whole = tuple(tokenizer.encode(end)[len(prefix) :]) == tokenizer.end_ids[:1]
    starts = [start] if start and tokenizer.encode(start) != 2 * prefix else []
    return [*starts, end] if not is_end_whole or _trains_rows(origin, options) else starts
