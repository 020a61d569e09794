"""Builds `tokenizers.Tokenizer` objects, called cores here, from vocabulary files alone."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mpu_compat.messages import Message

from ..checkpoints.options import Options, read_json, read_text
from ..errors import ModelError
from .sentencepiece_rules import SPACE

_WORD_END, _BYTE_SPACE = "</w>", "\u0120"
_BERT_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def from_description(path: Path) -> Any:
    """`path` is a `tokenizer.json`."""
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        if "model" in read_json(path):
            raise ModelError(
                Message("{} is not a usable tokenizer ({}). Download it again.", path, error)
            ) from None
    raise ModelError(
        Message("{} does not describe a tokenizer. Give the model's tokenizer.json.", path)
    )


def within_rows(core: Any, rows: int) -> Any:
    """Returns `core` without the added tokens whose ids lie past the embedding's last row."""
    beyond = {t.content for i, t in core.get_added_tokens_decoder().items() if i >= rows}
    if not beyond:
        return core
    description = json.loads(core.to_str())
    description["added_tokens"] = [t for t in description["added_tokens"] if t["id"] < rows]
    vocab = description["model"]["vocab"]
    if isinstance(vocab, list):  # a Unigram model may hold them too
        while len(vocab) > rows and vocab[-1][0] in beyond:
            vocab.pop()
    trimmed = tokenizers.Tokenizer.from_str(json.dumps(description))
    trimmed.encode_special_tokens = core.encode_special_tokens
    return trimmed


def from_pair(vocab: Path, merges: Path) -> Any:
    """Builds a BPE from a vocabulary and merges. The pieces imply one of three pre-tokenizers."""
    ids = read_json(vocab)
    lines = [line for line in read_text(merges).split("\n") if not line.startswith("#version")]
    pairs: Any = [tuple(line.strip("\r \t").split(" ")) for line in lines if line.strip()]
    if not all(type(i) is int for i in ids.values()) or sorted(ids.values()) != [*range(len(ids))]:
        raise ModelError(
            Message("{} does not number its pieces from 0 on. Download it again.", vocab)
        )
    if not all(len(pair) == 2 and {*pair, "".join(pair)} <= ids.keys() for pair in pairs):
        raise ModelError(
            Message("{} does not go with {}. Download both again.", merges, vocab.name)
        )
    unknown = "<unk>" if "<unk>" in ids else None
    if sum(piece.endswith(_WORD_END) for piece in ids) > 1:
        model = models.BPE(ids, pairs, unk_token=unknown, end_of_word_suffix=_WORD_END)
        core = tokenizers.Tokenizer(model)
        cased = any(map(str.isupper, ids))  # every letter in the training text is a piece
        core.normalizer = normalizers.BertNormalizer(strip_accents=False, lowercase=not cased)
        core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        core.decoder = decoders.BPEDecoder(_WORD_END)
    elif SPACE in ids:
        core = tokenizers.Tokenizer(models.BPE(ids, pairs, unk_token=unknown))
        core.normalizer = normalizers.NFKC()
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    elif _BYTE_SPACE in ids:
        core = tokenizers.Tokenizer(models.BPE(ids, pairs))
        return as_byte_level(core, add_prefix_space=False)
    else:
        raise ModelError(
            Message(
                "{} has no piece that marks a space, so it does not show how text was split. Give "
                "the tokenizer.json that goes with it.",
                vocab,
            )
        )
    core.add_special_tokens([unknown] if unknown else [])
    return core


def as_byte_level(core: Any, add_prefix_space: bool) -> Any:
    core.normalizer, core.decoder = None, decoders.ByteLevel()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    return core


@cache
def byte_letters() -> dict[int, str]:
    """Returns the printable character that stands for each byte in a byte-level vocabulary."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    own = {ord(letter): letter for letter in alphabet if ord(letter) < 256}
    others = [byte for byte in range(256) if byte not in own]
    return own | dict(zip(others, alphabet[len(own) :]))


def from_word_pieces(path: Path, settings: Options) -> Any:
    """Loads BERT's `vocab.txt` as GPT2-Chinese and Megatron use it: no [CLS] or [SEP] is added."""
    pieces = [line.rstrip("\r \t") for line in read_text(path).rstrip("\r\n \t").split("\n")]
    if "[UNK]" not in pieces:
        raise ModelError(
            Message(
                "{} is not a BERT vocabulary, since it has no [UNK], nor another kind that "
                "Solotron reads. Give the model's own tokenizer, using --tokenizer.",
                path,
            )
        )
    ids = {piece: token for token, piece in enumerate(pieces)}
    # A duplicate piece encodes to its later id. The earlier id gets a placeholder.
    ids |= {f"[twice {i}]": i for i, piece in enumerate(pieces) if ids[piece] != i}
    core = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    lowercase = settings.get("do_lower_case", not _is_cased(ids))
    core.normalizer = normalizers.BertNormalizer(lowercase=bool(lowercase))
    core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    core.add_special_tokens([special for special in _BERT_SPECIAL_TOKENS if special in ids])
    return core


def _is_cased(pieces: dict[str, Any]) -> bool:
    """Whether over 2% of the words have capitals. An uncased BERT vocabulary has almost none."""
    words = [piece for piece in pieces if len(piece) > 1 and piece.isalpha()]
    return sum(word != word.lower() for word in words) > len(words) / 50
