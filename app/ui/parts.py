"""What the tabs are built from, beside Gradio's own components."""

import html
import json
from typing import Any

import gradio as gr

PRIVATE: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}


def pane(name: str, markup: str, setup: dict[str, Any] | None = None) -> None:
    """Markup that the page's script brings to life. Users' text reaches it only as text nodes."""
    script = f"import('/ui/static/{name}.js').then(m => m.mount(element, {json.dumps(setup)}))"
    gr.HTML(markup, js_on_load=script, apply_default_css=False, padding=False, elem_classes="pane")


def slot(name: str) -> None:
    """An empty place that the status script fills."""
    gr.HTML(f'<div id="{name}"></div>', apply_default_css=False, padding=False, elem_classes="pane")


def refusal(message: object) -> gr.Error:
    return gr.Error(html.escape(str(message)), print_exception=False)  # Gradio shows it as HTML
