"""Requests in the shapes that other people's clients send them."""

import json

import openai
import pytest
import torch
import transformers as hf

import model
from app.model_choice import ModelChoice
from model.loading.export import convert
from tests.serving import in_thread
from tests.support import CONTINUATION, PROMPT, assert_close, edit_json
from tests.tuning import tiny_gpt2

TEMPLATE = """{{ eos_token }}{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('No tools here.') }}{% endif %}
{{ message.role }}: {% generation %}{{ message.content | trim | tojson }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"""
MESSAGES = [{"role": "system", "content": "Be <b>"}, {"role": "user", "content": " {{ 1 }} кот"}]


@pytest.fixture(scope="module")
def http():
    with in_thread() as running:
        yield running.http


def events(reply):
    lines = [line.removeprefix("data: ") for line in reply.text.split("\n") if line]
    assert lines.pop() == "[DONE]"
    return list(map(json.loads, lines))


def test_mikupad(http, rugpt2):
    ours = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "typical_p": 1, "min_p": 0, "seed": 1}
    ours |= {"repetition_penalty": 1.1, "presence_penalty": 0, "dry_multiplier": 0.8}
    foreign = {"penalize_nl": False, "repetition_penalty_range": 256, "tfs": 1}
    asked = {"model": "", "prompt": PROMPT, "max_tokens": 12, "logprobs": 10, "stream": True}
    asked |= {"dry_sequence_breakers": '["\\n", ":"]', "banned_tokens": ["рыжий"], "ban_eos_token": True}  # fmt: skip
    chunks = events(http.post("/v1/completions", json=asked | ours | foreign))
    lengths = {"min_new_tokens": 12, "max_new_tokens": 12, "no_repeat_ngram_size": 0}
    [sample] = rugpt2.generate(PROMPT, ban="рыжий", **lengths, **ours)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == sample.text
    assert all(choice["text"] in choice["logprobs"]["top_logprobs"][0] for choice in choices)
    assert chunks[0]["ignored"] == sorted(foreign) and "ignored" not in chunks[1]


def test_sillytavern(http):
    asked = {"prompt": PROMPT, "max_new_tokens": 5, "max_tokens": 5, "n_predict": 5, "seed": -1}
    asked |= {"rep_pen": 1, "typical": 1, "stopping_strings": [""], "stop": [""], "top_a": 0}
    asked |= {"logit_bias": [[5, False]], "do_sample": False, "custom_token_bans": ""}
    first, second = (http.post("/v1/completions", json=asked).json() for _ in range(2))
    assert first["choices"][0]["text"] == CONTINUATION
    assert first["ignored"] == ["custom_token_bans", "top_a"]
    assert first["choices"][0]["seed"] != second["choices"][0]["seed"]


def test_llama_cpps_tokenizer_routes(http, rugpt2):
    ids = http.post("/tokenize", json={"content": PROMPT}).json()["tokens"]
    assert ids == rugpt2.encode(PROMPT)
    assert http.post("/detokenize", json={"tokens": ids}).json()["content"] == PROMPT
    pieces = http.post("/tokenize", json={"content": PROMPT, "with_pieces": True}).json()["tokens"]
    assert pieces[1] == {"id": ids[1], "piece": " старом"}
    for path, body in (("/tokenize", {"content": 1}), ("/detokenize", {"tokens": [999]})):
        assert http.post(path, json=body).json()["error"]["param"] == next(iter(body))


def test_lm_evaluation_harness(http, rugpt2):
    def encode(text):
        return http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]  # fmt: skip

    assert encode(http.get("/tokenizer_info").json()["eos_token"]) == [300]
    ids, given = encode(PROMPT + CONTINUATION), len(encode(PROMPT))
    assert http.post("/detokenize", json={"tokens": ids}).json()["prompt"] == PROMPT + CONTINUATION
    asked = {
        "model": "x",
        "temperature": 0,
        "max_tokens": 1,
        "logprobs": 1,
        "seed": 1234,
        "echo": True,
    }
    [choice] = http.post("/v1/completions", json=asked | {"prompt": [ids]}).json()["choices"]
    own, top = (choice["logprobs"][name][given:-1] for name in ("token_logprobs", "top_logprobs"))
    score = rugpt2.score(CONTINUATION, context=PROMPT)
    assert -sum(own) == pytest.approx(score.loss * score.tokens, abs=1e-4)
    assert own == [max(alternatives.values()) for alternatives in top]


def test_megatrons_client(http, rugpt2):
    asked = {"prompts": [PROMPT, "кот"], "tokens_to_generate": 5, "top_k": 1}
    plain = http.put("/api", json=asked).json()
    assert plain["text"][0] == PROMPT + CONTINUATION and plain["logprobs"] is None
    assert plain["segments"][0][:4] == ["На", " старом", " маяке", " жил"]
    scored = http.put("/api", json=asked | {"logprobs": True, "add_BOS": True}).json()
    ids = [300, *rugpt2.encode(scored["text"][0])]
    wanted = rugpt2.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert_close(torch.tensor(scored["logprobs"][0]), wanted)
    beams = http.put("/api", json=asked | {"prompts": [PROMPT], "beam_width": 3}).json()
    assert beams["text"][0] == PROMPT + CONTINUATION and len(set(beams["text"])) == 3
    assert beams["scores"] == sorted(beams["scores"], reverse=True)
    refused = http.put("/api", json={"sentences": [PROMPT]})
    assert refused.status_code == 400 and "prompts must be" in refused.json()["message"]


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    folder = tiny_gpt2(tmp_path_factory.mktemp("chat"), n_positions=128)
    theirs = hf.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|endoftext|>"
    )
    theirs.chat_template = TEMPLATE
    theirs.save_pretrained(folder)
    with in_thread(ModelChoice(str(folder), device="cpu")) as running:
        running.folder, running.theirs = folder, theirs
        yield running


@pytest.mark.windows
def test_a_chat_is_transformers_prompt_continued(chatting):
    ids = chatting.theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    options = {"model": "x", "temperature": 0, "max_tokens": 9}
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{chatting.url}/v1", api_key="-", http_client=http) as client:
        wanted = client.completions.create(prompt=ids, **options).choices[0].text
        create = client.chat.completions.create
        reply = create(messages=MESSAGES, logprobs=True, top_logprobs=2, **options)
        deltas = [c.choices[0].delta for c in create(messages=MESSAGES, stream=True, **options)]
        with pytest.raises(openai.BadRequestError, match="No tools here"):
            create(messages=[{"role": "tool", "content": ""}], **options)
    [choice] = reply.choices
    assert (choice.message.content, reply.usage.prompt_tokens) == (wanted, len(ids))
    assert "".join(entry.token for entry in choice.logprobs.content) == wanted
    assert deltas[0].role == "assistant" and "".join(delta.content for delta in deltas) == wanted


def test_open_webui(chatting):
    """Version 0.12.4 with its defaults: a turn offers its built-in tools, and tasks follow it."""
    http, tool = chatting.http, {"name": "now", "parameters": {"properties": {}, "type": "object"}}
    [listed] = http.get("/v1/models").json()["data"]
    turn = {
        "stream": True,
        "model": listed["id"],
        "tools": [{"type": "function", "function": tool}] * 36,
    }
    messages = [{"role": "user", "content": "Where?"}]
    for _ in range(2):
        *_, last = streamed = events(
            http.post("/v1/chat/completions", json=turn | {"messages": messages})
        )
        text = "".join(event["choices"][0]["delta"]["content"] for event in streamed)
        assert text and last["choices"][0]["finish_reason"] in ("stop", "length")
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "And?"}]
    task = {
        "model": listed["id"],
        "messages": [{"role": "user", "content": "### Task:\n" + "x " * 400}],
    }
    for length in ({"max_tokens": 1000}, {}):
        reply = http.post("/v1/chat/completions", json=task | {"stream": False} | length).json()
        assert reply["choices"][0]["message"]["role"] == "assistant"


def test_a_template_is_found_in_its_older_place_and_survives_conversion(chatting, tmp_path):
    convert(chatting.folder, tmp_path / "new")
    assert model.load(tmp_path / "new").chat_template.source == TEMPLATE
    (tmp_path / "new/chat_template.jinja").unlink()
    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    edit_json(tmp_path / "new/tokenizer_config.json", chat_template=named)
    assert model.load(tmp_path / "new").chat_template.source == "b"
