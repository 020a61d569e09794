"""python -m tests.fuzz_texts SECONDS: damage books, data sets and chats at random, and read them.

Each must be read or raise ModelError, and soon.
"""

import io
import logging
import random
import sys
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path

from model import ModelError
from model.files.faults import file_faults
from tests.fuzz import MAX_SECONDS, mutated
from tests.user_files import SAMPLES, read, saved, zipped

_SPEAKERS = {"result.json": "Анна", "messages.html": "Анна", "chat.txt": "Анна"}


def damaged(name, rng):
    data = SAMPLES[name]
    if not data.startswith(b"PK") or rng.random() < 0.3:
        return mutated(data, rng, (0, len(data)))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:  # a right CRC lets the damage in
        files = {member: archive.read(member) for member in archive.namelist()}
    member = rng.choice(list(files))
    return zipped(files | {member: mutated(files[member], rng, (0, len(files[member])))})


def fuzz(name, seeds, folder):
    outcomes = Counter()
    for seed in seeds:
        path, began = saved(folder, name, damaged(name, random.Random(seed))), time.process_time()
        try:
            with file_faults():
                str(read(path, speaker=_SPEAKERS.get(name))).encode()
            outcomes["read"] += 1
        except ModelError as error:
            assert len(str(error)) < 2000
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"{name}, seed {seed}")
            raise
        outcomes["slow"] += time.process_time() - began > MAX_SECONDS
    return +outcomes


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        for name in SAMPLES:
            end = time.monotonic() + float(sys.argv[1]) / len(SAMPLES)
            ticks = iter(lambda end=end: time.monotonic() < end, False)
            print(
                name, dict(fuzz(name, (seed for seed, _ in enumerate(ticks, 1000)), Path(folder)))
            )
