"""The verdict on one weight or tensor, against its counterpart in the reference."""

from dataclasses import dataclass, field, replace

from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import StaticScale, Weight
from weighbridge.kernels.decode import Decoded, decodes_exactly
from weighbridge.kernels.dense import Difference
from weighbridge.verifiers.weights.lossy import explained_error
from weighbridge.verifiers.weights.packed import comparable, factor_rounding, same_levels, scale_rounding
from weighbridge.verifiers.weights.values import Place, identical, locate, measure

# Float32 arithmetic in another order, relative to the largest value of a row.
_ARITHMETIC_NOISE = 2.0**-19
# A dense reference that matches this well is a dequantized copy, not the original.
_COPY_SHARE = 0.99
# No quantizer moves a weight by more than the layer's largest.
_LARGEST_MOVE = 1.25
_CONVERT_AGAIN = "Convert it again from the reference."


@dataclass(frozen=True, slots=True)
class Pair:
    """`name` is a module's, for a matrix, and else the tensor's."""

    name: str
    found: Weight | Tensor
    wanted: Weight | Tensor
    allow_lossy: bool = False
    # Whether a reader computed either side, in float32.
    computed: bool = False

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
            return _with_activations(pair, found, wanted, _both_quantized(pair, found, wanted))
        if isinstance(found, Weight) and isinstance(wanted, Tensor):
            return _quantized_against_dense(pair, found, wanted)
        assert isinstance(found, Tensor)
        return _dense(pair, found, wanted)
    except CheckpointError as error:
        return Verdict(None, findings=(error.finding,))


def as_values(side: Weight | Tensor) -> Tensor:
    return Decoded(side) if isinstance(side, Weight) else side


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
    noise = 0.0 if alike or (decodes_exactly(found) and decodes_exactly(wanted)) else _ARITHMETIC_NOISE
    if difference.max_error <= noise and locate(ours, theirs, noise) is None:
        return Verdict(Fidelity.ROUNDED, _figures(difference))
    if pair.allow_lossy:
        return _new_codes(pair, found, theirs, difference)
    fix = f"{_CONVERT_AGAIN} If it was quantized anew on purpose, pass --allow-lossy."
    return _differs(pair, locate(ours, theirs), difference, fix)


def _quantized_against_dense(pair: Pair, found: Weight, wanted: Tensor) -> Verdict:
    ours = Decoded(found)
    backwards = measure(wanted, ours)
    difference = measure(ours, wanted)
    if (
        backwards.not_nearest > (1 - _COPY_SHARE) * backwards.count
        and backwards.max_error > _ARITHMETIC_NOISE
    ):
        return _new_codes(pair, found, wanted, difference)
    noise = 0.0 if decodes_exactly(found) else _ARITHMETIC_NOISE
    if backwards.not_nearest and (place := locate(wanted, ours, noise)):
        if pair.allow_lossy:
            return _new_codes(pair, found, wanted, difference)
        return _differs(
            pair, replace(place, found=place.wanted, wanted=place.found), difference, _CONVERT_AGAIN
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
        return _differs(pair, locate(found, theirs), None, _CONVERT_AGAIN)
    difference = measure(found, theirs)
    is_exact = not pair.computed and (isinstance(wanted, Tensor) or decodes_exactly(wanted))
    if difference.not_nearest and (place := locate(found, theirs, 0.0 if is_exact else _ARITHMETIC_NOISE)):
        return _differs(pair, place, difference, _CONVERT_AGAIN)
    same = difference.worst == 0 and (is_exact or isinstance(wanted, Tensor))
    return Verdict(Fidelity.EXACT if same else Fidelity.ROUNDED, _figures(difference))


def _new_codes(pair: Pair, found: Weight, wanted: Tensor, difference: Difference) -> Verdict:
    limit = explained_error(found.scheme, wanted, difference.squared_size)
    figures = _figures(difference) | {"error_limit": limit}
    if difference.relative_error <= limit and difference.max_error <= _LARGEST_MOVE:
        return Verdict(Fidelity.LOSSY, figures)
    finding = Finding(
        "error-unexplained",
        "error",
        "the layer is further from the reference than its scheme can explain",
        file=found.codes.tensor.file,
        tensor=pair.name,
        expected=f"a relative error up to {limit:.3g}",
        found=f"{difference.relative_error:.3g}; the worst is {locate(Decoded(found), wanted)}",
        fix="Check that this is the right reference. For a rotated model, use --checks model.",
    )
    return Verdict(None, figures, (finding,))


def _with_activations(pair: Pair, found: Weight, wanted: Weight, verdict: Verdict) -> Verdict:
    sides = (
        (found.scheme.activations, wanted.scheme.activations, found.input_scale, wanted.input_scale),
        (
            found.scheme.output_activations,
            wanted.scheme.output_activations,
            found.output_scale,
            wanted.output_scale,
        ),
    )
    for ours, theirs, our_scale, their_scale in sides:
        if verdict.fidelity is None or not (ours or theirs):
            continue
        if ours != theirs:
            message = "activations are not quantized as in the reference"
            finding = Finding(
                "activations-differ",
                "warning",
                message,
                None,
                pair.name,
                str(theirs or "none"),
                str(ours or "none"),
            )
            fidelity = Fidelity.LOSSY if theirs else verdict.fidelity
            verdict = replace(verdict, fidelity=fidelity, findings=(*verdict.findings, finding))
        elif our_scale and their_scale and not _same_static_scale(our_scale, their_scale):
            values = [f"{side.scale.multipliers()[0]:.9g}" for side in (their_scale, our_scale)]
            message = "the activation scale or its zero point differs from the reference"
            finding = Finding(
                "activation-scale-differs",
                "warning" if pair.allow_lossy else "error",
                message,
                None,
                pair.name,
                values[0],
                values[1],
                _CONVERT_AGAIN,
            )
            verdict = replace(
                verdict, fidelity=Fidelity.LOSSY if pair.allow_lossy else None, findings=(finding,)
            )
    return verdict


def _same_static_scale(found: StaticScale, wanted: StaticScale) -> bool:
    ours, theirs = (
        None if side.zero is None else side.zero.read_floats().tolist() for side in (found, wanted)
    )
    return ours == theirs and factor_rounding(found.scale, wanted.scale) is not None


def _figures(difference: Difference) -> dict[str, float]:
    return {"relative_error": difference.relative_error, "max_error": difference.max_error}


def _differs(pair: Pair, place: Place | None, difference: Difference | None, fix: str) -> Verdict:
    message = "the values differ from the reference"
    verdict = _failed(pair, "weight-differs", message, place and f"{place.wanted:.9g}", place, fix)
    return replace(verdict, figures=_figures(difference) if difference else {})


def _failed(
    pair: Pair, code: str, message: str, expected: object, found: object, fix: str = _CONVERT_AGAIN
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
