"""What is asked of Windows. The tests that need it run under Wine; the others use a fake kernel32."""

import csv
import ctypes
import os
import shutil
import subprocess
import sys
import threading
from importlib.metadata import distribution
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

import model
import start
from app.launcher import location
from app.ui import drafts, storage
from app.ui.training.trainer import Trainer
from model.generation.scheduler import Scheduler
from model.machine import windows
from tests.contract import PLAIN
from tests.serving import in_thread, until
from tests.support import PROMPT, ROOT, RUGPT2, load_fixture, write_files
from tests.tuning import our_gpt, tune

needs_windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows or Wine")
ALEXANDER = {"USERPROFILE": r"C:\Users\Alexander", "OneDrive": r"C:\Users\Alexander\OneDrive"}
UNPACKED = PureWindowsPath(ALEXANDER["OneDrive"], r"Documents\solotron-main\solotron-main")
KEEP_STATE, SYSTEM_REQUIRED = 0x80000000, 1


@pytest.mark.parametrize(
    ("home", "why"),
    [
        (UNPACKED, "too long"),
        (r"c:\users\alexander\onedrive\solotron", "OneDrive"),
        ("D:\\" + "я" * 58, None),
        ("D:\\" + "я" * 59, "too long"),
        ("D:\\" + "🐈" * 30, "too long"),
        (r"C:\Users\Alexander\OneDrive copy\solotron", None),
    ],
)
def test_where_the_environment_cannot_go(home, why):
    found = location.objection(PureWindowsPath(home), ALEXANDER)
    assert why in found if why else found is None


@pytest.mark.parametrize(
    ("profile", "parent"),
    [
        (ALEXANDER["USERPROFILE"], r"C:\Users\Alexander\.solotron"),
        ("C:\\Users\\" + "a" * 50, r"D:\.solotron"),
        ("", r"D:\.solotron"),
    ],
)
def test_each_copy_gets_a_short_place_of_its_own(profile, parent):
    variables = {"USERPROFILE": profile, "SYSTEMDRIVE": "D:"}
    one, same, other = (
        location.elsewhere(PureWindowsPath(home), variables)
        for home in (UNPACKED, str(UNPACKED).upper(), UNPACKED.with_name("solotron-2"))
    )
    assert one == same != other and str(one.parent) == parent and len(str(one)) <= location.LONGEST


@needs_windows
@pytest.mark.windows
def test_the_limit_leaves_room_for_every_installed_file():
    """A folder's path may have 247 characters, and a file's 259."""
    packages = PureWindowsPath("x" * location.LONGEST, "Lib/site-packages")
    records = (
        distribution(name).read_text("RECORD") for name in ("torch", "gradio", "transformers")
    )
    paths = [packages / row[0] for record in records for row in csv.reader(record.splitlines())]
    assert max(len(str(path)) for path in paths) <= 259
    assert max(len(str(path.parent)) for path in paths) <= 247


@needs_windows
@pytest.mark.windows
def test_the_launcher_moves_its_environment_but_keeps_one_that_works(tmp_path, monkeypatch):
    home = tmp_path / UNPACKED.relative_to(UNPACKED.anchor)
    assert start.place_for_venv(home).parent == Path(os.environ["USERPROFILE"], ".solotron")
    assert start.place_for_venv(Path(r"C:\solotron")) == Path(r"C:\solotron\.venv")
    write_files(home, {".venv/solotron.json": "{}"})
    assert start.place_for_venv(home) == home / ".venv"


def test_a_path_that_is_too_long_is_not_blamed_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(start, "LOG", tmp_path / "install.log")
    assert "SOLOTRON_TORCH" in start.advice_after("torch")
    start.LOG.write_text("OSError: [WinError 206] Имя файла слишком длинное", encoding="utf-8")
    assert "too long" in start.advice_after("torch") and "TORCH" not in start.advice_after("torch")


@needs_windows
@pytest.mark.windows
@pytest.mark.parametrize("arguments", [[], ["generate", "a b"]])
def test_start_bat_starts_when_python_is_a_bat_file(arguments, tmp_path):
    """As pyenv-win's is."""
    shutil.copy(ROOT / "start.bat", tmp_path)
    launcher = "import sys; print('started', sys.argv[1:]); sys.exit(1)"
    write_files(tmp_path, {"start.py": launcher, "shims/python.bat": '@"%REAL_PYTHON%" %*\n'})
    path = os.pathsep.join([str(tmp_path / "shims"), os.path.dirname(os.environ["COMSPEC"])])
    done = subprocess.run(
        [os.environ["COMSPEC"], "/c", r".\start.bat", *arguments],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "REAL_PYTHON": sys.executable},
        input=b"",
        capture_output=True,
    )
    started, *pause = done.stdout.strip().splitlines()
    assert (done.returncode, started.decode()) == (1, f"started {arguments}")
    assert bool(pause) == (not arguments)  # after a double click, the error can be read


@pytest.fixture
def kernel32(monkeypatch):
    """`awake` has the threads that keep the computer awake, and `throttling` each request's masks."""
    fake = SimpleNamespace(awake=set(), throttling=[], GlobalMemoryStatusEx=lambda status: 0)

    def set_state(state):
        thread = threading.get_ident()
        previous = KEEP_STATE | (thread in fake.awake)
        assert state.value & KEEP_STATE
        (fake.awake.add if state.value & SYSTEM_REQUIRED else fake.awake.discard)(thread)
        return previous

    fake.SetThreadExecutionState = set_state
    fake.SetProcessInformation = lambda _, kind, state, size: fake.throttling.append([kind, *state])
    monkeypatch.setattr(windows, "kernel32", fake)
    return fake


@pytest.fixture
def awake_at_steps(kernel32, monkeypatch):
    seen, step = [], Scheduler._step
    monkeypatch.setattr(
        Scheduler,
        "_step",
        lambda scheduler: seen.append(bool(kernel32.awake)) or step(scheduler),
    )
    return seen


def test_the_computer_stays_awake_during_a_fine_tune(kernel32, tmp_path):
    seen, source = [], our_gpt(tmp_path / "source", PLAIN)
    tune(source, tmp_path, log_every=1, on_log=lambda event: seen.append(bool(kernel32.awake)))
    assert seen == [True] * 3 and not kernel32.awake


def test_so_it_does_during_a_batch(kernel32, awake_at_steps, cli, tmp_path):
    write_files(tmp_path, {"in.txt": f"{PROMPT}\n" * 3})
    done = cli("generate", *RUGPT2, "--input-file", tmp_path / "in.txt", "--max-new-tokens", 3)
    assert done.code == 0 and set(awake_at_steps) == {True} and not kernel32.awake


def test_the_server_lets_it_sleep_when_there_is_no_work(kernel32, awake_at_steps):
    with in_thread() as served:
        until(lambda: served.worker.state == "ready" and not kernel32.awake)
        assert served.http.post("/v1/completions", json={"prompt": PROMPT}).status_code == 200
        assert set(awake_at_steps) == {True}
        until(lambda: not kernel32.awake)


def test_a_model_on_the_cpu_opts_out_of_power_throttling(kernel32):
    load_fixture("rugpt2-fp16")
    assert kernel32.throttling == [[4, 1, 1, 0]]  # execution speed is set, and set to off


@needs_windows
@pytest.mark.windows
def test_the_real_calls_are_accepted():
    def state():
        previous = windows.kernel32.SetThreadExecutionState(ctypes.c_uint32(KEEP_STATE))
        windows.kernel32.SetThreadExecutionState(ctypes.c_uint32(previous))
        return previous & SYSTEM_REQUIRED

    windows.kernel32.SetThreadExecutionState(ctypes.c_uint32(KEEP_STATE))  # Wine begins awake
    with windows.staying_awake():
        with windows.staying_awake():
            pass
        assert state()
    assert not state()
    windows.keep_full_speed()
    assert 1 << 20 < windows.free_commit() < 1 << 50


def test_a_low_commit_limit_gives_the_usual_refusal(kernel32, monkeypatch):
    def low_limit(status):
        status.contents.free_commit = 1 << 20
        return 1

    def no_counters():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr("psutil.swap_memory", no_counters)
    kernel32.GlobalMemoryStatusEx = low_limit
    with pytest.raises(model.ModelError, match=r"The model needs .* 0\.0 GiB free"):
        load_fixture("rugpt2-fp16")
    kernel32.GlobalMemoryStatusEx = lambda status: 0  # the call fails
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1 << 20))
    with pytest.raises(model.ModelError, match="The model needs"):
        load_fixture("rugpt2-fp16")


def test_the_data_folder_is_shown_where_the_stores_python_really_keeps_it(kernel32, monkeypatch):
    """Windows' redirection is faked."""
    home, real = storage.home(), storage.home().with_name("Packages") / "LocalCache"
    monkeypatch.setattr("os.path.realpath", lambda path: str(path).replace(str(home), str(real)))
    write_files(home, {"training/run/log.jsonl": "", "drafts": "a file in the way"})
    assert Trainer(None).status("")["run"]["folder"] == str(real / "training/run")
    assert str(real / "recent.json") in str(storage.damaged(home / "recent.json"))
    with pytest.raises(model.ModelError) as raised:
        drafts.shelf.listed()
    assert str(real / "drafts") in str(raised.value)
