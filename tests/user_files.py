"""Small books, data sets and chat exports, and the way that training reads them."""

import io
import json
import zipfile
from contextlib import contextmanager

from model.readers.content import Conversation
from model.training.data import summary
from model.training.data.selection import Selection
from model.training.options import Options

PROSE = "Рыжий кот жил на маяке & считал лодки."
VERSE = "Море спит,\nмаяк горит."
BOOK = f"Глава 1\n\n{PROSE}\n\n{VERSE}\n\nКонец."


@contextmanager
def selected(*paths, **options):
    with Selection(Options(data=paths, **options)) as selection:
        selection.find_speaker()
        selection.start_again()
        yield selection


def documents_of(selection, items):
    """Each text as a string, and each conversation as its (role, content) pairs."""
    found = [
        [turn[:2] for turn in one.turns] if isinstance(one, Conversation) else "".join(one)
        for item in items
        for one in selection.documents(item)
    ]
    return list(filter(None, found))


def read_and_report(*paths, **options):
    with selected(*paths, **options) as selection:
        found = documents_of(selection, [*selection.training, *selection.held_out])
        return found, "\n".join(summary.short_form(selection))


def read(*paths, **options):
    return read_and_report(*paths, **options)[0]


def saved(folder, name, contents):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return out.getvalue()


FB2 = """<?xml version="1.0" encoding="windows-1251"?>
<FictionBook xmlns="http://www.gribuser.ru/xml/fictionbook/2.0" xmlns:l="http://www.w3.org/1999/xlink">
<stylesheet type="text/css">p {font-family: serif}</stylesheet>
<description><title-info><genre>prose</genre><annotation><p>Реклама</p></annotation></title-info></description>
<body><section><title><p>Глава 1</p></title>
<p>Рыжий <emphasis>кот</emphasis><a l:href="#n1" type="note">[1]</a> жил
  на маяке &amp; счи&shy;тал лодки.</p><image l:href="#c.jpg"/>
<poem><stanza><v>Море спит,</v><v>маяк горит.</v></stanza></poem><empty-line/><p>Конец.</p></section></body>
<body name="notes"><section id="n1"><p>Примечание</p></section></body>
<binary id="c.jpg" content-type="image/jpeg">/9j/4AAQSkZJRgABAQAAAQABAAD</binary></FictionBook>"""

_OPENING = """<nav><a href="#a">Оглавление</a></nav><h1>Глава 1</h1>
<p>Рыжий <i>кот</i><a epub:type="noteref" href="#n">1</a> <del>не </del>жил на маяке &amp; считал лодки.
<aside epub:type="footnote" id="n"><p>Примечание</p></aside><script>if (1 < 2) { go() }</script>"""
_ENDING = """<div class="stanza"><div>Море спит,</div><div>маяк горит.</div></div>
<p hidden>Скрыто</p><p>Конец.</p>"""


def page(body):
    return f"<!DOCTYPE html>\n<html><head><title>Сайт</title></head><body>{body}</body></html>"


def epub_files():
    items = {"b": "Текст/b.xhtml", "a": "the%20start.xhtml", "toc": "toc.xhtml", "x": "x.xhtml"}
    manifest = "".join(
        f'<item id="{key}" href="{link}" properties="{"nav" * (key == "toc")}"/>'
        for key, link in items.items()
    )
    spine = '<itemref idref="toc"/><itemref idref="a"/><itemref idref="x" linear="no"/><itemref idref="b"/>'
    return {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="O/c.opf"/></rootfiles></container>',
        "O/c.opf": f"<package><manifest>{manifest}</manifest><spine>{spine}</spine></package>",
        "O/Текст/b.xhtml": page(_ENDING),
        "O/the start.xhtml": page(_OPENING),
        "O/toc.xhtml": page("<p>Оглавление</p>"),
        "O/x.xhtml": page("<p>Обложка</p>"),
    }


def docx_files(body=None, namespace="http://schemas.openxmlformats.org/wordprocessingml/2006/main"):
    def run(text, more=""):
        return f"<w:r>{more}<w:t>{text}</w:t></w:r>"

    body = body or (
        f'<w:p><w:pPr><w:pStyle w:val="TOC1"/></w:pPr>{run("Оглавление")}</w:p>'
        f"<w:p>{run('Глава 1')}</w:p><w:p>{run('Рыжий ')}<w:ins>{run('кот ')}</w:ins>"
        f"<w:del><w:r><w:delText>пёс </w:delText></w:r></w:del><w:moveFrom>{run('лодки')}</w:moveFrom>"
        f"<w:r><w:instrText>PAGE</w:instrText></w:r>{run('тайно ', '<w:rPr><w:vanish/></w:rPr>')}"
        f"{run('жил на маяке &amp; считал ')}<w:moveTo>{run('лодки.')}</w:moveTo></w:p><w:p/>"
        f"<w:p>{run('Море спит,')}{run('маяк горит.', '<w:br/>')}</w:p><w:p><m:AlternateContent>"
        f"<m:Choice><w:txbxContent><w:p>{run('Конец.')}</w:p></w:txbxContent></m:Choice>"
        f"<m:Fallback><w:p>{run('Конец.')}</w:p></m:Fallback></m:AlternateContent></w:p>"
    )
    document = (
        f'<w:document xmlns:w="{namespace}" xmlns:m="urn:m"><w:body>{body}</w:body></w:document>'
    )
    return {"[Content_Types].xml": "<Types/>", "word/document.xml": document}


def _in_cp1251(text):
    return "".join(c if c.isascii() else f"\\'{c.encode('cp1251').hex()}" for c in text)


RTF = _in_cp1251(
    r"{\rtf1\ansi\ansicpg1252\deff1{\fonttbl{\f0\fcharset0 Arial;}{\f1\fcharset204 Times;}}"
    r"{\stylesheet{\s1 Заголовок;}}{\*\generator Word}{\header Колонтитул\par}Глава 1\par "
    r"Рыжий {\b \u1082?\u1086\'ee\uc0\u1090 } {\deleted не }{\v тайно }жил{\footnote Примечание} "
    r"на маяке & считал лодки.{\pict\bin3 }}}}\par\par Море спит,\line маяк горит.\par Конец.}"
)


def pdf(pages):
    """Each page is its lines, as (left, bottom, text) in 10-point Courier, or None for a picture."""
    objects = ["<</Type/Catalog/Pages 2 0 R>>", "", "<</Type/Font/Subtype/Type1/BaseFont/Courier>>"]
    for lines in pages:
        drawn = "".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET\n" for x, y, text in lines or ())
        drawn = drawn or "500 0 0 700 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI"
        objects.append(f"<</Length {len(drawn)}>>\nstream\n{drawn}\nendstream")
        objects.append(
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<</Font<</F 3 0 R>>>>"
            f"/Contents {len(objects)} 0 R>>"
        )
    kids = " ".join(f"{5 + 2 * n} 0 R" for n in range(len(pages)))
    objects[1] = f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"
    text, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    ending = f"trailer\n<</Size {size}/Root 1 0 R>>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {size}\n{table}{ending}".encode()


DAY = 86400
TALK = [  # the speaker, the time and the text
    ("Борис", 0, "Привет!"),
    ("Борис", 60, "Ты где?\nЖду & жду"),
    ("Анна К", 120, "На маяке"),
    ("Анна К", DAY + 300, "Доброе утро"),
    ("Борис", DAY + 360, "Доброе"),
]
CONVERSATIONS = [
    [("user", "Привет!\nТы где?\nЖду & жду"), ("assistant", "На маяке")],
    [("assistant", "Доброе утро"), ("user", "Доброе")],
]


def telegram_chat(talk=TALK, kind="personal_chat"):
    def message(name, time, text, **more):
        sender = {"from": name, "from_id": f"user{len(name)}"}
        return {"type": "message", "date_unixtime": str(time), **sender, "text": text, **more}

    messages = [
        {"type": "service", "actor": "Борис", "action": "phone_call", "text": ""},
        message("Борис", 0, "Чужое", forwarded_from=None),
        message("Борис", 0, "", photo="(File not included.)"),
        *(
            message(n, time, [text[:2], {"type": "bold", "text": text[2:]}])
            for n, time, text in talk
        ),
    ]
    return {"name": "Борис", "type": kind, "id": 5, "messages": messages}


def telegram_page(talk, last=None, title="Борис"):
    """`last` wrote the message before these."""
    blocks = [
        '<div class="message service" id="message-1"><div class="body details">1 May</div></div>',
    ]
    for name, time, text in talk:
        clock = f"{1 + time // DAY:02}.05.2024 00:{time % DAY // 60:02}:00 UTC+03:00"
        sender = f'<div class="from_name">\n{name} \n</div>' * (name != last)
        body = f'<div class="text">\n{(text or "").replace("&", "&amp;").replace(chr(10), "<br>")}\n</div>'
        if text is None:
            body = '<div class="forwarded body"><div class="from_name">Газета</div><div class="text">Чужое</div></div>'
        blocks.append(
            f'<div class="message default clearfix{" joined" * (name == last)}"><div class="body">'
            f'<div class="pull_right date details" title="{clock}">00:00</div>{sender}'
            f'<div class="reply_to details">In reply to <a>this</a></div>{body}</div></div>'
        )
        last = name
    header = f'<div class="page_header"><div class="content"><div class="text bold">\n{title}\n</div></div></div>'
    return page(
        f'{header}<div class="page_body chat_page"><div class="history">{"".join(blocks)}</div></div>'
    )


def whatsapp(stamp="{day:02}.05.2024, 00:{minute:02} - ", media="<Без медиафайлов>"):
    entries = [("Борис", 0, media), *TALK]
    lines = (
        stamp.format(day=1 + time // DAY, minute=time % DAY // 60) + f"{name}: {text}\n"
        for name, time, text in entries
    )
    return stamp.format(day=1, minute=0) + 'Борис создал группу "Маяк: чат"\n' + "".join(lines)


def as_json(value):
    return json.dumps(value, ensure_ascii=False, indent=1)


SAMPLES = {  # a sound file of each format whose parser is ours
    "book.fb2": FB2.encode("cp1251"),
    "book.epub": zipped(epub_files()),
    "book.docx": zipped(docx_files()),
    "book.rtf": RTF.encode(),
    "book.html": page(_OPENING + _ENDING).encode(),
    "book.pdf": pdf([[(50, 700, "The keeper of the lighthouse counted boats.")]]),
    "result.json": as_json(telegram_chat()).encode(),
    "messages.html": telegram_page(TALK).encode(),
    "chat.txt": whatsapp().encode(),
    "rows.json": as_json(
        [
            {"conversations": [{"from": "human", "value": "а"}, {"from": "gpt", "value": "б"}]},
            {"instruction": "в", "output": "г", "history": [["д", "е"]]},
            {"text": "ж"},
        ]
    ).encode(),
}
