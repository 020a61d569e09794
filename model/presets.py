"""Named styles of sampling. Each lists how it differs from the defaults."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "story": {
        "temperature": 0.85,
        "top_p": 1,
        "min_p": 0.05,
        "presence_penalty": 0.3,
        "dry_multiplier": 3,
        "whole_sentences": True,
    },
    "balanced": {},
    "careful": {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "no_repeat_ngram_size": 4},
    "adventurous": {"temperature": 1.1, "top_k": 0, "top_p": 1, "min_p": 0.02},
    "greedy": {"greedy": True, "no_repeat_ngram_size": 0},
}
# The settings that a preset decides, whether it lists them or not.
STYLE = (
    *("greedy", "temperature", "top_k", "top_p", "min_p", "typical_p", "num_beams"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "whole_sentences"),
)
