"""Kernels that do not compile, give wrong results or crash: the fallback, and `doctor`'s advice."""

import pytest

import model
from app.commands import doctor
from model.errors import GpuLost
from model.loading import gpu_backends
from model.networks.config import GPTConfig
from tests.gpu import cases
from tests.support import (
    CONTINUATION,
    PROMPT,
    RUGPT2,
    assert_close,
    assert_matches_upstream,
    load_fixture,
)
from tests.tuning import our_gpt

pytestmark = pytest.mark.any_capability
FAULTS = {  # the old text, the new one, the cause that is given, and part of the fix
    "no compiler": ("#define NO_TOKEN", "#error\n#define NO_TOKEN", "NVRTC", "--force-reinstall"),
    "product": ("y + own_bias", "y - own_bias", "matrix product differs", "drivers"),
    "sampler": ("= -ENDLESS;\n  for", "= 1e9;\n  for", "sampler chooses", "drivers"),
}
BAD_ADDRESS = "= places[blockIdx.x];", "= places[blockIdx.x + (1 << 24)];"


def load(**options):
    return load_fixture("rugpt2-fp16", device="cuda", precision="fp32", **options)


def backend_of(loaded):
    return loaded.facts["running"]["backend"]


def start_again(gpu):
    from tests.simulated_gpu import plug_in

    plug_in(".".join(map(str, gpu.capability)))


@pytest.mark.gpu
@pytest.mark.parametrize("fault", cases(list(FAULTS), {"no compiler", "product"}))
def test_kernels_that_fail_or_differ_give_way_to_graphs(fault, plant, notices):
    old, new, cause, fix = FAULTS[fault]
    plant(old, new)
    loaded = load()
    assert backend_of(loaded) == "CUDA graphs" and len(notices) == 1 and cause in notices[0]
    assert_matches_upstream(loaded, "rugpt2-fp16")
    with pytest.raises(model.ModelError, match=f"(?s){cause}.*Set --backend to auto or torch"):
        load(backend="kernels")
    found = doctor._cuda_kernel_fault()
    assert cause in found.problem and fix in found.fix


@pytest.mark.gpu
def test_a_join_of_attentions_blocks_that_writes_zeros_is_caught(plant, notices, tmp_path):
    """It spoils only what comes after 256 tokens."""
    plant("used, i, peak, total);\n    out[i] = y / total;", "used, i, peak, total);\nout[i] = 0;")
    folder = our_gpt(tmp_path / "model", gpu_backends._GPT2_BLOCK)
    assert backend_of(model.load(folder, device="cuda")) == "CUDA graphs"
    assert "attention differs" in notices[0]


@pytest.mark.gpu
def test_heads_too_large_for_the_kernels_run_as_graphs(tmp_path):
    folder = our_gpt(tmp_path / "model", GPTConfig(1, 264, 32, 1, 64, 256))
    loaded = model.load(folder, device="cuda", precision="fp32")
    assert backend_of(loaded) == "CUDA graphs"
    assert_close(loaded.logits([5, 6]), model.load(folder, device="cpu").logits([5, 6]), 1e-3)


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_doctor_finds_no_fault_in_sound_kernels():
    found = doctor.examine()
    assert found["will_use"]["backend"] == "CUDA kernels"
    assert not [fault for fault in found["faults"] if "CUDA" in fault["problem"]]


@pytest.mark.simulated
def test_doctor_does_not_blame_the_kernels_for_a_full_gpu():
    from tests.simulated_gpu.memory import allocator

    allocator.leave_free(4 << 20)
    found = doctor._cuda_kernel_fault()
    assert "too little free VRAM" in found.problem and found.fix == "nvidia-smi"


@pytest.mark.gpu
def test_the_backend_torch_never_compiles_the_kernels(plant, notices, cli):
    plant(*FAULTS["no compiler"][:2])
    flags = "--device", "cuda", "--backend", "torch", "--greedy", "--max-new-tokens", 5
    done = cli("generate", *RUGPT2, "--prompt", PROMPT, *flags)
    assert done.out.strip() == PROMPT + CONTINUATION
    assert "CUDA graphs" in done.err and "kernels" not in done.err


@pytest.mark.simulated
def test_a_crash_at_load_is_remembered_until_the_kernels_work(gpu, plant, notices, monkeypatch):
    plant(*BAD_ADDRESS)
    with pytest.raises(GpuLost, match=r"(?s)illegal memory access.*Start Solotron again"):
        load()

    start_again(gpu)
    loaded = load()
    assert backend_of(loaded) == "CUDA graphs" and "crashed on this GPU before" in notices[0]
    assert_matches_upstream(loaded, "rugpt2-fp16")
    found = doctor._cuda_kernel_fault()
    assert "--backend kernels" in found.problem and "drivers" in found.fix and not gpu.fault

    plant(BAD_ADDRESS[0], BAD_ADDRESS[0])  # as a newer driver might mend it
    assert backend_of(load(backend="kernels")) == backend_of(load()) == "CUDA kernels"


@pytest.mark.simulated
def test_a_crash_while_writing_is_remembered(gpu, notices):
    loaded = load()
    stream = loaded.stream(PROMPT, min_new_tokens=20, max_new_tokens=20)
    next(stream)
    gpu.fault = "an illegal memory access was encountered"
    with pytest.raises(GpuLost, match="Start Solotron again"):
        list(stream)
    start_again(gpu)
    assert backend_of(load()) == "CUDA graphs" and "crashed on this GPU before" in notices[-1]


@pytest.mark.simulated
def test_doctor_tells_of_a_crash_in_its_own_trial(plant):
    plant(*BAD_ADDRESS)
    found = doctor._cuda_kernel_fault()
    assert "crashed" in found.problem and "illegal memory access" in found.problem
    assert "torch" not in found.fix
