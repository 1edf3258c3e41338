"""A conversion, decided but not yet written."""

from collections import defaultdict
from dataclasses import dataclass, field

from weighbridge.converters.options import ConvertOptions
from weighbridge.families import Family, family_of
from weighbridge.formats.adapter import Adapter, Target
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding, RefusedError
from weighbridge.ir.remembered import remembered
from weighbridge.ir.scheme import Fidelity, Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import StaticScale, Transposed, Weight

OTHER_WAYS = "name a --scheme, or convert --to dense"
_MOST_REASONS_SHOWN = 4


@dataclass(frozen=True, slots=True)
class Recipe:
    """A module that gets new codes. `source` is its dense weight, with any old transform folded in."""

    module: str
    source: Tensor
    scheme: Scheme
    # The multiplier that the target prescribes. None: it is fitted, and shared among fused siblings.
    global_scale: float | None = None
    # The source's static activation scale, where that still applies, or else an assumed one.
    input_scale: StaticScale | None = None
    # With --like: the weight that `source` was trained from, whose transform and column order stay.
    old: Weight | None = None
    # Set if `source` is the transpose of the model's own tensor.
    transposed: Transposed = None


@dataclass(frozen=True, slots=True)
class Step:
    """What happens to one module or tensor."""

    scheme: str
    fidelity: Fidelity
    # For `rounded`: the largest relative change of a weight.
    bound: float = 0.0
    note: str | None = None


@remembered
def step_to(scheme: Scheme, fidelity: Fidelity, bound: float = 0.0, note: str | None = None) -> Step:
    return Step(str(scheme), fidelity, bound, note)


@dataclass(frozen=True, slots=True)
class Loss:
    """Something that needs the user's consent."""

    module: str
    reason: str
    way_out: str = ""


@dataclass(slots=True)
class Plan:
    source: Checkpoint
    adapter: Adapter
    target: Target
    options: ConvertOptions
    # The model as it will be written, but for the modules of `recipes`.
    result: Checkpoint
    # The modules that the options ask to have quantized, whether or not that changes their codes.
    requested: dict[str, Scheme] = field(default_factory=dict)
    recipes: dict[str, Recipe] = field(default_factory=dict)
    # Modules of `result` that keep their codes, and get their static activation scale from calibration.
    uncalibrated: list[str] = field(default_factory=list)
    steps: dict[str, Step] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    family: Family = field(init=False)

    def __post_init__(self) -> None:
        self.family = family_of(self.source.config)

    @property
    def fidelity(self) -> Fidelity:
        return (
            Fidelity.LOSSY
            if self.losses
            else Fidelity.worst(*{step.fidelity for step in self.steps.values()})
        )

    def lose(self, module: str, reason: str, way_out: str = "") -> None:
        self.losses.append(Loss(module, reason, way_out))
        if step := self.steps.get(module):
            self.steps[module] = Step(step.scheme, Fidelity.LOSSY, note=reason)

    def keep(self, weight: Weight, bound: float) -> None:
        self.result.weights[weight.name] = weight
        self.steps[weight.name] = step_to(weight.scheme, Fidelity.ROUNDED if bound else Fidelity.EXACT, bound)

    def demand_consent(self) -> None:
        """Refuse, unless the options permit all that the plan changes."""
        title = f"converting {self.source.origin.label} to {self.adapter.name}"
        if self.losses and not self.options.allow_lossy:
            ways = [
                *dict.fromkeys(loss.way_out for loss in self.losses if loss.way_out),
                "pass --allow-lossy",
            ]
            if self.options.like:
                ways = ["name a --scheme in place of --like" if way == OTHER_WAYS else way for way in ways]
            reasons = _list_reasons([(loss.module, loss.reason) for loss in self.losses])
            raise RefusedError(f"{title} is lossy. {reasons} To go on, {', or '.join(ways)}.")
        inexact = [
            (name, step.note or f"changes by up to {step.bound:.2g} of a weight")
            for name, step in self.steps.items()
            if step.fidelity is not Fidelity.EXACT
        ]
        if inexact and self.options.exact:
            raise RefusedError(f"{title} is not exact. {_list_reasons(inexact)} To go on, leave out --exact.")


def _list_reasons(entries: list[tuple[str, str]]) -> str:
    modules = defaultdict(list)
    for module, reason in entries:
        modules[reason].append(module)
    lines = [
        f"{names[0]}{f' and {len(names) - 1:,} more' if len(names) > 1 else ''}: {reason}."
        for reason, names in modules.items()
    ]
    rest = len(lines) - _MOST_REASONS_SHOWN
    return " ".join(lines[:_MOST_REASONS_SHOWN]) + (f" And {rest:,} more reasons." if rest > 0 else "")
