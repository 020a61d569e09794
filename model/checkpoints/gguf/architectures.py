"""The architectures of llama.cpp that our network computes, each beside its family in our table.

An architecture's name fixes most of its block. What a file may choose is in `settings.py`.
"""

from dataclasses import dataclass, replace
from typing import Literal

from ...networks.config import BLOCK_BIASES, Biased, GPTConfig
from ...networks.positions import Rotary

_GPT2 = GPTConfig(0, 0, 0, 0, 0, 0)
_ROTARY = replace(_GPT2, positions=Rotary(0))
_QWEN = replace(_ROTARY, norm="rms", activation="silu", gated=True, biases=frozenset())
_LLAMA = replace(_QWEN, positions=Rotary(0, interleaved=True))
_GEMMA = replace(_QWEN, activation="gelu_tanh", output_norms=True)
_NORM_BIAS: frozenset[Biased] = frozenset({"norm"})
_QKV_BIAS: tuple[Biased, ...] = ("query_key_value",)
_LINEAR_BIASES: tuple[Biased, ...] = ("query_key_value", "dense", "mlp")


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str | None  # the family that Hugging Face's copies of such a model have
    block: GPTConfig  # its `biases` are those that a file must have
    optional_biases: tuple[Biased, ...] = ()
    head: Literal["optional", "required", "tied"] = "optional"  # the tensor `output.weight`

    fused_qkv: bool = False
    fused_gate: bool = False  # `ffn_up` holds the gate's rows too
    any_head_size: bool = False  # the heads need not add up to the width
    partial_rope: bool = False
    rope_divisors: bool = False  # it reads `rope_freqs.weight`, for Llama 3's RoPE scaling
    window_period: int = 0  # every layer but each n-th has a sliding window; 0 if none can

    @property
    def is_gemma(self) -> bool:
        return self.block.output_norms


# fmt: off
ARCHITECTURES = (
    Architecture("gpt2", "gpt2", _GPT2, fused_qkv=True),
    Architecture("starcoder", "gpt_bigcode", _GPT2, fused_qkv=True),
    Architecture(
        "bloom", "bloom", replace(_GPT2, positions="alibi", embedding_norm=True), fused_qkv=True
    ),
    Architecture(
        "mpt", None, replace(_GPT2, positions="alibi", biases=frozenset()),
        (*_LINEAR_BIASES, "norm"), fused_qkv=True,
    ),
    Architecture(
        "gptneox", "gpt_neox", _ROTARY, head="required", fused_qkv=True, partial_rope=True
    ),
    Architecture(
        "phi2", "phi",
        replace(_ROTARY, parallel_residual=True, shared_norm=True, biases=BLOCK_BIASES | {"head"}),
        head="required", partial_rope=True,
    ),
    Architecture(
        "stablelm", "stablelm", replace(_QWEN, norm="layer", biases=_NORM_BIAS), _QKV_BIAS,
        head="required", partial_rope=True,
    ),
    Architecture(
        "nemotron", "nemotron", replace(_ROTARY, activation="squared_relu", biases=_NORM_BIAS),
        _LINEAR_BIASES, head="required", partial_rope=True, any_head_size=True,
    ),
    Architecture("llama", "llama", _LLAMA, _LINEAR_BIASES, any_head_size=True, rope_divisors=True),
    Architecture("qwen2", "qwen2", _QWEN, _QKV_BIAS),
    Architecture("qwen3", "qwen3", replace(_QWEN, qk_norm=True), _QKV_BIAS, any_head_size=True),
    Architecture("phi3", "phi3", _QWEN, fused_qkv=True, fused_gate=True, partial_rope=True),
    Architecture(
        "arcee", "arcee", replace(_LLAMA, gated=False, activation="squared_relu"), _QKV_BIAS,
        any_head_size=True, rope_divisors=True,
    ),
    Architecture("smollm3", "smollm3", _LLAMA, _QKV_BIAS, any_head_size=True),
    Architecture("gemma2", "gemma2", _GEMMA, head="tied", any_head_size=True, window_period=2),
    Architecture(
        "gemma3", "gemma3_text", replace(_GEMMA, qk_norm=True), any_head_size=True, window_period=6
    ),
)
# fmt: on
BY_NAME = {architecture.name: architecture for architecture in ARCHITECTURES}
