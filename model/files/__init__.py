"""Helpers for paths, temporary folders and safe writing. None of them imports torch."""
