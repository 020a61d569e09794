"""Folders as people really have them, with no flag but --model, in every command."""

import json
import shutil

import pytest
import torch
import transformers as hf

import model
from tests.support import SAVED, assert_close, assert_matches_saved, read_json, saved_path

NAMES = sorted(path.parent.name for path in SAVED.glob("*/expected.json"))
FAMILIES = {
    "mcore-dist": "nemotron",
    "mcore-gpt2": "gpt2",
    "mcore-llama-tp2": "llama",
    "deepspeed-pipe": "bloom",
}


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_upstream(name):
    assert_matches_saved(model.load(saved_path(name), device="cpu"), name)


@pytest.mark.parametrize("name", NAMES)
def test_the_commands_open_it(name, cli, tmp_path):
    case, flags = (
        read_json(SAVED / name / "expected.json")["prompts"][0],
        ("--model", saved_path(name)),
    )
    count = len(case["greedy_ids"])
    done = cli("generate", *flags, "--prompt", case["text"], "--greedy", "--max-new-tokens", count)
    assert done.out.replace(" ", "") == f"{case['text']}{case['greedy_text']}\n".replace(" ", "")
    facts = json.loads(cli("inspect", *flags, "--json").out)
    assert not facts["problems"] and facts["tokenizer"]["path"] in done.err
    (tmp_path / "text").write_text(case["text"], encoding="utf-8")
    score = json.loads(cli("perplexity", *flags, tmp_path / "text", "--json").out)
    assert score["tokens"] == len(case["ids"]) - 1


@pytest.mark.parametrize("name", [name for name in NAMES if name != "fairseq-later"])
def test_transformers_and_solotron_read_what_convert_writes(name, cli, tmp_path):
    assert cli("convert", "--model", saved_path(name), "--output", tmp_path / "out").code == 0
    network = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out").requires_grad_(False)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert network.config.model_type == FAMILIES.get(name, network.config.model_type)
    for case in read_json(SAVED / name / "expected.json")["prompts"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        logits = network(torch.tensor([case["ids"]])).logits[0, -1]
        assert_close(logits[: len(case["last_logits"])], torch.tensor(case["last_logits"]))
    assert_matches_saved(model.load(tmp_path / "out", device="cpu"), name)


@pytest.mark.windows
@pytest.mark.parametrize("name", NAMES)
def test_a_zip_of_it_opens(name, tmp_path):
    archive = shutil.make_archive(tmp_path / "моя модель", "zip", SAVED, name)
    assert_matches_saved(model.load(archive, device="cpu"), name)
