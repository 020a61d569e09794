"""Fine-tuning on conversations."""

import json

import numpy as np
import pytest
import torch
import transformers as hf

import model
from model import ModelError
from model.training.planning.placement import Planner
from tests.chatting import END, chat_file, chat_model, said, talks, their_tokenizer
from tests.support import DATA, assert_close, heads_of, read_json, saved_path
from tests.tuning import (
    RUSSIAN,
    assert_same_state,
    events,
    losses,
    samples_of,
    sentences,
    text_file,
    tiny_gpt2,
    tune,
)
from tests.user_files import as_json, saved, telegram_chat


@pytest.fixture(scope="module")
def chat_source(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat source"))


def labelled(theirs, turns, everything):
    """transformers' ids, with labels found by encoding each prefix."""
    ids = theirs.apply_chat_template(turns)["input_ids"]
    labels = ids if everything else [-100] * len(ids)
    for at in range(1, len(turns), 2):
        start = len(theirs.apply_chat_template(turns[:at], add_generation_prompt=True)["input_ids"])
        end = ids.index(theirs.eos_token_id, start) + 1
        labels[start:end] = ids[start:end]
    return torch.tensor([ids]), torch.tensor([labels])


@pytest.mark.parametrize("train_on", ["answers", "all"])
def test_the_loss_and_ten_steps_equal_transformers_with_the_same_labels(
    train_on, chat_source, tmp_path
):
    conversations = talks(6)
    options = {
        "method": "full",
        "batch_size": 6,
        "micro_batch_size": 4,
        "held_out": 0,
        "log_every": 1,
    }
    options |= {"learning_rate": 1e-3, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0}
    options |= {"max_grad_norm": 0, "adam_epsilon": 1e-6, "train_on": train_on}
    output = tune(
        chat_source, tmp_path, data=chat_file(tmp_path, conversations), max_steps=10, **options
    ).output

    network, wanted = hf.AutoModelForCausalLM.from_pretrained(chat_source), []
    rows = [labelled(their_tokenizer("plain"), turns, train_on == "all") for turns in conversations]
    count = sum((labels[:, 1:] != -100).sum() for _, labels in rows)
    optimiser = torch.optim.AdamW(network.parameters(), 1e-3, eps=1e-6, weight_decay=0)
    for _ in range(10):
        optimiser.zero_grad()
        loss = sum(
            network(ids, labels=labels, num_items_in_batch=count).loss for ids, labels in rows
        )
        loss.backward()
        optimiser.step()
        wanted.append(loss.item())
    assert losses(output) == pytest.approx(wanted, abs=1e-4) and wanted[-1] < wanted[0] - 0.5
    assert events(output, "start")[0]["tokens"] == count
    for name, weight in hf.AutoModelForCausalLM.from_pretrained(output).named_parameters():
        assert_close(weight, network.get_parameter(name))


BASES = {
    "gpt2": lambda folder: {"model": tiny_gpt2(folder / "base", n_positions=128)},
    "rugpt2": lambda folder: {"model": DATA / "rugpt2-fp16", "num_attention_heads": 4},
    "rugpt3": lambda folder: {"model": DATA / "rugpt3", "num_attention_heads": heads_of("rugpt3")},
    "sentencepiece": lambda folder: {"model": saved_path("sentencepiece")},
    "characters": lambda folder: {
        "model": None,
        "from_scratch": "gpt",
        "vocab_size": 0,
        "width": 64,
        "layers": 1,
    },
    "rwkv": lambda folder: {"model": DATA / "rwkv4"},
    "lightconv": lambda folder: {"model": DATA / "lightconv"},
}


@pytest.mark.parametrize(
    ("base", "method"), [*((base, "full") for base in BASES), ("gpt2", "lora"), ("rugpt2", "lora")]
)
def test_a_base_model_learns_to_answer_and_stop_and_transformers_prompts_it_alike(
    base, method, tmp_path
):
    options = BASES[base](tmp_path)
    source = options.pop("model")
    first, second, *words = ("кот", "маяк", "лодки", "море")
    if (base, method) == ("rugpt2", "lora"):  # its frozen head has little room for more
        first = second = "кот"
    if base == "sentencepiece":  # its context is short
        first, second, *words = ("a", "came", "e", "t")
    if base == "lightconv":
        first, second, *words = model.load(source).tokenizer._symbols[6:10]
    conversations = [said(f"{a} {b}", first, b, second) for a in words for b in words]
    options |= {
        "method": method,
        "max_steps": 80,
        "learning_rate": 1e-2,
        "held_out": 0,
        "batch_size": 4,
    }
    output = tune(source, tmp_path, data=chat_file(tmp_path, conversations), **options).output
    tuned, turns = model.load(output), conversations[1][:3]
    [reply] = tuned.chat(turns, greedy=True, max_new_tokens=12)
    assert (reply.text.strip(), reply.finish_reason) == (second, "eos")
    samples = samples_of(output)
    assert any(
        samples.corpus.read(*span).tolist()[: len(reply.prompt_ids + reply.ids)]
        == reply.prompt_ids + reply.ids
        for span in samples.training
    )
    if base != "lightconv":  # its dictionary has no form in transformers
        theirs = hf.AutoTokenizer.from_pretrained(output)
        assert (
            theirs.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            == reply.prompt_ids
        )
        assert reply.ids[-1] in np.ravel(
            read_json(output / "generation_config.json")["eos_token_id"]
        )


def test_an_end_of_turn_token_that_the_model_does_not_list_ends_its_result_everywhere(tmp_path):
    source = chat_model(tmp_path / "source", "own end token")
    output = tune(source, tmp_path, data=chat_file(tmp_path, talks(9)), method="lora").output
    token = their_tokenizer("plain").convert_tokens_to_ids("</turn>")
    assert read_json(output / "generation_config.json")["eos_token_id"] == [0, token]


def test_a_template_whose_answers_cannot_be_found_is_refused(tmp_path):
    source = chat_model(tmp_path / "source", "{{ raise_exception('Only speech.') }}")
    with pytest.raises(ModelError, match=r"answers cannot be found.*Only speech"):
        tune(source, tmp_path, data=chat_file(tmp_path, talks(9)))
    assert tune(source, tmp_path, "texts", sample_every=2).ending == "finished"


def test_whole_conversations_are_held_out_and_the_samples_answer_them(chat_source, tmp_path):
    conversations = talks(40, most_answers=6)
    data = [chat_file(tmp_path, conversations), text_file(tmp_path, sentences(200))]
    output = tune(chat_source, tmp_path, data=data, held_out=0.2, sample_every=3).output
    samples, decode = samples_of(output), model.load(output).decode
    chats = samples.corpus.chats
    trained, held = (
        {*chats.conversations[chats.number_at(s[chats.holds(s[:, 0]), 0])]}
        for s in (samples.training, samples.held_out)
    )
    assert len(chats) > 40 and len(held) > 3 and not trained & held and len(trained | held) == 40
    for spans in (samples.training, samples.held_out):  # the text is there too, and apart
        kinds = {
            "<turn>" in decode(samples.corpus.read(*span).tolist())
            for span in spans[~chats.holds(spans[:, 0])]
        }
        assert kinds == {False}
    questions = {turn["content"] for number in held for turn in conversations[number][::2]}
    assert {event["prompt"] for event in events(output, "sample") if event["reply"]} <= questions
    assert len(events(output, "sample")) == 4


def test_samples_answer_questions_of_text_that_was_rendered_beforehand(chat_source, tmp_path):
    render = their_tokenizer("plain").apply_chat_template
    rows = "".join(
        json.dumps({"text": render(turns, tokenize=False)}) + "\n" for turns in talks(60)
    )
    output = tune(
        chat_source, tmp_path, data=saved(tmp_path, "a.jsonl", rows), sample_every=3
    ).output
    questions = {turn["content"] for turns in talks(60) for turn in turns[::2]}
    asked = {event["prompt"] for event in events(output, "sample") if event["reply"]}
    assert asked and asked <= questions


def test_batches_have_little_padding_and_every_example_once(chat_source, tmp_path):
    conversations = [said(f"{n}", "a " * (1 + n % 60)) for n in range(203)]
    samples = samples_of(
        tune(chat_source, tmp_path, data=chat_file(tmp_path, conversations), held_out=0).output
    )
    order = samples.shuffled(0, 1, batch_size=8)
    assert sorted(order.tolist()) == samples.training.tolist() != order.tolist()
    steps = [order[first : first + 8] for first in range(0, len(order), 8)]
    computed = sum(
        batch.inputs.numel() for spans in steps for batch in samples.batches(spans, 1024, "cpu")
    )
    assert computed < 1.05 * np.diff(order).sum()


def test_conversations_are_cut_again_when_memory_allows_only_a_smaller_block(
    tmp_path, monkeypatch, notices
):
    need = Planner.need
    monkeypatch.setattr(
        Planner,
        "need",
        lambda self, layout: (
            need(self, layout) * (1 + 1e9 * (min(layout.block_size, self.work.longest) > 150))
        ),
    )
    source, conversations = (
        chat_model(tmp_path / "source", n_positions=600),
        [[turn for turns in talks(9) for turn in turns]],
    )
    output = tune(source, tmp_path, data=chat_file(tmp_path, conversations)).output
    samples = samples_of(output)
    assert samples.longest <= 150 and any("read again" in notice for notice in notices)
    learned = sum(
        (batch.targets[batch.real] == 0).sum()
        for batch in samples.batches(samples.training, 999, "cpu")
    )
    assert learned == len(conversations[0]) / 2


@pytest.mark.windows
def test_a_stopped_run_on_conversations_goes_on_as_if_unbroken(tmp_path):
    source, data = tiny_gpt2(tmp_path / "base", n_positions=128), chat_file(tmp_path, talks(20))
    options = {
        "data": data,
        "method": "lora",
        "max_steps": 6,
        "log_every": 1,
        "special_tokens": ["<x>"],
    }
    whole, seen = tune(source, tmp_path, "whole", **options).output, []
    broken = tune(
        source, tmp_path, on_log=seen.append, should_stop=lambda: len(seen) == 2, **options
    ).output
    with pytest.raises(ModelError, match="--train-on"):
        model.finetune(output=broken, resume=True, train_on="all")
    tune(source, tmp_path, resume=True, **options)
    assert_same_state(whole, broken)
    assert model.load(broken).chat_template.source == model.load(whole).chat_template.source


def test_two_commands_go_from_a_chat_export_to_a_talk(cli, tmp_path):
    lines = sentences(40, RUSSIAN)
    talk = [
        ("Анна", 60 * n, "boats") if n % 2 else ("Борис", 60 * n, line)
        for n, line in enumerate(lines)
    ]
    export = saved(tmp_path, "result.json", as_json(telegram_chat(talk)))
    source, flags = (
        tiny_gpt2(tmp_path / "base", n_positions=128),
        ("--learning-rate", 0.01, "--max-steps", 80),
    )
    done = cli(
        "finetune",
        "--model",
        source,
        "--data",
        export,
        "--speaker",
        "Анна",
        "--output",
        tmp_path / "anna",
        *flags,
    )
    assert not done.code and "solotron chat --model" in done.err and END not in done.err
    assert (
        cli("chat", "--model", tmp_path / "anna", "--greedy", stdin=lines[0].encode()).out
        == "boats\n"
    )
