"""GPT-2's real weights, and other models from the hub."""

import math
import shutil
from dataclasses import replace

import pytest
import torch
import transformers as hf

import model
from model import ModelError
from model.checkpoints import hub
from model.loading import heads
from model.loading.assemble import open_model
from tests.support import GPT2, ROOT, assert_close, python

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("gpt2")]
PROSE = (ROOT / "benchmarks/prose.txt").read_text(encoding="utf-8")
PROMPT = "The old lighthouse keeper had"


def reference(name):
    return hf.AutoModelForCausalLM.from_pretrained(
        hub.fetch(name), dtype=torch.float32
    ).requires_grad_(False)


def greedy(network, ids, count):
    return network.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)[
        0, len(ids) :
    ].tolist()


@pytest.fixture(scope="module")
def theirs(gpt2):
    return reference(GPT2)


def test_200_greedy_tokens_equal_transformers(gpt2, theirs):
    tokenizer = hf.AutoTokenizer.from_pretrained(hub.fetch(GPT2))
    assert gpt2.encode(PROSE + " ёж<|endoftext|>") == tokenizer.encode(PROSE + " ёж<|endoftext|>")
    [sample] = gpt2.generate(PROMPT, greedy=True, max_new_tokens=200)
    assert sample.ids == greedy(theirs, sample.prompt_ids, 200) and len(sample.ids) == 200
    assert sample.text == tokenizer.decode(sample.ids)


def test_the_defaults_do_not_loop(gpt2):
    for sample in gpt2.generate(PROMPT, seed=0, num_samples=4, min_new_tokens=128):
        triples = list(zip(sample.ids, sample.ids[1:], sample.ids[2:]))
        assert len(set(triples)) > 0.85 * len(triples)


def test_perplexity_of_a_long_text_equals_transformers(gpt2, theirs):
    text = PROSE + " ".join(reversed(PROSE.split())) + PROSE.upper() + PROSE.title()
    ids, total, done = torch.tensor([gpt2.encode(text)]), 0, 1
    assert ids.shape[1] > 1024
    for begin in range(0, ids.shape[1] - 512, 512):
        window = ids[:, begin : begin + 1024]
        labels, end = window.clone(), begin + window.shape[1]
        labels[:, : done - begin] = -100
        total, done = total + theirs(window, labels=labels).loss.item() * (end - done), end
    assert gpt2.score(text).perplexity == pytest.approx(math.exp(total / (done - 1)), rel=1e-4)


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.0025), ("int4", 0.06)])
def test_narrow_weights_stay_close_to_float32(gpt2, precision, most):
    ids, narrow = gpt2.encode(PROSE), model.load(GPT2, device="cpu", precision=precision)
    exact, rounded = gpt2.logits(ids), narrow.logits(ids)
    divergences = (exact.softmax(-1) * (exact.log_softmax(-1) - rounded.log_softmax(-1))).sum(-1)
    assert 0 < divergences.mean() < most
    assert precision == "int4" or (exact - rounded).mean(-1).abs().median() < 1


@pytest.mark.parametrize(("name", "by_head"), [(GPT2, False), ("distilbert/distilgpt2", True)])
def test_the_head_count_is_measured_with_the_table_switched_off(name, by_head, monkeypatch):
    monkeypatch.setattr(heads, "PUBLISHED", {})
    known = open_model(name, None, None).checkpoint
    weights = dict(known.weights)
    for key in [key for key in weights if by_head and "query_key_value" in key]:
        weights[key] = weights[key].then(
            lambda w: w.unflatten(0, (3, 12, -1)).transpose(0, 1), weights[key].shape
        )
    found = heads.settle(
        replace(
            known,
            config=replace(known.config, heads=0),
            heads_open=True,
            weights=weights,
            qkv_by_head=by_head,
        ),
        None,
    )
    assert found.config.heads == 12 and found.heads_from.startswith("measured")


def test_gpt2_as_a_two_shard_training_checkpoint_needs_only_the_path(gpt2, theirs, tmp_path, cli):
    weights = {
        name: weight.read()
        for name, weight in open_model(GPT2, None, None).checkpoint.weights.items()
    }
    weights["word_embeddings.weight"] = torch.nn.functional.pad(
        weights["word_embeddings.weight"], (0, 0, 0, 175)
    )

    def shard(name, tensor, rank):
        if "query_key_value" in name:
            return torch.cat([third.chunk(2)[rank] for third in tensor.chunk(3)])
        if name.endswith(("attention.dense.weight", "4h_to_h.weight")):
            return tensor.chunk(2, 1)[rank].clone()
        return tensor.chunk(2)[rank].clone() if "h_to_4h" in name or "word_" in name else tensor

    for rank in range(2):
        (folder := tmp_path / f"iter_0000010/mp_rank_0{rank}").mkdir(parents=True)
        part = {name: shard(name, tensor, rank) for name, tensor in weights.items()}
        state = {
            "iteration": 10,
            "model": part,
            "optimizer": {"state": [w.half() for w in part.values()]},
        }
        torch.save(state, folder / "model_optim_rng.pt", _use_new_zipfile_serialization=False)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(hub.fetch(GPT2) / name, tmp_path)
    done = cli(
        "generate", "--model", tmp_path, "--prompt", PROMPT, "--greedy", "--max-new-tokens", 30
    )
    assert done.out == PROMPT + gpt2.decode(greedy(theirs, gpt2.encode(PROMPT), 30)) + "\n"
    assert "12 heads (as in the published models" in done.err
    shutil.rmtree(tmp_path)


def test_smollm2_equals_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    loaded, network = model.load(name, device="cpu"), reference(name)
    [sample] = loaded.generate(PROMPT, greedy=True, max_new_tokens=40)
    assert sample.prompt_ids == hf.AutoTokenizer.from_pretrained(hub.fetch(name)).encode(PROMPT)
    assert sample.ids == greedy(network, sample.prompt_ids, 40)
    assert_close(loaded.logits(sample.ids), network(torch.tensor([sample.ids])).logits[0], 1e-3)
    odd = "In 1984,  25 ёжиков<|im_end|>\n\n 7"
    assert loaded.encode(odd) == hf.AutoTokenizer.from_pretrained(hub.fetch(name)).encode(odd)
    done = python(
        "-c", f"import model, sys; model.load('{name}').generate('A'); print(*sys.modules)"
    )
    assert "torch" in done.out.split() and "transformers" not in done.out.split(), done.err


def test_a_cached_model_needs_no_hub_and_another_gets_a_message(monkeypatch):
    def unreachable(*args, **options):
        calls.append(args)
        raise ConnectionError("no route")

    calls = []
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", unreachable)
    assert open_model(GPT2, None, None).checkpoint.config.layers == 12 and not calls
    with pytest.raises(ModelError, match=r"could not be downloaded \(no route\)"):
        model.load("nobody/nothing")


def test_only_the_needed_files_are_fetched(monkeypatch):
    fetched, folder = [], hub.fetch(GPT2)
    monkeypatch.setattr(hub, "cached_folder", lambda *_: None)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda _, name, **__: fetched.append(name) or folder / name,
    )
    hub.fetch(GPT2)
    assert fetched[-1] == "model.safetensors" and {"config.json", "tokenizer.json"} < set(fetched)
    assert all(name.endswith((".json", ".txt")) and "/" not in name for name in fetched[:-1])
