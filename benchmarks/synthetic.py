"""Random weights of real sizes, saved as their trainers save them. Nothing is downloaded."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from model.checkpoints.record import Checkpoint, Weight
from model.engine import Model
from model.loading import placement
from model.loading.backend_choice import make_backend
from model.networks.config import GPTConfig, RWKVConfig
from model.networks.rwkv import RWKV
from model.tokenization import find_tokenizer
from model.tokenization.base import Tokenizer

VOCABULARY = 50000
AT_125M = {
    "GPT-2": {"model_type": "gpt2"},
    "GPT-Neo": {
        "model_type": "gpt_neo",
        "num_layers": 12,
        "hidden_size": 768,
        "num_heads": 12,
        "attention_types": [[["global", "local"], 6]],
    },
    "OPT": {"model_type": "opt"},
}
LLAMA_1B = {  # the sizes of Llama 3.2 1B
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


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


def checkpoint_of(config: GPTConfig | RWKVConfig, device: str) -> Checkpoint:
    """A checkpoint in fp16, each of whose tensors is made on `device` when it is asked for."""

    def make(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        is_gain = len(shape) == 1 and name.endswith("weight")
        return torch.empty(shape, dtype=torch.float16, device=device).normal_(is_gain, 0.02)

    with torch.device("meta"):
        is_gpt = isinstance(config, GPTConfig)
        shapes = (
            config.shapes()
            if is_gpt
            else {n: w.shape for n, w in RWKV(config).state_dict().items()}
        )
    weights = {n: Weight(tuple(s), torch.float16, partial(make, n, s)) for n, s in shapes.items()}
    return Checkpoint("random", config, weights, standard_form=None)


def on_device(
    config: GPTConfig | RWKVConfig, device: str, precision: str, backend: str = "auto"
) -> Model:
    checkpoint = checkpoint_of(config, device)
    runner, _ = make_backend(checkpoint, placement.find_gpu(device), precision, backend)
    return Model(runner, tokenizer_for(checkpoint), config.vocab, {})


def tokenizer_for(checkpoint: Checkpoint) -> Tokenizer:
    with tempfile.TemporaryDirectory() as scratch:
        _write_vocabulary(Path(scratch), checkpoint.config.vocab)
        return find_tokenizer(None, checkpoint, Path(scratch, "vocab.bpe")).tokenizer


def write_rwkv(folder: Path, layers: int = 12, width: int = 768) -> None:
    torch.manual_seed(0)
    weights = RWKV(RWKVConfig(layers, width, width, 4 * width, 50048)).half().state_dict()
    folder.mkdir(parents=True)
    torch.save({name.replace(".linear", ""): w for name, w in weights.items()}, folder / "rwkv.pth")
    _write_vocabulary(folder)


def write_random(folder: Path, settings: dict) -> None:
    """Saves an untrained transformers model in fp16. `settings` differ from its defaults."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    network.save_pretrained(folder)
    _write_vocabulary(folder, config.vocab_size)


def _write_vocabulary(folder: Path, size: int = VOCABULARY) -> None:
    codes = [0x2581, *range(0x20000, 0x20000 + size - 5)]  # characters only, and no rules
    lines = [f"{len(codes)} 0", *(f"{code} {4 + i}" for i, code in enumerate(codes)), "1 0 2 3"]
    (folder / "vocab.bpe").write_text("\n".join(lines), encoding="ascii")


def prompt(tokens: int, first: int = 0) -> str:
    """A text of that many tokens under the vocabulary above."""
    return "".join(chr(0x20000 + first + i) for i in range(tokens - 1))
