"""Reading checkpoint files without running their code."""
