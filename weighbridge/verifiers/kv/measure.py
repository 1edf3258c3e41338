"""Running a model with its sidecar's cache, and judging the figures."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from weighbridge.formats.turboquant.sidecar import Sidecar
from weighbridge.inference.kv_cache import (
    PackedLayer,
    TurboQuantCache,
    cache_keyword,
    cache_maker,
    held_bytes,
)
from weighbridge.inference.loading import load_model
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.kernels.kv.codebooks import distortion_bounds
from weighbridge.kernels.kv.codec import triton_runs_on
from weighbridge.reports.model import Check, Figures, Layer
from weighbridge.verifiers.job import Job, Outcome, skipped
from weighbridge.verifiers.kv.probe import Measures, Probe
from weighbridge.verifiers.model.divergence import Divergence, exceeds
from weighbridge.verifiers.model.text import WINDOW_TOKENS, choose_sample

_STEPS = 64
_KERNEL_TOLERANCE = 1e-4
# The upper bound holds on average over rotations. Under one rotation, vectors that point alike err alike.
_BOUND_SLACK = 2.0
# As shares of the KL of a model that ignores its text.
_NOTABLE_DRIFT, _BROKEN_DRIFT = 0.1, 0.5
_MORE_BITS = "Use --kv-bits 4, or leave the worst layers dense with --sidecar turbokv --skip-layers."


@dataclass
class _Usage:
    """What the caches held at the end of each window."""

    tokens: int = 0
    packed_bytes: int = 0
    dense_bytes: int = 0
    rewritten_layers: int = 0


def measure_cache(job: Job, sidecar: Sidecar) -> Outcome:
    options, checkpoint = job.options, job.checkpoint
    triton = {"triton": True, "cpu": False}.get(options.backend)
    sample = choose_sample(
        checkpoint, checkpoint, replace(options, max_tokens=_token_count(options.max_tokens))
    )
    model = load_model(checkpoint, device="cpu" if triton is False else None, sidecar_cache=False)
    if triton and not triton_runs_on(model.device):
        raise WeighbridgeError("--backend triton needs Triton and a CUDA device")
    make_cache = cache_maker(model.config, sidecar)
    keyword = cache_keyword(model)
    measures: dict[int, Measures] = {}
    divergence, usage = Divergence(), _Usage()
    with torch.inference_mode():
        for window in sample.windows:
            if not (steps := min(_STEPS, (len(window) - 1) // 2)):
                continue
            tokens = window[None].to(model.device)
            probe = Probe(model, make_cache(), measures, triton)
            exact = probe.run(tokens[:, :-1], keyword, steps)
            found = _decode_stepwise(model, tokens[:, :-1], steps, make_cache(), keyword, usage)
            usage.dense_bytes += held_bytes(probe)
            divergence.add(tokens[:, -steps - 1 :], exact, found)
    if not measures:
        return skipped("kv", "the model stored nothing in a cache that can be packed")
    selected = [each for _, each in sorted(measures.items()) if options.selects(each.module)]
    if not selected:
        return skipped("kv", "--layers selects no attention module whose cache is packed")
    drift = divergence.figures()
    findings = [*sample.findings, *_judge_decoding(drift, usage, sidecar.file, is_text=not sample.findings)]
    layers = []
    for each in selected:
        own = list(_judge_layer(each))
        findings += own
        layers.append(_layer(each, own))
    figures = drift | _worst_figures(selected) | _sizes(usage)
    summary = (
        f"{sidecar.path.name}: {figures['bytes_per_token']:,.0f} bytes a token, "
        f"{figures['compression']:.2f} times less than dense; KL {drift['kl']:.3g} and top-1 agreement "
        f"{drift['top1_agreement']:.0%} over {drift['tokens']:,.0f} steps on {sample.kind}"
    )
    check = Check(
        name="kv",
        status="failed" if any(finding.severity == "error" for finding in findings) else "passed",
        summary=summary,
        backend=selected[0].backend,
        device=torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else str(model.device),
        layers_total=len(measures),
        figures=_storable(figures),
        layers=layers,
        runs=divergence.runs(),
    )
    return Outcome(check, findings)


def _token_count(asked: int | None) -> int:
    return WINDOW_TOKENS if asked is None else asked


def _decode_stepwise(
    model: Any, tokens: Tensor, steps: int, cache: TurboQuantCache, keyword: str, usage: _Usage
) -> Tensor:
    """The logits of the last `steps` tokens, fed one by one: a prompt attends to exact keys and values."""
    arguments = {keyword: cache, "use_cache": True, "logits_to_keep": 1}
    prompt = tokens.shape[1] - steps
    model(tokens[:, :prompt], **arguments)
    growing = [layer for layer in cache.layers if isinstance(layer, PackedLayer) and not layer.is_sliding]
    before = [(layer, layer.keys.clone(), layer.values.clone()) for layer in growing if layer.is_initialized]
    logits = [model(token, **arguments).logits[:, -1] for token in tokens[:, prompt:].split(1, 1)]
    for layer, keys, values in before:
        pairs = ((layer.keys, keys), (layer.values, values))
        # Dense values are not records, and a NaN among them does not equal itself.
        usage.rewritten_layers += any(
            not torch.equal(now[:, :, : old.shape[2]], old) for now, old in pairs if old.dtype == torch.uint8
        )
    usage.tokens += tokens.shape[1]
    usage.packed_bytes += cache.nbytes
    return torch.stack(logits, 1)


def _judge_layer(measures: Measures) -> Iterator[Finding]:
    figures, module = measures.figures(), measures.module
    if not all(map(math.isfinite, figures.values())):
        yield Finding(
            "kv-not-finite", "error", "keys, values or attention outputs are not finite", tensor=module
        )
        return
    if measures.wrong_records or figures["kernel_error"] > _KERNEL_TOLERANCE:
        found = (
            f"{measures.wrong_records} of {measures.compared_records} records wrong, "
            f"relative error {figures['kernel_error']:.2g}"
        )
        message, fix = "the kernels disagree with the reference codec", "Try --backend cpu, and report this."
        yield Finding("kv-kernel-mismatch", "error", message, tensor=module, found=found, fix=fix)
    if "relative_error" not in figures:
        message = "no attention module has this layer's index, so the error of its output is not measured"
        yield Finding("kv-attention-unmeasured", "warning", message, tensor=module)
    bound = distortion_bounds(measures.bits)[1]
    for role in ("key", "value"):
        distortion = figures.get(f"{role}_distortion", 0)
        expected, found = f"at most {bound:.3g}", f"{distortion:.3g}"
        if distortion > _BOUND_SLACK * bound:
            message = f"the {role}s' distortion is more than twice the theoretical bound"
            yield Finding("kv-distortion", "error", message, None, module, expected, found, _MORE_BITS)
        elif distortion > bound:
            message = f"the {role}s' distortion is above the theoretical bound"
            yield Finding("kv-distortion", "warning", message, None, module, expected, found)


def _judge_decoding(drift: dict[str, float], usage: _Usage, file: str, is_text: bool) -> Iterator[Finding]:
    if usage.rewritten_layers:
        yield Finding(
            "kv-history-changed", "error", "the records of earlier tokens changed while decoding", file
        )
    found = f"KL {drift['kl']:.3g}, against {drift['kl_without_context']:.3g} for ignoring the text"
    # Random tokens give a model little to predict from, so only a KL that is no number proves anything.
    if not math.isfinite(drift["kl"]) or (is_text and exceeds(drift, _BROKEN_DRIFT)):
        message = "with this cache the model loses most of what it draws from its context"
        yield Finding("kv-drift", "error", message, file, found=found, fix=_MORE_BITS)
    elif exceeds(drift, _NOTABLE_DRIFT):
        message = "this cache changes the model's predictions markedly"
        yield Finding("kv-drift", "warning", message, file, found=found, fix=_MORE_BITS)


def _layer(measures: Measures, findings: list[Finding]) -> Layer:
    lower, upper = distortion_bounds(measures.bits)
    return Layer(
        module=measures.module,
        scheme=measures.scheme,
        status="failed" if any(finding.severity == "error" for finding in findings) else "passed",
        figures=_storable(measures.figures() | {"lower_bound": lower, "upper_bound": upper}),
        note=findings[0].message if findings else None,
    )


def _worst_figures(layers: list[Measures]) -> dict[str, float]:
    worst: dict[str, float] = {}
    for figures in map(Measures.figures, layers):
        for name, value in figures.items():
            worst[name] = value if math.isnan(value) else max(worst.get(name, 0), value)
    return worst


def _sizes(usage: _Usage) -> dict[str, float]:
    return {
        "bytes_per_token": usage.packed_bytes / usage.tokens,
        "dense_bytes_per_token": usage.dense_bytes / usage.tokens,
        "compression": usage.dense_bytes / max(usage.packed_bytes, 1),
    }


def _storable(figures: dict[str, float]) -> Figures:
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
