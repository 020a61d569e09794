"""The Train tab."""

import re

import pytest

import model
from app.ui import storage
from app.ui.training import notes, preview
from tests import tuning, user_files
from tests.page.steps import PHONE, STORY, choose, expect, on_tab, press
from tests.serving import TINY, in_thread
from tests.support import DATA, PROMPT, SAVED, edit_json, read_json
from tests.tuning import events, samples_of, sentences, text_file, tune

pytestmark = pytest.mark.browser
LINES = sentences(200, tuning.RUSSIAN)
DROP = """(zone, [name, text]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([text], name));
  zone.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


def add(page, file, tab="Train"):
    on_tab(page, tab).set_input_files("#training-upload", file)
    expect(page.locator("#training-sources")).to_contain_text(file.name)
    return page


def start(page, state="Finished", **fields):
    page.locator("#training-form details").evaluate("details => details.open = true")
    for name, value in ({"epochs": 1} | fields).items():
        page.fill(f"#training-form [name={name}]", str(value))
    return then(page, "#training-start", state)


def then(page, button, state):
    """Clicks a button that starts a job, and returns its run's folder once that is in `state`."""
    with page.expect_response(re.compile("/ui/training/(start|again)$")) as answer:
        page.click(button)
    assert answer.value.ok, answer.value.text()
    run_id = answer.value.json()
    with page.expect_response(f"**/ui/training?id={run_id[:17]}*"):
        pass
    page.wait_for_function(
        "id => document.getElementById('training-runs').value === id", arg=run_id
    )
    expect(page.locator("#training-progress")).to_contain_text(state)
    return notes.find(run_id).folder


def test_a_worse_result_is_called_so_and_can_be_tried_again(page, tmp_path):
    worse = start(add(page, text_file(tmp_path, LINES)), learning_rate=1, epochs=2)
    verdict = page.locator("#training-verdict")
    expect(verdict).to_contain_text(re.compile("worse than its base.*“Learning rate” 0.1"))
    expect(page.locator("#training-run")).not_to_contain_text(re.compile("best one|Write with"))
    again = then(page, "#training-again", "Finished")
    assert again != worse and events(again, "start")[0]["peak_learning_rate"] == 0.1
    page.get_by_label("Remove text.txt").click()
    expect(page.locator("#training-sources b")).to_have_count(0)
    add(page, text_file(tmp_path, LINES[1:])).select_option("#training-runs", worse.name)
    expect(page.locator("#training-name")).to_have_value("text")
    page.click("#training-again")
    expect(page.locator("#training-message")).to_contain_text("have changed")


def test_a_run_that_ends_in_nan_offers_a_lower_rate_and_no_resume(page, tmp_path):
    start(add(page, text_file(tmp_path, LINES)), "Failed", learning_rate="1e12", epochs=20)
    expect(page.locator("#training-messages .failure")).to_contain_text("no longer a number")
    expect(page.locator("#training-messages")).not_to_contain_text("Resume")
    expect(page.locator("#training-again")).to_be_visible()
    expect(page.locator("#training-resume")).to_have_count(0)


def test_one_letter_is_too_little(page, tmp_path):
    add(page, text_file(tmp_path, ["я"]))
    expect(page.locator("#training-preview .failure")).to_contain_text("at least 200")
    run = start(page, "Failed")
    expect(page.locator("#training-messages")).to_contain_text("2,000 words")
    assert not run.exists()


def test_a_finished_run_shows_its_report_and_trains_further(page, tmp_path):
    expect(on_tab(page, "Train").locator("#training-model")).to_contain_text(TINY.model)
    run = start(add(page, text_file(tmp_path, LINES)), learning_rate="0,003")
    expect(page.locator("#training-verdict")).to_contain_text("better than its base")
    expect(page.locator("#training-report dt")).to_have_text(["Learned", "Forgot", "Copied"])
    expect(page.locator("#training-report .pair")).to_have_count(3)
    steps = events(run, "end")[-1]["step"]
    page.fill("#training-more", "2")
    page.click("#training-further")
    expect(page.locator("#training-progress")).to_contain_text(
        f"Step {3 * steps} of {3 * steps} · Finished"
    )
    expect(page.locator("#training-report")).to_contain_text(
        f"{events(run, 'end')[-1]['best_eval_loss']:.3f}"
    )


def test_runs_are_told_apart_renamed_deleted_restored_and_erased(visit, tmp_path):
    with in_thread() as first:
        page = add(visit(first.url), text_file(tmp_path, LINES, "кот.txt", "cp1251"))
        one, two = start(page, learning_rate=0.002), start(page, learning_rate=0.003)
        page.fill("#training-name", "кот")
        page.press("#training-name", "Enter")
        expect(page.locator("#training-message")).to_contain_text("already")
        expect(page.locator("#training-name")).to_have_value("кот (2)")
        page.fill("#training-name", "<b>Faster</b>")
        page.press("#training-name", "Enter")
        expect(page.locator("#training-runs")).to_contain_text("<b>Faster</b>")
    with in_thread() as second:
        page = on_tab(visit(second.url), "Train")
        names = page.locator("#training-runs option")
        expect(names).to_have_text([re.compile("<b>Faster</b> · better"), re.compile("кот · ")])
        page.select_option("#training-runs", index=1)
        expect(page.locator("#training-facts")).to_contain_text(
            re.compile("Sourcesкот.txt.*0.002.*Reading кот.txt as cp1251")
        )
        page.dblclick("#training-delete")
        expect(names).to_have_count(1)
        page.locator("#training-message").get_by_text("Restore").click()
        expect(names).to_have_count(2)
        (one / "mine.txt").write_bytes(b"Not the run's")
        page.click("#training-delete")
        page.get_by_text("Deleted runs").click()
        page.get_by_text("Erase its files…").click()
        page.get_by_role("button", name="Erase", exact=True).click()
        expect(page.get_by_text("Deleted runs")).to_have_count(0)
    assert [file.name for file in one.iterdir()] == ["mine.txt"] and model.load(two).vocab


def test_the_list_of_sources_is_true_and_outlasts_a_restart(visit, tmp_path):
    with in_thread() as first:
        page = visit(first.url)
        page.fill("#text", "<b>Кот</b> видел море.")
        expect(page.locator("#saved")).to_have_text("Saved")
        on_tab(page, "Train").click("#training-start")
        expect(page.locator("#start-message")).to_contain_text("Add a text")
        for name, text in (
            ("a.txt", LINES[:50]),
            ("a.txt", LINES[:50]),
            ("a.txt", LINES[50:99]),
            ("../b:.txt", LINES[99:150]),
        ):
            with page.expect_response("**/sources/preview"):
                page.locator("#training-files").evaluate(DROP, [name, "\n".join(text)])
        page.select_option("#training-saved", index=1)
        page.fill("#training-path", f'"{(gone := text_file(tmp_path, LINES[150:]))}"')
        page.click("#training-add")
        expect(page.locator("#training-preview")).to_contain_text(
            re.compile("Read 5 files.*<b>Кот</b>", re.S)
        )
    gone.unlink()
    with in_thread() as second:
        page = on_tab(visit(second.url), "Train")
        listed = page.locator("#training-sources b")
        expect(listed).to_have_text(["a.txt", "a (2).txt", "_b_.txt", "Untitled", str(gone)])
        expect(page.locator("#training-preview .failure")).to_contain_text("no longer there")
        for name in (gone, "a (2).txt"):
            page.get_by_label(f"Remove {name}").click()
        expect(listed).to_have_count(3)
        assert len(samples_of(start(page)).corpus.ends) == 3
        expect(page.locator("#training")).not_to_contain_text(re.compile("uploads|solotron-\\w{8}"))


def test_both_columns_of_a_table_are_found_or_can_be_chosen(page, tmp_path):
    rows = [f"{n};Где кот {n}?;{line}" for n, line in enumerate(LINES[:30])]
    add(page, text_file(tmp_path, ["№;Вопрос;Ответ", *rows], "known.csv"))
    shown = page.locator("#training-preview")
    expect(shown).to_contain_text(f"User: Где кот 0? Assistant: {LINES[0]}")
    page.get_by_label("Remove known.csv").click()
    add(page, text_file(tmp_path, ["№;Загадка;Отгадка", *rows], "other.csv"))
    for name in ("Отгадка", "Загадка"):
        page.get_by_label(name).check()
    expect(shown).to_contain_text(f"Где кот 0? {LINES[0]}")
    assert read_json(start(page) / "finetune.json")["options"]["text_column"] == [
        "Загадка",
        "Отгадка",
    ]


def test_a_chat_export_offers_its_speakers(page, tmp_path):
    talk = [(("Борис", "Анна К")[n % 2], 60 * n, line) for n, line in enumerate(LINES[:60])]
    add(
        page,
        user_files.saved(
            tmp_path, "result.json", user_files.as_json(user_files.telegram_chat(talk))
        ),
    )
    start(page, "Failed")
    expect(page.locator("#training-messages")).to_contain_text(re.compile("“Speaker”.*Анна К"))
    page.locator("#training-choices").get_by_role("combobox").select_option("Анна К")
    expect(page.locator("#training-preview")).to_contain_text(
        "The model will learn to write like Анна К"
    )
    page.reload()
    expect(on_tab(page, "Train").locator("#training-choices select")).to_have_value("Анна К")
    start(page)
    expect(page.locator("#training-facts")).to_contain_text("SpeakerАнна К")
    expect(page.locator("#training-runs option")).to_have_count(1)


def test_on_a_russian_phone_a_large_file_gets_advice_and_the_report_fits(visit, served, tmp_path):
    page = on_tab(visit(served.url, locale="ru-RU", balanced=False), "Обучение")
    page.set_viewport_size(PHONE["viewport"])
    (large := tmp_path / "большой.txt").write_bytes(b"a " * (17 << 20))
    page.set_input_files("#training-upload", [large, text_file(tmp_path, LINES, "кот.txt")])
    expect(page.locator("#sources-message")).to_contain_text(
        re.compile("большой.txt больше 32 МиБ.*Обзор")
    )
    expect(page.locator("#training-sources b")).to_have_text(["кот.txt"])
    start(page, "Завершено")
    for part in ("#training-verdict", "#training-report dl", "#training-controls"):
        assert not re.search("[a-z]{2}", page.inner_text(part)) and page.inner_text(part)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_double_click_starts_one_run_and_an_early_stop_is_shown(
    page, served, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        preview, "check_is_enough", lambda options: served.worker.training.cancelled.wait(120)
    )
    add(page, text_file(tmp_path, LINES)).dblclick("#training-start")
    expect(page.locator("#training-progress")).to_contain_text("Getting ready")
    page.click("#training-stop")
    expect(page.locator("#training-progress")).to_contain_text("Stopped before training began")
    expect(page.locator("#training .failure")).to_have_count(0)
    expect(page.locator("#training-runs option")).to_have_count(1)


def test_a_run_of_the_command_is_opened_and_never_erased(page, tmp_path):
    data, heard = text_file(tmp_path, sentences(200)), []
    output = tune(
        DATA / "rwkv4",
        tmp_path,
        "typed",
        data,
        max_steps=9,
        eval_every=2,
        on_evaluate=heard.append,
        should_stop=lambda: len(heard) > 1,
    ).output
    on_tab(page, "Train").route(
        "**/ui/folder?*", lambda route: route.continue_(url=f"{route.request.url}{output}")
    )
    page.click("#training-open")
    expect(page.locator("#folder-path")).to_have_text(str(output))
    page.click("#folder-choose")
    expect(page.locator("#training-facts")).to_contain_text(str(data))
    page.click("#training-measure")
    expect(page.locator("#training-report")).to_contain_text("Copied")
    page.click("#training-resume")
    expect(page.locator("#training-progress")).to_contain_text("Step 9 of 9 · Finished")
    page.click("#training-delete")
    page.get_by_text("Deleted runs").click()
    page.get_by_text("Forget it").click()
    expect(page.get_by_text("Deleted runs")).to_have_count(0)
    assert model.load(output).vocab


def test_the_adapters_strength_is_set_on_the_model_tab(page):
    adapter = SAVED / "lora-adapter/tuned"
    on_tab(page, "Model").get_by_label("Path or hub id").fill(str(adapter))
    page.get_by_label("Adapter strength").fill("much")
    page.click("#load")
    expect(page.locator("#model-message")).to_contain_text("“Adapter strength”")
    page.get_by_label("Adapter strength").fill("0,5")
    page.click("#load")
    expect(page.locator("#model-badge .ready")).to_contain_text("strength 0.5")
    assert storage.recent_models()[0].adapter_strength == 0.5


def test_a_stop_a_reload_and_a_restart_without_the_pages_note(visit, tmp_path):
    with in_thread() as first:
        page = add(visit(first.url), text_file(tmp_path, LINES, "мой кот.txt"))
        run = start(page, "Step", epochs=10000)
        expect(page.locator("#training polyline.trained")).to_have_attribute(
            "points", re.compile(" ")
        )
        assert first.http.post("/v1/completions", json={"prompt": "кот"}).status_code == 503
        page.reload()
        expect(on_tab(page, "Train").locator("#training-samples")).to_contain_text(
            "Before training"
        )
        on_tab(page, "Model").click("#load")
        expect(page.locator("#model-message")).to_contain_text("stops the training run")
        page.get_by_text("Stop it and load").click()
        expect(on_tab(page, "Train").locator("#training-progress")).to_contain_text("Stopped")
        expect(page.locator("#model-badge .ready")).to_be_visible()
        assert first.http.post("/v1/completions", json={"prompt": "кот"}).status_code == 200

    notes.forget(notes.find(run.name))  # as a run of an earlier release has none
    steps = events(run, "end")[0]["step"] + 100  # enough to change its text
    edit_json(
        run / "finetune.json",
        options=read_json(run / "finetune.json")["options"] | {"max_steps": steps},
    )
    *earlier, _ = (run / "log.jsonl").read_bytes().splitlines(keepends=True)
    (run / "log.jsonl").write_bytes(b"".join(earlier))  # as if it had crashed
    with in_thread() as second:
        page = on_tab(visit(second.url), "Train")
        expect(page.locator("#training-progress")).to_contain_text("Interrupted")
        expect(page.locator("#training-facts")).to_contain_text("Sourcesмой кот.txt")
        page.click("#training-resume")
        expect(page.locator("#training-progress")).to_contain_text("Finished")
        page.click("#training-write")
        expect(page.locator("#model-badge .ready")).to_contain_text("мой-кот")
        choose(page, max_new_tokens=9, temperature=0)
        page.fill("#text", PROMPT)
        [sample] = model.load(run).generate(
            PROMPT, max_new_tokens=9, top_k=1, no_repeat_ngram_size=6
        )
        assert press(page, "#generate") == PROMPT + sample.text != STORY
