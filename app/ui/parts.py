"""What the tabs are built from, beside Gradio's own components."""

import html
import json
import re
from typing import Any

import gradio as gr

from app.ui.routes import STATIC
from app.ui.translations import Words
from model.readers.encodings import CODE_PAGES

ASSETS = "/ui/assets"
ENCODINGS = {"utf-8": "Unicode", "utf-16": "Unicode", **CODE_PAGES, "mac-cyrillic": "Cyrillic, Mac"}


def encodings(say: Words) -> list[tuple[str, str]]:
    """Returns the label and the name of each encoding that a user can choose."""
    return [(f"{name} ({say(use)})", name) for name, use in ENCODINGS.items()]


def pane(name: str, say: Words, **setup: Any) -> None:
    """Adds a pane with the markup `name`.html and the script `name`.js.

    [[Words]] are translated.
    """
    template = (STATIC / f"{name}.html").read_text(encoding="utf-8")
    markup = re.sub(r"\[\[(.+?)]]", lambda found: html.escape(say(found[1])), template)
    common = {"words": say.table, "language": say.language, "encodings": encodings(say)}
    arguments = json.dumps([name, common, setup])
    gr.HTML(
        f'<div id="{name}-pane" inert>{markup}</div>',
        js_on_load=f'import("{ASSETS}/panes.js").then((panes) => panes.mount(...{arguments}))',
        apply_default_css=False,
        padding=False,
        elem_classes="pane",
    )
