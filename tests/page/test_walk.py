"""A seeded random walk over all that a writer does, checked after each step against a plain model.

What the language model wrote is taken from the server's side of the stream, not from the page.
"""

import itertools
import os
import random
import re
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from app.model_choice import ModelChoice
from app.ui import drafts
from app.ui.routes import writing
from tests.page.plain_text import OWN, Text, letters_of, reborn
from tests.page.steps import (
    choose,
    expect,
    has_text,
    paste_over,
    press,
    put_caret,
    ready,
    rename,
    saved,
    second_tab,
    stored,
)
from tests.serving import in_thread, until
from tests.support import DATA

pytestmark = pytest.mark.browser
STEPS = int(os.getenv("SOLOTRON_WALK_STEPS", "60"))
SEED = int(os.getenv("SOLOTRON_WALK_SEED", "1"))
WORDS = (" ", "\n", " ёж", "Ж", " кот, ", "😀", " it's", "\n\nГлава", " день за")
SEEN = """() => {
    const field = document.getElementById("text");
    const marks = [...document.querySelectorAll("#backdrop mark")].map((mark) => mark.textContent);
    return [field.value, [...field.value.slice(0, field.selectionEnd)].length, marks.join("")];
}"""
PICKED_AT = """() => {
    const range = new Range();
    range.setStart(document.getElementById("tokens"), 0);
    range.setEndBefore(document.querySelector(".token.picked"));
    return [...range.toString()].length;
}"""


class Change(NamedTuple):
    before: Text
    after: Text
    typed: bool


class Walk:
    def __init__(self, visit, choice, servers, monkeypatch):
        self.random, self.choice, self.servers = random.Random(SEED), choice, servers
        self.now, self.past, self.future, self.name = Text(), [], [], "Untitled"
        self.written, self.rows, self.hang, self.names = set(), [], None, itertools.count()
        self.write, self.picked, self.up_to_picks = writing._write, "", {""}
        self.aside = {}  # the letters of each branch that has left the text, by its text
        monkeypatch.setattr(writing, "_write", self.overheard)
        self.server = servers.enter_context(in_thread(choice))
        self.page = visit(self.server.url)
        choose(self.page, max_new_tokens=7, temperature=3)

    def overheard(self, loaded, job, asked, say):
        asked.settings["seed"] = self.random.randrange(2**31)
        tokens = itertools.count()
        for event in self.write(loaded, job, asked, say):
            if event and "seeds" in event:
                self.picked = event["picked"]
                self.rows = [self.picked] * len(event["seeds"])
            elif event and "row" in event:
                self.rows[event["row"]] += event["text"]
            yield event
            if event and next(tokens) == self.hang:
                self.hang = "hanging"
                job.cancelled.wait(120)
                return

    def seen(self):
        return self.page.evaluate(SEEN)

    def enabled(self, button):
        return self.page.is_visible(button) and self.page.is_enabled(button)

    def go(self, text, typed=False):
        if text.letters != self.now.letters:
            self.past.append(Change(self.now, text, typed))
            self.now, self.future = text, []

    def with_take(self, start, end, words):
        """A space keeps the words from running into the next one."""
        gap = " " * bool(
            re.fullmatch(
                r"[^\s«“(-][A-Za-zÀ-ÖØ-öø-ɏͰ-ԯ\d«“(]", words[-1:] + self.now.text[end : end + 1]
            )
        )
        return self.now.spliced(start, end, letters_of(words, True) + letters_of(gap, False))

    def put_aside(self, start, end):
        self.aside[self.now.text[start:end]] = self.now.letters[start:end]

    def replaced(self, spans, fits, may_come_back=False):
        """One of the spans has given way to a take that `fits`, or to a branch that was put aside."""
        (text, caret, marked), old = self.seen(), self.now.text
        for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
            new, middle = text[start:caret], text[start : len(text) - len(old) + end]
            results = [self.with_take(start, end, new)] if fits(new, old[start:end]) else []
            if may_come_back and middle in self.aside:
                results.insert(0, self.now.spliced(start, end, reborn(self.aside[middle])))
            for result in results:
                if (result.text, result.marked.replace("\n", "")) == (text, marked) and (
                    text != old or may_come_back
                ):
                    self.written.update([] if middle in self.aside else [new])
                    self.put_aside(start, end)
                    return self.go(result)
        assert text == old

    def check(self):
        text, _, marked = self.seen()
        assert (text, marked) == (self.now.text, self.now.marked.replace("\n", ""))

    def in_utf16(self, *places):
        return [len(self.now.text[:at].encode("utf-16-le")) // 2 for at in places]

    def select(self, start, end):
        put_caret(self.page, *self.in_utf16(start, end))

    def some_place(self):
        length = len(self.now.text)
        return self.random.choice([length, self.random.randint(0, length)])

    def type(self):
        at, words = self.some_place(), self.random.choice(WORDS)
        self.select(at, at)
        self.page.keyboard.insert_text(words)
        self.go(self.now.spliced(at, at, letters_of(words, False)), typed=True)

    def erase(self):
        if end := self.some_place():
            start = max(0, end - self.random.randint(1, 9))
            self.select(start, end)
            self.page.keyboard.press("Backspace")
            self.go(self.now.spliced(start, end), typed=True)

    def paste(self):
        """Over a few letters, and beginning with the same ones."""
        if end := self.some_place():
            start = max(0, end - self.random.randint(1, 9))
            words = self.now.text[start:end][:3] + self.random.choice(WORDS)
            paste_over(self.page, *self.in_utf16(start, end), words)
            self.go(self.now.spliced(start, end, letters_of(words, False)), typed=True)

    def generate(self, stop=False):
        self.select(at := self.some_place(), at)
        if stop:
            self.hang = 3
            self.page.click("#generate")
            until(lambda: self.hang == "hanging" or (self.rows and self.enabled("#generate")))
            # All that was sent arrives first, or the rest of the walk would depend on timing.
            has_text(self.page, self.with_take(at, at, self.rows[0]).text)
            self.page.keyboard.press("Escape")
            expect(self.page.locator("#generate")).to_be_enabled()
            self.hang = None
        else:
            press(self.page, "#generate")
        self.written.add(self.rows[0])
        self.go(self.with_take(at, at, self.rows[0]) if self.rows[0] else self.now)

    def stop(self):
        self.rows = []
        self.generate(stop=True)

    def retry(self):
        if self.enabled("#retry"):
            spans = self.now.replaceable(self.seen()[1], with_heads=False)
            press(self.page, "#retry")
            self.replaced(spans, self.is_retry_of)

    def is_retry_of(self, new, old):
        """Retry keeps the old words up to a picked token, and no others."""
        kept = new.removesuffix(self.rows[0])
        was_picked = any(words.endswith(kept) for words in self.up_to_picks)
        return new.endswith(self.rows[0]) and old.startswith(kept) and was_picked

    def compare(self):
        at = self.seen()[1]
        press(self.page, "#compare")
        self.check()
        self.written.update(offered := list(filter(None, self.rows)))
        if (
            offered and self.now.compared != at
        ):  # The page marks the place, which cuts a run in two.
            after = self.now.spliced(at, at)._replace(compared=at)
            self.past.append(Change(self.now, after, typed=False))
            self.now, self.future = after, []
        if offered and self.random.random() < 0.7:
            number = self.random.randrange(-len(offered), 0)
            self.page.locator("#cards button").nth(
                self.page.locator("#cards button").count() + number
            ).click()
            self.go(self.with_take(at, at, offered[number]))

    def step(self, button=None):
        if self.enabled(button := button or self.random.choice(["#earlier", "#later"])):
            spans = self.now.replaceable(self.seen()[1], with_heads=True)
            self.page.click(button)
            self.replaced(
                spans, lambda new, old: new and any(new in known for known in self.written), True
            )

    def there_and_back(self):
        """From anywhere in the model's words, the next continuation and then the previous one."""
        if places := [at for at, letter in enumerate(self.now.letters) if letter.run != OWN]:
            self.select(at := 1 + self.random.choice(places), at)
            self.page.wait_for_selector("#token-view:not([inert])", state="attached")
            before = self.now
            if self.page.is_visible("#takes") and "–" not in self.page.inner_text("#takes"):
                self.step("#later")
                self.check()
                self.step("#earlier")
                assert (self.now.text, self.now.marked) == (before.text, before.marked)

    def pick(self):
        self.page.wait_for_selector("#token-view:not([inert])", state="attached")
        if count := self.page.locator(".token").count():
            self.page.locator(".token").nth(self.random.randrange(count)).dispatch_event("click")
            at = self.page.evaluate(PICKED_AT)
            start, end = self.now.run_start(at), self.now.branch_end(at)
            press(self.page, f"#alternatives button:has(b) >> nth={self.random.randrange(6)}")
            if self.rows[0]:
                self.up_to_picks.add(self.now.text[start:at] + self.picked)
                self.written.add(new := self.now.text[start:at] + self.rows[0])
                self.put_aside(start, end)
                self.go(self.with_take(start, end, new))

    def undo(self):
        """Typing without a pause is one step."""
        assert self.enabled("#undo") == bool(self.past)
        if self.past:
            self.page.click("#undo")
            first = last = self.past.pop()
            while first.typed and first.before.text != self.seen()[0] and self.past[-1].typed:
                first = self.past.pop()
            self.now = first.before
            self.future.append(Change(first.before, last.after, typed=False))

    def redo(self):
        if self.future:
            self.page.click("#redo")
            self.past.append(self.future.pop())
            self.now = self.past[-1].after

    def rename(self):
        self.name = f"Война ({1941 + next(self.names)})"
        rename(self.page, self.name)

    def other_tab(self):
        """It takes over. The first one follows it, and is closed."""
        self.check_stored()
        first, self.page = self.page, second_tab(self.page)
        self.past, self.future = [], []
        self.check()
        self.rename()
        self.type()
        expect(first.locator("#text")).to_have_value(self.now.text)
        first.close()

    def restart(self):
        self.servers.close()
        self.type()
        self.rename()
        self.server = self.servers.enter_context(in_thread(self.choice, port=self.server.port))
        self.check_stored()
        ready(self.page)

    def check_stored(self):
        saved(self.page)
        assert stored() == {self.name: self.now.text}
        places = drafts.shelf.load(drafts.shelf.listed()[0].id).places
        takes = [take["text"] for place in places.values() for take in place]
        lost = [text for text in self.written if text and not any(text in take for take in takes)]
        assert not lost


@pytest.mark.parametrize("name", ["rugpt3", "rugpt2-fp16"], ids=["byte-level", "YouTokenToMe"])
def test_no_word_is_lost_or_changed(visit, monkeypatch, name):
    with ExitStack() as servers:
        walk = Walk(visit, ModelChoice(str(DATA / name), None, 4, "cpu"), servers, monkeypatch)
        usual = "type type erase paste generate generate stop retry compare step there_and_back pick pick undo undo redo rename"
        steps = [*(usual.split() * STEPS)[:STEPS], *["other_tab", "restart"] * (STEPS // 50)]
        walk.random.shuffle(steps)
        for number, step in enumerate(["type", "generate", *steps]):
            print(number, step, ascii(walk.now.text[-20:]))
            getattr(walk, step)()
            walk.check()
        walk.check_stored()
