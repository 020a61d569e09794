import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.ui import drafts, storage
from app.ui.drafts import Draft
from app.worker import ModelChoice
from model import ModelError

# As format 1 was first written. These must open in every later release.
DRAFT_1 = """{"format": 1, "name": "Маяк", "text": "жил кот\\n", "settings": {"temperature": 0.6},
 "revision": 1798190000000, "writer": "1-2-3", "sequence": 4}"""
RECENT_1 = """{"format": 1, "models": [{"model": "a/b", "tokenizer": null,
 "num_attention_heads": 16, "device": "cpu", "precision": "int8"}]}"""


def only_file():
    [path] = (storage.home() / "drafts").glob("*.json")
    return path


def test_files_of_format_1_open():
    (storage.home() / "drafts").mkdir(parents=True)
    (storage.home() / "drafts/Маяк-f3e35c5f23.json").write_text(DRAFT_1, encoding="utf-8")
    (storage.home() / "recent.json").write_text(RECENT_1, encoding="utf-8")
    draft = drafts.load(*drafts.names())
    assert (draft.text, draft.settings) == ("жил кот\n", {"temperature": 0.6})
    assert storage.recent_models() == [ModelChoice("a/b", None, 16, "cpu", "int8")]


@given(st.text(st.characters(exclude_categories=[])))
def test_any_text_comes_back(text):
    text = json.loads(json.dumps(text))  # as a browser sends it
    saved = drafts.save(Draft(name="any", text=text, writer="tab"))
    assert drafts.load(saved.name).text == text
    drafts.discard(saved.name)


@pytest.mark.windows
def test_names_that_windows_would_confuse_stay_apart_and_inside_the_folder():
    names = ["Story", "story", "story.", "CON", "../up", "a\\b:c", "я" * 200]
    for name in names:
        drafts.save(Draft(name=name, text=name, writer="tab"))
    assert sorted(drafts.names()) == sorted(names)
    assert [drafts.load(name).text for name in names] == names
    assert [path.name for path in storage.home().iterdir()] == ["drafts"]


@pytest.mark.windows
def test_two_tabs_on_one_draft_both_keep_their_text():
    opened = drafts.save(Draft(name="Story", text="Once", writer="first")).revision
    for sequence in (1, 3, 2):  # the last arrives late
        for tab in ("left", "right"):
            drafts.save(
                Draft(
                    name="Story",
                    text=f"{tab} {sequence}",
                    revision=opened,
                    writer=tab,
                    sequence=sequence,
                )
            )
    texts = {name: drafts.load(name).text for name in drafts.names()}
    assert texts == {"Story": "left 3", "Story (2)": "right 3"}


def test_a_save_that_is_cut_short_leaves_the_old_text(monkeypatch):
    def full(descriptor):
        os.ftruncate(descriptor, 5)
        raise OSError(28, "No space left on device")

    drafts.save(Draft(name="Story", text="old", writer="tab"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelError, match="Download the text"):
        drafts.save(Draft(name="Story", text="new", writer="tab", sequence=1))
    assert drafts.load("Story").text == "old"


@pytest.mark.parametrize(("content", "message"), [(b"{", "damaged"), (b'{"format": 2}', "newer")])
def test_a_draft_that_cannot_be_read_is_never_written_over(content, message):
    drafts.save(Draft(name="Story", text="old", writer="tab"))
    (path := only_file()).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        drafts.load("Story")
    assert (
        drafts.save(Draft(name="Story", text="new", writer="tab", sequence=1)).name == "Story (2)"
    )
    assert path.read_bytes() == content


def test_a_deleted_draft_can_be_fetched_back():
    drafts.save(Draft(name="Story", text="precious"))
    drafts.discard("Story")
    [kept] = (storage.home() / "drafts/deleted").iterdir()
    assert not drafts.names() and b"precious" in kept.read_bytes()
