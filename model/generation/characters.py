"""Facts about characters that bans, penalties and world info share."""

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces, so a word may begin at any character.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"


def begins_inside_a_character(piece: bytes | bytearray) -> bool:
    """Returns whether the first byte is a UTF-8 continuation byte."""
    return b"\x80" <= piece[:1] < b"\xc0"
