"""The page's words and messages, held against the source that they come from."""

import ast
import json
import pickle
import re
import string

import pytest

from app.ui import controls, labels
from app.ui.batch_records import About
from app.ui.messages import catalogue
from app.ui.routes import STATIC
from app.ui.translations import RUSSIAN, Words
from model.errors import ModelError, SettingError
from model.readers import encodings
from model.report import Stage
from mpu_compat.messages import Message, with_template
from tests import message_sources as sources

TEMPLATES = {template: count for template, _, count in sources.templates()}
WITHOUT_THEIR_FLAG = {"The files given as {} contain no text. Give others."}
OF_THE_SYSTEM = {
    "No space left on device",
    "Permission denied",
    "Access is denied",
    "No such file or directory",
}


def test_every_message_has_its_russian():
    with_words = {template for template in TEMPLATES if re.search("[a-zA-Z]{2}", template)}
    assert len(with_words) > 500 and not {*with_words, *Stage} - catalogue("ru").keys()


@pytest.mark.parametrize("language", ["en", "ru"])
def test_no_listed_message_has_left_the_source(language):
    assert not catalogue(language).keys() - {*TEMPLATES, *Stage, *OF_THE_SYSTEM}


def test_no_message_is_put_together_where_its_template_would_be_lost():
    loose = []
    for path, tree in sources.trees():
        firsts = [first for _, first in sources.calls(tree)]
        loose += [
            (path, ast.unparse(n)) for n in firsts if isinstance(n, ast.JoinedStr | ast.BinOp)
        ]
        if not path.endswith(("ui/russian.py", "commands/doctor.py")):  # no page's messages
            sentences = sources.loose_sentences(tree, allowed=set(firsts))
            loose += [(path, text) for text in sentences if text not in RUSSIAN]
    assert not loose


def fields_of(wording):
    """The place of each argument that it uses, with the format."""
    fields = [
        (name, spec) for _, name, spec, _ in string.Formatter().parse(wording) if name is not None
    ]
    return [(int(name or place), spec) for place, (name, spec) in enumerate(fields)]


@pytest.mark.parametrize(("language", "forms"), [("en", 2), ("ru", 3)])
def test_every_wording_takes_its_templates_arguments(language, forms):
    for template, count in TEMPLATES.items():
        if count:
            fields = fields_of(catalogue(language).get(template, template))
            assert len(fields_of(template)) == count, template
            assert {place for place, _ in fields} <= set(range(count)), template
            assert len(fields) == count or template in WITHOUT_THEIR_FLAG, template
            assert all(spec.count("|") in (0, forms - 1) for _, spec in fields), template


def test_the_russian_names_no_flag():
    assert not [text for text in catalogue("ru").values() if re.search(r"(?<!\w)--[a-z]", text)]


def test_every_word_of_the_scripts_has_its_russian():
    source = "".join(path.read_text(encoding="utf-8") for path in STATIC.glob("*.js"))
    tables = "".join(
        re.findall(
            r"const (?:ENDINGS|KINDS|STATES|VERDICTS|WARNINGS) = \{(.*?)\};", source, re.DOTALL
        )
    )
    used = {*re.findall(r'say\("(.+?)"[,)]', source), *re.findall(r': "(.+?)"', tables)}
    assert len(used) > 50 and not used - RUSSIAN.keys()


@pytest.mark.parametrize("value", [-1e9, 1e9, 0.5, "x" * 100_001, "x\n" * 1001, "9" * 30])
def test_any_fault_in_a_setting_is_in_russian_and_names_its_field(value):
    say, faults = Words("ru"), 0
    for name in controls.SHOWN:
        if controls.describe(name, say)["kind"] != ("text" if isinstance(value, str) else "number"):
            continue
        try:
            controls.settings_from({name: value})
        except SettingError as error:
            message, faults = say.message(str(error)), faults + 1
            label = say.setting(name)[0]
            assert f"«{label}»" in message
            assert not re.search(r"[a-wyz]{2}", message.replace(label, "")), message
    assert faults


@pytest.mark.parametrize(
    "name", ["А. С. Пушкин. Том 1. Стихи.txt", "Split it. --model {0}.csv", "none"]
)
def test_names_stay_as_they_are_and_parts_are_translated(name):
    where = Message("Line {} of {}", 3, name)
    error = ModelError(Message("{} is longer than {:,} characters. Shorten it.", where, 100_000))
    assert str(error) == f"Line 3 of {name} is longer than 100,000 characters. Shorten it."
    said = f"Строка 3 файла {name}: больше 100\xa0000 символов. Сократите текст."
    assert Words("ru").message(str(error)) == said
    assert Words("ru").message(str(pickle.loads(pickle.dumps(error)))) == said


def test_a_notice_about_a_file_with_full_stops_in_its_name_is_all_russian(tmp_path, notices):
    path = tmp_path / "А. С. Пушкин. Том 1. Стихи.txt"
    path.write_bytes(
        "Мороз и солнце; день чудесный! Ещё ты дремлешь, друг прелестный.".encode("cp1251")
    )
    encodings.decode(path.read_bytes(), path.name)
    said = Words("ru").message(notices[0])
    assert said.startswith(f"Файл {path.name} прочитан") and "wrong" not in said


def test_an_unlisted_message_stays_whole_in_english():
    for text in ("Give up. Download it again.", "A {brace}."):
        assert Words("ru").message(str(ModelError(text))) == text


@pytest.mark.parametrize(
    ("count", "english", "russian"),
    [
        (1, "1 day", "1 день"),
        (3, "3 days", "3 дня"),
        (5, "5 days", "5 дней"),
        (12, "12 days", "12 дней"),
        (111, "111 days", "111 дней"),
        (1021, "1,021 days", "1\xa0021 день"),
    ],
)
def test_nouns_agree_with_their_numbers(count, english, russian):
    message = Message("about {:day|days}", count)
    assert message == Words("en").message(message) == f"about {english}"
    assert Words("ru").message(message) == f"примерно {russian}"


def test_a_stored_message_can_still_be_translated():
    message = Message("{} Close other programs.", Message("the GPU has {:.1f} GiB free", 1.5))
    stored = json.loads(json.dumps(About(error=message, notices=[message]).model_dump(mode="json")))
    about = About(**stored)
    assert stored["error"] == message
    for text in (about.error, *about.notices):
        assert (
            Words("ru").message(text) == "на видеокарте свободно 1,5 ГиБ Закройте другие программы."
        )


@pytest.mark.parametrize(
    "stored", [None, [], 7, ["Other text."], ["{} {}", 1], [3, 4], ["{:d}", "x"]]
)
def test_stored_text_without_a_sound_template_stays_as_it_is(stored):
    assert type(text := with_template("As it was.", stored)) is str and text == "As it was."


def test_a_setting_with_no_translation_still_has_a_control(monkeypatch):
    monkeypatch.delitem(labels.SETTINGS, "min_p")
    described = controls.describe("min_p", Words("ru"))
    assert (described["label"], described["kind"]) == ("Min p", "number")
