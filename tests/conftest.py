import io
import os
import random
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import model
from app import cli as commands
from model import report
from tests.support import GPT2, load_fixture, unavailable

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
LONG = ("slow", "browser", "hub", "llama_cpp")
CAPABILITIES = ("6.1", "8.6")  # of the simulated GPU: a GTX 1080 and an RTX 3060
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-gpu", action="store_true", help="run the GPU tests on a simulated GPU"
    )


def is_for_a_gpu(test):
    return bool(test.get_closest_marker("gpu") or test.get_closest_marker("simulated"))


def pytest_generate_tests(metafunc):
    if metafunc.config.option.simulated_gpu and is_for_a_gpu(metafunc.definition):
        once = metafunc.definition.get_closest_marker("any_capability")
        metafunc.parametrize("gpu", CAPABILITIES[-1:] if once else CAPABILITIES, indirect=True)


def pytest_collection_modifyitems(config, items):
    """With nothing chosen, only the quick tests run."""
    named = config.args_source == config.ArgsSource.ARGS
    if config.option.simulated_gpu:  # it cannot be taken out again, so no other test may follow
        left_out = {item for item in items if not is_for_a_gpu(item)}
    elif named or config.option.markexpr or config.option.keyword or os.getenv("SOLOTRON_TEST_ALL"):
        return
    else:
        left_out = {item for item in items for mark in item.iter_markers() if mark.name in LONG}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.config.option.simulated_gpu:
        if sys.platform != "linux" or not shutil.which("g++"):
            unavailable("g++ on Linux, for the simulated GPU,")
    elif item.get_closest_marker("simulated"):
        pytest.skip("needs --simulated-gpu")
    elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, or --simulated-gpu")


@pytest.fixture(autouse=True)
def gpu(request):
    """A fresh simulated GPU, or None if the tests do not run on one."""
    if not request.config.option.simulated_gpu:
        return None
    from tests.simulated_gpu import plug_in  # only Linux can import it

    return plug_in(request.param)


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SOLOTRON_HOME", str(tmp_path / "data folder"))


@pytest.fixture(autouse=True)
def repeatable_seeds(monkeypatch):
    """A run without a seed draws a new one each time, but the same ones whenever a test is run."""
    monkeypatch.setattr("secrets.randbelow", random.Random(0).randrange)


@pytest.fixture
def notices():
    heard = []
    with report.listening(SimpleNamespace(notice=heard.append, progress=lambda *_: None)):
        yield heard


@pytest.fixture(scope="session")
def rugpt2():
    return load_fixture("rugpt2-fp16")


@pytest.fixture(scope="session")
def gpt2():
    try:
        return model.load(GPT2, device="cpu")
    except model.ModelError as error:
        if "could not be downloaded" not in str(error):
            raise
        unavailable("the Hugging Face hub")


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A tiny GPT-2 folder to fine-tune."""
    from tests.tuning import tiny_gpt2  # it imports transformers, which most tests do without

    return tiny_gpt2(tmp_path_factory.mktemp("source"))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process."""
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(*arguments, stdin=b"", terminal=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        sys.stdin.isatty = lambda: terminal
        capsys.readouterr()
        code = commands.run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
