"""What the user asked of a conversion."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from weighbridge.formats.adapter import SidecarOptions
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import MODEL_DTYPES
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.runtimes.deployment import Deployment

DEFAULT_SHARD_BYTES = 2 * 10**9
METHODS = ("rtn", "gptq")
TRANSFORMS = ("identity", "hadamard", "wush")

_DTYPES = MODEL_DTYPES | {"bf16": "BF16", "fp16": "F16", "half": "F16", "fp32": "F32"}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    text: Path
    method: str = "gptq"
    activation_quantile: float | None = None
    tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    dtype: str | None = None
    scheme: str | None = None
    # The quantized checkpoint whose schemes and choice of layers a dense source gets.
    like: Checkpoint | None = None
    transform: str = "identity"
    calibration: Calibration | None = None
    include: re.Pattern[str] | None = None
    exclude: re.Pattern[str] | None = None
    allow_lossy: bool = False
    exact: bool = False
    keep_bits: bool = False
    symmetric: bool = False
    model_id: str | None = None
    splitting_rule: str | None = None
    sidecar: SidecarOptions = field(default_factory=SidecarOptions)
    shard_bytes: int = DEFAULT_SHARD_BYTES
    # The runtime that must run the result, and where.
    runtime: str | None = None
    deployment: Deployment = field(default_factory=Deployment)

    def __post_init__(self) -> None:
        if self.exact and self.allow_lossy:
            raise WeighbridgeError("--exact and --allow-lossy contradict each other")
        if (self.include or self.exclude) and not (self.scheme or self.allow_lossy):
            raise WeighbridgeError("--include and --exclude choose what --scheme quantizes: name a scheme")
        if self.transform != "identity" and not self.scheme:
            raise WeighbridgeError("--transform needs new codes: name a --scheme")
        if self.transform == "wush" and not self.calibration:
            raise WeighbridgeError("--transform wush is fitted to activations: pass --calibration FILE")


def parse_calibration(
    text: str | Path | None, method: str | None, quantile: float | None, tokens: int | None
) -> Calibration | None:
    method = method and parse_choice(method, METHODS, "--method")
    if text is None:
        if method == "gptq" or quantile is not None or tokens is not None:
            raise WeighbridgeError(
                "--method gptq, --activation-quantile and --calibration-tokens need --calibration"
            )
        return None
    if quantile is not None and not 0 < quantile <= 1:
        raise WeighbridgeError(f"--activation-quantile must be above 0 and at most 1, not {quantile}")
    if tokens is not None and tokens < 1:
        raise WeighbridgeError(f"--calibration-tokens must be positive, not {tokens}")
    path = Path(text).expanduser()
    if not path.is_file():
        raise WeighbridgeError(f"{path}: no such calibration file")
    return Calibration(text=path, method=method or "gptq", activation_quantile=quantile, tokens=tokens)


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
