"""Every backend, held to the contract in `contract.py`."""

import sys
from dataclasses import replace

import pytest
import torch

import model
from model import ModelError
from model.backends import Limits
from model.backends.cpu import backend as cpu_backend
from model.backends.cpu import layers, simd
from model.backends.cpu.backend import Kernels
from model.backends.eager import Eager
from model.generation import scoring
from model.generation.scheduler import Scheduler
from model.loading.assemble import open_model
from model.loading.building import build_network
from model.loading.placement import CPU, Plan
from model.networks.config import GPTConfig
from model.networks.formats import FORMATS, FP16
from model.networks.quantised import Int4Linear
from tests import naive
from tests.contract import (
    CASES,
    CONFIGS,
    LIMITS,
    LLAMA,
    Driver,
    check_contract,
    check_gpt,
    network_of,
)
from tests.hugging_face import ATTENDING, SMALL, save_model
from tests.support import (
    DATA,
    assert_close,
    assert_matches_upstream,
    environment,
    load_fixture,
    python,
    random_weights,
    write_files,
)

RECURRENT = ["rwkv4", "lightconv", "dynamicconv", "dynamicconv_adaptive"]
OTHERS = {
    "olmo2": ATTENDING | {"num_key_value_heads": 2},
    "starcoder2": ATTENDING | {"num_key_value_heads": 4, "sliding_window": 8},
    "mamba": SMALL,
    "gpt2": {
        "vocab_size": 320,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "activation_function": "mish",
    },
}


def tolerance_of(precision):
    """For 4-bit weights, the CPU kernels round their inputs to 16 bits."""
    return 3e-3 if precision == "int4" else 1e-4


def slow_if_large(case):
    """CI meets the large network in two formats, and the other networks in all."""
    name, precision = case
    marks = [pytest.mark.slow] + [pytest.mark.exhaustive] * (precision not in ("fp32", "int4"))
    return pytest.param(*case, marks=marks if name == "qwen3" else [])


@pytest.mark.parametrize(("name", "precision"), [slow_if_large(case) for case in CASES])
@pytest.mark.parametrize("make", [pytest.param(Eager, marks=pytest.mark.slow), Kernels])
def test_gpt(name, precision, make):
    check_gpt(name, precision, make, tolerance=tolerance_of(precision) if make is Kernels else None)


@pytest.mark.parametrize("name", ["odd", "qwen3", "yarn", "bloom", "gated relu"])
@pytest.mark.parametrize(
    ("precision", "arithmetic"), [("fp16", torch.float16), ("bf16", torch.bfloat16)]
)
@pytest.mark.slow
def test_gpt_in_a_gpus_16_bit_arithmetic(name, precision, arithmetic):
    check_gpt(name, precision, Eager, CPU, arithmetic)


@pytest.mark.parametrize("name", ["odd", "qwen3"])
def test_int8_is_the_stored_network_rounded(name):
    config, ids = CONFIGS[name], list(range(40))
    stored, rounded = random_weights(config), naive.weights_of(network_of(config, "int8"))
    for key in (key for key in stored if ".layers." in key and stored[key].dim() == 2):
        error, step = (rounded[key] - stored[key]).abs(), stored[key].abs().amax(1, True) / 127
        assert error.max() > 0 and (error <= 0.501 * step).all()
    assert_close(naive.gpt_logits(config, rounded, ids), naive.gpt_logits(config, stored, ids), 0.2)


@pytest.mark.parametrize("inputs", [7, 64, 200])
def test_the_4_bit_kernel_is_exact_for_inputs_that_need_no_rounding(inputs):
    generator = torch.Generator().manual_seed(inputs)
    network = torch.nn.Sequential(Int4Linear(torch.randn(37, inputs, generator=generator), None))
    x = torch.randint(-32767, 32768, (11, inputs), generator=generator) / 2**15
    x[:, ::32] = 32767 / 2**15
    wanted = network(x)
    layers.use_kernels(network)
    assert type(network[0]) is not Int4Linear
    assert_close(network(x), wanted, 2e-5)


def check_recurrent(name, precision, device="cpu"):
    checkpoint = open_model(DATA / name, None, None).checkpoint
    plan = Plan(CPU, FORMATS[precision], torch.float32, LIMITS)
    weights = naive.weights_of(build_network(checkpoint, plan))
    logits = naive.rwkv_logits if name == "rwkv4" else naive.lightconv_logits
    backend = load_fixture(name, precision=precision, device=device).scheduler.backend
    backend.context = min(90, backend.context)
    check_contract(
        backend,
        lambda ids: logits(checkpoint.config, weights, ids),
        200,
        2 * tolerance_of(precision),
        18,
    )
    return backend


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_recurrent_networks(name, precision):
    check_recurrent(name, precision)


@pytest.mark.parametrize("name", ["rwkv4", "dynamicconv"])
def test_recurrent_samples_run_as_one_batch(name):
    loaded, shapes = load_fixture(name), []
    network = loaded.scheduler.backend.network
    network.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    prompt = "The keeper of the old lighthouse"
    loaded.generate(prompt, num_samples=8, min_new_tokens=5, max_new_tokens=5)
    assert shapes == [(1, len(loaded.encode(prompt)) - 1)] + [(8, 1)] * 5


@pytest.mark.parametrize("kind", OTHERS)
def test_other_causal_models(kind, tmp_path):
    theirs = save_model(tmp_path, kind, OTHERS[kind])
    backend = model.load(tmp_path, device="cpu").scheduler.backend
    assert backend.name.startswith("transformers")
    backend.context = 90
    check_contract(backend, lambda ids: theirs(torch.tensor([ids])).logits[0], 320, 2e-4, steps=18)


@pytest.mark.parametrize("kind", ["rwkv4", "dynamicconv", "olmo2", "mamba"])
def test_a_new_token_is_read_alone(kind, tmp_path):
    if kind in OTHERS:
        save_model(tmp_path, kind, OTHERS[kind])
    loaded = model.load(tmp_path if kind in OTHERS else DATA / kind, device="cpu")
    embedded, linear = [], torch.nn.functional.linear

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (linear, torch.nn.functional.embedding):
                embedded.append(args[0].shape[-2 if func is linear else -1])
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
    save_model(tmp_path, "llama", ATTENDING)
    write_files(tmp_path, {"config.json": config, "code.py": "raise SystemExit('ran')"})
    with pytest.raises(ModelError, match=message):
        model.load(tmp_path)


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize(
    "config",
    [
        GPTConfig(2, 200, 333, 5, 300, 1001),
        GPTConfig(2, 192, 336, 3, 300, 1001, "gelu"),
        replace(CONFIGS["qwen3"], width=192, context=300, vocab=1001),
        replace(CONFIGS["grouped alibi"], width=192, context=300, vocab=1001),
        replace(CONFIGS["gemma2"], width=192, context=300, vocab=1001),
    ],
    ids=["odd", "even", "qwen3", "alibi", "gemma2"],
)
@pytest.mark.windows
def test_kernels_equal_eager_and_never_depend_on_threads_chunks_or_batching(
    precision, config, monkeypatch
):
    network, ids = network_of(config, precision), list(range(5, 295))
    whole = Driver(Kernels(network, LIMITS)).logits([ids], len(ids))[0]
    assert_close(
        whole, Driver(Eager(network, LIMITS)).logits([ids], len(ids))[0], tolerance_of(precision)
    )
    for threads, chunk in ((1, 7), (5, 50), (2, 19)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        stepwise = Driver(Kernels(network, LIMITS))
        for end in (*range(1, 8), *range(280, 290)):
            texts = [ids[:end]] + [[end, 2, 3]] * (end % 3)
            assert torch.equal(stepwise.logits(texts, 1, chunk)[0, 0], whole[end - 1])


@pytest.mark.slow
@pytest.mark.skipif(simd.LANES == 8, reason="the other tests run these kernels here")
def test_the_kernels_of_a_processor_without_avx512(tmp_path):
    env = environment(
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx2,+fma,+f16c",
        NUMBA_CACHE_DIR=str(tmp_path),
    )
    lanes = python("-c", "from model.backends.cpu import simd; print(simd.LANES)", env=env)
    assert lanes.out == "8\n"
    chosen = "test_kernels_equal_eager or test_the_4_bit_kernel"
    done = python("-m", "pytest", "-q", __file__, "-k", chosen, env=env)
    assert done.returncode == 0, done.out


@pytest.mark.parametrize("make", [Eager, Kernels])
def test_a_long_context_costs_only_what_is_used(make):
    check_long_context(make)


def check_long_context(make, device=CPU):
    config = replace(LLAMA, context=2**40)  # a whole cache would take 256 TiB
    driver, ids = (
        Driver(make(network_of(config, device=device), LIMITS)),
        [i * 7 % 53 for i in range(1700)],
    )
    wanted = naive.gpt_logits(config, random_weights(config), ids)
    for end in (3, 1023, 1024, 1025, 1026, 1700, 4):  # the other text survives each growth
        long, short = driver.logits([ids[:end], ids[:2] + ids[: end % 9]], 1, 300)[:, 0]
        assert_close(long, wanted[end - 1])
        assert_close(
            short, naive.gpt_logits(config, random_weights(config), ids[:2] + ids[: end % 9])[-1]
        )


@pytest.mark.windows
def test_float16_checkpoints_stay_float16_on_the_kernels(rugpt2):
    assert rugpt2.facts["running"] == {
        "device": "cpu",
        "precision": "fp16",
        "backend": "CPU kernels",
    }


@pytest.mark.parametrize("name", ["rugpt2-fp16", "rwkv4", "lightconv"])
def test_torch_takes_over_when_the_kernels_cannot_load(monkeypatch, notices, name):
    monkeypatch.setitem(sys.modules, "model.backends.cpu.layers", None)
    loaded = load_fixture(name)
    assert loaded.facts["running"] == {"device": "cpu", "precision": "fp32", "backend": "torch"}
    assert len(notices) == 1 and "plain torch" in notices[0]
    assert_matches_upstream(loaded, name)
    with pytest.raises(ModelError, match=r"cannot load.*Set --backend to auto or torch"):
        load_fixture(name, backend="kernels")


@pytest.mark.parametrize("precision", ["auto", "int8"])
@pytest.mark.parametrize("name", ["rugpt2-fp16", "rwkv4", "lightconv"])
def test_the_backend_torch_does_without_the_cpu_kernels(name, precision, monkeypatch, notices):
    wanted = load_fixture(name, precision=precision, backend="kernels").logits([5, 6, 7])
    monkeypatch.setitem(sys.modules, "model.backends.cpu.layers", None)
    loaded = load_fixture(name, precision=precision, backend="torch")
    assert loaded.facts["running"]["backend"] == "torch"
    assert not [notice for notice in notices if "no int8 form" not in notice]
    assert_close(loaded.logits([5, 6, 7]), wanted, 1e-3)


def test_an_option_that_the_kernels_lack_runs_on_our_network_in_torch(monkeypatch, tmp_path):
    theirs = save_model(tmp_path, "gemma2", ATTENDING | {"num_key_value_heads": 2, "head_dim": 8})
    assert model.load(tmp_path, device="cpu").facts["running"]["backend"] == "CPU kernels"
    known = [option for option in cpu_backend._OPTIONS if option != "logit_cap"]
    monkeypatch.setattr(cpu_backend, "_OPTIONS", known)
    loaded = model.load(tmp_path, device="cpu")
    assert type(loaded.scheduler.backend) is Eager
    assert_close(loaded.logits([5, 6, 7]), theirs(torch.tensor([[5, 6, 7]])).logits[0])
    with pytest.raises(ModelError, match="--backend"):
        model.load(tmp_path, device="cpu", backend="kernels")


def test_an_unknown_backend_is_refused_by_name():
    with pytest.raises(ModelError, match=r"no backend 'triton'\. Use auto, kernels, torch"):
        load_fixture("rugpt2-fp16", backend="triton")


def check_overflow(make, device, notices):
    config = CONFIGS["odd"]
    weights = random_weights(config)
    for name in ("dense_h_to_4h", "dense_4h_to_h"):
        weights[f"transformer.layers.0.mlp.{name}.weight"] *= 512
    scheduler = Scheduler(make(network_of(config, "fp16", device, torch.float16, weights), LIMITS))
    for ids in ([1, 2, 3, 4], [5], [5, 6]):
        [(_, logits)] = scheduler.drive(scoring.logit_tables(scheduler, ids, len(ids) - 1))
        assert_close(logits, naive.gpt_logits(config, weights, ids)[-1:], 1e-3)
    assert len(notices) == 1 and "float32" in notices[0]


def test_an_overflow_in_float16_continues_in_float32(notices):
    check_overflow(Eager, CPU, notices)


def test_generation_recovers_from_an_overflow_and_gives_up_on_damaged_weights(monkeypatch, notices):
    half = Plan(CPU, FP16, torch.float16, Limits())
    monkeypatch.setattr("model.loading.placement.plan", lambda *_, **__: half)
    loaded = load_fixture("rugpt2-fp16", backend="torch")
    stream = loaded.stream("На старом маяке", greedy=True, max_new_tokens=5)
    first, backend = next(stream), loaded.scheduler.backend
    backend.cache.tensor.data.view(torch.int16).numpy()[...] = 0x7E00  # NaN
    assert first + "".join(stream) == " жил рыжий кот." and len(notices) == 1
    backend.network.position_embeddings.weight[0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        loaded.generate("кот")
