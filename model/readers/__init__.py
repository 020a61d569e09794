"""Readers of the text files and tables that users give. None of them imports torch."""
