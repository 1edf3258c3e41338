"""What a rule says of a checkpoint: a finding, and what comes of it in the loader."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from weighbridge.ir.findings import Finding

_EXAMPLES_KEPT = 8
REQUANTIZE = "Convert it with a --scheme that the loader runs, or with --to dense."


class Effect(Enum):
    """Whose fault a problem is, and whether the loader says so."""

    UNSUPPORTED = "the checkpoint is valid, and the loader refuses it"
    UNAPPLIED = "the checkpoint is valid, and the loader leaves a part of it out without an error"
    REJECTED = "the checkpoint is flawed, and the loader refuses it"
    MISREAD = "the checkpoint is flawed, and the loader computes garbage without an error"
    CAVEAT = "the loader runs the checkpoint, with something to know"
    UNKNOWN = "the rules cannot tell what the loader does"


@dataclass(frozen=True, slots=True)
class Problem:
    """The finding's severity is the one that it has while no runtime is chosen."""

    effect: Effect
    finding: Finding

    @property
    def is_fatal(self) -> bool:
        return self.effect not in (Effect.CAVEAT, Effect.UNKNOWN)

    def at(self, modules: Sequence[str]) -> "Problem":
        """The same problem, as one finding for all these modules."""
        return Problem(self.effect, at_places(self.finding, modules))


def at_places(finding: Finding, names: Sequence[str]) -> Finding:
    examples = tuple(names[1 : 1 + _EXAMPLES_KEPT])
    return replace(finding, tensor=names[0], count=len(names), examples=examples)


def limit(
    message: str, fix: str | None = REQUANTIZE, effect: Effect = Effect.UNSUPPORTED, found: object = None
) -> Problem:
    """Something that the format allows, and the loader does not do."""
    shown = None if found is None else str(found)
    return Problem(effect, Finding("loader-limit", "warning", message, found=shown, fix=fix))


def unknown(message: str, found: object, code: str = "loader-untried") -> Problem:
    fix = "`verify --checks serve` starts the real loader."
    return Problem(Effect.UNKNOWN, Finding(code, "warning", message, found=str(found), fix=fix))


def rewrite_as(format_name: str) -> str:
    return f"Rewrite it with `weighbridge convert SRC DST --to {format_name}`."
