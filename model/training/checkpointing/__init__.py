"""Saving the checkpoints of a run, and resuming from them."""
