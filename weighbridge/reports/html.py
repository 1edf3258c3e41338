"""A report as one HTML page that needs no other file and no network."""

import base64
import hashlib
import math
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from weighbridge.reports.caveats import verdict_caveat
from weighbridge.reports.heatmap import SHADES, heat_maps
from weighbridge.reports.model import Check, Report
from weighbridge.reports.printable import printable
from weighbridge.reports.wording import figure_text, place_of, subjects_of, worst_first


def render_html(report: Report) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    environment.filters |= {"figure": figure_text, "place": place_of}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("table.js")
    return environment.from_string(_asset("report.html")).render(
        report=report,
        caveat=verdict_caveat(report.findings),
        subjects=subjects_of(report),
        measured=[(check, heat_maps(check), _table(check)) for check in report.checks if check.layers],
        shades=SHADES,
        style=Markup(_asset("report.css")),
        script=Markup(script),
        # The page's policy lets this one script run, and nothing that a name might smuggle in.
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _shown(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _table(check: Check) -> dict[str, object]:
    """The layers as data: a browser slows down on 20,000 rows, so the script shows a page of them."""
    names = list(dict.fromkeys(name for layer in check.layers for name in layer.figures))
    rows = [
        [
            *map(printable, (layer.module, layer.scheme, layer.status, layer.fidelity or "")),
            *(_sortable(layer.figures[name]) if name in layer.figures else "" for name in names),
            printable(layer.note or ""),
        ]
        for layer in worst_first(check.layers)
    ]
    columns = ["module", "scheme", "status", "fidelity", *map(printable, names), "note"]
    return {"columns": columns, "rows": rows}


def _sortable(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
