"""What the page shows of a run. It is all read from disk, so it survives a reload or a restart."""

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock, Timeout

from app.ui.training.notes import Note
from model.files import run_names
from model.training.judging import findings, words
from model.training.storage import journal
from mpu_compat.messages import Message, with_template

_CURVE_POINTS, _SAMPLES_SHOWN = 300, 6


@lru_cache(maxsize=256)
def _log(folder: Path, changed: tuple[int, int]) -> dict[str, Any]:
    events = journal.read_events(folder)

    def of(kind: str) -> list[journal.Event]:
        return [event for event in events if event.get("event") == kind]

    def curve(kind: str, key: str) -> list[list[float]]:
        points = [[event["step"], event[key]] for event in of(kind)]
        return points[:: -(1 + len(points) // _CURVE_POINTS)][::-1]

    samples, last = of("sample"), events[-1] if events else {}
    return {
        "start": next(reversed(of("start")), None),
        "end": last | {"report": None} if last.get("event") == "end" else None,
        "step": last.get("step", 0),
        "seconds_left": next((event["seconds_left"] for event in reversed(of("train"))), None),
        "training": curve("train", "loss"),
        "held_out": curve("eval", "eval_loss"),
        "samples": [*samples[:0:-1][: _SAMPLES_SHOWN - 1], *samples[:1]],
        "overfit": next((event["best_step"] for event in of("overfit")), None),
        "saved": bool(of("save")) or any(event["step"] for event in of("eval")),
    }


def log_of(note: Note) -> dict[str, Any]:
    with suppress(OSError):
        stamp = (note.folder / run_names.LOG).stat()
        return _log(note.folder, (stamp.st_size, stamp.st_mtime_ns))
    return {"start": None, "end": None, "step": 0, "saved": False}


def _is_locked(folder: Path) -> bool:
    if not (file := folder / run_names.LOCK).exists():
        return False
    try:
        with FileLock(file, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def state_of(note: Note) -> str:
    """Returns how a run ended. It is not for the run that this server is training."""
    if end := log_of(note)["end"]:
        return str(end["ending"])
    if note.has_begun:
        return "elsewhere" if _is_locked(note.folder) else "interrupted"
    return "missing" if note.path else "failed" if note.error else "not begun"


def _options(note: Note) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads((note.folder / run_names.RECORD).read_bytes())["options"])
    return {}


def _report(note: Note) -> dict[str, Any] | None:
    if not (report := findings.read(note.folder)):
        return None
    return {
        "verdict": report.learned.verdict,
        "headline": words.headline(report),
        "findings": words.findings(report),
        "advice": list(words.advice(report)),
        "longest": report.copied and report.copied.longest and report.copied.longest.model_dump(),
        "pairs": [pair.model_dump() for pair in report.side_by_side],
        "complete": report.complete,
        "could_say_more": report.could_say_more,
    }


def details(note: Note) -> dict[str, Any]:
    log, options = log_of(note), _options(note)
    end, paths = log["end"] or {}, options.get("data", [])
    logged = with_template(end.get("error") or "", end.get("error_template"))
    # The texts of a run that an earlier Solotron began here were in temporary folders.
    named = paths if note.path else [PureWindowsPath(path).name for path in paths]
    return log | {
        "id": note.id,
        "name": note.name,
        "folder": str(note.folder),
        "sources": [source.name for source in note.sources] or named,
        "options": options,
        "error": Message.from_json(note.error) if note.error else logged,
        "diverged": end.get("diverged", "NaN" in logged),  # older logs have only the words
        "notices": [Message.from_json(notice) for notice in note.notices],
        "report": _report(note),
    }
