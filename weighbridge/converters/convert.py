"""`weighbridge.convert`: plan, write, read back, publish."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from weighbridge.converters.carry_out import Work, carry_out
from weighbridge.converters.options import (
    DEFAULT_SHARD_BYTES,
    TRANSFORMS,
    ConvertOptions,
    parse_calibration,
    parse_choice,
    parse_dtype,
    parse_schemes,
    parse_size,
)
from weighbridge.converters.plan_outcome import plan_outcome
from weighbridge.converters.planning.like import adapter_like
from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.quality_advice import quality_findings
from weighbridge.converters.quantizing.nearest import is_spooled
from weighbridge.converters.target_choice import formats_for, plan_conversion
from weighbridge.converters.writing.lineage import with_provenance
from weighbridge.converters.writing.output_files import Files
from weighbridge.converters.writing.readback import READ_BACK
from weighbridge.execution.cluster import open_runner
from weighbridge.execution.progress import size_text
from weighbridge.formats.adapter import Adapter, SidecarOptions
from weighbridge.formats.opening import Opener
from weighbridge.formats.registry import ADAPTERS, Location, target_adapter
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.findings import CheckpointError, Finding, WeighbridgeError
from weighbridge.ir.patterns import Patterns, Texts
from weighbridge.kernels.gpu.device import parse_device, start_device
from weighbridge.reports.assembly import as_named, assemble, describe
from weighbridge.reports.files import ReportPaths, report_paths, save
from weighbridge.reports.model import Report, Subject
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.registry import find_runtime, runtime_name
from weighbridge.storage.containers.kinds import CONTAINERS, GGUF_FILE, Container, container_of
from weighbridge.storage.output.destination import check_destination, check_room_for
from weighbridge.storage.output.staging import free_bytes, staged
from weighbridge.storage.paths import local_path
from weighbridge.storage.source import find_local
from weighbridge.verifiers.job import Job, Outcome, skipped
from weighbridge.verifiers.sidecars import sidecar_checks


def convert(
    source: Location,
    destination: Location,
    to: str | None = None,
    *,
    runtime: str | None = None,
    gpu: str | None = None,
    tensor_parallel: int = 1,
    dtype: str | None = None,
    scheme: Texts = None,
    like: Location | None = None,
    include: Texts = None,
    exclude: Texts = None,
    allow_lossy: bool = False,
    exact: bool = False,
    keep_bits: bool = False,
    symmetric: bool = False,
    base: Location | None = None,
    base_biases: bool = True,
    model_id: str | None = None,
    splitting_rule: str | None = None,
    calibration: Location | None = None,
    method: str | None = None,
    transform: str = "identity",
    activation_quantile: float | None = None,
    calibration_tokens: int | None = None,
    damping: float | None = None,
    sidecar: str | None = None,
    kv_bits: int | None = None,
    keys_only: bool | None = None,
    skip_layers: Sequence[int] | None = None,
    head_dim: int | None = None,
    sidecar_calibration: str | None = None,
    calibration_samples: int | None = None,
    dry_run: bool = False,
    verify: bool = True,
    overwrite: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    device: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    stream: bool = False,
    report: ReportPaths = None,
) -> Report:
    """Convert a checkpoint to the format `to`. The arguments are those of `weighbridge convert`.

    With `runtime` the result must run there, and `to` defaults to the most faithful format that does.
    The destination exists afterwards only if the returned report has passed. A conversion that would lose
    more than the arguments permit raises `RefusedError` before anything is written.

        report = weighbridge.convert("model-w4a16", "model-humming", to="humming")
        assert report.passed and report.fidelity == "exact"
    """
    if runtime is None and (gpu is not None or tensor_parallel != 1):
        raise WeighbridgeError("--gpu and --tensor-parallel say where a runtime runs: name it with --runtime")
    if runtime is not None and tensor_parallel > 1 and not find_runtime(runtime).cuts_layers:
        raise WeighbridgeError(
            f"--tensor-parallel does not apply: {runtime} serves a model without cutting it"
        )
    if like is not None and (scheme or include or exclude or calibration or transform != "identity"):
        raise WeighbridgeError(
            "--like takes the schemes and the choice of layers from its checkpoint: "
            "leave out --scheme, --include, --exclude, --transform and --calibration"
        )
    adapters, reports = (
        _targets(to, runtime, like, container_of(local_path(destination))),
        report_paths(report),
    )
    device = parse_device(device, cluster)
    general, rules = parse_schemes(scheme)
    transform = parse_choice(transform, TRANSFORMS, "--transform")
    options = ConvertOptions(
        dtype=parse_dtype(dtype),
        scheme=general,
        scheme_rules=rules,
        transform=transform,
        calibration=parse_calibration(
            calibration, method, activation_quantile, calibration_tokens, damping, transform, device, workers
        ),
        include=Patterns.parse_choice(include, "--include"),
        exclude=Patterns.parse(exclude, "--exclude"),
        allow_lossy=allow_lossy,
        exact=exact,
        keep_bits=keep_bits or stream,
        symmetric=symmetric,
        base_biases=base_biases,
        model_id=model_id,
        splitting_rule=splitting_rule,
        sidecar=SidecarOptions(
            sidecar,
            kv_bits,
            keys_only,
            None if skip_layers is None else tuple(skip_layers),
            head_dim,
            sidecar_calibration,
            calibration_samples,
        ),
        shard_bytes=parse_size(max_shard_size),
        runtime=runtime_name(runtime),
        deployment=Deployment.of(gpu, tensor_parallel),
        device=start_device(device),
    )
    if options.sidecar != SidecarOptions() and not adapters[0].writes_sidecar:
        raise WeighbridgeError(
            "--sidecar, --kv-bits, --keys-only, --skip-layers, --head-dim, --sidecar-calibration and "
            "--calibration-samples apply to --to turboquant alone"
        )
    if stream and cluster:
        raise WeighbridgeError(
            "--stream and --cluster exclude each other: a cluster reads a shared file system"
        )
    path, container = _destination(destination, adapters[0])
    if splitting_rule is not None and container is not GGUF_FILE:
        raise WeighbridgeError("--splitting-rule applies to --to gguf alone")
    single_file = container.staged_file
    named = (find_local(name) for name in (source, base, calibration, like) if name)
    check_destination(path, filter(None, named), overwrite)
    check_room_for(reports, path, is_file=single_file is not None)

    with Opener(base, base_biases) as opener:
        files = opener.streamed_source(source, path) if stream else opener.source(source)
        checkpoint = with_provenance(opener.read(files), files)
        check_destination(path, _inputs(checkpoint), overwrite)
        if like is not None:
            original = opener.read(opener.source(like), checkpoint)
            check_destination(path, _inputs(original), overwrite)
            options = replace(options, like=original)
        plan, output_files = plan_conversion(checkpoint, adapters, options, single_file is not None)
        _check_space(path, plan, output_files, stream)
        report_paths(reports, taken=[path / name for name in output_files.documents])
        if not plan.adapter.writes_sidecar and not single_file:
            _check_carried_sidecars(Job(files, checkpoint))
        del files  # it holds the name of every tensor
        if options.device:
            opener.enter_context(options.device)
        origin = Origin(str(destination), path)
        if dry_run:
            if options.calibration:
                from weighbridge.converters.quantizing.calibration.text import read_windows

                read_windows(options.calibration.text, checkpoint, options.calibration.tokens)
            outcomes = [
                plan_outcome(plan, output_files, True),
                *(skipped(name, "this is a dry run") for name in READ_BACK),
            ]
            subjects = describe(origin, plan.adapter.name), describe(checkpoint.origin, checkpoint.format)
            result = _report(plan, origin, outcomes, subjects, opener.notes)
            result.findings += quality_findings(plan, result, was_written=False)
            return save(result, reports)
        runner = opener.enter_context(open_runner(workers, cluster))
        with staged(path) as staging:
            check_destination(path, (), overwrite)
            output = replace(origin, root=staging.output / (single_file or ""))
            work = Work(plan, staging, output, runner, verify, stream, hashed=bool(reports))
            outcomes, subjects = carry_out(work, output_files)
            notes = [*opener.notes, *([options.device.account()] if options.device else [])]
            result = _report(plan, output, outcomes, subjects, notes)
            opener.confirm_unchanged()
            if result.passed:
                staging.publish(single_file, overwrite)
    if single_file and result.checkpoint.files:
        result.checkpoint.files = {path.name: result.checkpoint.files[single_file]}
    if result.passed and not result.checkpoint.files:
        result.checkpoint.sight_at(path)
    result.findings += quality_findings(plan, result, was_written=True)
    if options.runtime and result.passed:
        # A name that begins with a dash would be read as an option.
        place = os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)
        result.serve_command = shlex.join(
            find_runtime(options.runtime).serve_command(place, options.deployment)
        )
    return save(result, reports)


def _targets(
    to: str | None, runtime: str | None, like: Location | None, container: Container
) -> list[Adapter]:
    if to is not None:
        return [target_adapter(to)]
    if like is not None:
        with Opener(headers_only=True) as opener:
            return [adapter_like(opener.source(like))]
    if runtime is None:
        writers = [adapter for adapter in ADAPTERS.values() if container.name in adapter.destinations]
        if len(writers) == 1:
            return writers
        raise WeighbridgeError(
            "name a format with --to, a runtime with --runtime, or a checkpoint with --like"
        )
    return formats_for(runtime)


def _report(
    plan: Plan,
    output: Origin,
    outcomes: list[Outcome],
    subjects: tuple[Subject, Subject],
    notes: list[Finding],
) -> Report:
    weights = outcomes[-1]
    return assemble(
        "convert",
        as_named(outcomes, output),
        *subjects,
        plan.fidelity if weights.check.status == "skipped" else weights.fidelity,
        notes,
    )


def _destination(destination: Location, adapter: Adapter) -> tuple[Path, Container]:
    if not str(destination).strip():
        raise WeighbridgeError("the destination is empty")
    path = local_path(destination)
    container = container_of(path)
    if container.name not in adapter.destinations:
        ways = " or ".join(str(CONTAINERS[name]) for name in adapter.destinations)
        given = f"a {path.suffix} file" if container.suffixes else container
        raise WeighbridgeError(f"{path}: {adapter.name} is written as {ways}, not as {given}")
    if path.suffix.lower() == ".safetensors":
        raise WeighbridgeError(f"{path}: the destination is a folder, for the weights and their config")
    return path, container


def _inputs(checkpoint: Checkpoint) -> list[Path]:
    origins = [checkpoint.origin, *([checkpoint.base] if checkpoint.base else [])]
    return [path for origin in origins for path in (origin.root, *origin.weight_files)]


def _check_carried_sidecars(source: Job) -> None:
    """A sidecar that would fail the output's audit is refused before the weights are written."""
    for outcome in sidecar_checks(source, False):
        for finding in outcome.findings:
            if finding.severity == "error":
                raise CheckpointError(finding)


def _check_space(destination: Path, plan: Plan, output_files: Files, streamed: bool) -> None:
    spooled = sum(
        output_files.model.weights[module].codes.tensor.nbytes
        for module, recipe in plan.recipes.items()
        if plan.options.calibration or is_spooled(recipe, streamed)
    )
    needed, free = output_files.size + spooled, free_bytes(destination)
    if needed > free:
        raise WeighbridgeError(
            f"{destination}: this needs {size_text(needed)}, and the disk has {size_text(free)} free"
        )
