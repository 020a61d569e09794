import shutil

import pytest

from tests.fakes import BROKEN_MACHINE
from tests.support import DATA, PROMPT, ROOT, environment, python, write_files

SCRIPT = ROOT / "tests/old_checkout/sample.py"


@pytest.mark.windows
def test_an_old_script_runs_as_it_is_on_a_broken_machine(tmp_path):
    folder = shutil.copytree(DATA / "rugpt2-fp16", tmp_path / "Мои модели")
    (tmp_path / "input.txt").write_text(PROMPT, encoding="utf-8-sig")
    env = environment(
        write_files(tmp_path / "site", BROKEN_MACHINE),
        PYTHONIOENCODING="cp1252",
        PYTHONUTF8="0",
        PYTHONCOERCECLOCALE="0",
    )
    flags = ("--load", folder, "--sample-input-file", tmp_path / "input.txt")
    done = python("-m", "mpu_compat", "sample.py", *flags, env=env, cwd=SCRIPT.parent)
    assert (done.returncode, done.out) == (0, f"{PROMPT} жил рыжий кот\n"), done.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--load", DATA / "rugpt2-mp2"), "generate"),
        (("--load", DATA / "rugpt2-fp16", "--model-parallel-size", "2"), "generate"),
        (("--load", DATA / "yttm"), "random weights"),
    ],
)
@pytest.mark.slow
def test_what_one_process_cannot_run_gets_a_message(flags, message):
    done = python("-m", "mpu_compat", SCRIPT, *flags)
    assert done.returncode == 2 and message in done.err and "Traceback" not in done.err


NOTEBOOK = """
import builtins, importlib.util, os, pickle, pkgutil, sys, pytest, torch
def watched():
    return [builtins.open, os.system, torch.load, torch.cuda.set_device, *sys.meta_path,
            torch.distributed.init_process_group, importlib.util.find_spec("mpu")]
before = watched()
import mpu_compat
for module in pkgutil.iter_modules(mpu_compat.__path__, "mpu_compat."):
    importlib.import_module(module.name)
assert watched() == before

mpu_compat.install()
mpu_compat.install()
import fp16, mpu, src.fp16, src.mpu
assert mpu.LayerNorm is src.mpu.LayerNorm is mpu_compat.LayerNorm
assert fp16.FP16_Module is src.fp16.FP16_Module

from apex.optimizers import FusedAdam
from langdetect.detector import Detector
for placeholder in (FusedAdam, Detector):
    with pytest.raises(RuntimeError, match="not installed"):
        placeholder()

from transformers.tokenization_gpt2 import GPT2Tokenizer
tokenizer = GPT2Tokenizer.from_pretrained(sys.argv[1])
assert tokenizer.encode("Поезд шёл") == [397, 393] and tokenizer.encoder["</s>"] == 2

class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)
torch.save({"trap": Trap(), "weight": torch.ones(2)}, "trap.pt")
assert torch.load("trap.pt", weights_only=False)["weight"].sum() == 2 and not os.path.exists("ran")
"""


@pytest.mark.slow
def test_importing_patches_nothing_and_install_does(tmp_path):
    write_files(tmp_path, {"src/__init__.py": "", "notebook.py": NOTEBOOK})
    done = python("notebook.py", DATA / "rugpt3", cwd=tmp_path)
    assert done.returncode == 0, done.err
