"""Talking to a chat model: in Python, in the command, and through the API."""

import json

import jsonschema
import openai
import pytest

import model
from app.model_choice import ModelChoice
from app.ui import chats
from app.ui.storage import home
from model import ModelError
from tests.chatting import chat_model, said, scripted, their_tokenizer
from tests.serving import in_thread
from tests.support import RUGPT2
from tests.user_files import read

THINKING = "last answer thinks"
SHORT = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"), THINKING, n_positions=400)


@pytest.fixture(scope="module")
def loaded(folder):
    return model.load(folder, device="cpu")


@pytest.fixture(scope="module")
def served(folder):
    with in_thread(ModelChoice(str(folder), device="cpu")) as running:
        yield running


@pytest.fixture
def ask(served):
    def post(messages=None, status=200, **fields):
        reply = served.http.post(
            "/v1/chat/completions", json={"messages": messages or said("кот")} | SHORT | fields
        )
        assert reply.status_code == status, reply.text
        return reply.json()

    return post


@pytest.fixture
def client(served):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="-", http_client=http) as client:
        yield client


def their_ids(messages, **options):
    options = (
        options
        if "continue_final_message" in options
        else {"add_generation_prompt": True} | options
    )
    return their_tokenizer(THINKING).apply_chat_template(messages, **options)["input_ids"]


def content(body):
    return body["choices"][0]["message"]["content"]


def test_chat_gives_samples_as_generate_does_and_stream_gives_the_same_text(loaded):
    messages, settings = said("кот", system="rules"), {"seed": 4, "max_new_tokens": 9}
    first, second = loaded.chat(messages, num_samples=2, **settings)
    assert first.prompt_ids == their_ids(messages) and (first.seed, second.seed) == (4, 5)
    assert first.text == "".join(loaded.stream(messages, **settings)) != second.text
    assert loaded.chat("кот", max_new_tokens=1)[0].prompt_ids == their_ids(said("кот"))


@pytest.mark.parametrize(
    "messages",
    [
        [],
        None,
        ["a"],
        [{"content": "a"}],
        [{"role": "user", "content": 1}],
        said("\ud800"),
        said("a", "b")[1:],
    ],
)
def test_bad_messages_are_refused(messages, loaded):
    with pytest.raises(ModelError):
        loaded.chat(messages)


def test_a_new_turn_reads_only_what_is_new(loaded, monkeypatch):
    backend, fed = loaded.scheduler.backend, []
    messages = said("the keeper " * 20, "a boy", "why")
    before = loaded.chat(messages, max_new_tokens=1)[0].prompt_ids
    step = backend.step
    monkeypatch.setattr(
        backend, "step", lambda feeds, draws: fed.extend(feeds) or step(feeds, draws)
    )
    after = loaded.chat([*messages, *said("", "the fog", "and")[1:]], max_new_tokens=1)[
        0
    ].prompt_ids
    assert sum(len(feed.tokens) for feed in fed) == len(after) - len(before)


def test_the_system_message_stays_in_view_when_a_reply_outgrows_the_context(loaded, monkeypatch):
    backend, fed = loaded.scheduler.backend, []
    step = backend.step
    monkeypatch.setattr(
        backend, "step", lambda feeds, draws: fed.extend(feeds) or step(feeds, draws)
    )
    loaded.chat(said("x " * 600, system="кот, and nothing else"), max_new_tokens=2)
    assert fed[0].start < 9 and "nothing else" in loaded.decode(fed[0].tokens)


def test_reasoning_is_apart_from_the_text_everywhere(loaded, ask, client, cli, folder, monkeypatch):
    scripted(monkeypatch, loaded, "<think>\nhm\n</think>\n\nyes")
    [reply] = loaded.chat("a")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("hm", "yes", "eos")
    assert ask(max_tokens=50)["choices"][0]["message"] == {
        "role": "assistant",
        "content": "yes",
        "reasoning_content": "hm",
    }
    deltas = [
        c.choices[0].delta
        for c in client.chat.completions.create(model="x", messages=said("a"), stream=True)
    ]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "hm"
    assert "".join(delta.content for delta in deltas) == "yes"
    done = cli("chat", "--model", folder, "--prompt", "a")
    assert done.out == "yes\n" and "Thinking" in done.err and not chats.shelf.listed()


def test_generate_points_to_chat_when_a_chat_model_ends_at_once(loaded, folder, cli, monkeypatch):
    arguments = "generate", "--model", folder, "--prompt", "Why?", "--max-new-tokens", 3
    assert "solotron chat" not in cli(*arguments, "--min-new-tokens", 3).err
    scripted(monkeypatch, loaded, "")
    assert cli(*arguments, "--num-samples", 2).err.count("solotron chat") == 1


@pytest.fixture
def talk(cli, folder):
    def run(*lines, flags=()):
        done = cli(
            "chat",
            "--model",
            folder,
            "--json",
            "--seed",
            1,
            "--ban",
            "<think>",
            "--min-new-tokens",
            4,
            "--max-new-tokens",
            4,
            *flags,
            stdin="\n".join(lines).encode(),
        )
        assert not done.code, done.err
        return [json.loads(line) for line in done.out.split("\n") if line]

    return run


def saved_chats():
    return {entry.name: chats.shelf.load(entry.id).messages for entry in chats.shelf.listed()}


@pytest.mark.windows
def test_the_command_retries_continues_saves_and_resumes(talk):
    first, again, more = talk("кот\\", "и пёс", "/retry", "/continue", flags=("--system", "rules"))
    assert (
        first["prompt_ids"] == again["prompt_ids"] == their_ids(said("кот\nи пёс", system="rules"))
    )
    assert first["ids"] != again["ids"] and more["prompt"].endswith(again["text"])
    so_far = said("кот\nи пёс", again["text"] + more["text"], "//next"[1:], system="rules")
    [last] = talk("//next", flags=["--resume"])
    assert last["prompt_ids"] == their_ids(so_far)
    assert saved_chats() == {"кот и пёс": [*so_far, {"role": "assistant", "content": last["text"]}]}


def test_editing_an_earlier_question_keeps_the_old_chat_and_saved_chats_are_training_data(talk):
    *_, edited = talk("one", "/edit 2 better", "two", "/edit 1 uno")
    assert edited["prompt_ids"] == their_ids(said("uno"))
    assert [turn["content"] for turn in saved_chats()["one"][:3]] == ["one", "better", "two"]
    assert sorted(map(len, read(home() / "chats"))) == [2, 4]
    entry = chats.shelf.listed()[0]
    chats.shelf.delete(entry.id, entry.revision)
    assert list(map(len, read(home() / "chats"))) == [4]


def test_a_resumed_chat_keeps_the_tabs_settings_and_a_path_is_no_command(talk):
    chats.shelf.save(
        chats.Chat(name="a", messages=said("a", "b"), settings={"json_schema": '{"const": 1}'})
    )
    [reply] = talk("/usr/bin is what?", flags=["--resume"])
    assert reply["text"] == "1" and "/usr/bin" in reply["prompt"]


def test_the_command_refuses_a_base_model_and_unknown_commands(cli, folder):
    assert "tune this one on conversations" in cli("chat", *RUGPT2, "--prompt", "кот").err
    for line, said_of_it in (
        (b"/retyr", "There is no command"),
        (b"/retry", "no message"),
        (b"/edit 9 a", "/history"),
    ):
        done = cli("chat", "--model", folder, stdin=line)
        assert done.code == 2 and said_of_it in done.err


def test_a_chat_longer_than_the_context_loses_its_oldest_turns(ask):
    messages = said(*(f"the keeper {n}" for n in range(61)), system="rules")
    body = ask(messages)
    kept = next(
        [messages[0], *messages[n:]]
        for n in range(1, 62, 2)
        if len(their_ids([messages[0], *messages[n:]])) == body["usage"]["prompt_tokens"]
    )
    assert (
        3 < len(kept) < 40 and content(body) == content(ask(kept)) and "first" in body["notices"][0]
    )
    assert body["choices"][0]["prompt_tokens_left_out"] == len(their_ids(messages)) - len(
        their_ids(kept)
    )


def test_a_last_message_of_the_assistant_is_continued_unless_a_new_turn_is_asked_for(ask):
    messages = said("кот", "the fog")
    continued = len(their_ids(messages, continue_final_message=True))
    for fields in ({}, {"continue_final_message": True, "add_generation_prompt": False}):
        assert ask(messages, **fields)["usage"]["prompt_tokens"] == continued
    assert ask(messages, add_generation_prompt=True)["usage"]["prompt_tokens"] == len(
        their_ids(messages)
    )


def test_template_kwargs_null_content_large_max_tokens_and_stop_ids(ask, loaded):
    off = {"enable_thinking": False}
    assert ask(chat_template_kwargs=off)["usage"]["prompt_tokens"] == len(
        their_ids(said("кот"), **off)
    )
    assert loaded.chat("кот", chat_template_kwargs=off, max_new_tokens=1)[
        0
    ].prompt_ids == their_ids(said("кот"), **off)
    assert content(ask(said(None))) == content(ask(said("")))
    [reply] = loaded.chat("кот", greedy=True, max_new_tokens=6)
    body = ask(max_tokens=8192, stop_token_ids=[reply.ids[3]])
    assert body["usage"]["completion_tokens"] == reply.ids.index(reply.ids[3]) + 1
    assert body["choices"][0]["finish_reason"] == "stop" and "ignored" not in body


WEATHER = {
    "$id": "urn:weather",
    "type": "object",
    "$defs": {"unit": {"enum": ["°C", "°F"]}},
    "properties": {"город": {"type": "string", "maxLength": 5}, "unit": {"$ref": "#/$defs/unit"}},
    "required": ["город", "unit"],
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "now",
            "parameters": {"type": "object", "properties": {}, "title": "None"},
        },
    },
    {
        "type": "function",
        "function": {"name": "weather", "description": "Today's", "parameters": WEATHER},
    },
]


def test_offered_tools_get_an_answer(ask):
    body = ask(tools=TOOLS, tool_choice="auto")
    assert content(body) == content(ask()) and body["ignored"] == ["tools"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_demanded_call_is_valid_and_its_result_can_be_sent_back(choice, stream, client):
    asked = {
        "model": "x",
        "messages": said("a"),
        "tools": TOOLS,
        "tool_choice": choice,
        "n": 8,
        "seed": 0,
    }
    reply = client.chat.completions.create(stream=stream, **asked)
    ends = [c for part in (reply if stream else [reply]) for c in part.choices if c.finish_reason]
    calls = [call for end in ends for call in (end.delta if stream else end.message).tool_calls]
    assert {end.finish_reason for end in ends} == {"tool_calls"} and len(
        {call.id for call in calls}
    ) == 8
    assert {call.function.name for call in calls} == (
        {"now", "weather"} if choice == "required" else {"weather"}
    )
    for call in calls:
        schema = WEATHER if call.function.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.function.arguments), schema)
    called = {"role": "assistant", "content": None, "tool_calls": [calls[0].model_dump()]}
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "7"}
    later = client.chat.completions.create(
        model="x", messages=[*said("a"), called, result], max_tokens=1
    )
    assert later.usage.prompt_tokens > len(their_ids([*said("a", ""), result]))  # it sees the call


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tool_choice": {"function": {"name": "other"}}, "tools": TOOLS},
        {"tool_choice": "required", "tools": [1]},
        {"response_format": {"type": "xml"}},
        {"json_schema": {"type": "array", "uniqueItems": True}, "stream": True},
        {"grammar": "root ::= other"},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
)
def test_what_cannot_be_honoured_is_a_400(fields, ask):
    assert ask(status=400, **fields)["error"]["param"]


@pytest.mark.parametrize(
    "fields",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "w", "strict": True, "schema": WEATHER},
            }
        },
        {"response_format": {"type": "json_object", "schema": WEATHER}},
        {"json_schema": WEATHER},
    ],
)
def test_a_schema_in_each_servers_form(fields, ask, served):
    jsonschema.validate(json.loads(content(ask(max_tokens=99, **fields))), WEATHER)
    assert ask(max_tokens=3, **fields)["choices"][0]["finish_reason"] == "length"
    [choice] = served.http.post("/v1/completions", json={"prompt": "a"} | fields).json()["choices"]
    jsonschema.validate(json.loads(choice["text"]), WEATHER)
