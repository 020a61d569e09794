"""Books and documents give their text, or are refused by name."""

import gzip
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from model import ModelError
from model.readers import reader, sources
from model.readers.books.wrapping import Hyphens, unwrapped
from model.training.data import tidying
from tests import fuzz_texts
from tests.support import ROOT
from tests.user_files import (
    BOOK,
    FB2,
    SAMPLES,
    docx_files,
    epub_files,
    page,
    pdf,
    read,
    read_and_report,
    saved,
    zipped,
)

BOOKS = ["book.fb2", "book.epub", "book.docx", "book.rtf", "book.html"]
STRICT = "http://purl.oclc.org/ooxml/wordprocessingml/main"
AS_SAVED = {
    **{name: SAMPLES[name] for name in BOOKS},
    **{f"{name}.txt": SAMPLES[name] for name in BOOKS},
    "false declaration.fb2": FB2.encode("utf-8-sig"),
    "utf-16.fb2": FB2.encode("utf-16"),
    "bare ampersand.fb2": FB2.replace("&amp;", "&").encode("cp1251"),
    "book.fb2.zip": zipped({"Книга.fb2": SAMPLES["book.fb2"], "cover.png": b"\x89PNG"}),
    "nested.zip": zipped({"a/b.epub": SAMPLES["book.epub"], "__MACOSX/._b": "x"}),
    "book.fb2.gz": gzip.compress(SAMPLES["book.fb2"]),
    "strict.docx": zipped(docx_files(namespace=STRICT)),
    "fonts.epub": zipped(
        epub_files() | {"META-INF/encryption.xml": '<CipherReference URI="O/f.otf"/>'}
    ),
}


@pytest.mark.windows
@pytest.mark.parametrize("name", AS_SAVED)
def test_every_form_of_a_book_gives_the_same_text(name, tmp_path):
    path = saved(tmp_path, name, AS_SAVED[name])
    assert read(path) == [BOOK]
    path.unlink()  # on Windows, this shows that it is closed


def test_tables_keep_their_cells_apart(tmp_path):
    cell = "<w:tc><w:p><w:r><w:t>{}</w:t></w:r></w:p></w:tc>".format
    files = {
        "a.docx": zipped(
            docx_files(f"<w:tbl><w:tr>{cell(1)}{cell(2)}</w:tr><w:tr>{cell(3)}</w:tr></w:tbl>")
        ),
        "a.html": page("<table><tr><td>1<td>2<tr><td>3</table>"),
        "a.rtf": r"{\rtf1\intbl 1\cell 2\cell\row 3\cell\row}",
        "a.fb2": "<FictionBook><body><table><tr><td>1</td><td>2</td></tr><tr><td>3</td></tr></table></body></FictionBook>",
    }
    for name, contents in files.items():
        assert read(saved(tmp_path, name, contents)) == ["1\t2\n3"], name


def test_code_keeps_its_indent(tmp_path):
    run = '<w:r><w:t xml:space="preserve">{}</w:t></w:r>'.format
    runs = f"{run('if a:')}<w:r><w:br/></w:r>{run('    ')}{run('b')}"
    files = {
        "a.docx": zipped(docx_files(f"<w:p>{runs}</w:p>")),
        "a.rtf": r"{\rtf1 if a:\line     b\par}",
        "a.html": page('<div style="white-space: pre-wrap">if a:\n    b</div>'),
        "a.fb2": "<FictionBook><body><p><code>if a:\n    b</code></p></body></FictionBook>",
    }
    for name, contents in files.items():
        assert read(saved(tmp_path, name, contents)) == ["if a:\n    b"], name


def test_notes_that_have_no_type_are_left_out_too(tmp_path):
    files = {
        "a.html": page('<details><summary>a</summary>b</details><div class="footnotes">c</div>'),
        "a.fb2": '<FictionBook><body><v>a<a href="#2">[2]</a></v><v>b</v></body></FictionBook>',
    }
    for name, contents in files.items():
        assert read(saved(tmp_path, name, contents)) == ["a\nb"], name


def test_rtf_joins_surrogates_and_double_bytes(tmp_path):
    rtf = r"{\rtf1{\fonttbl{\f1\fcharset128 M;}}\u-10179?\u-9167? {\f1\'94L} \'e9}"
    assert read(saved(tmp_path, "a.rtf", rtf)) == ["🐱 猫 é"]


LOCKED = {"META-INF/encryption.xml": '<e:CipherReference URI="O/the%20start.xhtml"/>'}
LAUGHS = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;"><!ENTITY c SYSTEM "secret.txt">]>'
REFUSED = {
    "drm.epub": (zipped(epub_files() | LOCKED), "locked with DRM.*DRM-free"),
    "scan.pdf": (pdf([None, None]), "is a scan.*OCR"),
    "old.doc": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), r"old \.doc.*save it as \.docx"),
    "photo.txt": (b"\xff\xd8\xff\xe0\0\x10JFIF" + bytes(range(256)), "not a text file"),
    "a.mobi": (bytes(60) + b"BOOKMOBI", "Kindle.*EPUB"),
    "a.odt": (
        zipped({"mimetype": "application/vnd.oasis.opendocument.text"}),
        r"Save it as \.docx",
    ),
    "a.json": (b'[{"title": "t", "mapping": {}}]', "export of ChatGPT.*Convert"),
    "a.jsonl": (b'{"text": "a"}\n{"te', "cut short"),
    "a.csv": (b'text,id\n"a', "cut short"),
    "a.txt": (("Маяк светит. " * 9 + "я").encode()[:-1], "cut short"),
    "a.epub": (zipped(epub_files() | {"O/the start.xhtml": bytes(range(256))}), "damaged"),
    "a.rar": (b"Rar!\x1a\x07", "Unpack it"),
    "entities.docx": (zipped({"word/document.xml": LAUGHS + "<a>&b;</a>"}), "damaged"),
    "comment.fb2": (FB2.replace("<poem>", "<!-- <poem>").encode(), "cut short"),
    "brace.rtf": (rb"{\rtf1 one}\par two}", "damaged"),
    **{
        f"half of {name}": (SAMPLES[name][: len(SAMPLES[name]) * 2 // 3], "cut short.*again")
        for name in (
            "book.fb2",
            "book.epub",
            "book.docx",
            "book.rtf",
            "book.pdf",
            "result.json",
            "messages.html",
            "rows.json",
        )
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_by_name_with_a_next_step(name, tmp_path):
    contents, message = REFUSED[name]
    with pytest.raises(ModelError, match=f"^(Line . of )?{name}.* {message}"):
        read(saved(tmp_path, name, contents))


def test_damage_that_leaves_the_rest_readable_is_reported(tmp_path):
    chapters = epub_files()
    del chapters["O/the start.xhtml"]
    cases = {
        "a.epub": (zipped(chapters), "lacks its chapter o/the start.xhtml"),
        "a.html": (SAMPLES["book.html"][:-14], "may be cut short"),
        "a.pdf": (pdf([None, [(50, 700, "The keeper counted the boats.")]]), "only pictures (1)"),
    }
    for name, (contents, message) in cases.items():
        assert message in read_and_report(saved(tmp_path, name, contents))[1]


def test_entities_are_neither_fetched_nor_expanded(tmp_path):
    saved(tmp_path, "secret.txt", "SECRET")
    book = f"{LAUGHS}<FictionBook><body><p>&b; &c; <sic></p></body></FictionBook>"
    found, said = read_and_report(saved(tmp_path, "a.fb2", book))
    assert found == ["&b; &c; <sic>"] and "not expanded" in said


def test_archives_have_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_ANY_RATIO_BYTES", 10_000)
    monkeypatch.setattr(sources, "MAX_MEMBERS", 3)
    nested = b"text"
    for _ in range(5):
        nested = zipped({"a.zip": nested})
    cases = {
        "200 times": zipped({"a.txt": "a" * 10**6}),
        "over 200 times": gzip.compress(b"a" * 10**6),
        "more than 3 files": zipped(dict.fromkeys("abcd", "text")),
        "too many archives": nested,
    }
    for message, contents in cases.items():
        with pytest.raises(ModelError, match=message):
            read(saved(tmp_path, "a.zip", contents))


PARAGRAPHS = [
    " ".join(paragraph.split())
    for paragraph in (ROOT / "benchmarks/prose.txt").read_text(encoding="utf-8").split("\n\n")
]
KEPT = {
    "verse": "The sea is asleep and the lamp is alight,\nThe keeper is counting the boats of the night.",
    "long verse": "\n".join(
        f"And the {n} grey boats of the harbour came home on the turn of the tide"
        for n in ("two", "six", "ten", "old")
    )
    + ".",
    "play": "\n\n".join(f"KEEPER.\n{textwrap.fill(PARAGRAPHS[0][n:], 70)}" for n in range(3)),
    "dense play": "\n".join(
        textwrap.fill(f"{name}. {PARAGRAPHS[0]}", 70) for name in ["Mara", "Old Keeper"] * 3
    ),
    "code": "def count(boats):\n    total = sum(boat.size for boat in boats if boat.is_home and boat.is_ok)\n    return total",
    "fenced": f"```\n{textwrap.fill(PARAGRAPHS[0], 70)}\n```",
    "list": "- bread and salt\n- oil for the lamp\n- a new rope.",
}


def wrapped(width, separator="\n\n", **style):
    return separator.join(
        textwrap.fill(p, width, break_on_hyphens=False, **style) for p in PARAGRAPHS
    )


@pytest.mark.parametrize("width", [60, 72, 80, 100])
def test_hard_wrapped_prose_is_joined(width):
    assert unwrapped(wrapped(width))[0] == "\n\n".join(PARAGRAPHS)
    assert unwrapped(wrapped(width, "\n", initial_indent="     "))[0] == "\n".join(PARAGRAPHS)


@pytest.mark.parametrize("kind", KEPT)
def test_verse_plays_and_code_keep_their_lines(kind):
    text, joins = unwrapped(f"{wrapped(70)}\n\n{KEPT[kind]}\n\n{wrapped(70)}")
    assert joins and f"{PARAGRAPHS[-1]}\n\n{KEPT[kind]}\n\n{PARAGRAPHS[0]}" in text


@pytest.mark.parametrize(
    "name", ["model/generation/scheduler.py", "model/validation.py", "start.py"]
)
def test_source_code_saved_as_text_keeps_its_lines(name):
    assert unwrapped((ROOT / name).read_text(encoding="utf-8"))[1] == 0


def test_a_russian_particle_keeps_its_hyphen():
    hyphens = Hyphens("", usually_breaks_words=True)
    ends = [hyphens.line_end(line, "то") for line in ("что-", "Какой-", "мес-", "час-", "чис-")]
    assert ends == ["что-", "Какой-", "мес", "час", "чис"]


def test_one_sentence_on_each_line_is_not_a_wrap():
    text = "\n".join(
        f"the keeper of the lighthouse number {n} counted all the boats." for n in range(50)
    )
    assert unwrapped(text) == (text, 0)


@given(st.lists(st.sampled_from(["\n", "\n\n", "   ", "Word.", "- ", "a word that is long " * 3])))
def test_joining_lines_changes_only_white_space(pieces):
    text = wrapped(70) + "".join(pieces)
    assert unwrapped(text)[0].split() == text.split()


marker = "*** {} OF THE PROJECT GUTENBERG EBOOK MAYAK ***".format


@pytest.mark.parametrize("chunk", [300, 1 << 20])
def test_gutenbergs_wrapper_is_dropped_unless_the_text_is_taken_as_it_is(
    chunk, tmp_path, monkeypatch
):
    monkeypatch.setattr(tidying, "_CHUNK", chunk)
    text = (
        f"Release Date: May\n\n{marker('START')}\n\nProduced by Volunteers\n\n\n{wrapped(70)}\n\n"
        f"End of Project Gutenberg's Mayak\n\n{marker('END')}\n\nGutenberg's licence,\nwrapped."
    )
    found, said = read_and_report(path := saved(tmp_path, "a.txt", text))
    assert found == ["\n\n".join(PARAGRAPHS)] and "Gutenberg" in said and "hard-wrapped" in said
    assert read(path, as_is=True) == [text]
    assert read(path, line_by_line=True) == [line for line in text.split("\n") if line]


@pytest.mark.parametrize("chunk", [300, 1 << 20])
def test_text_around_gutenbergs_books_is_kept(chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(tidying, "_CHUNK", chunk)
    monkeypatch.setattr(reader, "PART", 100)
    licence = "A clause. " * 90 + "\n\nProject Gutenberg asks\nfor this.\n\n"
    book = (
        f"The Project Gutenberg eBook of Mayak\n\nSee gutenberg.org\n\n{marker('START')}\n\n"
        f"Book.\n\n{marker('END')}\n\n{licence * 9}"
    )
    [found] = read(saved(tmp_path, "a.txt", f"Before.\n\n{book}Between.\n\n{book}After."))
    assert found.split() == ["Before.", "Book.", "Between.", "Book.", "After."]


def test_a_gutenberg_book_without_its_end_is_reported(tmp_path):
    found, said = read_and_report(saved(tmp_path, "a.txt", f"{marker('START')}\n\nThe begin"))
    assert found == ["The begin"] and "may be cut short" in said


@pytest.mark.windows
def test_a_pdf_gives_paragraphs_across_pages_without_running_heads(tmp_path):
    prose = PARAGRAPHS[0].replace("'", "")  # the font would give a curly one
    lines = [
        *textwrap.wrap(prose, 70, break_on_hyphens=False),
        "",
        "The sea is asleep,",
        "The lamp is alight.",
    ]
    pages = [
        [
            (50, 800, "A Running Head"),
            *((50, 700 - 12 * n, text) for n, text in enumerate(part) if text),
            (290, 40, str(number)),
        ]
        for number, part in enumerate((lines[:2], lines[2:]), 1)
    ]
    found = read(saved(tmp_path, "a.pdf", pdf(pages)))
    assert found == [f"{prose}\n\nThe sea is asleep,\nThe lamp is alight."]


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_files_are_read_or_refused(name, tmp_path):
    outcomes = fuzz_texts.fuzz(name, range(60), tmp_path)
    assert outcomes["read"] and outcomes["refused"]
