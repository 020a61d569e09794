"""NeMo's archives and folders. Weights are read in place; no member's name is used as a path."""

import gzip
import re
import tarfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath

from mpu_compat.files.containers import MAX_COMPRESSION
from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from ..errors import ModelError
from ..files.scratch import Scratch
from .choosing import DISTRIBUTED_INDEX, RANK_FOLDER
from .locate import Source, arrange
from .options import MAX_TEXT_BYTES, MAX_YAML_BYTES, Options, as_options, parse_yaml, read_text

CONFIG, NEMO_2_CONFIG = "model_config.yaml", "model.yaml"
MAX_MEMBERS = 10_000
_TOKENIZER_FILES = {
    "vocab_file": "vocab.json",
    "merge_file": "merges.txt",
    "model": "tokenizer.model",
}
_NEMO_2_TOKENIZER = re.compile(r"[a-z_]{1,40}\.(json|txt|model)")


def with_nemo_parts(source: Source) -> Source:
    """Look inside `source` if it is an archive, or beside it if it is an unpacked one."""
    region = source.stages[0][0]
    with region.open() as file:
        head = file.read(512)
    if head.startswith(b"\x1f\x8b") or head[257:262] == b"ustar":
        source.scratch.append(Scratch())
        scratch = source.scratch[-1].path
        try:
            _open_archive(source, _gunzip(region, scratch) if head[0] == 0x1F else region, scratch)
        except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, ValueError) as error:
            raise _damaged(region, str(error)) from None
        except (RecursionError, OverflowError, IndexError):
            raise _damaged(region, Message("its headers are malformed")) from None
    elif config := next((p / CONFIG for p in source.nearby()[:2] if (p / CONFIG).is_file()), None):
        source.settings = _settings(read_text(config), str(config))
    elif (config := source.folder.parent / "context" / NEMO_2_CONFIG).is_file():
        source.settings = _settings(read_text(config), str(config))
        folders = (config.with_name("nemo_tokenizer"), config.parent)
        source.bundled = next(folder for folder in folders if folder.is_dir())
    return source


def _damaged(region: Region, cause: str) -> ModelError:
    return ModelError(
        Message("{} is a damaged NeMo archive ({}). Download it again.", region.name, cause[:200])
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

    config = contents(CONFIG, MAX_YAML_BYTES) or contents(NEMO_2_CONFIG, MAX_YAML_BYTES)
    if config is None:
        raise ModelError(
            Message(
                "{} is a tar without NeMo's {}. Unpack it, and give the folder.",
                region.name,
                CONFIG,
            )
        )
    source.settings = _settings(config.decode("utf-8-sig"), region.name)
    _find_weights(source, members)

    source.bundled = scratch / "tokenizer"
    source.bundled.mkdir()
    cited = as_options(source.settings.get("tokenizer"))
    names = {name: cited.get(key) for key, name in _TOKENIZER_FILES.items()}
    for path in members:
        if path.parent.name == "nemo_tokenizer" and _NEMO_2_TOKENIZER.fullmatch(path.name):
            names[path.name] = path.name
    for name, stored in names.items():
        if isinstance(stored, str) and (
            data := contents(re.split("[:/]", stored)[-1], MAX_TEXT_BYTES)
        ):
            (source.bundled / name).write_bytes(data)


def _find_weights(source: Source, members: dict[PurePosixPath, Region]) -> None:
    weights = {p.parent.name: part for p, part in members.items() if p.name == "model_weights.ckpt"}
    if weights:
        shards = {name: part for name, part in weights.items() if RANK_FOLDER.fullmatch(name)}
        source.stages = arrange(shards) if shards else [list(weights.values())[:1]]
        return
    indexes = (
        p for name in (DISTRIBUTED_INDEX, "metadata.json") for p in members if p.name == name
    )
    if (index := next(indexes, None)) is None:  # with Megatron Core, it is a distributed checkpoint
        raise ValueError("it lacks model_weights.ckpt")
    source.stages = [[members[index]]]
    source.members = {p.name: part for p, part in members.items() if p.parent == index.parent}


def _settings(text: str, where: str) -> Options:
    settings = parse_yaml(text, where)
    return as_options(settings.get("cfg")) or settings
