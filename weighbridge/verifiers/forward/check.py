"""Runs every selected layer through a kernel, and turns the measurements into a report's terms."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from weighbridge.execution.progress import progress
from weighbridge.execution.runner import Threads, batches
from weighbridge.execution.slots import taking_turns
from weighbridge.ir.dtypes import CONFIG_NAMES, Array, round_to, to_float
from weighbridge.ir.findings import CheckpointError, Finding, WeighbridgeError
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.reports.model import Check, Figures, Layer
from weighbridge.storage.containers.stored import reading_ahead
from weighbridge.verifiers.forward.backends import Backend, choose_backend, has_gpu_driver, humming_folder
from weighbridge.verifiers.forward.layer_errors import (
    MAX_UNITS,
    RELATIVE_UNITS,
    Candidate,
    Measurement,
    measure,
)
from weighbridge.verifiers.job import Job, Outcome, skipped

_NAME = "forward"
_WEIGHTS_A_TASK = 1 << 22
# While one layer waits for its files or a compiler, the others keep the GPU busy.
_LAYERS_ON_A_GPU = 4

Module = tuple[Weight, Tensor | None]
Refusals = tuple[type[Exception], ...]
Builder = Callable[[Weight, Array | None], Candidate]


@dataclass(frozen=True, slots=True)
class _Result:
    layer: Layer
    findings: list[Finding]
    weights_read_back: int = 0


def check_forward(job: Job) -> Outcome:
    checkpoint = job.checkpoint
    if not checkpoint.weights and job.options.backend in ("auto", "cpu"):
        return skipped(_NAME, "the checkpoint has no quantized modules")
    backend = choose_backend(job.options.backend, checkpoint)
    modules = _selected(job)
    if not modules:
        if checkpoint.weights and not any(map(job.options.selects, checkpoint.tensors)):
            raise WeighbridgeError(f"--layers matches no module of {checkpoint.origin.label}")
        return skipped(_NAME, "no quantized module is selected")
    results = []
    with progress(_NAME, len(modules), unit="layer") as advance:
        for result in (
            _run_on_cpu(job, modules) if backend.name == "cpu" else _run_on_gpu(job, backend, modules)
        ):
            results.append(result)
            advance(1)
    results.sort(key=lambda result: natural_key(result.layer.module))
    findings = [finding for result in results for finding in result.findings]
    if backend.passed_over:
        message = f"the {backend.name} kernel ran, because a better one could not"
        findings.append(Finding("forward-backend-passed-over", "warning", message, fix=backend.passed_over))
    if backend.name != "humming" and any(weight.scheme.activations for weight, _ in modules):
        message = "the forward check ran on unquantized activations"
        fix = "The model check includes their quantization."
        findings.append(Finding("forward-without-activations", "info", message, fix=fix))
    dtype = "F32" if backend.name == "cpu" else checkpoint.dtype
    return Outcome(_summarise(backend, dtype, results, len(checkpoint.weights)), findings)


@contextmanager
def compiling_ahead(job: Job) -> Iterator[None]:
    """Meanwhile a GPU backend compiles its kernels, by a trial of one layer of each kind.

    The trial's results and errors are dropped, since the check meets them again. Imports stay on the calling
    thread: they hold the GIL anyway, and Humming's takes other modules out of `sys.modules` for a while.
    """
    with ThreadPoolExecutor(1) as background:
        if job.options.backend != "cpu" and job.checkpoint.weights and has_gpu_driver():
            with suppress(WeighbridgeError):
                backend = choose_backend(job.options.backend, job.checkpoint)
                if backend.device == "cuda":
                    background.submit(list, _run_on_gpu(job, backend, _one_of_each_kind(_selected(job))))
        yield


def _selected(job: Job) -> list[Module]:
    weights, tensors = job.checkpoint.weights, job.checkpoint.tensors
    names = sorted(filter(job.options.selects, weights), key=natural_key)
    return [(weights[name], tensors.get(f"{name}.bias")) for name in names]


def _one_of_each_kind(modules: list[Module]) -> list[Module]:
    """Modules of one kind run the same compiled kernels."""
    kinds = {(weight.shape, weight.scheme, bias is None): (weight, bias) for weight, bias in modules}
    return list(kinds.values())


def _run_on_cpu(job: Job, modules: list[Module]) -> Iterator[_Result]:
    for results in job.runner.map(_try_on_cpu, batches(modules, lambda pair: pair[0].size, _WEIGHTS_A_TASK)):
        yield from results


def _run_on_gpu(job: Job, backend: Backend, modules: list[Module]) -> Iterator[_Result]:
    """The results, in any order."""
    import torch

    from weighbridge.verifiers.forward.on_gpu import HummingCandidate, TritonCandidate

    dtype = job.checkpoint.dtype
    build: Builder = partial(TritonCandidate, dtype=dtype, device=backend.device)
    refusals: Refusals = (torch.cuda.OutOfMemoryError,)
    if backend.name == "humming":
        build = partial(HummingCandidate, dtype=dtype, folder=humming_folder(job.checkpoint))
        refusals = (Exception,)  # Humming refuses by assertions and compiler errors of any type
    attempt = partial(_try, build, dtype, refusals)
    if backend.device == "cpu":  # Triton's interpreter has global state
        return map(attempt, modules)
    # One of each kind goes first, so that kernels are compiled side by side, and each only once.
    first = {module[0].name: module for module in _one_of_each_kind(modules)}
    rest = [module for module in modules if module[0].name not in first]
    threads = Threads(_LAYERS_ON_A_GPU if job.runner.is_remote else min(job.runner.workers, _LAYERS_ON_A_GPU))
    return chain(threads.map(attempt, first.values()), threads.map(attempt, rest))


def _try_on_cpu(modules: list[Module]) -> list[_Result]:
    from weighbridge.verifiers.forward.on_cpu import CpuCandidate

    with taking_turns([weight.size for weight, _ in modules]), reading_ahead():
        return [_try(CpuCandidate, "F32", (), module) for module in modules]


def _try(build: Builder, dtype: str, refusals: Refusals, module: Module) -> _Result:
    weight, bias = module
    if bias is not None and bias.shape != weight.shape[:1]:
        message, expected = "the bias does not fit its module", str([weight.shape[0]])
        name, found = f"{weight.name}.bias", str(list(bias.shape))
        return _failed(weight, Finding("tensor-shape", "error", message, bias.file, name, expected, found))
    try:
        values = None if bias is None else to_float(round_to(bias.read_floats(), dtype), dtype)
        with np.errstate(all="ignore"):
            measured = measure(build(weight, values))
    except CheckpointError as error:
        return _failed(weight, error.finding)
    except WeighbridgeError:
        raise
    except refusals as error:
        return _refused(weight, error)
    return _judge(weight, measured)


def _judge(weight: Weight, measured: Measurement) -> _Result:
    findings = []
    relative, largest = map(max, zip(*measured.errors.values(), strict=True))
    tolerance, max_tolerance = RELATIVE_UNITS * measured.unit, MAX_UNITS * measured.unit
    wrong = measured.first_wrong
    if math.isinf(largest):
        message = "the layer's output is not finite"
        fix = "Look for NaN or infinite scales and codes with `weighbridge audit`."
        if wrong is None:
            fix = "Unless the bias is to blame, the kernel overflows: convert with --dtype bfloat16."
        findings.append(Finding("forward-not-finite", "error", message, tensor=weight.name, fix=fix))
    elif failed := measured.failed_batches():
        expected = f"at most {tolerance:.2g} overall and {max_tolerance:.2g} in one output"
        found = f"{relative:.2g} and {largest:.2g} at batch size {', '.join(map(str, failed))}"
        message = "the kernel's output differs from the product with the decoded weights"
        findings.append(Finding("forward-mismatch", "error", message, None, weight.name, expected, found))
    if wrong is not None:
        expected = f"{wrong.expected:.7g} at row {wrong.row}, column {wrong.column}"
        found = f"{wrong.found:.7g}; {measured.wrong_weights:,} of {weight.size:,} weights differ"
        message = "the kernel reads other weights than the checkpoint holds"
        findings.append(
            Finding("forward-wrong-weights", "error", message, None, weight.name, expected, found)
        )
    figures: Figures = {
        "relative_error": relative if math.isfinite(relative) else None,
        "max_error": largest if math.isfinite(largest) else None,
        "tolerance": tolerance,
        "max_tolerance": max_tolerance,
        "wrong_weights": measured.wrong_weights,
    }
    layer = Layer(
        module=weight.name,
        scheme=str(weight.scheme),
        status="failed" if findings else "passed",
        figures=figures,
    )
    return _Result(layer, findings, weight.size)


def _refused(weight: Weight, error: Exception) -> _Result:
    if type(error).__name__ == "OutOfMemoryError":
        raise WeighbridgeError(
            f"{weight.name}: the forward check ran out of GPU memory. "
            "Pass --workers 1 to hold one layer at a time, or --backend cpu."
        ) from error
    if isinstance(error, OSError | MemoryError):
        raise WeighbridgeError(f"{weight.name}: the forward check could not run: {error}") from error
    lines = str(error).strip().splitlines()
    found = f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
    message = "Humming cannot load or run the layer"
    fix = "`weighbridge audit` names the faults that Humming is known to reject."
    return _failed(
        weight, Finding("forward-kernel-error", "error", message, None, weight.name, None, found, fix)
    )


def _failed(weight: Weight, finding: Finding) -> _Result:
    layer = Layer(module=weight.name, scheme=str(weight.scheme), status="failed", note=finding.message)
    return _Result(layer, [finding])


def _summarise(backend: Backend, dtype: str, results: list[_Result], total: int) -> Check:
    layers = [result.layer for result in results]
    failed = sum(layer.status == "failed" for layer in layers)
    read_back = sum(result.weights_read_back for result in results)

    def worst(name: str) -> float | None:
        values = [layer.figures.get(name) for layer in layers]
        return None if None in values else max(value or 0.0 for value in values)

    figures = {name: worst(name) for name in ("relative_error", "max_error", "tolerance", "max_tolerance")}
    figures["wrong_weights"] = sum(layer.figures.get("wrong_weights") or 0 for layer in layers)
    figures["weights_read_back"] = read_back
    if failed:
        summary = f"{failed:,} of {len(layers):,} layers failed in {CONFIG_NAMES[dtype]}"
    else:
        summary = (
            f"{len(layers):,} of {total:,} layers in {CONFIG_NAMES[dtype]}: "
            f"error {figures['relative_error']:.1e} (tolerance {figures['tolerance']:.1e}), "
            f"all {read_back:,} weights read back"
        )
    return Check(
        name=_NAME,
        status="failed" if failed else "passed",
        summary=summary,
        backend=backend.name,
        device=backend.device_name,
        layers_total=total,
        figures=figures,
        layers=layers,
    )
