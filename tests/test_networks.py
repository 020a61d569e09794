"""The networks with no cache: their values, their gradients, and the oracle's own soundness."""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mpu_compat
from model.checkpoints.record import HEAD
from model.loading.assemble import open_model
from model.loading.building import build_network
from model.loading.placement import CPU, Plan
from model.networks import rwkv
from model.networks.config import GPTConfig
from model.networks.formats import FP32
from model.networks.gpt import GPT
from model.networks.positions import Rotary
from tests import naive
from tests.contract import CONFIGS, LIMITS, network_of
from tests.hugging_face import random_model
from tests.support import DATA, assert_close, deepspeed_mask, expected, random_weights

IDS = torch.randint(7, (2, 41), generator=torch.Generator().manual_seed(0))


def check_gradients(network, oracle):
    """Of the mean loss over two texts."""
    network.requires_grad_().train()
    weights = {name: w.detach().clone().requires_grad_() for name, w in network.named_parameters()}
    ours = network.head(network(IDS[:, :-1]))
    theirs = torch.stack([oracle(weights, ids[:-1]) for ids in IDS.tolist()])
    assert_close(ours, theirs, 2e-4)
    for logits in (ours, theirs):
        F.cross_entropy(logits.flatten(0, 1), IDS[:, 1:].flatten()).backward()
    for name, weight in network.named_parameters():
        assert_close(weight.grad, weights[name].grad, 1e-5 + 1e-4 * weights[name].grad.abs().max())


@pytest.mark.parametrize("name", CONFIGS)
def test_backward_through_every_block_variant(name):
    config, mask = CONFIGS[name], deepspeed_mask()
    assert {n: tuple(w.shape) for n, w in GPT(config).named_parameters()} == config.shapes()
    check_gradients(network_of(config), lambda w, ids: naive.gpt_logits(config, w, ids, mask))


@pytest.mark.parametrize("name", ["rwkv4", "lightconv", "dynamicconv", "dynamicconv_adaptive"])
def test_backward_through_the_recurrent_networks(name):
    checkpoint = open_model(DATA / name, None, None).checkpoint
    network = build_network(checkpoint, Plan(CPU, FP32, torch.float32, LIMITS))
    logits = naive.rwkv_logits if name == "rwkv4" else naive.lightconv_logits
    for case in expected(name)["prompts"]:
        last = logits(checkpoint.config, naive.weights_of(network), case["ids"])[-1]
        assert_close(last, torch.tensor(case["last_logits"]))
    check_gradients(network, lambda weights, ids: logits(checkpoint.config, weights, ids))


def test_backward_passes_through_frozen_int8_weights():
    config = CONFIGS["qwen3"]
    network = network_of(config, "int8")
    weights = naive.weights_of(network)
    name = "transformer.layers.0.input_layernorm.weight"
    ours, theirs = (
        network.get_parameter(name).requires_grad_(),
        weights[name].clone().requires_grad_(),
    )
    network.head(network(IDS[:1])).square().mean().backward()
    naive.gpt_logits(config, weights | {name: theirs}, IDS[0]).square().mean().backward()
    assert_close(ours.grad, theirs.grad, 1e-5)


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.integers(1, 70), st.sampled_from([1, 50]))
def test_the_parallel_wkv_is_exact_even_for_extreme_keys_and_decays(seed, tokens, spread):
    generator = torch.Generator().manual_seed(seed)
    key, value, slope = torch.randn(3, tokens, 16, generator=generator)
    inputs = torch.linspace(-12, 8, 16), torch.randn(16, generator=generator), spread * key, value

    def run(wkv, dtype):
        time_decay, *rest = leaves = [x.clone().to(dtype).requires_grad_() for x in inputs]
        mean = wkv(time_decay.exp(), *rest)
        return mean, *torch.autograd.grad((mean * slope).sum(), leaves, materialize_grads=True)

    def parallel(decay, bonus, key, value):
        empty = torch.zeros(1, 1, 16), torch.zeros(1, 1, 16), torch.full((1, 1, 16), -1e30)
        return rwkv.wkv(decay, bonus, key[None], value[None], empty)[0][0]

    for ours, exact in zip(run(parallel, torch.float32), run(naive.wkv, torch.float64)):
        assert_close(ours, exact, 1e-4 * max(1, exact.abs().max().item()))


def test_the_oracle_equals_the_shims_megatron_block():
    config, ids = CONFIGS["odd"], list(range(30))
    weights = random_weights(config)
    blocks = mpu_compat.GPT2ParallelTransformer(
        config.layers, config.width, config.heads, 0, 0, False
    )
    blocks.load_state_dict(
        {n.removeprefix("transformer."): w for n, w in weights.items() if "transformer." in n}
    )
    table = weights["word_embeddings.weight"]
    x = (table[ids] + weights["position_embeddings.weight"][:30])[None]
    theirs = blocks(x, torch.ones(1, 1, 30, 30).tril())[0] @ table.T
    assert_close(naive.gpt_logits(config, weights, ids), theirs)


def renamed(network, names):
    weights = {}
    for name, weight in network.state_dict().items():
        for pattern, new in ({r"^transformer\.h\.": "transformer.layers."} | names).items():
            name = re.sub(pattern, new, name)
        weights[name.replace("ln_f", "final_layernorm").replace("lm_head", "head.linear")] = weight
    return weights


def test_alibi_and_the_embedding_norm_equal_blooms():
    theirs = random_model(
        "bloom", vocab_size=53, hidden_size=48, n_head=6, n_layer=2, initializer_range=0.2
    )
    weights = renamed(
        theirs,
        {
            "transformer.word_embeddings_layernorm": "embedding_layernorm",
            "transformer.word_embeddings": "word_embeddings",
            "self_attention": "attention",
        },
    )
    for name in (name for name in weights if "query_key_value" in name):
        weights[name] = weights[name].unflatten(0, (6, 3, -1)).transpose(0, 1).flatten(0, 2)
    config = GPTConfig(2, 48, 192, 6, 90, 53, positions="alibi", embedding_norm=True)
    ours = network_of(config, weights=weights)
    assert_close(ours.head(ours(IDS)), theirs(IDS).logits)


def test_interleaved_partial_rotation_equals_gpt_js():
    sizes = {"vocab_size": 53, "n_embd": 48, "n_head": 6, "n_layer": 2, "rotary_dim": 4}
    theirs = random_model("gptj", **sizes, initializer_range=0.2)
    weights = renamed(
        theirs,
        {
            "transformer.wte": "word_embeddings",
            "ln_1": "input_layernorm",
            "attn.out_proj": "attention.dense",
            "fc_in": "dense_h_to_4h",
            "fc_out": "dense_4h_to_h",
        },
    )
    for at in ("transformer.layers.0", "transformer.layers.1"):
        parts = [weights.pop(f"{at}.attn.{part}_proj.weight") for part in "qkv"]
        weights[f"{at}.attention.query_key_value.weight"] = torch.cat(parts)
        for kind in ("weight", "bias"):  # it has one norm for both halves
            weights[f"{at}.post_attention_layernorm.{kind}"] = weights[
                f"{at}.input_layernorm.{kind}"
            ]
    block = {"parallel_residual": True, "biases": frozenset({"mlp", "norm"})}
    config = GPTConfig(2, 48, 192, 6, 90, 53, positions=Rotary(4, interleaved=True), **block)
    assert HEAD in weights
    ours = network_of(config, weights=weights)
    assert_close(ours.head(ours(IDS)), theirs(IDS).logits)
