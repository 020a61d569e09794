"""Prompt files in, result files out."""
