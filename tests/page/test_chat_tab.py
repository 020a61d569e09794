"""The Chat tab."""

import json

import pytest

from app.model_choice import ModelChoice
from app.ui import chats
from app.ui.routes import chat as chat_route
from app.ui.russian import RUSSIAN
from tests.chatting import chat_model, said, scripted
from tests.page.steps import PHONE, expect, on_tab, ready, second_tab
from tests.serving import TINY, in_thread, until

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)> **b**"


@pytest.fixture(scope="module")
def choice(tmp_path_factory):
    folder = chat_model(tmp_path_factory.mktemp("chat"), "last answer thinks", n_positions=400)
    return ModelChoice(str(folder), device="cpu")


@pytest.fixture(scope="module")
def served(choice):
    with in_thread(choice) as running:
        yield running


@pytest.fixture
def page(visit, served):
    return on_tab(visit(served.url, balanced=False), "Chat")


@pytest.fixture
def answer(served, monkeypatch):
    """Sets what the model writes from now on."""

    def set_to(text):
        patch.undo()
        scripted(patch, served.worker.model, text)

    with monkeypatch.context() as patch:
        yield set_to


def press(page, button):
    """Returns the messages that were sent."""
    with page.expect_response("**/ui/reply") as response:
        page.click(button)
    expect(page.locator("#chat-send")).to_be_enabled()
    return response.value.request.post_data_json["messages"]


def send(page, text):
    page.fill("#question", text)
    return press(page, "#chat-send")


def shows(page, *texts):
    expect(page.locator("#turns .turn > .prose")).to_have_text(list(texts))


def stored(page):
    expect(page.locator("#chat-saved")).to_have_text("Saved")
    return {entry.name: chats.shelf.load(entry.id).messages for entry in chats.shelf.listed()}


def edit(page, place, text):
    turn = page.locator("#turns .turn").nth(place)
    turn.get_by_role("button", name="Edit").click()
    turn.locator("textarea").fill(text)
    return f"#turns .turn >> nth={place} >> .stack button >> nth=0"


@pytest.mark.parametrize("language", ["en", "ru"])
@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desk", "phone"])
def test_a_talk_in_each_language_and_on_a_phone(visit, served, answer, language, screen):
    say = RUSSIAN.get if language == "ru" else str
    page = on_tab(visit(served.url, balanced=False, locale=language, **screen), say("Chat"))
    page.get_by_label(say("System message")).fill("Be brief")
    answer(f"<think>hm</think>{MARKUP}" + "w" * 90)
    page.get_by_label(say("Your message")).fill("кот?")
    page.keyboard.press("Enter")
    shows(page, "кот?", MARKUP + "w" * 90)
    expect(page.get_by_text("hm", exact=True)).to_be_hidden()
    page.locator("#turns").get_by_text(say("Reasoning")).last.click()
    expect(page.get_by_text("hm", exact=True)).to_be_visible()
    assert not page.locator("#turns img").count()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("#turns").evaluate("list => list.scrollWidth <= list.clientWidth")
    expect(page.locator("#chat-saved")).to_have_text(say("Saved"))
    page.fill("#question", "half typed")
    page.reload()
    on_tab(ready(page), say("Chat"))
    shows(page, "кот?", MARKUP + "w" * 90)
    expect(page.locator("#system")).to_have_value("Be brief")
    expect(page.locator("#question")).to_have_value("half typed")


def test_retry_continue_and_undo(page, answer):
    answer("one")
    assert send(page, "a") == said("a")
    answer("two")
    assert press(page, "#chat-retry") == said("a")
    answer(" more")
    assert press(page, "#chat-continue") == said("a", "two")
    shows(page, "a", "two more")
    for text in ("two", "one"):
        page.click("#chat-undo")
        shows(page, "a", text)
    assert stored(page) == {"a": said("a", "one")}


def test_editing_an_answer_keeps_the_rest_and_editing_a_question_keeps_a_copy(page, answer):
    answer("one")
    send(page, "a")
    save = edit(page, 1, "better")
    send(page, "b")  # the open edit outlasts this
    page.click(save)
    shows(page, "a", "better", "b", "one")
    answer("anew")
    assert press(page, edit(page, 0, "c")) == said("c")
    shows(page, "c", "anew")
    until(lambda: len(chats.shelf.listed()) == 2)
    assert stored(page) == {"a": said("a", "better", "b", "one"), "a (2)": said("c", "anew")}


def test_stop_keeps_what_has_come_and_a_failure_keeps_the_question(page, answer, monkeypatch):
    def stalling(loaded, job, *rest, reply=chat_route._reply):
        for event in reply(loaded, job, *rest):
            yield event
            if event and event.get("text") == "x":
                job.cancelled.wait(120)
                return

    monkeypatch.setattr(chat_route, "_reply", stalling)
    answer("xyz")
    page.fill("#question", "a")
    page.click("#chat-send")
    shows(page, "a", "x")
    page.keyboard.press("Escape")
    expect(page.locator("#chat-continue")).to_be_enabled()
    page.locator("#chat-setting-json_schema textarea").fill("{")
    send(page, "b")
    expect(page.locator("#chat-message")).to_contain_text("“JSON schema” cannot be used")
    assert stored(page) == {"a": said("a", "x", "b")}


def test_a_chat_waits_in_the_browser_while_the_server_is_away(page, answer):
    answer("one")
    send(page, "a")
    stored(page)
    page.context.route("**/ui/chat", lambda route: route.abort())
    send(page, "b")
    expect(page.locator("#chat-saved")).to_have_text("Kept in this browser only")
    other = second_tab(page)
    page.close()
    other.context.unroute("**/ui/chat")
    on_tab(other, "Chat")
    shows(other, "a", "one", "b", "one")
    assert stored(other) == {"a": said("a", "one", "b", "one")}


def test_download_delete_restore_and_train(page, answer, served, choice):
    answer("the fog")
    send(page, "a")
    with page.expect_download() as download:
        page.click("#chat-download")
    assert json.loads(download.value.path().read_bytes()) == {"messages": said("a", "the fog")}
    page.click("#chat-delete")
    shows(page)
    page.locator("#chat-message button").click()
    shows(page, "a", "the fog")

    for question in "bcdefghij":  # enough to train on
        send(page, question)
    expect(page.locator("#chat-saved")).to_have_text("Saved")
    on_tab(page, "Train").select_option("#training-saved", label="a (chat)")
    expect(page.locator("#training-sources")).to_contain_text("chat")
    page.get_by_role("button", name="Start training").click()
    page.get_by_role("button", name="Chat with the result").click()
    expect(page.locator("#turns")).to_be_visible()
    expect(page.locator("#model-badge .ready")).to_contain_text("training")
    served.worker.load(choice).done.wait()


def test_each_tab_points_to_the_other_for_the_wrong_kind_of_model(page, answer, served, choice):
    answer("")
    expect(page.locator("#chat-base-model")).to_be_hidden()
    on_tab(page, "Write").fill("#text", "Why?")
    page.click("#generate")
    expect(page.locator("#message")).to_contain_text("Chat tab")
    served.worker.load(TINY).done.wait()
    expect(on_tab(page, "Chat").locator("#chat-base-model")).to_be_visible()
    served.worker.load(choice).done.wait()
