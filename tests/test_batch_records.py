"""The page's batches on disk: a crash, going on, and what earlier releases left."""

import json

import pytest

from app.batches.prompts import Prompts
from app.model_choice import ModelChoice
from app.ui import storage
from app.ui.batch_records import Batch
from app.ui.batches import Batches
from app.worker import Worker
from model import ModelError, Settings
from tests.serving import TINY, until
from tests.support import edit_json
from tests.tuning import tiny_gpt2

RESULT_1 = """{"prompt": "кот", "text": " жил", "prompt_ids": [1], "ids": [2],
 "finish_reason": "length", "seed": 3, "tokens_per_second": 4.0, "version": 1}"""


@pytest.fixture(scope="module")
def worker():
    running = Worker()
    running.load(TINY).done.wait()
    yield running
    running.close()


def summary(batches):
    until(lambda: not batches.running)
    return [(one["file"], one["state"], one["finished"], one["total"]) for one in batches.listed()]


@pytest.mark.windows
@pytest.mark.parametrize("beams", [1, 2])
def test_after_a_crash_it_goes_on_to_the_same_results(worker, beams):
    settings = Settings(max_new_tokens=6, temperature=3, num_samples=2, num_beams=beams)
    first = Batches(worker)
    batch = first.start("a.txt", Prompts(["кот", "лодки", "кот", "свет"]), settings, [])
    assert summary(first) == [("a.txt", "finished", 8, 8)]
    whole, lines = batch.export("csv"), batch.results.read_bytes().splitlines(keepends=True)
    batch.results.write_bytes(b"".join([lines[5], *lines[:2], lines[2][:30]]))
    edit_json(batch.results.with_suffix(".json"), state="running")

    second = Batches(worker)
    assert summary(second) == [("a.txt", "interrupted", 3, 8)]
    with batch.lock():  # another server has it
        assert summary(second)[0][1] == "running"
    second.resume(batch.id)
    assert summary(second) == [("a.txt", "finished", 8, 8)] and batch.export("csv") == whole


def test_results_without_a_record_and_a_damaged_record_are_listed(worker):
    (folder := storage.home() / "batches").mkdir(parents=True)
    line = json.dumps(json.loads(RESULT_1)) + "\n"
    for name in ("2026-01-01-101010-ab12", "2026-01-02-101010-ab12"):
        (folder / f"{name}.jsonl").write_text(line, encoding="ascii")
    (folder / f"{name}.json").write_bytes(b"{")
    batches = Batches(worker)
    assert summary(batches) == [("", "unknown", 1, None)] * 2
    assert [batch.export("txt").decode() for batch in Batch.all()] == ["кот жил\n"] * 2
    with pytest.raises(ModelError, match="damaged"):
        batches.resume(name)


@pytest.mark.parametrize("recorded", [True, False], ids=["with a digest", "as released"])
def test_it_does_not_go_on_with_another_model_at_the_same_path(recorded, tmp_path):
    worker, choice = Worker(), ModelChoice(str(tiny_gpt2(tmp_path / "model")), None, None, "cpu")
    try:
        worker.load(choice).done.wait()
        batches = Batches(worker)
        batch = batches.start("a.txt", Prompts(["a", "b"]), Settings(max_new_tokens=20), [])
        assert summary(batches) == [("a.txt", "finished", 2, 2)]
        batch.results.write_bytes(batch.results.read_bytes().splitlines(keepends=True)[0])
        digest = batch.about().model_digest if recorded else ""
        edit_json(batch.results.with_suffix(".json"), state="stopped", model_digest=digest)
        for scale, state, finished in ((0.5, "failed", 1), (0.1, "finished", 2)):
            tiny_gpt2(tmp_path / "model", initializer_range=scale)
            worker.load(choice).done.wait()
            batches.resume(batch.id)
            assert summary(batches) == [("a.txt", state, finished, 2)]
            assert ("model has changed" in batch.about().error) == (state == "failed")
    finally:
        worker.close()
