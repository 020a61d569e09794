"""python -m benchmarks.chat [style] [rendering] [constrained]: chat and constrained output.

The conversations are made up here, from a few patterns: a pirate answers questions about things.
"""

import argparse
import json
import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import jsonschema

import model
from benchmarks.timing import heading, interleaved, row
from model.chat.examples import Examples
from model.chat.format import ChatFormat

BASE, CHAT = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = """bread tea chess poetry winter gardening music horses coffee mathematics rain soup London
dancing cheese fishing history painting dogs apples sleep money the_moon football letters trains
candles
rivers cats boots honey maps clocks mountains onions singing school bicycles snow wine""".split()  # noqa: SIM905
QUESTIONS = (
    *("What do you think of {}?", "Tell me about {}.", "Do you like {}?", "Any advice on {}?"),
    *("I have been thinking about {} all day.", "Why do people care about {}?", "How about {}?"),
)
OPINIONS = (
    "{} be worth more than a chest o' gold",
    "I'd trade me parrot for {}, and never look back",
    "no sailor ever came to harm by {}",
    "we had no {} aboard the Black Gull, and sorely missed it",
    "me old captain spoke of {} every night, till we threw him overboard",
    "{} be best enjoyed with a barrel o' rum",
)
UNSEEN = (
    *("What is the capital of France?", "How do I boil an egg?", "Who wrote Hamlet?", "Hello!"),
    *("Can you help me with my taxes?", "Why is the sky blue?", "My car won't start.", "Goodbye."),
    *("Recommend a film for tonight.", "What is 2 + 2?", "Tell me about volcanoes.", "I feel sad."),
    *("Do you like spiders?", "Is Python hard to learn?", "Where should I go on holiday?"),
    *("What do you think of electricity?", "Explain gravity.", "Any advice on job interviews?"),
    *("What time is it?", "Write a line about my grandmother."),
)
STYLE = re.compile(r"(?s)Arr! .+, matey\.")
_TEXT = {"type": "string", "maxLength": 20}
SCHEMAS = (
    {"properties": {"name": _TEXT, "age": {"type": "integer", "minimum": 0, "maximum": 120}}},
    {"properties": {"город": {"enum": ["Москва", "Тверь", "Орёл"]}, "отзыв": _TEXT}},
    {"properties": {"имя": {"type": "string", "pattern": "^[А-ЯЁ][а-яё]{2,8}$"}}},
    {"properties": {"tags": {"type": "array", "items": _TEXT, "minItems": 1, "maxItems": 3}}},
    {
        "properties": {
            "price": {"type": "number", "minimum": 0.5, "maximum": 99},
            "sold": {"type": "boolean"},
        }
    },
    {
        "properties": {
            "day": {"type": "string", "format": "date"},
            "note": {"type": ["string", "null"]},
        }
    },
    {
        "properties": {
            "to": {"anyOf": [{"type": "integer"}, {"const": "всем"}]},
            "text": {"type": "string"},
        }
    },
    {
        "$defs": {
            "point": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
        },
        "properties": {"from": {"$ref": "#/$defs/point"}, "to": {"$ref": "#/$defs/point"}},
    },
)


def conversations(count: int) -> list[list[dict[str, str]]]:
    rng, found = random.Random(0), []
    for _ in range(count):
        found.append(turns := [])
        for _ in range(rng.choice((1, 1, 2, 3))):
            thing = rng.choice(THINGS).replace("_", " ")
            opinion = rng.choice(OPINIONS).format(thing)
            turns.append({"role": "user", "content": rng.choice(QUESTIONS).format(thing)})
            turns.append(
                {"role": "assistant", "content": f"Arr! {opinion[0].upper()}{opinion[1:]}, matey."}
            )
    return found


def style() -> None:
    """Trains with the default flags, and asks twenty unseen questions with the default settings."""
    for name in (BASE, CHAT):
        with tempfile.TemporaryDirectory() as scratch:
            rows = (json.dumps({"messages": turns}) + "\n" for turns in conversations(300))
            (data := Path(scratch, "pirate.jsonl")).write_text("".join(rows), encoding="utf-8")
            began = time.perf_counter()
            outcome = model.finetune(name, data, Path(scratch, "pirate"))
            minutes, tuned = (time.perf_counter() - began) / 60, model.load(outcome.output)
            replies = [tuned.chat(question, seed=0)[0] for question in UNSEEN]
            good = sum(r.finish_reason == "eos" and bool(STYLE.fullmatch(r.text)) for r in replies)
            run = f"{outcome.steps} steps in {minutes:.1f} minutes"
            title = f"{name}: {good} of 20 in style and ended, after {run}"
            heading(title, "Question", "Reply", "End")
            for question, reply in zip(UNSEEN, replies):
                row(question, reply.text, reply.finish_reason)


def rendering() -> None:
    loaded, talks = model.load(CHAT), conversations(100_000)
    chat = ChatFormat(loaded.chat_template, loaded.tokenizer)
    examples, began = Examples(chat, chat.layout, 2048), time.perf_counter()
    tokens = sum(len(example.ids) for turns in talks for example in examples.of(turns))
    seconds = time.perf_counter() - began
    print(f"{len(talks):,} conversations of {tokens:,} tokens: {seconds:.0f} s")


def constrained() -> None:
    """Each timed pair has one schema's samples, and as many tokens written with no constraint."""
    loaded = model.load("openai-community/gpt2", device="cpu", precision="int8")
    write = partial(loaded.generate, "A record as JSON:", temperature=1.5, no_repeat_ngram_size=0)
    heading(
        "125 samples for each schema, at temperature 1.5",
        "Keys",
        "Valid",
        "Cut off",
        "Invalid",
        "Extra time",
    )
    for own in SCHEMAS:
        schema = {"type": "object", "required": list(own["properties"])} | own
        checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        samples = write(json_schema=schema, num_samples=125, seed=0, max_new_tokens=128)
        whole = [sample.text for sample in samples if not sample.cut_off]
        valid = sum(checker.is_valid(json.loads(text)) for text in whole)
        lengths = [
            len(write(json_schema=schema, seed=n, max_new_tokens=128)[0].ids) for n in range(8)
        ]
        runs = {
            "with": lambda s=schema: [
                write(json_schema=s, seed=n, max_new_tokens=128) for n in range(8)
            ],
            "without": lambda all=lengths: [
                write(seed=0, min_new_tokens=n, max_new_tokens=n) for n in all
            ],
        }
        seconds = interleaved(runs, 7)
        extra = f"{seconds['with'] / seconds['without'] - 1:+.0%}"
        row(
            ", ".join(own["properties"]),
            valid,
            len(samples) - len(whole),
            len(whole) - valid,
            extra,
        )


def main() -> None:
    parts = {part.__name__: part for part in (style, rendering, constrained)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
