"""Finding the runtimes."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.runtimes.runtime import Runtime


@cache
def all_runtimes() -> dict[str, Runtime]:
    """By name. Each module or package beside this one that has a `RUNTIME` gives one."""
    found = pkgutil.iter_modules([str(Path(__file__).parent)])
    modules = (import_module(f"{__package__}.{module.name}") for module in found)
    return {module.RUNTIME.name: module.RUNTIME for module in modules if hasattr(module, "RUNTIME")}


def find_runtime(given: str) -> Runtime:
    runtime = all_runtimes().get(given.strip().lower())
    if runtime is None:
        raise WeighbridgeError(f"--runtime {given!r} is not one of {', '.join(all_runtimes())}")
    return runtime


def runtime_name(given: str | None) -> str | None:
    return None if given is None else find_runtime(given).name
