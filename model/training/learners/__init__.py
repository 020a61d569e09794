"""The networks under training: where they come from, and how their results are written."""
