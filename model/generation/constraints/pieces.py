"""A model's vocabulary as llguidance sees it: the bytes of each token."""

from collections.abc import Collection

import llguidance

from ...tokenization.base import Tokenizer

_SPECIAL_MARK = b"\xff"  # llguidance reserves this byte, which UTF-8 never uses
_LONGEST_FORCED = 256  # bytes; of a forced text, only the first token is needed


class Pieces:
    """The attributes and the call are those that `llguidance.TokenizerWrapper` asks for.

    llguidance needs an end token, which some models lack. So it gets one past the embedding's
    rows, and the model's own end tokens are allowed wherever that one is. Where words carry the
    space after them, each token comes once more after that, without its space.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, rows: int, never: Collection[int]) -> None:
        self._tokenizer, self._prefix = tokenizer, len(tokenizer.encode(""))
        special = {*never, *tokenizer.end_ids, *tokenizer.special_ids, tokenizer.unknown_id}
        pieces = [b"" if token in special else tokenizer.piece(token) for token in range(rows)]
        self.text_bytes = [b"" if _SPECIAL_MARK in piece else piece for piece in [*pieces, b""]]
        bare = [
            piece[:-1] * piece.endswith(b" ") for piece in self.text_bytes if tokenizer.spaces_trail
        ]
        pieces = self.text_bytes + bare
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate(pieces)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self.eos_token_id = rows
        self._ids = {piece: token for token, piece in enumerate(self.text_bytes) if piece}
        self._longest = max(map(len, self._ids), default=0)

    @property
    def has_every_byte(self) -> bool:
        """Forced text may end within a character, so only such a vocabulary can be forced."""
        return all(bytes([byte]) in self._ids for byte in range(0x20, 0xC0))

    def for_llguidance(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, forced: bytes) -> list[int]:
        """Tokenizes text that the grammar forces, such as a key, as the model would expect it.

        A tokenizer may add or drop a space at the start of a text. Longest matches serve then.
        """
        head = forced[:_LONGEST_FORCED].decode(errors="ignore")
        ids = self._tokenizer.encode(head)[self._prefix :]
        known = all(token < self.eos_token_id and self.text_bytes[token] for token in ids)
        if not known or b"".join(self.text_bytes[token] for token in ids) != head.encode():
            return self._longest_matches(head.encode())
        return ids

    def _longest_matches(self, text: bytes) -> list[int]:
        ids = []
        while text:
            starts = (text[:size] for size in range(min(len(text), self._longest), 0, -1))
            if not (piece := next((start for start in starts if start in self._ids), None)):
                break
            ids.append(self._ids[piece])
            text = text[len(piece) :]
        return ids
