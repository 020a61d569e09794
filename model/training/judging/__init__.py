"""The report on a fine-tune: what it learned, forgot and copied."""
