"""python -m benchmarks.story TEXT: what world info and an author's note cost a growing story.

TEXT is a UTF-8 file of English prose, of about 20,000 characters or more.
"""

import re
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import model
from benchmarks.timing import heading, row
from model import report

STEP, ENTRIES = 48, 20  # each continuation adds STEP tokens
NOTE = "The mood is dark, and the sentences are short."
STRETCHES = {"Within the context": range(250, 700, STEP), "Past it": range(1500, 3500, STEP)}


def _entries(text: str) -> list[dict]:
    """The keys are words that come and go, so that the chosen entries keep changing."""
    counts = Counter(re.findall(r"\b[a-z]{6,}\b", text))
    keys = [word for word, count in counts.most_common() if count <= 4][:ENTRIES]
    return [
        {"keys": [key], "content": f"The word {key} has a meaning of its own in this old house."}
        for key in keys
    ]


def _continue_all(prompts: list[str], settings_for) -> tuple[list[int], list[float]]:
    """Returns the tokens that each prompt prefilled, and its milliseconds to the first token."""
    loaded = model.load("openai-community/gpt2", device="cpu")
    slots, prefilled, times = loaded.scheduler._slots, [], []
    take = slots.take

    def counting(window, *rest):
        slot = take(window, *rest)
        prefilled.append(len(window) - len(slot.tokens))
        return slot

    slots.take = counting
    for prompt in prompts:
        started = time.perf_counter()
        loaded.generate(prompt, max_new_tokens=1, **settings_for(prompt))
        times.append(1000 * (time.perf_counter() - started))
    return prefilled[1:], times[1:]  # the first prompt finds an empty cache


def main(text: str) -> None:
    tokens = model.load("openai-community/gpt2", device="cpu")
    ids = tokens.encode(text)
    entries = _entries(tokens.decode(ids[:3500]))
    steady = [entry | {"keys": ["the"]} for entry in entries[:3]]  # always called up

    def at_the_top(prompt: str) -> dict:
        recent = tokens.decode(tokens.encode(prompt)[-512:])
        lines = [entry["content"] for entry in entries if entry["keys"][0] in recent]
        return {"memory": "\n".join([*lines, NOTE])}

    ways = {
        "Neither": lambda prompt: {},
        "A note": lambda prompt: {"authors_note": NOTE},
        "A note and 3 entries": lambda prompt: {"world_info": steady, "authors_note": NOTE},
        "A note and 20 entries": lambda prompt: {"world_info": entries, "authors_note": NOTE},
        "Those 20 at the top, as Memory": at_the_top,
    }
    heading("A growing story", "Story", "With", "Tokens, median", "Mean", "ms, median", "Mean")
    for stretch, lengths in STRETCHES.items():
        prompts = [tokens.decode(ids[:length]) for length in lengths]
        for way, settings_for in ways.items():
            results = _continue_all(prompts, settings_for)
            averages = (statistics.median, statistics.mean)
            row(stretch, way, *(round(average(one)) for one in results for average in averages))


if __name__ == "__main__":
    with report.held_back():
        main(Path(sys.argv[1]).read_text(encoding="utf-8"))
