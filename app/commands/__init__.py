"""The longer commands and their flags. `app.cli` dispatches to them."""

import os


def program() -> str:
    """Returns what this user types to start Solotron. The launcher puts nothing on the PATH."""
    return os.getenv("SOLOTRON_COMMAND", "solotron")
