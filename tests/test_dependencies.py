"""pyproject.toml declares what the package imports, and nothing else."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
DISTRIBUTIONS = {"google": "protobuf", "humming": "humming-kernels", "yaml": "pyyaml"}
# These files run a runtime's own libraries, in its own environment, and only where they are installed.
BORROWED = {
    "runtimes/mlx/worker.py": {"mlx", "mlx_lm"},
    "runtimes/transformers/worker.py": {"compressed_tensors", "loguru"},
    "runtimes/vllm/worker.py": {"vllm"},
}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_what_is_declared_is_what_is_imported():
    package, project = ROOT / "weighbridge", tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines
    ]
    declared = [Requirement(line) for line in (*project["dependencies"], *extras)]
    modules = {
        module
        for file in package.rglob("*.py")
        for module in {*imported_by(file)} - BORROWED.get(file.relative_to(package).as_posix(), set())
    }
    libraries = modules - sys.stdlib_module_names - {"weighbridge"}
    assert {each.name for each in declared} == {
        DISTRIBUTIONS.get(module, module.replace("_", "-")) for module in libraries
    }
    assert all(any(bound.operator == ">=" for bound in each.specifier) for each in declared)
