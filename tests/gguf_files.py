"""GGUF files for the tests: those that llama.cpp made, edited copies, and a model of each family."""

from dataclasses import replace

import gguf
import numpy as np

from model.checkpoints.gguf.header import read_header
from model.networks.config import GPTConfig, Sparsity
from model.networks.positions import Rotary
from mpu_compat.files.stored import Region
from tests.hugging_face import save_model
from tests.support import DATA, SAVED, saved_path
from tests.test_families import GEMMA, GROUPED, NO_PAD, OURS, TRAINED, rope
from tests.tuning import our_gpt

GGUF = DATA / "gguf"
GPT2, LLAMA, QWEN2 = (
    GGUF / name / "model.gguf" for name in ("gpt2-q8_0", "llama-spm-q4_k_m", "qwen2-q4_0")
)
TEXTS = (
    "Once upon a time, there wasn't a cat; WE'LL see.",
    "Жил-был кот. «Где же он?» — спросила Анна, и ушла!",
    "В 1999 году: 1234567,89 руб. (x+y)=z",
    "First Citizen:\nBefore we proceed\r\n\n\tЁж и ёлка",
    " two  spaces,     five and a last one ",
    "кот 🦙 é 中文",
)

_BLOCK = GPTConfig(2, 32, 48, 4, 90, 320)
_BLOCKS = {  # as Megatron trains them, and transformers has no family for
    "alibi": replace(_BLOCK, positions="alibi", width=48, heads=6),
    "interleaved": replace(_BLOCK, positions=Rotary(4, 50, interleaved=True)),
    "sparse": replace(_BLOCK, sparsity=Sparsity(16, 4, 2, frozenset({0}))),
}
_MORE = {
    "gpt2": ("gpt2", GROUPED, {}),
    "phi3, no window": ("phi3", GROUPED | NO_PAD | {"partial_rotary_factor": 0.5}, {}),
    "plain arcee": ("arcee", GROUPED, {}),
    "plain phi": ("phi", GROUPED, {}),
    "biased llama": ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True}, {}),
    "louder yarn": ("qwen3", GROUPED | {"head_dim": 16} | rope("yarn", factor=3.0, attention_factor=1.5, **TRAINED), {}),
    "gemma3, capped": ("gemma3_text", GEMMA | {"final_logit_softcapping": 3.0}, {}),
}  # fmt: skip
WRITTEN = {  # each source, and the architecture that it becomes
    **{"gpt2": "gpt2", "neo": "gpt2", "xglm": "gpt2", "rugpt3": "gpt2", "megatron-v2-tp2": "gpt2"},
    **{"bigcode": "starcoder", "bigcode, all heads": "starcoder", "lora-adapter": "gpt2"},
    **{"bloom": "bloom", "old bloom": "bloom", "deepspeed-pipe": "bloom", "alibi": "mpt"},
    **dict.fromkeys(("neox", "neox, serial", "old neox", "interleaved"), "gptneox"),
    **dict.fromkeys(("gptj", "plain phi"), "phi2"),
    **dict.fromkeys(("stablelm", "stablelm, parallel"), "stablelm"),
    **dict.fromkeys(("llama", "biased llama", "linear", "llama3", "mistral, sliding"), "llama"),
    **{"mcore-llama-tp2": "llama", "nemotron": "nemotron", "plain arcee": "arcee"},
    **{"qwen2": "qwen2", "old yarn": "qwen2", "qwen3": "qwen3", "louder yarn": "qwen3"},
    **{"phi3, no window": "phi3", "smollm3": "smollm3", "gemma2": "gemma2"},
    **dict.fromkeys(("gemma3", "old gemma3", "gemma3, wide window", "gemma3, capped"), "gemma3"),
    "gemma3 with vision": "gemma3",
}


def source_of(name, folder):
    if name in _BLOCKS:
        return our_gpt(folder / "source", _BLOCKS[name])
    if name in OURS | _MORE:
        kind, sizes, changes = (OURS | _MORE)[name]
        save_model(folder / "source", kind, sizes, **changes)
        return folder / "source"
    return saved_path(name) if (SAVED / name).is_dir() else DATA / name


def header_of(path):
    return read_header(Region.whole(path))


def edited(source, path, keys=None, tensors=None, **splitting):
    """Writes a copy with other keys and tensors. None removes one."""
    reader = gguf.GGUFReader(source)
    metadata = header_of(source).metadata | (keys or {})
    stored = {one.name: (one.data, one.tensor_type) for one in reader.tensors}
    for name, change in (tensors or {}).items():
        stored[name] = (change, None) if isinstance(change, np.ndarray) else change
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **splitting)
    for key, value in metadata.items():
        if value is not None:
            kind = (
                gguf.GGUFValueType.UINT32
                if type(value) is int
                else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(key, value, kind)
    for name, tensor in stored.items():
        if tensor is not None:
            writer.add_tensor(name, np.array(tensor[0]), raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
