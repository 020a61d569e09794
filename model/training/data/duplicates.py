"""Finds the files and documents that have been seen before."""

import hashlib
import sqlite3
from collections.abc import Sequence

from ...readers.sources import Source

_LONG_PARAGRAPH = 100  # characters
_LEAST_PARAGRAPHS = 10  # a shorter document must be the same to the letter
_MOST_NEW = 0.1  # of its long paragraphs, in another edition of a book that has been seen


def _fingerprint(text: str) -> int:
    spaced = " ".join(text.split()).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(spaced, digest_size=8).digest(), signed=True)


class Duplicates:
    """Fingerprints go to a temporary database, since a corpus may have millions of documents."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # tokenizers has threads
        self._database.execute("CREATE TABLE seen (fingerprint INTEGER PRIMARY KEY, file INTEGER)")
        self._files: dict[int, dict[bytes | None, Source]] = {}  # by size, then by digest
        self._names: list[str] = []

    def close(self) -> None:
        self._database.close()

    def earlier_file(self, source: Source) -> str | None:
        """Returns the name of an identical file. Only files of equal size are hashed."""
        same_size = self._files.setdefault(source.size, {})
        if not same_size:
            same_size[None] = source
            return None
        if first := same_size.pop(None, None):
            same_size[_digest(first)] = first
        earlier = same_size.setdefault(_digest(source), source)
        return None if earlier is source else earlier.name

    def earlier_text(self, text: str, name: str) -> str | None:
        """Returns the name of a file that held this text, or nearly all of its paragraphs."""
        whole = _fingerprint(text)
        if earlier := self._holders([whole]):
            return earlier[0]
        paragraphs = [line for line in text.split("\n") if len(line) >= _LONG_PARAGRAPH]
        parts = [*{*map(_fingerprint, paragraphs)}] if paragraphs[_LEAST_PARAGRAPHS - 1 :] else []
        earlier = self._holders(parts)
        if len(parts) >= _LEAST_PARAGRAPHS and len(earlier) >= (1 - _MOST_NEW) * len(parts):
            lengths = sum(map(len, paragraphs))
            if lengths >= len(text) / 2:
                return earlier[0]
        if self._names[-1:] != [name]:
            self._names.append(name)
        rows = ((fingerprint, len(self._names) - 1) for fingerprint in (whole, *parts))
        self._database.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?)", rows)
        return None

    def _holders(self, fingerprints: Sequence[int]) -> list[str]:
        query = "SELECT file FROM seen WHERE fingerprint = ?"
        rows = (self._database.execute(query, (one,)).fetchone() for one in fingerprints)
        return [self._names[row[0]] for row in rows if row]


def _digest(source: Source) -> bytes:
    digest = hashlib.sha256()
    with source.open() as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.digest()
