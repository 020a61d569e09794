"""What each preset does to prose: python -m benchmarks.presets [--seeds N] [--show]

distilgpt2 writes up to 200 tokens after each opening, and GPT-2 judges how likely they are.
"""

import argparse
import re
import statistics

import model
from benchmarks.timing import heading, row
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
        row(name, *shares, f"{loss:.2f}", f"{ended:.0%}", f"{length:.0f}")
        for sample in samples[::seeds] if show else ():
            print(f"\n{sample.prompt}{sample.text}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="for each opening")
    parser.add_argument("--show", action="store_true", help="print a sample of each opening")
    args = parser.parse_args()
    compare({name: {"preset": name} for name in PRESETS}, args.seeds, args.show)
