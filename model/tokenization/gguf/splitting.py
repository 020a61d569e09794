"""The pre-tokenizers that `tokenizer.ggml.pre` names: how byte-level BPE splits text into words.

llama.cpp applies a name's patterns in turn, each to the parts that the one before has left.
"""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_THREE_DIGITS = "[0-9][0-9][0-9]"


def _like_gpt4(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, signs, _SPACES])


def _by_case(digits: str, ending: str = "") -> str:
    words = (f"{_LEAD}{case}{ending}" for case in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True)
class Splitting:
    names: tuple[str, ...]  # the first is the one that is written
    patterns: tuple[str, ...]
    # A word that is in the vocabulary is taken whole, whatever the merges would make of it. In
    # llama.cpp these tokenizers also add the start token, unless the file says otherwise.
    whole_words: bool = False

    def pre_tokenizer(self) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, as_bytes])


SPLITTINGS = (
    Splitting(("gpt-2", "phi-2", "mpt", "olmo", "gigachat"), (_GPT2,)),
    # Unlike most others, llama.cpp decodes `smollm` without removing spaces before punctuation.
    Splitting(("smollm", "starcoder", "refact", "command-r", "codeshell"), (r"\p{N}", _GPT2)),
    Splitting(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_like_gpt4(r"\p{N}"),)),
    Splitting(("qwen35",), (_like_gpt4(r"\p{N}", r"\p{L}\p{M}"),)),
    Splitting(("llama-bpe", "llama3", "llama-v3", "falcon3"), (_like_gpt4(r"\p{N}{1,3}"),), True),
    Splitting(("dbrx", "smaug-bpe"), (_like_gpt4(r"\p{N}{1,3}"),)),
    Splitting(("tekken",), (_by_case(r"\p{N}"),), True),
    Splitting(("gpt-4o",), (_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
    Splitting(("bloom", "poro-chat", "gpt3-finnish"), (r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    Splitting(("falcon",), (r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)),
    Splitting(
        ("deepseek-coder",),
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            r"\p{N}",
        ),
    ),
    Splitting(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
)
BY_NAME = {name: splitting for splitting in SPLITTINGS for name in splitting.names}
