"""From requests to text: sequences, and the scheduler that runs them together."""
