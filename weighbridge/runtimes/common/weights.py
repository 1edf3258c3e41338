"""Limits and flaws of single weights, which several loaders have alike."""

from collections import defaultdict
from collections.abc import Iterator

from weighbridge.ir.findings import Finding
from weighbridge.ir.weight import Packing
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import REQUANTIZE, Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored, Use

_SKIPPED_PARTS = ("g_idx", "q_scale", "k_scale", "v_scale")


def whole_groups(use: Use, deployment: Deployment) -> Iterator[Problem]:
    width = use.scheme.cell_columns
    if use.scheme.granularity == "group" and use.columns % width:
        message = "the group size does not divide the layer's columns"
        expected, found = f"a multiple of {width}", str(use.columns)
        finding = Finding(
            "group-size-indivisible", "warning", message, None, None, expected, found, REQUANTIZE
        )
        yield Problem(Effect.REJECTED, finding)


def no_transforms(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.input_transform or use.scheme.output_transform:
        message = "the loader skips transforms, and gives wrong logits without an error"
        fix = "Serve it with vLLM, or fold the transforms in with `weighbridge convert SRC DST --to dense`."
        yield Problem(Effect.UNAPPLIED, Finding("transform-ignored-by-loader", "warning", message, fix=fix))


def no_activation_order(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    # Only the values of g_idx can show that it is more than the plain order.
    for use, modules in () if stored.source.headers_only else stored.uses.items():
        if use.scheme.reordered:
            message = "g_idx really reorders the columns, and the loader has no activation order"
            fix = "Requantize with --allow-lossy. Dropping g_idx would pair columns with the wrong scales."
            finding = Finding("activation-order-unsupported", "warning", message, fix=fix)
            yield Problem(Effect.REJECTED, finding).at(modules)


def no_padded_packing(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """For compressed-tensors."""
    for use, modules in stored.uses.items():
        if 32 % use.scheme.element.bits and (padded := [m for m in modules if _is_padded(stored, m)]):
            message = "the codes are in the padded packing, which compressed-tensors 0.18 replaced"
            finding = Finding("layout-outdated", "warning", message, fix=rewrite_as(stored.format))
            yield Problem(Effect.REJECTED, finding).at(padded)


def packed_zero_points(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """For compressed-tensors."""
    tensors = stored.source.tensors
    for use, modules in stored.uses.items():
        for module in modules if use.scheme.zero and use.scheme.cell_rows == 1 else ():
            zeros = tensors.get(f"{module}.weight_zero_point")
            if zeros is not None and zeros.dtype != "I32" and f"{module}.weight_packed" in tensors:
                message = "the zero points are unpacked, as they were before compressed-tensors 0.9.4"
                fix = rewrite_as(stored.format)
                finding = Finding("layout-outdated", "warning", message, zeros.file, module, fix=fix)
                yield Problem(Effect.REJECTED, finding)


def no_stray_tensors(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """A tensor that means nothing, and that our reader therefore passes over, has no parameter to go to."""
    weights, tensors = stored.checkpoint.weights, stored.source.tensors
    passed_over = (name for name in stored.source.left_out if name in tensors)
    unknown = (note.tensor for note in stored.source.notes if note.code == "tensor-unknown")
    strays = defaultdict(list)
    for name in filter(None, (*passed_over, *unknown)):
        module, _, part = name.rpartition(".")
        if module in weights and part not in _SKIPPED_PARTS:
            strays[part].append(name)
    for part, names in strays.items():
        message = "the loader has no parameter for this tensor, which the layer's scheme does not need"
        yield limit(message, rewrite_as(stored.format), found=part).at(names)


def _is_padded(stored: Stored, module: str) -> bool:
    # A planned weight may still have the packing of its source, and is always written without gaps.
    return not stored.is_planned and stored.checkpoint.weights[module].codes.packing is Packing.PADDED_WORDS
