"""From a checkpoint to a model that fits the machine, a description, or a standard folder."""
