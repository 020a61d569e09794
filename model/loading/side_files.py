"""Copies the files and settings that other tools need, beyond the weights, config and tokenizer."""

import shutil
from contextlib import suppress
from pathlib import Path

from ..checkpoints import generation_settings
from ..checkpoints.options import Options, read_json
from ..checkpoints.parts import FOR_OTHER_TOOLS
from ..errors import ModelError
from ..files.whole_files import write_json
from ..tokenization.declarations import FLAGS, LISTS, Declarations, piece_of
from .assemble import Opened

# llama.cpp's converter reads the first. The others serve transformers' older tokenizers.
_VOCABULARIES = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt")
_TOKENIZER_SETTINGS = (
    *("model_max_length", "padding_side", "truncation_side", "model_input_names"),
    "processor_class",
)


def keep_side_files(opened: Opened, folder: Path) -> None:
    """Adds the side files to `folder`, which holds our tokenizer already. No code is copied."""
    sources = [
        part.folder for part in (opened.source.adapter, opened.source) if part and not part.is_gguf
    ]
    vocabulary = opened.vocabulary.path
    for source in sources:
        _copy(source, FOR_OTHER_TOOLS, folder)
    if (folder / generation_settings.FILE).is_file():
        _keep_generation_settings(opened, sources, folder)
    if (folder / "tokenizer.json").is_file() and not opened.vocabulary.is_embedded:
        if vocabulary.name in ("tokenizer.json", *_VOCABULARIES):
            _copy(vocabulary.parent, _VOCABULARIES, folder)
        _keep_tokenizer_settings(Declarations.read(vocabulary.parent).settings, folder)


def _copy(source: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        target = folder / file.relative_to(source)
        if file.is_file() and not target.exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def _keep_generation_settings(opened: Opened, sources: list[Path], folder: Path) -> None:
    theirs = generation_settings.in_old_config(opened.source.settings)
    files = (source / generation_settings.FILE for source in sources)
    if file := next(filter(Path.is_file, files), None):
        with suppress(ModelError):  # `open_model` has reported a damaged file already
            theirs = {key: value for key, value in read_json(file).items() if key[:1] != "_"}
    ours = read_json(folder / generation_settings.FILE)
    listed = theirs.get("suppress_tokens")
    # Rows that were padding may have become new tokens.
    known = range(opened.vocabulary.tokenizer.size)
    suppressed = [token for token in listed if token in known] if isinstance(listed, list) else []
    ours["suppress_tokens"] = suppressed + (ours["suppress_tokens"] or []) or None
    write_json(folder / generation_settings.FILE, theirs | ours)


def _keep_tokenizer_settings(theirs: Options, folder: Path) -> None:
    added = read_json(folder / "tokenizer.json")["added_tokens"]
    special = {token["content"] for token in added if token["special"]}

    def names_special_tokens(key: str, value: object) -> bool:
        """Whether the key names only special tokens. transformers would make any others special."""
        if key in LISTS and isinstance(value, dict | list):
            named = value.values() if isinstance(value, dict) else value
            return set(map(piece_of, named)) <= special
        return key.endswith("_token") and piece_of(value) in special

    kept = {
        key: value
        for key, value in theirs.items()
        if key in _TOKENIZER_SETTINGS or names_special_tokens(key, value)
    }
    if (folder / "tokenizer.model").is_file():  # that file does not hold the added tokens
        kept["added_tokens_decoder"] = {
            token["id"]: {key: token[key] for key in ("content", *FLAGS)} for token in added
        }
    write_json(folder / "tokenizer_config.json", kept | read_json(folder / "tokenizer_config.json"))
