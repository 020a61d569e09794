import inspect
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import mpu_compat as mpu
from mpu_compat import layer_norm
from mpu_compat.apex_kind import apex_kind
from tests.fakes import FAKE_APEXES, FAKE_FUSED
from tests.support import assert_close, write_files

# As the scripts of ruGPT2 and ru-gpts call them, by position or by name.
SIGNATURES = {
    "ColumnParallelLinear": "input_size output_size bias gather_output init_method stride keep_master_weight_for_test",
    "RowParallelLinear": "input_size output_size bias input_is_parallel init_method stride keep_master_weight_for_test",
    "VocabParallelEmbedding": "num_embeddings embedding_dim init_method",
    "ParallelEmbedding": "num_embeddings embedding_dim init_method keep_master_weight_for_test",
    "GPT2ParallelSelfAttention": "hidden_size num_attention_heads attention_dropout_prob output_dropout_prob init_method output_layer_init_method",
    "GPT2ParallelMLP": "hidden_size output_dropout_prob init_method output_layer_init_method",
    "GPT2ParallelTransformerLayer": "hidden_size num_attention_heads attention_dropout_prob output_dropout_prob layernorm_epsilon init_method output_layer_init_method",
    "GPT2ParallelTransformer": "num_layers hidden_size num_attention_heads attention_dropout_prob output_dropout_prob checkpoint_activations checkpoint_num_layers layernorm_epsilon init_method_std use_scaled_init_for_output_weights",
    "GPT2ParallelTransformer.forward": "self hidden_states attention_mask layer_past get_present",
    "GPT2ParallelTransformerLayer.forward": "self hidden_states ltor_mask layer_past get_present",
    "GPT2ParallelSelfAttention.forward": "self hidden_states ltor_mask layer_past get_present",
    "GPT3ParallelTransformer": "args use_deepspeed_sparse sparse_mode kwargs",
    "FP16_Module": "module",
    "FP16_Module.state_dict": "self destination prefix keep_vars",
    "initialize_model_parallel": "model_parallel_size_",
    "model_parallel_cuda_manual_seed": "seed",
    "vocab_parallel_cross_entropy": "vocab_parallel_logits target",
    "checkpoint": "function args",
    "yttm.BPE": "model n_threads",
    "yttm.BPE.encode": "self sentences output_type bos eos reverse dropout_prob",
    "yttm.BPE.decode": "self ids ignore_ids",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_those_that_old_callers_use(name):
    target = mpu
    for part in name.split("."):
        target = getattr(target, part)
    assert list(inspect.signature(target).parameters) == SIGNATURES[name].split()


def test_the_world_has_one_process():
    mpu.initialize_model_parallel(1)
    assert mpu.model_parallel_is_initialized() and not torch.distributed.is_initialized()
    ranks = (
        mpu.get_model_parallel_rank(),
        mpu.get_data_parallel_rank(),
        mpu.get_model_parallel_src_rank(),
    )
    assert ranks == (0, 0, 0)
    assert mpu.get_model_parallel_world_size() == mpu.get_data_parallel_world_size() == 1
    assert mpu.get_model_parallel_group() is mpu.get_data_parallel_group() is None
    x = torch.ones(2)
    assert all(getattr(mpu, name)(x) is x for name in mpu.__all__ if name.endswith("_region"))
    mpu.destroy_model_parallel()
    assert not mpu.model_parallel_is_initialized()
    with pytest.raises(ValueError, match="generate"):
        mpu.initialize_model_parallel(2)


def test_layers_compute_what_torch_does():
    x, ids = torch.randn(3, 5), torch.tensor([[1, 4]])
    for layer in (mpu.ColumnParallelLinear(5, 7), mpu.RowParallelLinear(5, 7, bias=False)):
        assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    for table in (mpu.VocabParallelEmbedding(6, 3), mpu.ParallelEmbedding(6, 3)):
        assert torch.equal(table(ids), table.weight[ids])
    logits = torch.randn(1, 2, 6)
    wanted = -logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    assert_close(mpu.vocab_parallel_cross_entropy(logits, ids), wanted)


@pytest.mark.parametrize("first", [1, 4])
def test_layer_past_equals_the_whole_text(first):
    blocks = mpu.GPT2ParallelTransformer(2, 12, 3, 0.1, 0.1, True, init_method_std=0.5).eval()
    x, mask = torch.randn(2, 7, 12), torch.ones(1, 1, 9, 9).tril()
    head, past = blocks(x[:, :first], mask, get_present=True)
    middle, past = blocks(x[:, first:6], mask, layer_past=past, get_present=True)
    tail = blocks(x[:, 6:], mask, layer_past=past)
    assert_close(torch.cat([head, middle, tail], 1), blocks(x, mask))


def test_fp16_module_has_a_float32_interface_and_no_prefix():
    wrapped = mpu.FP16_Module(torch.nn.Linear(2, 2))
    assert wrapped.module.weight.dtype == torch.float16
    assert wrapped(torch.ones(1, 2)).dtype == torch.float32
    wrapped.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    assert list(wrapped.state_dict()) == ["weight", "bias"]


def test_a_forked_stream_is_apart_from_the_default_one():
    def draws(fork):
        mpu.model_parallel_cuda_manual_seed(1)
        inner = []
        for _ in range(fork):
            with mpu.get_cuda_rng_tracker().fork():
                inner.append(torch.rand(1).item())
        return inner, torch.rand(1).item()

    (one, two), outer = draws(2)
    assert one != two and draws(2) == ([one, two], outer) and draws(0)[1] == outer


def test_checkpoint_replays_the_tracked_stream_in_the_backward_pass():
    def dropped(x):
        with mpu.get_cuda_rng_tracker().fork():
            return F.dropout(x, 0.5)

    mpu.model_parallel_cuda_manual_seed(1)
    x = torch.ones(64, requires_grad=True)
    y = mpu.checkpoint(dropped, x)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach())


@pytest.fixture
def fake_apex(tmp_path, monkeypatch):
    def install(files):
        monkeypatch.syspath_prepend(write_files(tmp_path, files))
        monkeypatch.setattr(layer_norm, "_worth_trying", lambda device: True)

    layer_norm.proven_fused_class.cache_clear()
    yield install
    layer_norm.proven_fused_class.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "apex"]:
        del sys.modules[name]


@pytest.mark.parametrize("kind", ["unrelated", "python-only"])
def test_the_wrong_apex_is_never_imported(fake_apex, tmp_path, kind):
    fake_apex(FAKE_APEXES[kind] | {"apex/__init__.py": "open(__file__ + '.ran', 'wb').close()"})
    x = torch.randn(2, 8)
    assert apex_kind() == kind
    assert_close(mpu.LayerNorm(8)(x), F.layer_norm(x, (8,)))
    assert not list(tmp_path.rglob("*.ran"))


@pytest.mark.parametrize(("flaw", "calls"), [("", 2), ("* 2", 1), ("/ None", 1)])
def test_a_fake_compiled_apex_is_used_only_if_it_proves_itself(fake_apex, flaw, calls):
    module = {"apex/normalization/fused_layer_norm.py": FAKE_FUSED.format(flaw=flaw)}
    fake_apex(FAKE_APEXES["compiled"] | module)
    norm, x = mpu.LayerNorm(8), torch.randn(2, 8)
    torch.nn.init.normal_(norm.weight)
    assert_close(norm(x), F.layer_norm(x, (8,), norm.weight))
    assert sys.modules["apex.normalization.fused_layer_norm"].FusedLayerNorm.calls == calls
    assert list(norm.state_dict()) == ["weight", "bias"]


def test_a_fake_apex_is_only_called_with_its_inputs_gpu_current(fake_apex, monkeypatch):
    fake_apex(FAKE_APEXES["compiled"])
    calls_inside = []

    @contextmanager
    def device_of(tensor):
        fused = sys.modules["apex.normalization.fused_layer_norm"].FusedLayerNorm
        before = fused.calls
        yield
        calls_inside.append((tensor.shape, fused.calls - before))

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    mpu.LayerNorm(8)(torch.randn(2, 8))
    assert calls_inside == [((2, 64), 1), ((2, 8), 1)]  # the proof, and the use
