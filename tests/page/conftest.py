"""The page in real Chromium. Every test also checks for script errors and outside requests."""

import os
import shutil

import pytest

from app.ui import storage
from tests.page.steps import playwright, ready
from tests.serving import TINY, in_thread
from tests.support import unavailable


@pytest.fixture(scope="module")
def browser():
    """With SOLOTRON_FIREFOX set to its program, Firefox is driven instead, over WebDriver BiDi."""
    if firefox := os.getenv("SOLOTRON_FIREFOX"):
        with playwright.sync_playwright() as driver:
            yield driver.firefox.launch(
                executable_path=shutil.which(firefox), channel="moz-firefox"
            )
        return
    names = (os.getenv("SOLOTRON_CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None) or unavailable("Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def served():
    with in_thread(on_loaded=storage.remember_model) as running:
        yield running


@pytest.fixture
def visit(browser, request):
    contexts, faults = [], []
    shared = "served" in request.fixturenames and request.getfixturevalue("served")

    def open_page(url, balanced=True, path="", wait=True, **options):
        context = browser.new_context(**{"locale": "en-US"} | options)
        contexts.append(context)
        own = (url, "data:", "blob:")
        context.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page = context.new_page()
        page.goto(url + path)
        if wait:
            ready(page)
        if wait and balanced:
            page.locator("input[name=preset]").nth(1).check()
        return page

    yield open_page
    for context in contexts:
        context.close()
    if shared:  # or a late save of a draft would land in the next test's data folder
        shared.settle()
    assert not faults


@pytest.fixture
def page(visit, served):
    yield visit(served.url)
    if served.worker.wanted != TINY:
        served.worker.load(TINY).done.wait()
