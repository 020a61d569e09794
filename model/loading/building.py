"""Builds one of our networks from a checkpoint, loading a layer at a time."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from mpu_compat.messages import Message

from .. import report
from ..checkpoints.record import HEAD, Checkpoint
from ..networks.config import ConvConfig, GPTConfig, RWKVConfig
from ..networks.formats import INT4, Linear, cast_if_safe
from ..networks.gpt import GPT
from ..networks.lightconv import LightConv
from ..networks.quantised import Int8Linear
from ..networks.rwkv import RWKV
from . import calibration
from .placement import Plan

NETWORKS: dict[type, Any] = {GPTConfig: GPT, RWKVConfig: RWKV, ConvConfig: LightConv}
_LOADING_THREADS = 2  # most of the time goes to page faults, which threads take in parallel


def build_network(checkpoint: Checkpoint, plan: Plan, exact_head: bool = False) -> Any:
    """Returns the `Network` that the checkpoint describes, with frozen weights."""
    with torch.device("meta"):
        network = NETWORKS[type(checkpoint.config)](checkpoint.config)
    quantised = plan.format.dtype is None
    if quantised and isinstance(network, LightConv):
        quantised = False
        report.notice(
            Message(
                "This kind of model has no {} form; its weights take 16 bits.", plan.format.name
            )
        )
    embedding = next(network.children())  # the embedding comes first
    tied = getattr(network.head.linear, "weight", None) is embedding.weight
    modules: dict[str, list[str]] = {}
    for name in checkpoint.weights:
        path, _, kind = name.rpartition(".")
        modules.setdefault(path, []).append(kind)

    def place(tensor: Tensor) -> nn.Parameter:
        dtype = plan.format.float_type(tensor.dtype) if tensor.dim() == 2 else plan.arithmetic
        return nn.Parameter(cast_if_safe(tensor, dtype).to(plan.device), requires_grad=False)

    def read_layer(path: str) -> tuple[Tensor, Tensor | None]:
        bias = checkpoint.weights.get(f"{path}.bias")
        return checkpoint.weights[f"{path}.weight"].read(), place(bias.read()) if bias else None

    def install(path: str, module: nn.Module) -> None:
        network.set_submodule(path, module)
        report.progress(report.Stage.LOADING, next(loaded), len(modules))

    def load(path: str) -> nn.Module:
        if path in quantised_paths:
            return Int8Linear(*read_layer(path), plan.device)
        for kind in modules[path]:
            layers[path].register_parameter(
                kind, place(checkpoint.weights[f"{path}.{kind}"].read())
            )
        return layers[path]

    layers: dict[str, nn.Module] = dict(network.named_modules())
    loaded = count(1)
    matrices = {path for path in modules if isinstance(layers[path], Linear)}
    quantised_paths = {path for path in matrices if quantised and not path.startswith("head.")}
    pending = quantised_paths if plan.format == INT4 else set()
    at_once = [path for path in modules if path not in pending]
    with ThreadPoolExecutor(_LOADING_THREADS) as pool:
        for path, module in zip(at_once, pool.map(load, at_once)):
            install(path, module)
    for path in pending:
        stand_in = calibration.PendingInt4(partial(read_layer, path), partial(install, path))
        network.set_submodule(path, stand_in)

    head = network.head.linear
    if tied and (HEAD not in checkpoint.weights or torch.equal(head.weight, embedding.weight)):
        head.weight = embedding.weight
    network.to(plan.device)  # moves the buffers, which do not come from the checkpoint
    int8_head = (
        quantised and not exact_head and calibration.quantises_head(network.config, plan.device)
    )
    if pending or int8_head:
        hidden = calibration.random_hidden_states(network)
        if int8_head:
            calibration.quantise_head(network, hidden)
    return network.eval()
