"""The GPT-2 block as 2019 scripts call it: an explicit mask, and `layer_past` as the KV cache.

With `get_present`, a module returns `[output, present]`. The mask is 1 where a token may look.
This is the plain form of the network, and the oracle for the fast ones.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.layer_norm import LayerNorm
from mpu_compat.layers import ColumnParallelLinear, Init, RowParallelLinear
from mpu_compat.rng import checkpoint

Past = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, tokens, head size]


class GPT2ParallelSelfAttention(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        attention_dropout_prob: float,
        output_dropout_prob: float,
        init_method: Init,
        output_layer_init_method: Init | None = None,
    ) -> None:
        super().__init__()
        if hidden_size % num_attention_heads:
            raise ValueError(f"{num_attention_heads} heads do not divide a width of {hidden_size}.")
        self.heads = num_attention_heads
        self.query_key_value = ColumnParallelLinear(
            hidden_size, 3 * hidden_size, init_method=init_method
        )
        self.dense = RowParallelLinear(
            hidden_size, hidden_size, init_method=output_layer_init_method or init_method
        )
        self.attention_dropout = nn.Dropout(attention_dropout_prob)
        self.output_dropout = nn.Dropout(output_dropout_prob)

    def forward(
        self,
        hidden_states: Tensor,
        ltor_mask: Tensor,
        layer_past: Past | None = None,
        get_present: bool = False,
    ) -> Any:
        qkv = self.query_key_value(hidden_states).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        if layer_past is not None:
            k = torch.cat([layer_past[0].to(k.dtype), k], dim=2)
            v = torch.cat([layer_past[1].to(v.dtype), v], dim=2)
        new, total = q.shape[2], k.shape[2]
        first = 0 if ltor_mask.shape[-2] == new else total - new  # else it spans the whole text
        hidden = ltor_mask[..., first : first + new, :total] == 0
        scores = (q / math.sqrt(q.shape[-1])) @ k.mT
        probabilities = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(dim=-1)
        gathered = (self.attention_dropout(probabilities) @ v).transpose(1, 2).flatten(2)
        output = self.output_dropout(self.dense(gathered))
        return [output, (k, v)] if get_present else output


class GPT2ParallelMLP(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        output_dropout_prob: float,
        init_method: Init,
        output_layer_init_method: Init | None = None,
    ) -> None:
        super().__init__()
        self.dense_h_to_4h = ColumnParallelLinear(
            hidden_size, 4 * hidden_size, init_method=init_method
        )
        self.dense_4h_to_h = RowParallelLinear(
            4 * hidden_size, hidden_size, init_method=output_layer_init_method or init_method
        )
        self.dropout = nn.Dropout(output_dropout_prob)

    def forward(self, hidden_states: Tensor) -> Any:
        inner = F.gelu(self.dense_h_to_4h(hidden_states), approximate="tanh")
        return self.dropout(self.dense_4h_to_h(inner))


class GPT2ParallelTransformerLayer(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        attention_dropout_prob: float,
        output_dropout_prob: float,
        layernorm_epsilon: float,
        init_method: Init,
        output_layer_init_method: Init | None = None,
    ) -> None:
        super().__init__()
        inits = (init_method, output_layer_init_method)
        self.input_layernorm = LayerNorm(hidden_size, eps=layernorm_epsilon)
        self.attention = GPT2ParallelSelfAttention(
            hidden_size, num_attention_heads, attention_dropout_prob, output_dropout_prob, *inits
        )
        self.post_attention_layernorm = LayerNorm(hidden_size, eps=layernorm_epsilon)
        self.mlp = GPT2ParallelMLP(hidden_size, output_dropout_prob, *inits)

    def forward(
        self,
        hidden_states: Tensor,
        ltor_mask: Tensor,
        layer_past: Past | None = None,
        get_present: bool = False,
    ) -> Any:
        normed = self.input_layernorm(hidden_states)
        attended, present = self.attention(normed, ltor_mask, layer_past, get_present=True)
        x = hidden_states + attended
        x = x + self.mlp(self.post_attention_layernorm(x))
        return [x, present] if get_present else x


class GPT2ParallelTransformer(nn.Module):
    def __init__(
        self,
        num_layers: int,
        hidden_size: int,
        num_attention_heads: int,
        attention_dropout_prob: float,
        output_dropout_prob: float,
        checkpoint_activations: bool,
        checkpoint_num_layers: int = 1,
        layernorm_epsilon: float = 1e-5,
        init_method_std: float = 0.02,
        use_scaled_init_for_output_weights: bool = True,
    ) -> None:
        super().__init__()
        self.checkpoint_activations = checkpoint_activations
        shrink = math.sqrt(2 * num_layers) if use_scaled_init_for_output_weights else 1
        self.layers = nn.ModuleList(
            GPT2ParallelTransformerLayer(
                hidden_size,
                num_attention_heads,
                attention_dropout_prob,
                output_dropout_prob,
                layernorm_epsilon,
                partial(nn.init.normal_, std=init_method_std),
                partial(nn.init.normal_, std=init_method_std / shrink),
            )
            for _ in range(num_layers)
        )
        self.final_layernorm = LayerNorm(hidden_size, eps=layernorm_epsilon)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        layer_past: list[Past] | None = None,
        get_present: bool = False,
    ) -> Any:
        x, presents = hidden_states, []
        for index, layer in enumerate(self.layers):
            past = None if layer_past is None else layer_past[index]
            if get_present:
                x, present = layer(x, attention_mask, past, get_present=True)
                presents.append(present)
            elif self.checkpoint_activations:
                x = checkpoint(layer, x, attention_mask, past)
            else:
                x = layer(x, attention_mask, past)
        x = self.final_layernorm(x)
        return [x, presents] if get_present else x


class GPT3ParallelTransformer(GPT2ParallelTransformer):
    """ru-gpts' name for the same network, with two more arguments for sparse attention."""

    def __init__(
        self,
        *args: Any,
        use_deepspeed_sparse: object = None,
        sparse_mode: str | None = "all",
        **kwargs: Any,
    ) -> None:
        if use_deepspeed_sparse is not None:
            raise ValueError(
                "DeepSpeed's sparse attention has no stand-in. Use `generate --model CHECKPOINT`, "
                "which runs such models from their DeepSpeed config."
            )
        super().__init__(*args, **kwargs)
