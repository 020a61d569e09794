"""The YouTokenToMe model file, read and checked: the real package checks nothing."""

import json
from dataclasses import dataclass
from pathlib import Path

from mpu_compat.messages import Message

WORD_START = "\u2581"
SPECIAL_PIECES = ("<UNK>", "<PAD>", "<BOS>", "<EOS>")
MAX_FILE_BYTES = 64 << 20
MAX_PIECE_CHARACTERS = 64 << 20  # in all; each rule can double a piece's length


@dataclass(frozen=True)
class Vocabulary:
    characters: dict[str, int]
    rules: list[tuple[int, int, int]]  # left, right, result; best first
    pieces: list[str]
    unk: int
    pad: int  # this and the next two are -1 when absent
    bos: int
    eos: int
    plain_ascii: bool  # the real package reads nothing else


def _text(raw: bytes) -> str:
    return raw.decode(json.detect_encoding(raw), errors="replace")


def looks_like_vocabulary(path: Path) -> bool:
    """Checks the file's first line, since other tokenizers also use `.bpe` and `.model`."""
    with path.open("rb") as file:
        first = _text(file.read(64)).strip().partition("\n")[0].split()
    return len(first) == 2 and all(word.isascii() and word.isdigit() for word in first)


def read_vocabulary(path: Path) -> Vocabulary:
    if not path.is_file():
        raise ValueError(Message("There is no YouTokenToMe model at {}.", path))
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return _parse(path.read_bytes())
    except ValueError as error:
        raise ValueError(
            Message("{} is not a usable YouTokenToMe model: {}. Download it again.", path, error)
        ) from None


def _parse(raw: bytes) -> Vocabulary:
    text = _text(raw)
    if text.strip("0123456789- \t\r\n"):
        raise ValueError("it holds something other than numbers")
    try:
        numbers = [int(word) for word in text.split()]
        character_count, rule_count = numbers[:2]
    except ValueError:
        raise ValueError("it does not begin with two counts, followed by numbers") from None
    rules_at = 2 + 2 * character_count
    expected = rules_at + 3 * rule_count + 4
    if character_count < 1 or rule_count < 0 or len(numbers) != expected:
        raise ValueError(f"its first line does not match its {len(numbers)} numbers")

    pieces: dict[int, str] = {}

    def define(token: int, piece: str) -> None:
        if token in pieces:
            raise ValueError(f"id {token} is defined twice")
        pieces[token] = piece

    characters = {}
    for code, token in zip(numbers[2:rules_at:2], numbers[3:rules_at:2]):
        if not 0 <= code <= 0x10FFFF or 0xD800 <= code <= 0xDFFF or chr(code) in characters:
            raise ValueError("a character is invalid or listed twice")
        characters[chr(code)] = token
        define(token, chr(code))

    rules = list(zip(*(numbers[rules_at + i : -4 : 3] for i in range(3))))
    total = 0
    for left, right, result in rules:
        if left not in pieces or right not in pieces:
            raise ValueError(f"the rule for id {result} uses an id that is not defined yet")
        total += len(pieces[left]) + len(pieces[right])
        if total > MAX_PIECE_CHARACTERS:
            raise ValueError("its pieces are implausibly long")
        define(result, pieces[left] + pieces[right])
    if len({rule[:2] for rule in rules}) < len(rules):
        raise ValueError("two rules join the same pair")

    unk, pad, bos, eos = specials = numbers[-4:]
    for token, piece in zip(specials, SPECIAL_PIECES):
        if token != -1:
            define(token, piece)
    if unk == -1 or WORD_START not in characters:
        raise ValueError("it lacks the unknown token or the word marker")
    if sorted(pieces) != list(range(len(pieces))):
        raise ValueError("its ids have gaps")
    ordered = [pieces[token] for token in range(len(pieces))]
    return Vocabulary(
        characters, rules, ordered, unk, pad, bos, eos, raw.isascii() and 0 not in raw
    )
