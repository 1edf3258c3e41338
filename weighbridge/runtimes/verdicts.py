"""What all runtimes make of a checkpoint. `audit` and `convert` both take their findings from here."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding, Severity
from weighbridge.runtimes.common.parallel import check_parallel
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.registry import all_runtimes
from weighbridge.runtimes.runtime import Runtime
from weighbridge.runtimes.stored import Stored

# How grave a runtime's problem is. None: not worth a finding.
_Grading = Callable[[Runtime, Problem], Severity | None]


@dataclass(frozen=True)
class Verdicts:
    format: str
    # By the runtime's name.
    problems: dict[str, list[Problem]]

    @property
    def loading(self) -> list[str]:
        """The runtimes that should load the checkpoint, and compute what it stands for."""
        sound = {Effect.CAVEAT}
        return [name for name, found in self.problems.items() if {each.effect for each in found} <= sound]

    def audit_findings(self, chosen: str | None) -> list[Finding]:
        """What is fatal to the chosen runtime is an error. The flaws and silent faults of others warn."""

        def grade(runtime: Runtime, problem: Problem) -> Severity | None:
            if runtime.name == chosen:
                return "error" if problem.is_fatal else problem.finding.severity
            if problem.effect is Effect.MISREAD and chosen is None and runtime.is_made_for(self.format):
                return "error"
            return problem.finding.severity if _concerns_everyone(problem) else None

        return list(self._findings(grade))

    def conversion_findings(self, chosen: str | None) -> list[Finding]:
        """As the audit's, and without a chosen runtime also the limits of the format's own loaders."""

        def grade(runtime: Runtime, problem: Problem) -> Severity | None:
            is_told = runtime.is_made_for(self.format) or _concerns_everyone(problem)
            # A caveat about a format that the runtime does not read says how it fails unnoticed.
            is_told |= self.format not in runtime.formats and not problem.is_fatal
            is_told &= problem.effect is not Effect.UNKNOWN
            return "warning" if is_told and problem.finding.severity != "info" else None

        return self.audit_findings(chosen) if chosen else list(self._findings(grade))

    def _findings(self, grade: _Grading) -> Iterator[Finding]:
        """One finding for a problem that several runtimes share, with the releases that it is worst for."""
        releases: dict[Finding, dict[Severity, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
        for name, problems in self.problems.items():
            runtime = all_runtimes()[name]
            for problem in problems:
                if severity := grade(runtime, problem):
                    releases[problem.finding][severity][runtime.release] = None
        for finding, by_severity in releases.items():
            severity = "error" if "error" in by_severity else finding.severity
            message = f"{finding.message} [{', '.join(by_severity[severity])}]"
            yield replace(finding, severity=severity, message=message)


def judge(stored: Stored, deployment: Deployment) -> Verdicts:
    problems = {name: runtime.problems(stored, deployment) for name, runtime in all_runtimes().items()}
    return Verdicts(stored.format, problems)


def audit_runtimes(
    stored: Stored, verdicts: Verdicts, chosen: str | None, deployment: Deployment
) -> Iterator[Finding]:
    yield from verdicts.audit_findings(chosen)
    # Only servers cut layers, so a tensor-parallel size speaks of them even where none is chosen.
    is_told = chosen is not None and all_runtimes()[chosen].cuts_layers
    if deployment.tensor_parallel > 1 and not is_told:
        for problem in check_parallel(stored, deployment):
            yield replace(problem.finding, severity="error") if problem.is_fatal else problem.finding


def under_runtime(finding: Finding, chosen: str | None) -> Finding:
    """A warning of something that spoils the model in any loader that builds it, as an error under one."""
    runtime = None if chosen is None else all_runtimes()[chosen]
    if runtime is None or not runtime.builds_models:
        return finding
    return replace(finding, severity="error", message=f"{finding.message} [{runtime.release}]")


def looked_up_names(model: Checkpoint) -> dict[str, set[str]]:
    """For a stored module, the other names under which any runtime that reads the format asks its config."""
    names: dict[str, set[str]] = defaultdict(set)
    for runtime in all_runtimes().values():
        if model.weights and model.format in runtime.formats:
            for module, own in runtime.looked_up_names(model).items():
                names[module].update(own)
    return dict(names)


def _concerns_everyone(problem: Problem) -> bool:
    return problem.effect not in (Effect.UNSUPPORTED, Effect.CAVEAT, Effect.UNKNOWN)
