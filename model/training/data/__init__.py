"""The training data: documents, the tokenised corpus, and the samples drawn from it."""
