"""What each preset does to prose: python -m benchmarks.presets [--seeds N] [--show]

distilgpt2 writes up to 200 tokens after each opening, and GPT-2 judges how likely they are. It
also finishes names that the text has had before, with each preset's penalties and without them.
"""

import argparse
import re
import statistics

import model
from benchmarks.timing import heading, row
from model.engine import Model
from model.presets import PRESETS

OPENINGS = (
    "The lighthouse keeper had not spoken to anyone in three weeks when",
    "Once upon a time, in a village at the edge of the forest,",
    "Mara opened the letter and read it twice.",
    '"You should not have come back," the old man said.',
    "The train stopped at a station that was not on the map.",
    "It was raining on the morning of the trial, and",
    "My grandmother kept bees, and she",
    "The captain looked at the screen. Something was moving outside the ship.",
    "Nobody in the town remembered who had built the tower.",
    "He woke up in a room that he did not recognise.",
)
INN = "Ysolde Varnhagen kept the inn at Kethrinmoor. Everyone trusted Ysolde Varnhagen. "
NAMES = (  # a text that ends within a name, and the rest of that name
    ("The hero is Rodion Raskolnikov, a student.\nThe door opened on Rodion Rask", "olnikov"),
    (f"{INN}One night there was a knock, and it was Ysolde", " Varnhagen"),
    (f"{INN}She had come home to Keth", "rinmoor"),
    ("Anne-Sophie Lindqvist-Okafor spoke first. We thanked Anne-Sophie", " Lindqvist-Okafor"),
    ("The part number is XK-4471-B9Z. Please order part XK", "-4471-B9Z"),
    ("Ludwig van Beethoven was deaf. Nobody wrote like Ludwig", " van Beethoven"),
    ("MENENIUS AGRIPPA:\nHail, masters.\n\nCITIZEN:\nSpeak.\n\nMENEN", "IUS AGRIPPA:"),
    ("Это Родион Раскольников. Он студент. Вошёл Родион Раск", "ольников"),
)
NO_PENALTY = {"no_repeat_ngram_size": 0, "dry_multiplier": 0, "presence_penalty": 0}


def names_spelled(writer: Model, style: dict, seeds: int) -> float:
    options = style | {"seed": 0, "num_samples": seeds, "whole_sentences": False}
    return statistics.mean(
        sample.text.startswith(rest)
        for text, rest in NAMES
        for sample in writer.generate(text, max_new_tokens=len(rest) + 2, **options)
    )


def repeated_triples(text: str) -> float:
    words = re.findall(r"[\w']+", text.lower())
    triples = list(zip(words, words[1:], words[2:]))
    return 1 - len(set(triples)) / len(triples) if triples else 0


def compare(styles: dict[str, dict], seeds: int, show: bool) -> None:
    writer, judge = model.load("distilbert/distilgpt2"), model.load("openai-community/gpt2")
    columns = (
        "Repeated word triples",
        "Worst sample",
        "Loss under GPT-2",
        "End a sentence",
        "Tokens",
        "Names spelled",
        "With no penalty",
        "With penalties by token",
    )
    heading(f"{len(OPENINGS) * seeds} samples", "Preset", *columns)
    for name, style in styles.items():
        samples = writer.generate(OPENINGS, seed=0, num_samples=seeds, max_new_tokens=200, **style)
        texts = [sample.text for sample in samples]
        repeats = list(map(repeated_triples, texts))
        scores = [judge.score(s.text, context=s.prompt) for s in samples if s.text.strip()]
        loss = sum(s.loss * s.tokens for s in scores) / sum(s.tokens for s in scores)
        ended = statistics.mean(bool(re.search(r"""[.!?…]["'’”)\]]*\Z""", text)) for text in texts)
        length = statistics.mean(len(sample.ids) for sample in samples)
        shares = f"{statistics.mean(repeats):.1%}", f"{max(repeats):.0%}"
        ways = (style, style | NO_PENALTY, style | {"spare_words": False})
        names = (f"{names_spelled(writer, way, 2 * seeds):.0%}" for way in ways)
        row(name, *shares, f"{loss:.2f}", f"{ended:.0%}", f"{length:.0f}", *names)
        for sample in samples[::seeds] if show else ():
            print(f"\n{sample.prompt}{sample.text}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="for each opening")
    parser.add_argument("--show", action="store_true", help="print a sample of each opening")
    args = parser.parse_args()
    compare({name: {"preset": name} for name in PRESETS}, args.seeds, args.show)
