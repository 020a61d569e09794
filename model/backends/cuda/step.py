"""The GPT network as calls of the kernels: five for each layer, when one row is decoded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...networks.gpt import GPT
from .attention import Attend, Attention
from .card import Card
from .kernels import format_number
from .products import ROWS_SOURCE, Matrix, Norm, Products


class Block(NamedTuple):
    mix: Matrix  # to queries, keys and values
    dense: Matrix
    up: Matrix
    down: Matrix


class Step:
    """`network` has float32 vectors. Caches and cuBLAS's inputs have the type `arithmetic`."""

    def __init__(self, card: Card, network: GPT, arithmetic: torch.dtype) -> None:
        self._card, self._network = card, network
        self.attention = Attention(card, network, arithmetic)
        self._blocks = [self._block(block) for block in network.transformer.layers]
        self._head = Matrix(network.head.linear)
        self.matrices = [self._head, *(matrix for block in self._blocks for matrix in block)]
        self.products = Products(card, arithmetic, self.matrices)
        self._embed = card.kernel(ROWS_SOURCE, "embed")

    def _norm(self, module: Any) -> Norm:
        return Norm.of(module, self._network.config.norm)

    def _block(self, block: Any) -> Block:
        config, attention, mlp = self._network.config, block.attention, block.mlp
        second_norm = self._norm(block.post_attention_layernorm)
        return Block(
            Matrix(attention.query_key_value, self._norm(block.input_layernorm)),
            Matrix(attention.dense),
            Matrix(mlp.dense_h_to_4h, second_norm, False, config.activation, config.inner),
            Matrix(mlp.dense_4h_to_h, gated=config.gated),
        )

    def read(self, places: Tensor, attend: Attend) -> Tensor:
        """Add the tokens to their caches. Returns the last block's output, [tokens, width]."""
        product, parallel = self.products, self._network.config.parallel_residual
        x, waves = self.embedded(places)
        for layer, block in enumerate(self._blocks):
            attended = attend(layer, places, product(block.mix, x), waves)
            with_attention = product(block.dense, attended, residual=x)
            inner = product(block.up, x if parallel else with_attention)
            x = product(block.down, inner, residual=with_attention)
        return x

    def logits(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        norm = self._norm(self._network.transformer.final_layernorm)
        hidden, offsets = self.products.prepared(x, norm, centre=self._network.head.centre)
        return self.products(self._head, hidden, offsets=offsets, out=out)

    def embedded(self, places: Tensor) -> tuple[Tensor, Tensor]:
        network, config, rotary = self._network, self._network.config, self._network.config.rotary
        pairs, gain = (rotary.channels // 2, float(rotary.gain)) if rotary else (0, 1.0)
        x, waves = (self._card.empty(len(places), size) for size in (config.width, 2 * pairs))
        words = network.word_embeddings.weight
        positions = network.position_embeddings.weight if config.positions == "learned" else None
        self._embed(
            len(places),
            256,
            *(places, words, format_number(words.dtype)),
            *(positions, 0 if positions is None else format_number(positions.dtype)),
            *(x, config.width, network.frequencies, gain, waves, pairs),
        )
        if config.embedding_norm:
            x, _ = self.products.prepared(x, self._norm(network.embedding_layernorm))
        return x, waves
