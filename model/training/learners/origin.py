"""The starting point of a run: an existing or a new model, and the tokenizer to train with."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mpu_compat.messages import Message

from ... import report
from ...checkpoints import state
from ...checkpoints.locate import resolve
from ...checkpoints.options import as_options
from ...checkpoints.record import Checkpoint, TextHints
from ...errors import ModelError, SettingError
from ...files.scratch import Scratch
from ...load_options import DEFAULT_MODEL
from ...loading.assemble import Opened, open_model
from ...loading.export import write_tokenizer
from ...loading.side_files import keep_side_files
from ...networks.config import ConvConfig
from ...tokenization import Found, open_tokenizer
from ...tokenization.base import Tokenizer
from ..options import Options, flag
from . import new_models, new_tokenizers
from .fairseq_form import FairseqFile

_LEARNED_TOKENS = 8000
_CHARACTERS_TO_LEARN_FROM = 50_000_000
_SIZES = ("layers", "width", "inner_width", "kernel_sizes", "vocab_size")
_CONVOLUTION_ONLY = ("kernel_sizes", "input_dropout", "relu_dropout", "weight_dropout")


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    opened: Opened | None = None  # None for a new model
    fairseq: FairseqFile | None = None
    new_ids: range = range(0)  # of special tokens that the checkpoint does not know
    reserved_ids: tuple[int, ...] = ()  # of special tokens that it has, though perhaps untrained
    full_lora: bool = True  # see `Record`

    @property
    def has_special_rows(self) -> bool:
        return bool(self.new_ids or self.reserved_ids)

    @property
    def rows(self) -> int:
        return max(self.checkpoint.config.vocab, self.new_ids.stop)

    def fingerprint(self) -> str:
        """Returns a hash of the model's sizes and one matrix.

        It is the only check of the model for runs begun by commit 1f76f71, which stored no digest.
        """
        config, weights = self.checkpoint.config, self.checkpoint.weights
        sizes = (config.layers, config.heads, self.checkpoint.parameters, self.tokenizer.size)
        digest = hashlib.sha256(repr(sizes).encode())
        if self.opened:
            matrices = sorted(name for name, weight in weights.items() if len(weight.shape) == 2)
            digest.update(weights[matrices[len(matrices) // 2]].read().float().numpy().tobytes())
        return digest.hexdigest()


def open_origin(options: Options, folder: Path, texts: Callable[[], Iterator[str]]) -> Origin:
    """Opens or creates the model, and saves its tokenizer to `folder` unless that exists."""
    resumed = folder.is_dir()
    scratch = Scratch()
    if options.from_scratch:
        found = _new_tokenizer(options, folder if resumed else None, scratch.path, texts)
        origin = _new_model(options, found.tokenizer)
    else:
        origin = _existing(options)
        assert origin.opened
        found = origin.opened.vocabulary
        tokenizer = _with_special_tokens(
            found.tokenizer, options, origin.checkpoint.text, scratch.path
        )
        origin = _with_tokenizer(origin, tokenizer, options)
    if not origin.fairseq:
        _refuse(options, _CONVOLUTION_ONLY, Message("is for LightConv models"))
    if not resumed:
        folder.mkdir(parents=True)
        save_tokenizer(
            replace(found, tokenizer=origin.tokenizer), origin.rows, folder, origin.opened
        )
    return origin


def open_copy(copy: Path, options: Options, folder: Path) -> Origin:
    """Opens a resumed run's own copy of the model. `folder` holds the run's tokenizer."""
    source = {"model": str(copy), "base": None, "tokenizer": None, "num_attention_heads": None}
    origin = _existing(options.model_copy(update=source | {"adapter_strength": 1}))
    if not options.special_tokens:
        return origin
    # Adding the special tokens to the copy's tokenizer could give ids that differ from the
    # corpus's.
    tokenizer = open_tokenizer(folder, origin.checkpoint.text).tokenizer
    tokenizer.end_ids = origin.tokenizer.end_ids or tokenizer.end_ids
    return _with_tokenizer(origin, tokenizer, options)


def _refuse(options: Options, names: tuple[str, ...], why: str) -> None:
    for name in names:
        if getattr(options, name) != Options.model_fields[name].default:
            raise SettingError(Message("{} {}. Leave it out.", flag(name), why), name)


def _existing(options: Options) -> Origin:
    _refuse(
        options, _SIZES, Message("goes with --from-scratch, since a trained model keeps its own")
    )
    opened = open_model(
        options.model or DEFAULT_MODEL,
        options.tokenizer,
        options.num_attention_heads,
        options.base,
        options.adapter_strength,
    )
    file = None
    if types := opened.checkpoint.quantised_as:
        report.notice(
            Message(
                "The model is quantised ({}). The result keeps its rounding errors, and a LoRA is "
                "tied to this file. Tune the original model instead if you can get it.",
                types,
            )
        )
    if isinstance(opened.checkpoint.config, ConvConfig):
        saved = opened.files[0][0].value
        file = FairseqFile(as_options(saved), state.tensors_in(saved))
    return Origin(opened.checkpoint, opened.vocabulary.tokenizer, opened, file)


def _with_special_tokens(
    tokenizer: Tokenizer, options: Options, hints: TextHints, place: Path
) -> Tokenizer:
    if not options.special_tokens:
        return tokenizer
    (place / "marked").mkdir()
    tokens = options.special_tokens
    return new_tokenizers.with_special_tokens(tokenizer, tokens, hints, place / "marked")


def _with_tokenizer(origin: Origin, tokenizer: Tokenizer, options: Options) -> Origin:
    """Returns `origin` with `tokenizer`, which is the model's own plus the run's special tokens."""
    known = origin.tokenizer.rows
    special = () if origin.fairseq else options.special_tokens
    ids = {tokenizer.encode(token)[-1] for token in special}
    return replace(
        origin,
        tokenizer=tokenizer,
        new_ids=range(known, tokenizer.rows) or range(0),
        reserved_ids=tuple(sorted(token for token in ids if token < known)),
    )


def _new_tokenizer(
    options: Options, saved: Path | None, place: Path, texts: Callable[[], Iterator[str]]
) -> Found:
    _refuse(
        options, ("model", "base", "adapter_strength"), Message("cannot go with --from-scratch")
    )
    for_fairseq = options.from_scratch in ("lightconv", "dynamicconv")
    hints = TextHints(dictionary_start=2 if for_fairseq else None)
    if options.tokenizer:
        _refuse(
            options,
            ("vocab_size",),
            Message("is for a tokenizer that is learned, and one is given"),
        )
        found = open_tokenizer(resolve(options.tokenizer, weights=False, vocabulary=True), hints)
    elif saved:  # learning it again might give other ids
        return open_tokenizer(saved, hints)
    else:
        size = _LEARNED_TOKENS if options.vocab_size is None else options.vocab_size
        learn = new_tokenizers.learn_dictionary if for_fairseq else new_tokenizers.learn
        learn(_first_characters(texts()) if size else texts(), size, place)
        found = open_tokenizer(place, hints)
    return replace(found, tokenizer=_with_special_tokens(found.tokenizer, options, hints, place))


def _first_characters(texts: Iterator[str]) -> Iterator[str]:
    left = _CHARACTERS_TO_LEARN_FROM
    while left > 0 and (text := next(texts, None)) is not None:
        left -= len(text)
        yield text


def _new_model(options: Options, tokenizer: Tokenizer) -> Origin:
    if options.from_scratch == "gpt":
        return Origin(new_models.new_gpt(options, tokenizer.rows), tokenizer)
    if options.from_scratch == "rwkv":
        return Origin(new_models.new_rwkv(options, tokenizer.rows), tokenizer)
    checkpoint, file = new_models.new_lightconv(options, tokenizer.rows)
    return Origin(checkpoint, tokenizer, fairseq=file)


def save_tokenizer(found: Found, rows: int, folder: Path, opened: Opened | None) -> None:
    source = found.path
    try:
        write_tokenizer(found.tokenizer, rows, folder)
    except ModelError:  # it has no Hugging Face form, so only Solotron will read it
        shutil.copy(source, folder)
    if template := found.chat_template():
        template.save(folder)
    if opened:
        keep_side_files(opened, folder)
