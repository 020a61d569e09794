"""NeMo's `.nemo` archives. Weights are read in place, and no member's name is used as a path."""

import gzip
import re
import shutil
import tarfile
import tempfile
import weakref
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath

import yaml

from mpu_compat.files.containers import MAX_COMPRESSION
from mpu_compat.files.stored import Region

from ..errors import ModelError
from .locate import Source, arrange, is_rank_folder
from .options import MAX_TEXT_BYTES, Options, as_options, read_text

CONFIG = "model_config.yaml"
MAX_MEMBERS = 10_000
MAX_CONFIG_BYTES = 1 << 20
_TOKENIZER_FILES = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}


def with_nemo_parts(source: Source) -> Source:
    """Look inside `source` if it is an archive, or beside it if it is an unpacked one."""
    region = source.stages[0][0]
    with region.open() as file:
        head = file.read(512)
    if head.startswith(b"\x1f\x8b") or head[257:262] == b"ustar":
        scratch = Path(tempfile.mkdtemp(prefix="solotron-"))
        weakref.finalize(source, shutil.rmtree, scratch, ignore_errors=True)
        try:
            _open_archive(source, _gunzip(region, scratch) if head[0] == 0x1F else region, scratch)
        except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, ValueError) as error:
            raise _damaged(region, str(error)) from None
        except (RecursionError, OverflowError, IndexError):
            raise _damaged(region, "its headers are malformed") from None
    elif config := next((p / CONFIG for p in source.nearby()[:2] if (p / CONFIG).is_file()), None):
        source.settings = _parse_yaml(read_text(config), str(config))
    return source


def _damaged(region: Region, cause: str) -> ModelError:
    return ModelError(
        f"{region.name} is not a sound NeMo archive ({cause[:200]}). "
        "Download it again; if it is another kind of archive, unpack it first."
    )


def _gunzip(region: Region, scratch: Path) -> Region:
    """A gzip stream cannot be read in place."""
    plain = scratch / "archive"
    with region.open() as file, gzip.open(file) as packed, plain.open("wb") as out:
        while chunk := packed.read(1 << 20):
            if out.tell() > MAX_COMPRESSION * region.size:
                raise ValueError(f"it unpacks to over {MAX_COMPRESSION} times its size")
            out.write(chunk)
    return replace(Region.whole(plain), name=region.name)


def _open_archive(source: Source, region: Region, scratch: Path) -> None:
    members: dict[PurePosixPath, Region] = {}
    with region.open() as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for number, member in enumerate(archive):
            if number > MAX_MEMBERS or member.size < 0:
                raise ValueError(f"it has a malformed member, or over {MAX_MEMBERS:,} of them")
            if member.isfile() and not member.issparse():
                path = PurePosixPath(member.name)
                part = region.part(member.offset_data, member.size)
                members[path] = replace(part, name=f"{region.name}/{path}")

    def contents(name: str, limit: int) -> bytes | None:
        found = next((part for path, part in members.items() if path.name == name), None)
        if found is None:
            return None
        if found.size > limit:
            raise ValueError(f"{name} is past the limit of {limit >> 20} MiB")
        with found.open() as file:
            return bytes(file.read())

    config = contents(CONFIG, MAX_CONFIG_BYTES)
    weights = {p.parent.name: part for p, part in members.items() if p.name == "model_weights.ckpt"}
    if config is None or not weights:
        raise ValueError(f"it lacks {CONFIG} or model_weights.ckpt")
    source.settings = _parse_yaml(config.decode("utf-8-sig"), region.name)
    shards = {name: part for name, part in weights.items() if is_rank_folder(name)}
    source.stages = arrange(shards) if shards else [list(weights.values())[:1]]

    source.bundled = scratch / "tokenizer"
    source.bundled.mkdir()
    for key, name in _TOKENIZER_FILES.items():
        cited = as_options(source.settings.get("tokenizer")).get(key)
        if isinstance(cited, str) and (
            data := contents(re.split("[:/]", cited)[-1], MAX_TEXT_BYTES)
        ):
            (source.bundled / name).write_bytes(data)


def _parse_yaml(text: str, where: str) -> Options:
    try:
        if len(text) > MAX_CONFIG_BYTES:
            raise ValueError("it is past the limit of 1 MiB")
        depth = aliases = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > 32 or aliases > 16:  # merged aliases grow exponentially
                raise ValueError("it is nested too deeply, or has too many aliases")
        settings = as_options(yaml.safe_load(text))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ModelError(f"The config in {where} cannot be read: {cause}. Mend it.") from None
    return as_options(settings.get("cfg")) or settings
