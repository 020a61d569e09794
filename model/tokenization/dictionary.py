"""fairseq's `dict.txt`, with subword-nmt's merges where the model was trained on them."""

import shutil
from itertools import pairwise
from pathlib import Path

from mpu_compat.messages import Message

from .. import report
from ..checkpoints.options import read_text
from ..checkpoints.parts import BPE_CODES
from ..errors import ModelError
from .base import Tokenizer

SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
_BOS, _PAD, _EOS, _UNK = range(4)
_JOINER = "@@"
_LONGEST_WORD = 1000  # merging is quadratic in a word's length


def _lines(path: Path) -> list[str]:
    """Splits only at line feeds, since `splitlines` also splits at some symbols' characters."""
    return [line.strip("\r \t") for line in read_text(path).split("\n") if line.strip("\r \t")]


class Dictionary(Tokenizer):
    end_ids = (_EOS,)
    unknown_id = _UNK
    spaces_trail = True

    def __init__(self, path: Path, start: int) -> None:
        self._symbols = list(SPECIAL_SYMBOLS)
        self._files = {"dict.txt": path}
        self._uncut: set[str] = set()  # symbols with a count of 0: added by hand, so never split
        for line in _lines(path):
            symbol, _, number = line.removesuffix(" #fairseq:overwrite").rpartition(" ")
            if not symbol or not number.isdecimal():
                raise ModelError(
                    Message(
                        "{} should contain a symbol and a count on each line, not {}. Give the "
                        "dict.txt that the model was trained with.",
                        path,
                        repr(line[:40]),
                    )
                )
            self._symbols.append(symbol)
            if number == "0":
                self._uncut.add(symbol)
        self._ids = {symbol: token for token, symbol in enumerate(self._symbols)}
        self.name, self.size, self.start_id = f"fairseq, {path.name}", len(self._symbols), start
        made_up = (token for symbol, token in self._ids.items() if symbol.startswith("madeupword"))
        self.banned_ids = (_PAD, *made_up)

        self._ranks: dict[tuple[str, ...], int] = {}
        self._attached_end = True  # from version 0.2, </w> is part of a word's last character
        if any(symbol.endswith(_JOINER) for symbol in self._symbols):
            self._read_codes(path.parent)

    def _read_codes(self, folder: Path) -> None:
        files = filter(Path.is_file, sorted(folder.iterdir()))
        codes = next((file for file in files if BPE_CODES.fullmatch(file.name)), None)
        if codes is None:
            report.notice(
                Message(
                    "The dictionary has subwords, but there is no bpecodes file in {}. Until "
                    "you put it there, words that are not in the dictionary become <unk>.",
                    folder,
                )
            )
            return
        lines, self._files["bpecodes"] = _lines(codes), codes
        self._attached_end = lines[:1] == ["#version: 0.2"] or len("".join(lines[:1]).split()) == 3
        merges = [tuple(line.split(" ")[:2]) for line in lines if not line.startswith("#version")]
        self._ranks = {pair: rank for rank, pair in reversed(list(enumerate(merges)))}
        self.name += f" and {codes.name}"

    def _subwords(self, word: str) -> list[str]:
        if "bpecodes" not in self._files or len(word) > _LONGEST_WORD or word in self._uncut:
            return [word]
        parts = [*word[:-1], f"{word[-1]}</w>"] if self._attached_end else [*word, "</w>"]
        while pairs := [pair for pair in pairwise(parts) if pair in self._ranks]:
            best, merged = min(pairs, key=self._ranks.__getitem__), [parts[0]]
            for part in parts[1:]:
                if (merged[-1], part) == best:
                    merged[-1] += part
                else:
                    merged.append(part)
            parts = merged
        parts = [part for part in [*parts[:-1], parts[-1].removesuffix("</w>")] if part]
        return [part + _JOINER for part in parts[:-1]] + parts[-1:]

    def encode(self, text: str) -> list[int]:
        parts = (part for word in text.split() for part in self._subwords(word))
        return [self.start_id, *(self._ids.get(part, _UNK) for part in parts)]

    def decode(self, ids: list[int]) -> str:
        words = [self._symbols[i] for i in ids if i not in (_BOS, _EOS) and i < self.size]
        return " ".join(words).replace(f"{_JOINER} ", "").removesuffix(_JOINER)

    def unsettled(self, text: str) -> int:
        return 0

    def save(self, folder: Path) -> None:
        """Copies fairseq's own files, since this tokenizer has no Hugging Face form."""
        for name, path in self._files.items():
            shutil.copyfile(path, folder / name)
