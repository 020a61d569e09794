"""Chooses how a tokenizer is written as GGUF, and says where llama.cpp will differ from it.

Our reader of GGUF tokenizers follows llama.cpp, so each description is tried by reading it back.
"""

from dataclasses import dataclass, replace
from functools import reduce

from mpu_compat.messages import Message

from ... import report
from ...chat.format import ChatFormat
from ...chat.probes import turns_of
from ...errors import some
from ...tokenization.base import Tokenizer
from ...tokenization.gguf import reading
from ...tokenization.gguf.reading import PHI3, PREFIX, TEMPLATE
from ...tokenization.gguf.writing import Described, descriptions
from ...tokenization.youtokentome import RUGPT2, YouTokenToMe

_RARE = "кот 🦙 cat 鱻"
_PROBES = {
    Message("ordinary sentences"): (
        "It's a cat, and we'll see if HE'S right (or not)!",
        "Жил-был кот. «Где же он?» — спросила Анна, и ушла!",
    ),
    Message("numbers"): ("In 1999 it cost $1234567.89", "в 2024 году"),
    Message("line breaks and runs of spaces"): (" one  two\nthree\n\n    four\tfive ",),
    Message("characters that it has no token for"): (_RARE,),
    Message("accents that are typed separately"): ("и\u0306од cafe\u0301",),
}
_CHAT = turns_of(
    *("system", "Be brief!", "user", "Привет! Who are you?"),
    *("assistant", "Я кот", "user", "Why"),
)
_CHATS = Message("the special tokens of a chat")


@dataclass(frozen=True)
class Vocabulary:
    described: Described
    theirs: Tokenizer  # as llama.cpp will cut text
    differences: dict[str, tuple[list[int], list[int]]]  # our ids and its, by the kind of text

    @property
    def start_text(self) -> str:
        """The start token that llama.cpp puts before every prompt, or an empty text."""
        return self.theirs.decode(self.theirs.encode(""))


def describe(tokenizer: Tokenizer, chat: ChatFormat | None, name: str) -> Vocabulary:
    """For a chat model, it prefers the description that gives a chat the same tokens."""
    ends = tuple(dict.fromkeys([*tokenizer.end_ids, *(chat.stop_ids if chat else ())]))
    roles = chat.template.special_tokens if chat else {}
    tried = [_tried(one, tokenizer, chat, name) for one in descriptions(tokenizer, ends, roles)]
    best = min(tried, key=lambda one: (_CHATS in one.differences, _distance(one)))
    _tell_of_differences(best, tokenizer, ends)
    return best


def _distance(vocabulary: Vocabulary) -> int:
    """Counts the tokens that only one of the two tokenizers gives."""
    return sum(len(set(ours) ^ set(its)) + 1 for ours, its in vocabulary.differences.values())


def _known(tokenizer: Tokenizer, text: str) -> str:
    """Removes the characters that have no token, so that only one probe reports those."""
    unknown = tokenizer.unknown_characters(text)
    if text != _RARE:
        unknown |= {one for one in text if tokenizer.unknown_id in tokenizer.encode(one)}
    return "".join(character for character in text if character not in unknown)


def _tried(
    described: Described, tokenizer: Tokenizer, chat: ChatFormat | None, name: str
) -> Vocabulary:
    metadata, prefix = dict(described.metadata), tokenizer.encode("")
    has_phi3s_tokens = {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(metadata[f"{PREFIX}tokens"])
    name = PHI3.sub("Phi 3", name)
    metadata["general.name"] = name + " (Phi-3)" * (described.takes_spaces and has_phi3s_tokens)
    chat_text, chat_ids = "", []
    if chat:
        turns = chat.adapted([t | {"content": _known(tokenizer, t["content"])} for t in _CHAT])
        [chat_text] = chat.renderer.render(turns, [(len(turns), True)])
        chat_ids = chat.spelling.encode(chat_text)
        metadata[TEMPLATE] = chat.template.source
        metadata[f"{PREFIX}add_bos_token"] &= chat_ids[:1] == prefix[:1]
    theirs = reading.load(metadata, described.size)[0]

    differences: dict[str, tuple[list[int], list[int]]] = {}
    their_prefix = theirs.encode("")
    if chat and chat_ids != (ids := theirs.with_one_start(theirs.encode(chat_text))):
        differences[_CHATS] = chat_ids, ids
    for kind, texts in _PROBES.items():
        for text in (_known(tokenizer, text) for text in texts):
            pair = tokenizer.encode(text)[len(prefix) :], theirs.encode(text)[len(their_prefix) :]
            if pair[0] != pair[1]:
                differences.setdefault(kind, pair)
    return Vocabulary(replace(described, metadata=metadata), theirs, differences)


def _tell_of_differences(vocabulary: Vocabulary, ours: Tokenizer, ends: tuple[int, ...]) -> None:
    theirs, differences = vocabulary.theirs, vocabulary.differences
    pieces = vocabulary.described.metadata[f"{PREFIX}tokens"]
    if isinstance(ours, YouTokenToMe) and ours.rules is RUGPT2:
        report.notice(
            "ruGPT2's tokenizer makes a separate word of every punctuation mark and number, and "
            "llama.cpp cannot. There, put spaces around punctuation in a prompt, as in “кот . "
            "Утром”, and keep it on one line. The model's text will have those spaces too."
        )
    elif isinstance(ours, YouTokenToMe):
        report.notice(
            "ru_transformers' tokenizer puts a space after a hyphen, bracket, quotation mark or "
            "line break that a word follows, and llama.cpp cannot. There, add those spaces to a "
            "prompt, as in “кто- то”. The model's text will have them too."
        )
    elif differences:
        kinds = reduce(lambda earlier, kind: Message("{}; {}", earlier, kind), differences)
        report.notice(
            Message(
                "llama.cpp splits some text into other tokens than the model's own tokenizer: {}. "
                "Prompts with such text can give worse results.",
                kinds,
            )
        )
    if ours.encode("") != theirs.encode(""):
        report.notice(
            "llama.cpp will not begin a plain prompt with this model's start tokens. Chats are "
            "not affected."
        )
    ordinary = set(theirs.end_ids) - {*ends, *ours.special_ids, *range(ours.size, len(pieces))}
    if ordinary:
        names = some(pieces[token] for token in ordinary)
        report.notice(Message("llama.cpp will also end a text at {}, because of its name.", names))
