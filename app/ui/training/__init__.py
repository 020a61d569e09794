"""The Train tab: its list of sources, and its runs."""
