"""Reads rows from CSV, JSON lines and Excel files, for prompts and for training texts."""
