"""From a GPT checkpoint to a network in memory, a layer at a time."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from model import report
from model.checkpoints.record import Checkpoint
from model.loading.placement import Plan
from model.networks.config import GPTConfig
from model.networks.formats import Int8Linear
from model.networks.gpt import GPT
from mpu_compat.files.stored import aligned_empty

_CALIBRATION_TOKENS = 64
_READERS = 2  # most of the time goes into faulting in fresh memory, which threads can share


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, unless its values would overflow there."""
    if tensor.dtype == dtype:
        return tensor
    if dtype == torch.float16 and tensor.numel():
        low, high = tensor.aminmax()
        if max(-low.item(), high.item()) > torch.finfo(dtype).max:
            return tensor.float()
    return aligned_empty(tuple(tensor.shape), dtype).copy_(tensor)


def build_gpt(checkpoint: Checkpoint, plan: Plan) -> GPT:
    assert isinstance(checkpoint.config, GPTConfig)
    with torch.device("meta"):
        network = GPT(checkpoint.config)
    int8 = plan.storage == torch.int8
    weights = dict(checkpoint.weights)
    stored_head = weights.pop("head.weight", None)

    def place(tensor: Tensor) -> nn.Parameter:
        half = tensor.dtype if tensor.dtype.itemsize == 2 else torch.float16
        dtype = plan.arithmetic if tensor.dim() == 1 else half if int8 else plan.storage
        return nn.Parameter(narrowed(tensor, dtype).to(plan.device), requires_grad=False)

    def load(path: str) -> None:
        layer, tensor = network.get_submodule(path), weights[f"{path}.weight"].read()
        bias = place(weights[f"{path}.bias"].read()) if f"{path}.bias" in weights else None
        if int8 and tensor.dim() == 2 and path.startswith("transformer."):
            network.set_submodule(path, Int8Linear(tensor, bias).to(plan.device))
        else:
            layer.register_parameter("weight", place(tensor))
            layer.register_parameter("bias", bias)

    paths = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    with ThreadPoolExecutor(_READERS) as pool:
        for done, _ in enumerate(pool.map(load, paths)):
            report.progress("Loading weights", done + 1, len(paths))

    head = network.word_embeddings.weight
    if stored_head and not torch.equal(own := place(stored_head.read()), head):
        head = own
    network.head.weight = head
    if int8:
        _quantise_head(network, head, plan.arithmetic)
    return network.eval()


def _quantise_head(network: GPT, head: Tensor, arithmetic: torch.dtype) -> None:
    """A few of the hidden state's dimensions are huge, and would multiply the rounding errors.

    So only what must be rounded is. The mean hidden state goes through the exact weights into a
    bias, and the mean row of the weights stays exact too. The final LayerNorm is changed to divide
    each dimension by as much as its column is multiplied, so that the columns which matter most
    get the most of each row's 8 bits.
    """
    config, norm = network.config, network.transformer.final_layernorm
    count = min(_CALIBRATION_TOKENS, config.context)
    tokens = torch.randint(config.vocab, (1, count), generator=torch.Generator().manual_seed(0))
    cache = torch.zeros(network.new_cache_shape(1, count), dtype=arithmetic, device=head.device)
    positions = torch.arange(count, device=head.device)[None]
    hidden = network(tokens.to(head.device), positions, cache, count)[0].float().nan_to_num(0, 0, 0)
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
    network.head = Int8Linear(head, bias, lambda band: band.sub_(on_cpu[0]).mul_(on_cpu[1])).to(
        head.device
    )
    network.head_centre = centre * gain
    norm.weight.data = (norm.weight / gain).to(arithmetic)
    norm.bias.data = ((norm.bias - mean) / gain).to(arithmetic)
