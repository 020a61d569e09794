"""A SentencePiece model as a tokenizer of the `tokenizers` library, for `convert`."""

from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from ..errors import ModelError
from .sentencepiece_rules import SPACE, mark_spaces, merges_by_score

_Kind = ModelProto.SentencePiece


def as_core(serialized: bytes) -> Any:
    proto = ModelProto.FromString(serialized)
    trainer, rules = proto.trainer_spec, proto.normalizer_spec
    if trainer.treat_whitespace_as_suffix or trainer.model_type == TrainerSpec.WORD:
        raise ModelError(
            "This SentencePiece model has whole words, or spaces after its pieces, and a Hugging "
            "Face tokenizer cannot do the same. Use the model with `generate` instead."
        )
    core = tokenizers.Tokenizer(_model(proto))
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(rf"\A +|[ {SPACE}]+\z| +(?= )"), ""))
    mark_spaces(core, steps, rules.add_dummy_prefix)
    core.pre_tokenizer = _pre_tokenizer(proto.pieces)
    special = (p.piece for p in proto.pieces if p.type in (_Kind.CONTROL, _Kind.UNKNOWN))
    core.add_special_tokens([AddedToken(name, normalized=False) for name in special])
    return core


def _pre_tokenizer(pieces: Any) -> Any:
    """Returns a pre-tokenizer that splits text as SentencePiece does.

    A user-defined symbol is never merged with its neighbours. The name of a special token or a byte
    token must not encode to that token, so it is split after its first character.
    """

    def exactly(text: str) -> str:
        return "".join(f"\\x{{{ord(character):x}}}" for character in text)

    symbols = sorted((p.piece for p in pieces if p.type == _Kind.USER_DEFINED), key=len)
    names = [p.piece for p in pieces if p.type not in (_Kind.NORMAL, _Kind.USER_DEFINED)]
    whole = "|".join(map(exactly, reversed(symbols))) or "(?!)"
    broken = "|".join(f"{exactly(name[:1])}(?={exactly(name[1:])})" for name in names)
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(whole), "isolated"),
            pre_tokenizers.Split(Regex(broken), "merged_with_previous"),
        ]
    )


def _model(proto: Any) -> Any:
    trainer, pieces = proto.trainer_spec, proto.pieces
    unknown = next(i for i, piece in enumerate(pieces) if piece.type == _Kind.UNKNOWN)
    if trainer.model_type == TrainerSpec.UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in pieces]
        return models.Unigram(scores, unknown, trainer.byte_fallback)
    ids = {piece.piece: token for token, piece in enumerate(pieces)}
    normal = {piece.piece: piece.score for piece in pieces if piece.type == _Kind.NORMAL}
    whole = [piece.piece for piece in pieces if piece.type == _Kind.USER_DEFINED]
    return models.BPE(
        ids,
        merges_by_score(normal),
        unk_token=pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=bool(whole),
    )
