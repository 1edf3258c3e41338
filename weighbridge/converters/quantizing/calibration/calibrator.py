"""Walks the model a block at a time: measure its inputs, quantize it, and feed its outputs to the next."""

import math
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from weighbridge.converters.options import DEFAULT_DAMPING
from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.quantizing.calibration.curvature import (
    Curvature,
    factor_hessian,
    fits_transform,
)
from weighbridge.converters.quantizing.calibration.observers import Moments, Observer, Peaks, observing
from weighbridge.converters.quantizing.calibration.scales import (
    complete_peaks,
    covered_peak,
    needs_scale,
    static_scale,
)
from weighbridge.converters.quantizing.calibration.text import read_windows
from weighbridge.converters.quantizing.calibration.weights import draft, finish, fit_multiplier
from weighbridge.converters.quantizing.nearest import NewWeights, fixed_transform
from weighbridge.converters.quantizing.spool import Spool
from weighbridge.execution.runner import Threads
from weighbridge.families import Family
from weighbridge.inference.assembly import choose_device, describe_device
from weighbridge.inference.blocks import BlockRunner
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import Finding, RefusedError, WeighbridgeError
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.transform import Transform
from weighbridge.ir.weight import Weight
from weighbridge.kernels.hessian import Hessian
from weighbridge.reports.model import Check, Layer

_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
# A block's outputs are kept for this many tokens, to measure its error on.
_COMPARED_TOKENS = 8192
_MORE_TEXT = "Calibrate on more, or more varied, text."


class Calibrator:
    def __init__(self, plan: Plan, spool: Spool) -> None:
        assert plan.options.calibration is not None
        self._plan, self._spool, self._options = plan, spool, plan.options.calibration
        self._schemes = {module: recipe.scheme for module, recipe in plan.recipes.items()}
        self._schemes |= {module: plan.result.weights[module].scheme for module in plan.uncalibrated}
        for module, scheme in self._schemes.items():
            _refuse_unfit(module, scheme, module in plan.recipes)
        self._weights: dict[str, Weight] = {}
        self._findings: list[Finding] = []
        self._threads = Threads(torch.get_num_threads())

    def run(self) -> NewWeights:
        plan, options = self._plan, self._options
        windows = read_windows(options.text, plan.source, options.tokens)
        if options.activation_quantile is not None and not any(map(needs_scale, self._schemes.values())):
            raise WeighbridgeError(
                "--activation-quantile sets static activation scales, and this scheme has none"
            )
        if options.damping != DEFAULT_DAMPING and not plan.recipes:
            raise WeighbridgeError("--damping acts on new codes, and every layer keeps its own")
        if not self._schemes:
            message = "every layer keeps its codes and needs no activation scale, so the text was not used"
            return NewWeights(
                {}, findings=[Finding("calibration-unused", "warning", message, str(options.text))]
            )
        device = choose_device(options.device)
        # Few CPUs multiply 16-bit matrices quickly.
        dtype = getattr(torch, CONFIG_NAMES[plan.source.dtype]) if device.type == "cuda" else torch.float32
        source = _without_activation_rounding(plan.source, self._schemes)
        runner = BlockRunner(
            source, windows, dtype=dtype, device=device, batch_tokens=_BATCH_TOKENS[device.type]
        )
        self._findings += [note for note in runner.assembly.notes if note.severity != "info"]
        in_blocks = {module for block in runner.block_names for module in runner.assembly.linears(block)}
        self._do_without_inputs(self._schemes.keys() - in_blocks)
        try:
            with runner:
                layers = [layer for block in runner.blocks() if (layer := self._do_block(runner, block))]
        except torch.OutOfMemoryError as error:
            raise WeighbridgeError(
                f"{describe_device(device)} has no room for one block, its Hessians and the text. "
                "Lower --calibration-tokens, or pass --device cpu."
            ) from error
        self._do_without_inputs(self._schemes.keys() - self._weights.keys())
        return NewWeights(
            self._weights, [self._report(layers, sum(map(len, windows)), device)], self._findings
        )

    def _do_block(self, runner: BlockRunner, block: str) -> Layer | None:
        plan, assembly = self._plan, runner.assembly
        parts = {module: part for module, part in assembly.linears(block).items() if module in self._schemes}
        if not parts:
            return None
        if parts.keys() & self._weights.keys():
            raise RefusedError(
                f"{block} runs more than once or shares its weights, so it cannot be calibrated"
            )
        curved = [module for module in parts if self._needs_hessian(module)]
        scaled = [module for module in parts if needs_scale(self._schemes[module])]
        # What lies behind a fitted transform can be measured only once that exists.
        late = [
            module for module in scaled if module in plan.recipes and fits_transform(self._schemes[module])
        ]
        early = [module for module in scaled if module not in late]

        def rehearse(*observers: tuple[Observer, list[str]]) -> list[torch.Tensor]:
            return _rehearse(
                runner, [(observer, {name: parts[name] for name in names}) for observer, names in observers]
            )

        moments = Moments()
        peaks = Peaks(
            {module: self._known_transform(module) for module in early}, self._options.activation_quantile
        )
        wanted = rehearse((moments, curved), (peaks, early))
        weights = self._quantize(parts, self._factor(moments.hessians))
        measured = peaks.results()
        if late:
            peaks = Peaks(
                {module: weights[module].input_transform for module in late},
                self._options.activation_quantile,
            )
            rehearse((peaks, late))
            measured |= peaks.results()
        for module, weight in self._keep(weights, measured).items():
            assembly.pack(parts[module], weight, plan.result.tensors.get(f"{module}.bias"))
        error = _relative_error(runner, wanted)
        if not math.isfinite(error):
            raise _not_finite(block)
        schemes = ", ".join(sorted({str(self._schemes[module]) for module in parts}))
        return Layer(module=block, scheme=schemes, status="passed", figures={"relative_error": error})

    def _do_without_inputs(self, modules: Collection[str]) -> None:
        """Embeddings, heads, and blocks that text does not pass through."""
        for siblings in self._plan.family.fused_sets(sorted(modules)):
            self._keep(self._quantize(siblings, {}), {})

    def _needs_hessian(self, module: str) -> bool:
        return module in self._plan.recipes and (
            self._options.method == "gptq" or fits_transform(self._schemes[module])
        )

    def _known_transform(self, module: str) -> Transform | None:
        plan = self._plan
        if module not in plan.recipes:
            return plan.result.weights[module].input_transform
        recipe = plan.recipes[module]
        return None if fits_transform(recipe.scheme) else fixed_transform(recipe, plan.adapter, plan.target)

    def _factor(self, hessians: dict[str, Hessian]) -> dict[str, Curvature]:
        """Empties `hessians` as it goes, since a factor is as large as its Hessian."""
        curvatures: dict[str, Curvature] = {}
        while hessians:
            first, hessian = next(iter(hessians.items()))
            scheme, mean = self._schemes[first], hessian.mean()
            if not mean.diagonal().sum().isfinite():
                raise _not_finite(first)
            is_singular = hessian.tokens < len(mean) or not mean.diagonal().any()
            curvature = factor_hessian(mean, scheme, self._known_transform(first), self._options.damping)
            for module in [
                name for name in hessians if hessians[name] is hessian and self._schemes[name] == scheme
            ]:
                del hessians[module]
                curvatures[module] = curvature
                if is_singular or curvature.damping > self._options.damping:
                    message = (
                        "the text does not span this layer's inputs, so its Hessian rests partly on damping"
                    )
                    found = f"{hessian.tokens:,} tokens for {len(mean):,} inputs"
                    self._findings.append(
                        Finding(
                            "hessian-singular", "warning", message, tensor=module, found=found, fix=_MORE_TEXT
                        )
                    )
        return curvatures

    def _quantize(self, modules: Collection[str], curvatures: dict[str, Curvature]) -> dict[str, Weight]:
        plan, gptq = self._plan, self._options.method == "gptq"
        new = [module for module in modules if module in plan.recipes]
        for module in new:
            if self._needs_hessian(module) and module not in curvatures:
                self._findings.append(_unreached(plan.family, module))
        made = self._threads.map(
            lambda name: draft(plan, plan.recipes[name], curvatures.get(name), gptq), new
        )
        drafts = dict(zip(new, made, strict=True))
        multipliers = {
            module: fit_multiplier(plan.recipes[module], [drafts[name] for name in siblings])
            for siblings in plan.family.fused_sets(new)
            for module in siblings
        }
        finished = self._threads.map(lambda name: finish(plan, drafts[name], multipliers[name]), new)
        kept = {module: plan.result.weights[module] for module in modules if module not in plan.recipes}
        return kept | dict(zip(new, finished, strict=True))

    def _keep(self, weights: dict[str, Weight], measured: dict[str, float]) -> dict[str, Weight]:
        """Give the weights their activation scales. Returns them as the target will hold them."""
        plan, settled = self._plan, {}
        for module in [module for module, peak in measured.items() if not math.isfinite(peak)]:
            raise _not_finite(module)
        scaled = {module: weight.scheme for module, weight in weights.items() if needs_scale(weight.scheme)}
        peaks = complete_peaks(self._plan.family, scaled, measured, self._findings)
        for module, weight in weights.items():
            # An assumed scale is one that the target prescribes.
            prescribed = weight.input_scale is not None and weight.input_scale.assumed
            if module in peaks and weight.scheme.activations and not prescribed:
                weight = replace(
                    weight, input_scale=static_scale(peaks[module], weight.scheme.activations, plan.adapter)
                )
            self._weights[module] = self._spool.keep(weight) if module in plan.recipes else weight
            settled[module] = plan.adapter.settle(weight, plan.target)[0]
            if (
                module in peaks
                and settled[module].input_scale
                and covered_peak(settled[module]) < 0.99 * peaks[module]
            ):
                message = "the target stores a fixed activation scale, which clips this layer's inputs"
                sizes = f"at most {covered_peak(settled[module]):.3g}", f"{peaks[module]:.3g}"
                fix = "Write a folder, which holds the calibrated scales."
                self._findings.append(
                    Finding("activations-clipped", "warning", message, None, module, *sizes, fix)
                )
        return settled

    def _report(self, layers: list[Layer], tokens: int, device: torch.device) -> Check:
        errors = [layer.figures["relative_error"] or 0.0 for layer in layers]
        work = self._options.method if self._plan.recipes else "activation scales alone"
        summary = (
            f"{work}, on {tokens:,} tokens; a block's output changes by up to {max(errors, default=0):.1%}"
        )
        return Check(
            name="calibration",
            status="passed" if layers else "skipped",
            summary=summary
            if layers
            else "no layer that is quantized lies in a block that the text passes through",
            backend="triton" if device.type == "cuda" else "cpu",
            device=describe_device(device),
            layers_total=len(layers),
            figures={"tokens": tokens, "relative_error": max(errors, default=None)},
            layers=layers,
        )


def _without_activation_rounding(source: Checkpoint, modules: Collection[str]) -> Checkpoint:
    """The scales that are being replaced would clip the inputs that the new ones are measured on."""
    bare = {
        module: replace(weight, scheme=replace(weight.scheme, activations=None), input_scale=None)
        for module, weight in source.weights.items()
        if module in modules
    }
    return replace(source, weights=source.weights | bare)


def _rehearse(runner: BlockRunner, observers: list[tuple[Observer, dict[str, str]]]) -> list[torch.Tensor]:
    """Show the observers the inputs of their modules. Returns the block's outputs for the first batches."""
    outputs, tokens, layer = [], 0, runner.assembly.model.get_submodule
    with ExitStack() as stack:
        for observer, parts in observers:
            stack.enter_context(observing({module: layer(part) for module, part in parts.items()}, observer))
        for index, batch in enumerate(runner.batches):
            if tokens < _COMPARED_TOKENS:
                outputs.append(runner.rehearse(index))
            elif any(parts for _, parts in observers):
                runner.rehearse(index)
            tokens += batch.numel()
    return outputs


def _relative_error(runner: BlockRunner, wanted: list[torch.Tensor]) -> float:
    """The root mean square, over tokens, of each token's relative error.

    A few tokens have hidden states a thousand times the others', and would hide them in a plain norm.
    """
    norm = partial(torch.linalg.vector_norm, dim=-1, dtype=torch.float32)
    shares = [
        (norm(found - before) / norm(before).clamp(min=1e-30)).flatten()
        for before, found in zip(wanted, runner.advance(), strict=False)
    ]
    return float(torch.cat(shares).double().square().mean().sqrt())


def _refuse_unfit(module: str, scheme: Scheme, gets_codes: bool) -> None:
    if gets_codes and scheme.element.kind == "codebook":
        raise RefusedError(f"{module}: codebook schemes cannot be calibrated. Leave out --calibration.")
    kind, activations = scheme.input_transform, scheme.activations
    if (
        gets_codes
        and kind
        and fits_transform(scheme)
        and (scheme.cell_rows, scheme.cell_columns) != (1, kind.size)
    ):
        raise RefusedError(f"{module}: --transform wush needs groups of {kind.size} columns")
    if (
        activations
        and needs_scale(scheme)
        and not (activations.symmetric and activations.granularity in ("tensor", "group"))
    ):
        raise RefusedError(f"{module}: {activations} activations cannot be calibrated")


def _unreached(family: Family, module: str) -> Finding:
    if family.expert_bank(module):
        message = "no token reached this expert, so it is rounded to nearest"
        return Finding("expert-unreached", "warning", message, tensor=module, fix=_MORE_TEXT)
    message = "this is no Linear of a block that the text passes through, so it is rounded to nearest"
    return Finding("layer-uncalibrated", "warning", message, tensor=module)


def _not_finite(place: str) -> WeighbridgeError:
    return WeighbridgeError(
        f"{place}: the activations are NaN or infinite on the calibration text. "
        "`weighbridge audit` finds damaged weights; a float16 model may need converting to bfloat16 first."
    )
