"""The networks as their definitions read: one text, one head or one token at a time, no cache."""

import math

import torch
import torch.nn.functional as F

from model.checkpoints.record import HEAD
from model.networks.config import SlidingWindow
from model.networks.quantised import Int4Linear, Int8Linear

ACTIVATIONS = {
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "silu": lambda x: x * x.sigmoid(),
    "relu": lambda x: x.clamp(min=0),
    "squared_relu": lambda x: x.clamp(min=0) ** 2,
}


def int4_matrix(stored, columns):
    """A column at a time, as `Int4Linear`'s docstring has it."""
    matrix, lines = torch.empty(len(stored), columns), 32 * math.ceil(columns / 64)
    for column in range(columns):
        level = stored[:, column // 2] // 16 ** (column % 2) % 16
        step, lowest = stored[:, lines + column // 32 * 4 :][:, :4].view(torch.bfloat16).float().T
        matrix[:, column] = lowest + level * step
    return matrix


def weights_of(network):
    """What it really multiplies by, in float32: quantised matrices are expanded."""
    weights = {name: tensor.cpu().float() for name, tensor in network.state_dict().items()}
    for name, layer in network.named_modules():
        if isinstance(layer, Int8Linear):
            weights[f"{name}.weight"] *= weights.pop(f"{name}.scale")[:, None]
        elif isinstance(layer, Int4Linear):
            weights[f"{name}.weight"] = int4_matrix(layer.weight.cpu(), layer.input_size)
    if "head.centre" in weights:
        weights[HEAD] += weights.pop("head.centre")
    return weights


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def norm(weights, name, x, eps=1e-5, centred=True):
    x = x - x.mean(-1, keepdim=True) if centred else x
    x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def rotated(rotary, x):
    turned, pairs = x.clone(), rotary.channels // 2
    for i, frequency in enumerate(rotary.frequencies()):
        a, b = (2 * i, 2 * i + 1) if rotary.interleaved else (i, i + pairs)
        angle = torch.arange(len(x)) * frequency
        turned[:, a] = rotary.gain * (x[:, a] * angle.cos() - x[:, b] * angle.sin())
        turned[:, b] = rotary.gain * (x[:, b] * angle.cos() + x[:, a] * angle.sin())
    return turned


def alibi_slope(head, heads):
    power = 2 ** math.floor(math.log2(heads))
    return 2 ** (-8 * (head + 1) / power if head < power else -4 * (2 * (head - power) + 1) / power)


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap else x


def sinusoids(places, width):
    angles = places[:, None] / 10_000 ** torch.linspace(0, 1, width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def gpt_logits(config, weights, ids, sparse_mask=None):
    """`sparse_mask` is [heads, tokens, tokens], for the layers with block-sparse attention."""
    size, distance = config.head_size, torch.arange(len(ids))[:, None] - torch.arange(len(ids))

    def normed(name, x):
        return norm(weights, name, x, config.eps, config.norm == "layer")

    def attention(at, x, sparsity, rotary):
        heads = linear(weights, f"{at}.query_key_value", x).split(size, dim=1)
        results = []
        for head in range(config.heads):
            group = config.heads + head * config.kv_heads // config.heads
            query, key, value = heads[head], heads[group], heads[group + config.kv_heads]
            if config.qk_norm:
                query, key = normed(f"{at}.q_layernorm", query), normed(f"{at}.k_layernorm", key)
            if rotary:
                query, key = rotated(rotary, query), rotated(rotary, key)
            scores = query @ key.T * (config.attention_scale or size**-0.5)
            scores, hidden = capped(scores, config.attention_cap), distance < 0
            if config.positions == "alibi":
                scores = scores - alibi_slope(head, config.heads) * distance
            if isinstance(sparsity, SlidingWindow):
                hidden = hidden | (distance >= sparsity.window)
            elif sparsity:
                hidden = hidden | (sparse_mask[head, : len(ids), : len(ids)] == 0)
            results.append(scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value)
        return linear(weights, f"{at}.dense", torch.cat(results, dim=1))

    def mlp(at, x):
        both = linear(weights, f"{at}.dense_h_to_4h", x)
        inner = ACTIVATIONS[config.activation](both[:, : config.inner])
        inner = inner * both[:, config.inner :] if config.gated else inner
        return linear(weights, f"{at}.dense_4h_to_h", inner)

    def output(name, x):
        return normed(name, x) if config.output_norms else x

    x = weights["word_embeddings.weight"][ids] * config.embedding_scale
    places = config.position_offset + torch.arange(len(ids))
    if config.positions == "learned":
        x = x + weights["position_embeddings.weight"][places]
    if config.positions == "sinusoidal":
        x = x + sinusoids(places, config.width)
    if config.embedding_norm:
        x = normed("embedding_layernorm", x)
    for layer in range(config.layers):
        at, override = f"transformer.layers.{layer}", config.rotary_override
        sparsity = config.sparsity if config.sparsity and layer in config.sparsity.layers else None
        rotary = override.rotary if override and layer in override.layers else config.rotary
        change = attention(f"{at}.attention", normed(f"{at}.input_layernorm", x), sparsity, rotary)
        after = x + output(f"{at}.attention_output_layernorm", change)
        mlp_norm = "input_layernorm" if config.shared_norm else "post_attention_layernorm"
        change = mlp(
            f"{at}.mlp", normed(f"{at}.{mlp_norm}", x if config.parallel_residual else after)
        )
        x = after + output(f"{at}.mlp_output_layernorm", change)
    head = {HEAD: weights["word_embeddings.weight"]} | weights
    logits = linear(head, "head.linear", normed("transformer.final_layernorm", x))
    return capped(logits, config.logit_cap)


def wkv(decay, bonus, key, value):
    """[tokens, channels], each token's weights written out in full."""
    means = []
    for t in range(len(key)):
        ages = torch.arange(t - 1, -1, -1)[:, None]
        exponents = torch.cat([key[:t] - ages * decay, (key[t] + bonus)[None]])
        means.append((exponents.softmax(0) * value[: t + 1]).sum(0))
    return torch.stack(means)


def rwkv_logits(config, weights, ids):
    def projected(at, name, x):
        share = weights[f"{at}.time_mix_{name[0]}"][0]
        return linear(weights, f"{at}.{name}", x * share + F.pad(x, (0, 0, 1, -1)) * (1 - share))

    x = norm(weights, "blocks.0.ln0", weights["emb.weight"][ids])
    for layer in range(config.layers):
        at, z = f"blocks.{layer}.att", norm(weights, f"blocks.{layer}.ln1", x)
        key, value, gate = (projected(at, name, z) for name in ("key", "value", "receptance"))
        mean = wkv(weights[f"{at}.time_decay"].exp(), weights[f"{at}.time_first"], key, value)
        x = x + linear(weights, f"{at}.output", gate.sigmoid() * mean)
        at, z = f"blocks.{layer}.ffn", norm(weights, f"blocks.{layer}.ln2", x)
        inner = projected(at, "key", z).relu() ** 2
        x = x + projected(at, "receptance", z).sigmoid() * linear(weights, f"{at}.value", inner)
    return linear(weights, "head.linear", norm(weights, "ln_out", x))


def lightconv_logits(config, weights, ids):
    x, places = weights["embed_tokens.weight"][ids] * config.width**0.5, 2 + torch.arange(len(ids))
    if config.positions == "learned":
        x = x + weights["embed_positions.weight"][places]
    elif config.positions == "sinusoidal":
        x = x + sinusoids(places, config.width)
    for layer, length in enumerate(config.kernels):
        at = f"layers.{layer}"
        z = linear(weights, f"{at}.linear1", norm(weights, f"{at}.conv_layer_norm", x))
        z = F.glu(z) if config.glu else z
        if config.dynamic:
            filters = linear(weights, f"{at}.conv.weight_linear", z)
        else:
            filters = weights[f"{at}.conv.weight"]
        filters = filters.reshape(-1, config.heads, length)
        filters = filters.softmax(-1) if config.softmax else filters
        filters = filters.repeat_interleave(config.width // config.heads, dim=1)
        mixed = sum(filters[..., -1 - b] * F.pad(z, (0, 0, b, 0))[: len(z)] for b in range(length))
        x = x + linear(weights, f"{at}.linear2", mixed)
        inner = linear(weights, f"{at}.fc1", norm(weights, f"{at}.final_layer_norm", x)).relu()
        x = x + linear(weights, f"{at}.fc2", inner)
    if not config.bands:
        return linear(weights, "embed_tokens" if config.tied else "head.linear", x)
    classes = linear(weights, "head.linear.head", x).softmax(-1)
    shares = [classes[:, : -len(config.bands)]]
    for band, share in enumerate(classes[:, -len(config.bands) :].T):
        at = f"head.linear.tail.{band}"
        shares.append(
            share[:, None] * linear(weights, f"{at}.2", linear(weights, f"{at}.0", x)).softmax(-1)
        )
    return torch.cat(shares, dim=1).log()
