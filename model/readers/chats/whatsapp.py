"""WhatsApp's exported text, from Android or iOS, in any locale's order of the date."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime

from ..content import Account
from .dialogue import MEDIA, SERVICE, Chat, Said

_STAMP = (
    r"(\d{1,4})[./-] ?(\d{1,2})[./-] ?(\d{1,4})\.?(?: ?г\.)?,?\s(?:(?:klo|kl\.|à|um)\s)?"
    r"([^\W\d]{2}\s?)?(\d{1,2})[:.](\d\d)(?:[:.]\d\d)?(?: ч\.)?"
    r"(?:\s?([^\W\d]\.?\s?[^\W\d]\.?))?"
)
_ENTRY = re.compile(rf"[\u200e\u200f]?(?:\[(?=[^]]*\] ))?{_STAMP}(?:\] |\s[-–]\s)(.*)")
_SENDER = re.compile(r'([^:"«“]{1,60}):(?: |$)(.*)', re.DOTALL)
_LOG_LEVEL = re.compile(r"(?i)(debug|info|warn|warning|error|root)\b")
_DIRECTION_MARKS = re.compile(r"[\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_AFTERNOON = re.compile(r"(?i)p\.?\s?m|пп|下午|오후|ös")
_PLACEHOLDER = re.compile(
    r"(?im)^(?:<(?![a-z]+>)[^\W\d][^<>]{2,200}>|null|waiting for this message.*"
    r"|(?:\u200e|[A-Z]{3}-\d).{0,200}\.\w{2,5} \([^()\d]{5,30}\)"
    r"|.{1,200}\.\w{2,5} \((?:file attached|файл добавлен)\)"
    r"|.{1,200} • \u200e.{1,40} \u200e.+|\A(?:POLL|ОПРОС):\n(?s:.*)"
    r"|(?:image|video|audio|sticker|GIF|document|contact card) omitted"
    r"|(?:location|местоположение|геопозиция): https://\S+|live location shared"
    r"|this message was deleted\.?|you deleted this message\.?|missed (?:voice|video) call"
    r"|(?:данное|это) сообщение (?:было )?удалено\.?|вы удалили (?:данное|это) сообщение\.?"
    r"|пропущенный (?:аудио|видео)звонок)$"
    r"| ?\u200e?<[^<>]{0,30}(?:edit[eaó]|изменено|bearbeitet|modifi)[^<>]{0,20}>$"
    r"| ?\u200e(?:<[^<>]+>|\w+ (?:omitted|отсутствует))$"
)


def looks_like_one(text: str) -> bool:
    lines = text.lstrip().splitlines()[:200]
    if not lines or not _ENTRY.match(lines[0]):
        return False
    entries = (found[8] for line in lines if (found := _ENTRY.match(line)))
    senders = [found[1] for entry in entries if (found := _SENDER.match(entry))]
    return len(senders) > 1 and not any(map(_LOG_LEVEL.fullmatch, senders))


def _readings(stamp: re.Match[str]) -> dict[str, datetime]:
    """Returns the time under each order of day, month and year that gives a valid date."""
    numbers, hour, half = [*map(int, stamp.group(1, 2, 3))], int(stamp[5]), stamp[4] or stamp[7]
    if half:
        hour = hour % 12 + 12 * bool(_AFTERNOON.match(half))
    readings = {}
    for order in ("dmy", "mdy", "ymd"):
        date = dict(zip(order, numbers))
        with suppress(ValueError):
            year = date["y"] % 100 + 2000
            readings[order] = datetime(year, date["m"], date["d"], hour, int(stamp[6]))
    return readings


def _entries(lines: Iterable[str]) -> Iterator[tuple[float, str]]:
    """Yields each entry with a running time. Only pauses matter, so the shortest reading wins."""
    clock, begun = 0.0, list[str]()
    last: dict[str, datetime] = {}
    for line in lines:
        if not (stamp := _ENTRY.match(line)):
            begun.append(line.rstrip() + "\n")
            continue
        if last:
            yield clock, "".join(begun)
        readings = _readings(stamp) or last
        pauses = (abs(readings[order] - last[order]) for order in readings.keys() & last.keys())
        clock += min((pause.total_seconds() for pause in pauses), default=0)
        last, begun = readings, [stamp[8].rstrip() + "\n"]
    yield clock, "".join(begun)


def _messages(lines: Iterable[str], account: Account) -> Iterator[Said]:
    for time, entry in _entries(lines):
        found = _SENDER.match(entry.rstrip())
        if not found or "\n" in found[1]:
            account.left_out[SERVICE] += 1
            continue
        rest = _PLACEHOLDER.sub("", found[2])
        is_generated = re.match("\u200e(?!@)", rest)  # iOS marks its notices so, and mentions
        text = _DIRECTION_MARKS.sub("", rest).strip()
        if text and not is_generated:
            speaker = " ".join(_DIRECTION_MARKS.sub("", found[1]).lstrip("~").split())
            yield Said(speaker, text, time)
        else:
            account.left_out[SERVICE if text else MEDIA] += 1


def read(lines: Iterable[str], account: Account) -> Iterator[Chat]:
    yield Chat(_messages(lines, account))
