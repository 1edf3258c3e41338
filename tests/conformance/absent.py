"""Stand-ins for the compiled and GPU-only packages that a loader imports, and does not call while loading."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock


class _Anything(type):
    """A class that can be inherited from, and has every attribute, as an enum might."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return MagicMock(name=name)

    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}


class _Module(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper() and not name.isupper()
        value = _Anything(name, (), {"__init__": lambda *_, **__: None}) if is_class else MagicMock(name=name)
        setattr(self, name, value)
        return value


class _Finder(MetaPathFinder, Loader):
    def __init__(self, covers):
        self._covers = covers

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if self._covers(name) else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def is_inside(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def stand_in_where(covers):
    sys.meta_path.insert(0, _Finder(covers))


def stand_in_for(*packages):
    stand_in_where(lambda name: is_inside(name, packages))
