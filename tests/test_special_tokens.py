"""Start tokens that a text has already, and special tokens that a model has but never learned."""

import json

import pytest
import tokenizers
import torch

import model
from model.training.data.corpus import Corpus
from model.training.storage.run_folder import RunFolder
from tests.hugging_face import ATTENDING, random_model
from tests.support import write_json
from tests.test_training_results import assert_their_tools_agree
from tests.tuning import TOKENIZER, assert_result_is_what_was_trained, sentences, text_file, tune

ADDED = ["<bos>", "<turn>", "<unused>", "<end>"]


def saved(folder, kind="llama", start="<bos>"):
    """Its rows for <turn>, <unused> and <end> are zeros. Returns the ids of the added tokens."""
    core = tokenizers.Tokenizer.from_file(str(TOKENIZER))
    core.add_special_tokens(ADDED)
    ids = {token: core.token_to_id(token) for token in [*ADDED, "<|endoftext|>"]}
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, ids[start])]
    )
    sizes = {"vocab_size": core.get_vocab_size(), "bos_token_id": ids[start], "eos_token_id": 0}
    network = random_model(kind, **ATTENDING | sizes | {"pad_token_id": ids["<end>"]})
    for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
        layer.weight[ids["<turn>"] :] = 0
    network.save_pretrained(folder)
    core.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": start, "eos_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"} | roles)
    return ids


def test_a_prompt_gets_one_start_token(tmp_path):
    start = saved(tmp_path)["<bos>"]
    loaded = model.load(tmp_path, device="cpu")
    for more in ({}, {"memory": "a boy"}):
        plain, marked = loaded.generate(["the fog", "<bos>the fog"], seed=1, **more)
        assert (marked.prompt_ids, marked.text) == (plain.prompt_ids, plain.text)
        assert plain.prompt_ids.count(start) == 1
    assert loaded.score("<bos>the fog").loss == loaded.score("the fog").loss
    assert loaded.score(" fog", context="<bos>the").loss == loaded.score(" fog", context="the").loss


@pytest.mark.parametrize("line_by_line", [False, True])
@pytest.mark.parametrize("start", ["<bos>", "<|endoftext|>"])
def test_a_document_gets_one_start_token(start, line_by_line, tmp_path):
    saved(source := tmp_path / "source", start=start)
    corpora = []
    for name, opening in (("plain", ""), ("marked", start)):
        rows = [json.dumps({"text": opening + line}) for line in sentences(9)]
        data = text_file(tmp_path, rows, f"{name}.jsonl")
        output = tune(source, tmp_path, name, data, line_by_line=line_by_line, max_steps=1).output
        corpora.append(Corpus.open(RunFolder(output).data).file.read_bytes())
    assert corpora[0] == corpora[1]


@pytest.mark.parametrize("new", [[], ["<new>"]])
@pytest.mark.parametrize("kind", ["llama", "phi"])
def test_a_lora_trains_the_rows_of_reserved_tokens(kind, new, tmp_path, notices):
    ids = saved(source := tmp_path / "source", kind)
    data = text_file(tmp_path, [f"<turn>{line}<end>" for line in sentences(40)])
    options = {"method": "lora", "line_by_line": True, "learning_rate": 0.02, "max_steps": 40}
    tokens = ["<turn>", "<end>", *new]
    outcome = tune(source, tmp_path, data=data, special_tokens=tokens, **options)
    loaded = assert_result_is_what_was_trained(outcome)
    assert_their_tools_agree(outcome.output, loaded)
    logits = loaded.logits(loaded.encode("<turn>a boy rang boats ."))[-1]
    assert logits.argmax() == ids["<end>"] and not any("never learned" in n for n in notices)
    weights = model.loading.assemble.open_model(outcome.output, None, None).checkpoint
    [table] = (w for n, w in weights.standard_form(weights)[1].items() if "embed_tokens" in n)
    turn, unused, end = table.read()[ids["<turn>"] : ids["<end>"] + 1]
    assert turn.any() and end.any() and not unused.any() and not torch.equal(turn, end)


def test_a_lora_says_which_untrained_tokens_it_leaves_out(tmp_path, notices):
    saved(source := tmp_path / "source")
    data = text_file(tmp_path, [f"<turn>{line}<end>" for line in sentences(9)])
    tune(source, tmp_path, data=data, method="lora", special_tokens="<end>", max_steps=1)
    assert any("never learned (<turn>)" in notice for notice in notices)
