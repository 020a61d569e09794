"""The longer commands and their flags. `app.cli` dispatches to them."""
