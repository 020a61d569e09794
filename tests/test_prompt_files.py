import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app import files
from app.batches.prompts import prompt_lines
from model import ModelError
from model.readers.encodings import CODE_PAGES, decode, decode_blocks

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
    assert prompt_lines(decode(raw, "file"), "file") == RUSSIAN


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


UKRAINIAN = "На старому маяку жив рудий кіт, і щоранку він рахував човни, які йшли в море."
PROSE = [
    *(("На старом маяке жил рыжий кот, и каждое утро он считал лодки.", page) for page in ("cp1251", "cp866", "koi8-r")),
    (UKRAINIAN, "cp1251"),
    (UKRAINIAN, "koi8-u"),
    ("Le vieux phare était habité par un chat très âgé, à côté de la forêt.", "cp1252"),
    ("Na starém majáku žil zrzavý kocour a každé ráno počítal lodě u břehu řeky.", "cp1250"),
    ("Στον παλιό φάρο ζούσε μια γάτα και κάθε πρωί μετρούσε τις βάρκες.", "cp1253"),
    ("Eski deniz fenerinde yaşlı bir kedi yaşardı ve her sabah kayıkları sayardı.", "cp1254"),
    ("במגדלור הישן גר חתול, ובכל בוקר הוא ספר את הסירות שיצאו אל הים.", "cp1255"),
    ("كان يعيش في المنارة القديمة قط، وكان يعد القوارب في كل صباح.", "cp1256"),
    ("Sename švyturyje gyveno katinas, kuris kiekvieną rytą skaičiuodavo valtis jūroje.", "cp1257"),
    ("旧灯塔里住着一只猫，它每天早上都数着出海的船。", "gb18030"),
    ("舊燈塔裡住著一隻貓，牠每天早上都數著出海的船。", "big5hkscs"),
    ("古い灯台には猫が住んでいて、毎朝船を数えていました。", "cp932"),
    ("오래된 등대에 고양이가 살았는데, 매일 아침 배를 세었습니다.", "cp949"),
]  # fmt: skip


@pytest.mark.windows
@pytest.mark.parametrize("ending", [b"", b"\r\n\x1a", b"\r\n" + bytes(501)], ids=len)
@pytest.mark.parametrize(("text", "encoding"), PROSE, ids=[page for _, page in PROSE])
def test_a_code_page_is_found_and_named_with_its_first_line(text, encoding, ending, notices):
    raw = f"prompt\r\n{text}".encode(encoding) + ending
    assert decode(raw, "a.csv").split("\n")[:2] == ["prompt", text]
    [notice] = notices
    assert f"a.csv as {encoding}, which gives “{text[:40]}" in notice and "--encoding" in notice


def test_every_code_page_on_offer_has_a_sample():
    assert {page for _, page in PROSE} == set(CODE_PAGES)


@pytest.mark.parametrize("text", ["ГЛАВА", "Un café", "я"])
@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "cp1252"])
def test_what_no_detector_can_tell_is_shown_and_can_be_named(text, encoding, notices):
    raw = text.encode(encoding, "replace") + b" \xe0"
    assert f"“{decode(raw, 'file')}”" in notices.pop()
    assert decode(raw, "file", encoding) == raw.decode(encoding) and not notices


@pytest.mark.parametrize("encoding", ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_needs_no_notice(encoding, notices):
    assert decode("A lighthouse + ~{a cat}".encode(encoding), "file") and not notices


def test_the_whole_file_decides_and_a_part_may_end_inside_a_character(notices):
    raw = ("plain words\n" * 30_000 + "рыжий кот").encode()
    for cut in (9, -1):
        assert "".join(decode_blocks([raw[:cut], raw[cut:]], "file", None)) == raw.decode()
    assert not notices


@pytest.mark.parametrize(
    ("raw", "encoding", "message"),
    [
        (b"PK\x03\x04word", None, "plain text"),
        (b"ab\x00\x01\x02cd", None, "not look like text"),
        ("первая строка\nвторая ".encode() * 9 + b"\xff.", None, "not UTF-8 throughout"),
        ("первая строка\nвторая ".encode() + b"\xff", "utf-8", "Line 2"),
        pytest.param(b"a\n\n" + b"b" * 2_000_001, None, "Line 3 of file is longer", id="long"),
        (b"a", "latin-99", "no encoding"),
        (b"a", "rot13", "no encoding"),
        (b" \n\n", None, "no prompts"),
        pytest.param(b"a" * (files.MAX_FILE_BYTES + 1), None, "32 MiB", id="huge"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(raw, encoding, message):
    with pytest.raises(ModelError, match=message):
        prompt_lines(files.read_stream(io.BytesIO(raw), "file", encoding), "file")


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")))
def test_any_text_survives_unicode_encodings(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert decode(text.encode(encoding), "file") == text


@given(st.binary(max_size=64))
def test_any_bytes_give_clean_text_or_a_message(raw):
    with suppress(ModelError):
        assert not set(decode(raw, "file")) & set("\r\0\ufeff")
