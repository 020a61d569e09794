"""Fine-tuning on a GPU: the CPU's losses, within the estimate, and nothing left behind."""

import gc

import pytest
import torch

import model
from benchmarks import synthetic
from model.loading import placement
from model.networks.config import GPTConfig
from model.training.steps.stepping import Stepper
from tests.chatting import chat_file, talks
from tests.contract import CONFIGS
from tests.gpu import cases
from tests.support import DATA
from tests.tuning import events, held_out_loss, losses, our_gpt, text_file, tune

MIB = 2**20
METHODS = [("full", "fp32"), ("full", "auto"), ("lora", "auto"), ("lora", "int8"), ("lora", "int4")]
NETWORKS = ["sparse", "llama", "rwkv4", "dynamicconv_adaptive"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "method", "precision"),
    cases([(name, *how) for name in NETWORKS for how in METHODS], {("llama", "lora", "int8")}),
)
def test_training_follows_the_cpu_and_resumes(name, method, precision, tmp_path):
    source = our_gpt(tmp_path / "source", CONFIGS[name]) if name in CONFIGS else DATA / name
    options = {"method": method, "precision": precision, "log_every": 1, "checkpointing": True}
    options |= {"max_steps": 6, "sample_every": 3}
    on_cpu, seen = tune(source, tmp_path, "cpu", **options).output, []
    stopping = {"on_log": seen.append, "should_stop": lambda: len(seen) == 2, "device": "cuda"}
    output = tune(source, tmp_path, **options, **stopping).output
    outcome = model.finetune(output=output, resume=True)
    assert losses(output) == pytest.approx(
        losses(on_cpu), rel=1e-3 if precision == "fp32" else 0.05
    )
    measured = held_out_loss(output, model.load(output, device="cpu").logits)
    assert measured == pytest.approx(outcome.eval_loss, rel=0.1)


@pytest.mark.gpu
@pytest.mark.any_capability
def test_training_on_conversations_follows_the_cpu(tmp_path):
    source, data = (
        our_gpt(tmp_path / "source", GPTConfig(1, 32, 64, 2, 128, 320)),
        chat_file(tmp_path, talks(12)),
    )
    options = {"data": data, "method": "lora", "log_every": 1, "batch_size": 4}
    on_cpu = tune(source, tmp_path, "cpu", **options).output
    assert losses(tune(source, tmp_path, device="cuda", **options).output) == pytest.approx(
        losses(on_cpu), rel=0.02
    )


@pytest.mark.gpu
@pytest.mark.any_capability
def test_replay_and_the_report_follow_the_cpu(tmp_path):
    source = our_gpt(tmp_path / "source", GPTConfig(1, 32, 16, 2, 128, 320))
    options = {"method": "lora", "log_every": 1, "replay": 1, "report": True, "batch_size": 2}
    on_cpu, on_gpu = (tune(source, tmp_path, d, device=d, **options) for d in ("cpu", "cuda"))
    assert losses(on_gpu.output) == pytest.approx(losses(on_cpu.output), rel=0.02)
    assert on_gpu.report["complete"] and on_gpu.verdict == on_cpu.verdict
    assert on_gpu.report["copied"] == on_cpu.report["copied"]


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    synthetic.write_rugpt2(folder := tmp_path_factory.mktemp("wide"), layers=4, width=1024)
    return folder


@pytest.fixture
def count_a_run(wide_model, gpu, tmp_path, monkeypatch):
    """Runs two steps without their arithmetic, and returns the estimate of their memory."""
    monkeypatch.setattr(Stepper, "_passes", always(torch.ones(1), Stepper._passes))
    monkeypatch.setattr(
        torch.nn.utils, "get_total_norm", always(1.0, torch.nn.utils.get_total_norm)
    )

    def run(**options):
        data = text_file(tmp_path, [synthetic.prompt(9000)])
        options |= {"num_attention_heads": 16, "block_size": 1024, "batch_size": 4, "held_out": 0}
        options["replay"] = 0  # the base cannot write without arithmetic
        with gpu.counting_only():
            outcome = tune(wide_model, tmp_path, data=data, device="cuda", max_steps=2, **options)
        return events(outcome.output, "start")[0]["memory"]

    return run


def always(value, function):
    """Without arithmetic the loss and the gradient are NaN, which would end the run."""

    def changed(*arguments, **named):
        function(*arguments, **named)
        return value

    return changed


SAVINGS = [(*how, checkpointing) for how in METHODS for checkpointing in (False, True)]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("method", "precision", "checkpointing"),
    cases(SAVINGS, {("full", "auto", False), ("lora", "int4", True)}),
)
def test_training_stays_within_its_estimate(method, precision, checkpointing, count_a_run):
    from tests.simulated_gpu.memory import allocator

    estimate = count_a_run(method=method, precision=precision, checkpointing=checkpointing)
    assert 0.7 * (estimate - 512 * MIB) < allocator.peak_reserved <= estimate


@pytest.mark.simulated
@pytest.mark.any_capability
def test_a_model_that_is_loaded_after_training_sees_the_free_vram(count_a_run):
    from tests.simulated_gpu.memory import allocator

    free = placement.find_gpu("cuda").free
    gc.disable()  # so that only Solotron's own collection frees the run's tensors
    try:
        count_a_run(method="lora")
        assert allocator.peak_reserved > 500 * MIB and allocator.reserved < 32 * MIB
        torch.empty(1000 * MIB, dtype=torch.uint8, device="cuda")  # leaves an idle block
        assert placement.find_gpu("cuda").free > free - 32 * MIB
    finally:
        gc.enable()
