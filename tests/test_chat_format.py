"""Rendering conversations: the sandbox, the answers' masks, and prompts that fit the context."""

import gc

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model import ModelError
from model.chat import examples, renderer
from model.chat.examples import Examples
from model.chat.prompts import Asking, prompt_for
from model.chat.renderer import Renderer
from model.chat.replies import ReplySplitter
from model.tokenization.base import Tokenizer
from model.tokenization.chat_template import ChatTemplate
from tests.chatting import END, TEMPLATES, format_of, said, their_tokenizer
from tests.serving import until

TALK = said("кот?", "a boy", "and then", "a boy", "why", "the fog .", system="Be brief")
ANSWERS = ["a boy", "a boy", "the fog ."]
LEARNED = {  # what counts in the loss, and in how many examples
    "plain": ([a + END for a in ANSWERS], 1),
    "strict": ([a + END for a in ANSWERS], 1),
    "system moves": ([a + END for a in ANSWERS], 3),
    "own end token": ([f"{a}</turn>" for a in ANSWERS], 1),
    "ended by the next turn": ([f"{a}<user>" for a in ANSWERS], 1),
    "no tokens": ([f" {a}\n\nuser:" for a in ANSWERS], 1),
    "last answer thinks": (["a boy" + END, "a boy" + END, "<think></think>the fog ." + END], 1),
    "prompt opens reasoning": ([f"</think>{a}{END}" for a in ANSWERS], 3),
    "reasoning is stripped": ([f"</think>{a}{END}" for a in ANSWERS], 3),
}


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    return {name: format_of(tmp_path_factory.mktemp("format"), name) for name in TEMPLATES}


def examples_of(chat, turns, most=1000):
    maker = Examples(chat, chat.layout, most)
    return list(maker.of(turns)), +maker.dropped


def learned(chat, found):
    return [chat.tokenizer.decode(one.ids[a:b]) for one in found for a, b in one.answers]


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_answers_count_and_each_follows_the_prompt_that_would_ask_for_it(name, formats):
    chat = formats[name]
    found, dropped = examples_of(chat, TALK)
    assert (learned(chat, found), len(found)) == LEARNED[name] and not dropped
    before = [one.ids[:start] for one in found for start, _ in one.answers]
    assert before == [prompt_for(chat, TALK[:n], 1000, Asking(9)).ids for n in (2, 4, 6)]
    if name != "strict":  # which refuses a system message
        theirs = their_tokenizer(name).apply_chat_template
        assert before == [
            theirs(TALK[:n], add_generation_prompt=True)["input_ids"] for n in (2, 4, 6)
        ]


@pytest.mark.parametrize("name", ["plain", "own end token", "last answer thinks"])
def test_a_whole_conversation_has_transformers_ids(name, formats):
    [example], _ = examples_of(formats[name], TALK)
    assert example.ids == their_tokenizer(name).apply_chat_template(TALK)["input_ids"]


@pytest.mark.parametrize(
    "name", ["last answer thinks", "prompt opens reasoning", "reasoning is stripped"]
)
def test_reasoning_is_learned_even_if_the_template_strips_it(name, formats):
    turns = said("why", "the fog")
    turns[1]["reasoning_content"] = "a bell"
    [text] = learned(formats[name], examples_of(formats[name], turns)[0])
    assert text.removeprefix("<think>") == f"a bell</think>the fog{END}"


def test_an_answer_of_weight_0_is_only_context_and_an_answer_may_quote_the_end_token(formats):
    chat, turns = formats["plain"], said("a", "wrong", "b", f"x{END}y", "unanswered")
    turns[1]["weight"] = 0
    found, _ = examples_of(chat, turns)
    assert learned(chat, found) == [f"x{END}y{END}"] and "wrong" in chat.tokenizer.decode(
        found[0].ids
    )


def test_every_answers_reasoning_is_learned_or_counted_as_lost(formats):
    turns = said("why", "the fog", "and", "a boy")
    turns[1]["reasoning_content"], turns[3]["reasoning_content"] = "one", "two"
    found, dropped = examples_of(chat := formats["last answer thinks"], turns)
    assert (
        learned(chat, found) == [f"<think>one</think>the fog{END}", f"<think>two</think>a boy{END}"]
        and not dropped
    )
    assert examples_of(formats["plain"], turns)[1] == {examples.NO_REASONING: 2}


CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "count", "arguments": {}}}],
}
WITH_A_TOOL = [*said("a"), CALL, {"role": "tool", "content": "RESULT"}, *said("b", "c")[1:]]


@pytest.mark.parametrize("name", ["strict", "system moves"])
def test_no_system_message_call_or_result_is_dropped(name, formats):
    first, second, late = ({"role": "system", "content": text} for text in ("ONE", "TWO", "LATE"))
    prompt = prompt_for(
        formats[name], [first, second, *WITH_A_TOOL, late, *said("d")], 1000, Asking(9)
    )
    assert all(text in prompt.text for text in ("ONE", "TWO", "count", "RESULT", "LATE"))


def test_a_tools_result_is_never_learned(tmp_path):
    turn = "{% if m.tool_calls %}<bot>{{ m.tool_calls[0].function.name }}{% elif m.role == 'tool' %}[{{ m.content }}]</turn>"
    turn += (
        "{% else %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}</turn>{% endif %}"
    )
    chat = format_of(
        tmp_path,
        "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}",
    )
    assert learned(chat, examples_of(chat, WITH_A_TOOL)[0]) == ["count</turn>", "c</turn>"]


@pytest.mark.parametrize("name", ["last answer thinks", "prompt opens reasoning"])
def test_a_constrained_reply_begins_where_an_answers_text_does(name, formats):
    prompt = prompt_for(formats[name], said("a"), 1000, Asking(9, may_reason=False))
    assert prompt.text.endswith("assistant\n<think></think>")


def test_what_a_strict_template_refuses_is_joined_and_not_lost(formats):
    chat, turns = formats["strict"], [*said("one", system="rules"), *said("two", "three")]
    [example], _ = examples_of(chat, turns)
    assert "user\nrules\n\none\ntwo" in chat.tokenizer.decode(example.ids)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=16),
    st.sampled_from([90, 140]),
)
def test_a_long_conversation_is_cut_between_turns_and_keeps_its_system_message(
    formats, sizes, most
):
    chat = formats["plain"]
    contents = [f"{n}" + " a" * size for n, pair in enumerate(sizes) for size in pair]
    found, dropped = examples_of(chat, said(*contents, system="rules"), most)
    assert learned(chat, found) == [answer + END for answer in contents[1::2]] and not dropped
    for example in found:
        assert chat.tokenizer.decode(example.ids).startswith(
            f"<turn>system\nrules{END}\n<turn>user"
        )
        assert len(example.ids) <= most


def test_one_overlong_turn_is_counted_and_teaches_no_early_end(formats):
    chat = formats["plain"]
    found, dropped = examples_of(chat, said("a", "b " * 99, "c " * 99, "d", "e", "f"), 60)
    cut, whole = learned(chat, found)
    assert END not in cut and whole == f"f{END}"
    assert dropped == {examples.CUT_SHORT: 1, examples.TOO_LONG: 1}


@given(st.text("ab кот\n", max_size=20), st.text("ab кот\n", max_size=20))
def test_counting_tokens_by_offsets_equals_encoding_the_prefix(formats, before, after):
    tokenizer = formats["plain"].tokenizer
    arguments = f"{before}<bot>{after}", [len(before), len(before) + 5]
    assert tokenizer.encode_and_count(*arguments) == Tokenizer.encode_and_count(
        tokenizer, *arguments
    )


def test_a_long_chat_loses_its_oldest_whole_turns_and_seldom_moves_its_start(formats):
    chat, starts = formats["plain"], []
    for count in range(1, 81, 2):
        turns = said(*map(str, range(count)), system="rules")
        prompt = prompt_for(chat, turns, 800, Asking(100))
        assert len(prompt.ids) <= 700 and prompt.left_out_turns % 2 == 0
        kept = [turns[0], *turns[1 + prompt.left_out_turns :]]
        assert prompt.ids == prompt_for(chat, kept, 10_000, Asking(100)).ids
        starts.append(prompt.left_out_turns)
    assert 2 < len(set(starts)) <= sum(map(bool, starts)) / 3


@pytest.mark.parametrize(
    "name", ["plain", "no tokens", "last answer thinks", "prompt opens reasoning"]
)
def test_a_last_answer_is_continued_as_transformers_continues_it(name, formats):
    turns = said("why", "the fog")
    wanted = their_tokenizer(name).apply_chat_template(turns, continue_final_message=True)
    assert prompt_for(formats[name], turns, 1000, Asking(9)).ids == wanted["input_ids"]


REPLIES = [  # the template, the messages, what the model writes, its reasoning and its text
    ("plain", said("a"), "  indented <think> stays", "", "  indented <think> stays"),
    ("plain", said("a"), "<thin", "", "<thin"),
    ("plain", said("a"), "<think>\nhm </ hm\n</think>\n\nyes ", "hm </ hm", "yes "),
    ("no tokens", said("a"), " yes", "", "yes"),
    ("no tokens", said("a", "ye"), " yes", "", " yes"),
    ("prompt opens reasoning", said("a"), "\nhm</think>yes", "hm", "yes"),
    ("prompt opens reasoning", said("a"), "never ends </thi", "never ends </thi", ""),
    ("prompt opens reasoning", said("a", "ye"), "s", "", "s"),
    ("prompt opens reasoning", said("a", "<think>h"), " m</think>yes", " m", "yes"),
]


@pytest.mark.parametrize(("name", "turns", "written", "reasoning", "text"), REPLIES)
@given(data=st.data())
def test_reasoning_is_split_off_however_the_reply_is_cut_up(
    formats, data, name, turns, written, reasoning, text
):
    chat = formats[name]
    splitter = ReplySplitter(chat, prompt_for(chat, turns, 1000, Asking(9)))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(written))))), len(written)]
    parts = [splitter.push(written[a:b]) for a, b in zip(cuts, cuts[1:])]  # noqa: RUF007
    parts.append(splitter.push("", final=True))
    assert (
        tuple(map("".join, zip(*parts))) == (reasoning, text) == (splitter.reasoning, splitter.text)
    )


@pytest.mark.parametrize(
    ("source", "limit", "message"),
    [
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", {}, "unsafe"),
        ("{% include 'config.json' %}", {}, "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", {"MAX_SECONDS": 1}, "stopped"),
        ("{% for a in range(99999) %}{{ 'a' * 9999 ~ a }}{% endfor %}", {"MAX_BYTES": 80 << 20}, "stopped"),
    ],
    ids=range(4),
)  # fmt: skip
def test_a_template_can_do_no_harm_and_the_next_conversation_is_rendered(
    monkeypatch, source, limit, message
):
    template = Renderer(ChatTemplate(f"{{% if messages[1:] %}}{source}{{% endif %}}ok", {}))
    with monkeypatch.context() as patch, pytest.raises(ModelError, match=message):
        for name, value in limit.items():
            patch.setattr(renderer, name, value)
        template.render(TALK, [(2, True)])
    assert template.render(TALK, [(1, True)]) == ["ok"]


def test_a_process_that_is_still_starting_is_not_measured(monkeypatch):
    monkeypatch.setattr(renderer, "MAX_BYTES", 0)
    monkeypatch.setattr(renderer, "_POLL_SECONDS", 0.001)
    renderer._Program("ok").close()  # which raises if the limit applies
    with pytest.raises(ModelError, match="stopped"):
        Renderer(ChatTemplate("{% for a in range(99999) %}{{ a }}{% endfor %}" * 5, {})).render(
            [], [(0, True)]
        )


@pytest.mark.windows
def test_one_process_renders_every_conversation_and_ends_with_its_renderer():
    template = Renderer(ChatTemplate("{{ messages[0].content }}", {}))
    assert template.render(said("кот\r\n"), [(1, True)]) == ["кот\r\n"]
    process = template._program._process.pid
    assert (
        template.render(said("b"), [(1, True)]) == ["b"]
        and template._program._process.pid == process
    )
    del template
    gc.collect()
    until(lambda: not psutil.pid_exists(process))
