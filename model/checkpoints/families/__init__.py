"""The Hugging Face model families that our own network computes."""
