"""NVIDIA cards as the driver reports them, and the torch build that each needs.

Standard library only: the launcher uses this before anything is installed.
"""

import shutil
import subprocess
import sys
from dataclasses import dataclass

TORCH_VERSION = "2.13.0"
BUILDS = ("cpu", "cu126", "cu130")


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int] | None  # drivers before 510 do not report it
    driver: tuple[int, ...]
    free_mib: int | None


def _ask(program: str, fields: list[str]) -> list[dict[str, str]]:
    command = [program, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.rsplit(",", len(fields) - 1) for line in answer.stdout.splitlines()]
    return [dict(zip(fields, map(str.strip, row))) for row in rows if len(row) == len(fields)]


def _numbers(text: str) -> tuple[int, ...]:
    parts = text.removesuffix(" MiB").split(".")
    return tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else ()


def installed_cards() -> list[Card]:
    """In the driver's order; empty when there is no card or no driver."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    fields = ["name", "compute_cap", "driver_version", "memory.free"]
    cards = []
    for row in _ask(program, fields) or _ask(program, [f for f in fields if f != "compute_cap"]):
        level, free = _numbers(row.get("compute_cap", "")), _numbers(row["memory.free"])
        capability = (level[0], level[1]) if len(level) == 2 else None
        driver = _numbers(row["driver_version"])
        cards.append(Card(row["name"], capability, driver, free[0] if free else None))
    return cards


def best_card() -> Card | None:
    """The one that CUDA numbers 0."""
    return max(installed_cards(), key=lambda card: card.capability or (0, 0), default=None)


def build_for(card: Card | None) -> str:
    if card is None or (card.capability and card.capability < (5, 0)):
        return "cpu"
    capability = card.capability or (5, 0)
    if capability >= (10, 0) or (capability >= (7, 5) and card.driver >= (580,)):
        return "cu130"
    return "cu126"


def card_problem(card: Card) -> str | None:
    """What no torch build can mend."""
    build = build_for(card)
    if build == "cpu":
        return f"The {card.name} is older than any card that torch supports."
    least = (580,) if build == "cu130" else (528, 33) if sys.platform == "win32" else (525, 60)
    if card.driver and card.driver < least:
        have, need = (".".join(map(str, version)) for version in (card.driver, least))
        return (
            f"The NVIDIA driver {have} is too old for the {card.name}. "
            f"Install driver {need} or later from https://www.nvidia.com/drivers."
        )
    return None


def pip_arguments(build: str) -> list[str]:
    """What follows `pip install` to get a build from PyTorch's own index."""
    local = "" if sys.platform == "darwin" else f"+{build}"
    index = f"https://download.pytorch.org/whl/{build}"
    return [f"torch=={TORCH_VERSION}{local}", "--index-url", index]


def pip_command(*arguments: str) -> str:
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return " ".join([python, "-m pip", *arguments])
