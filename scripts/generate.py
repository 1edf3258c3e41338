"""Write the files that are made from the source: `schemas/`, and the tables of formats and finding codes.

Run `python -m scripts.generate` after changing a model or adding a finding. Tests fail until then.
"""

from itertools import groupby
from pathlib import Path

from weighbridge.cli.commands.formats import as_markdown, tables
from weighbridge.reports.codes import finding_codes
from weighbridge.verifiers.json_schemas import SCHEMAS, schema_text

ROOT = Path(__file__).parents[1]
FINDINGS_PAGE = ROOT / "docs" / "findings.md"

_BEGIN, _END = "<!-- generated -->", "<!-- end of generated -->"
_PAGE = """# Finding codes

A finding is one fault or remark in a report. Its code stays the same in later releases, so a script or a
[waiver](gate.md#waivers) can depend on it. Its wording may change. The [glossary](glossary.md) explains
terms such as scale, zero point, sidecar and reference.

An error fails its check; a warning or an info does not. Where two severities are listed, the case decides,
most often by whether `--runtime` names an [affected loader](audit.md#loaders).

`python -m scripts.generate` makes this page from the tables in `weighbridge/reports/codes`. To add a code,
add a line to the table of its subject.
"""


def findings_page() -> str:
    lines = []
    for subject, codes in groupby(finding_codes().items(), key=lambda entry: entry[1].subject):
        lines += ["", f"## {subject}", "", "| Code | Severity | Meaning |", "| --- | --- | --- |"]
        lines += [
            f"| `{name}` | {', '.join(code.severities)} | {code.meaning} |" for name, code in sorted(codes)
        ]
    return _PAGE + "\n".join(lines) + "\n"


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
