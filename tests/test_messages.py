"""The page's words and messages, held against the source that they come from."""

import ast
import re
import tomllib

import pytest

from app.ui import controls, translations
from app.ui.messages import catalogue
from app.ui.routes import STATIC
from app.ui.translations import RUSSIAN, Words
from model.errors import SettingError
from tests.support import ROOT

ON_THE_PAGE = """app/batches/prompts.py app/files.py app/job.py app/worker.py app/ui model
    mpu_compat/files mpu_compat/yttm_file.py"""
# What only the commands and Python's callers can meet: whole files, then beginnings of sentences.
NOT_ON_THE_PAGE = """app/ui/translations.py model/__init__.py model/loading/export.py
    model/generation/scoring.py model/training/learners/new_models.py model/training/learners/new_tokenizers.py"""
NOT_SHOWN = """Saving the training|Ctrl-C again|Give one column|There are more than {} texts
Give a part of them|Drop the empty|Ids must|There is no preset|There is no setting|do_sample
{} is given twice|Give one.|Give between|`stream`|Use `generate` for|Give one context
The text is too short|Give one of|The tokenizer has no token for {} parts|They are scored
The ids in logit_bias|Give the model as a path|This will take|{} exists already|Give a new folder
Give --output|These are not the texts|Leave out --data|--eval-data|Training {}, on|Going on from
The model has started to overfit|More text would|--block-size|Give {} at most|A new model has
Leave out --method|{} holds an earlier|Add --resume|There is no run to resume in {}, so
The model needs {}, which|Give another --output|This run began|Leave it out, or|There is no option
The options are"""
# These are listed in the forms that they take.
COMPOSED = """{} has {} {}.|{} is {}.|{}, such as|{}, so the model will|{} is not a file or folder here
{} is an adapter, and|It has no tokenizer"""


def texts_in(node):
    """The strings of some code but its docstrings, with {} for what varies."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.JoinedStr):
        yield "".join(
            getattr(part, "value", "") if isinstance(part, ast.Constant) else "{}"
            for part in node.values
        )
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def sentences():
    for top in map(ROOT.joinpath, ON_THE_PAGE.split()):
        for path in top.rglob("*.py") if top.is_dir() else [top]:
            if path.relative_to(ROOT).as_posix() not in NOT_ON_THE_PAGE.split():
                for text in texts_in(ast.parse(path.read_bytes())):
                    for part in re.split(r"(?<=\.)(?:\{\})?\s+", text):
                        part = re.sub(r"^(\{\}|\s)+(?=[A-Z])", "", part)
                        if re.search(r"[a-z]{2}.* .*\.$|^\w+ \w+\.$", part):
                            yield part


def test_every_sentence_has_its_russian_and_names_no_flag():
    excused = tuple(re.split(r"[|\n]", f"{NOT_SHOWN}|{COMPOSED}"))
    shown = {one for one in sentences() if not one.startswith(excused)}
    shown = {
        one for one in shown if one not in " ".join(RUSSIAN) and not re.match(",|is |it |the ", one)
    }
    assert len(shown) > 300 and not shown - catalogue("ru").keys()
    for language in ("en", "ru"):
        worded = (Words(language).message(key.replace("{}", "1")) for key in catalogue("ru"))
        assert not [text for text in worded if re.search(r"(?<!\w)--[a-z]|_new_tokens", text)]


@pytest.mark.parametrize("language", ["en", "ru"])
def test_no_listed_sentence_has_left_the_source(language):
    path = ROOT / f"app/ui/messages/{language}.toml"
    listed = tomllib.loads(path.read_text(encoding="utf-8"))["sentences"]
    assert not listed.keys() - set(sentences())


def test_every_word_of_the_scripts_has_its_russian():
    source = "".join(path.read_text(encoding="utf-8") for path in STATIC.glob("*.js"))
    tables = "".join(
        re.findall(r"const (?:ENDINGS|STATES|WARNINGS) = \{(.*?)\};", source, re.DOTALL)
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


def test_names_stay_as_they_are_and_parts_are_translated():
    name = "Гл. 1. Split it. --model {0}.csv"
    said = Words("ru").message(f"Line 3 of {name} has no prompt and is left out, as are 2 more.")
    assert said == f"Строка 3 файла {name}: текста нет, строка пропущена (и ещё таких: 2)."
    assert Words("ru").message("Unheard of. Split it.") == "Unheard of. Разделите его на части."


def test_a_setting_with_no_translation_still_has_a_control(monkeypatch):
    monkeypatch.delitem(translations._SETTINGS, "min_p")
    described = controls.describe("min_p", Words("ru"))
    assert (described["label"], described["kind"]) == ("Min p", "number")
