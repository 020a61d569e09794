"""Drafts on the page: two tabs, a server that is away, and what earlier releases left."""

import json

import pytest

from app.ui import drafts, storage
from tests import user_files
from tests.page.steps import (
    STORY,
    choose,
    download_by,
    expect,
    has_text,
    number,
    ready,
    rename,
    saved,
    second_tab,
    stall_after,
    stored,
    type_at,
    write_story,
)
from tests.serving import in_process, in_thread, until
from tests.support import PROMPT, RUGPT2

pytestmark = pytest.mark.browser


def left_behind(page):
    """A second tab, which does not learn of the first one's changes by itself."""
    other = second_tab(page)
    other.route("**/ui/status*", lambda route: route.abort())
    expect(other.locator("#model-badge .none")).to_be_visible()
    return other


def write(page, text):
    page.fill("#text", text)
    saved(page)


def test_a_reload_keeps_the_name_and_the_settings_of_an_empty_draft_and_the_last_words(page):
    page.get_by_label("Careful").check()
    page.reload()
    expect(number(ready(page), "temperature")).to_have_value("0.6")
    name = "Маяк, или Повесть о рыжем коте"
    rename(page, name)
    page.fill("#text", "typed a moment before the reload")
    page.reload()
    has_text(ready(page), "typed a moment before the reload")
    expect(page.locator("#draft-name")).to_have_value(name)
    needed, shown = page.locator("#draft-name").evaluate("f => [f.scrollWidth, f.clientWidth]")
    assert needed <= shown
    write(page, "")
    rename(page, "Пусто")
    until(lambda: page.wait_for_timeout(50) or stored() == {"Пусто": ""})


def test_a_tab_that_is_behind_can_neither_rename_nor_delete_nor_write_over(page):
    write(page, "Once")
    other = left_behind(page)
    for text, act in (
        ("Once upon", lambda: rename(other, "B")),
        ("Once more", other.locator("#delete").click),
    ):
        write(page, text)
        act()
        expect(other.locator("#message")).to_contain_text("Another tab has changed")
        has_text(other, text)
        assert stored() == {"Untitled": text}
    write(page, "Once here")
    write(other, "Once there")
    expect(other.locator("#message")).to_contain_text("yours is now Untitled (2)")
    assert stored() == {"Untitled": "Once here", "Untitled (2)": "Once there"}


def test_an_idle_tab_follows_the_others_text_name_and_deletion(page):
    write(page, "Once")
    other = second_tab(page)
    write(page, "Once more")
    rename(page, "Tale")
    has_text(other, "Once more")
    expect(other.locator("#draft-list option")).to_have_text(["Tale"])
    page.click("#delete")
    expect(other.locator("#saved")).to_have_text("Deleted in another tab")
    page.locator("#message").get_by_text("Restore").click()
    has_text(page, "Once more")
    saved(other)


def test_names_that_are_taken(page, tmp_path):
    (file := tmp_path / "Война (1941).txt").write_text("one", encoding="utf-8")
    for name in ("Война (1941)", "Война (1941) (2)"):
        page.set_input_files("#text-file", file)
        expect(page.locator("#draft-name")).to_have_value(name)
        saved(page)
    expect(page.locator("#message")).to_contain_text("so this one is Война (1941) (2)")
    rename(page, "Война (1941)")
    expect(page.locator("#message")).to_contain_text("Choose another name")
    expect(page.locator("#draft-name")).to_have_value("Война (1941) (2)")


def test_all_that_was_done_without_a_server_arrives_once_when_it_returns(visit):
    with in_thread() as first:
        page = visit(first.url)
        write(page, "first")
    page.fill("#text", "first, and more")
    rename(page, "Renamed")
    expect(page.locator("#saved")).to_have_text("Kept in this browser only")
    page.click("#new")
    page.fill("#text", "second")
    expect(page.locator("#save-fault")).to_contain_text("waiting to be saved: Renamed")
    with in_thread(port=first.port):
        saved(page)
        expect(page.locator("#save-fault")).to_be_hidden()
        assert stored() == {"Renamed": "first, and more", "Untitled": "second"}
        assert page.evaluate("localStorage.length") == 0


def test_text_survives_a_killed_server(visit):
    with in_process(*RUGPT2, "--port", 0) as first:
        page = visit(first.url)
        write_story(page)
        saved(page)
    page.fill("#text", f"{STORY}, typed with no server")
    expect(page.locator("#saved")).to_have_text("Kept in this browser only")
    page.goto("about:blank")
    with in_process(*RUGPT2, "--port", first.port):
        expect(visit(first.url, balanced=False).locator("#text")).to_have_value(STORY)
        page.goto(first.url)
        expect(page.locator("#text")).to_have_value(f"{STORY}, typed with no server")


def test_what_format_1_left_on_the_server_and_in_the_browser_opens(page):
    def file_of(name, text, **settings):
        return json.dumps(
            {
                "format": 1,
                "name": name,
                "text": text,
                "settings": settings,
                "revision": 7,
                "writer": "1",
                "sequence": 1,
            }
        )

    saved(page)
    (folder := storage.home() / "drafts/deleted").mkdir()
    (folder / "Old-0123456789-1798190000000000000.json").write_text(
        file_of("Old", "deleted", greedy=True, top_p=0.5), "ascii"
    )
    (folder.parent / "Маяк-f3e35c5f23.json").write_text(file_of("Маяк", "жил"), "ascii")
    unsent = {
        "name": "Маяк",
        "revision": 7,
        "writer": "2",
        "sequence": 1,
        "stored": True,
        "text": "жил кот",
        "settings": {},
    }
    page.evaluate("record => localStorage['solotron.unsent.1.2'] = record", json.dumps(unsent))
    page.get_by_text("Deleted drafts").click()
    page.get_by_role("button", name="Restore").click()
    has_text(page, "deleted")
    expect(number(page, "temperature")).to_have_value("0")
    expect(number(page, "top_p")).to_have_value("0.5")
    assert stored() == {"Untitled": "", "Old": "deleted", "Маяк": "жил кот"}


def test_a_damaged_draft_and_a_text_past_the_limit_are_called_what_they_are(visit, monkeypatch):
    monkeypatch.setattr(drafts, "MAX_CHARACTERS", 100)
    (storage.home() / "drafts").mkdir(parents=True)
    (storage.home() / "drafts/torn.json").write_bytes(b'{"format": 1, "name": "To')
    with in_thread() as running:
        page = visit(running.url)
        page.select_option("#draft-list", label="torn.json (cannot be read)")
        expect(page.locator("#message")).to_contain_text("torn.json is damaged")
        page.fill("#text", "a" * 101)
        expect(page.locator("#saved")).to_have_text("Not saved")
        expect(page.locator("#save-fault")).to_contain_text("100 characters at most")
        page.click("#new")
        has_text(page, "a" * 101)
        write(page, "a" * 100)
        expect(page.locator("#save-fault")).to_be_hidden()


def test_a_browser_that_cannot_keep_the_text_does_not_claim_to(page):
    saved(page)
    page.route("**/ui/draft", lambda route: route.abort())
    page.evaluate(
        "for (let size = 2 ** 23; size; size >>= 1) try { localStorage[size] = 'x'.repeat(size) } catch {}"
    )
    page.fill("#text", "words")
    expect(page.locator("#saved")).to_have_text("Not saved")
    expect(page.locator("#save-fault")).to_contain_text("download the text")


def test_a_file_names_its_encoding_and_the_arrows_step_through_drafts(page, tmp_path):
    choose(page, max_new_tokens=1)
    write(page, "the first draft")
    raw = f"{PROMPT}\r\nжил кот".encode("cp1251")
    (tmp_path / "Повесть.txt").write_bytes(raw)
    page.set_input_files("#text-file", tmp_path / "Повесть.txt")
    notice = page.locator("#file-notice")
    expect(notice).to_contain_text("read as cp1251")
    type_at(page, 0, "!")
    page.evaluate("document.dispatchEvent(new Event('modelchange'))")
    for encoding in ("koi8-r", "cp1251"):
        notice.locator("select").select_option(encoding)
        has_text(page, raw.decode(encoding).replace("\r", ""))
    notice.get_by_text("Dismiss").click()
    expect(notice).to_be_hidden()
    assert download_by(page, "#download") == f"{PROMPT}\nжил кот".encode()

    page.click("#new")
    write(page, "the third")
    expect(page.locator("#draft-list option")).to_have_text(["Untitled (2)", "Повесть", "Untitled"])
    page.focus("#draft-list")
    for key, text in (
        ("ArrowDown", f"{PROMPT}\nжил кот"),
        ("ArrowDown", "the first draft"),
        ("Home", "the third"),
    ):
        page.keyboard.press(key)
        has_text(page, text)


def test_a_book_opens_as_its_text_and_a_cut_one_leaves_the_draft_alone(page, tmp_path):
    book = user_files.zipped(user_files.epub_files())
    page.set_input_files("#text-file", user_files.saved(tmp_path, "Маяк.epub", book))
    has_text(page, user_files.BOOK)
    page.set_input_files("#text-file", user_files.saved(tmp_path, "cut.epub", book[:-99]))
    expect(page.locator("#message")).to_contain_text("cut.epub is cut short")
    has_text(page, user_files.BOOK)


def test_choosing_another_encoding_stops_a_continuation(page, tmp_path, monkeypatch):
    raw = f"{PROMPT} жил кот".encode("cp1251")
    page.set_input_files("#text-file", user_files.saved(tmp_path, "a.txt", raw))
    has_text(page, raw.decode("cp1251"))
    stall_after(monkeypatch, 1)
    page.click("#generate")
    expect(page.locator("#text")).not_to_have_value(raw.decode("cp1251"))
    page.locator("#file-notice select").select_option("koi8-r")
    expect(page.locator("#generate")).to_be_enabled()
    has_text(page, raw.decode("koi8-r"))


def test_a_name_that_is_not_confirmed_is_not_called_saved_and_is_not_lost(page):
    write(page, "Once")
    page.fill("#draft-name", "Tale")
    expect(page.locator("#saved")).to_have_text("Press Enter to save the name")
    page.reload()
    expect(ready(page).locator("#draft-name")).to_have_value("Tale")
    saved(page)
    assert stored() == {"Tale": "Once"}


def test_only_the_tab_whose_text_became_a_copy_is_told(page):
    write(page, "Once")
    other = left_behind(page)
    other.route("**/ui/draft", lambda route: route.abort())
    other.fill("#text", "Once there")
    write(page, "Once here")
    until(lambda: page.wait_for_timeout(50) or len(stored()) == 2)  # this tab has sent the other's
    page.wait_for_function("localStorage.length === 0")
    expect(page.locator("#message")).to_be_hidden()


def test_text_is_shown_after_a_reload_while_the_folder_is_unusable_and_is_sent_later(page):
    write(page, "Once")
    folder = storage.home() / "drafts"
    folder.rename(aside := folder.with_name("aside"))
    folder.write_bytes(b"")
    page.fill("#text", "Once more")
    expect(page.locator("#saved")).to_have_text("Kept in this browser only")
    for _ in range(2):
        page.reload()
        has_text(ready(page), "Once more")
        expect(page.locator("#save-fault")).to_contain_text("Cannot use")
    page.context.set_offline(True)
    folder.unlink()
    aside.rename(folder)
    page.context.set_offline(False)
    saved(page)
    assert stored() == {"Untitled": "Once more"}


def test_a_wrong_key_and_a_restart_with_another(visit):
    with in_thread(key="first") as first:
        page = visit(first.url, path="/?key=wrong", wait=False)
        expect(page.get_by_text("That key is wrong")).to_be_visible()
        assert "wrong" not in page.url
        page.fill("input", "first")
        page.press("input", "Enter")
        write(ready(page), "before")
        assert "first" not in page.url
    page.fill("#text", "between")
    with in_thread(key="second", port=first.port):
        page.fill("#key", "first")
        page.press("#key", "Enter")
        expect(page.locator("#key-fault")).to_have_text("That key is wrong.")
        page.route("**/ui/key", lambda route: route.abort(), times=1)
        page.fill("#key", "second")
        page.press("#key", "Enter")
        expect(page.locator("#key-fault")).to_have_text("The server does not answer.")
        page.press("#key", "Enter")
        saved(page)
        expect(page.locator("#key-form")).to_be_hidden()
        assert stored() == {"Untitled": "between"}
