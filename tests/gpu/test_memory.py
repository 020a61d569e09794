"""The bytes on the GPU against the plan, for models of real sizes. No arithmetic is done."""

from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks import gpu as benchmark
from benchmarks import synthetic
from model.backends.cuda import check, graphs
from model.checkpoints import causal
from model.checkpoints.record import Weight
from model.engine import Model
from model.loading import footprint, placement
from model.loading.backend_choice import make_backend
from model.machine import vram
from model.networks.config import GPTConfig, RWKVConfig, Sparsity
from model.networks.formats import FORMATS
from model.networks.positions import Rotary
from mpu_compat.files.stored import zero_pages
from tests.gpu import CUDA, cases
from tests.support import PROMPT, RUGPT2
from tests.tuning import RUSSIAN, sentences, text_file

pytestmark = pytest.mark.simulated
MIB, GIB = 2**20, 2**30
LLAMA = {"norm": "rms", "activation": "silu", "gated": True, "biases": frozenset()}
LLAMA |= {"positions": Rotary(128)}
LLAMA_7B = GPTConfig(32, 4096, 11008, 32, 32768, 32000, **LLAMA)
OURS = {  # a few layers of each
    "GPT-2": GPTConfig(4, 1024, 4096, 16, 1024, 50257),
    "ruGPT-3 XL": GPTConfig(2, 2048, 8192, 16, 2048, 50272, sparsity=Sparsity(128, 16, 8, frozenset({0}))),
    "Qwen2 7B": GPTConfig(2, 3584, 18944, 28, 32768, 152064, query_groups=4, **LLAMA),
    "BLOOM": GPTConfig(2, 2048, 8192, 16, 4096, 250880, positions="alibi", embedding_norm=True),
    "RWKV": RWKVConfig(2, 2048, 2048, 8192, 50277),
}  # fmt: skip
LAYERS = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
THEIRS = {
    "gemma2": LAYERS | {"intermediate_size": 4096, "vocab_size": 256000},
    "opt": LAYERS | {"ffn_dim": 4096, "word_embed_proj_dim": 1024},
    "olmoe": LAYERS | {"intermediate_size": 1024, "num_experts": 16, "num_experts_per_tok": 2},
}


@pytest.fixture
def allocator(gpu, monkeypatch):
    """Results mean nothing here, so the load checks do their work and pass whatever it gives."""
    from tests.simulated_gpu.memory import allocator

    for part in (check, check.attention, check.layers):
        monkeypatch.setattr(part, "check_sampler" if part is check else "compare", lambda *_: None)
    monkeypatch.setattr(graphs, "_check_replay", lambda *_: None)
    with gpu.counting_only():
        yield allocator


def zeros_like(weight):
    """Pages that are only read cost no RAM."""
    return Weight(weight.shape, torch.float16, lambda: zero_pages(weight.shape, torch.float16))


def checkpoint_of(config):
    if isinstance(config, str):
        settings = transformers.AutoConfig.for_model(config, **THEIRS[config])
        with torch.device("meta"):
            network = transformers.AutoModelForCausalLM.from_config(settings)
        weights = {name: zeros_like(weight) for name, weight in network.named_parameters()}
        return causal.read(settings.to_dict(), weights)
    checkpoint = synthetic.checkpoint_of(config, "cpu")
    return replace(checkpoint, weights={n: zeros_like(w) for n, w in checkpoint.weights.items()})


def least_vram(checkpoint, precision, gpu):
    """With a megabyte less, the plan would not hold one text's KV cache."""
    arithmetic = placement.arithmetic_for(FORMATS[precision], gpu)
    weights = footprint.weight_bytes(checkpoint, FORMATS[precision], arithmetic)
    cache = checkpoint.config.cache_values * arithmetic.itemsize
    return weights, weights + cache + footprint.WORKSPACE["cuda"] + MIB


def load(checkpoint, precision="auto", backend="auto"):
    runner, plan = make_backend(checkpoint, placement.find_gpu("cuda"), precision, backend)
    assert plan.device.type == "cuda"
    return Model(runner, synthetic.tokenizer_for(checkpoint), checkpoint.config.vocab, {})


def write(loaded, prompts, new=2, **settings):
    samples = loaded.generate(prompts, min_new_tokens=new, max_new_tokens=new, **settings)
    assert {len(sample.ids) for sample in samples} == {new}


IN_CI = {("GPT-2", precision, "torch") for precision in ("fp32", "int4")}
IN_CI |= {("GPT-2", precision, "kernels") for precision in FORMATS}
IN_CI |= {("BLOOM", "fp16", "torch"), ("Qwen2 7B", "int8", "kernels"), ("RWKV", "fp16", "torch")}
IN_CI |= {("gemma2", "fp16", "torch"), ("opt", "int8", "torch")}
PATHS = [(name, "torch") for name in OURS | THEIRS]
PATHS += [(name, "kernels") for name in OURS if name != "RWKV"]
EVERY_CASE = [(name, precision, backend) for name, backend in PATHS for precision in FORMATS]


@pytest.mark.parametrize(("name", "precision", "backend"), cases(EVERY_CASE, IN_CI))
def test_the_least_vram_that_the_plan_accepts_is_enough(name, precision, backend, allocator):
    checkpoint, before = checkpoint_of(OURS.get(name, name)), allocator.allocated
    weights, least = least_vram(checkpoint, precision, placement.find_gpu("cuda"))
    allocator.leave_free(least)
    loaded = load(checkpoint, precision, backend)
    assert 0.97 * weights < allocator.allocated - before < weights + 140 * MIB
    write(loaded, [[5] * (min(loaded.context, 4096 if name != "RWKV" else 300) - 2)])
    write(loaded, [[6] * 4], num_samples=3)
    loaded.score(synthetic.prompt(600))
    assert not allocator.shortages


@pytest.mark.any_capability
@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_a_7b_models_first_short_prompt_takes_a_short_kv_cache(backend, allocator):
    allocator.leave_free(20 * GIB)
    loaded = load(checkpoint_of(LLAMA_7B), backend=backend)
    idle = allocator.allocated
    allocator.reset_peaks()
    write(loaded, [[5] * 10])
    assert 128 * MIB <= allocator.peak_allocated - idle < 160 * MIB  # 256 tokens


@pytest.mark.any_capability
@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_kv_caches_that_grow_past_4096_tokens_take_turns(backend, allocator):
    """There is room for both texts as they begin, and for only one once they have grown."""
    checkpoint = checkpoint_of(replace(LLAMA_7B, layers=4))
    weights, _ = least_vram(checkpoint, "fp16", placement.find_gpu("cuda"))
    caches = 2.1 * checkpoint.config.cache_values * 2
    allocator.leave_free(weights + footprint.WORKSPACE["cuda"] + int(1.5 * caches))
    loaded, rows = load(checkpoint, "fp16", backend), []
    runner = loaded.scheduler.backend
    step, idle = runner.step, allocator.allocated

    def watched(feeds, draws):
        rows.append(len(draws))
        assert allocator.allocated - idle < caches + 32 * MIB
        return step(feeds, draws)

    runner.step = watched
    write(loaded, [[5] * 4090, [6] * 4090], new=12)
    assert 2 in rows and rows[-1] == 1 and not allocator.shortages


@pytest.mark.any_capability
@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_a_text_that_outgrows_all_vram_slides_its_window(backend, allocator, notices):
    checkpoint = checkpoint_of(replace(LLAMA_7B, layers=2))
    allocator.leave_free(least_vram(checkpoint, "fp16", placement.find_gpu("cuda"))[1])
    loaded = load(checkpoint, "fp16", backend)
    assert loaded.context == 4096 and "latest 4096 tokens" in notices[-1]
    write(loaded, [[5] * 4094], new=5)
    assert not allocator.shortages


@pytest.mark.any_capability
@pytest.mark.exhaustive
def test_the_benchmark_runs_13b_in_int4_on_12_gb(allocator, capsys, monkeypatch):
    """Its timings mean nothing here."""
    monkeypatch.setattr(benchmark, "NEW", 2)
    allocator.leave_free(11 * GIB)
    benchmark.main(["--sizes", "13B", "--rounds", "1"])
    fp16, int8, int4 = capsys.readouterr().out.splitlines()[-3:]
    assert "does not fit" in fp16 and "does not fit" in int8
    assert "int4, CUDA kernels" in int4 and not allocator.shortages


@pytest.mark.any_capability
def test_a_capped_allocator_fails_where_windows_would_spill_and_follows_other_programs(allocator):
    def take(size):
        return torch.empty(size, dtype=torch.uint8, device=CUDA)

    allocator.spills = True
    allocator.leave_free(GIB)
    placement.find_gpu("cuda")
    take(2 * GIB)  # a program that imports Solotron keeps its allocator as it was
    with vram.capping():
        placement.find_gpu("cuda")
        with pytest.raises(torch.OutOfMemoryError):
            take(2 * GIB)
        assert not vram.raise_caps()
        allocator.leave_free(3 * GIB)
        assert vram.raise_caps() and len(take(2 * GIB))


@pytest.mark.any_capability
@pytest.mark.parametrize("command", ["generate", "finetune", "serve"])
def test_the_commands_and_the_server_cap_it_at_the_free_vram(command, gpu, cli, tmp_path):
    from tests.simulated_gpu.memory import allocator

    allocator.leave_free(2 * GIB)
    on_gpu = *RUGPT2, "--device", "cuda"
    if command == "generate":
        assert not cli(command, *on_gpu, "--backend", "torch", "--prompt", PROMPT).code
    elif command == "finetune":
        files = "--data", text_file(tmp_path, sentences(40, RUSSIAN)), "--output", tmp_path / "out"
        assert not cli(command, *on_gpu, *files, "--max-steps", 1, "--sample-every", 0).code
    else:
        from tests.serving import TINY, in_thread  # the other GPU tests run without a web server

        with in_thread(replace(TINY, device="cuda", backend="torch")) as served:
            assert served.worker.model.facts["running"]["backend"] == "CUDA graphs"
    assert allocator.cap == pytest.approx(allocator.total - allocator.others, abs=MIB)
