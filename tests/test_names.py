"""`import solotron`, beside someone's own `model` and beside ours."""

import pytest

from tests.hugging_face import ATTENDING, save_model
from tests.support import CONTINUATION, DATA, PROMPT, python, write_files

WRITES = f"""
loaded = solotron.load({str(DATA / "rugpt2-fp16")!a}, num_attention_heads=4, device="cpu")
assert loaded.facts["running"]["backend"] == "CPU kernels"
assert loaded.generate({PROMPT!a}, greedy=True, max_new_tokens=5)[0].text == {CONTINUATION!a}
assert solotron.Settings(seed=1).seed == 1
"""


@pytest.mark.parametrize(
    ("file", "before", "after"),
    [("model.py", "import model", ""), ("model/__init__.py", "", "import model.engine")],
)
@pytest.mark.slow
def test_beside_someones_own_model(tmp_path, file, before, after):
    save_model(tmp_path / "phi", "phi", ATTENDING)
    script = f"""{before}
import solotron
{WRITES}
assert solotron.load("phi").score("The keeper").tokens
{after}
assert model.THEIRS
"""
    files = {file: "THEIRS = True", "write.py": script} | ({"model/engine.py": ""} if after else {})
    done = python("write.py", cwd=write_files(tmp_path, files))
    assert done.returncode == 0, done.err


@pytest.mark.windows
@pytest.mark.parametrize("imports", ["solotron, model", "model, solotron"])
def test_both_names_give_the_same_classes(imports):
    script = f"""import {imports}, sys
from model.settings import parse_settings
assert (model.load, model.Settings, model.ModelError) == (solotron.load, solotron.Settings, solotron.ModelError)
try:
    parse_settings({{"top_p": 2}})
except solotron.ModelError:
    print("torch" in sys.modules)
"""
    done = python("-c", script)
    assert done.out == "False\n", done.err


def test_the_name_model_stays_free_for_a_folder_that_is_entered_later(tmp_path):
    write_files(tmp_path, {"nanoGPT/model.py": "print('theirs')"})
    script = "import solotron, sys; solotron.Settings; sys.path.insert(0, 'nanoGPT'); import model"
    assert python("-c", script, cwd=tmp_path).out == "theirs\n"
