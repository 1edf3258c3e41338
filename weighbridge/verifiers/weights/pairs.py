"""The verdict on one weight or tensor, against its counterpart in the reference."""

from dataclasses import dataclass, field, replace

from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded, decodes_exactly
from weighbridge.kernels.dense import Difference
from weighbridge.verifiers.weights.copies import (
    ARITHMETIC_NOISE,
    SHORT_NOISE,
    is_rounded_twice,
    resembles_copy,
)
from weighbridge.verifiers.weights.lossy import assess
from weighbridge.verifiers.weights.packed import comparable, same_levels, scale_rounding
from weighbridge.verifiers.weights.values import Place, as_values, identical, locate, measure

CONVERT_AGAIN = "Convert it again from the reference."
_OR_ALLOW_LOSSY = f"{CONVERT_AGAIN} If it was quantized anew on purpose, pass --allow-lossy."


@dataclass(frozen=True, slots=True)
class Pair:
    """`name` is a module's, for a matrix, and else the tensor's."""

    name: str
    found: Weight | Tensor
    wanted: Weight | Tensor
    allow_lossy: bool = False
    # Whether a reader computed either side, in float32.
    computed: bool = False
    # Whether a dense reference is known to be a dequantized copy, and not the original.
    against_copy: bool = False

    @property
    def size(self) -> int:
        return self.found.size


@dataclass(frozen=True, slots=True)
class Verdict:
    """`fidelity` is None for a pair that failed."""

    fidelity: Fidelity | None
    figures: dict[str, float] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    note: str | None = None


_EXACT = Verdict(Fidelity.EXACT, {"relative_error": 0.0, "max_error": 0.0})


def judge_all(pairs: list[Pair]) -> list[Verdict]:
    return [judge(pair) for pair in pairs]


def judge(pair: Pair) -> Verdict:
    found, wanted = pair.found, pair.wanted
    if found.shape != wanted.shape:
        return _failed(
            pair, "shape-differs", "the shape differs from the reference", wanted.shape, found.shape
        )
    try:
        if isinstance(found, Weight) and isinstance(wanted, Weight):
            return _both_quantized(pair, found, wanted)
        if isinstance(found, Weight) and isinstance(wanted, Tensor):
            return _quantized_against_dense(pair, found, wanted)
        assert isinstance(found, Tensor)
        return _dense(pair, found, wanted)
    except CheckpointError as error:
        return Verdict(None, findings=(error.finding,))


def _both_quantized(pair: Pair, found: Weight, wanted: Weight) -> Verdict:
    alike = comparable(found, wanted)
    changes = scale_rounding(found, wanted) if alike else None
    if changes is not None and same_levels(found, wanted):
        global_change, cell_change = changes
        if cell_change:
            return Verdict(Fidelity.ROUNDED, _figures(measure(Decoded(found), Decoded(wanted))))
        figures = {"relative_error": global_change, "max_error": global_change}
        return Verdict(Fidelity.ROUNDED, figures) if global_change else _EXACT
    ours, theirs = Decoded(found), Decoded(wanted)
    difference = measure(ours, theirs)
    if difference.worst == 0:
        return (
            _EXACT
            if decodes_exactly(found) and decodes_exactly(wanted)
            else replace(_EXACT, fidelity=Fidelity.ROUNDED)
        )
    noise = 0.0 if alike or (decodes_exactly(found) and decodes_exactly(wanted)) else ARITHMETIC_NOISE
    if difference.max_error <= noise and locate(ours, theirs, noise) is None:
        return Verdict(Fidelity.ROUNDED, _figures(difference))
    if pair.allow_lossy:
        return _new_codes(pair, found, theirs)
    return _differs(pair, locate(ours, theirs), difference, _OR_ALLOW_LOSSY)


def _quantized_against_dense(pair: Pair, found: Weight, wanted: Tensor) -> Verdict:
    if wanted.dtype not in DENSE_FLOATS:
        message = "the dtype differs from the reference"
        return _failed(pair, "dtype-differs", message, wanted.dtype, found.scheme)
    ours = Decoded(found)
    backwards = measure(wanted, ours)
    if not (pair.against_copy or resembles_copy(backwards)):
        return _new_codes(pair, found, wanted)
    difference = measure(ours, wanted)
    noise = 0.0 if decodes_exactly(found) else ARITHMETIC_NOISE
    place = locate(wanted, ours, noise) if backwards.not_nearest else None
    if place and not is_rounded_twice(wanted, found, backwards):
        if pair.allow_lossy:
            return _new_codes(pair, found, wanted)
        return _differs(
            pair, replace(place, found=place.wanted, wanted=place.found), difference, _OR_ALLOW_LOSSY
        )
    return Verdict(Fidelity.ROUNDED if difference.worst or noise else Fidelity.EXACT, _figures(difference))


def _dense(pair: Pair, found: Tensor, wanted: Weight | Tensor) -> Verdict:
    if isinstance(wanted, Tensor) and found.dtype == wanted.dtype and identical(found, wanted):
        return _EXACT
    theirs = as_values(wanted)
    if found.dtype not in DENSE_FLOATS or theirs.dtype not in DENSE_FLOATS:
        if found.dtype != theirs.dtype:
            return _failed(
                pair, "dtype-differs", "the dtype differs from the reference", theirs.dtype, found.dtype
            )
        return _differs(pair, locate(found, theirs), None, CONVERT_AGAIN)
    difference = measure(found, theirs)
    is_exact = not pair.computed and (isinstance(wanted, Tensor) or decodes_exactly(wanted))
    if difference.not_nearest and (place := locate(found, theirs, 0.0 if is_exact else ARITHMETIC_NOISE)):
        if is_rounded_twice(found, wanted, difference):
            message = (
                "the values went through 16-bit arithmetic, so some are not the nearest to the reference's"
            )
            finding = Finding("rounded-twice", "warning", message, found.file, pair.name)
            return Verdict(Fidelity.LOSSY, _figures(difference), (finding,))
        is_close = max(difference.relative_error, difference.max_error) <= SHORT_NOISE
        if pair.allow_lossy and is_close and isinstance(wanted, Weight):
            return Verdict(Fidelity.LOSSY, _figures(difference))
        return _differs(pair, place, difference, CONVERT_AGAIN)
    same = difference.worst == 0 and (is_exact or isinstance(wanted, Tensor))
    return Verdict(Fidelity.EXACT if same else Fidelity.ROUNDED, _figures(difference))


def _new_codes(pair: Pair, found: Weight, wanted: Tensor) -> Verdict:
    assessment = assess(found.scheme, Decoded(found), wanted)
    figures = _figures(assessment.difference) | {"error_limit": assessment.limit}
    if assessment.objection is None:
        return Verdict(Fidelity.LOSSY, figures)
    message = "the layer is further from the reference than its scheme can explain"
    fix = "Check that this is the right reference. For a rotated model, use --checks model."
    file = found.codes.tensor.file
    finding = Finding("error-unexplained", "error", message, file, pair.name, *assessment.objection, fix)
    return Verdict(None, figures, (finding,))


def _figures(difference: Difference) -> dict[str, float]:
    return {"relative_error": difference.relative_error, "max_error": difference.max_error}


def _differs(pair: Pair, place: Place | None, difference: Difference | None, fix: str) -> Verdict:
    message = "the values differ from the reference"
    verdict = _failed(pair, "weight-differs", message, place and f"{place.wanted:.9g}", place, fix)
    return replace(verdict, figures=_figures(difference) if difference else {})


def _failed(
    pair: Pair, code: str, message: str, expected: object, found: object, fix: str = CONVERT_AGAIN
) -> Verdict:
    file = (pair.found.codes.tensor if isinstance(pair.found, Weight) else pair.found).file
    shown = [
        None if value is None else str(list(value) if isinstance(value, tuple) else value)
        for value in (expected, found)
    ]
    return Verdict(
        None,
        findings=(Finding(code, "error", message, file, pair.name, shown[0], shown[1], fix),),
        note=shown[1],
    )
