"""Write the files that are made from the source: `schemas/`, and the tables of formats and finding codes.

Run `python -m scripts.generate` after changing a model or adding a finding. Tests fail until then.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from weighbridge.cli.commands.formats import as_markdown, tables
from weighbridge.verifiers.audit.loaders import FATAL_NOTES
from weighbridge.verifiers.json_schemas import SCHEMAS, schema_text

ROOT = Path(__file__).parents[1]
FINDINGS_PAGE = ROOT / "docs" / "findings.md"

# The calls that make a finding: the position of the message, and the severity if the call fixes it.
_MAKERS = {"Finding": (2, None), "note": (2, None), "damaged": (1, "error"), "fault": (2, "error")}
_SEVERITIES = ("info", "warning", "error")
_MEANINGS_SHOWN = 2
_BEGIN, _END = "<!-- generated -->", "<!-- end of generated -->"
_PAGE = """# Finding codes

A code is stable, so a script or a [waiver](gate.md#waivers) can depend on it. The wording is not.
An error fails its check; a warning or an info does not. A severity of "warning, error" depends on the case,
most often on whether `--runtime` names an [affected loader](audit.md#loaders).

`python -m scripts.generate` makes this page from the source. It shows up to two messages for each code.

| Code | Severity | Message |
| --- | --- | --- |
"""


@dataclass(frozen=True)
class Use:
    code: str
    severities: frozenset[str]
    message: str


class Module:
    """Follows the arguments of the calls that make findings back to their literals."""

    def __init__(self, source: str) -> None:
        self._tree = ast.parse(source)
        self._parents = {child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)}
        self._calls = [node for node in ast.walk(self._tree) if isinstance(node, ast.Call)]
        self._calls.sort(key=lambda call: call.lineno)

    def uses(self) -> Iterator[Use]:
        for call in self._calls:
            if call.args and _called(call) in _MAKERS:
                position, fixed = _MAKERS[_called(call)]
                arguments = [*call.args, None, None]
                severities = {fixed} if fixed else set(self._texts(arguments[1]))
                severities |= {"error"} if self._goes_to_loaders(call) else set()
                codes = self._texts(arguments[0], every=True)
                messages = self._texts(arguments[position], every=len(codes) > 1)
                for index, code in enumerate(codes):
                    own = [messages[index]] if len(codes) == len(messages) else messages
                    yield from (Use(code, frozenset(severities), message) for message in own or [""])

    def _scopes(self, node: ast.AST) -> Iterator[ast.FunctionDef]:
        while node in self._parents:
            node = self._parents[node]
            if isinstance(node, ast.FunctionDef):
                yield node

    def _texts(self, node: ast.expr | None, every: bool = False) -> list[str]:
        if isinstance(node, ast.Name):
            return [text for value in self._values(node, every) for text in self._texts(value)]
        if isinstance(node, ast.IfExp):
            return self._texts(node.body) + self._texts(node.orelse)
        if isinstance(node, ast.JoinedStr):
            return ["".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)]
        return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []

    def _values(self, name: ast.Name, every: bool) -> list[ast.expr]:
        """The value last given to a name, or every one. A parameter has those that this module passes."""
        for scope in self._scopes(name):
            earlier = [
                value for value in _given_to(name.id, ast.walk(scope)) if value.end_lineno < name.lineno
            ]
            if earlier:
                return sorted(earlier, key=lambda value: value.lineno)[0 if every else -1 :]
            parameters = [parameter.arg for parameter in scope.args.args if parameter.arg != "self"]
            if name.id in parameters:
                index = parameters.index(name.id)
                callers = [call for call in self._calls if _called(call) == scope.name]
                callers = [call for call in callers if scope not in self._scopes(call)]
                return [call.args[index] for call in callers if index < len(call.args)]
        return list(_given_to(name.id, self._tree.body))

    def _goes_to_loaders(self, call: ast.Call) -> bool:
        """Whether the finding is passed on with the loaders to which it is an error."""
        return any(
            0 <= node.lineno - call.end_lineno <= 2 or node.lineno <= call.lineno <= node.end_lineno
            for scope in self._scopes(call)
            for node in ast.walk(scope)
            if (isinstance(node, ast.Call) and _called(node) == "for_loaders")
            or (isinstance(node, ast.Yield) and isinstance(node.value, ast.Tuple))
        )


def _called(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _given_to(name: str, nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            is_unpacked = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            pairs = zip(target.elts, node.value.elts, strict=False) if is_unpacked else [(target, node.value)]
            yield from (value for part, value in pairs if getattr(part, "id", None) == name)


def finding_uses() -> dict[str, list[Use]]:
    uses = defaultdict(list)
    for path in sorted((ROOT / "weighbridge").rglob("*.py")):
        for use in Module(path.read_text(encoding="utf-8")).uses():
            uses[use.code].append(use)
    return dict(sorted(uses.items()))


def findings_page() -> str:
    rows = []
    for code, uses in finding_uses().items():
        possible = {name for use in uses for name in use.severities} | (
            {"error"} if code in FATAL_NOTES else set()
        )
        severities = [name for name in _SEVERITIES if name in possible]
        messages = dict.fromkeys(use.message.removesuffix(" […]") for use in uses if use.message.strip("… "))
        # A message with no blanks to fill explains the code best.
        shown = sorted(messages, key=lambda message: message.count("…"))[:_MEANINGS_SHOWN]
        cell = "<br>".join(message.replace("|", "\\|").replace("<", "&lt;") for message in shown)
        rows.append(f"| `{code}` | {', '.join(severities)} | {cell or 'names the cause in each case'} |\n")
    return _PAGE + "".join(rows)


def schema_files() -> dict[Path, str]:
    return {ROOT / "schemas" / f"{name}.schema.json": schema_text(name) for name in SCHEMAS}


def pages_with_format_tables() -> dict[Path, str]:
    formats, survey = map(as_markdown, tables())
    pages = {ROOT / "README.md": formats, ROOT / "docs" / "formats.md": f"{formats}\n{survey}"}
    return {path: _between_markers(path.read_text(encoding="utf-8"), text) for path, text in pages.items()}


def _between_markers(page: str, text: str) -> str:
    before, _, rest = page.partition(_BEGIN)
    return f"{before}{_BEGIN}\n\n{text}\n{_END}{rest.partition(_END)[2]}"


def main() -> None:
    for path, text in {
        **schema_files(),
        **pages_with_format_tables(),
        FINDINGS_PAGE: findings_page(),
    }.items():
        if not path.is_file() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
            print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
