"""The page's layout, built once for each language: English at /, Russian at /ru."""

import gradio as gr
from fastapi import FastAPI, Request
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from app import files
from app.ui import controls, drafts, routes
from app.ui.early_script import EarlyScript
from app.ui.parts import ASSETS, pane
from app.ui.translations import EXAMPLES, Words, preferred
from app.worker import Worker
from model.load_options import BACKENDS, PRECISIONS


def mount(application: FastAPI, worker: Worker) -> None:
    application.mount("/ui", routes.application(worker))
    application.add_middleware(EarlyScript, ("/", "/ru/"), f"{ASSETS}/idle.js")
    application.add_middleware(_FollowLanguage)
    theme = gr.themes.Base(
        primary_hue="indigo",
        font=["system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    )
    styles = (
        f'<link rel="stylesheet" href="{ASSETS}/{name}.css">'
        for name in ("page", "editor", "chat", "training")
    )
    head = "".join(styles)
    for language, path in (("ru", "/ru"), ("en", "/")):
        gr.mount_gradio_app(
            application,
            _build(Words(language)),
            path,
            theme=theme,
            head=head,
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


def _build(say: Words) -> gr.Blocks:
    for_editor = {
        "examples": EXAMPLES,
        "fields": [controls.describe(name, say) for name in controls.SHOWN],
        "presets": controls.PRESETS,
        "fresh": controls.FOR_NEW_DRAFTS,
        "longest": drafts.MAX_CHARACTERS,
    }
    with gr.Blocks(title="Solotron", analytics_enabled=False, delete_cache=(3600, 86400)) as blocks:
        pane("header", say)
        with gr.Tab(say("Write")):
            pane("editor", say, **for_editor)
        with gr.Tab(say("Chat"), render_children=True):
            fields = controls.describe_for_chat(say)
            pane("chat", say, fields=fields, longest=drafts.MAX_CHARACTERS)
        with gr.Tab(say("Model"), render_children=True):
            pane("model", say, precisions=PRECISIONS, backends=BACKENDS)
        with gr.Tab(say("Batch"), render_children=True):
            steering = {name: say.setting(name)[0] for name in (*controls.STORY, "ban")}
            pane("batches", say, steering=steering)
        with gr.Tab(say("Train"), render_children=True):
            pane("training", say)
    # By default Gradio polls its queue every millisecond, which takes the GIL from the model.
    blocks._queue.sleep_when_free = blocks._queue.progress_update_sleep_when_free = 0.1
    return blocks  # type: ignore[no-any-return]
