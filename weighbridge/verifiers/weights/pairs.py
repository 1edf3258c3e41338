"""The verdict on one weight or tensor, against its counterpart in the reference."""

from dataclasses import dataclass, field, replace

from weighbridge.execution.slots import taking_turns
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import CheckpointError, Finding, Severity
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.shifted import Unshifted, is_same_sum
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded, decodes_exactly
from weighbridge.kernels.dense import Difference
from weighbridge.kernels.gpu.device import Gpu
from weighbridge.storage.containers.stored import reading_ahead
from weighbridge.verifiers.weights.copies import (
    ARITHMETIC_NOISE,
    SHORT_NOISE,
    is_copy,
    is_rounded_twice,
)
from weighbridge.verifiers.weights.lossy import Kind, Objection, Straying, assess
from weighbridge.verifiers.weights.narrowed import chosen_bits, narrowed
from weighbridge.verifiers.weights.packed import affine_rounding, comparable, same_levels, scale_rounding
from weighbridge.verifiers.weights.values import Place, as_values, identical, locate, measure

CONVERT_AGAIN = "Convert it again from the reference."
_OR_ALLOW_LOSSY = f"{CONVERT_AGAIN} If it was quantized anew on purpose, pass --allow-lossy."
_RIGHT_REFERENCE = "Check that this is the right reference."
_USE_OUTPUTS = "Judge the model by its outputs, with --checks model."
# A finding's code and its fix.
_FINDINGS = {
    Kind.UNEXPLAINED: ("error-unexplained", f"{_RIGHT_REFERENCE} For a rotated model, use --checks model."),
    Kind.UNLIKE_PEERS: ("layer-unlike-peers", f"{_RIGHT_REFERENCE} If so, quantize the model again."),
    Kind.OTHER_WEIGHTS: (
        "quantized-from-other-weights",
        f"{_RIGHT_REFERENCE} If the codes were trained, or quantized twice, pass --allow-lossy.",
    ),
    Kind.ZEROED: ("columns-zeroed", _USE_OUTPUTS),
    Kind.UNSETTLED: ("error-unsettled", _USE_OUTPUTS),
}
# Rounding to bfloat16 leaves less, so a dense tensor that is further off is no copy.
_COPY_ERROR = 2.0**-8
# A quantized reference is itself a little smaller than the original of both.
_QUANTIZED_DOUBT = 2.0**-6
# llama.cpp enlarges the fitted scales of IQ3 by a few hundredths, on purpose.
_VECTOR_DOUBT = 2.0**-5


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
    # The share by which the reference's values may themselves be off, once fitted factors are in them.
    doubt: float = 0.0
    gpu: Gpu | None = None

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
    # For new codes that passed on their own.
    straying: Straying | None = None


_EXACT = Verdict(Fidelity.EXACT, {"relative_error": 0.0, "max_error": 0.0})


def judge_all(pairs: list[Pair]) -> list[Verdict]:
    with taking_turns([pair.size for pair in pairs]), reading_ahead():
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
    if (is_rounded := affine_rounding(found, wanted)) is not None:
        if is_rounded:
            return Verdict(Fidelity.ROUNDED, _figures(measure(Decoded(found), Decoded(wanted))))
        return _EXACT
    alike = comparable(found, wanted)
    # Codes first: a matrix that is rounded as it is read then has its scales at hand.
    changes = scale_rounding(found, wanted) if alike and same_levels(found, wanted) else None
    if changes is not None:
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
        return judge_new_codes(replace(pair, doubt=_QUANTIZED_DOUBT), found, theirs)
    return _differs(pair, locate(ours, theirs), difference, _OR_ALLOW_LOSSY)


def _quantized_against_dense(pair: Pair, found: Weight, wanted: Tensor) -> Verdict:
    if wanted.dtype not in DENSE_FLOATS:
        message = "the dtype differs from the reference"
        return _failed(pair, "dtype-differs", message, wanted.dtype, found.scheme)
    if isinstance(wanted, Decoded):  # a read-back of new codes, whose source was itself quantized
        pair = replace(pair, doubt=max(pair.doubt, _QUANTIZED_DOUBT))
    as_original = None if pair.against_copy else judge_new_codes(pair, found, wanted)
    if as_original and not as_original.figures["relative_error"] <= _COPY_ERROR:
        return as_original
    ours = Decoded(found)
    backwards = measure(wanted, ours)
    if as_original and backwards.not_nearest and not is_copy(wanted, backwards):
        return as_original
    difference = measure(ours, wanted)
    noise = 0.0 if decodes_exactly(found) else ARITHMETIC_NOISE
    place = locate(wanted, ours, noise) if backwards.not_nearest else None
    if place and not is_rounded_twice(wanted, found, backwards):
        if pair.allow_lossy:
            return as_original or judge_new_codes(pair, found, wanted)
        return _differs(
            pair, replace(place, found=place.wanted, wanted=place.found), difference, _OR_ALLOW_LOSSY
        )
    return Verdict(Fidelity.ROUNDED if difference.worst or noise else Fidelity.EXACT, _figures(difference))


def _dense(pair: Pair, found: Tensor, wanted: Weight | Tensor) -> Verdict:
    if isinstance(wanted, Tensor) and found.dtype == wanted.dtype and identical(found, wanted):
        return _EXACT
    if isinstance(wanted, Tensor) and found.dtype in DENSE_FLOATS and wanted.dtype in DENSE_FLOATS:
        for norm, other in ((found, wanted), (wanted, found)):
            if isinstance(norm, Unshifted) and (is_same := is_same_sum(norm, other)) is not None:
                return _EXACT if is_same else Verdict(Fidelity.ROUNDED, _figures(measure(found, wanted)))
        if isinstance(found, Unshifted):
            wanted = found.alike(wanted)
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


def judge_new_codes(pair: Pair, found: Weight, wanted: Tensor) -> Verdict:
    chosen = narrowed(found)
    assessment = assess(chosen, wanted, pair.doubt + _VECTOR_DOUBT * found.vector_coded, pair.gpu)
    figures = _figures(assessment.difference) | {"error_limit": assessment.limit}
    if (bits := chosen_bits(chosen)) < found.scheme.element.bits:
        figures["chosen_bits"] = bits
    verdict, objection = Verdict(Fidelity.LOSSY, figures, straying=assessment.straying), assessment.objection
    if objection and objection.kind is Kind.OTHER_WEIGHTS and (pair.allow_lossy or found.vector_coded):
        objection = replace(objection, is_certain=False)
    return objected(pair, verdict, objection) if objection else verdict


def objected(pair: Pair, verdict: Verdict, objection: Objection) -> Verdict:
    """The verdict with one more finding. A certain objection fails it."""
    (code, fix), message = _FINDINGS[objection.kind], objection.kind.value
    severity: Severity = "error" if objection.is_certain else "warning"
    details = objection.expected, objection.found, fix
    findings = (*verdict.findings, Finding(code, severity, message, _file(pair), pair.name, *details))
    if objection.is_certain:
        return Verdict(None, verdict.figures, findings, objection.found)
    return replace(verdict, findings=findings)


def _file(pair: Pair) -> str | None:
    return (pair.found.codes.tensor if isinstance(pair.found, Weight) else pair.found).file


def _figures(difference: Difference) -> dict[str, float]:
    return {"relative_error": difference.relative_error, "max_error": difference.max_error}


def _differs(pair: Pair, place: Place | None, difference: Difference | None, fix: str) -> Verdict:
    message = "the values differ from the reference"
    verdict = _failed(pair, "weight-differs", message, place and f"{place.wanted:.9g}", place, fix)
    return replace(verdict, figures=_figures(difference) if difference else {})


def _failed(
    pair: Pair, code: str, message: str, expected: object, found: object, fix: str = CONVERT_AGAIN
) -> Verdict:
    shown = [
        None if value is None else str(list(value) if isinstance(value, tuple) else value)
        for value in (expected, found)
    ]
    return Verdict(
        None,
        findings=(Finding(code, "error", message, _file(pair), pair.name, shown[0], shown[1], fix),),
        note=shown[1],
    )
