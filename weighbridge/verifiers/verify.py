"""`weighbridge.verify`: the checks, in their order."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module

from weighbridge.execution.cluster import open_runner
from weighbridge.execution.runner import Runner
from weighbridge.formats.opening import UNKNOWN, Opener
from weighbridge.formats.registry import Location
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding, WeighbridgeError
from weighbridge.ir.patterns import Patterns, Texts
from weighbridge.kernels.gpu.device import parse_device, start_device
from weighbridge.reports.assembly import as_named, assemble, describe
from weighbridge.reports.files import ReportPaths, report_paths, save
from weighbridge.reports.model import Check, Report, Subject
from weighbridge.runtimes.registry import runtime_name
from weighbridge.storage.paths import local_path
from weighbridge.verifiers.audit.audit import audit_checks
from weighbridge.verifiers.demands import insist, users_of_options
from weighbridge.verifiers.job import CheckOptions, Job, Outcome, skipped

CHECKS = ("audit", "weights", "forward", "model", "kv", "serve")
_FORWARD = CHECKS.index("forward")
_ONLY_WHEN_ASKED = ("model", "serve")
BACKENDS = ("auto", "cpu", "triton", "humming")
_NEED_A_REFERENCE = ("weights", "model")
_INCOMPLETE = Finding("check-not-run", "error", "a check that was asked for could not run")


def verify(
    path: Location,
    against: Location | None = None,
    *,
    checks: str | Iterable[str] | None = None,
    layers: Texts = None,
    allow_lossy: bool = False,
    backend: str = "auto",
    text: Location | None = None,
    max_tokens: int | None = None,
    runtime: str | None = None,
    runtime_path: Location | None = None,
    gpu: str | None = None,
    tensor_parallel: int = 1,
    kernel_source: Location | None = None,
    base: Location | None = None,
    base_biases: bool = True,
    device: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    report: ReportPaths = None,
) -> Report:
    """Check a checkpoint, on its own or against a reference. The arguments are those of `weighbridge verify`.

    A failed check gives a report that has not passed. A check that was asked for and cannot run raises,
    once the others have run: the error's `report` holds their results.

        report = weighbridge.verify("model-humming", against="model-w4a16")
        assert report.passed and report.check("weights").status == "passed"
    """
    reports, asked = report_paths(report), _parse_checks(checks)
    wanted = asked or [name for name in CHECKS if name not in _ONLY_WHEN_ASKED]
    device = parse_device(device, cluster)
    options = CheckOptions(
        layers=Patterns.parse_choice(layers, "--layers") or None,
        allow_lossy=allow_lossy,
        backend=backend,
        device=start_device(device),
        text=None if text is None else local_path(text),
        max_tokens=max_tokens,
        runtime=runtime_name(runtime),
        runtime_path=None if runtime_path is None else local_path(runtime_path).absolute(),
        gpu=gpu,
        tensor_parallel=tensor_parallel,
        kernel_source=None if kernel_source is None else local_path(kernel_source),
    )
    _check_usage(asked, wanted, against is not None, options)
    if device == "cpu":
        options = _off_the_gpu(options)
    opener = Opener(base, base_biases)
    source = opener.source(path, faults=[] if "audit" in wanted else None)
    reference = None if against is None else opener.open(against)
    checkpoint = opener.read(source, reference)
    reference = opener.part_to_compare(reference, checkpoint)
    if options.layers and len(options.layers) > 1 and not source.faults:  # the checks report a lone miss
        options.layers.demand_matches("--layers", "module", _module_names(checkpoint, reference))
    with options.device or nullcontext(), open_runner(workers, cluster) as runner:
        job = Job(source, checkpoint, reference, options, runner)
        obstacles: list[WeighbridgeError] = []
        # One core hashes a whole file, so both checkpoints are hashed at once, and beside the checks.
        hash_with = runner if reports else None
        known = None if checkpoint.format == UNKNOWN else checkpoint.format
        with (
            runner.beside(partial(describe, source.origin, known, hash_with)) as describe_own,
            runner.beside(partial(_describe_reference, reference, hash_with)) as describe_reference,
        ):
            outcomes = _run_all(job, wanted, obstacles)
            subjects = describe_own(), describe_reference()
    opener.confirm_unchanged()
    outcomes = as_named(outcomes, source.origin, reference.origin if reference else None)
    fidelity = next((outcome.fidelity for outcome in outcomes if outcome.check.name == "weights"), None)
    notes = [*opener.notes, *([options.device.account()] if options.device else [])]
    try:
        insist(outcomes, asked or (["weights"] if reference else []), options, obstacles)
    except WeighbridgeError as error:
        if any(outcome.check.status == "passed" for outcome in outcomes):
            notes.append(_INCOMPLETE)
            error.report = save(assemble("verify", outcomes, *subjects, fidelity, notes), reports)
        raise
    return save(assemble("verify", outcomes, *subjects, fidelity, notes), reports)


def _off_the_gpu(options: CheckOptions) -> CheckOptions:
    if options.backend not in ("auto", "cpu"):
        raise WeighbridgeError(f"--backend {options.backend} runs on a GPU, which --device cpu rules out")
    return replace(options, backend="cpu")


def _module_names(*checkpoints: Checkpoint | None) -> list[str]:
    """Tensors, their modules, and the attention modules above those."""
    names = {name for each in checkpoints if each for name in (*each.weights, *each.tensors)}
    return list({name.rsplit(".", depth)[0] for name in names for depth in range(3)})


def _parse_checks(checks: str | Iterable[str] | None) -> list[str]:
    if checks is None:
        return []
    names = [name.strip().lower() for name in (checks.split(",") if isinstance(checks, str) else checks)]
    if not any(names) or set(names) - {*CHECKS, ""}:
        raise WeighbridgeError(f"--checks takes some of {', '.join(CHECKS)}, not {','.join(names)!r}")
    return [name for name in CHECKS if name in names]


def _check_usage(asked: list[str], wanted: list[str], has_reference: bool, options: CheckOptions) -> None:
    for name in _NEED_A_REFERENCE:
        if name in asked and not has_reference:
            raise WeighbridgeError(f"the {name} check has nothing to compare with: pass --against REF")
    if "serve" in asked and options.runtime is None:
        raise WeighbridgeError("the serve check starts a runtime: name it with --runtime")
    if options.backend not in BACKENDS:
        raise WeighbridgeError(f"--backend must be one of {', '.join(BACKENDS)}, not {options.backend!r}")
    for option, users in users_of_options(options).items():
        if not set(users) & set(wanted):
            raise WeighbridgeError(f"{option} applies to the {' or '.join(users)} check: add it to --checks")


def _beside_a_compiler(job: Job, wanted: list[str]) -> AbstractContextManager[None]:
    """What comes before the forward check runs while its GPU kernels are compiled."""
    if "forward" not in wanted[1:] or job.source.faults:
        return nullcontext()
    from weighbridge.verifiers.forward import compiling_ahead

    return compiling_ahead(job)


def _describe_reference(reference: Checkpoint | None, hash_with: Runner | None) -> Subject | None:
    return None if reference is None else describe(reference.origin, reference.format, hash_with)


def _run_all(job: Job, wanted: list[str], obstacles: list[WeighbridgeError]) -> list[Outcome]:
    with _beside_a_compiler(job, wanted):
        outcomes = audit_checks(job) if "audit" in wanted else [skipped("audit", "not among --checks")]
        outcomes += _run(job, wanted, CHECKS[1:_FORWARD], obstacles)
    return outcomes + _run(job, wanted, CHECKS[_FORWARD:], obstacles)


def _run(
    job: Job, wanted: list[str], names: Iterable[str], obstacles: list[WeighbridgeError]
) -> list[Outcome]:
    """What stops one check goes into `obstacles`, and the others still run."""
    outcomes = []
    for name in names:
        if name == "serve" and name not in wanted and job.options.runtime is None:
            continue  # there is no runtime that it could have started
        if name not in wanted:
            outcomes.append(skipped(name, "not among --checks"))
        elif job.source.faults:
            outcomes.append(skipped(name, "the checkpoint is damaged"))
        else:
            try:
                outcomes.append(_run_one(name, job))
            except WeighbridgeError as error:
                obstacles.append(error)
                outcomes.append(skipped(name, str(error)))
    return outcomes


def _run_one(name: str, job: Job) -> Outcome:
    # Each check is imported only when it runs, since some need torch.
    check = getattr(import_module(f"{__package__}.{name}"), f"check_{name}")
    try:
        outcome: Outcome = check(job)
    except CheckpointError as error:
        return Outcome(
            Check(name=name, status="failed", summary="the checkpoint is damaged"), [error.finding]
        )
    return outcome
