"""The dialog that exports a model."""

import threading
from pathlib import Path

import pytest

import model
from app.ui import storage
from model.loading import gguf_export
from tests.page.steps import expect, on_tab
from tests.page.test_train_tab import LINES, add, start
from tests.support import PROMPT
from tests.tuning import text_file

pytestmark = pytest.mark.browser


def exported(page, **fields):
    for name, value in fields.items():
        page.select_option(f"#export-form [name={name}]", value)
    page.click("#export-start")
    return Path(page.locator("#export-path").input_value())


def test_the_loaded_model_is_exported_in_both_formats(page, served):
    on_tab(page, "Model").click("#model-export")
    page.fill("#export-form [name=name]", "../Мой кот?")
    file = exported(page, weights="int8")
    assert file == storage.home() / "exports/Мой-кот/Мой-кот.gguf"
    assert str(file.with_name("Modelfile")) in page.input_value("#export-command")
    expect(page.locator("#export-result")).to_contain_text("кот . Утром")
    assert model.load(file, device="cpu").facts["precision"] == "Q8_0"

    page.select_option("#export-form [name=format]", "folder")
    expect(page.locator("#export-form [name=weights]")).to_have_value("auto")
    page.click("#export-start")
    folder = storage.home() / "exports/Мой-кот-2"
    expect(page.locator("#export-path")).to_have_value(str(folder))
    expect(page.locator("#export-command")).to_have_count(0)
    assert model.load(folder, device="cpu").encode(PROMPT) == served.worker.model.encode(PROMPT)


def test_an_export_shows_progress_outlives_a_reload_and_can_be_cancelled(page, monkeypatch):
    encode, written, go_on = gguf_export.blocks.encoded, [], threading.Event()

    def slowly(*arguments):
        written.append(None)
        assert len(written) < 4 or go_on.wait(30)
        return encode(*arguments)

    monkeypatch.setattr(gguf_export.blocks, "encoded", slowly)
    on_tab(page, "Model").click("#model-export")
    page.click("#export-start")
    expect(page.locator("#export-progress progress")).to_have_attribute("value", "3")
    page.reload()
    on_tab(page, "Model").click("#model-export")
    expect(page.locator("#export-start")).to_be_disabled()
    with page.expect_response("**/export/cancel"):
        page.click("#export-cancel")
    go_on.set()
    expect(page.locator("#export-result")).to_contain_text("cancelled")
    assert not list((storage.home() / "exports").iterdir())


def test_a_runs_result_is_exported_under_its_name(page, tmp_path):
    run = start(add(page, text_file(tmp_path, LINES)))
    page.click("#training-export")
    file = exported(page, weights="fp32")
    ours, theirs = (model.load(one, device="cpu") for one in (run, file))
    ids = ours.encode(PROMPT)
    assert file.name == "text.gguf"
    assert (ours.logits(ids)[:, :300] - theirs.logits(ids)[:, :300]).abs().max() < 1e-3
