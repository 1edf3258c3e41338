"""The part of a model card that a passed report supports. It names no path of the machine that made it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weighbridge.cards.metadata import BEGIN, END, Release
from weighbridge.execution.progress import size_text
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.codes import finding_codes
from weighbridge.reports.markdown import escaped, markdown_table, quoted
from weighbridge.reports.model import Check, Profile, Report
from weighbridge.reports.printable import printable
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.registry import all_runtimes

_SHARE = "share of "
_MOST_SCHEMES = 8
# Where no runtime was named, the first of these that should load the model gives the command.
_SERVERS = ("vllm", "sglang", "llama.cpp", "mlx", "transformers")
_FIDELITIES = {
    Fidelity.EXACT: "have the same values as",
    Fidelity.ROUNDED: "differ only by the rounding of scales or dense values from",
    Fidelity.LOSSY: "are a lossy quantization of",
}


class Place(NamedTuple):
    """Where a server finds the model. `file` is set where one file of the repository is the model."""

    path: str
    repository: str | None
    file: str | None


def passed(report: Report, name: str) -> Check | None:
    check = report.check(name)
    return check if check and check.status == "passed" else None


def profile_of(report: Report) -> Profile | None:
    return audit.profile if (audit := passed(report, "audit")) else None


def scheme_shares(report: Report) -> dict[str, float] | None:
    """Of all parameters, the largest first. None without an audit."""
    if not (audit := passed(report, "audit")):
        return None
    shares = {k.removeprefix(_SHARE): v for k, v in audit.figures.items() if k.startswith(_SHARE) and v}
    return dict(sorted(shares.items(), key=lambda entry: -entry[1]))


def section(report: Report, release: Release, reference: str | None, place: Place) -> str:
    """`reference` is the Hub id of what the model was compared with."""
    blocks = [
        BEGIN,
        "## Quantization" if release.is_quantized else "## Conversion",
        markdown_table(("Property", "Value"), _facts(report, release)),
        "### Quality",
        *_quality(report, release, reference),
        "### Runtimes",
        *_runtimes(report, release, place),
        *_warnings(report),
        _evidence(report),
        END,
    ]
    return "\n\n".join(blocks) + "\n"


def _link(hub_id: str) -> str:
    return f"[`{hub_id}`](https://huggingface.co/{hub_id})"


def _facts(report: Report, release: Release) -> Iterator[tuple[str, str]]:
    if release.base_model:
        yield "Base model", _link(release.base_model)
    yield "Format", escaped(release.format)
    if shares := list((scheme_shares(report) or {}).items())[:_MOST_SCHEMES]:
        yield "Parameters by scheme", ", ".join(f"{share:.1%} {quoted(name)}" for name, share in shares)
    if profile := profile_of(report):
        yield "Parameters", f"{profile.parameters:,}"
        yield "Size of the weights", size_text(profile.bytes)
        if profile.bits_per_weight:
            part = profile.bits_per_quantized_weight
            in_layers = f" ({part:.2f} in the quantized layers)" if part else ""
            yield "Bits a weight", f"{profile.bits_per_weight:.2f}{in_layers}"
    elif (plan := passed(report, "plan")) and 0 < (size := plan.figures.get("bytes") or 0) < 2**63:
        yield "Size of all files", size_text(int(size))


def _quality(report: Report, release: Release, hub_id: str | None) -> Iterator[str]:
    other = "its source"
    if reference := report.reference:
        kind = escaped(reference.format or "other")
        other = f"{_link(hub_id)} ({kind})" if hub_id else f"another checkpoint ({kind})"
        if hub_id and reference.hub_commit:
            other += f" at {quoted(reference.hub_commit[:12])}"
    if (weights := passed(report, "weights")) and report.fidelity:
        count = sum(layer.status == "passed" for layer in weights.layers)
        is_whole = count >= weights.layers_total and not any(
            finding.code == "tensor-unselected" for finding in report.findings
        )
        which = "The weights" if is_whole else f"Only {count:,} layers were compared. Their weights"
        error = weights.figures.get("relative_error")
        worst = f" The worst layer's relative error is {error:.3g}." if error else ""
        yield f"{which} {_FIDELITIES[report.fidelity]} those of {other}.{worst}"
    else:
        yield "The weights were not compared with another checkpoint's."
    model = passed(report, "model")
    on_noise = any(finding.code == "tokenizer-absent" for finding in report.findings)
    if model and (rows := list(_model_rows(model, with_perplexity=not on_noise))):
        tokens = f"{model.figures.get('tokens') or 0:,.0f} {'random tokens' if on_noise else 'tokens'}"
        yield f"Predictions against those of {other}, on {tokens}:"
        yield markdown_table(("Measure", "Value"), rows)
    if (kv := passed(report, "kv")) and (rows := list(_model_rows(kv, with_perplexity=False))):
        steps = f"{kv.figures.get('tokens') or 0:,.0f} steps{' on random tokens' * on_noise}"
        yield f"The quantized KV cache against an exact one, over {steps}:"
        if times := kv.figures.get("compression"):
            rows.append(("Size of the cache", f"{times:.2f} times smaller"))
        yield markdown_table(("Measure", "Value"), rows)
    elif model and release.has_quantized_cache:
        yield "These figures are with an exact KV cache. What the quantized one costs was not measured."
    elif not model:
        yield "The quality of the model's predictions was not measured."
    if model and report.reference and report.reference.format != "dense":
        yield "That reference may be quantized itself, so this is not the loss against the original."


def _model_rows(check: Check, with_perplexity: bool) -> Iterator[tuple[str, str]]:
    figures = {name: value for name, value in check.figures.items() if value is not None}
    if "kl" in figures:
        noise = f" ± {figures['kl_stderr']:.2g}" if "kl_stderr" in figures else ""
        yield "KL divergence, in nats a token", f"{figures['kl']:.3g}{noise}"
    if "top1_agreement" in figures:
        yield "Same likeliest token", f"{figures['top1_agreement']:.1%}"
    if with_perplexity and figures.keys() >= {"perplexity", "reference_perplexity"}:
        yield "Perplexity", f"{figures['perplexity']:.4g}, against {figures['reference_perplexity']:.4g}"


def _runtimes(report: Report, release: Release, place: Place) -> Iterator[str]:
    known, profile = all_runtimes(), profile_of(report)
    served, audit = passed(report, "serve"), passed(report, "audit")
    loading = dict(profile.runtimes) if profile else {}
    if audit and audit.backend:
        loading.setdefault(audit.backend, audit.backend)
    ran = served.backend if served else None
    if served and ran:
        name = f"{ran} {served.engine.version}" if served.engine else ran
        where = f" on {escaped(served.device)}" if served.device else ""
        yield f"Run in {escaped(name)}{where}, whose logprobs agreed with the stored weights."
    if others := [version for name, version in loading.items() if name != ran]:
        heeds_gpu = any(known[name].heeds_gpu for name in loading if name in known)
        gpu = f" for the GPU {escaped(profile.gpu)}" if profile and heeds_gpu else ""
        names = escaped(", ".join(others))
        yield f"Should load in {names}, by each loader's rules{gpu}. They were not started."
    elif release.has_quantized_cache:
        yield "`weighbridge.load_model` applies the cache that its sidecar describes, and so does:"
        yield _command_block(["weighbridge", "generate", place.repository or place.path, "--prompt", "Hello"])
    elif not ran:
        yield "No runtime is known to load it." if profile else "No runtime was checked."
    chosen = ran or (audit and audit.backend) or next((name for name in _SERVERS if name in loading), None)
    if chosen in known:
        deployment = Deployment(tensor_parallel=profile.tensor_parallel if profile else 1)
        if place.repository:
            yield _command_block(known[chosen].hub_command(place.repository, place.file, deployment))
        else:
            yield _command_block(known[chosen].serve_command(place.path, deployment))


def _command_block(words: Sequence[str]) -> str:
    command = printable(shlex.join(words))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    return f"{fence}sh\n{command}\n{fence}"


def _warnings(report: Report) -> Iterator[str]:
    """In the words of the table of codes, since a finding's own may name local files."""
    warnings, known = [f for f in report.findings if f.severity == "warning"], finding_codes()
    lines = []
    for code in dict.fromkeys(finding.code for finding in warnings):
        messages = " ".join(finding.message for finding in warnings if finding.code == code)
        # Without its name, a warning of one loader reads as if it were about that of the command.
        loaders = [runtime.release for runtime in all_runtimes().values() if runtime.release in messages]
        where = f" in {escaped(', '.join(loaders))}" if loaders else ""
        lines.append(f"- {quoted(code)}{where}" + (f": {known[code].meaning}" if code in known else ""))
    if lines:
        yield "### Warnings"
        yield "\n".join(lines)


def _evidence(report: Report) -> str:
    names = escaped(", ".join(check.name for check in report.checks if check.status == "passed"))
    tool = escaped(f"Weighbridge {report.versions.get('weighbridge', '')}".rstrip())
    return f"From a report of {tool}, in which these checks passed: {names}."
