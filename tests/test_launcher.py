import os
import re
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

import start
from app.commands import options
from app.launcher import pip_output, pythons
from model.machine import gpus
from model.machine.gpus import InstalledGpu
from tests.support import ROOT, environment, python, write_files


def fake_smi(monkeypatch, answer):
    """It ends with 14, as the real one does after a warning about a GPU's infoROM."""

    def run(command, check=False, **_):
        done = subprocess.CompletedProcess(command, 14, answer)
        return done.check_returncode() if check else done

    for name in ("SOLOTRON_TORCH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", run)


@pytest.mark.parametrize(
    ("answer", "build"),
    [
        ("NVIDIA GeForce GTX 1080, 6.1, 581.57, 8000", "cu126"),
        ("Tesla V100-SXM2-16GB, 7.0, 580.65.06, 16000", "cu126"),
        ("NVIDIA GeForce RTX 2060, 7.5, 581.57, 6000", "cu130"),
        ("NVIDIA GeForce RTX 4090, 8.9, 560.94, [N/A]", "cu126"),
        ("NVIDIA GeForce RTX 5090, 12.0, 581.57, 32000", "cu130"),
        ("NVIDIA GeForce RTX 5090, 12.0, 572.16, 32000", "cu130"),
        ("GeForce GT 710, 3.5, 581.57, 1\r\nGeForce RTX 3060, 8.6, 581.57, 1\r\n", "cu130"),
        ("GeForce RTX 3060, 8.6, 581.57, 1\nGeForce GTX 1080, 6.1, 581.57, 1", "cu126"),
        ("GeForce GTX 780, 3.5, 470.1, 3000", "cpu"),
        ("GeForce GTX 1080, 456.71, 8000", "cu126"),  # a driver that knows no compute_cap
        ("No devices were found", "cpu"),
        ("Failed to talk to the driver, so reboot, or wait, or reinstall", "cpu"),
    ],
)
def test_the_build_follows_the_gpu_and_the_driver(answer, build, monkeypatch):
    fake_smi(monkeypatch, answer)
    assert start.choose_build() == build


@pytest.mark.parametrize(
    ("visible", "order", "build", "left_out"),
    [
        (None, "", "cu130", "GTX 1080"),
        ("1", "", "cu126", None),  # CUDA counts the fastest first
        ("0", "", "cu130", None),
        ("0", "PCI_BUS_ID", "cu126", None),
        ("1,0", "", "cu126", "RTX 5090"),
        ("GPU-a1", "", "cu126", None),
        ("0,7,1", "", "cu130", None),
        ("-1", "", "cu130", None),
    ],
)
def test_where_no_build_serves_both_gpus_the_visible_one_decides(
    visible, order, build, left_out, monkeypatch, capsys
):
    rows = {"GTX 1080, 6.1, 581.57, 1": ", GPU-a1b2", "RTX 5090, 12.0, 581.57, 1": ", GPU-c3d4"}
    by_uuid = "GPU" in (visible or "")
    fake_smi(monkeypatch, "\n".join(row + uuid * by_uuid for row, uuid in rows.items()))
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert start.choose_build() == build
    notes = capsys.readouterr().err.splitlines()[1:]
    assert notes == [f"Note: this build cannot also run the {left_out}."] * bool(left_out)


@pytest.fixture
def pip(tmp_path, monkeypatch):
    """Records what would be installed. A call that has a word of `failing` in it fails."""
    fake = SimpleNamespace(calls=[], failing=set(), own_index=False, gpu=None)

    def install(*arguments):
        fake.calls.append(arguments)
        return not fake.failing & set(arguments)

    monkeypatch.delenv("SOLOTRON_TORCH", raising=False)
    monkeypatch.setattr(start, "PYTHON", tmp_path / "python")
    monkeypatch.setattr(start, "STAMP", tmp_path / "stamp.json")
    monkeypatch.setattr(start, "LOG", tmp_path / "install.log")
    monkeypatch.setattr(start, "make_venv", start.PYTHON.touch)
    monkeypatch.setattr(start, "pip_install", install)
    monkeypatch.setattr(start, "has_own_index", lambda: fake.own_index)
    monkeypatch.setattr(gpus, "best_gpu", lambda: fake.gpu)
    return fake


def test_an_interrupted_install_resumes_and_a_finished_one_is_not_repeated(pip):
    pip.failing = {"-e"}
    with pytest.raises(SystemExit, match="resume"):
        start.set_up(False)
    pip.failing, pip.calls = set(), []
    start.set_up(False)
    start.set_up(False)
    start.set_up(True)
    assert pip.calls == [("-e", "."), ("-e", ".[test]")]


def test_setting_up_for_the_tests_installs_the_product_too(pip):
    start.set_up(True)
    start.set_up(False)
    assert pip.calls[1:] == [("-e", ".[test]")]


@pytest.mark.parametrize(
    "damage", [lambda: start.STAMP.write_bytes(b"{"), lambda: start.PYTHON.unlink()]
)
def test_a_damaged_environment_is_set_up_again(pip, damage, monkeypatch):
    start.set_up(False)
    first, pip.calls = pip.calls, []
    damage()
    monkeypatch.setattr(start, "make_venv", lambda: (start.STAMP.unlink(), start.PYTHON.touch()))
    start.set_up(False)
    assert pip.calls == first


def test_the_cpu_build_comes_from_the_users_index_then_pytorchs_then_the_default(pip, capsys):
    pip.own_index = True
    assert start.install_torch("cpu") and pip.calls == [("torch==2.13.0",)]
    pip.own_index, pip.calls = False, []
    assert start.install_torch("cpu") and [call[-1][-4:] for call in pip.calls] == ["/cpu"]
    assert not capsys.readouterr().err
    pip.failing = {"--index-url"}
    assert start.install_torch("cpu") and pip.calls[-1] == ("torch==2.13.0",)
    assert "out of reach" in capsys.readouterr().err


def test_a_gpu_never_gets_another_build_in_silence(pip):
    pip.gpu, pip.failing = InstalledGpu("GTX 1080", (6, 1), (581, 57), 8000), {"--index-url"}
    with pytest.raises(SystemExit, match="SOLOTRON_TORCH=cpu"):
        start.set_up(False)
    assert [call[0] for call in pip.calls] == ["torch==2.13.0+cu126"]


def test_a_chosen_build_stays_in_force(pip, monkeypatch):
    start.set_up(False)
    monkeypatch.setenv("SOLOTRON_TORCH", "cu130")
    start.set_up(False)
    monkeypatch.delenv("SOLOTRON_TORCH")
    start.set_up(False)
    assert [call[0] for call in pip.calls[2:]] == ["torch==2.13.0+cu130"]


def test_pins_apply_except_on_pytorchs_index_which_lacks_some_of_them(monkeypatch):
    calls = []
    monkeypatch.setattr(start, "pip_version", lambda: 25)
    monkeypatch.setattr(pip_output, "run", lambda command, *_: not calls.append(command))
    assert start.install_torch("cu126") and start.pip_install("-e", ".")
    assert ["constraints.txt" in call for call in calls] == [False, True]
    assert all("--only-binary" in call for call in calls)


def test_the_launcher_and_the_constraints_pin_one_torch():
    pins = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    assert f"torch=={gpus.TORCH_VERSION}" in pins
    assert any(pin.startswith("audioop-lts==") for pin in pins)  # Gradio's, from Python 3.13 on


@pytest.mark.parametrize("stamped", [False, True])
def test_an_environment_is_cleared_only_if_the_launcher_set_it_up(stamped, monkeypatch, tmp_path):
    commands = []
    monkeypatch.setattr(start, "LOG", tmp_path / "log")
    monkeypatch.setattr(start, "STAMP", tmp_path if stamped else tmp_path / "absent")
    monkeypatch.setattr(start, "pip_version", lambda: 25 if commands else 0)
    done = start.subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(start.subprocess, "run", lambda line, **_: commands.append(line) or done)
    start.make_venv()
    assert ["--clear" in command for command in commands] == [stamped]


@pytest.mark.parametrize(("version", "fails", "calls"), [(23, 0, 1), (23, 1, 1), (25, 0, 0)])
def test_an_old_pip_is_updated_before_anything_else(version, fails, calls, monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(start, "LOG", tmp_path / "log")
    monkeypatch.setattr(start, "pip_version", lambda: version)
    monkeypatch.setattr(pip_output, "run", lambda command, *_: asked.append(command) or not fails)
    start.make_venv()
    assert len(asked) == calls
    assert all("--upgrade pip --progress-bar off" in " ".join(command) for command in asked)


@pytest.mark.windows
def test_pips_output_goes_to_a_log_whose_end_is_shown_on_failure(tmp_path, monkeypatch, capfd):
    with zipfile.ZipFile(tmp_path / "lamp-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lamp-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        about = "Metadata-Version: 2.1\nName: lamp\nVersion: 1\nRequires-Dist: lamp-oil\n"
        wheel.writestr("lamp-1.dist-info/METADATA", about)
    monkeypatch.setattr(start, "PYTHON", start.Path(sys.executable))
    monkeypatch.setattr(start, "LOG", tmp_path / "журнал.log")
    start.LOG.write_text("an earlier step\n" * 100, encoding="utf-8")
    assert not start.pip_install("--dry-run", "--no-index", "--find-links", str(tmp_path), "lamp")
    assert "lamp-oil" not in "".join(capfd.readouterr())
    ending = pip_output.ending(start.LOG).splitlines()
    assert len(ending) == 21 and "lamp-oil" in ending[-2] and str(start.LOG) in ending[-1]


def test_progress_is_read_from_pips_lines():
    activity, shown = pip_output.Activity(), []
    for line in (
        "Collecting torch==2.13.0+cu126",
        "  Downloading torch-2.13.0%2Bcu126-cp312-cp312-win_amd64.whl (2600.0 MB)",
        "Progress 520000000 of 2600000000",
        "Progress 5 of 0",
        "Installing collected packages: mpmath, sympy, torch",
    ):
        activity.read(line)
        shown.append(activity.words)
    sized = "fetching torch, 520 of 2600 MB"
    assert shown == ["fetching torch", "fetching torch", sized, sized, "unpacking 3 packages"]


@pytest.mark.parametrize("minor", [10, 15])
def test_a_python_without_wheels_hands_over_to_one_that_has_them(minor, tmp_path):
    """This Python plays both: the one that fits is tried in isolation, without the pretence."""
    pretence = f"""import os, sys
if not os.getenv("HANDED_OVER"):
    os.environ["HANDED_OVER"], sys.version_info = "yes", (3, {minor}, 0)"""
    launcher = (ROOT / "start.py").read_text(encoding="utf-8")
    launcher = launcher.replace("sys.exit(main(sys.argv[1:]))", "print(sys.argv[1:])")
    write_files(tmp_path, {"sitecustomize.py": pretence, "start.py": launcher})
    here = os.path.dirname(sys.executable)
    done = python(tmp_path / "start.py", "a b", env=environment(tmp_path, PATH=here))
    assert (done.returncode, done.out) == (0, "['a b']\n"), done.err
    done = python(tmp_path / "start.py", env=environment(tmp_path, PATH=""), cwd=tmp_path)
    assert done.returncode == 1 and f"Python 3.{minor}." in done.err and "3.11 to 3.14" in done.err


def test_a_32_bit_python_does_not_fit(monkeypatch):
    assert pythons.misfit() is None
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    assert "32-bit" in pythons.misfit()


def test_the_help_names_the_command_as_a_user_of_the_launcher_types_it(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "argv", ["start.py"])
    monkeypatch.setattr(start, "set_up", lambda testing: None)
    monkeypatch.setattr(start, "hand_over", lambda command: 0)
    assert options.build_parser("chat").format_usage().startswith("usage: solotron chat")
    start.main(["chat"])
    shown = options.build_parser("chat").format_help()
    assert shown.startswith("usage: python start.py chat") and "`python start.py doctor`" in shown


def test_the_training_help_begins_with_what_most_people_need():
    flags = re.findall(r"(?m)^  (--[\w-]+)", options.build_parser("finetune").format_help())
    assert flags[:4] == ["--json", "--model", "--data", "--output"]


def test_the_images_first_layer_has_every_file_that_the_launcher_imports(tmp_path):
    first_layer = (start.HOME / "Dockerfile").read_text(encoding="utf-8").partition("\nRUN")[0]
    for line in re.findall(r"(?m)^COPY (.+)", first_layer):
        *names, target = line.split()
        (tmp_path / target).mkdir(parents=True, exist_ok=True)
        for source in (start.HOME / name for name in names):
            for file in source.glob("*.py") if source.is_dir() else [source]:
                shutil.copy(file, tmp_path / target)
    subprocess.run([sys.executable, "-ESc", "import dependencies"], cwd=tmp_path, check=True)
