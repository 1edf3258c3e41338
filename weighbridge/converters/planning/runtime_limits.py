"""What the runtime that a conversion is for says of a scheme, while the plan is being made."""

from weighbridge.converters.planning.plan import Plan
from weighbridge.ir.scheme import Scheme
from weighbridge.runtimes.common.parallel import cut_objection
from weighbridge.runtimes.registry import find_runtime
from weighbridge.runtimes.stored import Use


class RuntimeLimits:
    """Answers are kept, since the planner asks about many schemes for each kind of module."""

    def __init__(self, plan: Plan, format_name: str) -> None:
        assert plan.options.runtime is not None
        self._plan, self._format, self._runtime = plan, format_name, find_runtime(plan.options.runtime)
        self._answers: dict[Use, str | None] = {}

    def objection(self, scheme: Scheme, module: str, shape: tuple[int, int]) -> str | None:
        plan = self._plan
        use = Use.of(self._format, scheme, module, shape, plan.source, plan.target.dtype)
        if use not in self._answers:
            finding = self._runtime.objection(use, plan.options.deployment)
            reason = finding.message if finding else cut_objection(use, plan.options.deployment)
            self._answers[use] = reason and f"{reason} [{self._runtime.release}]"
        return self._answers[use]


def runtime_limits(plan: Plan, format_name: str) -> RuntimeLimits | None:
    return RuntimeLimits(plan, format_name) if plan.options.runtime else None
