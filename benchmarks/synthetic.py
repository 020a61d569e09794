"""Random weights of real sizes, saved as their trainers save them. Nothing is downloaded."""

from pathlib import Path

import torch

from model.networks.config import GPTConfig, RWKVConfig
from model.networks.rwkv import RWKV

VOCABULARY = 50000


def write_rugpt2(folder: Path, layers: int = 24, width: int = 1024, optimizer: bool = False) -> int:
    """Returns the bytes of weights. With `optimizer`, the file is seven times that."""
    config = GPTConfig(layers, width, 4 * width, width // 64, 1024, 50048)
    torch.manual_seed(0)
    weights = {
        name: (torch.randn(shape) * 0.02 + name.endswith("layernorm.weight")).half()
        for name, shape in config.shapes().items()
    }
    state = {"iteration": 1, "model": weights}
    if optimizer:
        copies = [[weight.float() for weight in weights.values()] for _ in range(3)]
        state["optimizer"] = {"fp32_from_fp16": copies[0], "optimizer_state_dict": copies[1:]}
    file = folder / "iter_0000001/mp_rank_00/model_optim_rng.pt"
    file.parent.mkdir(parents=True)
    torch.save(state, file, _use_new_zipfile_serialization=False)
    _write_vocabulary(folder)
    return sum(weight.nbytes for weight in weights.values())


def write_rwkv(folder: Path, layers: int = 12, width: int = 768) -> None:
    torch.manual_seed(0)
    weights = RWKV(RWKVConfig(layers, width, width, 4 * width, 50048)).half().state_dict()
    folder.mkdir(parents=True)
    torch.save({name.replace(".linear", ""): w for name, w in weights.items()}, folder / "rwkv.pth")
    _write_vocabulary(folder)


def _write_vocabulary(folder: Path) -> None:
    codes = [0x2581, *range(0x20000, 0x20000 + VOCABULARY - 5)]  # characters only, and no rules
    lines = [f"{len(codes)} 0", *(f"{code} {4 + i}" for i, code in enumerate(codes)), "1 0 2 3"]
    (folder / "vocab.bpe").write_text("\n".join(lines), encoding="ascii")


def prompt(tokens: int) -> str:
    """A text of that many tokens under the vocabulary above."""
    return "".join(chr(0x20000 + i) for i in range(tokens - 1))
