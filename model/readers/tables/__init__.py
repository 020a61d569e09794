"""Rows from tables as people save them, for prompts and for training texts."""
