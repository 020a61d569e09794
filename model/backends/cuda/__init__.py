"""The backends that need an NVIDIA GPU: the CUDA kernels, and CUDA graphs of torch's steps."""
