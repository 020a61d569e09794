"""Conversations as tokens, for talking and for training, so that both use the same ids.

messages.py         checks the messages that a caller gives
renderer.py         runs a chat template, which is untrusted code, in `render_program.py`
probes.py           short conversations that show what a template does
adapting.py         rewrites what a template would refuse or drop
format.py           finds out how a template lays turns out, and renders prompts and answers
prompts.py          fits a conversation into the context, as a prompt
examples.py         cuts a conversation into training examples, with their loss masks
replies.py          separates a reply's reasoning from its text
simple_template.py  the template that a base model gets
go_template.py      turns a chat template into the Go template that Ollama needs
"""
