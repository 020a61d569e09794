"""What commit 1f76f71 stored and offered. Its files in `tests/data` are never to be changed."""

import hashlib
import json
import shutil

import pytest
import torch

import model
from app.model_choice import ModelChoice
from app.ui import drafts, storage
from app.ui.batch_records import Batch
from app.ui.batches import Batches
from app.worker import Worker
from tests.serving import until
from tests.support import DATA, SAVED, assert_close, read_json
from tests.test_hub import NAME, assert_opens, files_of, hub  # noqa: F401
from tests.test_structure import public_surface
from tests.tuning import losses

RELEASE = DATA / "release-1f76f71"
EXPECTED = read_json(RELEASE / "outcomes.json")
STORED_ROOT = b"/srv/writer"  # the folder that the absolute paths in these files begin with


def unpack(name, target, root):
    """Copies a stored folder, and points the absolute paths in it at `root`."""
    shutil.copytree(RELEASE / name, target, dirs_exist_ok=True)
    new_root = json.dumps(root.as_posix())[1:-1].encode()
    for file in target.rglob("*.json*"):
        file.write_bytes(file.read_bytes().replace(STORED_ROOT, new_root))
    return target


def test_every_released_line_of_the_public_surface_is_still_true():
    released = (RELEASE / "public_surface.txt").read_bytes()
    assert hashlib.sha256(released).hexdigest().startswith("7405bcf3700d499c")
    assert set(released.decode().splitlines()) - set(public_surface()) == set()


@pytest.mark.windows
def test_a_draft_opens_whole_and_takes_the_change_that_a_browser_kept():
    [file] = unpack("home", storage.home(), DATA).glob("drafts/*.json")
    stored, draft = read_json(file), drafts.shelf.load(file.stem)
    assert draft.text == EXPECTED["draft_text"] and draft.settings["memory"] == "рыжий кот"
    for part in ("name", "caret", "passages", "places"):
        assert stored[part] and getattr(draft, part) == stored[part]
    assert stored["settings"].items() <= draft.settings.items()

    [unsent] = read_json(RELEASE / "unsent.json").values()
    drafts.shelf.save(drafts.Draft(**json.loads(unsent)))
    [entry] = drafts.shelf.listed()
    assert drafts.shelf.load(entry.id).text == f"Не отправлено. {EXPECTED['draft_text']}"


def test_a_stopped_batch_loads_its_model_and_goes_on_to_the_same_results():
    unpack("home", storage.home(), DATA)
    tiny = ModelChoice(f"{DATA.as_posix()}/rugpt2-fp16", None, 4, "cpu")
    assert storage.recent_models() == [tiny]
    batches = Batches(worker := Worker())
    try:
        [listed] = batches.listed()
        assert (listed["state"], listed["finished"], listed["total"]) == ("stopped", 3, 8)
        batches.resume(listed["id"])
        until(lambda: not batches.running)
    finally:
        worker.close()
    assert Batch.named(listed["id"]).export("csv").decode() == EXPECTED["batch_csv"]


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_stopped_training_run_opens_and_resumes_to_the_same_losses(name, tmp_path):
    for source in ("gpt2", "gpt-neo"):
        unpack(source, tmp_path / source, tmp_path)
    output, wanted = unpack(f"runs/{name}", tmp_path / "run", tmp_path), EXPECTED["runs"][name]
    logits = model.load(output, device="cpu").logits([5, 6, 7])
    assert_close(logits[-1, :8], torch.tensor(wanted["first_logits"]))
    outcome = model.finetune(output=output, resume=True)
    assert losses(output) == pytest.approx(wanted["losses"], abs=1e-4)
    assert outcome.eval_loss == pytest.approx(wanted["eval_loss"], abs=1e-4)


def test_a_stored_list_of_files_spares_the_hub(hub, tmp_path):  # noqa: F811
    hub.repositories[NAME] = {"main": files_of(SAVED / "nanogpt")}
    assert_opens(NAME, "nanogpt")
    [listing] = tmp_path.glob("cache/*/solotron/*.json")
    shutil.copy(RELEASE / "hub-listing.json", listing)
    hub.requests.clear()
    assert_opens(NAME, "nanogpt")
    assert not hub.requests
