"""Which part of a long text or chat the model sees."""


def window_start(length: int, context: int) -> int:
    """Returns where the context window begins in a text of `length` tokens.

    Positions are absolute, so each slide invalidates the KV cache. The window therefore moves by a
    quarter of the context at a time.
    """
    step = max(1, context // 4)
    return max(0, -(-(length - context) // step) * step)
