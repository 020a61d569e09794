"""Tiny random Hugging Face folders."""

import json
import shutil

import torch
import transformers as hf

from tests.support import DATA, read_json

SMALL = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENDING = SMALL | {
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 90,
}
VISION = {
    **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
}


def random_model(kind, **settings):
    """Biases and norms are random too, which transformers would leave at 0 and 1."""
    torch.manual_seed(0)
    network = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **settings))
    for weight in network.requires_grad_(False).parameters():
        if weight.dim() == 1:
            weight += 0.1 * torch.randn_like(weight)
    return network.eval()


def save_model(folder, kind, settings, without=(), **stored):
    """Returns transformers' own reading of the folder. `without` and `stored` edit its config."""
    random_model(kind, **settings).to(torch.bfloat16).save_pretrained(folder)
    shutil.copy(DATA / "rwkv4/tokenizer.json", folder)
    config = {k: v for k, v in read_json(folder / "config.json").items() if k not in without}
    (folder / "config.json").write_text(json.dumps(config | stored), encoding="utf-8")
    network = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return network.requires_grad_(False)
