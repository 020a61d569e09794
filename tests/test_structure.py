"""The import rule, and the public surface, which may grow but never lose a line."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import model
import mpu_compat
import solotron
from app import api
from app.commands import options
from model.engine import Model
from model.generation.request import Sample
from model.generation.scoring import Score
from model.training.loop import Outcome
from tests.support import ROOT, python

SNAPSHOT = Path(__file__).with_name("public_surface.txt")


@pytest.mark.parametrize(
    ("package", "barred"),
    [("mpu_compat", {"app", "model"}), ("model", {"app", "gradio"}), ("app", set())],
)
def test_imports_flow_one_way(package, barred):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(package if node.level else node.module.partition(".")[0])
    assert package in imported and not imported & (barred | {"tests", "benchmarks"})


def test_no_part_of_model_imports_a_later_one_or_the_packages_own_name():
    order = "names perplexity errors load_options quiet hub_names report files readers inputs window presets validation lorebook settings machine networks checkpoints tokenization chat backends generation engine loading training __init__".split()  # noqa: SIM905
    for path in (ROOT / "model").rglob("*.py"):
        parts = path.relative_to(ROOT / "model").with_suffix("").parts
        assert not re.search(
            r"""(?m)^\s*from model\b|import_module\(["']model""", path.read_text(encoding="utf-8")
        )
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                for name in names:
                    assert order.index(name.partition(".")[0]) < order.index(parts[0]), path


@pytest.mark.parametrize(
    ("code", "spared"),
    [
        (
            "import app.cli, model, mpu_compat; app.commands.options.build_parser('finetune')",
            "torch",
        ),
        (
            "import app.cli, model; model.load('tests/data/rugpt2-fp16', None, 4).generate('кот')",
            "transformers gradio apex",
        ),
    ],
)
def test_heavy_libraries_are_imported_only_when_needed(code, spared):
    done = python("-c", f"{code}; import sys; print(*sys.modules)")
    assert "model" in done.out.split() and not set(done.out.split()) & set(spared.split()), done.err


def signature(name, function, first=None):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    return re.sub(
        r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(parameters[:first])}"
    )


def public_surface():
    yield from (f"model.{name}" for name in model.__all__)
    yield from (f"solotron.{name}" for name in solotron.__all__)
    for first in (5, 6, 7, None):  # an argument that is added at the end adds a line
        yield signature("model.load", model.load, first)
        yield signature("solotron.load", solotron.load, first)
    yield signature("model.finetune", model.finetune)
    for name in ("encode", "decode", "logits", "generate", "chat", "stream", "score"):
        yield signature(f"Model.{name}", getattr(Model, name))
    yield signature("Model.score", Model.score, 3)
    for record in (Sample, Score, Outcome):
        yield from (f"{record.__name__}.{field.name}" for field in dataclasses.fields(record))
    yield from (
        f"Settings.{name}={field.default}" for name, field in model.Settings.model_fields.items()
    )
    yield from (
        signature(f"mpu_compat.{name}", getattr(mpu_compat, name)) for name in mpu_compat.__all__
    )
    for name, method in vars(mpu_compat.yttm.BPE).items():
        if inspect.isfunction(method) and (name == "__init__" or name[0] != "_"):
            yield signature(f"mpu_compat.yttm.BPE.{name}", method)
    for command in (None, *options.COMMANDS):
        parser = options.build_parser(command)
        yield from (f"{parser.prog} {flag}" for flag in parser._option_string_actions)
    yield from (
        f"{' '.join(route.methods)} {route.path}"
        for route in api.routes(None).routes
        if "{" not in route.path
    )


def test_the_public_surface_is_as_recorded():
    assert sorted(public_surface()) == SNAPSHOT.read_text(encoding="utf-8").splitlines()
