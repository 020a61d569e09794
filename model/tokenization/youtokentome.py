"""YouTokenToMe vocabularies, with the text rules of ruGPT2 or of ru_transformers around them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import regex
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from mpu_compat.messages import Message
from mpu_compat.yttm import BPE
from mpu_compat.yttm_file import WORD_START

from ..errors import ModelError
from .base import END, Tokenizer, save_core

NEWLINE = "<|n|>"


@dataclass(frozen=True)
class Rules:
    """Patterns are run by `regex` here and by Oniguruma once exported, so they suit both."""

    name: str
    file_name: str
    before: tuple[tuple[str, str], ...]  # replacements before encoding
    runs: str | None  # matches the spans that are encoded separately
    after: tuple[tuple[str, str], ...]  # replacements after decoding
    unsettled: str  # an end of text that may yet become one of the `after` patterns
    fixed: str | None = None  # pieces that no `after` pattern ties to their neighbours


RUGPT2 = Rules(
    name="ruGPT2",
    file_name="vocab.bpe",
    before=(),
    runs=r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    after=(
        (r" (?=[.?!,])", ""),
        (r" ' ", "'"),
        (r" (?=n't|'m)", ""),
        (r" do not", " don't"),
        (r" (?='s|'ve|'re)", ""),
    ),
    unsettled=r"(?:(?<= do) no?|(?: |')[ ']*(?:n'?|v|r)?)+$",
    fixed=rf"{WORD_START}?(?:[^\x00-\x7f{WORD_START}]+|[.?!,]+)",
)
_W = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\u200c\u200d"  # `regex`'s \w, which Oniguruma's is not
RU_TRANSFORMERS = Rules(
    name="ru_transformers",
    file_name="encoder.model",
    before=((rf"(?<=[^{_W}\s])(?=[{_W}])", " "), (r"\n", f" {NEWLINE} ")),
    runs=None,
    after=(
        (r" ?<\|n\|> ?", "\n"),
        (rf"(?<=[\n(]|[^{_W}][«\"]) (?=[{_W}])", ""),
        (rf"(?<=[{_W}]-) (?=[{_W}])", ""),
    ),
    unsettled=r" *(?:<(?:\|(?:n\|?)?)?)?$",
)


class YouTokenToMe(Tokenizer):
    def __init__(self, path: Path, rows: int, megatron: bool) -> None:
        try:
            self._bpe = BPE(path, n_threads=1)
        except ValueError as error:
            raise ModelError(str(error)) from None
        vocabulary = self._bpe.vocabulary
        self._path, self.size = path, self._bpe.vocab_size()
        self.unknown_id = vocabulary.unk
        self.special_ids = tuple(
            i for i in (vocabulary.pad, vocabulary.bos, vocabulary.eos) if i >= 0
        )
        marked = WORD_START + NEWLINE in vocabulary.pieces or path.name == "encoder.model"
        plain_gpt2 = marked or (path.suffix == ".model" and not megatron)
        self.rules = rules = RU_TRANSFORMERS if plain_gpt2 else RUGPT2
        self._after = [(regex.compile(pattern), new) for pattern, new in rules.after]
        self.name = Message("YouTokenToMe with {}'s rules, {}", rules.name, path.name)
        # ruGPT2 ends a text with the first padding row, and never with <EOS>.
        self._has_end = rules is RUGPT2 and self.size < rows
        self.end_ids = (self.size,) if self._has_end else ()
        word_start = vocabulary.characters[WORD_START]
        self.start_id = (self.end_ids or self.encode("\n") or [word_start])[-1]

    def encode(self, text: str) -> list[int]:
        for pattern, new in self.rules.before:
            text = regex.sub(pattern, new, text)
        runs = regex.findall(self.rules.runs, text) if self.rules.runs else [text]
        return [token for run in self._bpe.encode(runs) for token in run]

    def decode(self, ids: list[int]) -> str:
        unk = self._bpe.vocabulary.unk
        text = self._bpe.decode([[token if token < self.size else unk for token in ids]])[0]
        for pattern, new in self._after:
            text = pattern.sub(new, text)
        return text

    def unsettled(self, text: str) -> int:
        found = regex.search(self.rules.unsettled, text[-12:].replace("\n", "."))
        return len(found[0]) if found else 0

    def fixed_piece(self, token: int) -> str | None:
        if token >= self.size or self.rules.fixed is None:
            return None
        if not regex.fullmatch(self.rules.fixed, self._bpe.id_to_subword(token)):
            return None
        return self.decode([token, token])[len(self.decode([token])) :]

    def save(self, folder: Path) -> None:
        vocabulary, rules = self._bpe.vocabulary, self.rules
        pieces = vocabulary.pieces + [END] * self._has_end
        if vocabulary.characters[WORD_START] == 0 or len(set(pieces)) < len(pieces):
            raise ModelError(
                Message(
                    "{} repeats a piece or gives id 0 to the word marker, and a Hugging Face "
                    "tokenizer cannot do the same. Use this model with `generate` instead.",
                    self._path.name,
                )
            )
        merges = [(pieces[left], pieces[right]) for left, right, _ in vocabulary.rules]
        ids = {piece: token for token, piece in enumerate(pieces)}
        core = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<UNK>", fuse_unk=True))
        core.normalizer = normalizers.Sequence(
            [normalizers.Replace(Regex(pattern), new) for pattern, new in rules.before]
        )
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *([pre_tokenizers.Split(Regex(rules.runs), "isolated")] if rules.runs else []),
                pre_tokenizers.Split(Regex(f"[ \t\n\v\f\r{WORD_START}]+"), "removed"),
                pre_tokenizers.Metaspace(WORD_START, prepend_scheme="always"),
            ]
        )
        core.decoder = decoders.Sequence(
            [
                decoders.Replace(WORD_START, " "),
                decoders.Fuse(),
                decoders.Strip(" ", 1, 0),
                *(decoders.Replace(Regex(pattern), new) for pattern, new in rules.after),
            ]
        )
        # Special tokens in the input are encoded as ordinary text.
        core.encode_special_tokens = True
        end = END if self._has_end else "<EOS>" if vocabulary.eos >= 0 else "<UNK>"
        save_core(core, folder, {"unk_token": "<UNK>", "bos_token": end, "eos_token": end})
        shutil.copyfile(self._path, folder / rules.file_name)  # Solotron itself loads this file
