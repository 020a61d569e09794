"""The routes for other programs: OpenAI's, llama.cpp's for tokens, and Megatron-LM's."""

from app.api.router import PATHS, routes

__all__ = ["PATHS", "routes"]
