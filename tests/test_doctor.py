"""GPUs are faked at the two places where they show: nvidia-smi's answer and torch's."""

import json
import sys

import pytest
import torch

from model.loading import gpu_backends
from model.machine import gpus
from model.machine.gpus import InstalledGpu
from mpu_compat import gpu, layer_norm
from tests.fakes import FAKE_APEXES, MISSING_DLL
from tests.support import environment, python, write_files

GTX_1080 = InstalledGpu("GeForce GTX 1080", (6, 1), (581, 57), 8000)
RTX_5090 = InstalledGpu("GeForce RTX 5090", (12, 0), (581, 57), 32000)
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def examine(cli, monkeypatch):
    def run(installed, cuda, failure, kernel_failure=None):
        monkeypatch.setattr(gpu_backends, "kernel_failure", lambda: kernel_failure)
        monkeypatch.setattr(gpus, "best_gpu", lambda: installed)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        if cuda:
            monkeypatch.setattr(gpu, "gpu_failure", lambda device: failure)
        found, shown = json.loads(cli("doctor", "--json").out), cli("doctor").out
        assert all(f["problem"] in shown and f["fix"] in shown for f in found["faults"])
        return found

    return run


@pytest.mark.parametrize(
    ("installed", "cuda", "problem", "fix"),
    [
        (GTX_1080, "13.0", "needs the cu126 build, not cu130", "torch==2.13.0+cu126"),
        (RTX_5090, "12.6", "needs the cu130 build, not cu126", "torch==2.13.0+cu130"),
        (GTX_1080, None, "is a CPU build", "torch==2.13.0+cu126"),
        (GTX_1080, "12.6", NO_KERNELS, "--force-reinstall"),
        (
            InstalledGpu("GeForce GTX 1080", None, (456, 71), 8000),
            "12.6",
            "456.71 is too old",
            "drivers",
        ),
        (
            InstalledGpu("GeForce RTX 5090", (12, 0), (572, 16), None),
            "13.0",
            "580 or later",
            "drivers",
        ),
    ],
)
def test_a_gpu_that_cannot_be_used_comes_with_its_fix(examine, installed, cuda, problem, fix):
    found = examine(installed, cuda, NO_KERNELS)
    [fault] = found["faults"]
    assert problem in fault["problem"] and fix in fault["fix"]
    assert found["will_use"]["device"] == "cpu" and found["card"]["name"] == installed.name


@pytest.mark.parametrize(
    ("installed", "cuda", "device"), [(GTX_1080, "12.6", "cuda"), (None, None, "cpu")]
)
def test_a_sound_machine_has_no_faults(examine, installed, cuda, device):
    found = examine(installed, cuda, None)
    assert not found["faults"] and found["will_use"]["device"] == device and found["free_memory"]


def test_it_says_which_path_the_gpu_takes(examine):
    assert examine(GTX_1080, "12.6", None)["will_use"]["backend"] == "CUDA kernels"
    found = examine(GTX_1080, "12.6", None, "no nvrtc64_120_0.dll")
    assert found["will_use"]["backend"] == "CUDA graphs"
    [fault] = found["faults"]
    assert "no nvrtc64_120_0.dll" in fault["problem"] and "cu126" in fault["fix"]


@pytest.mark.parametrize(
    ("kind", "proven"),
    [("unrelated", False), ("python-only", False), ("compiled", False), ("compiled", True)],
)
def test_each_fake_apex_is_told_apart(examine, monkeypatch, tmp_path, kind, proven):
    monkeypatch.syspath_prepend(write_files(tmp_path, FAKE_APEXES[kind]))
    monkeypatch.setattr(layer_norm, "proven_fused_class", lambda device: proven or None)
    found = examine(GTX_1080, "12.6", None)
    assert found["apex"] == kind and "apex" not in sys.modules
    assert found["will_use"]["layer_norm"] == ("apex" if proven else "torch")
    assert [f["fix"].endswith("uninstall -y apex") for f in found["faults"]] == [True] * (
        not proven
    )


@pytest.mark.parametrize(
    ("command", "code"), [("--help", 0), ("doctor", 0), ("doctor --json", 0), ("generate", 1)]
)
def test_a_torch_that_lacks_a_dll_names_the_runtime(tmp_path, command, code):
    env = environment(write_files(tmp_path, MISSING_DLL))
    done = python("-m", "app", *command.split(), stdin=b"Once", env=env)
    assert done.returncode == code and "Visual C++" in done.out + done.err
    assert "Traceback" not in done.err


@pytest.mark.skipif(sys.platform == "win32", reason="there the runtime is the usual cause")
def test_a_missing_linux_library_gets_no_advice_for_windows(tmp_path):
    files = {"torch/__init__.py": "raise OSError('libcudnn.so.9: cannot open shared object file')"}
    done = python("-m", "app", "doctor", env=environment(write_files(tmp_path, files)))
    assert "libcudnn" in done.out and "Visual C++" not in done.out


def test_a_hidden_gpu_is_not_blamed_on_torch(examine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(gpus, "installed_gpus", lambda: [GTX_1080])
    [fault] = examine(GTX_1080, "12.6", "No CUDA GPUs are available")["faults"]
    assert "hides" in fault["problem"] and "CUDA_VISIBLE_DEVICES" in fault["fix"]
