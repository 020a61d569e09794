"""Lists the files that a checkpoint needs, so that no others are downloaded or unpacked."""

import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePath, PurePosixPath

from mpu_compat.messages import Message

from ..errors import ModelError
from .choosing import (
    ADAPTER_FILES,
    DISTRIBUTED_INDEX,
    LAYER_FILE,
    RANK_FILE,
    RANK_FOLDER,
    WEIGHT_FILES,
)
from .gguf_files import has_gguf_ending, parts_of
from .options import read_json
from .trees import Listing

MAX_CONFIG_BYTES = 1 << 18
VOCABULARY = re.compile(
    r".*(tokenizer|vocab.*|encoder)\.json|.*(merges|vocab).*\.txt|dict.*\.txt|meta\.pkl"
    r"|.*\.(bpe|model|spm|tiktoken)"
)
BPE_CODES = re.compile(  # subword-nmt's merges, but not scripts or weights with similar names
    r"(?!.*(en|de)code|.*\.(py|sh|ipynb|json|md|bin|pth?|ckpt|safetensors|zip)$)"
    r".*codes?([\W_\d].*)?"
)
_SETTINGS = re.compile(
    r"(.*(config|deepspeed|sparse).*|special_tokens_map|added_tokens|hparams|metadata)\.json"
    r"|.*\.ya?ml|latest.*\.txt|latest|checkpoint|common\.pt|chat_template\.jinja|input\.txt"
    r"|chat_template\.json"
)
_SIDE_FOLDERS = re.compile(
    r"configs|context|nemo_tokenizer|tokenizer|bpe_3w_new|data-bin|data(/[^/]+)?"
)
# Loading needs none of these, but a converted or trained folder gets a copy.
FOR_OTHER_TOOLS = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*"),
)


def index_of(shard: str) -> str | None:
    """Returns the name of the index that lists a Hugging Face shard, or None for other files."""
    found = re.fullmatch(r"(.*)-\d+-of-\d+(\.\w+)", shard)
    return f"{found[1]}{found[2]}.index.json" if found else None


def shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(n, str) and re.fullmatch(r"[^/\\:\0]+", n) for n in names):
        raise ModelError(
            Message("{} does not list weight files of its own folder. Download it again.", index)
        )
    return sorted(set(names))


def weight_files(listing: Listing, main: PurePath) -> list[str]:
    """Returns the weight files for `main`, including indexed shards that the listing lacks."""
    folder, files = main.parent, listing.entries(main.parent)[0]
    if has_gguf_ending(main.name):
        return [listing.name_of(folder / name) for name in parts_of(main.name)]
    if index_of(main.name) in files:
        main = folder / str(index_of(main.name))
    if main.name.endswith(".index.json"):
        paths = [main, *(folder / n for n in shard_names(listing.fetch(listing.name_of(main))))]
    elif RANK_FOLDER.fullmatch(folder.name):
        ranks = filter(RANK_FOLDER.fullmatch, listing.entries(folder.parent)[1])
        paths = [folder.parent / rank / main.name for rank in ranks]
    else:
        paths = [folder / name for name in files if _belongs_with(main.name, name)]
    if main.name in ADAPTER_FILES and "config.json" in files:  # its base is beside it
        bases = [folder / name for name in WEIGHT_FILES if name in files]
        return [listing.name_of(main), *(weight_files(listing, bases[0]) if bases else [])]
    return [listing.name_of(path) for path in paths]


def _belongs_with(main: str, name: str) -> bool:
    if main == DISTRIBUTED_INDEX and name.endswith(".distcp"):
        return True
    if RANK_FILE.fullmatch(main) or LAYER_FILE.fullmatch(main):
        return bool(RANK_FILE.fullmatch(name) or LAYER_FILE.fullmatch(name))
    return name == main or name.startswith(f"{main.removesuffix('.index')}.data-")


def small_files(listing: Listing, folder: PurePath) -> list[str]:
    """Returns the config and tokenizer files in `folder`, its parents and known subfolders."""
    inside = PurePosixPath(listing.name_of(folder))
    above = {inside, *inside.parents}

    def is_near(parent: PurePosixPath) -> bool:
        while parent not in above:
            ends = (
                (parent.name, parent.parent),
                ("/".join(parent.parts[-2:]), parent.parent.parent),
            )
            outer = next((rest for end, rest in ends if _SIDE_FOLDERS.fullmatch(end)), None)
            if outer is None:
                return False
            parent = outer
        return True

    paths = map(PurePosixPath, listing.names)
    return [
        str(path)
        for path in paths
        if any(kind.fullmatch(path.name) for kind in (VOCABULARY, BPE_CODES, _SETTINGS))
        and is_near(path.parent)
    ]


def for_other_tools(listing: Listing, folder: PurePath) -> list[str]:
    """Returns the licence and the other files of `FOR_OTHER_TOOLS` that `folder` has."""
    inside = PurePosixPath(listing.name_of(folder))
    paths = (path for path in map(PurePosixPath, listing.names) if inside in path.parents)
    return [
        str(path)
        for path in paths
        if any(fnmatchcase(str(path.relative_to(inside)), pattern) for pattern in FOR_OTHER_TOOLS)
    ]
