import subprocess
from types import SimpleNamespace

import pytest

import start
from model import cards
from model.cards import Card
from tests.support import ROOT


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
        ("GeForce GTX 780, 3.5, 470.1, 3000", "cpu"),
        ("GeForce GTX 1080, 456.71, 8000", "cu126"),  # a driver that knows no compute_cap
        ("No devices were found", "cpu"),
    ],
)
def test_the_build_follows_the_card_and_the_driver(answer, build, monkeypatch):
    monkeypatch.delenv("SOLOTRON_TORCH", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=answer))
    assert start.choose_build() == build


@pytest.fixture
def pip(tmp_path, monkeypatch):
    """Records what would be installed. A call that has a word of `failing` in it fails."""
    fake = SimpleNamespace(calls=[], failing=set(), own_index=False, card=None)

    def install(*arguments):
        fake.calls.append(arguments)
        return not fake.failing & set(arguments)

    monkeypatch.delenv("SOLOTRON_TORCH", raising=False)
    monkeypatch.setattr(start, "PYTHON", tmp_path / "python")
    monkeypatch.setattr(start, "STAMP", tmp_path / "stamp.json")
    monkeypatch.setattr(start, "make_venv", start.PYTHON.touch)
    monkeypatch.setattr(start, "pip_install", install)
    monkeypatch.setattr(start, "has_own_index", lambda: fake.own_index)
    monkeypatch.setattr(cards, "best_card", lambda: fake.card)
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


def test_a_card_never_gets_another_build_in_silence(pip):
    pip.card, pip.failing = Card("GTX 1080", (6, 1), (581, 57), 8000), {"--index-url"}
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
    calls, done = [], SimpleNamespace(returncode=0)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: calls.append(command) or done)
    assert start.install_torch("cu126") and start.pip_install("-e", ".")
    assert ["constraints.txt" in call for call in calls] == [False, True]
    assert all("--only-binary" in call for call in calls)


def test_the_launcher_and_the_constraints_pin_one_torch():
    pins = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    assert f"torch=={cards.TORCH_VERSION}" in pins
