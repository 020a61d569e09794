"""Lets this package be imported as `model` or as `solotron`, so its own imports are relative.

A program that uses both names must get one set of classes, so the name that is imported second
becomes an alias for the modules of the first.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_OTHER_NAME = {"model": "solotron", "solotron": "model"}


class _Alias:
    """Finds and loads `name.anything` as the same module of `package`."""

    def __init__(self, name: str, package: ModuleType) -> None:
        self._name, self._package = name, package

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        ours = name.startswith(f"{self._name}.") and sys.modules.get(self._name) is self._package
        return ModuleSpec(name, self) if ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        real_name = self._package.__name__ + module.__name__.removeprefix(self._name)
        sys.modules[module.__name__] = importlib.import_module(real_name)


def share_with_other_name(name: str, file: str) -> None:
    """Makes `name` an alias if this package is already imported under its other name.

    The package calls this as it is imported, with its `__name__` and `__file__`.
    """
    other = sys.modules.get(_OTHER_NAME.get(name, ""))
    other_file = getattr(other, "__file__", None)
    if other and other_file and os.path.realpath(other_file) == os.path.realpath(file):
        sys.modules[name] = other
        sys.meta_path.insert(0, _Alias(name, other))
