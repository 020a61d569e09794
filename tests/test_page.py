"""The page in real Chromium. Every test also checks for script errors and outside requests."""

import itertools
import json
import os
import re
import shutil

import pandas
import pytest

import model
from app.ui import controls, drafts, routes, storage, translations
from app.ui.translations import RUSSIAN
from tests import tuning
from tests.serving import TINY, in_process, in_thread, until
from tests.support import DATA, PROMPT, RUGPT2, edit_json, expected, read_json, unavailable
from tests.tuning import events, samples_of, sentences, text_file

pytestmark = pytest.mark.browser
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)
STORY = f"{PROMPT} жил рыжий кот. Утром кот считал лодки"  # nine greedy tokens


@pytest.fixture(scope="module")
def browser():
    names = (os.getenv("SOLOTRON_CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None) or unavailable("Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def served():
    with in_thread(on_loaded=storage.remember_model) as running:
        yield running


@pytest.fixture
def visit(browser):
    contexts, faults = [], []

    def open_page(url, balanced=True, **options):
        context = browser.new_context(**{"locale": "en-US"} | options)
        contexts.append(context)
        own = (url, "data:", "blob:")
        context.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page = context.new_page()
        page.goto(url)
        ready(page)
        if balanced:
            page.locator("input[name=preset]").nth(1).check()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(visit, served):
    return visit(served.url)


def ready(page):
    expect(page.locator("#text")).to_be_editable()
    expect(page.locator("#model-badge .ready")).to_be_visible()
    return page


def number(page, name):
    return page.locator(f"#setting-{name} input[type=number]")


def choose(page, **values):
    for name, value in values.items():
        number(page, name).fill(str(value))


def press(page, button):
    with page.expect_response("**/ui/write"):
        page.click(button)
    expect(page.locator("#generate")).to_be_enabled()
    return page.input_value("#text")


def write_story(page, prompt=PROMPT):
    choose(page, max_new_tokens=9, temperature=0.01)
    page.fill("#text", prompt)
    return press(page, "#generate")


def saved(page):
    expect(page.locator("#saved")).to_have_text("Saved")


def test_write_undo_redo_and_retry(page):
    assert write_story(page) == STORY
    expect(page.locator("#usage")).to_have_text("12 of 64 tokens")
    expect(page.locator("#outcome")).to_contain_text(re.compile(r"Reached the length.*seed \d+"))
    page.click("#undo")
    expect(page.locator("#text")).to_have_value(PROMPT)
    page.click("#redo")
    expect(page.locator("#text")).to_have_value(STORY)
    choose(page, temperature=1.99, max_new_tokens=3)
    again = press(page, "#retry")
    assert again.startswith(PROMPT) and len(PROMPT) < len(again) < len(STORY)
    page.press("#text", "Control+z")
    expect(page.locator("#text")).to_have_value(STORY)


def test_text_streams_and_escape_stops_it(page, served, monkeypatch):
    def stalling(loaded, job, *rest, write=routes._write):
        counts = itertools.count()
        for event in write(loaded, job, *rest):
            yield event
            if event and next(counts) == 3:
                job.cancelled.wait(120)

    monkeypatch.setattr(routes, "_write", stalling)
    choose(page, temperature=0.01)
    page.fill("#text", PROMPT)
    page.press("#text", "Control+Enter")
    expect(page.locator("#text")).to_have_value(f"{PROMPT} жил рыжий кот")
    expect(page.locator("#generate")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(page.locator("#outcome")).to_contain_text("Stopped")
    expect(page.locator("#text")).to_have_value(f"{PROMPT} жил рыжий кот")
    until(lambda: not served.worker._open, 60)


def test_keep_one_of_several_continuations(page, rugpt2):
    choose(page, max_new_tokens=12, temperature=1.99)
    page.fill("#text", PROMPT)
    assert press(page, "#compare") == PROMPT
    expect(page.locator(".card")).to_have_count(3)
    card = page.locator(".card").nth(2)
    seed = int(re.search(r"seed (\d+)", card.inner_text())[1])
    card.get_by_role("button", name="Keep").click()
    [alone] = rugpt2.generate(PROMPT, seed=seed, max_new_tokens=12, temperature=1.99)
    expect(page.locator("#text")).to_have_value(PROMPT + alone.text)


def test_branch_from_a_token(page, rugpt2):
    write_story(page)
    page.locator(".token", has_text="рыжий").click()
    second = rugpt2.logits(ids := rugpt2.encode(f"{PROMPT} жил"))[-1].topk(2).indices[1].item()
    branched = press(page, "#alternatives button >> nth=1")
    assert branched.startswith(rugpt2.decode([*ids, second]).rstrip()) and branched != STORY
    page.click("#undo")
    expect(page.locator("#text")).to_have_value(STORY)


def test_markup_stays_text_and_the_users_text_is_never_altered(page):
    prompt = '  <script>window.hit=1</script><img src=x onerror="hit=1">\n\n**кот** ![a](b) 😀  '
    assert write_story(page, prompt).startswith(prompt)
    assert page.locator("#tokens").text_content().startswith(prompt)
    press(page, "#compare")
    page.fill("#draft-name", "<img src=x onerror=hit=1>")
    page.press("#draft-name", "Enter")
    expect(page.locator("#draft-list option").last).to_have_text("<img src=x onerror=hit=1>")
    assert page.evaluate("window.hit") is None
    assert page.locator(".editor").locator("img, script, strong").count() == 0


def test_what_has_slid_out_is_shown(page):
    page.fill("#text", "кот " * 70)
    expect(page.locator("#usage")).to_have_text("54 of 64 tokens · 16 slid out")
    assert page.locator("#tokens .slid").text_content().split() == ["кот"] * 16


def test_a_reload_keeps_the_text_the_name_and_the_settings(page):
    page.fill("#draft-name", "Маяк")
    page.get_by_label("Careful").check()
    expect(number(page, "temperature")).to_have_value("0.6")
    page.fill("#text", "typed a moment before the reload")
    page.reload()
    expect(ready(page).locator("#text")).to_have_value("typed a moment before the reload")
    expect(page.locator("#draft-name")).to_have_value("Маяк")
    expect(number(page, "temperature")).to_have_value("0.6")
    assert drafts.names() == ["Маяк"] and drafts.load("Маяк").settings["top_k"] == 20


def test_settings_follow_their_controls_and_a_fault_names_its_field(page):
    expect(page.get_by_label("Balanced")).to_be_checked()
    page.locator("#setting-temperature input[type=range]").fill("1.5")
    expect(number(page, "temperature")).to_have_value("1.5")
    expect(page.get_by_label("Balanced")).not_to_be_checked()
    page.get_by_text("All settings").click()
    page.get_by_label("Stop strings").fill("лодки\nУтром")
    assert write_story(page) == f"{PROMPT} жил рыжий кот. "
    choose(page, top_p=7)
    press(page, "#generate")
    expect(page.locator("#message")).to_contain_text("Top-p: top_p cannot be 7")


def test_new_drafts_are_stories_and_old_ones_keep_their_settings(visit, served, rugpt2):
    page = visit(served.url, balanced=False)
    expect(page.get_by_label("Story")).to_be_checked()
    page.get_by_text("All settings").click()
    page.get_by_label("Memory").fill("Утром кот считал лодки.")
    page.get_by_label("Banned words").fill("рыж*\nчаек")
    page.get_by_label("Seed").fill("5")
    page.fill("#text", PROMPT)
    chosen = {"memory": "Утром кот считал лодки.", "ban": ["рыж*", "чаек"], "max_new_tokens": 64}
    [sample] = rugpt2.generate(PROMPT, preset="story", seed=5, **chosen)
    assert press(page, "#generate") == PROMPT + sample.text

    old = {"name": "Old", "text": "old", "settings": {"temperature": 0.8, "top_p": 0.95}}
    drafts.save(drafts.Draft(**old, revision=0, writer="a", sequence=1))
    page.reload()
    ready(page).select_option("#draft-list", "Old")
    expect(page.get_by_label("Balanced")).to_be_checked()
    expect(page.get_by_label("Memory")).to_have_value("")
    page.click("#new")
    expect(page.get_by_label("Story")).to_be_checked()


def test_a_setting_with_no_translation_still_has_a_control(monkeypatch):
    monkeypatch.delitem(translations._SETTINGS, "min_p")
    described = controls.describe("min_p", translations.Words("ru"))
    assert (described["label"], described["kind"]) == ("Min p", "number")


def test_two_tabs_on_one_draft_lose_nothing(page, served):
    page.fill("#text", "Once")
    saved(page)
    other = page.context.new_page()
    other.goto(served.url)
    expect(ready(other).locator("#text")).to_have_value("Once")
    for tab, text in ((page, "Once here"), (other, "Once there")):
        tab.fill("#text", text)
        saved(tab)
    expect(other.locator("#message")).to_contain_text("Another tab")
    assert {drafts.load(name).text for name in drafts.names()} == {"Once here", "Once there"}


def test_text_survives_a_killed_server(visit):
    with in_process(*RUGPT2, "--port", 0) as first:
        page = visit(first.url)
        write_story(page)
        saved(page)
    page.fill("#text", f"{STORY}, typed with no server")
    expect(page.locator("#saved")).to_have_text("Kept in this browser only")
    page.goto("about:blank")
    with in_process(*RUGPT2, "--port", first.port):
        expect(visit(first.url).locator("#text")).to_have_value(STORY)
        page.goto(first.url)
        expect(page.locator("#text")).to_have_value(f"{STORY}, typed with no server")


def test_open_download_and_switch_drafts(page, tmp_path):
    page.fill("#text", "the first draft")
    (tmp_path / "Повесть.txt").write_bytes(f"{PROMPT}\r\nжил кот".encode("cp1251"))
    page.set_input_files("#text-file", tmp_path / "Повесть.txt")
    expect(page.locator("#text")).to_have_value(f"{PROMPT}\nжил кот")
    with page.expect_download() as download:
        page.click("#download")
    assert download.value.path().read_bytes() == f"{PROMPT}\nжил кот".encode()
    page.select_option("#draft-list", "Untitled")
    expect(page.locator("#text")).to_have_value("the first draft")


def test_a_failed_load_leaves_a_working_model_and_another_can_be_loaded(page, served, tmp_path):
    def load(path):
        page.get_by_role("tab", name="Model").click()
        page.get_by_label("Path or hub id").fill(str(path))
        page.get_by_role("button", name="Load", exact=True).click()

    (tmp_path / "model.pt").write_bytes(b"<!DOCTYPE html><html>Sign in</html>")
    load(tmp_path / "model.pt")
    expect(page.locator("#model-status .failure")).to_contain_text("model.pt")
    page.get_by_role("tab", name="Write").click()
    assert write_story(page) == STORY
    try:
        for name, layout in (("rwkv4", "RWKV"), ("lightconv", "fairseq")):
            load(f'"{DATA / name}"')
            expect(page.locator("#model-status dl")).to_contain_text(layout)
            page.get_by_role("tab", name="Write").click()
            case = expected(name)["prompts"][0]
            assert case["greedy_text"][:5].strip() in write_story(page, case["text"])
        assert len(storage.recent_models()) == 2
    finally:
        served.worker.load(TINY).done.wait()


def test_a_batch(page, tmp_path):
    choose(page, max_new_tokens=9, temperature=0.01)
    (tmp_path / "prompts.txt").write_bytes((f"{PROMPT}\r\n\r\n" * 20).encode("utf-16"))
    page.get_by_role("tab", name="Batch").click()
    page.set_input_files("#prompt-file input[type=file]", tmp_path / "prompts.txt")
    expect(page.locator("#prompt-file .file-preview")).to_be_visible()
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#batch-status")).to_contain_text("20 of 20 done")
    with page.expect_download() as download:
        page.get_by_role("link", name="jsonl").click()
    samples = map(json.loads, download.value.path().read_bytes().splitlines())
    assert [sample["prompt"] + sample["text"] for sample in samples] == [STORY] * 20


def test_a_batch_from_a_workbook(page, tmp_path):
    choose(page, max_new_tokens=9, temperature=0.01)
    pandas.DataFrame({"id": ["a"], "Начало": [PROMPT]}).to_excel(tmp_path / "a.xlsx", index=False)
    page.get_by_role("tab", name="Batch").click()
    page.set_input_files("#prompt-file input[type=file]", tmp_path / "a.xlsx")
    expect(page.locator("#prompt-file .file-preview")).to_be_visible()
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_text("It has 'id', 'Начало'")).to_be_visible()
    page.get_by_label("Prompt column").fill("начало")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#batch-status")).to_contain_text("1 of 1 done")
    for kind, read in (("xlsx", pandas.read_excel), ("csv", pandas.read_csv)):
        with page.expect_download() as download:
            page.get_by_role("link", name=kind).click()
        [row] = read(download.value.path()).to_dict("records")
        assert (row["row"], row["id"], row["prompt"] + row["text"]) == (1, "a", STORY)


def test_training_from_texts_and_drafts_with_a_stop_a_reload_and_a_restart(visit, tmp_path):
    def on_tab(page):
        page.get_by_role("tab", name="Train").click()
        return page

    lines = sentences(300, tuning.RUSSIAN)
    with in_thread() as first:
        page = visit(first.url)
        page.fill("#text", "<b>Кот</b> видел море.")
        expect(page.locator("#saved")).to_have_text("Saved")
        on_tab(page).get_by_role("button", name="Start training").click()
        expect(page.get_by_text("Choose texts or drafts first.")).to_be_visible()
        page.locator("#training-files input[type=file]").set_input_files(
            text_file(tmp_path, lines, "мой кот.txt", "cp1251")
        )
        expect(page.locator("#training-files")).to_contain_text("мой кот")
        page.locator("#training-drafts input").click()
        page.get_by_role("option", name="Untitled").click()
        page.keyboard.press("Escape")
        page.get_by_role("button", name="All settings").click()
        page.get_by_label("Epochs").fill("10000")
        page.get_by_role("button", name="Start training").click()
        expect(page.locator("#training polyline.trained")).to_have_attribute(
            "points", re.compile(" ")
        )
        assert first.http.post("/v1/completions", json={"prompt": "кот"}).status_code == 503
        page.reload()
        expect(on_tab(page).locator("#training-samples")).to_contain_text("Before training")
        page.click("#training-stop")
        expect(page.locator("#training-progress")).to_contain_text("Stopped")
        assert first.http.post("/v1/completions", json={"prompt": "кот"}).status_code == 200

    [run] = (storage.home() / "training").iterdir()
    corpus, [stopped] = samples_of(run).corpus, events(run, "end")
    assert len(corpus.ends) == 2 and stopped["step"] > 0
    record = read_json(run / "finetune.json")
    edit_json(run / "finetune.json", options=record["options"] | {"max_steps": stopped["step"] + 3})
    with in_thread() as second:
        page = on_tab(visit(second.url))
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


def test_a_russian_phone(visit, served):
    page = visit(served.url, locale="ru-RU", viewport={"width": 360, "height": 740})
    assert write_story(page) == STORY
    expect(page.locator("#generate")).to_contain_text("Продолжить")
    page.locator("#settings").get_by_text(RUSSIAN["All settings"]).click()
    for name in controls.SHOWN:
        expect(page.locator(f"#setting-{name}")).to_contain_text(re.compile("[а-я]"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("link", name="English").click()
    expect(page.locator("#generate")).to_contain_text("Generate")
    expect(page.locator("#text")).to_have_value(STORY)


def test_an_idle_page_stops_asking_for_frames(page):
    page.wait_for_function(
        """() => {
            const [id, last] = [requestAnimationFrame(() => {}), window.lastFrame];
            window.lastFrame = id;
            return id - last === 1;
        }""",
        polling=1000,
        timeout=60_000,
    )
    assert page.input_value("#text") == "" and press(page, "#generate")
