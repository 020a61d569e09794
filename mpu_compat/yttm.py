"""youtokentome's `BPE`: the real package when it works, else a built-in encoder with equal ids."""

import heapq
import importlib
import os
import random
import re
from collections.abc import Collection, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

from mpu_compat.yttm_file import WORD_START, read_vocabulary

__all__ = ["BPE", "OutputType"]

_WORD = re.compile(f"[^ \t\n\v\f\r{WORD_START}]+")


class OutputType(Enum):
    ID = 1
    SUBWORD = 2


def real_package() -> Any:
    """The compiled youtokentome, or None."""
    try:
        package = importlib.import_module("youtokentome")
        return package.hidden if package.BPE is BPE else package  # `install()` hides it
    except Exception:  # absent, or built for another Python
        return None


class BPE:
    def __init__(self, model: str | os.PathLike[str], n_threads: int = -1) -> None:
        self.model = os.fspath(model)
        self.vocabulary = vocabulary = read_vocabulary(Path(model))
        self._ranks = {(a, b): (rank, new) for rank, (a, b, new) in enumerate(vocabulary.rules)}
        self._ids = {piece: token for token, piece in enumerate(vocabulary.pieces)}
        self._package = real_package() if vocabulary.plain_ascii else None
        self._real = None
        if self._package:
            try:
                self._real = self._package.BPE(model=self.model, n_threads=n_threads)
            except Exception:  # on Windows it cannot open a path outside the code page
                self._package = None

    def encode(
        self,
        sentences: str | Sequence[str],
        output_type: OutputType = OutputType.ID,
        bos: bool = False,
        eos: bool = False,
        reverse: bool = False,
        dropout_prob: float = 0,
    ) -> Any:
        """A list of ids or pieces for a string, and a list of such lists for a list."""
        if not isinstance(output_type, OutputType):
            raise TypeError("output_type must be OutputType.ID or OutputType.SUBWORD.")
        if not 0 <= dropout_prob <= 1:
            raise ValueError("dropout_prob must lie between 0 and 1.")
        if (bos and self.vocabulary.bos < 0) or (eos and self.vocabulary.eos < 0):
            raise ValueError("This vocabulary has no such <BOS> or <EOS> token.")
        if self._real and self._package:
            kind = self._package.OutputType[output_type.name]
            return self._real.encode(sentences, kind, bos, eos, reverse, dropout_prob)

        field = 0 if output_type is OutputType.ID else 1
        words: dict[str, list[tuple[int, str]]] = {}

        def one(sentence: str) -> list[Any]:
            tokens = [(self.vocabulary.bos, "<BOS>")] * bos
            for word in _WORD.findall(sentence):
                if dropout_prob or word not in words:
                    words[word] = self._encode_word(word, dropout_prob)
                tokens += words[word]
            tokens += [(self.vocabulary.eos, "<EOS>")] * eos
            return [token[field] for token in (reversed(tokens) if reverse else tokens)]

        return one(sentences) if isinstance(sentences, str) else [one(s) for s in sentences]

    def _encode_word(self, word: str, dropout: float) -> list[tuple[int, str]]:
        """Apply the best rule at its leftmost place until none applies."""
        text, known, unk = WORD_START + word, self.vocabulary.characters, self.vocabulary.unk
        # A token is named by its first character's index; a run of unknown ones is one token.
        starts = [i for i, c in enumerate(text) if c in known or text[i - 1] in known]
        tokens = {start: known.get(text[start], unk) for start in starts}
        after = dict(zip(starts, [*starts[1:], len(text)]))
        before = dict(zip(starts, [-1, *starts]))
        offers: list[tuple[int, int]] = []

        def rule_at(start: int) -> tuple[int, int] | None:
            if start not in tokens or after[start] not in tokens:
                return None
            return self._ranks.get((tokens[start], tokens[after[start]]))

        def offer(start: int) -> None:
            if rule := rule_at(start):
                heapq.heappush(offers, (rule[0], start))

        for start in starts:
            offer(start)
        skipped: list[int] = []
        while offers:
            rank, start = heapq.heappop(offers)
            rule = rule_at(start)
            if rule is None or rule[0] != rank:
                continue  # one of the pair has been merged since the offer
            if dropout and random.random() < dropout:
                skipped.append(start)
                continue
            tokens[start] = rule[1]
            del tokens[after[start]]
            after[start] = after[after[start]]
            before[after[start]] = start
            for place in {before[start], start, *skipped}:
                offer(place)
            skipped.clear()
        if tokens[0] == 0:  # the real package takes a leading id 0 for an empty slot
            del tokens[0]
        return [(token, text[start : after[start]]) for start, token in tokens.items()]

    def decode(self, ids: list[Any], ignore_ids: Collection[int] | None = None) -> list[str]:
        """One string for each list of ids; a flat list counts as one."""
        if not isinstance(ids, list):
            raise TypeError("ids must be a list of ids, or a list of such lists.")
        ignored = set(ignore_ids or ())
        rows = [ids] if ids and isinstance(ids[0], int) else ids
        texts = ("".join(self.id_to_subword(i) for i in row if i not in ignored) for row in rows)
        return [text.replace(WORD_START, " ").removeprefix(" ") for text in texts]

    def vocab_size(self) -> int:
        return len(self.vocabulary.pieces)

    def vocab(self) -> list[str]:
        return list(self.vocabulary.pieces)

    def subword_to_id(self, subword: str) -> int:
        return self._ids.get(subword, self.vocabulary.unk)

    def id_to_subword(self, id: int) -> str:
        if not 0 <= id < self.vocab_size():
            raise ValueError(f"Id {id} is outside this vocabulary of {self.vocab_size()} tokens.")
        return self.vocabulary.pieces[id]

    def __reduce__(self) -> tuple[type["BPE"], tuple[str]]:
        return BPE, (self.model,)
