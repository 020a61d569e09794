"""python -m benchmarks.chat_templates FOLDER: checks the loss masks of a folder of chat templates.

Each .jinja file renders a conversation of three answers, with a byte-level tokenizer in which the
template's markers are special tokens. transformers gives the prompts to compare with.
"""

import argparse
import re
import tempfile
from pathlib import Path

import tokenizers
import transformers

from benchmarks.timing import heading, row
from model.chat.examples import Examples
from model.chat.format import ChatFormat
from model.checkpoints.record import TextHints
from model.tokenization import open_tokenizer

QUESTIONS, ANSWERS = ("Где кот?", "And the boats?", "Why?"), ("На маяке.", "Gone.", "The fog.")
TURNS = [{"role": "system", "content": "Be brief."}]
for pair in zip(QUESTIONS, ANSWERS):
    TURNS += [{"role": role, "content": text} for role, text in zip(("user", "assistant"), pair)]
_MARKER = re.compile(r"</?[|｜]?[\w▁:]+[|｜]?>|\[/?[A-Z_]+]")


def tokenizer_for(source: str) -> transformers.PreTrainedTokenizerFast:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted(set(_MARKER.findall(source))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def verdict(source: str, folder: Path) -> tuple[str, str]:
    """Returns "right", "wrong" or "refused", and what is learned of the last answer, or why not."""
    (theirs := tokenizer_for(source)).save_pretrained(folder)
    found = open_tokenizer(folder / "tokenizer.json", TextHints())
    chat = ChatFormat(found.chat_template(), found.tokenizer)
    if chat.layout is None:
        return "refused", chat.failure[:60]
    examples, turns = list(Examples(chat, chat.layout, 10**6).of(TURNS)), chat.adapted(TURNS)
    spans = [(example.ids, *span) for example in examples for span in example.answers]
    asked = [turns[:at] for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    prompts = [
        theirs.apply_chat_template(t, add_generation_prompt=True)["input_ids"] for t in asked
    ]
    learned = [theirs.decode(ids[start:end]) for ids, start, end in spans]
    ends = (chat.layout.ending, *chat.spelling.end_names)
    is_right = [ids[:start] for ids, start, _ in spans] == prompts and all(
        [said for said in QUESTIONS + ANSWERS if said in text] == [answer] and text.endswith(ends)
        for text, answer in zip(learned, ANSWERS, strict=True)
    )
    return "right" if is_right else "wrong", f"{len(examples)}: {learned[-1:]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="such as llama.cpp's models/templates")
    heading("Loss masks", "Template", "Verdict", "Examples, and the last answer as it is learned")
    for file in sorted(parser.parse_args().folder.glob("*.jinja")):
        with tempfile.TemporaryDirectory() as scratch:
            row(file.stem, *verdict(file.read_text(encoding="utf-8"), Path(scratch)))


if __name__ == "__main__":
    main()
