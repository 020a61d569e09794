"""What the tabs are built from, beside Gradio's own components."""

import html
import json
import re
from typing import Any

import gradio as gr

from app.ui.routes import STATIC
from app.ui.translations import Words

ASSETS = "/ui/assets"
ENCODINGS = {
    "utf-8": "Unicode",
    "utf-16": "Unicode",
    "cp1251": "Cyrillic, Windows",
    "cp866": "Cyrillic, DOS",
    "koi8-r": "Russian, Unix",
    "koi8-u": "Ukrainian, Unix",
    "mac-cyrillic": "Cyrillic, Mac",
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "cp1257": "Baltic",
    "gb18030": "Chinese, simplified",
    "big5": "Chinese, traditional",
    "cp932": "Japanese",
    "cp949": "Korean",
}


def encodings(say: Words) -> list[tuple[str, str]]:
    """The label and the name of each that a user can choose."""
    return [(f"{name} ({say(use)})", name) for name, use in ENCODINGS.items()]


def pane(name: str, say: Words, **setup: Any) -> None:
    """The markup of `name`.html, brought to life by `name`.js. [[Words]] in it are translated."""
    template = (STATIC / f"{name}.html").read_text(encoding="utf-8")
    markup = re.sub(r"\[\[(.+?)]]", lambda found: html.escape(say(found[1])), template)
    common = {"words": say.table, "language": say.language, "encodings": encodings(say)}
    script = f"""import("{ASSETS}/shared.js")
        .then((shared) => shared.setUp({json.dumps(common)}))
        .then(() => import("{ASSETS}/{name}.js"))
        .then((own) => own.mount({json.dumps(setup)}))"""
    gr.HTML(markup, js_on_load=script, apply_default_css=False, padding=False, elem_classes="pane")
