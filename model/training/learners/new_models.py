"""New GPT, RWKV-4 and LightConv models, initialised as their original trainers do it."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from mpu_compat.messages import Message

from ...checkpoints import fairseq, rwkv
from ...checkpoints.families import standard_form
from ...checkpoints.record import HEAD, Checkpoint, Tensors, Weight
from ...errors import SettingError
from ...loading.building import NETWORKS
from ...networks.config import RECURRENT_CONTEXT, Config, ConvConfig, GPTConfig, RWKVConfig
from ..options import Options
from .fairseq_form import FairseqFile

Fill = Callable[[str, Tensor, torch.Generator], object]  # initialises a zeroed weight in place
_GPT_CONTEXT, _HEAD_SIZE = 512, 64
_KERNELS = (3, 7, 15, 31)  # further layers repeat the last
_PAD = 1  # fairseq's padding id


def new_gpt(options: Options, vocab: int) -> Checkpoint:
    layers, width = options.layers or 4, options.width or 256
    usual = next(n for n in range(max(1, width // _HEAD_SIZE), 0, -1) if width % n == 0)
    heads, context = _heads(options, width, usual), options.block_size or _GPT_CONTEXT
    config = GPTConfig(layers, width, options.inner_width or 4 * width, heads, context, vocab)

    def fill(name: str, weight: Tensor, generator: torch.Generator) -> None:
        adds_to_residual = name.endswith(("attention.dense.weight", "dense_4h_to_h.weight"))
        deviation = 0.02 / math.sqrt(2 * layers) if adds_to_residual else 0.02
        weight.normal_(0, deviation, generator=generator)

    return Checkpoint("new GPT", config, _weights(config, fill, options.seed), standard_form)


def new_rwkv(options: Options, vocab: int) -> Checkpoint:
    layers, width = options.layers or 4, options.width or 256
    config = RWKVConfig(layers, width, width, options.inner_width or 4 * width, vocab)

    def fill(name: str, weight: Tensor, generator: torch.Generator) -> None:
        if ".time_" in name:
            weight.copy_(_time_weights(name, layers, width))
        elif name == "emb.weight":  # tiny, since a norm follows
            weight.uniform_(-1e-4, 1e-4, generator=generator)
        elif name.endswith((HEAD, "att.value.weight", "ffn.key.weight")):
            gain = math.sqrt(max(1, len(weight) / width)) * (0.5 if name == HEAD else 1)
            nn.init.orthogonal_(weight, gain, generator)

    weights = _weights(config, fill, options.seed)
    weights["head.weight"] = weights.pop(HEAD)
    return replace(rwkv.read(weights), layout="new RWKV-4")


def _time_weights(name: str, layers: int, width: int) -> Tensor:
    """Channels range from long memory to none; deeper layers look further back, and mix less."""
    _, layer, half, kind = name.split(".")
    depth, channel = int(layer) / max(1, layers - 1), torch.arange(width)
    if kind == "time_decay":
        return 8 * torch.pow(channel / (width - 1), 0.7 + 1.3 * depth) - 5
    if kind == "time_first":
        return math.log(0.3) + ((channel + 1) % 3 - 1) / 2
    power = (1 - int(layer) / layers) / (2 if (half, kind) == ("att", "time_mix_r") else 1)
    return torch.pow(channel / width, power) + (0.3 * depth if kind == "time_mix_v" else 0)


def new_lightconv(options: Options, vocab: int) -> tuple[Checkpoint, FairseqFile]:
    listed = len(options.kernel_sizes)
    layers, width = options.layers or (listed if listed > 1 else 6), options.width or 512
    given = options.kernel_sizes or _KERNELS[:layers]
    if len(given) > layers:
        raise SettingError("There are more --kernel-sizes than --layers. Fix one.", "kernel_sizes")
    config = ConvConfig(
        width=width,
        inner=options.inner_width or 4 * width,
        heads=_heads(options, width, math.gcd(8, width)),
        context=RECURRENT_CONTEXT,
        vocab=vocab,
        kernels=(*given, *[given[-1]] * (layers - len(given))),
        dynamic=options.from_scratch == "dynamicconv",
        glu=True,
        softmax=True,
        positions="sinusoidal",
        tied=False,
    )

    def fill(name: str, weight: Tensor, generator: torch.Generator) -> None:
        if name in (HEAD, "embed_tokens.weight"):
            weight.normal_(0, width**-0.5, generator=generator)
            weight[_PAD] *= name == HEAD
        else:
            nn.init.xavier_uniform_(weight, generator=generator)

    file = FairseqFile.new(config, _weights(config, fill, options.seed), options)
    checkpoint = fairseq.read(file.settings, file.tensors)
    return replace(checkpoint, layout=f"new {checkpoint.layout}"), file


def _heads(options: Options, width: int, usual: int) -> int:
    heads = options.num_attention_heads or usual
    if width % heads:
        raise SettingError(
            Message(
                "{} heads do not divide a width of {}. Change --num-attention-heads.", heads, width
            ),
            "num_attention_heads",
        )
    return heads


def _weights(config: Config, fill: Fill, seed: int) -> Tensors:
    """Returns lazily initialised weights.

    Norms start at 1, biases at 0, and `fill` sets the rest.
    """

    def make(name: str, shape: torch.Size) -> Tensor:
        weight = torch.zeros(shape)
        if len(shape) == 1 and name.endswith((".weight", ".bias")):
            return weight.fill_(name.endswith(".weight"))
        own_seed = zlib.crc32(f"{seed} {name}".encode())
        fill(name, weight, torch.Generator().manual_seed(own_seed))
        return weight

    with torch.device("meta"):
        shapes = {n: w.shape for n, w in NETWORKS[type(config)](config).named_parameters()}
    return {n: Weight(tuple(s), torch.float32, partial(make, n, s)) for n, s in shapes.items()}
