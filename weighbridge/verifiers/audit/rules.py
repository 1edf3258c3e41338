"""The audit of a checkpoint that is already open."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from weighbridge.formats.common.naming import is_recomputed
from weighbridge.formats.opening import UNKNOWN
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.reports.model import Check
from weighbridge.runtimes.common.ignore_lists import ambiguous_entries
from weighbridge.runtimes.engines.interface import DryLoad
from weighbridge.runtimes.registry import find_runtime, runtime_name
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.verdicts import audit_runtimes, judge
from weighbridge.storage.source import Source
from weighbridge.verifiers.audit.against import check_against, with_new_shadows_failing
from weighbridge.verifiers.audit.biases import check_biases
from weighbridge.verifiers.audit.built_model import check_built_model
from weighbridge.verifiers.audit.config_labels import check_config_labels
from weighbridge.verifiers.audit.converter_mistakes import check_misreadings
from weighbridge.verifiers.audit.files import check_files
from weighbridge.verifiers.audit.narrowed import check_narrowed
from weighbridge.verifiers.audit.profile import check_provenance, profile_of
from weighbridge.verifiers.audit.side_weights import check_side_weights
from weighbridge.verifiers.audit.structure import check_names, check_structure
from weighbridge.verifiers.audit.values import scan_values
from weighbridge.verifiers.audit.zero_points import check_wrapped_zeros
from weighbridge.verifiers.job import Job, Outcome

_SHARES_SHOWN = 3
# A part of a module, and the format that it gives away.
_TELLTALES = {
    "weight_scale_2": "ModelOpt NVFP4",
    "weight_global_scale": "NVFP4",
    "e2m1": "a WUSH state dict",
    "weight_packed": "compressed-tensors",
    "g_idx": "GPTQ",
    "qzeros": "GPTQ or AWQ",
    "weight_scale_inv": "block FP8",
    "absmax": "bitsandbytes",
}
# The value scan names a module's part by its role. These are the names that formats store it under.
_STORED_AS = {
    "weight scales": ("weight_scale", "scales", "scale_quant"),
    "global scale": ("weight_global_scale", "weight_scale_2"),
    "input scale": (
        "input_scale",
        "input_global_scale",
        "input_scale_2",
        "act_global_scale",
        "activation_global_scale",
    ),
    "output scale": ("output_scale", "output_global_scale"),
    "codes": ("weight", "weight_packed"),
    "zero points": ("zero_point", "weight_zero_point"),
}


def run_rules(job: Job, compare_values: bool = False) -> Outcome:
    """`compare_values` also holds values against the reference, for a run without the weights check."""
    source, checkpoint = job.source, job.checkpoint
    findings: list[Finding] = []
    loading: list[str] = []
    for rule in _rules(job, compare_values, loading):
        try:
            findings.extend(rule)
        except CheckpointError as error:
            findings.append(error.finding)
    if dry_load := _dry_load(job):
        findings = [each for each in findings if each.code not in dry_load.settles] + dry_load.findings
        if dry_load.model and not any(finding.severity == "error" for finding in findings):
            findings += check_built_model(checkpoint, dry_load.model)
    findings = list(dict.fromkeys(_with_relative_files(findings, source)))
    counts: Counter[str] = Counter()
    for finding in findings:
        counts[finding.severity] += finding.count
    shares = _shares(checkpoint)
    tensors = len(source.tensors) or len(checkpoint.weights) + len(checkpoint.tensors)
    summary = f"{_counted(tensors, 'tensor')}{', headers only' if source.headers_only else ''}: "
    summary += f"{_counted(counts['error'], 'error')}, {_counted(counts['warning'], 'warning')}"
    if dry_load:
        summary += f"; {dry_load.trial} in {dry_load.release}" if dry_load.release else "; written rules only"
    if shares:
        summary += "; " + ", ".join(
            f"{share:.1%} {name.partition(' ')[0]}" for name, share in shares[:_SHARES_SHOWN]
        )
    figures: dict[str, float | None] = {
        "tensors": tensors,
        "errors": counts["error"],
        "warnings": counts["warning"],
    }
    figures |= {f"share of {name}": share for name, share in shares}
    check = Check(
        name="audit",
        status="failed" if counts["error"] else "passed",
        summary=summary,
        backend=runtime_name(job.options.runtime),
        figures=figures,
        profile=None if counts["error"] else profile_of(job, loading),
    )
    return Outcome(check, findings, base=checkpoint.base)


def _dry_load(job: Job) -> DryLoad | None:
    options = job.options
    if options.runtime is None or not options.dry_load or job.checkpoint.format == UNKNOWN:
        return None
    return find_runtime(options.runtime).dry_load(Stored(job.source, job.checkpoint))


def _rules(job: Job, compare_values: bool, loading: list[str]) -> Iterator[Iterable[Finding]]:
    """`loading` is filled with the runtimes that should load the checkpoint."""
    source, checkpoint, reference = job.source, job.checkpoint, job.reference
    runtime, faults = runtime_name(job.options.runtime), source.faults or []
    unread = _unread(source, checkpoint) if faults else {}
    lost_files = {fault.file for fault in faults if fault.tensor is None}
    is_whole = not any(fault.code == "shard-missing" for fault in faults) and not (
        lost_files & set(map(str, source.origin.weight_files))
    )
    is_understood = checkpoint.format != UNKNOWN and (
        source.config_file not in lost_files or bool(source.config)
    )
    yield _explained(faults, source, is_understood)
    scan = None if source.headers_only else scan_values(checkpoint, unread, job.runner)
    stored = Stored(source, checkpoint, scan.global_scales if scan else {})
    of_loaders: list[Finding] = []
    if is_understood:
        verdicts = judge(stored, job.options.deployment)
        of_loaders += audit_runtimes(stored, verdicts, runtime, job.options.deployment)
        loading += verdicts.loading
    # A reader's warning that is fatal to some loaders comes back from them, with their names.
    retold = {(finding.code, finding.tensor) for finding in of_loaders}
    yield (n for n in checkpoint.notes if n.severity == "error" or (n.code, n.tensor) not in retold)
    yield check_files(source, runtime)
    yield check_provenance(source)
    yield check_side_weights(job)
    yield check_names(source.tensors)
    yield check_biases(checkpoint, source.headers_only, runtime)
    yield check_structure(checkpoint, unread, is_whole and is_understood)
    if is_understood:
        yield check_config_labels(source, checkpoint)
        yield (each for each in ambiguous_entries(stored) if (each.code, each.tensor) not in retold)
    yield of_loaders if reference is None else with_new_shadows_failing(of_loaders, reference)
    if reference is not None:
        damaged = set(unread) if is_whole and is_understood else None
        yield check_against(checkpoint, reference, damaged, job.options.allow_lossy, source.headers_only)
        yield _unselected(job)
    if scan is not None:
        yield (_with_stored_name(finding, source) for finding in scan.findings)
        yield check_wrapped_zeros(source, checkpoint, job.runner)
        if reference is not None:
            yield check_narrowed(checkpoint, reference)
        if compare_values and reference is not None:
            yield check_misreadings(checkpoint, reference, job.runner)


def _unselected(job: Job) -> Iterator[Finding]:
    """A pattern can select every quantized layer, and still leave out the norms and embeddings."""
    if job.options.layers is None:
        return
    names = (*job.checkpoint.weights, *(name.removesuffix(".weight") for name in job.checkpoint.tensors))
    for name in names:
        if not (job.options.selects(name) or job.options.selects(name.removesuffix(".bias"))):
            message = "--layers leaves this out, so its values are not compared with the reference"
            yield Finding("tensor-unselected", "info", message, tensor=name)


def _unread(source: Source, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors of the modules that the reader gave up on."""
    cached = checkpoint.kv_cache.tensors if checkpoint.kv_cache else {}
    return {
        name: tensor
        for name, tensor in source.tensors.items()
        if name not in checkpoint.tensors
        and name not in cached
        and name.rpartition(".")[0] not in checkpoint.weights
    }


def _explained(faults: list[Finding], source: Source, is_understood: bool) -> Iterator[Finding]:
    for fault in faults:
        if fault.code != "quantization-undeclared" or fault.tensor is None:
            yield fault
        elif is_understood:  # otherwise it only follows from the damaged config
            module = fault.tensor.rpartition(".")[0]
            guesses = (name for part, name in _TELLTALES.items() if f"{module}.{part}" in source.tensors)
            guess = next(guesses, None)
            yield replace(fault, found=f"the tensors of {guess}") if guess else fault


def _with_stored_name(finding: Finding, source: Source) -> Finding:
    module, _, role = (finding.tensor or "").removesuffix(")").rpartition(" (")
    for part in _STORED_AS.get(role, ()):
        if stored := source.tensors.get(name := f"{module}.{part}"):
            return replace(finding, tensor=name, file=stored.file)
    return finding


def _with_relative_files(findings: list[Finding], source: Source) -> Iterator[Finding]:
    root = source.origin.root
    prefix = f"{root if root.is_dir() else root.parent}{os.sep}"
    for finding in findings:
        if finding.file is not None and (finding.file + os.sep).startswith(prefix):
            finding = replace(finding, file=finding.file[len(prefix) :] or None)
        yield finding


def _shares(checkpoint: Checkpoint) -> list[tuple[str, float]]:
    """The share of the parameters at each precision, largest first."""
    by_scheme: Counter[Scheme | str] = Counter()
    for weight in checkpoint.weights.values():
        by_scheme[weight.scheme] += weight.size
    for name, tensor in checkpoint.tensors.items():
        by_scheme[tensor.dtype] += 0 if is_recomputed(name) else tensor.size
    by_name: Counter[str] = Counter()
    for scheme, size in by_scheme.items():
        by_name[str(scheme)] += size
    return [(name, size / by_name.total()) for name, size in by_name.most_common() if size]


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
