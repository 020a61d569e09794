"""Finds the messages in the source that the page can show."""

import ast
import re

from tests.support import ROOT

SOURCES = """app/batches/excel.py app/batches/prompts.py app/commands/doctor.py app/facts.py
    app/files.py app/job.py app/worker.py app/ui model mpu_compat/files mpu_compat/gpu.py mpu_compat/yttm_file.py"""
WITH_ARGUMENTS = {"Message", "ReadAs", "WindowSlid"}
# These make a template of a literal that is their first argument.
WITHOUT_ARGUMENTS = {
    *("ModelError", "SettingError", "CheckpointError", "OutOfMemory", "NotFinite", "GpuLost"),
    *("Unsupported", "notice"),
}


def trees():
    for top in map(ROOT.joinpath, SOURCES.split()):
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            yield path.relative_to(ROOT).as_posix(), ast.parse(path.read_bytes())


def callee(node):
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", "")


def calls(tree):
    """The calls in it that make a message, each with its first argument."""
    for node in ast.walk(tree):
        if callee(node) in WITH_ARGUMENTS | WITHOUT_ARGUMENTS and node.args:
            yield node, node.args[0]


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def templates():
    """Each template, with its file and the number of its arguments."""
    for path, tree in trees():
        for call, first in calls(tree):
            if is_text(first):
                yield (
                    first.value,
                    path,
                    len(call.args) - 1 if callee(call) in WITH_ARGUMENTS else 0,
                )


def loose_sentences(node, allowed):
    """The sentences under `node` that are neither docstrings nor among the nodes `allowed`."""
    if node in allowed or (isinstance(node, ast.Expr) and is_text(node.value)):
        return
    if isinstance(node, ast.JoinedStr) or is_text(node):
        parts = getattr(node, "values", [node])
        text = "".join(part.value if is_text(part) else "{}" for part in parts)
        if re.search(r"[a-z}] [a-z]{2}.*\.$", text, re.DOTALL):
            yield text
    else:
        for child in ast.iter_child_nodes(node):
            yield from loose_sentences(child, allowed)
