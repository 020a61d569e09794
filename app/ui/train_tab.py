"""The Train tab's form. Its script draws the run beside it."""

import html
import json
from typing import Any

import gradio as gr

from app.ui import chats, drafts
from app.ui.parts import encodings, pane
from app.ui.training import Trainer
from app.ui.translations import Words
from model import ModelError

_PRIVATE: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}


def build(say: Words, trainer: Trainer, tab: gr.Tab) -> None:
    def typed(label: str, hint: str = "Chosen by itself") -> gr.Textbox:
        return gr.Textbox(label=say(label), placeholder=say(hint), max_lines=1, min_width=120)

    with gr.Row():
        with gr.Column(scale=2):
            uploads = gr.File(
                label=say("Texts, books, data sets or chat exports"),
                file_count="multiple",
                height=170,
                elem_id="training-files",
            )
            picked = gr.Dropdown(
                [],
                label=say("Or drafts"),
                multiselect=True,
                allow_custom_value=True,
                elem_id="training-drafts",
            )
            talks = gr.Dropdown(
                [],
                label=say("Or saved chats"),
                multiselect=True,
                allow_custom_value=True,
                elem_id="training-chats",
            )
            folder = typed("Or a file or folder", "On the computer that runs Solotron")
            speaker = typed("Speaker", "In a chat, whom the model learns to be")
            with gr.Accordion(say("All settings"), open=False):
                methods = [
                    (say("Chosen by itself"), "auto"),
                    (say("Every weight"), "full"),
                    ("LoRA", "lora"),
                ]
                fields: dict[str, Any] = {
                    "method": gr.Radio(methods, value="auto", label=say("Method")),
                    "line_by_line": gr.Checkbox(label=say("Each line is a sample of its own")),
                    "as_is": gr.Checkbox(label=say("Keep wrapped lines and duplicates")),
                    "speaker": speaker,
                }
                with gr.Row():
                    fields["epochs"] = typed("Epochs")
                    fields["learning_rate"] = typed("Learning rate")
                with gr.Row():
                    fields["text_column"] = typed("A table's column", "Found by itself")
                    fields["encoding"] = gr.Dropdown(
                        [(say("Found by itself"), ""), *encodings(say)],
                        value="",
                        label=say("Encoding"),
                        min_width=120,
                    )
            start = gr.Button(say("Start training"), variant="primary")
            about = (
                "It trains a copy of the model that is loaded. "
                "You can write again once the run ends or you stop it."
            )
            gr.Markdown(say(about))
        with gr.Column(scale=3):
            pane("training", say)

    def begin(
        files: list[str] | None,
        ids: list[str] | None,
        chat_ids: list[str] | None,
        path: str | None,
        *rest: Any,
    ) -> None:
        paths = [*(files or []), *filter(None, [(path or "").strip()])]
        stripped = (value.strip() if isinstance(value, str) else value for value in rest)
        values = {name: value for name, value in zip(fields, stripped) if value}
        try:
            if not (paths or ids or chat_ids):
                raise ModelError("Choose texts or drafts first.")
            texts = {(one.name, ".txt"): one.text for one in map(drafts.load, ids or [])}
            for chat in map(chats.shelf.load, chat_ids or []):
                texts[chat.name, ".jsonl"] = json.dumps({"messages": chat.messages})
            trainer.start(paths, texts, values)
        except ModelError as error:
            message = html.escape(say.message(str(error)))  # Gradio shows it as HTML
            raise gr.Error(message, title=say("Train"), print_exception=False) from None

    def offer_saved() -> list[Any]:
        lists = drafts.listed(), chats.shelf.listed()
        return [
            gr.update(choices=[(e.name, e.id) for e in one if not e.unreadable]) for one in lists
        ]

    gr.on([tab.select], offer_saved, None, [picked, talks], **_PRIVATE)
    start.click(begin, [uploads, picked, talks, folder, *fields.values()], **_PRIVATE)
