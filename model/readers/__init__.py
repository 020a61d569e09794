"""Readers of the files that users give. They import no torch, and other libraries only on need."""
