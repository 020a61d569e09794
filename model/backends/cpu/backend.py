"""The GPT network on the CPU kernels. Long prompts go to torch, whose BLAS is made for them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from model.backends.cpu import kernels, simd, threads
from model.backends.eager import Eager
from model.networks.gpt import GPT, Block
from mpu_compat.files.stored import aligned_empty

MAX_KERNEL_TOKENS = 64
_KINDS = {
    torch.float32: simd.FLOAT32,
    torch.float16: simd.FLOAT16,
    torch.bfloat16: simd.BFLOAT16,
    torch.int8: simd.INT8,
}


def cores_for(tokens: int) -> AbstractContextManager[None]:
    """For a network that mixes `KernelLinear` with torch's own operations."""
    return threads.taking_all_cores() if tokens <= MAX_KERNEL_TOKENS else nullcontext()


def _operation(*fields: Tensor | int | None) -> list[int]:
    numbers = [f.data_ptr() if isinstance(f, Tensor) else f or 0 for f in fields]
    return numbers + [0] * (kernels.FIELDS - len(numbers))


def _matmul(layer: Any, x: Tensor | int, out: Tensor | int, activation: int) -> list[int]:
    weight, scale, bias = layer.weight, getattr(layer, "scale", None), layer.bias
    assert weight.is_contiguous() and (bias is None or bias.dtype == torch.float32)
    outputs, size = weight.shape
    kind = _KINDS[weight.dtype]
    return _operation(kernels.MATMUL, x, out, size, outputs, kind, weight, scale, bias, activation)


class KernelLinear(nn.Module):
    """A linear layer of any stored type on float32 input: by the kernels if the input is short."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self._program = np.array([_matmul(layer, 0, 0, kernels.LINEAR)], np.int64)
        self._size, self._outputs = map(int, self._program[0, 3:5])

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.numel() // self._size
        if not 0 < tokens <= MAX_KERNEL_TOKENS or x.dtype != torch.float32:
            result: Tensor = self.layer(x)
            return result
        x, out = x.contiguous(), x.new_empty((*x.shape[:-1], self._outputs))
        program = self._program.copy()
        program[0, 1:3] = x.data_ptr(), out.data_ptr()
        threads.run(program, np.empty((tokens, 2), np.int64), tokens * self._size * self._outputs, 1)
        return out


class Kernels(Eager):
    name = "CPU kernels"
    step_tokens = MAX_KERNEL_TOKENS

    def __init__(self, network: GPT, max_rows: int) -> None:
        config = network.config
        self._x, self._normed, self._change, self._mixed, self._inner = (
            aligned_empty((MAX_KERNEL_TOKENS, size), torch.float32)
            for size in (config.width, config.width, config.width, 3 * config.width, config.inner)
        )
        self._head = KernelLinear(network.head)
        super().__init__(network, torch.float32, max_rows)

    def _adopt(self, cache: Tensor) -> None:
        super()._adopt(cache)
        transformer = self.network.transformer
        program = []
        for index, block in enumerate(transformer.layers):
            assert isinstance(block, Block)
            program += self._block_program(index, block)
        program.append(self._norm(transformer.final_layernorm, self._change))
        self._program = np.array(program, np.int64)

    def _norm(self, norm: nn.LayerNorm, change: Tensor | None) -> list[int]:
        eps = int(np.float32(norm.eps).view(np.int32))
        buffers = (self._x, self._normed, len(norm.weight), change)
        return _operation(kernels.ADD_AND_NORM, *buffers, norm.weight, norm.bias, eps)

    def _block_program(self, index: int, block: Block) -> list[list[int]]:
        config, normed, change = self.network.config, self._normed, self._change
        attention = [self._mixed, normed, config.heads, config.width // config.heads]
        attention += [self.cache[index, 0], self.cache[index, 1], config.context]
        if (sparsity := config.sparsity) and index in sparsity.layers:
            attention += [sparsity.window, sparsity.stripe, sparsity.patterns]
        gelu = kernels.GELU_TANH if config.gelu == "tanh" else kernels.GELU_EXACT
        return [
            self._norm(block.input_layernorm, change if index else None),
            _matmul(block.attention.query_key_value, normed, self._mixed, kernels.LINEAR),
            _operation(kernels.REMEMBER, *attention),  # type: ignore[arg-type]
            _operation(kernels.ATTEND, *attention),  # type: ignore[arg-type]
            _matmul(block.attention.dense, normed, change, kernels.LINEAR),
            self._norm(block.post_attention_layernorm, change),
            _matmul(block.mlp.dense_h_to_4h, normed, self._inner, gelu),
            _matmul(block.mlp.dense_4h_to_h, self._inner, change, kernels.LINEAR),
        ]

    def _step(self, tokens: list[list[int]], last: int) -> Tensor:
        flat = [  # row, position, id, whether its logits are wanted
            (row, start + i, token, i >= len(new) - last)
            for row, (start, new) in enumerate(zip(self.lengths, tokens))
            for i, token in enumerate(new)
        ]
        hidden = []
        for at in range(0, len(flat), MAX_KERNEL_TOKENS):
            part = np.array(flat[at : at + MAX_KERNEL_TOKENS], np.int64)
            count, columns = len(part), torch.from_numpy(part)
            # The lookups also prove that every id and position is in range.
            self._x[:count] = self.network.embed(columns[:, 2], columns[:, 1], torch.float32)
            threads.run(
                self._program, part[:, :2].copy(), count * self._x.shape[1] ** 2 * 12, self.context
            )
            hidden.append(self._normed.numpy()[:count][part[:, 3] == 1])
        return self._logits(torch.from_numpy(np.concatenate(hidden)).view(len(tokens), last, -1))

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden)
        if (centre := self.network.head_centre) is not None:  # in numpy: torch would wake threads
            logits.numpy()[...] += (hidden.numpy() * centre.numpy()).sum(axis=-1, keepdims=True)
        return logits
