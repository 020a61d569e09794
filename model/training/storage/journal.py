"""`log.jsonl`: one JSON object for each event of a run. TensorBoard gets the same, if installed."""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mpu_compat.messages import Message

from ... import report
from ...files import run_names, whole_files
from ...files.whole_files import json_line, retry_while_held, save_bytes
from .written import Written

VERSION = 1
FILE = run_names.LOG
Event = dict[str, Any]
_CURVES = {
    "train": ("loss", "learning_rate", "grad_norm", "tokens_per_second"),
    "eval": ("eval_loss", "perplexity"),
}


def read_events(folder: Path) -> list[Event]:
    """Returns the events in a run's log, skipping any line that a crash cut short."""
    events = []
    with suppress(FileNotFoundError):
        for line in (folder / FILE).read_bytes().split(b"\n"):
            with suppress(ValueError):
                events.append(json.loads(line))
    return [event for event in events if isinstance(event, dict) and "step" in event]


class Journal:
    def __init__(
        self, folder: Path, step: int, listener: Callable[[Event], object], written: Written
    ) -> None:
        """Opens the log, and drops the events after `step`, since a resumed run repeats them."""
        self._path, self._listener = folder / FILE, listener
        kept = [event for event in read_events(folder) if step and event["step"] <= step]
        written.add([self._path])
        save_bytes(self._path, "".join(map(json_line, kept)).encode())
        self._unwritten: list[Event] = []
        self._board: Any = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            curves, ending = folder / "tensorboard", f".{secrets.token_hex(4)}"
            self._board = SummaryWriter(
                str(curves), purge_step=step and step + 1, filename_suffix=ending
            )
            written.add(curves.glob(f"*{ending}"))

    def add(self, kind: str, step: int, **values: Any) -> None:
        event = {"version": VERSION, "event": kind, "step": step, **values}
        self._unwritten.append(event)
        with suppress(PermissionError):  # another program has the log open; the next event retries
            self._write()
        if self._board:
            for name in _CURVES.get(kind, ()):
                self._board.add_scalar(f"{kind}/{name}", values[name], step)
            if kind == "sample":  # indented, since it is shown as Markdown
                lines = (values["prompt"] + values["text"]).split("\n")
                self._board.add_text("sample", "\n".join(f"    {line}" for line in lines), step)
        self._listener(event)

    def _write(self) -> None:
        with self._path.open("a", encoding="utf-8", newline="\n") as file:
            events, self._unwritten = self._unwritten, []
            file.write("".join(map(json_line, events)))

    def close(self) -> None:
        if self._board:
            self._board.close()
        try:
            if self._unwritten:
                retry_while_held(self._write, whole_files.LAST_WAIT_SECONDS)
        except PermissionError:
            report.notice(
                Message("Another program has locked {}, so it lacks its last lines.", self._path)
            )
