"""The Model and Batch tabs, and what all tabs share."""

import json
import re
import shutil
import threading

import pandas
import pytest

from app.model_choice import ModelChoice
from app.ui import batches, storage
from model.loading import assemble
from tests.page.steps import (
    STORY,
    choose,
    expect,
    on_tab,
    saved,
    write_story,
)
from tests.serving import TINY, in_thread
from tests.support import DATA, PROMPT, expected

pytestmark = pytest.mark.browser


def load(page, path):
    on_tab(page, "Model").get_by_label("Path or hub id").fill(str(path))
    page.click("#load")


def run_batch(page, path):
    on_tab(page, "Batch").set_input_files("#prompt-file", path)
    expect(page.locator("#preview table")).to_be_visible()
    page.click("#run")
    return page.locator(".batch", has_text=path.name)


def downloaded(card, kind):
    with card.page.expect_download() as download:
        card.get_by_role("link", name=kind).click()
    return download.value.path()


def hang_after(monkeypatch, samples):
    """A batch gets so far, and then no further until it is stopped."""

    def hanging(run, loaded, job, endings=batches.Run._endings):
        for update in endings(run, loaded, job):
            yield update
            if update and update.index == samples - 1:
                while not job.cancelled.wait(0.01):
                    yield None
                return

    monkeypatch.setattr(batches.Run, "_endings", hanging)


def test_a_tab_that_is_first_opened_while_the_server_is_away_works(page, tmp_path):
    page.context.set_offline(True)
    for name in ("Batch", "Model"):
        on_tab(page, name)
    page.context.set_offline(False)
    expect(page.get_by_label("Path or hub id")).to_have_value(TINY.model)
    (tmp_path / "one.txt").write_text(PROMPT, encoding="utf-8")
    on_tab(page, "Batch").set_input_files("#prompt-file", tmp_path / "one.txt")
    expect(page.locator("#preview td")).to_have_text([PROMPT])


def test_the_train_tab_recovers_if_it_was_opened_while_the_server_was_away(page):
    page.context.set_offline(True)
    expect(on_tab(page, "Train").locator("#training-message")).to_contain_text("does not answer")
    on_tab(page, "Write").fill("#text", "Written meanwhile")
    page.context.set_offline(False)
    saved(page)
    expect(on_tab(page, "Train").locator("#training-controls")).to_contain_text("will appear")
    expect(page.locator("#training-saved")).to_contain_text("Untitled")
    expect(page.locator("#training-message")).to_be_hidden()


def test_a_tab_takes_no_input_before_it_is_ready_for_it(page):
    held = []
    page.route("**/ui/model?*", lambda route: held.append(route))
    with page.expect_request("**/ui/model?*"):
        page.get_by_role("tab", name="Model").click()
    field = page.locator("#model-name")
    field.focus()
    page.keyboard.type("early")
    assert field.input_value() == ""
    page.unroute_all()  # which lets the held ones go
    expect(field).to_have_value(TINY.model)
    on_tab(page, "Model").get_by_label("Path or hub id").fill("in time")
    expect(field).to_have_value("in time")


def test_the_backend_is_chosen_on_the_model_tab(page):
    for backend, shown in (("torch", "weights, torch"), ("auto", "weights, CPU kernels")):
        on_tab(page, "Model").get_by_label("Backend").select_option(backend)
        page.click("#load")
        expect(page.locator("#model-status dl")).to_contain_text(shown)
        assert write_story(on_tab(page, "Write")) == STORY


def test_a_failed_load_leaves_the_old_model_and_heads_belong_to_one_model(page, tmp_path):
    heads = on_tab(page, "Model").get_by_label("Attention heads")
    expect(heads).to_have_value("4")
    page.select_option("[name=precision]", "int8")
    page.get_by_label("Tokenizer").fill(str(DATA / "rugpt2-fp16/vocab.bpe"))
    page.click("#load")
    expect(page.locator("#model-status dl")).to_contain_text(
        re.compile("int8 weights.*Stored asfp16")
    )
    page.select_option("[name=precision]", "auto")

    (tmp_path / "model.pt").write_bytes(b"<!DOCTYPE html><html>Sign in</html>")
    load(page, tmp_path / "model.pt")
    expect(page.locator("#model-progress .failure")).to_contain_text("model.pt")
    assert write_story(on_tab(page, "Write")) == STORY
    on_tab(page, "Model").get_by_label("Tokenizer").fill("")
    heads.fill("")
    for name, layout in (("rwkv4", "RWKV"), ("lightconv", "fairseq")):
        load(page, f'"{DATA / name}"')
        expect(page.locator("#model-status dl")).to_contain_text(layout)
        expect(page.locator("#known-models")).to_contain_text(name)
        case = expected(name)["prompts"][0]
        assert case["greedy_text"][:5].strip() in write_story(on_tab(page, "Write"), case["text"])
    assert storage.recent_models()[0] == ModelChoice(str(DATA / "lightconv"), device="cpu")

    on_tab(page, "Model").get_by_role("button", name="rugpt2-fp16").click()
    page.click("h1")
    expect(heads).to_have_value("4")
    expect(page.get_by_label("Path or hub id")).to_have_value(TINY.model)
    expect(page.locator("#model-badge")).to_contain_text("lightconv")


def test_correcting_a_models_path_keeps_the_rest_of_the_form(page):
    on_tab(page, "Model").get_by_label("Tokenizer").fill(tokenizer := str(DATA / "rugpt2-mp2"))
    load(page, DATA / "rugpt2-mp3")
    expect(page.locator("#model-progress .failure")).to_contain_text("rugpt2-mp3")
    load(page, DATA / "rugpt2-mp2")
    expect(page.locator("#model-badge .ready")).to_contain_text("rugpt2-mp2")
    assert storage.recent_models()[0] == ModelChoice(tokenizer, tokenizer, 4, "cpu")


def test_numbers_in_a_message_have_russians_separators(visit, served, tmp_path):
    (file := tmp_path / "cut.gguf").write_bytes(
        (DATA / "gguf/llama-spm-q4_k_m/model.gguf").read_bytes()[:300_000]
    )
    page = on_tab(visit(served.url, locale="ru-RU"), "Модель")
    page.fill("#model-name", str(file))
    page.click("#load")
    expect(page.locator("#model-progress")).to_contain_text(re.compile(r"300\s000 байт"))
    served.worker.load(TINY).done.wait()


def test_browsing_for_a_model_and_cancelling_its_load(page, served, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(assemble, "prepare", lambda *choice: release.wait(120))
    expect(on_tab(page, "Model").get_by_label("Path or hub id")).to_have_value(TINY.model)
    page.get_by_role("button", name="Browse…").first.click()
    for name in ("Up", "rwkv4", "rwkv-0.pth"):
        page.locator("#folders").get_by_role("button", name=name).click()
    expect(page.get_by_label("Path or hub id")).to_have_value(str(DATA / "rwkv4/rwkv-0.pth"))
    expect(page.get_by_label("Attention heads")).to_have_value("4")
    expect(page.locator("#model-carried")).to_contain_text(f"were given for {TINY.model}")
    page.get_by_text("Clear them").click()
    expect(page.get_by_label("Attention heads")).to_have_value("")
    expect(page.locator("#model-carried")).to_be_empty()
    page.click("#load")
    page.click("#cancel-load")
    expect(page.locator("#model-progress")).to_have_text("The load was cancelled.")
    assert write_story(on_tab(page, "Write")) == STORY
    release.set()
    monkeypatch.undo()


def test_errors_of_every_tab_are_in_russian_and_name_their_fields(visit, served, tmp_path):
    page = on_tab(visit(served.url, locale="ru-RU"), "Модель")
    expect(page.get_by_label("Головы внимания")).to_have_value("4")
    page.get_by_label("Головы внимания").fill("7")
    page.click("#load")
    expect(page.locator("#model-progress")).to_contain_text("Укажите в поле «Головы внимания»")
    assert not re.search("[a-z]", page.inner_text("#model-progress"))
    (tmp_path / "а.csv").write_text("а,б\n1,2\n", encoding="utf-8")
    on_tab(page, "Пакет").set_input_files("#prompt-file", tmp_path / "а.csv")
    expect(page.locator("#preview .failure")).to_contain_text("в поле «Столбец с текстами»")
    on_tab(page, "Обучение").get_by_role("button", name="Начать обучение").click()
    expect(page.get_by_text("Сначала выберите тексты")).to_be_visible()
    served.worker.load(TINY).done.wait()


def test_a_stopped_batch_counts_truly_and_goes_on_after_a_restart(visit, tmp_path, monkeypatch):
    (first_file := tmp_path / "six.txt").write_bytes((f"{PROMPT}\r\n\r\n" * 6).encode("utf-16"))
    (second_file := tmp_path / "four.txt").write_text("кот\n" * 4, encoding="utf-8")
    with monkeypatch.context() as patch, in_thread() as first:
        hang_after(patch, 3)
        page = visit(first.url)
        choose(page, max_new_tokens=9, temperature=0.01)
        six = run_batch(page, first_file)
        expect(six).to_contain_text("Running, 3 of 6")
        six.get_by_text("Stop the batch").click()
        expect(six).to_contain_text("Stopped, 3 of 6")

        four = run_batch(page, second_file)
        expect(four).to_contain_text("Running, 3 of 4")
        load(page, DATA / "rwkv4")
        expect(page.locator("#model-message")).to_contain_text("stops the batch")
        assert first.worker.wanted == TINY
        page.get_by_label("Attention heads").fill("")
        with page.expect_request(lambda request: request.url.endswith("/ui/model")) as sent:
            page.get_by_text("Stop it and load").click()
        assert sent.value.post_data_json["num_attention_heads"] == ""
        on_tab(page, "Batch")
        expect(four).to_contain_text(re.compile("Stopped, 3 of 4.*rugpt2-fp16.*model was changed"))

    with in_thread(ModelChoice(str(DATA / "rwkv4")), port=first.port):
        page.reload()
        on_tab(page, "Batch")
        six.get_by_text("Load its model and resume").click()
        expect(six).to_contain_text("Finished, 6 of 6")
        samples = map(json.loads, downloaded(six, "jsonl").read_bytes().splitlines())
        assert [sample["prompt"] + sample["text"] for sample in samples] == [STORY] * 6
        assert len(pandas.read_csv(downloaded(four, "csv"))) == 3


def test_a_batch_shows_what_steers_it_and_its_buttons_work(page, tmp_path):
    (file := tmp_path / "two.txt").write_text(f"{PROMPT}\nкот\n", encoding="utf-8")
    choose(page, max_new_tokens=3)
    page.get_by_label("Memory").fill("кот " * 40)
    on_tab(page, "Batch").set_input_files("#prompt-file", file)
    expect(page.locator("#batch-steering")).to_contain_text("every sample with: Memory")
    expect(page.locator("#preview table")).to_be_visible()
    page.dblclick("#run")
    failed = page.locator(".batch", has_text="Failed")
    expect(failed).to_contain_text("Shorten it")
    expect(page.locator(".batch")).to_have_count(1)
    expect(page.locator("#batch-message")).to_be_hidden()
    expect(failed.get_by_text("Resume the batch")).to_have_count(0)

    on_tab(page, "Write").get_by_label("Memory").fill("Утром кот")
    on_tab(page, "Batch").get_by_text("Run anew").click()
    finished = page.locator(".batch", has_text="Finished, 2 of 2")
    expect(finished).to_contain_text(re.compile("Length: 3 .*Memory: Утром кот"))
    table = pandas.read_csv(downloaded(finished, "csv"))
    assert table[["row", "memory"]].to_numpy().tolist() == [[1, "Утром кот"], [2, "Утром кот"]]
    assert downloaded(finished, "txt").read_text("utf-8").startswith("memory: Утром кот\n")

    failed.get_by_text("Delete").click()
    page.locator("#batch-message").get_by_text("Erase").click()
    expect(page.locator(".batch")).to_have_count(1)
    assert len({path.stem for path in (storage.home() / "batches").iterdir()}) == 1


def test_a_batch_goes_on_with_its_model_in_a_new_place(visit, tmp_path, monkeypatch):
    (file := tmp_path / "four.txt").write_text("кот\n" * 4, encoding="utf-8")
    old = shutil.copytree(DATA / "rwkv4", tmp_path / "old")
    with in_thread(ModelChoice(str(old))) as running:
        page = visit(running.url)
        with monkeypatch.context() as patch:
            hang_after(patch, 2)
            card = run_batch(page, file)
            expect(card).to_contain_text("Running, 2 of 4")
            card.get_by_text("Stop the batch").click()
            expect(card).to_contain_text("Stopped")
        running.worker.load(TINY).done.wait()
        new = old.rename(tmp_path / "new")
        expect(card).to_contain_text("no longer at that path")
        running.worker.load(ModelChoice(str(new))).done.wait()
        card.get_by_role("button", name="Resume the batch").click()
        expect(card).to_contain_text("Finished, 4 of 4")


def test_a_table_is_previewed_before_it_runs(page, tmp_path):
    choose(page, max_new_tokens=9, temperature=0.01)
    table = pandas.DataFrame({"id": ["<b>a"], "Начало": [PROMPT]})
    table.to_csv(tmp_path / "a.csv", index=False, encoding="cp1251")
    table.to_excel(tmp_path / "a.xlsx", index=False)
    for name, said in (("a.csv", "read as cp1251"), ("a.xlsx", "a.xlsx")):
        on_tab(page, "Batch").set_input_files("#prompt-file", tmp_path / name)
        expect(page.locator("#preview")).to_contain_text(f"{name} has no column")
        expect(page.locator("#preview")).to_contain_text(said)
        page.locator("#preview").get_by_role("combobox", name="Prompt column").select_option(
            "Начало"
        )
        expect(page.locator("#preview td")).to_have_text([PROMPT, "<b>a"])
    page.click("#run")
    expect(page.locator(".batch")).to_contain_text("Finished, 1 of 1")
    for kind, read in (("xlsx", pandas.read_excel), ("csv", pandas.read_csv)):
        [row] = read(downloaded(page.locator(".batch"), kind)).to_dict("records")
        assert (row["row"], row["id"], row["prompt"] + row["text"]) == (1, "<b>a", STORY)
