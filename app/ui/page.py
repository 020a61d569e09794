"""The page's layout, built once for each language: English at /, Russian at /ru."""

import html
import json
import re
from dataclasses import astuple
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI, Request
from starlette.responses import RedirectResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from app import files
from app.batches.prompts import read_prompt_file
from app.ui import controls, routes, storage, train_tab
from app.ui.batch import Batch
from app.ui.early_script import EarlyScript
from app.ui.parts import PRIVATE, pane, refusal, slot
from app.ui.training import Trainer
from app.ui.translations import EXAMPLES, Words, preferred
from app.worker import ModelChoice, Worker
from model import ModelError, report
from model.settings import DEFAULT_MODEL, PRECISIONS

STATIC = Path(__file__).with_name("static")
SUGGESTED = (
    DEFAULT_MODEL,
    "distilbert/distilgpt2",
    *(f"ai-forever/rugpt3{size}_based_on_gpt2" for size in ("small", "medium", "large")),
    "ai-forever/rugpt3xl",
)


def mount(application: FastAPI, worker: Worker) -> None:
    batches: list[Batch] = []
    trainer = Trainer(worker)
    application.include_router(routes.routes(worker, batches, trainer))
    application.mount("/ui/static", StaticFiles(directory=STATIC))
    application.add_middleware(EarlyScript, ("/", "/ru/"), "/ui/static/idle.js")
    application.add_middleware(_FollowLanguage)
    theme = gr.themes.Base(
        primary_hue="indigo",
        font=["system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    )
    for language, path in (("ru", "/ru"), ("en", "/")):
        gr.mount_gradio_app(
            application,
            _build(Words(language), worker, batches, trainer),
            path,
            theme=theme,
            head='<link rel="stylesheet" href="/ui/static/page.css">',
            footer_links=[],
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            max_file_size=files.MAX_FILE_BYTES,
        )


class _FollowLanguage:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and scope["path"] in ("/", "/ru"):
            request = Request(scope)
            wanted = request.query_params.get("lang") or preferred(
                request.headers.get("accept-language", "")
            )
            if wanted == "ru" or scope["path"] == "/ru":
                query = request.url.query
                answer = RedirectResponse(f"/ru/?{query}" if query else "/ru/")
        await answer(scope, receive, send)


def _build(say: Words, worker: Worker, batches: list[Batch], trainer: Trainer) -> gr.Blocks:
    other = (
        '<a href="/?lang=en">English</a>' if say.language == "ru" else '<a href="/ru/">Русский</a>'
    )
    with gr.Blocks(title="Solotron", analytics_enabled=False, delete_cache=(3600, 86400)) as blocks:
        header = (
            f'<header class="top"><h1>Solotron</h1><span id="model-badge"></span>{other}</header>'
        )
        pane("status", header, {"words": say.table, "language": say.language})
        with gr.Tab(say("Write")):
            _write_tab(say)
        with gr.Tab(say("Model"), render_children=True) as tab:
            _model_tab(say, worker, tab)
        with gr.Tab(say("Batch"), render_children=True):
            _batch_tab(say, worker, batches)
        with gr.Tab(say("Train"), render_children=True) as tab:
            train_tab.build(say, trainer, tab)
    # Gradio polls its queue every millisecond, which takes the interpreter's lock from the model.
    blocks._queue.sleep_when_free = blocks._queue.progress_update_sleep_when_free = 0.1
    return blocks  # type: ignore[no-any-return]


def _write_tab(say: Words) -> None:
    template = (STATIC / "editor.html").read_text(encoding="utf-8")
    markup = re.sub(r"\[\[(.+?)]]", lambda found: html.escape(say(found[1])), template)
    setup = {
        "words": say.table,
        "examples": EXAMPLES,
        "fields": [controls.describe(name, say) for name in controls.SHOWN],
        "presets": controls.PRESETS,
        "fresh": controls.FOR_NEW_DRAFTS,
    }
    pane("editor", markup, setup)


def _model_tab(say: Words, worker: Worker, tab: gr.Tab) -> None:
    def known() -> dict[str, ModelChoice]:
        recent = {choice.model: choice for choice in storage.recent_models()}
        return recent | {name: ModelChoice(name) for name in SUGGESTED if name not in recent}

    with gr.Row():
        with gr.Column():
            pick = gr.Dropdown(
                list(SUGGESTED),
                value=None,
                label=say("Suggested and recent"),
                allow_custom_value=True,
            )
            hint = say("A checkpoint's file or folder on the computer that runs Solotron")
            fields: list[Any] = [gr.Textbox(label=say("Path or hub id"), info=hint, max_lines=1)]
            with gr.Row():
                for label in ("Tokenizer", "Attention heads"):
                    fields.append(
                        gr.Textbox(
                            label=say(label), placeholder=say("Found by itself"), max_lines=1
                        )
                    )
            with gr.Row():
                devices = ["auto", "cpu", "cuda"]
                fields.append(gr.Dropdown(devices, label=say("Device"), allow_custom_value=True))
                fields.append(gr.Dropdown(list(PRECISIONS), label=say("Precision")))
            base = say("Base model, for a LoRA adapter")
            fields.append(gr.Textbox(label=base, placeholder=say("Found by itself"), max_lines=1))
            button = gr.Button(say("Load"), variant="primary")
        with gr.Column():
            slot("model-status")

    def fill(name: str | None) -> list[str]:
        choice = known().get(name or "") or ModelChoice(name or "")
        return ["" if value is None else str(value) for value in astuple(choice)]

    def load(name: str, tokenizer: str, heads: str, device: str, precision: str, base: str) -> None:
        heads = (heads or "").strip()
        if heads and not re.fullmatch("[0-9]{1,6}", heads):
            raise refusal(say("Attention heads must be a whole number."))
        try:
            worker.load(
                ModelChoice(
                    (name or "").strip(),
                    (tokenizer or "").strip() or None,
                    int(heads) if heads else None,
                    device,
                    precision,
                    (base or "").strip() or None,
                )
            )
        except ModelError as error:
            raise refusal(error) from None

    pick.input(fill, pick, fields, **PRIVATE)
    gr.on([tab.select], lambda: gr.update(choices=list(known())), None, pick, **PRIVATE)
    gr.on([button.click, fields[0].submit], load, fields, **PRIVATE)


def _batch_tab(say: Words, worker: Worker, batches: list[Batch]) -> None:
    with gr.Row():
        with gr.Column():
            upload = gr.File(
                label=say("Prompts: one on each line, or a table"),
                height=170,
                elem_id="prompt-file",
            )
            column = gr.Textbox(
                label=say("Prompt column"), placeholder=say("Found by itself"), max_lines=1
            )
            hint = say("The other settings are those on the Write tab")
            samples = gr.Slider(1, 16, 1, step=1, label=say("Samples for each prompt"), info=hint)
            with gr.Row():
                start, stop = (
                    gr.Button(say("Run"), variant="primary"),
                    gr.Button(say("Stop the batch")),
                )
        with gr.Column():
            slot("batch-status")

    def run(path: str | None, named: str | None, count: int, chosen: str) -> None:
        if path is None:
            raise refusal(say("Choose a file first."))
        if batches and batches[0].running:
            raise refusal(say("A batch is running. Stop it first."))
        try:
            settings = controls.settings_from(json.loads(chosen) | {"num_samples": count})
            with report.held_back() as notices:
                field = f"«{say('Prompt column')}»"
                prompts = read_prompt_file(Path(path), (named or "").strip(), flag=field)
            batches[:] = [Batch(worker, prompts, settings, list(notices))]
        except ModelError as error:
            raise refusal(error) from None

    with_settings = """async (file, column, count) => {
        const { settings } = await import("/ui/static/settings.js");
        return [file, column, count, JSON.stringify(settings)];
    }"""
    inputs = [upload, column, samples, gr.Textbox(visible=False)]
    start.click(run, inputs, js=with_settings, **PRIVATE)
    stop.click(lambda: batches[0].stop() if batches else None, **PRIVATE)
