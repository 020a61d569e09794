"""Chat exports and data sets become conversations of one form."""

import csv
import io
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.batches import excel
from model import ModelError
from model.readers.chats.telegram_json import _with_valid_escapes
from model.readers.json_stream import JsonStream
from tests.user_files import (
    CONVERSATIONS,
    SAMPLES,
    TALK,
    as_json,
    read,
    read_and_report,
    saved,
    selected,
    telegram_chat,
    telegram_page,
    whatsapp,
    zipped,
)

EXPORTS = {
    "result.json": SAMPLES["result.json"],
    "renamed.txt": SAMPLES["result.json"],
    "messages.html": telegram_page([("Борис", 0, None), *TALK]),
    "pages.zip": zipped(
        {
            "Chat/messages10.html": telegram_page(TALK[3:], "Анна К"),
            "Chat/messages2.html": telegram_page(TALK[1:3], "Борис"),
            "Chat/messages.html": telegram_page(TALK[:1]),
            "Chat/files/attached.txt": "Чужое",
        }
    ),
    "android.txt": whatsapp(),
    "american.txt": whatsapp("5/{day}/24, 12:{minute:02}\u202fAM - ", "IMG-1.jpg (file attached)"),
    "spanish.txt": whatsapp("{day}/5/24 12:{minute:02} p.\xa0m. - ", "<Multimedia omitido>"),
    "bulgarian.txt": whatsapp("{day}.05.24 г., 21:{minute:02} ч. - ", "<Media omitted>"),
    "finnish.txt": whatsapp("{day}.5.2024 klo 21.{minute:02} - ", "<Media omitted>"),
    "ios.zip": zipped(
        {
            "_chat.txt": whatsapp(
                "\u200e[2024-05-{day:02}, 9:{minute:02}:43] ", "\u200eimage omitted"
            ),
            "00000012-attached.txt": "Чужое",
        }
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_of_a_chat_gives_the_same_conversations(name, tmp_path):
    assert read(saved(tmp_path, name, EXPORTS[name]), speaker="анна") == CONVERSATIONS


@pytest.mark.parametrize("speaker", [None, "Вера"])
def test_an_unclear_speaker_gets_the_list(speaker, tmp_path):
    with pytest.raises(ModelError, match=r"--speaker.*Борис \(3\), Анна К \(2\)"):
        read(saved(tmp_path, "result.json", SAMPLES["result.json"]), speaker=speaker)


def test_a_channel_is_plain_texts(tmp_path):
    posts = [("Маяк", time, text) for _, time, text in TALK]
    channel = as_json(telegram_chat(posts, "public_channel"))
    for name, contents in {"a.json": channel, "a.html": telegram_page(posts, title="Маяк")}.items():
        assert read(saved(tmp_path, name, contents)) == [text for *_, text in TALK]


def test_a_whole_account_teaches_its_owner_and_no_login_codes(tmp_path):
    codes = telegram_chat(
        [("Telegram", 0, "Code 12345"), ("Анна К", 1, "ok")], "verification_codes"
    )
    strangers = telegram_chat([("Ян", 0, "Купите"), ("Лев", 1, "Нет")], "private_group")
    account = {
        "about": "Here is the data you requested.",
        "personal_information": {"user_id": 6, "first_name": "Анна", "last_name": "К"},
        "contacts": {"list": [{"first_name": "Борис"}]},
        "chats": {"about": "", "list": [codes, strangers]},
        "left_chats": {"list": [telegram_chat()]},
    }
    found, said = read_and_report(saved(tmp_path, "result.json", as_json(account)))
    assert found == CONVERSATIONS and "will learn to write like Анна К" in said


def test_telegrams_rich_messages_deleted_accounts_and_invalid_escapes(tmp_path):
    bold = {"type": "bold", "text": {"type": "plain", "text": "два"}}
    blocks = [
        {"type": "paragraph", "text": {"type": "concat", "text": [{"text": "раз "}, bold]}},
        {"type": "list", "items": [{"content": "text", "text": {"text": "три"}}]},
    ]
    chat = telegram_chat([]) | {
        "messages": [
            {"type": "message", "from": None, "from_id": "user9", "text": "a\\x41 BELL b"},
            {
                "type": "message",
                "from": "Я",
                "from_id": "user1",
                "rich_message": {"blocks": blocks},
            },
        ]
    }
    path = saved(tmp_path, "a.json", as_json(chat).replace("BELL", "\\x07"))
    assert read(path, speaker="user9") == [[("assistant", "a\\x41  b"), ("user", "раз два\nтри")]]


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("\u200eIMG-1.jpg (файл добавлен)\nНа даче", "\nНа даче"),
        ("\u200e@\u2068Bob\u2069 come", "\n@Bob come"),
        ("see report.pdf (the new one)", "\nsee report.pdf (the new one)"),
        ("<sarcasm>", "\n<sarcasm>"),
        ("ok <Se editó este mensaje.>", "\nok"),
        ("POLL:\nDinner?\nOPTION: yes (1 vote)", ""),
        ("a.pdf • \u200e3 pages \u200edocument omitted", ""),
        ("\u200eVoice call. \u200e2 min", ""),
    ],
)
def test_whatsapps_own_words_are_told_from_speech(written, kept, tmp_path):
    export = "".join(f"01.05.2024, 21:00 - Anna: {text}\n" for text in ("hi", written))
    assert read(saved(tmp_path, "a.txt", export)) == [[("assistant", f"hi{kept}")]]


def test_a_quotation_in_telegrams_html_has_lines_of_its_own(tmp_path):
    export = telegram_page([("Я", 0, "TEXT")]).replace("TEXT", "a<br><blockquote>b</blockquote>c")
    assert read(saved(tmp_path, "a.html", export)) == [[("assistant", "a\nb\nc")]]


def test_a_log_is_not_a_chat(tmp_path):
    log = "01.05.2024 10:00 - INFO: started\n01.05.2024 10:01 - ERROR: stopped"
    assert read(saved(tmp_path, "a.txt", log)) == [log]


def in_parts(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=4), st.integers(1, 9), st.booleans())
def test_streamed_json_equals_json_read_at_once(values, size, escaped):
    parts = _with_valid_escapes(in_parts(json.dumps(values, ensure_ascii=escaped), size))
    assert list(JsonStream(parts, "a").values()) == values


DIALOGUE = [("system", "Кратко."), ("user", "Где кот?\nСейчас"), ("assistant", "На маяке.")]
MESSAGES = [{"role": role, "content": content} for role, content in DIALOGUE]
SYSTEM = {"system": "Кратко."}
ROWS = {
    "OpenAI": {"messages": MESSAGES},
    "parts": {
        "messages": [{"role": r, "content": [{"type": "text", "text": c}]} for r, c in DIALOGUE]
    },
    "ShareGPT": SYSTEM
    | {
        "conversations": [
            {"from": "human", "value": "Где кот?\nСейчас"},
            {"from": "gpt", "value": "На маяке."},
        ]
    },
    "Alpaca": SYSTEM
    | {"instruction": "Где кот?", "input": "Сейчас", "output": "На маяке.", "text": "### …"},
    "Dolly": SYSTEM
    | {"instruction": "Где кот?", "context": "Сейчас", "response": "На маяке.", "category": "qa"},
    "completion": SYSTEM | {"prompt": "Где кот?\nСейчас", "completion": "На маяке."},
    "lists": {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
    "preferences": {"prompt": MESSAGES[:2], "chosen": MESSAGES, "rejected": MESSAGES[:1]},
    "preferences beside messages": {"messages": MESSAGES, "chosen": MESSAGES},
    "Russian": SYSTEM | {"Вопрос": "Где кот?\nСейчас", "Ответ": "На маяке."},
}


def as_table(row):
    return [list(row), [cell if isinstance(cell, str) else as_json(cell) for cell in row.values()]]


def as_csv(row):
    csv.writer(text := io.StringIO(), delimiter=";").writerows(as_table(row))
    return text.getvalue().encode("utf-8-sig")


def as_parquet(row):
    from arro3.core import Array, DataType, Table
    from arro3.io import write_parquet

    columns = {name: Array([cell], DataType.string()) for name, cell in zip(*as_table(row))}
    write_parquet(Table.from_pydict(columns), out := io.BytesIO())
    return out.getvalue()


CONTAINERS = {
    "a.json": lambda row: as_json([row]),
    "wrapped.json": lambda row: as_json({"version": 1, "data": [row]}),
    "a.jsonl": json.dumps,
    "renamed.txt": json.dumps,
    "a.csv": as_csv,
    "a.xlsx": lambda row: excel.write(as_table(row)),
    "a.parquet": as_parquet,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_schema_in_every_container_gives_the_same_conversation(container, tmp_path):
    for schema, row in ROWS.items():
        assert read(saved(tmp_path, container, CONTAINERS[container](row))) == [DIALOGUE], schema


@pytest.mark.windows
def test_a_parquet_file_is_closed_and_a_cut_one_is_refused(tmp_path):
    path = saved(tmp_path, "a.parquet", as_parquet({"text": "кот"}))
    assert read(path) == ["кот"]
    path.unlink()
    with pytest.raises(ModelError, match=r"a\.parquet is cut short"):
        read(saved(tmp_path, "a.parquet", as_parquet({"text": "кот"})[:-30]))


def test_alpacas_input_is_optional_but_a_misspelt_column_is_not(tmp_path):
    rows = [{"instruction": "a", "output": "b"}, {"instruction": "c", "input": "d", "output": "e"}]
    path = saved(tmp_path, "a.json", as_json(rows))
    assert read(path) == [
        [("user", "a"), ("assistant", "b")],
        [("user", "c\nd"), ("assistant", "e")],
    ]
    assert read(path, text_column=["instruction", "input", "output"]) == ["a\nb", "c\nd\ne"]
    with pytest.raises(ModelError, match="no column 'inptu'"):
        read(path, text_column=["instruction", "inptu"])


def test_rows_with_nothing_good_to_learn_are_counted(tmp_path):
    rows = [{"prompt": "a", "completion": "b", "label": False}, {"prompt": "a", "completion": ""}]
    found, said = read_and_report(saved(tmp_path, "a.json", as_json([*rows, {"text": "c"}])))
    assert found == ["c"] and "bad answers (1), rows without an answer (1)" in said


@pytest.mark.parametrize("column", [list, lambda cells: dict(enumerate(cells))])
def test_json_stored_by_column_gives_its_rows(column, tmp_path):
    path = saved(tmp_path, "a.json", as_json({"question": column("ab"), "answer": column("cd")}))
    assert read(path) == [[("user", q), ("assistant", a)] for q, a in ("ac", "bd")]


def test_every_part_of_the_question_is_read_and_other_columns_are_named(tmp_path):
    table = "Инструкция,Контекст,Вопрос,Ответ,Тема\nи,к,в,о,т"
    found, said = read_and_report(saved(tmp_path, "a.csv", table))
    assert found == [[("user", "и\nк\nв"), ("assistant", "о")]] and "not used: Тема." in said


def test_answers_of_weight_0_and_reasoning_are_kept_for_training(tmp_path):
    bad, good = (
        MESSAGES[2] | {"content": "?", "weight": 0},
        MESSAGES[2] | {"reasoning_content": "!"},
    )
    row = json.dumps({"messages": [*MESSAGES[:2], bad, good]})
    with selected(saved(tmp_path, "a.jsonl", row)) as selection:
        [found] = selection.documents(selection.training[0])
    assert [(turn.weight, turn.reasoning_content) for turn in found.turns[2:]] == [
        (0, None),
        (None, "!"),
    ]


def test_a_workbooks_errors_and_headerless_sheets_are_left_out_saying_so(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Вопрос", "Ответ"], ["a", "b"], ["c", "#N/A"], ["=1+1", "d"]):
        book.active.append(row)
    book.create_sheet("More").append(["e", "f"])
    book.save(tmp_path / "a.xlsx")
    found, said = read_and_report(tmp_path / "a.xlsx")
    assert found == [[("user", "a"), ("assistant", "b")]]
    assert "a formula's error (2)" in said and "The sheet 'More' of a.xlsx" in said


def test_an_unknown_role_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"Line 1 of a\.jsonl has the role 'narrator'"):
        read(saved(tmp_path, "a.jsonl", json.dumps({"messages": [{"role": "narrator"}]})))
