"""What runs on an NVIDIA card only."""
