import re
from types import SimpleNamespace

import pytest
import torch

from model import ModelError
from model.checkpoints.record import Checkpoint, Weight
from model.loading import placement
from model.machine import gpus, memory
from model.networks.config import GPTConfig
from tests.support import load_fixture, write_files

GIB = 2**30
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


RUGPT2 = GPTConfig(24, 1024, 4096, 16, 1024, 50048)  # 1.3 GiB in float32
RUGPT_13B = GPTConfig(40, 5120, 20480, 40, 2048, 50272)


def plan(stored, capability, free, precision="auto", config=RUGPT2):
    checkpoint = Checkpoint(
        "test", config, {n: Weight(s, stored, None) for n, s in config.shapes().items()}, None
    )
    gpu = capability and placement.Gpu(torch.device("cuda"), capability, int(free * GIB))
    return placement.plan(checkpoint, gpu, precision)


@pytest.mark.parametrize(
    ("stored", "capability", "free", "wanted", "notice"),
    [
        (F16, (6, 1), 8, ("cuda", "fp16", F32), None),
        (F32, (6, 1), 8, ("cuda", "fp32", F32), None),
        (F32, (6, 1), 1.8, ("cuda", "fp16", F32), "fp16"),
        (F32, (7, 0), 8, ("cuda", "fp16", F16), None),
        (BF16, (7, 5), 8, ("cuda", "fp16", F16), None),
        (BF16, (8, 6), 8, ("cuda", "bf16", BF16), None),
        (F16, (8, 6), 1.5, ("cuda", "fp16", F16), "at once"),
        (F16, (8, 6), 1.1, ("cuda", "int8", F16), "int8"),
        (F16, (8, 6), 0.95, ("cuda", "int4", F16), "int4"),
        (F16, (8, 6), 0.5, ("cpu", "fp16", F32), "Running on the CPU"),
        (F32, None, 8, ("cpu", "fp32", F32), None),
        (BF16, None, 8, ("cpu", "bf16", F32), None),
        (F32, None, 1.2, ("cpu", "fp16", F32), "fp16"),
        (F32, None, 0.8, ("cpu", "int8", F32), "int8"),
        (F32, None, 0.7, ("cpu", "int4", F32), "int4"),
    ],
)
def test_auto_precision(stored, capability, free, wanted, notice, notices, monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda: int((8 if capability else free) * GIB))
    chosen = plan(stored, capability, free)
    assert (chosen.device.type, chosen.format.name, chosen.arithmetic) == wanted
    assert [notice in text for text in notices] == ([True] if notice else [])


@pytest.mark.parametrize(("free", "window"), [(11, 2048), (10, 1792)])
def test_13b_fits_a_12_gb_gpu_with_the_cache_that_there_is_room_for(free, window, notices):
    chosen = plan(F16, (8, 6), free, config=RUGPT_13B)
    assert (chosen.device.type, chosen.format.name) == ("cuda", "int4") and "int4" in notices[0]
    assert min(chosen.limits.tokens, RUGPT_13B.context) == window
    assert [f"latest {window} tokens" in text for text in notices[1:]] == [True] * (window < 2048)


def test_a_model_that_fits_nowhere_is_refused_before_loading(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=GIB))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    with pytest.raises(ModelError, match=r"needs 1\.6 GiB.*int8"):
        plan(F32, None, 0, "fp32")


def test_a_gpu_that_torch_cannot_use_gives_the_cpu_and_the_fix(monkeypatch, notices):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(
        gpus, "installed_gpus", lambda: [gpus.InstalledGpu("GTX 1080", (6, 1), (582, 1), 8000)]
    )
    monkeypatch.setattr(placement, "gpu_failure", lambda device: "no kernel image")
    assert load_fixture("rugpt2-fp16", device="auto").facts["running"]["device"] == "cpu"
    assert all(
        words in notices[0] for words in ("GTX 1080", "no kernel image", "pip install", "cu126")
    )
    with pytest.raises(ModelError, match="cu126"):
        load_fixture("rugpt2-fp16", device="cuda")
    with pytest.raises(ModelError, match="no cuda:1 among 1 GPU,"):
        load_fixture("rugpt2-fp16", device="cuda:1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(ModelError, match="CUDA_VISIBLE_DEVICES hides"):
        load_fixture("rugpt2-fp16", device="cuda")


@pytest.mark.parametrize("free", [0.3, 0.6, 1.0, 1.4, 1.55])
def test_a_refused_model_is_never_said_to_need_less_than_is_free(free, monkeypatch):
    for name in ("free_memory", "free_with_swap"):
        monkeypatch.setattr(placement, name, lambda: int(free * GIB))
    with pytest.raises(ModelError) as refusal:
        plan(F32, None, 0, "fp32")
    assert float(re.search(r"needs (\S+) GiB", str(refusal.value))[1]) >= free


@pytest.mark.parametrize(("limit", "free"), [(4 * GIB, 3 * GIB), ("max", 9 * GIB)])
def test_what_a_container_already_uses_is_not_free(limit, free, tmp_path, monkeypatch):
    write_files(tmp_path, {"memory.max": f"{limit}\n", "memory.stat": f"anon {GIB}\nfile {GIB}\n"})
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory.windows, "free_commit", lambda: None)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9 * GIB))
    assert memory.free_memory() == free
