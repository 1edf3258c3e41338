"""Whether a release is worse than the last one, by more than the noise of the measurement."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from weighbridge.formats.turboquant.sidecar import cache_sidecar_names
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.model import Check, Layer, Report
from weighbridge.reports.wording import figure_text, layer_error
from weighbridge.verifiers.gate.reference import model_digests

Verdict = Literal["worse", "better", "within noise", "not judged"]

_STANDARD_ERRORS = 3
# Float32 arithmetic differs between devices by about this much.
_LEAST_NOISE = 1e-6
# Each figure, its name among the runs, and the direction in which it gets worse.
_FIGURES = (
    ("kl", "kl", 1),
    ("top1_agreement", "top1_agreement", -1),
    ("perplexity_ratio", "log_perplexity_ratio", 1),
)
# These depend on the reference and the text alone.
_OF_THE_REFERENCE = ("reference_perplexity", "kl_without_context", "kl_to_uniform")
_SAME_FIGURE = 1e-3
_LAYERS_SHOWN = 5
_SAME_ERROR = 0.01
_MEASURE_BOTH = (
    "Verify both releases against one reference, with --checks audit,weights,model (and kv, for a sidecar), "
    "--report, and the same --text and --max-tokens."
)


@dataclass(frozen=True)
class Move:
    """One figure in both reports. `noise` is how far it may worsen; without one, it is only shown."""

    figure: str
    baseline: float
    now: float
    noise: float | None = None
    verdict: Verdict = "not judged"


@dataclass(frozen=True)
class Comparison:
    findings: list[Finding] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)


def compare_with_baseline(report: Report, baseline: Report) -> Comparison:
    if obstacle := _other_reference(report, baseline) or _unsound(baseline):
        return Comparison([obstacle])
    findings, moves = [], []
    for name, is_needed in (
        ("model", not _kept_its_codes(report, baseline)),
        ("kv", _has_another_cache(report, baseline)),
    ):
        now, then = (_ran(each, name) for each in (report, baseline))
        if now is None or then is None:
            if is_needed:
                whose = "the report" if now is None else "it"
                return Comparison([_incomparable(f"{whose} has no {name} check")])
            continue
        if obstacle := _other_measurement(now, then):
            return Comparison([obstacle])
        moves += _moves(now, then)
        if not (now.runs and then.runs):
            message = (
                "a report has no figures run by run, as those of 0.1.0 have none. So the text is told only "
                "by the reference's figures, the noise is a wider estimate, and perplexity is not judged"
            )
            fix = "Verify that release again."
            findings.append(Finding("baseline-approximate", "warning", message, fix=fix))
    findings += (_regression(move) for move in moves if move.verdict == "worse")
    is_same = model_digests(report.checkpoint) == model_digests(baseline.checkpoint)
    if is_same and cache_digests(report) == cache_digests(baseline):
        message = "the baseline has the very weights of this release"
        fix = "Check that it is the last release's report."
        findings.append(Finding("baseline-is-checkpoint", "warning", message, fix=fix))
    return Comparison(findings, moves + _layer_moves(report, baseline))


def _ran(report: Report, name: str) -> Check | None:
    check = report.check(name)
    return check if check and check.status != "skipped" else None


def _incomparable(reason: str, then: object = None, now: object = None) -> Finding:
    message = f"the baseline is not comparable: {reason}"
    expected, found = (None if value is None else str(value) for value in (then, now))
    return Finding("baseline-incomparable", "error", message, None, None, expected, found, _MEASURE_BOTH)


def _other_reference(report: Report, baseline: Report) -> Finding | None:
    now, then = report.reference, baseline.reference
    if now is None or then is None:
        return _incomparable(f"{'the report' if now is None else 'it'} has no reference")
    if now.hub_commit and (now.hub_commit, now.path) == (then.hub_commit, then.path):
        return None
    if not (now.files and then.files):
        return _incomparable("a report has no hashes of its reference")
    if model_digests(now) != model_digests(then):
        return _incomparable("it was made against another reference, by the hashes", then.path, now.path)
    return None


def _unsound(baseline: Report) -> Finding | None:
    """Anything is as good as a broken model. An audit's errors may have been waived."""
    for name in ("weights", "model", "kv"):
        if (check := baseline.check(name)) and check.status == "failed":
            return _incomparable(f"its own {name} check failed")
    return None


def _other_measurement(now: Check, then: Check) -> Finding | None:
    needed = ("tokens", "kl", "kl_stderr", "top1_agreement", "perplexity_ratio", "reference_perplexity")
    for name in needed:
        if not all(_is_finite(check.figures.get(name)) for check in (now, then)):
            return _incomparable(f"the figure {name} is missing or not finite in a report")
    tokens = [_figure(check, "tokens") for check in (then, now)]
    if tokens[0] != tokens[1] or tokens[0] < 1:
        return _incomparable("it was made on another number of tokens", *map(figure_text, tokens))
    if now.runs and then.runs and now.runs.tokens_sha256 != then.runs.tokens_sha256:
        return _incomparable("it was made on other text")
    if now.runs and then.runs and not len(now.runs.kl) == len(then.runs.kl) > 1:
        return _incomparable("the runs of the two reports cannot be paired")
    if now.name == "kv" and now.runs and then.runs:
        return None  # each release is measured against itself with a dense cache
    for name in _OF_THE_REFERENCE:
        old, new = then.figures.get(name), now.figures.get(name)
        if (
            old is not None
            and new is not None
            and not math.isclose(old, new, rel_tol=_SAME_FIGURE, abs_tol=1e-5)
        ):
            cause = "the reference ran otherwise" if now.runs and then.runs else "it was made on other text"
            return _incomparable(f"{cause}, as {name} shows", figure_text(old), figure_text(new))
    return None


def _kept_its_codes(report: Report, baseline: Report) -> bool:
    """A release without new codes needs no model check to show that it is no worse."""
    now, then = report.fidelity, baseline.fidelity
    return bool(now and then and now != Fidelity.LOSSY and Fidelity(now).rank <= Fidelity(then).rank)


def _has_another_cache(report: Report, baseline: Report) -> bool:
    """The weights and the model check show nothing of what a packed KV cache costs."""
    return cache_digests(report) not in ([], cache_digests(baseline))


def cache_digests(report: Report) -> list[str]:
    files = report.checkpoint.files
    return [files[name] for name in cache_sidecar_names({name: Path(name) for name in files}).values()]


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _figure(check: Check, name: str) -> float:
    return check.figures[name] or 0.0


def _moves(now: Check, then: Check) -> list[Move]:
    moves = []
    for name, of_runs, direction in _FIGURES:
        old, new, error = _figure(then, name), _figure(now, name), _standard_error(now, then, name, of_runs)
        figure = f"{now.name}.{name}"
        if error is None:
            moves.append(Move(figure, old, new))
            continue
        noise = _STANDARD_ERRORS * error + _LEAST_NOISE
        if name == "perplexity_ratio":
            # A ratio under 1 is luck, and coming back to the reference is no loss.
            noise = old * noise + max(1 - old, 0)
        loss = direction * (new - old)
        verdict: Verdict = "worse" if loss > noise else "better" if -loss > noise else "within noise"
        moves.append(Move(figure, old, new, noise, verdict))
    return moves


def _standard_error(now: Check, then: Check, name: str, of_runs: str) -> float | None:
    """Of the difference. Hard passages are hard for both releases, so pairing the runs takes them out."""
    if now.runs and then.runs:
        pairs = list(zip(getattr(now.runs, of_runs), getattr(then.runs, of_runs), strict=True))
        error = _error_of_mean([new - old for new, old in pairs])
        if name != "kl":
            return error
        # One ruined passage would raise that error enough to hide itself. It hardly moves this one.
        factors = [math.log((abs(new) + _LEAST_NOISE) / (abs(old) + _LEAST_NOISE)) for new, old in pairs]
        return min(error, _figure(then, name) * _error_of_mean(factors))
    if name == "kl":
        return math.hypot(_figure(now, "kl_stderr"), _figure(then, "kl_stderr"))
    if name == "top1_agreement":
        shares = [_figure(check, name) for check in (now, then)]
        return math.sqrt(sum(abs(share * (1 - share)) for share in shares) / _figure(now, "tokens"))
    return None


def _error_of_mean(values: list[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def _regression(move: Move) -> Finding:
    message = f"the figure {move.figure} is worse than the baseline's by more than the noise"
    expected = f"{figure_text(move.baseline)} ± {figure_text(move.noise)}"
    fix = "If the loss is intended, gate this release without --baseline."
    return Finding("baseline-regression", "error", message, None, None, expected, figure_text(move.now), fix)


def _layer_moves(report: Report, baseline: Report) -> list[Move]:
    """The layers whose error changed most. They decide nothing: GPTQ moves weights to keep outputs."""
    now, then = (_layers(each) for each in (report, baseline))
    moves = []
    for module in now | then:
        old, new = then.get(module), now.get(module)
        if (old is None and not _is_whole(baseline)) or (new is None and not _is_whole(report)):
            continue
        before, after = ((layer and layer_error(layer)) or 0.0 for layer in (old, new))
        if not math.isclose(before, after, rel_tol=_SAME_ERROR):
            schemes = dict.fromkeys(layer.scheme if layer else "unchanged" for layer in (old, new))
            moves.append(Move(f"relative_error of {module} ({' to '.join(schemes)})", before, after))
    return sorted(moves, key=lambda move: -abs(move.now - move.baseline))[:_LAYERS_SHOWN]


def _layers(report: Report) -> dict[str, Layer]:
    check = report.check("weights")
    return {layer.module: layer for layer in check.layers} if check else {}


def _is_whole(report: Report) -> bool:
    """Whether a layer that the weights check does not list is the reference's own."""
    check = report.check("weights")
    return check is not None and check.status == "passed" and len(check.layers) >= check.layers_total
