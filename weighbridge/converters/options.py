"""What the user asked of a conversion."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from weighbridge.converters.planning.named_schemes import parse_scheme
from weighbridge.formats.adapter import SidecarOptions
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import MODEL_DTYPES
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.patterns import Pattern, Patterns, Texts
from weighbridge.kernels.gpu.device import Gpu
from weighbridge.runtimes.deployment import Deployment
from weighbridge.storage.paths import local_path

DEFAULT_SHARD_BYTES = 2 * 10**9
DEFAULT_DAMPING = 0.01
METHODS = ("rtn", "gptq")
TRANSFORMS = ("identity", "hadamard", "wush")

# Less is lost in float32's rounding of the diagonal.
_LEAST_DAMPING = 1e-6
_DTYPES = MODEL_DTYPES | {"bf16": "BF16", "fp16": "F16", "half": "F16", "fp32": "F32"}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    text: Path
    method: str = "gptq"
    activation_quantile: float | None = None
    tokens: int | None = None
    # Added to a Hessian's diagonal, as a share of its mean.
    damping: float = DEFAULT_DAMPING
    device: str = "auto"
    # None leaves the number to PyTorch.
    threads: int | None = None


@dataclass(frozen=True)
class SchemeRule:
    """One `--scheme PATTERN=SCHEME`."""

    pattern: Pattern
    scheme: str

    def __str__(self) -> str:
        return f"{self.pattern.text}={self.scheme}"


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    dtype: str | None = None
    # For the layers that no rule takes.
    scheme: str | None = None
    scheme_rules: tuple[SchemeRule, ...] = ()
    # The quantized checkpoint whose schemes and choice of layers a dense source gets.
    like: Checkpoint | None = None
    transform: str = "identity"
    calibration: Calibration | None = None
    include: Patterns = field(default_factory=Patterns)
    exclude: Patterns = field(default_factory=Patterns)
    allow_lossy: bool = False
    exact: bool = False
    keep_bits: bool = False
    symmetric: bool = False
    base_biases: bool = True
    model_id: str | None = None
    splitting_rule: str | None = None
    sidecar: SidecarOptions = field(default_factory=SidecarOptions)
    shard_bytes: int = DEFAULT_SHARD_BYTES
    # The runtime that must run the result, and where.
    runtime: str | None = None
    deployment: Deployment = field(default_factory=Deployment)
    # None is the CPU. Both write the same bytes, so one may resume what the other began.
    device: Gpu | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.exact and self.allow_lossy:
            raise WeighbridgeError("--exact and --allow-lossy contradict each other")
        if (self.include or self.exclude) and not (self.names_scheme or self.allow_lossy):
            raise WeighbridgeError("--include and --exclude choose what --scheme quantizes: name a scheme")
        if self.transform != "identity" and not self.names_scheme:
            raise WeighbridgeError("--transform needs new codes: name a --scheme")
        if self.transform == "wush" and not self.calibration:
            raise WeighbridgeError("--transform wush is fitted to activations: pass --calibration FILE")

    @property
    def names_scheme(self) -> bool:
        return self.scheme is not None or bool(self.scheme_rules)

    @property
    def scheme_texts(self) -> list[str]:
        """Each `--scheme`, as it could be given again."""
        return [*filter(None, [self.scheme]), *map(str, self.scheme_rules)]

    def singles_out(self, module: str) -> bool:
        """Whether the user's own patterns ask for this module."""
        if self.exclude.search(module) or (self.include and not self.include.search(module)):
            return False
        is_ruled = any(rule.pattern.search(module) for rule in self.scheme_rules)
        return is_ruled or bool(self.include and (self.scheme or not self.scheme_rules))


def parse_schemes(given: Texts) -> tuple[str | None, tuple[SchemeRule, ...]]:
    """The scheme without a pattern, and those with one in their order."""
    texts = [] if given is None else [given] if isinstance(given, str) else given
    if isinstance(texts, Mapping | set) or not all(isinstance(text, str) for text in texts):
        raise WeighbridgeError(
            f"--scheme takes a scheme, or a list like ['w4a16', 'down_proj=w8a16'], not {given!r}"
        )
    general, rules = [], []
    for text in dict.fromkeys(texts):
        pattern, equals, name = text.rpartition("=")
        try:
            parse_scheme(name)
        except WeighbridgeError as error:
            raise WeighbridgeError(f"{error} For some layers alone, write PATTERN=SCHEME.") from None
        if equals and not pattern:
            raise WeighbridgeError(f"--scheme {text} has no pattern before the =")
        if equals:
            rules.append(SchemeRule(Pattern.parse(pattern, "--scheme"), name.strip()))
        else:
            general.append(name)
    if len(general) > 1:
        raise WeighbridgeError(
            f"--scheme {general[0]} and --scheme {general[1]} are both for all layers. "
            f"Give one of them a pattern, as in --scheme down_proj={general[1]}."
        )
    return next(iter(general), None), tuple(rules)


def parse_calibration(
    text: str | Path | None,
    method: str | None,
    quantile: float | None,
    tokens: int | None,
    damping: float | None,
    transform: str,
    device: str,
    threads: int | None,
) -> Calibration | None:
    method = method and parse_choice(method, METHODS, "--method")
    if text is None:
        if method == "gptq" or any(value is not None for value in (quantile, tokens, damping)):
            raise WeighbridgeError(
                "--method gptq, --damping, --activation-quantile and --calibration-tokens need --calibration"
            )
        return None
    if damping is not None and not _LEAST_DAMPING <= damping <= 1:
        raise WeighbridgeError(f"--damping must be between {_LEAST_DAMPING:g} and 1, not {damping}")
    if damping is not None and method == "rtn" and transform != "wush":
        raise WeighbridgeError("--damping acts on a Hessian, and --method rtn uses none")
    if quantile is not None and not 0 < quantile <= 1:
        raise WeighbridgeError(f"--activation-quantile must be above 0 and at most 1, not {quantile}")
    if tokens is not None and tokens < 1:
        raise WeighbridgeError(f"--calibration-tokens must be positive, not {tokens}")
    path = local_path(text)
    if not path.is_file():
        raise WeighbridgeError(f"{path}: no such calibration file")
    return Calibration(
        text=path,
        method=method or "gptq",
        activation_quantile=quantile,
        tokens=tokens,
        damping=DEFAULT_DAMPING if damping is None else float(damping),
        device=device,
        threads=threads,
    )


def parse_choice(value: str, choices: tuple[str, ...], option: str) -> str:
    if value.strip().lower() not in choices:
        raise WeighbridgeError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    return value.strip().lower()


def parse_dtype(name: str | None) -> str | None:
    if name is None:
        return None
    word = str(name).strip().lower().removeprefix("torch.")
    return _DTYPES.get(word) or MODEL_DTYPES[parse_choice(word, tuple(MODEL_DTYPES), "--dtype")]


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text like `500MB` and `2GiB`."""
    match = _SIZE.fullmatch(str(size).strip())
    count = match and int(
        float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    )
    if not count:
        raise WeighbridgeError(f"--max-shard-size must be a size like 500MB or 2GiB, not {size!r}")
    return count
