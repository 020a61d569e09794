"""Loads a checkpoint as a model that fits the machine, inspects it, or converts it."""
