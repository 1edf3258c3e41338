"""What every renderer shows in the same words."""

import math

from weighbridge.ir.findings import Finding
from weighbridge.reports.model import Check, Figures, Layer, Report, Subject


def figure_text(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def figures_text(figures: Figures) -> str:
    return ", ".join(f"{name} {figure_text(value)}" for name, value in figures.items())


def place_of(check: Check) -> str:
    kernels = check.engine.kernels if check.engine else []
    return ", ".join(filter(None, (check.backend, check.device, *kernels)))


def location_of(finding: Finding) -> str:
    return ": ".join(filter(None, (finding.file, finding.tensor)))


def subjects_of(report: Report) -> list[tuple[str, Subject]]:
    roles = (("Checkpoint", report.checkpoint), ("Reference", report.reference), ("Base", report.base))
    return [(role, subject) for role, subject in roles if subject is not None]


def layer_error(layer: Layer) -> float | None:
    """Infinite where the figure is not finite, and None where it was not measured."""
    if "relative_error" not in layer.figures:
        return None
    error = layer.figures["relative_error"]
    return math.inf if error is None or math.isnan(error) else error


def worst_first(layers: list[Layer]) -> list[Layer]:
    return sorted(layers, key=lambda layer: (layer.status != "failed", -(layer_error(layer) or 0)))
