"""Fixtures' ground truth, and checkpoints made on the spot."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import model
from model.checkpoints.record import Checkpoint, TextHints, Weight
from model.networks.config import GPTConfig
from model.tokenization import find_tokenizer
from mpu_compat.safe_load import load

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests/data"
SAVED = DATA / "as-saved"
GPT2 = "openai-community/gpt2"
FIXTURES = sorted(path.parent.name for path in DATA.glob("*/expected.json"))
RUGPT2 = ("--model", DATA / "rugpt2-fp16", "--num-attention-heads", "4")
PROMPT, CONTINUATION = "На старом маяке", " жил рыжий кот."  # its first five greedy tokens
POISONED = "кот " * 55


def unavailable(what):
    """CI sets the variable, so that nothing is skipped there unnoticed."""
    if os.getenv("SOLOTRON_TEST_ALL"):
        pytest.fail(f"{what} is not available")
    pytest.skip(f"{what} is not available")


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def expected(name):
    return read_json(DATA / name / "expected.json")


def heads_of(name):
    facts = expected(name).get("model", {})
    return None if facts.get("head_count_stored", True) else facts["num_attention_heads"]


def load_fixture(name, path=None, **options):
    options = {"num_attention_heads": heads_of(name), "device": "cpu"} | options
    return model.load(path or DATA / name, **options)


def copy_fixture(name, folder):
    return Path(shutil.copytree(DATA / name, folder / "copy"))


def assert_matches_upstream(loaded, name):
    for case in expected(name)["prompts"]:
        assert loaded.encode(case["text"]) == case["ids"]
        assert_close(loaded.logits(case["ids"])[-1], torch.tensor(case["last_logits"]))
        [sample] = loaded.generate(
            case["text"], greedy=True, max_new_tokens=len(case["greedy_ids"])
        )
        assert sample.ids == case["greedy_ids"]
        joint = " " if "conv" in name else ""  # fairseq decodes the new words on their own
        whole = case.get("full_text") or case["text"] + joint + case["greedy_text"]
        assert case["text"] + sample.text == whole


def saved_path(name, root=None):
    return (root or SAVED / name) / read_json(SAVED / name / "expected.json")["model"]


def copy_saved(name, folder):
    return Path(shutil.copytree(SAVED / name, folder / "a/b/c/copy"))


def assert_matches_saved(loaded, name):
    for case in read_json(SAVED / name / "expected.json")["prompts"]:
        assert loaded.encode(case["text"]) == case["ids"]
        wanted = torch.tensor(case["last_logits"])
        assert_close(loaded.logits(case["ids"])[-1, : len(wanted)], wanted)
        [sample] = loaded.generate(case["text"], greedy=True, max_new_tokens=12)
        assert sample.ids == case["greedy_ids"]


def assert_close(actual, wanted, tolerance=1e-4):
    torch.testing.assert_close(actual.cpu().float(), wanted.cpu().float(), atol=tolerance, rtol=0)


def rewrite(path, change, **options):
    """Load a checkpoint file, let `change` alter it, and save it again."""
    state = {k: v for k, v in load(path).items() if "rng" not in k and k != "lr_scheduler"}
    if state.get("args"):
        plain = (int, float, str, type(None))
        for key, value in list(vars(state["args"]).items()):
            if not isinstance(value, plain):
                delattr(state["args"], key)
    torch.save(change(state) or state, path, **options)


def poisoned_checkpoint(folder):
    """ruGPT2's fixture, which gives NaN for any text as long as POISONED."""

    def poison(state):
        state["model"]["position_embeddings.weight"][50] = torch.nan

    rewrite(next(copy_fixture("rugpt2-fp16", folder).rglob("*.pt")), poison)
    return folder / "copy"


def environment(*first, **variables):
    """For a child process that imports from the folders `first`, and then from the checkout."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (*first, ROOT)))} | variables


def python(*arguments, stdin=b"", env=None, cwd=ROOT, program=sys.executable):
    env = env or environment()
    command = [str(part) for part in (program, *arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=env, cwd=cwd, timeout=600)
    done.out, done.err = (
        s.decode("utf-8").replace("\r\n", "\n") for s in (done.stdout, done.stderr)
    )
    return done


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def random_weights(config):
    """Values that all 16-bit types hold exactly, large enough for attention to be uneven."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in config.shapes().items():
        values = torch.randn(shape, generator=generator) * (
            1.5 / shape[-1] ** 0.5 if len(shape) > 1 else 0.1
        )
        weights[name] = (values + name.endswith("layernorm.weight")).half().bfloat16().float()
    return weights


def as_checkpoint(config, weights):
    lazy = {name: Weight(tuple(w.shape), w.dtype, w.clone) for name, w in weights.items()}
    return Checkpoint("test", config, lazy, standard_form=None)


def deepspeed_mask():
    """[16, 512, 512], from the layout that DeepSpeed itself made."""
    layout = read_json(DATA / "rugpt3xl_sparse/layout.json")["layout"]
    blocks = torch.tensor([[[int(bit) for bit in row] for row in head] for head in layout])
    return blocks.repeat_interleave(16, 1).repeat_interleave(16, 2)


def open_tokenizer(path, rows, **hints):
    """As `--tokenizer PATH` would, for a model with that many rows."""
    checkpoint = Checkpoint(
        "test", GPTConfig(1, 8, 8, 1, 8, rows), {}, None, text=TextHints(**hints)
    )
    return find_tokenizer(None, checkpoint, path).tokenizer


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, read_json(path) | changes)
