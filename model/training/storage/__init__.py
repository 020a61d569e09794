"""The folder of a run, and the records and the log that it holds."""
