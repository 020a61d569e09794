"""One contract for every backend and precision: whatever was cached, the naive forward's logits."""

import random
import shutil
import sys

import pytest
import torch
import transformers as hf

import model
from model import ModelError
from model.backends.cpu import backend as cpu
from model.backends.cuda.graphs import Graphed
from model.backends.eager import Eager
from model.generation.scheduler import Predictor
from model.generation.scoring import finite_logits
from model.loading.building import build_gpt
from model.loading.placement import CPU, TYPES, Plan
from model.networks.config import GPTConfig, Sparsity
from tests.support import (
    DATA,
    as_checkpoint,
    assert_close,
    assert_matches_upstream,
    deepspeed_mask,
    load_fixture,
    naive_logits,
    random_weights,
    write_files,
)
from tests.test_graphs import traced

CONFIGS = {
    "odd": GPTConfig(2, 39, 156, 3, 90, 101),
    "wide heads": GPTConfig(1, 150, 600, 2, 90, 7),
    "sparse": GPTConfig(3, 64, 256, 16, 400, 50, sparsity=Sparsity(128, 16, 8, frozenset({0, 2}))),
}
SMALL = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENDING = SMALL | {
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 90,
}
OTHERS = {
    "llama": ATTENDING | {"num_key_value_heads": 2},
    "mistral": ATTENDING | {"num_key_value_heads": 4, "sliding_window": 8},
    "gpt_neox": ATTENDING,
    "mamba": SMALL,
    "gpt2": {
        "vocab_size": 320,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "activation_function": "relu",
    },
}


def check_contract(backend, naive, vocab, tolerance, steps=30):
    """Random appends, rewinds, forks, reorderings and slides, on uneven rows."""
    rng, predictor, longest = random.Random(1), Predictor(backend), min(backend.context, 400)

    def some(count):
        return [rng.randrange(vocab) for _ in range(count)]

    rows = [some(3), some(longest - 20)]
    for step in range(steps):
        if step % 3:
            rows = [row + some(1) for row in rows]
        else:
            changes = (
                lambda r: r + some(rng.choice((2, 5, 70))),
                lambda r: r[: rng.randint(1, len(r))],
                list,
                lambda r: some(2),
            )
            rows = [rng.choice(changes)(rng.choice(rows)) for _ in range(rng.randint(1, 5))]
            rows[0] = rows[0] if step % 9 else some(longest - 1)
        rows = [row if len(row) <= longest else row[-(3 * longest // 4) :] for row in rows]
        last = min(3, *map(len, rows)) if step % 12 == 3 else 1
        for row, logits in zip(rows, predictor.predict(rows, last), strict=True):
            assert logits.dtype == torch.float32
            assert_close(logits, naive(row)[-last:], tolerance)


def check_gpt(name, precision, make, device=CPU, arithmetic=torch.float32):
    config, mask = CONFIGS[name], deepspeed_mask()
    weights = random_weights(config)
    network = build_gpt(
        as_checkpoint(config, weights), Plan(device, TYPES[precision], arithmetic, 8)
    )
    rounding = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.25}[arithmetic]
    backend = make(network, arithmetic, 8)
    tolerance = max(rounding, 0.2 if precision == "int8" else 0)
    check_contract(
        backend, lambda ids: naive_logits(config, weights, ids, mask), config.vocab, tolerance
    )
    return backend


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize(
    "make", [Eager, lambda n, _, rows: cpu.Kernels(n, rows)], ids=["eager", "kernels"]
)
def test_gpt(name, precision, make):
    check_gpt(name, precision, make)


@pytest.mark.parametrize(
    ("name", "precision"), [("odd", "int8"), ("wide heads", "fp16"), ("sparse", "fp32")]
)
def test_gpt_replayed_from_recordings(name, precision):
    backend = check_gpt(name, precision, lambda *parts: Graphed(*parts, lambda device: traced))
    assert backend.name == "CUDA graphs"


@pytest.mark.parametrize("name", ["rwkv4", "lightconv", "dynamicconv", "dynamicconv_adaptive"])
@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_recurrent_networks(name, precision):
    tested, fresh = (load_fixture(name, precision=precision).predictor.backend for _ in range(2))

    def naive(ids):
        fresh.keep([(0, 0)])
        return fresh.extend([ids], len(ids))[0]

    tested.context = 90
    check_contract(tested, naive, 200, 2e-4, steps=18)


def save_other(kind, folder, dtype=torch.bfloat16):
    torch.manual_seed(0)
    network = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **OTHERS[kind]))
    network.to(dtype).save_pretrained(folder)
    shutil.copy(DATA / "rwkv4/tokenizer.json", folder)
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
        False
    )


@pytest.mark.parametrize("kind", OTHERS)
def test_other_causal_models(kind, tmp_path):
    theirs = save_other(kind, tmp_path)
    backend = model.load(tmp_path, device="cpu").predictor.backend
    assert backend.name.startswith("transformers")
    backend.context = 90
    check_contract(backend, lambda ids: theirs(torch.tensor([ids])).logits[0], 320, 2e-4, steps=18)


@pytest.mark.parametrize("kind", ["rwkv4", "dynamicconv", "llama", "mamba"])
def test_a_new_token_is_read_alone(kind, tmp_path):
    if kind in OTHERS:
        save_other(kind, tmp_path)
    loaded = model.load(tmp_path if kind in OTHERS else DATA / kind, device="cpu")
    embedded, norm = [], torch.nn.functional.linear

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (norm, torch.nn.functional.embedding):
                embedded.append(args[0].shape[-2 if func is norm else -1])
            return func(*args, **(kwargs or {}))

    stream = loaded.stream("The keeper of the", min_new_tokens=20, max_new_tokens=20, seed=0)
    next(stream)
    with Watch():
        list(stream)
    assert set(embedded) == {1}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            '{"model_type": "homemade", "vocab_size": 320, "auto_map": {"AutoConfig": "code.C"}}',
            "not part of transformers",
        ),
        ('{"model_type": "bert", "vocab_size": 320}', "BERT"),
        ('{"model_type": "t5", "is_encoder_decoder": true}', "encoder and a decoder"),
    ],
)
def test_remote_code_and_other_tasks_are_refused(tmp_path, config, message):
    save_other("llama", tmp_path)
    write_files(tmp_path, {"config.json": config, "code.py": "raise SystemExit('ran')"})
    with pytest.raises(ModelError, match=message):
        model.load(tmp_path)


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("gelu", ["tanh", "none"])
@pytest.mark.windows
def test_kernels_equal_eager_and_never_depend_on_threads_or_batching(precision, gelu, monkeypatch):
    config = GPTConfig(2, 200, 333, 5, 64, 1001, gelu)
    plan = Plan(CPU, TYPES[precision], torch.float32, 8)
    network, ids = (
        build_gpt(as_checkpoint(config, random_weights(config)), plan),
        list(range(5, 28)),
    )
    whole = Predictor(cpu.Kernels(network, 8)).predict([ids], len(ids))[0]
    assert_close(whole, Predictor(Eager(network, torch.float32, 8)).predict([ids], len(ids))[0])
    for threads in (1, 5, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        stepwise = Predictor(cpu.Kernels(network, 8))
        for end in range(1, len(ids) + 1):
            assert torch.equal(
                stepwise.predict([ids[:end]] + [[end, 2, 3]] * (end % 3))[0, 0], whole[end - 1]
            )


@pytest.mark.windows
def test_float16_checkpoints_stay_float16_on_the_kernels(rugpt2):
    assert rugpt2.facts["running"] == {
        "device": "cpu",
        "precision": "fp16",
        "backend": "CPU kernels",
    }


def test_eager_takes_over_when_the_kernels_cannot_load(monkeypatch, notices):
    monkeypatch.setitem(sys.modules, "model.backends.cpu.backend", None)
    loaded = load_fixture("rugpt2-fp16")
    assert loaded.facts["running"] == {"device": "cpu", "precision": "fp32", "backend": "torch"}
    assert len(notices) == 1 and "plain torch" in notices[0]
    assert_matches_upstream(loaded, "rugpt2-fp16")


def check_overflow(make, device, notices):
    config = CONFIGS["odd"]
    weights = random_weights(config)
    for name in ("dense_h_to_4h", "dense_4h_to_h"):
        weights[f"transformer.layers.0.mlp.{name}.weight"] *= 512
    network = build_gpt(
        as_checkpoint(config, weights), Plan(device, torch.float16, torch.float16, 8)
    )
    predictor = Predictor(make(network, torch.float16, 8))
    for ids in ([1, 2, 3, 4], [5], [5, 6]):
        assert_close(
            finite_logits(predictor, ids, 1), naive_logits(config, weights, ids)[-1:], 1e-3
        )
    assert len(notices) == 1 and "float32" in notices[0]


def test_an_overflow_in_float16_continues_in_float32(notices):
    check_overflow(Eager, CPU, notices)


def test_generation_recovers_from_an_overflow_and_gives_up_on_damaged_weights(monkeypatch, notices):
    half = Plan(CPU, torch.float16, torch.float16, 8)
    monkeypatch.setattr("model.loading.placement.plan", lambda *_, **__: half)
    loaded = load_fixture("rugpt2-fp16")
    stream = loaded.stream("На старом маяке", greedy=True, max_new_tokens=5)
    first = next(stream)
    loaded.predictor.backend.cache.data.view(torch.int16).numpy()[...] = 0x7E00  # NaN
    assert first + "".join(stream) == " жил рыжий кот." and len(notices) == 1
    loaded.predictor.backend.network.position_embeddings.weight[0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        loaded.generate("кот")
