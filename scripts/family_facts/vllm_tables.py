"""What vLLM's model classes fuse, and which Linears they build without a quantization config.

`python -m scripts.family_facts.vllm_tables PACKAGE` reads the source in vLLM's package folder, and runs none
of it: many of the tables are local to a `load_weights`, and many classes build only beside a GPU.
Only what names Linears of the model type's own entry is kept, which leaves out the towers' tables.
Where vLLM's real load of a type is on record, that corrects the reading.
"""

import ast
import json
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from scripts.family_facts.toml_text import toml
from weighbridge.families.name_rules import FUSED_PARTS

FOLDER = Path(__file__).parents[2] / "weighbridge" / "families"
_MODEL_CODE = re.compile(r"vllm\.(models|model_executor\.(models|layers\.(mamba|sparse_attn_indexer)))\b")
_NOT_THE_DECODER = re.compile(
    r"Vis(ion|ual)|Vi[Tt]|Audio|Speech|Image|Video|Siglip|CLIP|Encoder|Projector|Resampler|Merger|Adapter"
    r"|Process|Dummy|Supports|MultiModal(?!Mixin)|Multimodal|Conformer|Connector"
)
_NAME = re.compile(r"\.?[a-z_]\w*(\.[a-z_]\w*)*\.?")

Definition = tuple[str, ast.AST]


@cache
def _nodes(definition: ast.AST) -> list[ast.AST]:
    return [
        node
        for node in ast.walk(definition)
        if isinstance(node, ast.Name | ast.Assign | ast.Dict | ast.Tuple)
    ]


def _imports(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        yield from (
            _imports(statement.body + statement.orelse) if isinstance(statement, ast.If) else [statement]
        )


class Package:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tree, self._scope = cache(self._parse), cache(self._names_in)

    def _path(self, module: str) -> Path:
        path = self._folder.joinpath(*module.split(".")[1:])
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def _parse(self, module: str) -> ast.Module:
        path = self._path(module)
        return ast.parse(path.read_bytes() if path.is_file() else "")

    def _names_in(self, module: str) -> dict[str, ast.AST | tuple[str, str]]:
        """Where each platform imports its own class, the last one is NVIDIA's."""
        names: dict[str, ast.AST | tuple[str, str]] = {}
        for node in _imports(self.tree(module).body):
            if isinstance(node, ast.ImportFrom):
                package = module.split(".") + [""] * (self._path(module).name == "__init__.py")
                origin = ".".join([*(package[: -node.level] if node.level else ()), node.module or ""])
                names |= {alias.asname or alias.name: (origin, alias.name) for alias in node.names}
        for node in self.tree(module).body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                names[node.name] = node
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                names[node.targets[0].id] = node
        return names

    def find(self, module: str, name: str) -> Definition | None:
        if not _MODEL_CODE.match(module) or module.endswith((".utils", ".interfaces", ".registry")):
            return None
        found = self._scope(module).get(name)
        return self.find(*found) if isinstance(found, tuple) else found and (module, found)

    def reached_from(self, start: Definition) -> list[Definition]:
        """The classes, functions and tables that a model's class refers to, directly or not."""
        reached = [start]
        for module, definition in reached:
            for name in sorted({node.id for node in _nodes(definition) if isinstance(node, ast.Name)}):
                found = None if _NOT_THE_DECODER.search(name) else self.find(module, name)
                if found and found not in reached:
                    reached.append(found)
        return reached

    def architectures(self) -> Iterator[tuple[str, tuple[str, str]]]:
        for node in self.tree("vllm.model_executor.models.registry").body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).startswith(
                ("_TEXT_GEN", "_MULTIMODAL")
            ):
                for architecture, (module, name) in ast.literal_eval(node.value).items():
                    module = module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}"
                    yield architecture, (module, name)


def _names(node: ast.AST | None) -> list[str | None]:
    """The module names that a literal holds, with None for whatever else it does."""
    entries = node.elts if isinstance(node, ast.List | ast.Tuple) else [node]
    texts = [entry.value if isinstance(entry, ast.Constant) else None for entry in entries]
    return [text.strip(".") if isinstance(text, str) and _NAME.fullmatch(text) else None for text in texts]


def _fused_pairs(definition: ast.AST) -> Iterator[tuple[str | None, str | None]]:
    """Each fused matrix and one of its parts, from the three kinds of table that vLLM has."""
    for node in _nodes(definition):
        if isinstance(node, ast.Assign) and "packed_modules_mapping" in ast.unparse(
            target := node.targets[0]
        ):
            if isinstance(node.value, ast.Dict):
                for key, parts in zip(node.value.keys, node.value.values, strict=True):
                    yield from ((_names(key)[0], part) for part in _names(parts))
            elif isinstance(target, ast.Subscript):
                yield from ((_names(target.slice)[0], part) for part in _names(node.value))
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(value, ast.Tuple) and len(value.elts) == 2 and _is_shard(value.elts[1]):
                    yield _names(value)[0], _names(key)[0]
        elif isinstance(node, ast.Tuple) and len(node.elts) == 3 and _is_shard(node.elts[2]):
            fused, part, _ = _names(node)
            yield fused, part


def _is_shard(node: ast.AST) -> bool:
    return bool(re.fullmatch(r"\d|'[qkv]'|\((\d(, )?)+\)", ast.unparse(node)))


def fused_sets(definitions: list[Definition], linears: dict[str, str]) -> dict[str, list[str]]:
    """Those that the rules for all models lack, each under the name of the block that holds it."""
    tables: dict[str, dict[str, None]] = defaultdict(dict)
    for _, definition in definitions:
        for fused, part in _fused_pairs(definition):
            if fused and part and part != fused:
                tables[_leaf(fused)][_leaf(part)] = None
    sets = {}
    for fused, parts in sorted(tables.items()):
        for block in sorted({name.rpartition(".")[0] for name in linears}):
            own = [part for part in parts if f"{block}.{part}" in linears]
            is_whole = len(own) >= max(2, len(parts) - 1) or (fused in FUSED_PARTS and len(own) > 1)
            # Layers of another kind may have a block of the same name, with only some of the parts.
            is_together = len({linears[f"{block}.{part}"] for part in own} - {"maybe"}) <= 1
            is_usual = any(
                set(own) <= set(usual) and (name == fused or len(own) < len(parts))
                for name, usual in FUSED_PARTS.items()
            )
            if is_whole and is_together and "#" not in block and not is_usual:
                sets[f"{_leaf(block)}.{fused}"] = [f"{_leaf(block)}.{part}" for part in own]
    return sets


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def dense_leaves(definitions: list[Definition]) -> set[str]:
    """The attributes to which the classes give only Linears without a quantization config."""
    cases: dict[str, set[bool]] = defaultdict(set)
    for _, definition in definitions:
        for node in _nodes(definition):
            if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Attribute):
                cases[target.attr].update(_are_dense(node))
    return {leaf for leaf, found in cases.items() if found == {True}}


@cache
def _are_dense(assignment: ast.Assign) -> list[bool]:
    calls = [node for node in ast.walk(assignment.value) if isinstance(node, ast.Call)]
    return [
        not any(
            re.search(r"quant_config(?!=None)|^\*\*", ast.unparse(given))
            for given in (*call.args, *call.keywords)
        )
        for call in calls
        if re.search(r"[Ll]inear(_cls)?$", ast.unparse(call.func))
    ]


def _linears(entry: dict[str, Any]) -> dict[str, str]:
    """When each Linear of a layer exists, by its name in a file."""
    return {
        part.get("saved_as", key): part.get("when", "always")
        for stack, parts in entry.get("parts", {}).items()
        for key, part in parts.items()
        if stack and part["kind"] == "linear" and part.get("role") not in ("router", "expert", "tower")
        if part.get("when") != "loaded"
    }


def _recorded(model_type: str) -> dict[str, str]:
    """By the end of a name: what vLLM's own load made of the matrix, for the types that load on a CPU."""
    rows = json.loads((FOLDER.parent / "runtimes" / "vllm" / "architectures.json").read_bytes())
    layers = next((row.get("layers", {}) for row in rows if model_type in row["model_types"]), {})
    return {_end(name): layer for name, layer in layers.items()}


def _recorded_sets(recorded: dict[str, str], ends: set[str]) -> dict[str, list[str]]:
    """vLLM fuses the Linears of a model that it runs through transformers by their use, with no table."""
    sets = defaultdict(list)
    for end, layer in recorded.items():
        if end in ends and layer.startswith("linear "):
            sets[f"{end.partition('.')[0]}.{_leaf(layer)}"].append(end)
    return {
        fused: parts
        for fused, parts in sets.items()
        if len(parts) > 1 and not any({*map(_leaf, parts)} <= {*usual} for usual in FUSED_PARTS.values())
    }


def _end(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def tables_text(folder: Path) -> str:
    package = Package(folder)
    version = next(distributions(name="vllm", path=[str(folder.parent)])).version
    registered = dict(package.architectures())
    entries = {
        path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(FOLDER.glob("data/*.toml"))
    }
    lines = [f"# Written by scripts/family_facts/vllm_tables.py from vLLM {version}."]
    for model_type, entry in entries.items():
        if "architecture" not in entry:
            continue
        place, recorded = registered.get(entry["architecture"]), _recorded(model_type)
        start = place and package.find(*place)
        definitions = package.reached_from(start) if start else []
        linears = _linears(entries.get(entry.get("decoder"), entry))
        ends, leaves = set(map(_end, linears)), dense_leaves(definitions)
        fused = _recorded_sets(recorded, ends) | fused_sets(definitions, linears)
        dense = sorted(
            name
            for name in ends | fused.keys()
            if _leaf(name) in leaves and not recorded.get(name, "").startswith("linear")
        )
        if fused or dense:
            lines += ["", f"[{toml(model_type)}]", *([f"served_dense = {toml(dense)}"] if dense else [])]
            lines += [f"fused.{toml(name)} = {toml(parts)}" for name, parts in fused.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (FOLDER / "vllm.toml").write_text(tables_text(Path(sys.argv[1])), encoding="utf-8")
