"""The GPT network as kernel launches: five per layer when one row is decoded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...networks.gpt import GPT
from ...networks.positions import Rotary
from .attention import Attend, Attention
from .gpu import CudaGpu
from .kernels import format_number
from .products import ROWS_SOURCE, Matrix, Norm, Products

_THREADS = 256  # of the kernels in rows.cu


class Block(NamedTuple):
    qkv: Matrix
    dense: Matrix
    up: Matrix
    down: Matrix
    attention_output_norm: Norm | None
    mlp_output_norm: Norm | None


class Step:
    """`network` has float32 vectors. KV caches and cuBLAS's inputs have the type `arithmetic`."""

    def __init__(self, gpu: CudaGpu, network: GPT, arithmetic: torch.dtype) -> None:
        self._gpu, self._network = gpu, network
        self.attention = Attention(gpu, network, arithmetic)
        self._blocks = [self._block(block) for block in network.transformer.layers]
        self._head = Matrix(network.head.linear)
        self.matrices = [self._head, *(matrix for block in self._blocks for matrix in block[:4])]
        self.products = Products(gpu, arithmetic, self.matrices)
        self._embed = gpu.kernel(ROWS_SOURCE, "embed")
        self._soft_cap = gpu.kernel(ROWS_SOURCE, "soft_cap")

    def _norm(self, module: Any) -> Norm:
        return Norm.of(module, self._network.config.norm)

    def _block(self, block: Any) -> Block:
        config, attention, mlp = self._network.config, block.attention, block.mlp
        first_norm = self._norm(block.input_layernorm)
        mlp_norm = first_norm if config.shared_norm else self._norm(block.post_attention_layernorm)
        output_norms = block.attention_output_layernorm, block.mlp_output_layernorm
        return Block(
            Matrix(attention.query_key_value, first_norm),
            Matrix(attention.dense),
            Matrix(mlp.dense_h_to_4h, mlp_norm, False, config.activation, config.inner),
            Matrix(mlp.dense_4h_to_h, gated=config.gated),
            *(self._norm(norm) if config.output_norms else None for norm in output_norms),
        )

    def run_blocks(self, places: Tensor, attend: Attend) -> Tensor:
        """Adds the tokens to their KV caches. Returns the last block's output, [tokens, width]."""
        product, config = self.products, self._network.config
        x, cos_sin = self.embedded(places)
        for layer, block in enumerate(self._blocks):
            qkv = product(block.qkv, x)
            attended = attend(layer, places, qkv, cos_sin.get(config.rotary_of(layer)))
            with_attention = self._added(x, block.dense, attended, block.attention_output_norm)
            inner = product(block.up, x if config.parallel_residual else with_attention)
            x = self._added(with_attention, block.down, inner, block.mlp_output_norm)
        return x

    def _added(self, residual: Tensor, matrix: Matrix, x: Tensor, norm: Norm | None) -> Tensor:
        """Returns `residual` plus the product, which goes through `norm` first if there is one."""
        if norm is None:
            return self.products(matrix, x, residual=residual)
        return self.products.prepared(self.products(matrix, x), norm, residual=residual)[0]

    def logits(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        norm, head = self._norm(self._network.transformer.final_layernorm), self._network.head
        hidden, offsets = self.products.prepared(x, norm, centre=head.centre)
        logits = self.products(self._head, hidden, offsets=offsets, out=out)
        return self.capped(logits, head.cap) if head.cap else logits

    def capped(self, logits: Tensor, cap: float) -> Tensor:
        """Soft-caps `logits` in place."""
        count = logits.numel()
        self._soft_cap(-(-count // _THREADS), _THREADS, logits, count, float(cap))
        return logits

    def embedded(self, places: Tensor) -> tuple[Tensor, dict[Rotary | None, Tensor]]:
        """Returns the embeddings, and for each RoPE the cosines and sines of the tokens' angles."""
        network, config = self._network, self._network.config
        embedding, positions = network.word_embeddings.weight, network.position_rows()
        x, cos_sin = self._gpu.empty(len(places), config.width), dict[Rotary | None, Tensor]()
        ropes: list[tuple[Rotary | None, Tensor | None]] = [*network.rope_frequencies().items()]
        for number, (rotary, frequencies) in enumerate(ropes or [(None, None)]):
            pairs, gain = (rotary.channels // 2, float(rotary.gain)) if rotary else (0, 1.0)
            cos_sin[rotary] = self._gpu.empty(len(places), 2 * pairs)
            width = 0 if number else config.width  # later launches compute only RoPE angles
            self._embed(
                len(places),
                _THREADS,
                *(places, embedding, format_number(embedding.dtype)),
                *(positions, 0 if positions is None else format_number(positions.dtype)),
                *(float(config.embedding_scale), x, width),
                *(frequencies, gain, cos_sin[rotary], pairs),
            )
        if config.embedding_norm:
            x, _ = self.products.prepared(x, self._norm(network.embedding_layernorm))
        return x, cos_sin
