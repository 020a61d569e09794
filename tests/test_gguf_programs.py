"""What we write and read as GGUF, against the real llama.cpp and Ollama."""

import os
import random
import re
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import model
from model.loading.gguf_export import convert
from model.tokenization.gguf import reading
from model.tokenization.gguf.splitting import BY_NAME, SPLITTINGS
from tests import llama_cpp
from tests.chatting import TEMPLATES, chat_file, chat_model, said
from tests.gguf_files import GPT2, LLAMA, TEXTS, WRITTEN, edited, header_of, source_of
from tests.gguf_tokenizers import TOKENIZERS, model_with
from tests.support import DATA, assert_close, expected, heads_of, load_fixture, unavailable
from tests.tuning import tiny_gpt2, tune

pytestmark = pytest.mark.llama_cpp


@pytest.mark.parametrize("name", WRITTEN)
def test_llama_cpp_gives_our_ids_and_logits_for_each_family(name, tmp_path):
    source = source_of(name, tmp_path)
    heads = 4 if name == "rugpt3" else None
    convert(source, tmp_path / "m.gguf", None, heads, "fp32")
    ours = model.load(source, None, heads, "cpu")
    read_back = model.load(tmp_path / "m.gguf", device="cpu")
    rows = ours.tokenizer.rows
    with llama_cpp.llama_server(tmp_path / "m.gguf") as server:
        assert [server.ids(text) for text in TEXTS] == [ours.encode(text) for text in TEXTS]
        ids = ours.encode(TEXTS[1])[: min(30, read_back.context - 6)]
        for _ in range(5):  # greedy steps
            wanted = ours.logits(ids)[-1, :rows].log_softmax(-1)
            theirs = server.log_probabilities(ids, rows)
            assert_close(theirs, wanted, 0.02)  # llama.cpp looks GELU up in a 16-bit table
            ids.append(int(theirs.argmax()))
            assert wanted[ids[-1]] > wanted.max() - 0.01


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4"])
def test_llama_cpp_reads_each_precision_as_we_do(precision, tmp_path):
    convert(LLAMA, tmp_path / "m.gguf", precision=precision)
    ours = model.load(tmp_path / "m.gguf", device="cpu", precision="fp32")
    ids = ours.encode(TEXTS[0])
    with llama_cpp.llama_server(tmp_path / "m.gguf") as server:
        theirs = server.log_probabilities(ids, 384)
    assert (theirs.exp() * (theirs - ours.logits(ids)[-1].log_softmax(-1))).sum() < 0.01


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_cuts_text_as_the_export_said_it_would(kind, tmp_path, notices):
    source = model_with(kind, tmp_path)
    convert(source, tmp_path / "m.gguf")
    ours, read_back = (model.load(one, device="cpu") for one in (source, tmp_path / "m.gguf"))
    with llama_cpp.llama_server(tmp_path / "m.gguf") as server:
        for text in TEXTS:
            # To a unigram model 99 + 9 and 9 + 99 are equally likely, and rounding decides.
            text = text.replace("999", "9") if kind == "unigram" else text
            assert server.ids(text) == read_back.encode(text)
            if not ours.tokenizer.unknown_characters(text) and not notices:
                assert server.ids(text) == ours.encode(text)


def test_rugpt2_writes_its_own_text_in_llama_cpp_but_for_the_spaces(tmp_path, notices):
    name, file = "rugpt2-fp16", tmp_path / "m.gguf"
    convert(DATA / name, file, num_attention_heads=heads_of(name))
    ours, case = load_fixture(name), expected(name)["prompts"][0]
    with llama_cpp.llama_server(file) as server:
        answer = server.complete(case["text"], len(case["greedy_ids"]))
        spaced = re.sub("(?=[.,])", " ", case["full_text"])
        assert case["text"] + answer["content"] == spaced and "“кот . Утром”" in notices[-1]
        assert server.ids(spaced) == ours.encode(case["full_text"])
        wild = server.complete(
            "кот\nи 🦙", 40, temperature=50, samplers=["temperature"], ignore_eos=True
        )
    assert len(wild["tokens"]) == 40 and max(wild["tokens"]) < ours.tokenizer.rows


def varied_texts(count):
    parts = [
        *" \n\t'.,!?/-0123(",
        "  ",
        "\r\n",
        "the",
        "The",
        "'s",
        "'LL",
        "кот",
        " Анна",
        "é",
        "中",
        "🦙",
    ]
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randint(1, 12))) for _ in range(count)]


def vocabulary_file(name):
    """One of the vocabularies that llama.cpp tests itself with."""
    folder = os.getenv("SOLOTRON_LLAMA_VOCABULARIES") or unavailable("llama.cpp's source")
    return Path(folder, f"ggml-vocab-{name}.gguf")


@pytest.mark.parametrize(
    "name",
    "gpt-2 mpt starcoder refact command-r qwen2 qwen35 llama-bpe falcon deepseek-coder llama-spm phi-3".split(),  # noqa: SIM905
)
def test_our_tokenizers_pass_llama_cpps_own_tests(name):
    file = vocabulary_file(name)
    tokenizer, _ = reading.load(header_of(file).metadata, 1 << 30)
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{file}.out").read_text(encoding="utf-8").splitlines()
    start = len(tokenizer.encode(""))
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text)[start:] == list(map(int, line.split())), text


@pytest.mark.parametrize("name", BY_NAME)
def test_each_pre_tokenizer_splits_as_llama_cpp_does(name, tmp_path):
    """Every pair of bytes is a token here, so that nearly any wrong split changes the ids."""
    text = "|".join(varied_texts(300))
    metadata = header_of(GPT2).metadata
    letters = [one for one in metadata["tokenizer.ggml.tokens"] if len(one) == 1]
    [(spelled, _)] = SPLITTINGS[0].pre_tokenizer()[1].pre_tokenize_str(text)
    pairs = sorted(set(pairwise(spelled)))
    pieces = [*letters, *map("".join, pairs), "<s>", "tHe"]
    keys = {
        "tokens": pieces,
        "token_type": [1] * len(pieces),
        "merges": list(map(" ".join, pairs)),
        "pre": name,
        **dict.fromkeys(("bos_token_id", "eos_token_id"), len(pieces) - 2),
    }
    file = edited(GPT2, tmp_path / "m.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    text += " |tHe"  # no merges make it
    command = [llama_cpp.program("llama-tokenize"), "-m", file, "--stdin", "--ids", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    tokenizer, _ = reading.load(header_of(file).metadata, len(pieces))
    assert str(tokenizer.encode(text)) == done.stdout.decode().strip().splitlines()[-1]


def test_what_llama_cpp_quantises_and_splits_is_read(tmp_path):
    ids = list(range(3, 40))
    wanted = model.load(LLAMA, device="cpu", precision="fp32").logits(ids)
    for kind in ("Q4_1", "Q5_K_M", "IQ4_XS"):
        file = tmp_path / f"{kind}.gguf"
        command = [llama_cpp.program("llama-quantize"), "--allow-requantize", LLAMA, file, kind]
        subprocess.run(command, capture_output=True, check=True)
        logits = model.load(file, device="cpu").logits(ids)
        assert torch.cosine_similarity(logits.flatten(), wanted.flatten(), 0) > 0.9
    (parts := tmp_path / "parts").mkdir()
    command = [
        llama_cpp.program("llama-gguf-split"),
        "--split-max-tensors",
        "4",
        LLAMA,
        parts / "m",
    ]
    subprocess.run(command, capture_output=True, check=True)
    assert len(os.listdir(parts)) == 3
    assert torch.equal(model.load(parts, device="cpu", precision="fp32").logits(ids), wanted)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with llama_cpp.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def test_a_base_model_tuned_on_chats_replies_in_ollama_as_it_does_here(
    ollama, tmp_path, monkeypatch
):
    source = tiny_gpt2(tmp_path / "source", n_positions=128, n_embd=64)
    talks = [
        said("Who?", "Я кот.", "Where?", "At home."),
        said("Кто?", "A cat.", system="Be brief."),
    ]
    data = chat_file(tmp_path, talks * 8)
    options = {"max_steps": 120, "learning_rate": 0.01, "method": "full", "as_is": True}
    tuned = tune(source, tmp_path, data=data, **options).output
    ollama.run(convert(tuned, tmp_path / "My кот 2.gguf").command)
    ours = model.load(tuned, device="cpu")

    for talk in talks:
        here, there = [], []  # each side keeps its own replies, as its chat does
        for turn in talk:
            if turn["role"] != "assistant":
                here, there = [*here, turn], [*there, turn]
                continue
            [reply], theirs = ours.chat(here, greedy=True), ollama.reply("my-kot-2", there, 30)
            assert ollama.prompt("my-kot-2", there) == reply.prompt
            assert theirs["prompt_eval_count"] == len(ours.encode(reply.prompt))
            assert theirs["message"]["content"].strip() == reply.text == turn["content"]
            assert theirs["done_reason"] == "stop"
            here, there = [*here, turn], [*there, theirs["message"]]

    with llama_cpp.llama_server(tmp_path / "My кот 2.gguf") as server:
        answer = server.ask("/v1/chat/completions", messages=talks[0][:3], temperature=0)
    assert answer["choices"][0]["message"]["content"].strip() == "At home."
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.store))
    assert model.load("ollama:my-kot-2", device="cpu").chat("Who?", greedy=True)[0].text == "Я кот."


_AWKWARD = '{% for m in messages %}{{ \'""" {{ \\\\ \u00a0\t\' + m.role }} {{ m.content }}</turn>{% endfor %}'
_SPACED_REASONING = TEMPLATES["last answer thinks"].replace(
    "</think>", "</think>{{ '\\n\\n' }}"
)  # as Qwen3's
_DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<turn>Be a cat.</turn>{% endif %}"


@pytest.mark.parametrize(
    "template", [*TEMPLATES, _AWKWARD, _SPACED_REASONING, _DEFAULT_SYSTEM + TEMPLATES["plain"]]
)
def test_ollama_renders_each_kind_of_template_as_we_do_or_the_export_warns(
    template, ollama, tmp_path, notices
):
    source = chat_model(tmp_path / "source", template, n_positions=512)
    ollama.run(convert(source, tmp_path / "chat.gguf").command)
    ours = model.load(source, device="cpu")
    talks = [said("a"), said("a", system="s"), said("a\nb", "Б", "c", "d", "e", system="s")]
    same = [ollama.prompt("chat", t) == ours.chat(t, max_new_tokens=1)[0].prompt for t in talks]
    warned = any("Ollama's prompts will differ" in notice for notice in notices)
    assert same[:2] == [True, True] and same[2] != warned == (template == "system moves")
