"""World info and the author's note, in Python, the command and the API."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import model
from app.api.fields import settings_of
from app.ui import continuing
from model import ModelError, lorebook
from model.generation.story.keys import Haystack
from model.settings import parse_settings
from tests.chatting import chat_model, said
from tests.support import PROMPT, RUGPT2
from tests.tuning import RUSSIAN, sentences, tiny_gpt2

SILLYTAVERN = {
    "entries": {
        "0": {"uid": 0, "key": ["Анна"], "keysecondary": [], "comment": "Героиня", "content": "Анна — врач.", "constant": False, "selective": True, "order": 100, "position": 1, "disable": False, "probability": 100, "caseSensitive": None, "sticky": 2},
        "1": {"uid": 1, "key": ["/маяк(е|а)?/i"], "keysecondary": ["ночь"], "selectiveLogic": 2, "comment": "", "content": "Маяк белый.", "order": 5, "depth": 4},
    }
}  # fmt: skip


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return model.load(tiny_gpt2(tmp_path_factory.mktemp("story"), n_positions=1024), device="cpu")


def seen(loaded, text, **chosen):
    return loaded.decode(loaded.generate(text, max_new_tokens=1, **chosen)[0].prompt_ids)


def is_called(text, key, **fields):
    [entry] = lorebook.parse(json.dumps([{"keys": [key], "content": "x", **fields}])).entries
    return Haystack(text).latest_call(entry) is not None


@pytest.mark.parametrize(
    ("key", "found", "not_found"),
    [
        ("Анна", "Анной Анне АННУ Анны А́нна", "ванна Аннушка Антон"),
        ("Мария", "Марии Марией", "Марина"),
        ("Иван", "Ивана Иваном", "Иванов ива Иванович"),
        ("Иванов", "Иванову Ивановым", "Иван"),
        ("Пётр", "Петра Петром", "Петров"),
        ("Павел", "Павла", "павлин"),
        ("Лев", "Льва Львом", "левый"),
        ("Андрей", "Андрея Андреем", "Андреев"),
        ("Игорь", "Игорем", "игорный"),
        ("Толстой", "Толстого Толстым", "толстяк"),
        ("замок", "замке замков", "замолк"),
        ("мать", "матери матерью", "материк"),
        ("ship", "ships Ship's", "friendship shipment"),
        ("ведьм*", "ведьмак ведьмой", "ведь"),
        ("東京", "私は東京に", "京東"),
        ("ភ្នំ", "នៅលើភ្នំនេះ", "ទន្លេ"),
        ("/к[оа]т/i", "КОТЛЕТА", "кит"),
    ],
)
def test_a_key_is_found_in_its_forms_and_not_in_other_words(key, found, not_found):
    assert all(is_called(f"— {word}!", key) for word in found.split())
    assert not any(is_called(f"— {word}!", key) for word in not_found.split())


def test_phrases_case_and_secondary_keys():
    assert is_called("у Старого\nмаяка", "Старый маяк") and not is_called(
        "старый, как маяк", "старый маяк"
    )
    assert is_called("Вере", "Вера", case_sensitive=True) and not is_called(
        "вере", "Вера", case_sensitive=True
    )
    assert is_called("friendship", "ship", matchWholeWords=False)
    results = [is_called("a b", "a", keysecondary=["b", "c"], selectiveLogic=n) for n in range(4)]
    assert results == [True, True, False, False]
    assert is_called("a", "a", keysecondary=["b"], selective=False) and not is_called("a", "")


def test_each_form_of_a_lorebook_is_read(tmp_path):
    entry = {"keys": ["Анна"], "content": "Врач.", "enabled": False, "insertion_order": 7}
    card = {"data": {"character_book": {"entries": [entry], "token_budget": 50}}}
    (file := tmp_path / "card.json").write_text(json.dumps(card, ensure_ascii=False), "utf-8-sig")
    for given_as in (card, json.dumps(card), file, [entry], {"entries": [entry]}):
        book = lorebook.parse(parse_settings({"world_info": given_as}).world_info)
        assert [(one.keys, one.disabled, one.order) for one in book.entries] == [
            (("Анна",), True, 7)
        ]
        assert lorebook.parse(json.dumps(book.stored)).entries == book.entries


@pytest.mark.parametrize(
    ("given_as", "said"),
    [
        ("world.json", "not JSON"),
        ({"a": 1}, "no entries"),
        ([{"keys": ["a"]}], "entry 1, field content"),
        ([{"content": ""}] * 10_001, "more than 10,000"),
        ([{"keys": ["/(/"], "content": "a"}], r"key /\(/ cannot be used"),
        ([{"keys": ["кот"], "content": "\ud800"}], "cannot be"),
    ],
    ids=range(6),
)
def test_a_faulty_lorebook_is_refused(given_as, said, loaded):
    with pytest.raises(ModelError, match=said):
        loaded.generate("кот", world_info=given_as)


def test_an_entry_is_read_only_while_its_key_is_recent_and_within_the_budget(loaded, notices):
    book = [{"keys": [key], "content": f"{key} {'x' * 60}"} for key in ("Анна", "Борис", "Вера")]
    book += [
        {"content": "Always.", "constant": True},
        {"keys": ["Анна"], "content": "Off", "disable": True},
    ]
    text = "С Анной шёл Борис.\n"
    assert seen(loaded, text, world_info=book, memory="Memory").startswith("Memory\nAlways.\n")
    assert [
        seen(loaded, text, world_info=book).count(f"{key} x") for key in ("Анна", "Борис", "Вера")
    ] == [1, 1, 0]
    assert "Off" not in seen(loaded, text, world_info=book)
    assert "Анна x" not in seen(loaded, text + "and so on " * 100, world_info=book)
    tight = seen(loaded, text, world_info={"entries": book, "token_budget": 100})
    assert "Борис x" in tight and "Анна x" not in tight and "left out: Анна" in notices[-1]


def test_the_note_stands_a_few_lines_before_the_end_and_is_no_part_of_the_text(loaded):
    lines = [f"{line}." for line in sentences(300)]
    for count in (20, 57, 300):  # the last is longer than the context
        [sample] = loaded.generate(
            text := "\n".join(lines[:count]), authors_note="Be dark", max_new_tokens=2
        )
        before, _, after = loaded.decode(sample.prompt_ids).partition("Be dark\n")
        assert before + after == text == sample.prompt and before.endswith("\n")
        assert 0 < after.count("\n") + 1 < 8
    assert ". Be dark " in seen(loaded, " ".join(lines[:40]), authors_note="Be dark")
    assert seen(loaded, "", authors_note="Be dark") == "Be dark\n"
    with pytest.raises(ModelError, match="The author's note has"):
        loaded.generate("a", authors_note="я" * 600)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.text("аб🦙. \n猫", max_size=400))
def test_the_note_never_changes_or_cuts_the_text(loaded, text):
    whole = seen(loaded, text, authors_note="N")
    assert whole.replace("N\n", "").replace(" N", "") == text.rstrip(" ")


def test_a_growing_story_reuses_the_kv_cache(loaded, monkeypatch):
    slots, fed = loaded.scheduler._slots, []
    take = slots.take

    def counting(window, *rest):
        slot = take(window, *rest)
        fed.append(len(window) - len(slot.tokens))
        return slot

    monkeypatch.setattr(slots, "take", counting)
    book = [{"keys": [key], "content": f"About {key}."} for key in ("лодка", "море", "Анна")]
    lines = sentences(60, RUSSIAN)
    lines[17] = "Пришла Анна"
    for count in range(10, 20):
        [sample] = loaded.generate(
            "\n".join(lines[:count]), world_info=book, authors_note="Dark", max_new_tokens=2
        )
    assert len(sample.prompt_ids) < 1024 and "About Анна" in loaded.decode(sample.prompt_ids)
    assert max(fed[1:]) < 250 and fed[0] > 400


def test_in_a_chat_they_go_before_the_last_question(tmp_path):
    chat = model.load(chat_model(tmp_path, n_positions=512), device="cpu")
    messages = said("Кто Анна?", "Не знаю.", "А ты?")
    [reply] = chat.chat(messages, world_info=SILLYTAVERN, authors_note="Be brief", max_new_tokens=1)
    assert "user\nАнна — врач.\nBe brief\nА ты?" in reply.prompt and reply.prompt.count("врач") == 1
    assert messages[-1]["content"] == "А ты?"


def test_the_command_and_the_api_take_both(cli, tmp_path, rugpt2):
    book = {"entries": [{"keys": ["маяк"], "content": "рыжий кот", "sticky": 1}]}
    (file := tmp_path / "мир.json").write_text(
        json.dumps(book, ensure_ascii=False), encoding="utf-16"
    )
    done = cli(
        "generate",
        *RUGPT2,
        "--prompt",
        PROMPT,
        "--world-info",
        file,
        "--authors-note",
        "— ночью",
        "--json",
    )
    assert json.loads(done.out)["prompt_ids"] == rugpt2.encode(f"рыжий кот — ночью {PROMPT}")
    assert "not used: sticky" in done.err
    chosen, ignored = settings_of({"world_info": book, "authors_note": "ночью"}, 1)
    [request] = rugpt2.requests([PROMPT], chosen)
    assert request.ids == rugpt2.encode(f"рыжий кот ночью {PROMPT}") and not ignored


def test_an_empty_drafts_note_follows_the_start_token(loaded):
    [request], _ = continuing.requests(loaded, "", [], None, model.Settings(authors_note="fog"))
    assert request.ids == [loaded.tokenizer.start_id, *loaded.encode("fog\n")]


def test_a_comma_in_a_regular_expression_does_not_split_keys():
    [entry] = lorebook.parse(json.dumps([{"keys": "кот, /a{1,3}/i , b", "content": "x"}])).entries
    assert entry.keys == ("кот", "/a{1,3}/i", "b")
