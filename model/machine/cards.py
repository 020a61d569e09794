"""NVIDIA cards as the driver reports them, and the torch build that each needs.

Standard library only: the launcher uses this before anything is installed.
"""

import os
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
    uuid: str = ""  # asked for only when CUDA_VISIBLE_DEVICES names cards by it


def _ask(program: str, fields: list[str]) -> list[dict[str, str]]:
    command = [program, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", timeout=20
        )
    except (OSError, subprocess.SubprocessError):
        return []
    # The exit code says little: a warning, or one faulty card among good ones, makes it non-zero.
    rows = [line.rsplit(",", len(fields) - 1) for line in answer.stdout.splitlines()]
    named = [dict(zip(fields, map(str.strip, row))) for row in rows if len(row) == len(fields)]
    return [row for row in named if _numbers(row["driver_version"])]


def _numbers(text: str) -> tuple[int, ...]:
    parts = text.removesuffix(" MiB").split(".")
    return tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else ()


def installed_cards() -> list[Card]:
    """In the driver's order; empty when there is no card or no driver."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    fields = ["name", "compute_cap", "driver_version", "memory.free"]
    if "GPU-" in os.getenv("CUDA_VISIBLE_DEVICES", ""):
        fields.append("uuid")
    cards = []
    for row in _ask(program, fields) or _ask(program, [f for f in fields if f != "compute_cap"]):
        level, free = _numbers(row.get("compute_cap", "")), _numbers(row["memory.free"])
        capability = (level[0], level[1]) if len(level) == 2 else None
        driver = _numbers(row["driver_version"])
        free_mib = free[0] if free else None
        cards.append(Card(row["name"], capability, driver, free_mib, row.get("uuid", "")))
    return cards


def _in_cuda_order(cards: list[Card]) -> list[Card]:
    """Unless told otherwise CUDA puts the fastest first, and the newest is taken for that."""
    if not cards or os.getenv("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return cards
    newest = max(cards, key=lambda card: card.capability or (0, 0))
    return sorted(cards, key=lambda card: card is not newest)


def visible_cards() -> list[Card]:
    """Those that CUDA_VISIBLE_DEVICES leaves, as CUDA numbers them."""
    cards, chosen = _in_cuda_order(installed_cards()), os.getenv("CUDA_VISIBLE_DEVICES")
    if chosen is None or chosen.startswith("MIG-"):
        return cards
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        named = [
            card
            for number, card in enumerate(cards)
            if entry == str(number) or (entry and card.uuid.startswith(entry))
        ]
        if not named:  # CUDA stops at the first entry that it does not know
            break
        visible.append(named[0])
    return visible


def best_card() -> Card | None:
    """The one that CUDA numbers 0, or would if all were not hidden."""
    return next(iter(visible_cards() or _in_cuda_order(installed_cards())), None)


def all_hidden() -> bool:
    return bool(installed_cards()) and not visible_cards()


def build_for(card: Card | None) -> str:
    if card is None or (card.capability and card.capability < (5, 0)):
        return "cpu"
    capability = card.capability or (5, 0)
    if capability >= (10, 0) or (capability >= (7, 5) and card.driver >= (580,)):
        return "cu130"
    return "cu126"


def serves(build: str, card: Card) -> bool:
    capability = card.capability or (5, 0)
    return build == build_for(card) or (build == "cu126" and (5, 0) <= capability < (10, 0))


def shared_build(card: Card | None) -> str:
    """The build for `card` that serves the most visible cards too, and then the most hidden ones.

    CUDA's order of cards can only be guessed at, and which are hidden may change tomorrow.
    """
    own = build_for(card)
    if card is None or not serves("cu126", card):
        return own
    groups = (visible_cards(), installed_cards())
    return max(own, "cu126", key=lambda b: [sum(serves(b, c) for c in group) for group in groups])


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
