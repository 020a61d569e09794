"""World info, the author's note, and the view of what the model sees."""

import json

import pytest

from app.ui.routes import writing
from tests.page.steps import choose, download_by, expect, press, ready, saved
from tests.support import PROMPT
from tests.test_story import SILLYTAVERN

pytestmark = pytest.mark.browser


def parts(page):
    return page.locator("#prompt-parts .quiet")


def add_entry(page, keys, content):
    page.click("#world-add")
    page.keyboard.insert_text(keys)
    page.locator(".world-entry [name=content]").last.fill(content)


def test_entries_are_edited_saved_and_read_only_with_their_keys(page, rugpt2, monkeypatch):
    sent, ask = [], writing.continuing.requests
    monkeypatch.setattr(
        writing.continuing, "requests", lambda *given: sent.append(ask(*given)) or sent[-1]
    )
    page.get_by_text("What the model sees").click()
    page.get_by_label("Memory").fill("Утром")
    page.get_by_label("Author's note").fill("ночью")
    add_entry(page, "лодка, маяк", "рыжий кот")
    add_entry(page, "чайка", "<b>днём")
    page.fill("#text", PROMPT)
    wanted = [
        "Memory · tokens: 1",
        "World info · лодка, маяк · tokens: 2",
        "Author's note · tokens: 1",
        "Text · tokens: 3",
    ]
    expect(parts(page)).to_have_text(wanted)
    choose(page, max_new_tokens=2)
    sent.clear()
    press(page, "#generate")
    assert sent[0][0][0].ids == rugpt2.encode(f"Утром рыжий кот ночью {PROMPT}")

    saved(page)
    page.reload()
    expect(ready(page).locator(".world-entry summary")).to_have_text(["лодка, маяк", "чайка"])
    page.get_by_text("What the model sees").click()
    page.fill("#world-budget", "1")
    expect(page.locator("#prompt-notes")).to_contain_text("token budget: лодка, маяк")
    page.locator(".world-entry summary").first.click()
    page.locator(".world-entry").get_by_text("Delete").click()
    expect(page.locator("#prompt-notes")).to_be_empty()
    page.locator("#setting-world_info").get_by_text("Restore").click()
    expect(page.locator(".world-entry summary")).to_have_text(["чайка", "лодка, маяк"])
    page.click("#new")
    expect(page.locator(".world-entry")).to_have_count(0)


def test_the_view_shows_the_window_of_a_long_text(page):
    page.get_by_text("What the model sees").click()
    page.get_by_label("Memory").fill("Утром")
    page.get_by_label("Author's note").fill("ночью")
    page.fill("#text", "кот " * 70)
    expect(page.locator("#usage")).to_have_text("56 of 64 tokens · 16 slid out")
    counts = [int(text.rpartition(" ")[2]) for text in parts(page).all_text_contents()]
    assert counts == [1, 52, 1, 2]


def test_a_sillytavern_file_comes_back_with_all_its_fields(page, tmp_path):
    (file := tmp_path / "мир.json").write_text(json.dumps(SILLYTAVERN), encoding="utf-16")
    status = page.locator("#setting-world_info")
    for count in (2, 0):
        page.set_input_files("#world-file", file)
        expect(status).to_contain_text(f"Entries added: {count}.")
    expect(status).to_contain_text("not used: sticky")
    entries = json.loads(download_by(page, "#world-export"))["entries"]
    for uid, entry in SILLYTAVERN["entries"].items():
        assert {k: v for k, v in entry.items() if v is not None}.items() <= entries[uid].items()
    file.write_text("{", encoding="utf-8")
    page.set_input_files("#world-file", file)
    expect(status).to_contain_text("it is not JSON")
    expect(page.locator(".world-entry")).to_have_count(2)


def test_a_deleted_entry_cannot_be_restored_into_another_draft(page):
    page.fill("#text", PROMPT)
    add_entry(page, "", "рыжий кот")
    expect(page.locator(".world-entry summary")).to_have_text("рыжий кот")
    page.locator(".world-entry").get_by_text("Delete").click()
    restore = page.locator("#setting-world_info").get_by_text("Restore")
    expect(restore).to_be_visible()
    page.click("#new")
    expect(restore).to_have_count(0)
