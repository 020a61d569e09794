"""Queries and requests to the operating system and the GPU driver."""
