"""The page: Gradio lays it out, and the editor's script talks to the routes under /ui."""
