"""What becomes of the text around a continuation when another takes its place."""

import json

import pytest

from app.ui import controls, drafts, storage
from tests.page.steps import (
    PHONE,
    STORY,
    choose,
    expect,
    has_text,
    paste_over,
    press,
    put_caret,
    ready,
    saved,
    set_text_setting,
    take_another,
    type_at,
    write_story,
)
from tests.page.test_writing import cards, marked
from tests.support import PROMPT

pytestmark = pytest.mark.browser


def test_later_text_stays_with_the_branch_that_it_was_written_for(page, rugpt2):
    write_story(page)
    type_at(page, len(STORY), " Моё")
    old = press(page, "#generate")
    second = rugpt2.logits(ids := rugpt2.encode(f"{PROMPT} жил"))[-1].topk(2).indices[1].item()
    picked = rugpt2.decode([*ids, second]).rstrip()
    branched = take_another(page, "рыжий")
    assert branched.startswith(picked) and "Моё" not in branched
    expect(page.locator("#message")).to_contain_text("stay with the earlier continuation")
    type_at(page, len(branched), " Иное")
    put_caret(page, len(picked))
    again = press(page, "#retry")
    assert again.startswith(picked) and "Иное" not in again
    saved(page)
    page.reload()
    for text in (old, f"{branched} Иное", again):
        ready(page).click("#later")
        has_text(page, text)
    assert len(drafts.shelf.listed()) == 1


def test_text_that_was_there_before_a_continuation_stays(page):
    page.fill("#text", f"{PROMPT} Конец.")
    choose(page, max_new_tokens=3, temperature=0)
    put_caret(page, len(PROMPT) + 1)
    assert press(page, "#generate") == f"{PROMPT} жил рыжий кот Конец."
    assert marked(page) == ["жил рыжий кот"]
    again = press(page, "#retry")
    assert again.endswith(" Конец.") and "жил рыжий кот" not in again
    expect(page.locator("#message")).to_be_hidden()


@pytest.mark.parametrize("word", ["жил", "рыжий", " жил"])
def test_an_edited_continuation_is_one_of_the_continuations(page, word):
    write_story(page)
    other = press(page, "#retry")
    page.click("#earlier")
    put_caret(page, start := STORY.index(word), start + len(word))
    page.keyboard.insert_text("ёж")
    for button, text in (
        ("#later", other),
        ("#earlier", STORY.replace(word, "ёж")),
        ("#earlier", STORY),
    ):
        page.click(button)
        has_text(page, text)
    expect(page.locator("#takes")).to_have_text("1 / 3")
    page.click("#takes")
    assert "ёж" in cards(page)[1]


def test_all_that_is_pasted_over_the_models_words_is_the_writers(page):
    write_story(page)
    paste_over(page, STORY.index("рыжий"), len(STORY), "рыбак")
    assert marked(page) == [" жил "]


def test_a_draft_of_format_2_keeps_the_writers_later_words_in_place(page):
    write_story(page)
    type_at(page, len(STORY), " Моё")
    saved(page)
    [file] = (storage.home() / "drafts").glob("*.json")
    old = json.loads(file.read_bytes()) | {"format": 2}
    del old["branches"], old["passages"][0]["until"]
    file.write_text(json.dumps(old), "ascii")
    page.reload()
    put_caret(ready(page), len(STORY))
    assert press(page, "#retry").endswith(" Моё")


def test_a_seed_is_shown_only_if_it_gives_that_text(page):
    write_story(page)
    expect(page.locator("#outcome")).to_contain_text("seed")
    press(page, "#retry")  # it has to be forced to differ
    expect(page.locator("#outcome")).not_to_contain_text("seed")


def test_undo_closes_the_cards_and_typing_goes_on_after_a_click(page):
    page.fill("#text", PROMPT)
    for _ in range(2):
        press(page, "#compare")
    page.click("#undo")
    expect(page.locator("#cards .card")).to_have_count(0)
    has_text(page, PROMPT)
    page.click("#redo")
    expect(page.locator("#cards .card")).to_have_count(6)
    write_story(page)
    page.keyboard.type("!")
    has_text(page, f"{STORY}!")


def test_keep_shows_the_text_on_a_phone(visit, served):
    page = visit(served.url, **PHONE)
    page.fill("#text", PROMPT)
    press(page, "#compare")
    page.locator("#cards button").last.click()
    expect(page.locator("#text")).to_be_in_viewport(ratio=0.9)


def test_too_many_continuations_mark_their_field(page):
    choose(page, num_samples=9)
    set_text_setting(page, "Seed", "1")
    press(page, "#compare")
    expect(page.locator("#message")).to_contain_text("up to 8")
    expect(page.locator("#setting-num_samples")).to_have_class("setting blamed")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("кот, рыж*;пёс", ["кот", "рыж*", "пёс"]),
        ("\"кот\", «рыжий кот»\n“well, then” 'a'", ["кот", "рыжий кот", "well, then", "a"]),
        ("don't, it's\n,\n\"", ["don't", "it's", ",", '"']),
        ('"cat" "dog",', ["cat", "dog"]),
    ],
)
def test_banned_words_are_understood_with_commas_and_quotes(typed, meant):
    assert list(controls.settings_from({"ban": typed}).ban) == meant
