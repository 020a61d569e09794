"""Training's fast paths against transformers, peft and plain autograd."""

from dataclasses import replace

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from model import ModelError
from model.checkpoints.record import Checkpoint, Weight
from model.loading.building import NETWORKS
from model.loading.placement import Gpu
from model.networks.config import ConvConfig, GPTConfig, RWKVConfig
from model.networks.dropout import Dropout, set_rates
from model.networks.formats import FP32, Linear
from model.networks.quantised import Int4Linear, Int8Linear
from model.training.learners import lora
from model.training.options import Options
from model.training.planning import memory, placement
from model.training.steps.losses import Loss
from model.training.steps.optimiser import learning_rate
from tests import naive
from tests.contract import CONFIGS
from tests.support import DATA, assert_close
from tests.tuning import assert_same_state, losses, samples_of, tiny_gpt2, tune

RECIPE = {"batch_size": 4, "learning_rate": 1e-3, "schedule": "linear", "warmup_steps": 0}
GTX_1080 = Gpu(torch.device("cuda"), (6, 1), 8 << 30)
CONV = ConvConfig(64, 256, 4, 99, 50, (3, 15), True, True, True, "sinusoidal", False)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_ten_steps_equal_transformers_with_torchs_adamw(method, tmp_path):
    source = tiny_gpt2(tmp_path / "source")
    options = RECIPE | {"method": method, "line_by_line": True, "log_every": 1, "held_out": 0}
    ours = tune(source, tmp_path, max_steps=10, weight_decay=0.1, **options).output
    theirs = hf.AutoModelForCausalLM.from_pretrained(source)
    if method == "lora":  # from the same random factors, which a first step leaves as they are
        first = tune(source, tmp_path, "first", max_steps=1, weight_decay=0, **options).output
        theirs = peft.PeftModel.from_pretrained(theirs, first, is_trainable=True)
        for name, weight in theirs.named_parameters():
            weight.data *= "lora_B" not in name
    weights = [weight for weight in theirs.train().parameters() if weight.requires_grad]
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.dim() == 2)} for weight in weights]
    adam = torch.optim.AdamW(groups, lr=1e-3)
    schedule, wanted = hf.get_linear_schedule_with_warmup(adam, 0, 10), []
    samples = samples_of(ours)
    for spans in samples.shuffled(0, 0)[:40].reshape(10, 4, 2):
        texts = [torch.from_numpy(samples.corpus.read(*span)) for span in spans]
        labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
        loss = theirs(input_ids=labels.clamp(min=0), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        adam.step(), schedule.step(), adam.zero_grad(), wanted.append(loss.item())

    assert losses(ours) == pytest.approx(wanted, abs=1e-4)
    kind = hf.AutoModelForCausalLM if method == "full" else peft.AutoPeftModelForCausalLM
    result = kind.from_pretrained(ours).state_dict()
    for name, weight in theirs.state_dict().items():
        if name.endswith("c_attn.bias"):
            # Softmax ignores the keys' bias: its gradient is rounding noise, which Adam scales up.
            assert_close(result[name].view(3, -1)[::2], weight.view(3, -1)[::2])
        else:
            assert_close(result[name], weight)


@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(1, 50), st.sampled_from([0, 0.1]), st.booleans())
def test_the_loss_in_chunks_has_the_whole_ones_gradients(tokens, chunk, smoothing, by_hand):
    torch.manual_seed(tokens)
    head, hidden = torch.nn.Linear(8, 30), (20 * torch.randn(tokens, 8)).requires_grad_()
    targets, leaves = torch.randint(30, (tokens,)), [hidden, *head.parameters()]
    whole = F.cross_entropy(head(hidden), targets, reduction="sum", label_smoothing=smoothing)
    wanted = torch.autograd.grad(whole * 0.01, leaves)
    loss = Loss(head if by_hand else torch.nn.Sequential(head), chunk, torch.float32, smoothing)
    total = loss.of_each(hidden, targets, 0.01).sum()
    assert total.item() == pytest.approx(whole.item(), rel=1e-5, abs=1e-5)
    for leaf, gradient in zip(leaves, wanted):
        assert_close(leaf.grad, gradient, 1e-5)


@pytest.mark.parametrize("format", ["fp32", "fp16", "int8", "int4"])
def test_a_lora_over_any_format_keeps_no_wide_copy_and_has_the_plain_gradients(format, monkeypatch):
    monkeypatch.setitem(lora._CAST_AT_ONCE, "cpu", 700)
    monkeypatch.setattr("model.networks.quantised._BAND", {"cpu": 700})
    torch.manual_seed(0)
    weight, bias = torch.nn.Linear(70, 45).requires_grad_(False).parameters()
    if format.startswith("int"):
        layer = (Int8Linear if format == "int8" else Int4Linear)(weight, bias)
    else:
        layer = Linear.of(weight, bias).to(torch.float16 if format == "fp16" else torch.float32)
    exact = naive.weights_of(torch.nn.Sequential(layer))
    adapted, x = lora.LoRA(layer, 3, 6), torch.randn(2, 5, 70, requires_grad=True)
    adapted.up.data.normal_()
    kept, leaves = [], [x, adapted.down, adapted.up]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        ours = adapted(x)
    plain = x @ (exact["0.weight"] + 2 * adapted.up @ adapted.down).T + exact["0.bias"]
    assert_close(ours, plain)
    assert sum(kept) < 45 * 70 / 2
    for pair in zip(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (ours, plain))):
        assert_close(*pair, 2e-4)


@pytest.mark.parametrize("name", ["rugpt3", "rwkv4", "dynamicconv_adaptive"])
@pytest.mark.parametrize(("method", "half"), [("full", torch.float16), ("lora", torch.bfloat16)])
def test_mixed_precision_follows_float32(name, method, half, tmp_path, monkeypatch):
    """A GPU's code, under the CPU's autocast."""
    options = {"method": method, "log_every": 1, "block_size": 16, "num_attention_heads": 4}
    wide = tune(DATA / name, tmp_path, "wide", **options).output
    monkeypatch.setattr(placement, "arithmetic_for", lambda format, gpu: half)
    mixed = tune(DATA / name, tmp_path, "mixed", **options).output
    assert losses(mixed) != losses(wide)
    assert losses(mixed) == pytest.approx(losses(wide), rel=0.03)


def test_a_model_that_overflows_float16_goes_on_in_float32(tmp_path, monkeypatch, notices):
    source = tiny_gpt2(tmp_path / "source", initializer_range=300.0)
    wide = tune(source, tmp_path, "wide").output
    monkeypatch.setattr(placement, "arithmetic_for", lambda format, gpu: torch.float16)
    assert_same_state(tune(source, tmp_path, "mixed").output, wide)
    assert sum("overflows in float16" in notice for notice in notices) == 1


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ("constant", [0.25, 1, 1, 1]),
        ("linear", [0.25, 1, 1, 0.505]),
        ("cosine", [0.25, 1, 1, 0.505]),
        ("exponential", [0.25, 1, 1, 0.1]),
        ("inverse-sqrt", [0.25, 1, 0.8**0.5, 0.5]),
    ],
)
def test_schedules(schedule, wanted):
    options = Options(schedule=schedule, final_learning_rate=0.01)
    assert [learning_rate(options, 1, 4, 26, done) for done in (0, 3, 4, 15)] == pytest.approx(
        wanted
    )


@pytest.mark.parametrize("kind", ["hidden", "input", "relu", "weight", "attention"])
def test_each_dropout_acts_only_in_training(kind):
    config = CONFIGS["sparse"] if kind == "attention" else CONV
    network, ids = NETWORKS[type(config)](config), torch.arange(20)[None]
    set_rates(
        network,
        {m.kind: 0.5 * (m.kind == kind) for m in network.modules() if isinstance(m, Dropout)},
    )
    assert not torch.equal(network.train()(ids), network(ids))
    assert torch.equal(network.eval()(ids), network(ids))


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize(
    "config",
    [
        *(CONFIGS[name] for name in ("odd", "llama", "qwen3", "neox")),
        RWKVConfig(2, 64, 64, 256, 50),
        CONV,
    ],
    ids=["gpt2", "llama", "qwen3", "neox", "rwkv", "conv"],
)
def test_the_estimate_counts_what_a_layer_really_keeps(config, dropout):
    network, kept = NETWORKS[type(config)](config), {}
    set_rates(
        network, {"hidden": dropout, "attention": dropout, "input": 0, "relu": 0, "weight": 0}
    )
    weights = {weight.data_ptr() for weight in network.parameters()}

    def note(tensor):
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes() * (storage.data_ptr() not in weights)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = network(torch.randint(50, (4, 80)))
    counted = memory.kept_per_token(config, 80, Options(dropout=dropout), on_cpu=True)
    assert sum(kept.values()) / hidden[..., 0].nbytes / config.layers == pytest.approx(
        counted, rel=0.15
    )


def planner(width, context, gpu=GTX_1080, **options):
    config = GPTConfig(24, width, 4 * width, 16, context, 50264)
    weights = {name: Weight(shape, torch.float16, None) for name, shape in config.shapes().items()}
    checkpoint = Checkpoint("test", config, weights, None)
    return placement.Planner(checkpoint, Options(**options), gpu, placement.Work(10**6, 10**6))


@pytest.mark.parametrize("capability", [(6, 1), (7, 5), (8, 6)])
@pytest.mark.parametrize(
    ("width", "context", "method"), [(1024, 1024, "full"), (1536, 2048, "lora")]
)
def test_rugpt2_in_full_and_rugpt3_large_with_lora_fit_in_7_gib(width, context, method, capability):
    plan = planner(
        width, context, replace(GTX_1080, capability=capability), method=method, max_memory=7
    )
    layout = plan.choose()
    assert (layout.method, layout.block_size) == (method, context) and plan.need(layout) <= 7 << 30
    assert layout.arithmetic == (torch.float32 if capability < (7, 0) else torch.float16)


def test_savings_come_only_as_memory_requires():
    layouts = [
        planner(1536, 2048, Gpu(GTX_1080.device, (6, 1), int(gib * 2**30))).choose()
        for gib in (40, 7, 3.2, 2.5, 2.2)
    ]
    assert [(layout.format.name, layout.checkpointing) for layout in layouts] == [
        ("fp32", False),
        ("fp32", True),
        ("fp16", True),
        ("int8", True),
        ("int4", True),
    ]
    assert layouts[0].format == FP32 and layouts[0].rows > 1 == layouts[-1].rows
    with pytest.raises(ModelError, match="smaller model"):
        planner(1536, 2048, max_memory=0.5).choose()
