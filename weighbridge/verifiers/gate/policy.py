"""What a release must show. The defaults are what the gate demands without a policy file."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
CheckName = Literal[
    "audit",
    "weights",
    "forward",
    "model",
    "kv",
    "serve",
    "sidecar-schema",
    "sidecar-manifest",
    "sidecar-pins",
    "sidecar-config",
    "sidecar-tensors",
    "sidecar-runtime",
    "sidecar-weights",
]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Limit(_Table):
    """Bounds on a figure, both inclusive. They hold for the check, and for each of its layers."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a limit needs min or max")
        return self


Limits = dict[CheckName, dict[str, Limit]]
# The keys of a TOML table are text.
Bits = Annotated[
    str,
    StringConstraints(pattern=r"^[1-9][0-9]?$"),
    BeforeValidator(lambda key: str(key) if type(key) is int else key),
]


class Waiver(_Table):
    """Accepts the findings of one code."""

    code: Text
    reason: Text


class Policy(_Table):
    """What `weighbridge gate` demands of a report. A check that any key names is required."""

    schema_version: Literal[1] = 1
    required_checks: list[CheckName] = Field(
        default=["audit", "weights"], min_length=1, description="The checks that must have run and passed."
    )
    min_fidelity: Literal["exact", "rounded", "lossy"] = Field(
        default="rounded", description="The least fidelity to the reference."
    )
    min_coverage: dict[CheckName, Annotated[float, Field(ge=0, le=1)]] = Field(
        default={}, description="By check, the share of its layers that it must have judged. Default: 1."
    )
    backends: dict[CheckName, Text] = Field(
        default={}, description="By check, the backend that it must have run on."
    )
    limits: Limits = Field(default={}, description="By check and figure, the bounds.")
    limits_by_bits: dict[Bits, Limits] = Field(
        default={},
        description="More limits, by the narrowest codes: the largest key not above their bits applies.",
    )
    fail_on_warnings: bool = Field(
        default=False, description="Whether a warning that is not waived fails the gate."
    )
    waivers: list[Waiver] = Field(default=[], description="Findings to accept, each with its reason.")
    editable_files: list[Text] = Field(
        default=["README.md", ".gitattributes"],
        description="Shell patterns for files that may be added, edited or removed after the report.",
    )

    @property
    def demanded_checks(self) -> list[CheckName]:
        implied: list[CheckName] = ["weights"] if "min_fidelity" in self.model_fields_set else []
        limited = [name for limits in (self.limits, *self.limits_by_bits.values()) for name in limits]
        return list(
            dict.fromkeys([*self.required_checks, *implied, *self.min_coverage, *self.backends, *limited])
        )

    def limits_for(self, bits: int) -> Limits | None:
        """None if `limits_by_bits` has no table for codes this narrow."""
        key = max((key for key in self.limits_by_bits if int(key) <= bits), key=int, default=None)
        return None if key is None else self.limits_by_bits[key]


KEYS = [*Policy.model_fields, *Limit.model_fields, *Waiver.model_fields]
