"""Constrained output: only tokens that keep to a schema, regex or grammar may be sampled.

llguidance does the matching. It sees each token as the bytes of `Tokenizer.piece`, and a sample's
text is made of those same bytes, so no tokenizer's clean-up rules can spoil it.
"""
