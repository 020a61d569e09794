import re
import shlex

import pytest

from app.commands import options
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("command", ["generate", "finetune"])
def test_the_manual_shows_the_real_help(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    manual = (ROOT / f"docs/{command}.md").read_text(encoding="utf-8")
    assert options.build_parser(command).format_help() in manual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)$", target.read_text(encoding="utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
    for start, rest in re.findall(
        r"(?m)^(python start\.py(?! test)|solotron|generate)(.*)", text.replace("\\\n", "")
    ):
        options.parse(["generate"] * (start == "generate") + shlex.split(rest, comments=True))
