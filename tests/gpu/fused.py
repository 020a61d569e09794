"""What the CUDA kernels are held to, on a real GPU and on the simulated one alike."""

import random
from dataclasses import replace

import numpy as np
import torch

from model import Settings
from model.backends import Feed, sampling
from model.backends.cuda.backend import Fused
from model.backends.cuda.sampler import NOWHERE, Sampler
from model.backends.draws import bitmask_of
from model.engine import Model
from model.generation import scoring
from model.generation.scheduler import Scheduler
from model.networks.config import GPTConfig
from model.networks.formats import FORMATS
from tests import naive
from tests.contract import CONFIGS, LIMITS, LLAMA, TOLERANCES, check_contract, network_of
from tests.support import assert_close, deepspeed_mask, load_fixture, random_weights

HEAD_SIZES = {
    f"heads of {size}": GPTConfig(1, 2 * size, 40, 2, 90, 131) for size in (64, 80, 96, 128)
}
EXTREMES = {
    "long": replace(LLAMA, layers=1, heads=2, query_groups=1, channels_per_head=8, context=400),
    "many tiles": replace(LLAMA, layers=1, inner=4300, context=40),
}
ALL_CONFIGS = CONFIGS | HEAD_SIZES | EXTREMES
HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}  # what a later GPU computes them in
HALF_TYPES |= dict.fromkeys(("int8", "int4"), torch.float16)
EVERY_CASE = [(name, precision) for name in ALL_CONFIGS for precision in FORMATS]


def fused(gpu, config, precision="fp32", arithmetic=torch.float32, weights=None):
    network = network_of(config, precision, gpu.device, weights=weights)
    return Fused(network, LIMITS, arithmetic, gpu)


def check_kernels(gpu, name, precision, arithmetic=torch.float32, steps=30):
    check_logits(fused(gpu, ALL_CONFIGS[name], precision, arithmetic), steps)


def check_logits(backend, steps):
    """Against the naive network with the dequantised weights."""
    config, arithmetic, mask = backend.network.config, backend.arithmetic, deepspeed_mask()
    weights = naive.weights_of(backend.network)

    def oracle(ids):
        return naive.gpt_logits(config, weights, ids, mask)

    check_contract(backend, oracle, config.vocab, TOLERANCES[arithmetic], steps)
    ids = [7 * i % config.vocab for i in range(31)]
    wanted = oracle(ids)
    with torch.inference_mode():  # the random walk need not meet every graph
        backend.reset()
        for count in (1, 2, 4, 8, 16):
            feed = Feed(0, count - 1, ids[count - 1 : 2 * count - 1], count)
            logits = backend.forward([feed])
            assert_close(logits, wanted[feed.start :][:count], TOLERANCES[arithmetic])


def check_overflow(gpu, notices):
    """Only the caches and cuBLAS's inputs have 16 bits."""
    config = CONFIGS["odd"]
    weights = random_weights(config)
    weights["transformer.layers.0.attention.query_key_value.bias"][-1] = 2**17
    weights["transformer.layers.0.attention.dense.weight"][:, -1] = 2**-17
    scheduler = Scheduler(fused(gpu, config, "fp16", torch.float16, weights))
    for ids in ([1, 2, 3, 4], [5], [5, 6]):
        [(_, logits)] = scheduler.drive(scoring.logit_tables(scheduler, ids, len(ids) - 1))
        assert_close(logits, naive.gpt_logits(config, weights, ids)[-1:], 1e-3)
    assert len(notices) == 1 and "float32" in notices[0]


def check_steps_ahead(gpu):
    """Texts end, join, are scored and outgrow the context, and each comes out as on the CPU."""
    on_cpu = load_fixture("rugpt2-fp16", precision="fp32")
    network, texts = on_cpu.scheduler.backend.network, []
    backend = fused(gpu, network.config, weights=naive.weights_of(network))
    forward, fed = backend.forward, []
    backend.forward = lambda feeds: fed.append(feeds) or forward(feeds)
    for loaded in (on_cpu, Model(backend, on_cpu.tokenizer, on_cpu.vocab, {})):
        loaded.context = loaded.scheduler.backend.context = 24
        settings = {"seed": 3, "temperature": 2, "repetition_penalty": 1.2, "min_new_tokens": 6}
        stream = loaded.stream("На старом маяке", max_new_tokens=30, **settings)
        first = [next(stream) for _ in range(4)]
        assert len(fed) <= 1  # after the prompt, every step had been begun ahead
        others = loaded.generate(["кот", "жил рыжий кот"], max_new_tokens=6, **settings)
        loss = round(loaded.score("На старом маяке жил кот").loss, 3)
        texts.append((first, [sample.ids for sample in others], loss, list(stream)))
    assert texts[0] == texts[1]


def random_draw(rng, vocab):
    def some_ids(unique=False):
        count = rng.choice((0, 0, 1, vocab // 3))
        ids = rng.sample(range(vocab), count) if unique else rng.choices(range(vocab), k=count)
        return np.array(ids[: vocab - 1], np.int64)

    settings = Settings(
        temperature=rng.choice((0, 0.3, 1, 1, 5)),
        top_k=rng.choice((0, 0, 2, 50, 1500, vocab)),
        top_p=rng.choice((0, 0, 1e-50, 0.5, 0.95, 1)),
        min_p=rng.choice((0, 0, 0.05, 1)),
        typical_p=rng.choice((1, 1, 1e-50, 0.3, 0.9)),
    )
    shifted = some_ids(unique=True)
    amounts = np.array([rng.uniform(-3, 3) for _ in shifted], np.float32)
    edits = sampling.Edits(some_ids(), rng.uniform(0.5, 2), shifted, amounts, some_ids())
    if rng.random() < 0.3:
        flags = np.zeros(vocab, bool)
        flags[some_ids()] = flags[np.setdiff1d(np.arange(vocab), edits.banned)[-2:]] = True
        edits.allowed = bitmask_of(flags)
    uniform = rng.choice((0.0, 1 - 2**-53, *(rng.random() for _ in range(8))))
    return sampling.Draw(settings, edits, uniform, rng.choice((None, None, 0, 3, 20)))


@torch.inference_mode()
def check_sampler(gpu, vocab, rounds, rows=4):
    """Against the definition, with ties, impossible tokens and rows that are not finite."""
    rng, generator = random.Random(vocab), torch.Generator().manual_seed(vocab)
    logits, places = gpu.empty(rows, vocab), gpu.empty(rows, 4, dtype=torch.int64)
    sampler = Sampler(gpu, logits, places)
    for _ in range(rounds):
        draws = [random_draw(rng, vocab) for _ in range(rng.randint(1, rows))]
        given = torch.randn(len(draws), vocab, generator=generator) * rng.choice((0.5, 3))
        given = given.round() if rng.random() < 0.2 else given - rng.choice((0, 100))
        given[0, rng.randrange(vocab)] = rng.choice((0, 0, -np.inf, -np.inf, np.inf, np.nan))
        logits[: len(draws)] = given.to(gpu.device)
        targets = [(row, 5, 6) for row in range(1, len(draws) + 1)]
        choices = sampler.start(draws, targets)()
        wanted = sampling.unpack(sampling.choose_on_device(given, draws).tolist(), draws)
        for row, draw, ours, theirs in zip(given, draws, choices, wanted, strict=True):
            assert (ours is None) == (theirs is None)
            if ours:
                assert_same_choice(ours, theirs, row, draw)
        tokens = [choice.token if choice else 0 for choice in choices]
        spare = [[*NOWHERE, 0]] * (rows - len(draws))
        assert places.tolist() == [[*place, t] for place, t in zip(targets, tokens)] + spare


def assert_same_choice(ours, theirs, logits, draw):
    if ours.token != theirs.token:  # only rounding may move the edge of a token's share
        shares = sampling.filtered(logits[None], [draw])[0].softmax(-1, dtype=torch.float64)
        end = shares[: ours.token + 1].sum()
        assert not draw.settings.takes_likeliest and shares[ours.token] > 0
        assert end - shares[ours.token] - 1e-5 <= draw.uniform <= end + 1e-5
    assert (ours.logprob is None) == (draw.alternatives is None)
    if draw.alternatives is not None:
        pairs, logprobs = [(ours.token, ours.logprob), *ours.alternatives], logits.log_softmax(-1)
        assert_close(torch.tensor([p for _, p in pairs]), logprobs[[token for token, _ in pairs]])
        best = (torch.tensor([p for _, p in choice.alternatives]) for choice in (ours, theirs))
        assert_close(*best)
