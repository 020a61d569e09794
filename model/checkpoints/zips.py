"""Unpacks the needed files of a zipped model into a temporary folder, for loading."""

import lzma
import os
import re
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath

from mpu_compat.files.containers import MAX_COMPRESSION, holds_tensors
from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError
from . import parts
from .choosing import ADAPTER_FILES, TRAINING_STATE, NoWeights, main_file_at
from .trees import Listing

MAX_MEMBERS = 100_000
MAX_NESTING = 32
_UTF8_FLAG = 1 << 11
_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, OverflowError)


def is_zip(file: Path) -> bool:
    """Whether it is a zip of files, and not one that torch.save wrote."""
    with suppress(zipfile.BadZipFile), file.open("rb") as stream:
        if stream.read(2) == b"PK" and zipfile.is_zipfile(stream):
            return not holds_tensors(Region.whole(file))
    return False


def around(path: Path) -> Path | None:
    """Returns the zip that `path` points into, as paths from Windows Explorer do, or None."""
    return next((p for p in path.parents if os.path.isfile(p) and is_zip(p)), None)


def unpack(file: Path, inside: str, target: Path, adapters: bool) -> Path:
    """Unpacks the checkpoint at `inside` to `target`. Returns its main file, or else a folder."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = _members(archive, file.stat().st_size)

            def fetch(name: str) -> Path:
                if not (target / name).exists():
                    archive.extract(members[name], target)
                return target / name

            main, wanted = _choose(Listing(file.name, members, fetch), inside, adapters)
            wanted += _possible_configs(members, main)
            sizes = {name: members[name].file_size for name in wanted if name in members}
            _check_room(file, sum(sizes.values()), target)
            for done, name in enumerate(sizes):
                report.progress(report.Stage.UNPACKING, done, len(sizes))
                fetch(name)
            report.progress(report.Stage.UNPACKING, len(sizes), len(sizes))
            return target / main
    except (RuntimeError, NotImplementedError):
        raise ModelError(
            Message(
                "{} has a password, or is packed in a way that Python cannot read. Unpack it "
                "yourself, and give the folder.",
                file,
            )
        ) from None
    except _FAULTS as error:
        raise ModelError(
            Message("{} is a damaged zip archive ({}). Download it again.", file, str(error)[:200])
        ) from None


def _members(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    """Returns the members by sanitised names, which cannot escape the target on any system."""
    entries = archive.infolist()
    if len(entries) > MAX_MEMBERS:
        raise ValueError(f"it is past the limit of {MAX_MEMBERS:,} members")
    if sum(entry.file_size for entry in entries) > MAX_COMPRESSION * size:
        raise ValueError(f"it claims to unpack to over {MAX_COMPRESSION} times its size")
    members = {}
    for entry in entries:
        if not entry.flag_bits & _UTF8_FLAG:  # Linux's zip writes UTF-8 without this flag
            with suppress(UnicodeError):
                entry.filename = entry.filename.encode("cp437").decode("utf-8")
        steps = [
            re.sub(r'[:<>|"?*]', "_", s).rstrip(". ") for s in re.split(r"[/\\]", entry.filename)
        ]
        if steps[-1] and len(steps) <= MAX_NESTING:
            entry.filename = "/".join(filter(None, steps))
            members[entry.filename] = entry
    return members


def _choose(listing: Listing, inside: str, adapters: bool) -> tuple[str, list[str]]:
    """Returns the main file, or else the folder to search, and all the files to unpack."""
    start, main = listing.place(inside), None
    with suppress(NoWeights):  # weights with an unusual extension are found after unpacking
        main = main_file_at(listing, inside, adapters)
    if main is None or main.name in ADAPTER_FILES:  # the base may be anywhere in the zip
        rest = [n for n in listing.names if not TRAINING_STATE.fullmatch(n.rpartition("/")[2])]
        wanted = rest + parts.small_files(listing, main.parent if main else start)
    else:
        wanted = parts.small_files(listing, main.parent) + parts.weight_files(listing, main)
        wanted += parts.for_other_tools(listing, main.parent)
    return listing.name_of(main or start), wanted


def _possible_configs(members: dict[str, zipfile.ZipInfo], main: str) -> list[str]:
    """Returns the JSON files that may be a DeepSpeed config, which can have any name.

    Only that config says whether attention is sparse.
    """
    small = (n for n, member in members.items() if member.file_size < parts.MAX_CONFIG_BYTES)
    above = PurePosixPath(main).parents
    return [n for n in small if n.endswith(".json") and PurePosixPath(n).parent in above]


def _check_room(file: Path, size: int, target: Path) -> None:
    target.mkdir(exist_ok=True)
    if size > shutil.disk_usage(target).free:
        raise ModelError(
            Message(
                "Unpacking {} takes {:.1f} GiB, which the disk with the temporary folder "
                "lacks. Unpack it yourself, and give the folder.",
                file,
                size / 2**30,
            )
        )
