import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app import files
from model import ModelError
from model.encodings import decode

RUSSIAN = ["На старом маяке жил рыжий кот.", "stop", "Ёлка — это «дерево» №1", "- Кто там?"]
LAYOUTS = {
    "plain": lambda lines: "\n".join(lines) + "\n",
    "CRLF": lambda lines: "\r\n".join(lines) + "\r\n",
    "CR": lambda lines: "\r".join(lines),
    "blank lines": lambda lines: "\n" + "\n \t\n\n".join(lines),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1251"]
)
def test_a_file_as_people_save_it_gives_the_same_prompts(encoding, layout):
    raw = LAYOUTS[layout](RUSSIAN).encode(encoding)
    assert files.prompt_lines(decode(raw, "file"), "file") == RUSSIAN


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет", "cp1251"),
        ("Он сказал", "cp1251"),
        ("Однажды вечером", "cp866"),
        ("Однажды вечером", "koi8-r"),
        ("Un café à Genève, señor", "cp1252"),
        ("It’s “fine”", "cp1252"),
    ],
)
def test_short_lines_in_old_code_pages(text, encoding):
    assert decode(text.encode(encoding), "file") == text


@pytest.mark.parametrize(
    ("raw", "encoding", "message"),
    [
        (b"PK\x03\x04word", None, "plain text"),
        (b"ab\x00\x01\x02cd", None, "not look like text"),
        ("первая строка\nвторая ".encode() + b"\xff", None, "Line 2"),
        ("今天天气很好".encode("gbk"), None, "--encoding"),
        (b"a", "latin-99", "no encoding"),
        (b"a", "rot13", "no encoding"),
        (b" \n\n", None, "no prompts"),
        pytest.param(b"a" * (files.MAX_FILE_BYTES + 1), None, "32 MiB", id="huge"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(raw, encoding, message):
    with pytest.raises(ModelError, match=message):
        files.prompt_lines(files.read_stream(io.BytesIO(raw), "file", encoding), "file")


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")))
def test_any_text_survives_unicode_encodings(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert decode(text.encode(encoding), "file") == text


@given(st.binary(max_size=64))
def test_any_bytes_give_clean_text_or_a_message(raw):
    with suppress(ModelError):
        assert not set(decode(raw, "file")) & set("\r\0\ufeff")
