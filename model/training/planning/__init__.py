"""The choices made before a run: hyperparameters, method, batch layout and memory."""
