"""Estimates a run's memory, excluding the libraries, from tensor shapes alone."""

import math
import re
from dataclasses import dataclass

import torch

from ...checkpoints.options import count, text_of
from ...checkpoints.record import Checkpoint
from ...loading.footprint import weight_bytes
from ...networks.config import Config, ConvConfig, GPTConfig, RWKVConfig, TransformersConfig
from ...networks.formats import FP32, WeightFormat
from ..options import Method, Options

_FLOAT = 4
_WORKSPACE = {"cpu": 128 << 20, "cuda": 512 << 20}  # the libraries' working memory, in bytes
# Factors for fragmentation: the CPU's heap keeps freed activations, and CUDA's allocator reuses
# them.
_HOLES = {"cpu": 1.45, "cuda": 1.15}
_MIXED_SHARE = 0.7  # activation size relative to float32; norms and residuals stay in float32


@dataclass(frozen=True)
class Layout:
    """All the choices that memory depends on."""

    device: torch.device
    method: Method
    format: WeightFormat  # of frozen weights
    arithmetic: torch.dtype
    block_size: int
    rows: int  # the micro-batch size, counted in samples of the greatest length
    checkpointing: bool

    def for_inference(self) -> tuple[str, str]:
        """Returns the device and precision to load a model in before or after training."""
        return str(self.device), "auto" if self.format == FP32 else self.format.name

    def loss_chunk(self, vocab: int) -> int:
        """Returns how many tokens the loss computes logits for at once."""
        return max(32, (1 << 23 if self.checkpointing else 1 << 24) // vocab)


def kept_per_token(config: Config, length: int, options: Options, on_cpu: bool) -> int:
    """Returns how many activation values per token one layer keeps for the backward pass."""
    width = config.width
    masks = 2 * width if options.dropout else 0
    if isinstance(config, RWKVConfig):
        return masks + 13 * width + 14 * config.attention_width + 2 * config.inner
    if isinstance(config, ConvConfig):
        filters = config.heads * sum(config.kernels) // config.layers * config.dynamic
        masks += width * bool(options.input_dropout) + 2 * config.inner * bool(options.relu_dropout)
        return masks + (6 + 2 * config.glu) * width + config.inner + 3 * filters
    # With dropout, torch's attention on a CPU keeps its weights, their mask and their product.
    masks += 3 * config.heads * length if options.dropout and on_cpu else 0
    if not isinstance(config, GPTConfig):
        return masks + 10 * width  # `estimate` adds `_kept_in_their_mlp`
    norms = (6 if config.norm == "rms" else 4) * width * (1 + config.output_norms)
    if config.attention_cap:  # torch has no fused attention with a cap
        masks += 3 * config.heads * length
    queries_and_keys = config.query_width + config.kv_width
    attention = 2 * queries_and_keys  # Q, K, V and the output
    if config.rotary or config.kv_heads < config.heads:  # RoPE, or repeated KV heads
        attention += 3 * config.query_width - config.kv_width
    attention += queries_and_keys * config.qk_norm * (3 if config.norm == "rms" else 1)
    return masks + norms + attention + (4 if config.gated else 2) * config.inner


def _kept_in_their_mlp(checkpoint: Checkpoint) -> int:
    """Returns how many values per token an MLP in transformers keeps for the backward pass.

    Some activation functions are computed in several steps, and each step's result is kept.
    """
    settings, width = checkpoint.standard_form(checkpoint)[0], checkpoint.config.width
    inner = count(settings, "intermediate_size", "ffn_dim", "n_inner") or 4 * width
    activation = text_of(settings, "activation_function", "hidden_activation", "hidden_act")
    return inner * {"relu": 1, "gelu": 2, "gelu_new": 5, "gelu_fast": 6}.get(activation, 4)


def trained_weights(checkpoint: Checkpoint, method: Method, options: Options) -> int:
    if method == "full":
        return checkpoint.parameters
    shapes = (weight.shape for weight in checkpoint.weights.values())
    # The files of some mixtures of experts hold stacks of matrices.
    stacks = [s for s in shapes if len(s) in (2, 3) and checkpoint.config.vocab not in s]
    return options.lora_rank * sum(math.prod(s[:-2]) * sum(s[-2:]) for s in stacks if 1 not in s)


def _expert_weights(checkpoint: Checkpoint) -> int:
    named = checkpoint.weights.items()
    return sum(math.prod(w.shape) for name, w in named if re.search(r"\.experts\.|_moe\.", name))


def estimate(
    checkpoint: Checkpoint, layout: Layout, options: Options, length: int, accumulates: bool
) -> int:
    """Returns the peak memory in bytes, for samples of `length` tokens.

    `accumulates` says whether an update accumulates gradients over several micro-batches.
    """
    config, kind = checkpoint.config, layout.device.type
    embedding, tokens = _FLOAT * config.vocab * config.width, layout.rows * length
    trained = _FLOAT * trained_weights(checkpoint, layout.method, options)
    full, mixed = layout.method == "full", layout.arithmetic != torch.float32
    frozen = 0 if full else weight_bytes(checkpoint, layout.format, torch.float32)
    lasting = 3 * trained + frozen  # each trained weight has two moments
    if not full and options.special_tokens:
        lasting += 3 * embedding  # in float32, with a gradient from each of its uses

    numbers = kept_per_token(config, length, options, kind == "cpu")
    if isinstance(config, TransformersConfig):
        numbers += _kept_in_their_mlp(checkpoint)
    layer = int(_FLOAT * tokens * numbers * (_MIXED_SHARE if mixed else 1))
    if not full:  # peft adds a LoRA to a copy of a layer's experts, which the backward pass needs
        layer += _FLOAT * _expert_weights(checkpoint) // config.layers
    inputs = _FLOAT * tokens * config.width
    kept = config.layers * inputs + layer if layout.checkpointing else config.layers * layer
    activations = int(_HOLES[kind] * (kept + layer / 2))  # a layer's gradients come on top
    if isinstance(config, GPTConfig) and (config.sparsity or config.positions == "alibi"):
        activations += 2 * _FLOAT * config.heads * length**2  # the mask, and a temporary copy
    logits = _FLOAT * config.vocab * min(tokens, layout.loss_chunk(config.vocab))
    if isinstance(config, GPTConfig) and config.logit_cap:
        logits *= 3  # the soft cap's derivative, and a temporary copy
    if mixed:  # 16-bit copies
        logits = logits * 3 // 2 + full * (embedding // 2 if layout.checkpointing else trained // 2)

    # Activations are freed as gradients are allocated. The embedding's gradient comes first, and is
    # computed twice.
    early = (trained if accumulates else embedding * full) + activations + logits
    late = trained + embedding * full + (activations if kind == "cpu" else 0)
    return lasting + max(early, late, _saving(checkpoint, layout)) + _WORKSPACE[kind]


def _saving(checkpoint: Checkpoint, layout: Layout) -> int:
    """Returns the extra bytes that saving needs when training on the CPU.

    `torch.save` needs the whole model at once. Other formats are written a tensor at a time.
    """
    if layout.device.type != "cpu":
        return 0
    if isinstance(checkpoint.config, RWKVConfig | ConvConfig):
        return _FLOAT * checkpoint.parameters
    return _FLOAT * max(math.prod(weight.shape) for weight in checkpoint.weights.values())
