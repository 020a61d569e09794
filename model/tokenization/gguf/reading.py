"""Builds the tokenizer that a GGUF file's metadata describes, with llama.cpp's rules."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers

from mpu_compat.messages import Message

from ... import report
from ...checkpoints.options import shown
from ...checkpoints.record import TextHints
from ...errors import ModelError, Unsupported
from ..base import Tokenizer
from ..chat_template import ChatTemplate
from ..declarations import Declarations
from ..sentencepiece_rules import mark_spaces, merges_by_score
from ..standard import StandardTokenizer, set_prefix
from .splitting import BY_NAME

Metadata = Mapping[str, Any]
PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
PHI3 = re.compile("phi-?3", re.IGNORECASE)  # in `general.name`, it changes llama.cpp's tokenizer
# llama.cpp ends a text at a token with one of these names, whatever the file says.
END_NAMES = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOT>", "[EOT]"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    *("<|fim_pad|>", "<fim_pad>", "<PAD>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_GIVE_THE_ORIGINAL = Message("Give the original model's tokenizer as --tokenizer.")


class _Vocabulary:
    """The metadata's tokens, checked, and without the padding at their end."""

    def __init__(self, metadata: Metadata, rows: int) -> None:
        self._metadata = metadata
        pieces = self.array("tokens", str)
        kinds = self.array("token_type", int, len(pieces), TokenType.NORMAL)
        size = min(rows, len(pieces))
        while size and kinds[size - 1] == TokenType.UNUSED:
            size -= 1
        if not size:
            _damaged("tokens")
        self.pieces, self.kinds = pieces[:size], kinds[:size]
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        for token, piece in enumerate(self.pieces):
            if self.ids.get(piece) != token:  # it is empty, or a later token has the same text
                self.pieces[token], self.kinds[token] = f"[unnamed {token}]", TokenType.UNUSED
                self.ids[self.pieces[token]] = token
        self.named_ends = [self.ids[name] for name in END_NAMES if name in self.ids]
        for token in self.named_ends:
            self.kinds[token] = TokenType.CONTROL

    def get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(PREFIX + name, default)

    def array(self, name: str, kind: Any, least: int = 0, filler: Any = None) -> list[Any]:
        values = self.get(name, [filler] * least if filler is not None else None)
        if not isinstance(values, list | bytes) or len(values) < least:
            _damaged(name)
        if values and not isinstance(values[0], kind):  # a GGUF array has one type
            _damaged(name)
        return list(values)

    def token(self, name: str, default: int | None = None) -> int | None:
        token = self.get(f"{name}_token_id", default)
        return token if type(token) is int and 0 <= token < len(self.pieces) else None

    @property
    def scores(self) -> list[float]:
        return self.array("scores", int | float, len(self.pieces), 0.0)


def _damaged(name: str) -> NoReturn:
    raise ModelError(
        Message(
            "The GGUF file's tokenizer is missing or damaged ({}). {}",
            PREFIX + name,
            _GIVE_THE_ORIGINAL,
        )
    )


def load(metadata: Metadata, rows: int) -> tuple[Tokenizer, ChatTemplate | None]:
    vocabulary = _Vocabulary(metadata, rows)
    kind, pieces = vocabulary.get("model"), vocabulary.pieces
    builders = {"gpt2": _byte_level, "llama": _merged_by_score, "t5": _unigram}
    if not isinstance(kind, str) or kind not in builders:
        raise Unsupported(Message("the GGUF tokenizer {}", shown(kind)), _GIVE_THE_ORIGINAL)
    core, name, starts_by_default = builders[kind](vocabulary)
    _add_whole_tokens(core, vocabulary, bool(PHI3.search(str(metadata.get("general.name")))))

    start = vocabulary.token("bos", 1 if kind == "llama" else None)
    end = vocabulary.token("eos", 2 if kind == "llama" else None)
    if start is not None and vocabulary.get("add_bos_token", starts_by_default):
        set_prefix(core, [start])
    named = {"bos_token": start, "eos_token": end, "unk_token": vocabulary.token("unknown")}
    roles = {role: pieces[token] for role, token in named.items() if token is not None}
    declared = Declarations(roles, {}, "", "", exist=True)
    tokenizer = StandardTokenizer(f"GGUF {name}", core, declared, rows, TextHints())
    listed = vocabulary.array("eos_token_ids", int, filler=0)
    ends = [end, vocabulary.token("eot"), vocabulary.token("eom"), *listed, *vocabulary.named_ends]
    tokenizer.end_ids = tuple(
        dict.fromkeys(i for i in ends if i is not None and 0 <= i < len(pieces))
    )
    source = metadata.get(TEMPLATE)
    return tokenizer, ChatTemplate(source, roles) if source and isinstance(source, str) else None


def _add_whole_tokens(core: Any, vocabulary: _Vocabulary, as_phi3: bool) -> None:
    """Adds the tokens that are found in a text before it is split. Phi-3's take the next spaces."""
    whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    core.add_tokens(
        [
            AddedToken(
                piece,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=as_phi3 and piece not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for piece, kind in zip(vocabulary.pieces, vocabulary.kinds)
            if kind in whole
        ]
    )


def _byte_level(vocabulary: _Vocabulary) -> tuple[Any, str, bool]:
    name, ids = vocabulary.get("pre") or "default", vocabulary.ids
    if not isinstance(name, str) or name not in BY_NAME:
        raise Unsupported(Message("the GGUF pre-tokenizer {}", shown(name)), _GIVE_THE_ORIGINAL)
    if name == "default":
        report.notice(
            Message(
                "This GGUF file does not say how text is split into words, so llama.cpp's default "
                "rule is used, which may make the text worse. {}",
                _GIVE_THE_ORIGINAL,
            )
        )
    splitting, parted = BY_NAME[name], (m.partition(" ") for m in vocabulary.array("merges", str))
    merges = [(a, b) for a, _, b in parted if a in ids and b in ids and a + b in ids]
    core = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    core.pre_tokenizer, core.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    if vocabulary.get("normalizer.nfc"):
        core.normalizer = normalizers.NFC()
    return core, f"byte-level BPE, {name}", splitting.whole_words


def _merged_by_score(vocabulary: _Vocabulary) -> tuple[Any, str, bool]:
    ids, scores = vocabulary.ids, vocabulary.scores
    merges = merges_by_score({piece: scores[token] for piece, token in ids.items()})
    unknown = vocabulary.token("unknown", 0 if vocabulary.kinds[0] == TokenType.UNKNOWN else None)
    name = None if unknown is None else vocabulary.pieces[unknown]
    core = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=name, byte_fallback=True))
    mark_spaces(core, [], vocabulary.get("add_space_prefix", True))
    return core, "SentencePiece BPE", True


def _unigram(vocabulary: _Vocabulary) -> tuple[Any, str, bool]:
    if (unknown := vocabulary.token("unknown", 2)) is None:
        _damaged("unknown_token_id")
    scored = [(piece, float(score)) for piece, score in zip(vocabulary.pieces, vocabulary.scores)]
    core, steps = tokenizers.Tokenizer(models.Unigram(scored, unknown, False)), list[Any]()
    if table := vocabulary.array("precompiled_charsmap", int, filler=0):
        try:
            steps.append(normalizers.Precompiled(bytes(value & 255 for value in table)))
        except Exception:  # the library raises plain Exception
            _damaged("precompiled_charsmap")
    if vocabulary.get("remove_extra_whitespaces"):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    mark_spaces(core, steps, vocabulary.get("add_space_prefix", False))
    return core, "SentencePiece unigram", False
