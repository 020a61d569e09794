"""Loading and writing on a GPU, by each backend, against the CPU."""

import threading
import warnings

import pytest
import torch

import model
from benchmarks import synthetic
from model.backends.cuda.backend import Fused
from model.backends.cuda.graphs import Graphed
from model.networks.config import GPTConfig
from tests.contract import CONFIGS, Driver, check_gpt
from tests.gpu import CUDA, cases, computes_in
from tests.support import (
    DATA,
    FIXTURES,
    PROMPT,
    RUGPT2,
    assert_close,
    assert_matches_upstream,
    expected,
    load_fixture,
)
from tests.test_backends import RECURRENT, check_long_context, check_overflow, check_recurrent
from tests.tuning import our_gpt

pytestmark = pytest.mark.gpu
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TYPES = [("fp32", F32), ("fp16", F32), ("fp16", F16), ("bf16", F32), ("bf16", BF16)]
TYPES += [("int8", F32), ("int8", F16), ("int4", F32)]


def written(cli, *arguments):
    done = cli("generate", "--greedy", *arguments)
    assert not done.code, done.err
    return done


def test_generate_writes_the_cpus_text_from_a_rugpt2_checkpoint(cli):
    arguments = *RUGPT2, "--prompt", PROMPT, "--max-new-tokens", 30
    on_gpu = written(cli, *arguments, "--device", "cuda")
    assert Fused.name in on_gpu.err
    assert on_gpu.out == written(cli, *arguments, "--device", "cpu").out


@pytest.mark.hub
@pytest.mark.exhaustive
def test_generate_writes_the_cpus_text_from_distilgpt2(cli):
    arguments = "--model", "distilbert/distilgpt2", "--prompt", "The keeper of the lighthouse"
    arguments += "--max-new-tokens", 12
    on_gpu = written(cli, *arguments, "--device", "cuda")
    assert Fused.name in on_gpu.err
    assert on_gpu.out == written(cli, *arguments, "--device", "cpu").out


@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_a_text_past_256_tokens_is_the_cpus(backend, tmp_path):
    """There the KV cache grows, and attention is split among blocks."""
    folder, texts = our_gpt(tmp_path / "model", GPTConfig(1, 32, 64, 2, 600, 320)), []
    for options in ({"device": "cpu"}, {"device": "cuda", "backend": backend}):
        loaded = model.load(folder, precision="fp32", **options)
        prompt = "".join(chr(97 + i * i % 26) for i in range(600))
        prompt = loaded.decode(loaded.encode(prompt)[:245])
        [sample] = loaded.generate(prompt, greedy=True, min_new_tokens=30, max_new_tokens=30)
        assert len(loaded.encode(prompt)) == 245 and len(set(sample.ids[12:])) > 3
        texts.append(sample.ids)
    assert texts[0] == texts[1]


@pytest.mark.any_capability
@pytest.mark.parametrize(
    ("name", "precision", "arithmetic"),
    cases(
        [(name, *types) for name in CONFIGS for types in TYPES],
        {("odd", "int8", F16), ("qwen3", "bf16", BF16)},
    ),
)
def test_torchs_graphs(name, precision, arithmetic):
    computes_in(arithmetic)
    assert check_gpt(name, precision, Graphed, CUDA, arithmetic).name == "CUDA graphs"


@pytest.mark.any_capability
def test_a_long_context_costs_torchs_graphs_only_what_is_used():
    check_long_context(Graphed, CUDA)


@pytest.mark.any_capability
def test_overflow_in_torchs_graphs(notices):
    check_overflow(Graphed, CUDA, notices)


@pytest.mark.any_capability
@pytest.mark.parametrize("name", cases(RECURRENT, {"rwkv4"}))
def test_recurrent_networks(name):
    assert check_recurrent(name, "fp32", "cuda").name == "CUDA graphs"


@pytest.mark.any_capability
@pytest.mark.parametrize("name", ["llama-spm-q4_k_m", "qwen2-q4_0"])
def test_a_gguf_files_own_levels_run_in_the_kernels(name):
    file, ids = DATA / "gguf" / name / "model.gguf", list(range(3, 12))
    exact = model.load(file, device="cpu", precision="fp32")
    loaded = model.load(file, device="cuda", backend="kernels")
    assert loaded.facts["running"]["precision"].startswith("int4")
    assert_close(loaded.logits(ids), exact.logits(ids), 0.3)  # the logits reach 10
    [sample] = loaded.generate("Once upon a time", greedy=True, max_new_tokens=4)
    assert sample.ids == exact.generate("Once upon a time", greedy=True, max_new_tokens=4)[0].ids


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FIXTURES)
def test_fixtures(name, notices):
    assert_matches_upstream(load_fixture(name, device="cuda", precision="fp32"), name)
    loaded = load_fixture(name, device="cuda")
    for case in expected(name)["prompts"]:
        if case.get("min_margin", case.get("greedy_min_margin")) > 0.5:
            [sample] = loaded.generate(
                case["text"], greedy=True, max_new_tokens=len(case["greedy_ids"])
            )
            assert sample.ids == case["greedy_ids"]
    assert not [notice for notice in notices if "CUDA" in notice]


@pytest.mark.any_capability
def test_a_seed_gives_the_cpus_text_from_any_thread():
    def write(loaded):
        samples = loaded.generate(PROMPT, seed=1, max_new_tokens=5, num_samples=19)
        return [sample.ids for sample in samples]

    loaded, texts = load_fixture("rugpt2-fp16", device="cuda", precision="fp32"), []
    thread = threading.Thread(target=lambda: texts.append(write(loaded)))
    thread.start()
    thread.join()
    assert texts == [write(load_fixture("rugpt2-fp16"))]
    assert loaded.facts["running"]["backend"] == Fused.name


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["auto", "fp32", "int8", "int4"])
def test_real_size(real_size, precision):
    loaded = model.load(**real_size, device="cuda", precision=precision)
    backend, ids = loaded.scheduler.backend, loaded.encode(synthetic.prompt(1000))
    assert backend.name == Fused.name
    wanted = backend.network.head(backend.network(torch.tensor([ids], device=CUDA)))[0]
    assert_close(loaded.logits(ids), wanted, 0.02)
    driver = Driver(backend)
    for end in range(990, 1000):
        assert_close(driver.logits([ids[:end]])[0, 0], wanted[end - 1], 0.02)


@pytest.mark.any_capability
@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_a_constrained_text_is_the_cpus(backend):
    def write(**options):
        loaded = load_fixture("rugpt2-fp16", precision="fp32", **options)
        samples = loaded.generate(PROMPT, regex="(кот|маяк) [а-я]{2,5}", seed=1, num_samples=2)
        return [(sample.text, sample.finish_reason) for sample in samples]

    assert write(device="cuda", backend=backend) == write()


@pytest.mark.any_capability
def test_no_attention_plan_is_compiled_for_each_new_prompt_length():
    torch.backends.cuda.enable_cudnn_sdp(True)
    load_fixture("rugpt2-fp16", device="cuda", backend="torch")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.any_capability
def test_writing_never_waits_for_all_of_the_gpus_work():
    loaded = load_fixture("rugpt2-fp16", device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as heard:
            loaded.generate(PROMPT, min_new_tokens=8, max_new_tokens=8, repetition_penalty=1.1)
            torch.ones(1, device=CUDA).item()  # which shows that a wait is heard
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(warning.message) for warning in heard) == 1


@pytest.mark.any_capability
@pytest.mark.exhaustive
def test_a_gpu_that_fills_up_gives_fewer_rows_then_an_error_and_recovers():
    """A text's KV cache takes 32 MiB."""
    config = GPTConfig(8, 16, 16, 8, 1024, 500, channels_per_head=256)
    loaded = synthetic.on_device(config, "cuda", "fp32")
    prompts = [synthetic.prompt(5, first) for first in range(6)]

    def write_with_room(megabytes):
        loaded.scheduler._batch.forget_caches()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + (megabytes << 20)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            return [s.ids for s in loaded.generate(prompts, greedy=True, max_new_tokens=3)]
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    wanted, shortages = write_with_room(1000), torch.cuda.memory_stats()["num_ooms"]
    assert write_with_room(80) == wanted and torch.cuda.memory_stats()["num_ooms"] > shortages
    with pytest.raises(model.ModelError, match="Memory ran out"):
        write_with_room(10)
    assert write_with_room(1000) == wanted
