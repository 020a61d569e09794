"""The Write tab's text, its continuations and its settings."""

import json
import re

import pytest

from app.model_choice import ModelChoice
from app.ui import controls
from app.ui.routes import writing
from app.ui.translations import RUSSIAN
from tests.page.steps import (
    PASTE,
    PHONE,
    STORY,
    choose,
    expect,
    has_text,
    number,
    press,
    put_caret,
    ready,
    rename,
    saved,
    set_text_setting,
    stall_after,
    stored,
    take_another,
    type_at,
    write_story,
)
from tests.serving import in_thread, until
from tests.support import DATA, PROMPT

pytestmark = pytest.mark.browser
BYTE_LEVEL = ModelChoice(str(DATA / "rugpt3"), None, 4, "cpu")


def cards(page):
    return page.locator("#cards .prose").all_text_contents()


def marked(page):
    return page.locator("#backdrop mark").all_text_contents()


def test_write_undo_redo_and_retry(page):
    assert write_story(page) == STORY
    expect(page.locator("#usage")).to_have_text("12 of 64 tokens")
    expect(page.locator("#outcome")).to_contain_text(re.compile(r"Reached the length.*seed \d+"))
    page.click("#undo")
    expect(page.locator("#text")).to_have_value(PROMPT)
    page.click("#redo")
    expect(page.locator("#text")).to_have_value(STORY)
    choose(page, temperature=1.99, max_new_tokens=3)
    again = press(page, "#retry")
    assert again.startswith(PROMPT) and len(PROMPT) < len(again) < len(STORY)
    page.press("#text", "Control+z")
    expect(page.locator("#text")).to_have_value(STORY)


def test_text_streams_and_escape_stops_it(page, served, monkeypatch):
    stall_after(monkeypatch, 3)
    choose(page, temperature=0.01)
    page.fill("#text", PROMPT)
    page.press("#text", "Control+Enter")
    expect(page.locator("#text")).to_have_value(f"{PROMPT} жил рыжий кот")
    expect(page.locator("#generate")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(page.locator("#outcome")).to_contain_text("Stopped")
    expect(page.locator("#text")).to_have_value(f"{PROMPT} жил рыжий кот")
    until(lambda: not served.worker._open, 60)


def test_every_continuation_of_a_place_stays_within_reach(page, rugpt2):
    choose(page, max_new_tokens=12, temperature=1.99)
    page.fill("#text", PROMPT)
    assert press(page, "#compare") == PROMPT
    offered, card = cards(page), page.locator("#cards .card").nth(2)
    seed = int(re.search(r"seed (\d+)", card.inner_text())[1])
    [alone] = rugpt2.generate(PROMPT, seed=seed, max_new_tokens=12, temperature=1.99)
    assert len(offered) == 3 and offered[2].rstrip() == (PROMPT + alone.text).rstrip()

    for change in (lambda: type_at(page, len(PROMPT), "!"), card.get_by_text("Keep").click):
        change()
        expect(page.locator("#cards .card")).to_have_count(0)
        page.click("#undo")
        assert cards(page) == offered
    page.click("#earlier")
    has_text(page, offered[2])
    offered.append(press(page, "#retry"))
    saved(page)
    page.reload()
    expect(ready(page).locator("#takes")).to_have_text("4 / 4")
    for text in offered:
        page.click("#later")
        has_text(page, text)
    page.click("#takes")
    assert cards(page) == offered
    assert take_another(page, "") not in offered  # the tokens were saved too


def test_retry_differs_with_a_fixed_seed_and_with_none_of_chance(page):
    set_text_setting(page, "Seed", "5")
    choose(page, max_new_tokens=6, temperature=0.01)
    page.fill("#text", PROMPT)
    press(page, "#compare")
    page.locator("#cards button").first.click()
    texts = [page.input_value("#text"), press(page, "#retry")]
    page.get_by_label("Greedy").check()
    texts += [press(page, "#retry"), press(page, "#retry")]
    assert len(set(texts)) == 4 and all(len(text) > len(PROMPT) for text in texts)
    page.click("#undo")
    has_text(page, texts[2])


def test_text_before_a_token_survives_an_edit_a_stop_string_and_another_model(page, served):
    write_story(page)
    set_text_setting(page, "Stop strings", ".")
    before = f"{PROMPT} жил рыжий кот. Утром кот"
    assert take_another(page, "считал").startswith(before)
    page.click("#undo")
    type_at(page, len(PROMPT), " ёж")
    before = before.replace(PROMPT, f"{PROMPT} ёж")
    assert take_another(page, "считал").startswith(before)
    page.click("#undo")

    served.worker.load(BYTE_LEVEL).done.wait()
    page.reload()
    ready(page).locator(".token", has_text="считал").click()
    other = page.locator("#alternatives button:not(.current) b").first.text_content()
    text = press(page, "#alternatives button:not(.current):has(b) >> nth=0")
    assert text.startswith(before + other.replace("␣", " ")) and "\ufffd" not in text


def test_short_runs_add_up_to_one_long_one(page, rugpt2):
    page.get_by_label("Greedy").check()
    choose(page, max_new_tokens=5)
    page.fill("#text", PROMPT)
    *_, text = [press(page, "#generate") for _ in range(5)]
    assert text == PROMPT + rugpt2.generate(PROMPT, greedy=True, max_new_tokens=25)[0].text


def test_a_stop_string_at_the_start_is_passed_and_nothing_is_no_step(page):
    set_text_setting(page, "Stop strings", ".")
    choose(page, max_new_tokens=6, temperature=0)
    page.fill("#text", f"{PROMPT} жил рыжий кот")
    assert press(page, "#generate") == STORY
    choose(page, max_new_tokens=0)
    assert press(page, "#generate") == STORY
    page.click("#undo")
    has_text(page, f"{PROMPT} жил рыжий кот")


def test_writing_at_the_caret_and_whose_words_are_whose(page):
    page.fill("#text", f"{PROMPT}\nКонец.")
    choose(page, max_new_tokens=3, temperature=0)
    put_caret(page, len(PROMPT))
    expect(page.locator("#in-the-middle")).to_be_visible()
    assert press(page, "#generate") == f"{PROMPT} жил рыжий кот\nКонец."
    type_at(page, len(f"{PROMPT} жил"), " да был")
    assert marked(page) == [" жил", " рыжий кот"]
    page.click("#to-the-end")
    expect(page.locator("#retry")).to_be_disabled()
    assert press(page, "#generate").startswith(f"{PROMPT} жил да был рыжий кот\nКонец.")


def test_undo_keeps_the_caret_with_the_edit_and_works_straight_after_generate(page):
    lines = "\n".join(f"Строка {number}" for number in range(40))
    page.fill("#text", lines)
    type_at(page, 6, "!!")
    for keys, caret in (("Control+z", 6), ("Control+y", 8)):
        put_caret(page, len(lines))
        page.keyboard.press(keys)
        place = page.locator("#text").evaluate("field => [field.selectionEnd, field.scrollTop]")
        assert place == [caret, 0]
    write_story(page)
    page.keyboard.press("Control+z")
    has_text(page, PROMPT)


def test_tokens_by_keyboard(page):
    write_story(page)
    page.wait_for_selector("#token-view:not([inert]) .token")
    page.focus("#token-view summary")
    for key in ("Tab", "End", "ArrowLeft", "Enter", "Tab"):
        page.keyboard.press(key)
    expect(page.locator(".token.picked")).to_have_text("считал")
    with page.expect_response("**/ui/write"):
        page.keyboard.press("Enter")
    expect(page.locator("#takes")).to_have_text("2 / 2")


def test_a_long_text_is_shown_and_sent_in_part_and_kept_whole(page, monkeypatch):
    sizes = []
    checked = writing.checked
    monkeypatch.setattr(
        writing,
        "checked",
        lambda form, body: sizes.append(len(json.dumps(body))) or checked(form, body),
    )
    long = "".join(f"Chapter {number}. {'Long words. ' * 50}\n" for number in range(3500))
    choose(page, max_new_tokens=3, temperature=0)
    page.locator("#text").evaluate(PASTE, long)
    expect(page.locator("#usage")).to_contain_text("the rest has slid out")
    part = press(page, "#generate")
    assert len(part) < 20_000 and len(long) > 2_000_000 > 500 * max(sizes)
    written = "".join(marked(page))

    page.click("#part-earlier")  # the caret goes to where the part began
    at = len(long + written) - len(part)
    page.focus("#text")
    page.keyboard.insert_text("Middle. ")
    page.keyboard.press("Control+Home")
    page.keyboard.insert_text("First. ")
    whole = f"First. {long[:at]}Middle. {long[at:]}{written}"
    saved(page)
    assert written and stored() == {"Untitled": whole}
    page.keyboard.press("Control+a")
    selected = page.locator("#text").evaluate("field => field.selectionEnd - field.selectionStart")
    assert selected == len(whole)


def test_a_part_never_begins_inside_a_character(page):
    long = "🐈" * 50_000 + "!"
    page.locator("#text").evaluate(PASTE, long)
    page.click("#part-earlier")
    page.focus("#text")
    page.keyboard.insert_text("-")
    saved(page)
    assert stored()["Untitled"].split("-") == ["🐈" * 42_501, "🐈" * 7499 + "!"]


def test_markup_stays_text_and_the_users_text_is_never_altered(page):
    prompt = '  <script>window.hit=1</script><img src=x onerror="hit=1">\n\n**кот** ![a](b) 😀  '
    assert write_story(page, prompt).startswith(prompt)
    expect(page.locator("#tokens")).to_contain_text(prompt)
    press(page, "#compare")
    rename(page, "<img src=x onerror=hit=1>")
    expect(page.locator("#draft-list option").last).to_have_text("<img src=x onerror=hit=1>")
    page.click("#delete")
    expect(page.locator("#deleted-list")).to_contain_text("<script>")
    assert page.evaluate("window.hit") is None
    assert page.locator(".editor").locator("img, script, strong").count() == 0


def test_what_has_slid_out_is_shown(page):
    page.fill("#text", "кот " * 70)
    expect(page.locator("#usage")).to_have_text("54 of 64 tokens · 16 slid out")
    assert page.locator("#tokens .slid").text_content().split() == ["кот"] * 16


def test_settings_follow_their_controls_and_a_fault_names_its_field(page):
    expect(page.get_by_label("Balanced")).to_be_checked()
    page.locator("#setting-temperature input[type=range]").fill("1.5")
    expect(number(page, "temperature")).to_have_value("1.5")
    expect(page.get_by_label("Balanced")).not_to_be_checked()
    page.get_by_text("All settings").click()
    page.get_by_label("Stop strings").fill("лодки\nУтром")
    assert write_story(page) == f"{PROMPT} жил рыжий кот. "
    choose(page, top_p=7)
    press(page, "#generate")
    expect(page.locator("#message")).to_have_text(
        "“Top-p” cannot be 7. It must be less than or equal to 1."
    )
    choose(page, top_p=1)
    expect(page.locator("#message")).to_be_hidden()


def test_temperature_applies_after_the_greedy_preset(page):
    page.get_by_label("Greedy").check()
    expect(number(page, "temperature")).to_have_value("0")
    choose(page, max_new_tokens=20, temperature=50)
    page.fill("#text", PROMPT)
    assert not press(page, "#generate").startswith(STORY)


def test_new_drafts_are_stories_with_their_own_memory_and_bans(visit, served, rugpt2):
    page = visit(served.url, balanced=False)
    expect(page.get_by_label("Story")).to_be_checked()
    page.get_by_label("Memory").fill("Утром кот считал лодки.")
    page.get_by_label("Banned words").fill("рыж*\nчаек")
    set_text_setting(page, "Seed", "5")
    page.fill("#text", PROMPT)
    chosen = {"memory": "Утром кот считал лодки.", "ban": ["рыж*", "чаек"], "max_new_tokens": 64}
    [sample] = rugpt2.generate(PROMPT, preset="story", seed=5, **chosen)
    assert press(page, "#generate") == PROMPT + sample.text
    page.click("#new")
    expect(page.get_by_label("Memory")).to_have_value("")
    page.select_option("#draft-list", index=1)
    expect(page.get_by_label("Banned words")).to_have_value("рыж*\nчаек")


def test_a_server_that_goes_away_is_not_called_a_stop(visit, monkeypatch):
    stall_after(monkeypatch, 3)
    with in_thread() as first:
        page = visit(first.url)
        page.fill("#text", PROMPT)
        page.click("#generate")
        expect(page.locator("#backdrop mark")).to_be_attached()
    expect(page.locator("#outcome")).to_contain_text("Interrupted")
    expect(page.locator("#message")).to_contain_text("does not answer")
    with in_thread(port=first.port):
        expect(page.locator("#message")).to_be_hidden()


def test_a_russian_phone(visit, served):
    page = visit(served.url, locale="ru-RU", **PHONE)
    assert write_story(page) == STORY
    expect(page.locator("#generate")).to_contain_text("Продолжить")
    page.locator("#compare").evaluate("button => button.scrollIntoView(false)")
    press(page, "#compare")
    expect(page.locator("#cards .card").first).to_be_in_viewport(ratio=0.5)
    page.locator("#settings").get_by_text(RUSSIAN["All settings"]).click()
    for name in controls.SHOWN:
        expect(page.locator(f"#setting-{name}")).to_contain_text(re.compile("[а-я]"))
    choose(page, min_new_tokens=20)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#message")).to_contain_text("«Наименьшая длина» больше, чем «Длина» (9)")
    expect(page.locator("#message")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("link", name="English").click()
    expect(page.locator("#generate")).to_contain_text("Generate")
    expect(page.locator("#text")).to_have_value(STORY)


def test_an_idle_page_stops_asking_for_frames(page):
    page.wait_for_function(
        """() => {
            const [id, last] = [requestAnimationFrame(() => {}), window.lastFrame];
            window.lastFrame = id;
            return id - last === 1;
        }""",
        polling=1000,
        timeout=60_000,
    )
    assert page.input_value("#text") == "" and press(page, "#generate")
