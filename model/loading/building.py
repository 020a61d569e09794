"""From a checkpoint to one of our networks in memory, a layer at a time."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from .. import report
from ..checkpoints.record import HEAD, Checkpoint
from ..networks.config import ConvConfig, GPTConfig, RWKVConfig
from ..networks.formats import INT8, Head, Int8Linear, Linear, narrowed
from ..networks.gpt import GPT
from ..networks.lightconv import LightConv
from ..networks.rwkv import RWKV
from .placement import Plan

_NETWORKS: dict[type, Any] = {GPTConfig: GPT, RWKVConfig: RWKV, ConvConfig: LightConv}
_CALIBRATION_TOKENS = 64
_READERS = 2  # most of the time goes into faulting in fresh memory, which threads can share


def build_network(checkpoint: Checkpoint, plan: Plan) -> Any:
    """The `Network` that the checkpoint's config describes, frozen."""
    with torch.device("meta"):
        network = _NETWORKS[type(checkpoint.config)](checkpoint.config)
    quantised = plan.format == INT8 and not isinstance(network, LightConv)
    if plan.format == INT8 and not quantised:
        report.notice("This kind of model has no int8 form; its weights take 16 bits.")
    table = next(network.children())  # the word table comes first
    tied = getattr(network.head.linear, "weight", None) is table.weight
    modules: dict[str, list[str]] = {}
    for name in checkpoint.weights:
        path, _, kind = name.rpartition(".")
        modules.setdefault(path, []).append(kind)

    def place(tensor: Tensor) -> nn.Parameter:
        dtype = plan.format.float_type(tensor.dtype) if tensor.dim() == 2 else plan.arithmetic
        return nn.Parameter(narrowed(tensor, dtype).to(plan.device), requires_grad=False)

    def load(path: str) -> None:
        tensors = {kind: checkpoint.weights[f"{path}.{kind}"].read() for kind in modules[path]}
        module = layers[path]
        if quantised and isinstance(module, Linear) and not path.startswith("head."):
            bias = place(tensors["bias"]) if "bias" in tensors else None
            network.set_submodule(path, Int8Linear(tensors["weight"], bias).to(plan.device))
        else:
            for kind, tensor in tensors.items():
                module.register_parameter(kind, place(tensor))

    layers = dict(network.named_modules())
    with ThreadPoolExecutor(_READERS) as pool:
        for done, _ in enumerate(pool.map(load, modules)):
            report.progress(report.Stage.LOADING, done + 1, len(modules))

    head = network.head.linear
    if tied and (HEAD not in checkpoint.weights or torch.equal(head.weight, table.weight)):
        head.weight = table.weight
    network.to(plan.device)  # the buffers that it made itself
    if quantised and _is_gpt2(network):
        _quantise_head(network)
    return network.eval()


def _is_gpt2(network: nn.Module) -> bool:
    """A head loses the most by rounding, and the remedy below is measured on this kind alone."""
    return (
        isinstance(network, GPT)
        and network.config.positions == "learned"
        and network.config.has_bias("norm")
    )


def _quantise_head(network: Any) -> None:
    """A few of the hidden state's dimensions are huge, and would multiply the rounding errors.

    So only what must be rounded is. The mean hidden state goes through the exact weights into a
    bias, and the mean row of the weights stays exact too. The final LayerNorm is changed to divide
    each dimension by as much as its column is multiplied, so that the columns which matter most
    get the most of each row's 8 bits.
    """
    config, norm, head = (
        network.config,
        network.transformer.final_layernorm,
        network.head.linear.weight,
    )
    count = min(_CALIBRATION_TOKENS, config.context)
    tokens = torch.randint(config.vocab, (1, count), generator=torch.Generator().manual_seed(0))
    hidden = network(tokens.to(head.device))[0].float().nan_to_num(0, 0, 0)
    mean, some_rows = hidden.mean(dim=0), head[:: max(1, config.vocab // 1024)].float()
    centre = some_rows.mean(dim=0)
    gain = ((hidden.std(dim=0, correction=0) + 1e-6) / (some_rows.std(dim=0) + 1e-6)).sqrt()
    # No column may grow far past the typical one, or it alone would set every row's scale.
    room = (some_rows.std(dim=0).median() + 1e-6) / (some_rows.std(dim=0) + 1e-6)
    gain = torch.minimum(gain / gain.median(), 2 * room).clamp(1, 1000)

    bias = mean.new_empty(config.vocab)
    for band, band_bias in zip(head.split(256), bias.split(256)):
        torch.mv(band.float(), mean, out=band_bias)
    on_cpu = centre.cpu(), gain.cpu()
    rounded = Int8Linear(head, bias, lambda band: band.sub_(on_cpu[0]).mul_(on_cpu[1]))
    network.head = Head(rounded.to(head.device), centre * gain)
    norm.weight.data = (norm.weight / gain).to(norm.weight.dtype)
    norm.bias.data = ((norm.bias - mean) / gain).to(norm.bias.dtype)
