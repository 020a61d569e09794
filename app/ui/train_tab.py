"""The Train tab's form. Its script draws the run beside it."""

from typing import Any

import gradio as gr

from app.ui import drafts
from app.ui.parts import PRIVATE, pane, refusal
from app.ui.training import Trainer
from app.ui.translations import Words
from model import ModelError


def build(say: Words, trainer: Trainer, tab: gr.Tab) -> None:
    def typed(label: str, hint: str = "Chosen by itself") -> gr.Textbox:
        return gr.Textbox(label=say(label), placeholder=say(hint), max_lines=1, min_width=120)

    with gr.Row():
        with gr.Column(scale=2):
            uploads = gr.File(
                label=say("Texts: .txt, .md, .csv or .jsonl"),
                file_count="multiple",
                height=170,
                elem_id="training-files",
            )
            picked = gr.Dropdown(
                [],
                label=say("Drafts"),
                multiselect=True,
                allow_custom_value=True,
                elem_id="training-drafts",
            )
            folder = typed("Or a file or folder", "On the computer that runs Solotron")
            with gr.Accordion(say("All settings"), open=False):
                methods = [
                    (say("Chosen by itself"), "auto"),
                    (say("Every weight"), "full"),
                    ("LoRA", "lora"),
                ]
                fields: dict[str, Any] = {
                    "method": gr.Radio(methods, value="auto", label=say("Method")),
                    "line_by_line": gr.Checkbox(label=say("Each line is a sample of its own")),
                }
                with gr.Row():
                    fields["epochs"] = typed("Epochs")
                    fields["learning_rate"] = typed("Learning rate")
                with gr.Row():
                    fields["text_column"] = typed("A table's column", "Found by itself")
                    fields["encoding"] = typed("Encoding", "Found by itself")
            start = gr.Button(say("Start training"), variant="primary")
            about = (
                "It trains a copy of the model that is loaded. "
                "You can write again once the run ends or you stop it."
            )
            gr.Markdown(say(about))
        with gr.Column(scale=3):
            pane("training", '<div id="training"></div>')

    def begin(
        files: list[str] | None, names: list[str] | None, path: str | None, *rest: Any
    ) -> None:
        paths = [*(files or []), *filter(None, [(path or "").strip()])]
        if not (paths or names):
            raise refusal(say("Choose texts or drafts first."))
        stripped = (value.strip() if isinstance(value, str) else value for value in rest)
        values = {name: value for name, value in zip(fields, stripped) if value}
        try:
            trainer.start(paths, {name: drafts.load(name).text for name in names or []}, values)
        except ModelError as error:
            raise refusal(error) from None

    gr.on([tab.select], lambda: gr.update(choices=drafts.names()), None, picked, **PRIVATE)
    start.click(begin, [uploads, picked, folder, *fields.values()], **PRIVATE)
