"""Builds one of our networks from a checkpoint, loading a layer at a time."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from mpu_compat.messages import Message

from .. import report
from ..checkpoints.record import HEAD, Checkpoint, Weight
from ..networks.config import ConvConfig, GPTConfig, RWKVConfig
from ..networks.formats import INT4, INT4_OR_INT8, Linear, cast_if_safe
from ..networks.gpt import GPT
from ..networks.lightconv import LightConv
from ..networks.quantised import Int4Linear, Int8Linear
from ..networks.rwkv import RWKV
from . import calibration
from .placement import Plan

NETWORKS: dict[type, Any] = {GPTConfig: GPT, RWKVConfig: RWKV, ConvConfig: LightConv}
_LOADING_THREADS = 2  # most of the time goes to page faults, which threads take in parallel


def measure_importance(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Returns the importance of each input of a GPT's matrices, by the weight's name.

    This is what int4 is calibrated with. Only the embedding and one matrix are held at a time.
    """
    assert isinstance(checkpoint.config, GPTConfig)
    with torch.device("meta"):
        network = GPT(checkpoint.config)
    weights, observers = checkpoint.weights, {}
    for path, layer in list(network.named_modules()):
        if path.startswith("head"):
            continue
        if isinstance(layer, Linear):
            observer = calibration.Observed(weights[f"{path}.weight"], weights.get(f"{path}.bias"))
            network.set_submodule(path, observer)
            observers[f"{path}.weight"] = observer
            continue
        for kind, _ in list(layer.named_parameters(recurse=False)):
            values = weights[f"{path}.{kind}"].read()
            values = values if values.dim() == 2 else values.float()
            layer.register_parameter(kind, nn.Parameter(values, requires_grad=False))
    calibration.random_hidden_states(network.eval())
    return {name: observer.importance for name, observer in observers.items()}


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

    def matrix(path: str) -> Weight:
        return checkpoint.weights[f"{path}.weight"]

    def read_bias(path: str) -> Tensor | None:
        bias = checkpoint.weights.get(f"{path}.bias")
        return place(bias.read()) if bias else None

    def read_layer(path: str) -> tuple[Tensor, Tensor | None]:
        return matrix(path).read(), read_bias(path)

    def install(path: str, module: nn.Module) -> None:
        network.set_submodule(path, module)
        report.progress(report.Stage.LOADING, next(loaded), len(modules))

    def install_int4(path: str, layer: Int4Linear) -> None:
        four_bit = matrix(path).four_bit
        install(path, layer.keep(four_bit.read()) if four_bit else layer)

    def load(path: str) -> nn.Module:
        if path in int4_paths and (four_bit := matrix(path).four_bit):
            shape = torch.empty(matrix(path).shape, device="meta")
            return Int4Linear(shape, read_bias(path), plan.device).keep(four_bit.read())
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
    int4_paths = {path for path in quantised_paths if matrix(path).format_in(plan.format) == INT4}
    pending = {path for path in int4_paths if matrix(path).format_in(INT4_OR_INT8) != INT4}
    at_once = [path for path in modules if path not in pending]
    with ThreadPoolExecutor(_LOADING_THREADS) as pool:
        for path, module in zip(at_once, pool.map(load, at_once)):
            install(path, module)
    for path in pending:
        stand_in = calibration.PendingInt4(partial(read_layer, path), partial(install_int4, path))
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
