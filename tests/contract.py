"""One contract for every backend and format: whatever was cached, the naive network's logits."""

import random
from dataclasses import replace

import torch

from model.backends import Feed, Limits
from model.generation.slots import Slots
from model.loading.building import build_network
from model.loading.placement import CPU, Plan
from model.networks.config import GPTConfig, RotaryOverride, SlidingWindow, Sparsity
from model.networks.formats import FORMATS
from model.networks.positions import LinearScaling, Llama3Scaling, Rotary, YarnScaling
from tests import naive
from tests.support import as_checkpoint, assert_close, deepspeed_mask, random_weights

LIMITS = Limits(rows=5, slots=7)
PLAIN = GPTConfig(2, 48, 80, 6, 90, 53)
LLAMA = replace(
    PLAIN,
    norm="rms",
    activation="silu",
    gated=True,
    positions=Rotary(8),
    query_groups=2,
    biases=frozenset(),
)
GEMMA = replace(
    LLAMA,
    activation="gelu_tanh",
    output_norms=True,
    embedding_scale=48**0.5,
    attention_scale=0.25,
    sparsity=SlidingWindow(7, frozenset({0})),
)
SHAPES = {  # these are tried in every format
    "odd": GPTConfig(2, 39, 156, 3, 90, 101),
    "wide heads": GPTConfig(1, 150, 600, 2, 90, 7),
    "sparse": GPTConfig(3, 64, 256, 16, 400, 50, sparsity=Sparsity(128, 16, 8, frozenset({0, 2}))),
    "qwen3": replace(LLAMA, qk_norm=True, channels_per_head=32, positions=Rotary(32)),
}
VARIANTS = {
    "llama": LLAMA,
    "one group": replace(LLAMA, query_groups=1, biases=frozenset({"query_key_value"})),
    "neox": replace(PLAIN, positions=Rotary(4), parallel_residual=True, activation="gelu"),
    "interleaved": replace(PLAIN, positions=Rotary(6, 500, True, LinearScaling(2))),
    "llama3 scaling": replace(LLAMA, positions=Rotary(8, scaling=Llama3Scaling(8, 200, 1, 4))),
    "yarn": replace(LLAMA, positions=Rotary(8, scaling=YarnScaling(4, 200, 1, 32), gain=1.14)),
    "bloom": replace(PLAIN, positions="alibi", embedding_norm=True),
    "grouped alibi": replace(LLAMA, positions="alibi", sparsity=SlidingWindow(30, frozenset({1}))),
    "sliding": replace(LLAMA, sparsity=SlidingWindow(7, frozenset({0}))),
    "squared relu": replace(PLAIN, activation="squared_relu", biases=frozenset(), qk_norm=True),
    "gated relu": replace(PLAIN, activation="relu", gated=True, qk_norm=True, query_groups=3),
    "neo": replace(
        PLAIN,
        attention_scale=1.0,
        sparsity=SlidingWindow(7, frozenset({1})),
        biases=PLAIN.biases - {"query_key_value"},
    ),
    "phi": replace(
        PLAIN,
        positions=Rotary(4),
        parallel_residual=True,
        shared_norm=True,
        biases=PLAIN.biases | {"head"},
    ),
    "opt": replace(PLAIN, position_offset=2, activation="relu"),
    "xglm": replace(PLAIN, positions="sinusoidal", position_offset=2, embedding_scale=48**0.5),
    "smollm3": replace(LLAMA, rotary_override=RotaryOverride(None, frozenset({1}))),
    "gemma2": replace(GEMMA, attention_cap=2.0, logit_cap=3.0),
    "gemma3": replace(
        GEMMA, qk_norm=True, rotary_override=RotaryOverride(Rotary(8, 50), frozenset({0}))
    ),
}
CONFIGS = SHAPES | VARIANTS
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.25}
CASES = [(name, format) for name in SHAPES for format in FORMATS]
CASES += [(name, "fp32") for name in VARIANTS]


def network_of(config, precision="fp32", device=CPU, arithmetic=torch.float32, weights=None):
    checkpoint = as_checkpoint(config, weights or random_weights(config))
    return build_network(checkpoint, Plan(device, FORMATS[precision], arithmetic, LIMITS))


class Driver:
    """Whole texts in, logits out, through whatever the slots have cached."""

    def __init__(self, backend):
        self.backend, self.slots = backend, Slots(backend)

    @torch.inference_mode()
    def logits(self, texts, last=1, chunk=10**9):
        """[texts, last, vocab]. All texts are fed together, `chunk` tokens at a time."""
        taken = [self.slots.take(text, 0, len(text) - last) for text in texts]
        results = {slot.number: [] for slot in taken}
        while unread := [(s, text) for s, text in zip(taken, texts) if s.tokens != text]:
            feeds = []
            for slot, text in unread:
                start, tokens = len(slot.tokens), text[len(slot.tokens) :][:chunk]
                wanted = min(len(tokens), max(0, start + len(tokens) - (len(text) - last)))
                feeds.append(Feed(slot.number, start, tokens, wanted))
                slot.tokens += tokens
            logits = self.backend.forward(feeds).split([feed.wanted for feed in feeds])
            for feed, rows in zip(feeds, logits):
                results[feed.slot].append(rows)
        for slot in taken:
            self.slots.release(slot)
        return torch.stack([torch.cat(parts) for parts in results.values()])


def check_contract(backend, oracle, vocab, tolerance, steps=30):
    """Random appends, rewinds, forks, pauses and slides, on uneven rows, in uneven chunks."""
    rng, driver, longest = random.Random(1), Driver(backend), min(backend.context, 400)

    def some(count):
        return [rng.randrange(vocab) for _ in range(count)]

    rows, earlier = [some(3), some(longest - 20)], []
    for step in range(steps):
        if step % 3:
            rows = [row + some(1) for row in rows]
        else:
            changes = (
                lambda r: r + some(rng.choice((2, 5, 70))),
                lambda r: r[: rng.randint(1, len(r))],
                lambda r: r + some(1),
                list,
                lambda r: some(2),
            )
            pool, earlier = rows + earlier, rows
            rows = [rng.choice(changes)(rng.choice(pool)) for _ in range(rng.randint(1, 5))]
            rows[0] = rows[0] if step % 9 else some(longest - 1)
        rows = [row if len(row) <= longest else row[-(3 * longest // 4) :] for row in rows]
        last = min(3, *map(len, rows)) if step % 12 == 3 else 1
        for row, logits in zip(rows, driver.logits(rows, last, rng.choice((23, 400))), strict=True):
            assert logits.dtype == torch.float32
            assert_close(logits, oracle(row)[-last:], tolerance)


def check_gpt(name, precision, make, device=CPU, arithmetic=torch.float32, tolerance=None):
    """Quantised weights are held as tightly as any, to the network that they really are."""
    config, mask = CONFIGS[name], deepspeed_mask()
    network = network_of(config, precision, device, arithmetic)
    weights = naive.weights_of(network) if "int" in precision else random_weights(config)
    tolerance = tolerance or TOLERANCES[arithmetic]
    if name in VARIANTS and arithmetic != torch.float32:
        tolerance *= 2  # some round worse than GPT-2's block; in float32 all are held alike
    backend = make(network, LIMITS)
    check_contract(
        backend, lambda ids: naive.gpt_logits(config, weights, ids, mask), config.vocab, tolerance
    )
    return backend
