"""The interface between a runtime and everything else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding, WeighbridgeError
from weighbridge.ir.scheme import Activations
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.engines.interface import DryLoad, Request, Scores
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.stored import Stored, Use

# What the loader cannot do with a scheme at one kind of place. The planner asks these too.
Limit = Callable[[Use, Deployment], Iterable[Problem]]
# What it makes of a whole checkpoint: the config, the names, stray tensors.
Rule = Callable[[Stored, Deployment], Iterable[Problem]]


@dataclass(frozen=True)
class Support:
    """How a runtime treats one format."""

    limits: tuple[Limit, ...] = ()
    rules: tuple[Rule, ...] = ()
    # Whether the format is made for this loader. `convert` then warns of the loader's limits, and a flaw
    # that it misreads is an error even if no runtime is chosen.
    is_own: bool = False


class Runtime(ABC):
    # As `--runtime` takes it.
    name: ClassVar[str]
    # The release that the rules describe.
    release: ClassVar[str]
    # The formats that it reads, with the quantized ones in the order in which it is best served.
    formats: ClassVar[Mapping[str, Support]]
    # What holds for all of those formats.
    common: ClassVar[Support] = Support()
    # What holds for the formats that it does not read, such as loading one to garbage.
    foreign_rules: ClassVar[tuple[Rule, ...]] = ()
    # Whether it cuts layers across GPUs, so that the tensor-parallel size matters.
    cuts_layers: ClassVar[bool] = False
    # Whether it builds the whole model that a config describes, rather than single layers.
    builds_models: ClassVar[bool] = True
    # Whether what it loads depends on the GPU.
    heeds_gpu: ClassVar[bool] = True

    @abstractmethod
    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        """The words of the command that serves the checkpoint at `path`."""

    def hub_command(self, repository: str, file: str | None, deployment: Deployment) -> list[str]:
        """The same for a repository on the Hub. `file` is the checkpoint, unless the whole folder is."""
        return self.serve_command(repository, deployment)

    def score(self, request: Request) -> Scores:
        """Start the real engine, for the serve check. Raises `EngineError` if it gives no scores."""
        raise WeighbridgeError(
            f"the serve check cannot start {self.name}. `audit --runtime` applies its rules."
        )

    def own_vocabulary_size(self, stored: Stored) -> int:
        """Not 0 if it tokenizes with code of its own. `score` must then tokenize the request's texts."""
        return 0

    def input_rounding(self, stored: Stored) -> Activations | None:
        """How it rounds the inputs of every quantized layer, if it does so whatever the checkpoint says."""
        return None

    def dry_load(self, stored: Stored) -> DryLoad | None:
        """Ask the installed loader, without reading weights. None if this runtime offers no way to."""
        return None

    def looked_up_names(self, model: Checkpoint) -> Mapping[str, Iterable[str]]:
        """For a stored module or bank of experts, the other names under which the loader asks the config.

        A writer's ignore list and targets cover these too.
        """
        return {}

    def objection(self, use: Use, deployment: Deployment) -> Finding | None:
        """Why the runtime cannot run this scheme here, or would compute something else."""
        if use.format not in self.formats:
            return self._unread(use.format).finding
        return next((each.finding for each in self._limits(use, deployment) if each.is_fatal), None)

    def problems(self, stored: Stored, deployment: Deployment) -> list[Problem]:
        """All that the written rules have against a checkpoint. It should load if none is fatal."""
        support = self.formats.get(stored.format)
        if support is None:
            found, rules = [self._unread(stored.format)], self.foreign_rules
        else:
            uses = stored.uses.items()
            found = [each.at(modules) for use, modules in uses for each in self._limits(use, deployment)]
            rules = (*self.common.rules, *support.rules)
        for rule in rules:
            try:
                found.extend(rule(stored, deployment))
            except CheckpointError as error:
                found.append(Problem(Effect.REJECTED, error.finding))
        return found

    def is_made_for(self, format_name: str) -> bool:
        return format_name in self.formats and self.formats[format_name].is_own

    def _limits(self, use: Use, deployment: Deployment) -> Iterator[Problem]:
        for limit in (*self.common.limits, *self.formats[use.format].limits):
            yield from limit(use, deployment)

    def _unread(self, format_name: str) -> Problem:
        best = next((name for name in self.formats if name != "dense"), "dense")
        fix = f"Convert it: `weighbridge convert SRC DST --to {best}`."
        message, expected = "the loader does not read this format", ", ".join(self.formats)
        finding = Finding("format-unsupported", "warning", message, None, None, expected, format_name, fix)
        return Problem(Effect.UNSUPPORTED, finding)
