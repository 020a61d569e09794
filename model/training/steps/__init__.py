"""What one training step consists of: the loss, the optimiser and the sample texts."""
