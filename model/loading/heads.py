"""The number of attention heads, which many checkpoints do not store.

A wrong count loads without an error and generates nonsense, so its origin is always reported.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from mpu_compat.messages import Message

from .. import report
from ..checkpoints.record import Checkpoint
from ..errors import ModelError
from ..networks.formats import FLOAT_FORMATS, FP32
from . import placement
from .building import build_network

PUBLISHED = {  # (layers, width): heads
    (12, 768): 12,
    (24, 1024): 16,
    (24, 1536): 16,
    (24, 2048): 16,
    (32, 2560): 32,
    (36, 1280): 20,
    (40, 5120): 40,
    (48, 1600): 25,
}
_PROBE_LENGTH, _PROBE_ROWS = 24, 3


def candidates(checkpoint: Checkpoint) -> list[int]:
    width, shards = checkpoint.config.width, checkpoint.tensor_shards
    return [n for n in range(shards, max(shards, width // 4) + 1, shards) if width % n == 0]


def from_records(checkpoint: Checkpoint, given: int | None) -> Checkpoint:
    """Sets the head count from the flag, the checkpoint or a published model; else it stays 0."""
    config = checkpoint.config
    if given is not None and config.heads not in (0, given):
        outcome = Message("The text will be nonsense unless the stored count is wrong.")
        if not checkpoint.heads_open:
            outcome = Message("This network's shapes depend on it, so the flag is ignored.")
        warning = Message(
            "--num-attention-heads is {}, but the checkpoint stores {}. {}",
            given,
            config.heads,
            outcome,
        )
        checkpoint = replace(checkpoint, notes=[*checkpoint.notes, warning])
    if not checkpoint.heads_open:
        return checkpoint
    origin: str
    if given is not None:
        heads, origin = given, Message("given by --num-attention-heads")
        if config.heads and config.heads != given:
            origin = Message("{}, although the checkpoint stores {}", origin, config.heads)
    elif config.heads:
        heads, origin = config.heads, checkpoint.heads_from
    elif heads := PUBLISHED.get((config.layers, config.width), 0):
        origin = Message(
            "as in the published models of {} layers by {}", config.layers, config.width
        )
    else:
        return checkpoint
    if (
        type(heads) is not int
        or heads < 1
        or config.width % heads
        or heads % checkpoint.tensor_shards
    ):
        raise ModelError(
            Message(
                "{} attention heads ({}) do not fit a width of {}. Give --num-attention-heads "
                "one of {}.",
                repr(heads),
                origin,
                config.width,
                ", ".join(map(str, candidates(checkpoint))),
            )
        )
    return checkpoint.with_heads(heads, origin)


def settle(checkpoint: Checkpoint, given: int | None) -> Checkpoint:
    checkpoint = from_records(checkpoint, given)
    if not checkpoint.heads_open:
        return checkpoint
    losses = probe(checkpoint)
    (best, heads), (second, _) = sorted(
        [*((v, n) for n, v in losses.items()), *[(math.inf, 0)] * 2]
    )[:2]
    # The best count must copy the ids far better than chance, and clearly beat the second best.
    if best < math.log(checkpoint.config.vocab) / 4 and second > max(1.5 * best, best + 0.3):
        origin = Message(
            "measured: loss {:.2f} on repeated ids, against {:.2f} for the next best", best, second
        )
        return checkpoint.with_heads(heads, origin)
    raise ModelError(
        Message(
            "This checkpoint does not store its number of attention heads, and measuring it "
            "was not decisive. Give --num-attention-heads one of {}; the script that trained "
            "the model has the number.",
            ", ".join(map(str, losses)),
        )
    )


def probe(checkpoint: Checkpoint) -> dict[int, float]:
    """Returns each head count's loss on repeated random ids. Only the right count copies them."""
    config, counts = checkpoint.config, candidates(checkpoint)
    precision = FLOAT_FORMATS.get(checkpoint.dtype, FP32).name
    network = build_network(checkpoint, placement.plan(checkpoint, None, precision))
    length = max(1, min(_PROBE_LENGTH, config.context // 2))
    generator = torch.Generator().manual_seed(0)
    common = max(1, config.vocab // 2)  # the rarest ids, and padding, were hardly trained
    ids = torch.randint(common, (_PROBE_ROWS, length), generator=generator).repeat(1, 2)
    scored = max(1, length - 1)  # the second copy's first token cannot be predicted
    losses = {}
    for done, heads in enumerate(counts):
        report.progress(report.Stage.MEASURING, done + 1, len(counts))
        candidate = checkpoint.with_heads(heads, "")
        if checkpoint.qkv_by_head:
            for name, weight in candidate.weights.items():
                if "query_key_value" in name:
                    network.get_parameter(name).copy_(weight.read())
        for module in network.modules():  # no shape depends on the count
            if hasattr(module, "config"):
                module.config = candidate.config
        logits = network.head(network(ids[:, :-1], last=scored))
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, -scored:].flatten()).item()
        losses[heads] = loss if math.isfinite(loss) else math.inf
    return losses
