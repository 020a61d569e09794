"""What commit aa4310b stored and offered. Its files in `tests/data` are never to be changed."""

import hashlib
import shutil

import pytest

import model
import start
from app.model_choice import ModelChoice
from app.ui import drafts, storage
from tests.support import DATA, RUGPT2, assert_matches_upstream, read_json
from tests.test_cli import records
from tests.test_launcher import pip  # noqa: F401
from tests.test_structure import public_surface

RELEASE = DATA / "release-aa4310b"
TEXTS = {
    "Маяк: глава 1": "На старом маяке жил рыжий кот.\n\n\tОн считал лодки 🙂 ",
    "story": "<b>Once</b> upon\u2028a time \ud83d",
    "Story": "another",
    "Черновик": "удалённый, но нужный",
}


def test_every_released_line_of_the_public_surface_is_still_true():
    released = (RELEASE / "public_surface.txt").read_bytes()
    assert hashlib.sha256(released).hexdigest().startswith("b54fca8a39e5bd96")
    assert set(released.decode().splitlines()) - set(public_surface()) == set()


@pytest.mark.windows
def test_drafts_open_whole_come_back_and_can_be_written_on():
    shutil.copytree(RELEASE / "home", storage.home())
    [deleted] = drafts.shelf.deleted()
    drafts.shelf.restore(deleted.id, deleted.revision)
    opened = [drafts.shelf.load(entry.id) for entry in drafts.shelf.listed()]
    assert {draft.name: draft.text for draft in opened} == TEXTS
    for draft in opened:
        assert draft.settings == {
            "max_new_tokens": 64,
            "temperature": 0.6,
            "top_k": 40,
            "top_p": 0.9,
        }
        drafts.shelf.save(draft.model_copy(update={"text": f"{draft.text}!", "writer": "new"}))
        assert drafts.shelf.load(draft.id).text == f"{draft.text}!"
    assert len(drafts.shelf.listed()) == len(TEXTS)


def test_recent_models_stay_beside_a_new_one():
    shutil.copytree(RELEASE / "home", storage.home())
    storage.remember_model(ModelChoice("a/b"))
    folder = "D:\\Мои модели\\"
    assert storage.recent_models()[1:] == [
        ModelChoice("openai-community/gpt2"),
        ModelChoice(f"{folder}ruGPT2", f"{folder}vocab_50000.bpe", 16, "cuda", "int8"),
    ]


def test_a_converted_model_writes_what_its_source_does():
    assert_matches_upstream(model.load(RELEASE / "converted", device="cpu"), "rugpt2-fp16")


def test_results_can_be_resumed_and_get_the_same_keys_and_values(cli, tmp_path):
    stored = (RELEASE / "results.jsonl").read_text(encoding="utf-8")
    (tmp_path / "a.jsonl").write_text(stored[:-200], encoding="utf-8", newline="")
    files = ("--input-file", RELEASE / "prompts.txt", "--output-file", tmp_path / "a.jsonl")
    flags = ("--num-samples", 2, "--temperature", 2, "--max-new-tokens", 12, "--device", "cpu")
    assert "Keeping 3" in cli("generate", *RUGPT2, *files, *flags, "--resume").err
    now = records((tmp_path / "a.jsonl").read_text(encoding="utf-8"))
    for old, new in zip(records(stored), now, strict=True):
        assert new | old == new | {"tokens_per_second": old["tokens_per_second"]}


def test_the_launcher_keeps_the_chosen_torch_and_updates_the_rest(pip):  # noqa: F811
    start.PYTHON.touch()
    shutil.copy(RELEASE / "solotron.json", start.STAMP)
    start.set_up(False)
    assert pip.calls == [("-e", ".")] and read_json(start.STAMP)["torch"] == "2.13.0 cu126"
