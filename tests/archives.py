"""NeMo archives, built from the Megatron-LM fixtures after NeMo's source: no real one is at hand."""

import io
import tarfile

import torch
import yaml

from model.checkpoints.state import tensors_in
from mpu_compat.files.containers import open_container
from mpu_compat.files.stored import Region
from tests.support import DATA, expected


def flat_weights(file):
    tensors = tensors_in(open_container(Region.whole(file)).value)
    renamed = {
        n.replace(".transformer.", ".encoder.").replace(".attention.", ".self_attention."): t
        for n, t in tensors.items()
    }
    return {f"model.{n.replace('_for_head', '')}": tensor.read() for n, tensor in renamed.items()}


def nemo_config(name):
    facts = expected(name)["model"]
    return {key: facts[key] for key in ("num_layers", "hidden_size", "num_attention_heads")} | {
        "activation": "gelu",
        "layernorm_epsilon": "1e-05",
        "bias_activation_fusion": facts["gelu"] == "tanh",
        "tokenizer": {
            "vocab_file": f"nemo:{'a' * 32}_v.json",
            "merge_file": f"nemo:{'b' * 32}_m.txt",
        },
    }


def nemo_bytes(name, mode="w", extra=None, **settings):
    members = {
        "model_config.yaml": yaml.safe_dump(nemo_config(name) | settings).encode(),
        f"{'a' * 32}_v.json": (DATA / name / "vocab.json").read_bytes(),
        f"{'b' * 32}_m.txt": (DATA / name / "merges.txt").read_bytes(),
    }
    files = sorted((DATA / name).rglob("*.pt"))
    for file in files:
        rank = file.parent.name
        folder = (
            f"tp_rank_{rank[8:10]}_pp_rank_{rank[11:]}/"
            if rank[11:]
            else f"{rank}/" * (len(files) > 1)
        )
        torch.save(flat_weights(file), buffer := io.BytesIO())
        members[f"{folder}model_weights.ckpt"] = buffer.getvalue()
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode) as archive:
        for member, data in (members | (extra or {})).items():
            info = tarfile.TarInfo(f"./{member}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()
