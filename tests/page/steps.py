"""What a writer does on the page."""

import itertools
import os

import pytest

from app.ui import drafts
from app.ui.routes import writing
from tests.support import PROMPT

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)
STORY = f"{PROMPT} жил рыжий кот. Утром кот считал лодки"  # nine greedy tokens
PASTE = "(field, text) => (field.value = text, field.dispatchEvent(new Event('input')))"
PHONE = {"viewport": {"width": 360, "height": 640}}


def ready(page):
    page.wait_for_selector("#editor-pane:not([inert])", state="attached")
    expect(page.locator("#model-badge .ready")).to_be_visible()
    return page


def second_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    return ready(other)


def on_tab(page, name):
    """Waits until it takes input: Playwright would fill an inert field, which no user can."""
    tab = page.get_by_role("tab", name=name)
    tab.click()
    expect(tab).to_have_attribute("aria-selected", "true")
    page.wait_for_selector("[role=tabpanel]:visible [id$=-pane]:not([inert])", state="attached")
    return page


def number(page, name):
    return page.locator(f"#setting-{name} input[type=number]")


def choose(page, **values):
    for name, value in values.items():
        number(page, name).clear()  # in Firefox, Playwright would append to a number
        number(page, name).fill(str(value))


def press(page, button):
    with page.expect_response("**/ui/write"):
        page.click(button)
    expect(page.locator("#generate")).to_be_enabled()
    return page.input_value("#text")


def write_story(page, prompt=PROMPT):
    choose(page, max_new_tokens=9, temperature=0.01)
    page.fill("#text", prompt)
    return press(page, "#generate")


def saved(page):
    expect(page.locator("#saved")).to_have_text("Saved")


def has_text(page, text):
    expect(page.locator("#text")).to_have_value(text)


def put_caret(page, at, to=None):
    page.locator("#text").evaluate(
        "(field, [at, to]) => (field.focus(), field.setSelectionRange(at, to ?? at))", [at, to]
    )


def type_at(page, at, text):
    put_caret(page, at)
    page.keyboard.insert_text(text)


def paste_over(page, start, end, text):
    """Through the real clipboard."""
    page.evaluate(
        """text => addEventListener("copy", (event) => {
            event.clipboardData.setData("text/plain", text);
            event.preventDefault();
        }, { once: true })""",
        text,
    )
    put_caret(page, start, end)
    page.keyboard.press("Control+c")
    page.keyboard.press("Control+v")


def download_by(page, button):
    """Returns the file's bytes. Playwright is not told of Firefox's downloads."""
    if not os.getenv("SOLOTRON_FIREFOX"):
        with page.expect_download() as download:
            page.click(button)
        return download.value.path().read_bytes()
    page.evaluate(
        "() => { const make = URL.createObjectURL; URL.createObjectURL = (blob) => make((window.offered = blob)) }"
    )
    page.evaluate("() => { HTMLAnchorElement.prototype.click = () => {} }")
    page.click(button)
    return page.evaluate("offered.text()").encode()


def set_text_setting(page, label, value):
    page.locator("#settings details").evaluate("details => details.open = true")
    page.get_by_label(label).fill(value)


def take_another(page, piece):
    """The likeliest token other than `piece`. Returns the text."""
    page.locator(".token", has_text=piece).first.click()
    return press(page, "#alternatives button:not(.current):has(b) >> nth=0")


def rename(page, name):
    page.fill("#draft-name", name)
    page.press("#draft-name", "Enter")


def stored():
    """Each draft's text, by its name."""
    return {entry.name: drafts.shelf.load(entry.id).text for entry in drafts.shelf.listed()}


def stall_after(monkeypatch, tokens):
    """Every continuation hangs after so many tokens, until it is stopped."""

    def stalling(loaded, job, *rest, write=writing._write):
        counts = itertools.count()
        for event in write(loaded, job, *rest):
            yield event
            if event and next(counts) == tokens:
                job.cancelled.wait(120)
                return

    monkeypatch.setattr(writing, "_write", stalling)
