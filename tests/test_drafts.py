import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.ui import drafts, storage
from app.ui.drafts import Draft
from app.ui.shelf import Behind
from model import ModelError


def only_file():
    [path] = (storage.home() / "drafts").glob("*.json")
    return path


def texts():
    return {entry.name: drafts.shelf.load(entry.id).text for entry in drafts.shelf.listed()}


@given(st.text(st.characters(exclude_categories=[])))
def test_any_text_comes_back(text):
    text = json.loads(json.dumps(text))  # as a browser sends it
    saved = drafts.shelf.save(
        Draft(name="any", text=text, places={"": [{"text": text}]}, writer="tab")
    )
    assert drafts.shelf.load(saved.id) == saved and saved.text == text
    drafts.shelf.delete(saved.id, saved.revision)


@pytest.mark.windows
def test_names_and_ids_that_windows_would_confuse_stay_apart_and_inside_the_folder():
    names = ["Story", "story", "story.", "CON", "../up", "a\\b:c", "я" * 200]
    for name in names:
        drafts.shelf.save(Draft(id=name, name=name, text=name, writer="tab"))
    assert texts() == {name: name for name in names}
    assert [path.name for path in storage.home().iterdir()] == ["drafts"]


@pytest.mark.windows
def test_two_tabs_on_one_draft_both_keep_their_text():
    opened = drafts.shelf.save(Draft(name="Война (1941)", text="Once", writer="first"))
    for sequence in (1, 3, 3, 2):  # one arrives twice, and one late
        for tab in ("left", "right"):
            changes = {"text": f"{tab} {sequence}", "writer": tab, "sequence": sequence}
            drafts.shelf.save(opened.model_copy(update=changes))
    assert texts() == {"Война (1941)": "left 3", "Война (1941) (2)": "right 3"}


@pytest.mark.parametrize("name", ["memory", "temperature"])
def test_two_tabs_that_change_only_a_setting_both_keep_it(name):
    opened = drafts.shelf.save(Draft(name="Story", text="Once", writer="first"))
    for tab in ("left", "right"):
        drafts.shelf.save(opened.model_copy(update={"settings": {name: tab}, "writer": tab}))
    kept = {
        entry.name: drafts.shelf.load(entry.id).settings[name] for entry in drafts.shelf.listed()
    }
    assert kept == {"Story": "left", "Story (2)": "right"}


@pytest.mark.windows
def test_rename_delete_and_restore_check_the_revision_and_keep_the_identity():
    old = drafts.shelf.save(Draft(name="Story", text="Once", writer="tab"))
    new = drafts.shelf.save(old.model_copy(update={"text": "Once more", "sequence": 1}))
    for step in (lambda *seen: drafts.shelf.rename(*seen, "Tale"), drafts.shelf.delete):
        with pytest.raises(Behind):
            step(old.id, old.revision)
    drafts.shelf.rename(new.id, new.revision, "Tale")
    last = drafts.shelf.save(new.model_copy(update={"text": "precious", "sequence": 2}))
    assert texts() == {"Tale": "precious"}

    deleted = drafts.shelf.delete(last.id, last.revision)
    drafts.shelf.save(Draft(name="Tale", text="another", writer="tab"))
    with pytest.raises(Behind):
        drafts.shelf.restore(deleted, old.revision)
    assert drafts.shelf.restore(deleted, last.revision).id == old.id and not drafts.shelf.deleted()
    assert texts() == {"Tale": "another", "Tale (2)": "precious"}


def test_a_save_that_is_cut_short_leaves_the_old_text_and_nothing_else(monkeypatch):
    def full(descriptor):
        os.ftruncate(descriptor, 5)
        raise OSError(28, "No space left on device")

    drafts.shelf.save(Draft(name="Story", text="old", writer="tab"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelError, match="Download the text"):
        drafts.shelf.save(Draft(name="Story", text="new", writer="tab", sequence=1))
    assert texts() == {"Story": "old"} and not list(storage.home().rglob("*.new"))


@pytest.mark.parametrize(("content", "message"), [(b"{", "damaged"), (b'{"format": 4}', "newer")])
def test_a_draft_that_cannot_be_read_is_listed_and_never_written_over(content, message):
    saved = drafts.shelf.save(Draft(name="Story", text="old", writer="tab"))
    (path := only_file()).write_bytes(content)
    assert [entry.unreadable for entry in drafts.shelf.listed()] == [True]
    with pytest.raises(ModelError, match=message):
        drafts.shelf.load(saved.id)
    assert drafts.shelf.save(saved.model_copy(update={"sequence": 1})).id != saved.id
    assert path.read_bytes() == content
