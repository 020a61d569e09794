"""The parts of `start.py`. They run before anything is installed: standard library only."""
