"""A server asks the config about each layer that it builds. This holds the answers against the tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache

from weighbridge.families import Family
from weighbridge.formats.common.experts import dense_stacks
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Scheme
from weighbridge.runtimes.common.ignore_lists import ambiguous_entry
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored, once

EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")


class Kind(StrEnum):
    LINEAR = "linear"
    EXPERTS = "experts"
    HEAD = "head"
    EMBEDDING = "embedding"
    # Built dense, without asking.
    PLAIN = "plain"


@dataclass(frozen=True, slots=True)
class Layer:
    """One layer of the server's model, under the server's own names."""

    kind: Kind
    name: str
    # What a fused layer is made of, or the matrices of a bank's first expert.
    parts: tuple[str, ...] = ()


class TornLayerError(Exception):
    """The config says one thing of some parts of a layer, and another of the rest."""


# The layer that a stored module goes to. None if it is not loaded, or nothing is known of it.
Placing = Callable[[str], Layer | None]
# Whether a stored scheme is the one that a layer was built for.
Fits = Callable[[Scheme], bool]
# How the config has a layer built. None: dense.
Building = Callable[[Layer], Fits | None]


def any_scheme(scheme: Scheme) -> bool:
    return True


def all_or_none(answers: Iterator[bool]) -> bool:
    distinct = set(answers)
    if len(distinct) > 1:
        raise TornLayerError
    return distinct == {True}


def bank_layer(name: str, parts: tuple[str, ...] = EXPERT_PARTS) -> Layer:
    return Layer(Kind.EXPERTS, name, tuple(f"{name}.0.{part}" for part in parts))


def usual_layer(family: Family, module: str) -> Layer:
    """The layer of a module where a server names and fuses it in the usual way."""
    if bank := family.expert_bank(module):
        return bank_layer(bank)
    if family.is_embedding(module) or family.is_head(module):
        return Layer(Kind.HEAD if family.is_head(module) else Kind.EMBEDDING, module)
    fused = family.fused_name(module)
    return Layer(Kind.LINEAR, fused or module, family.fused_parts(fused) if fused else ())


def stack_modules(model: Checkpoint) -> list[str]:
    """For each dense stack of experts, the name that its first matrix would have if it were split."""
    return [next(stack.modules())[0] for stack in dense_stacks(model)]


@once
def sampled_modules(stored: Stored) -> dict[str, Scheme | None]:
    """The matrices with their schemes, but of a bank's experts only one for each scheme and member."""
    bank_of = stored.family.expert_bank
    dense = [*stored.dense_matrices, *stack_modules(stored.checkpoint)]
    samples: dict[str, Scheme | None] = {}
    for scheme, modules in (*((use.scheme, own) for use, own in stored.uses.items()), (None, dense)):
        places = ((bank_of(module) or module, module.rpartition(".")[2]) for module in reversed(modules))
        firsts = dict(zip(places, reversed(modules), strict=True))
        samples |= dict.fromkeys(reversed(firsts.values()), scheme)
    return samples


def check_layers(
    stored: Stored, place: Placing, build: Building, reads_dtypes: bool = False
) -> Iterator[Problem]:
    """A loader that `reads_dtypes` turns a Linear dense when it meets a dense weight."""
    layers: dict[Layer, dict[str, Scheme | None]] = defaultdict(dict)
    for module, scheme in sampled_modules(stored).items():
        if (layer := place(module)) and layer.kind is not Kind.PLAIN:
            # Layers that are built without a name are all asked about alike, and are not one layer.
            layers[layer if layer.name else replace(layer, parts=(module,))][module] = scheme
    reported = {note.tensor for note in stored.source.notes if note.severity == "error"}
    served = cache(lambda scheme: scheme and _as_served(scheme, stored.format))
    for layer, members in layers.items():
        distinct = {served(scheme): module for module, scheme in reversed(members.items())}
        if len(distinct) > 1:
            yield _unlike_parts(stored, layer, members)
        elif reported.isdisjoint(members):
            module, scheme = next(iter(members.items()))
            try:
                fits = build(layer if layer.name else Layer(layer.kind, ""))
            except TornLayerError:
                yield _torn(stored, layer)
                continue
            if scheme is None and fits and not (reads_dtypes and layer.kind is Kind.LINEAR):
                yield _built_quantized(stored, layer, module)
            elif scheme is not None and not (fits and fits(scheme)):
                yield _built_otherwise(stored, layer, module, fits is None)


def _as_served(scheme: Scheme, format_name: str) -> Scheme:
    # These two always store zero points, and a scheme says only whether they are all the midpoint.
    zero = None if format_name in ("gptq", "awq") else scheme.zero
    return replace(scheme, scale_dtype="", reordered=False, zero=zero)


def _unlike_parts(stored: Stored, layer: Layer, members: dict[str, Scheme | None]) -> Problem:
    first = next(iter(members))
    unit = stored.family.serving_unit(first)
    shown = {str(scheme or "dense"): module for module, scheme in reversed(members.items())}
    parent = unit.rpartition(".")[0] + "."
    found = "; ".join(
        f"{module.removeprefix(parent)} {scheme}" for scheme, module in sorted(shown.items())[:3]
    )
    message = "projections that servers fuse have different schemes, so the model fails to build"
    fix = "Quantize the whole set alike: `weighbridge convert SRC DST --to FORMAT --scheme SCHEME`."
    finding = Finding("fused-scheme-mismatch", "warning", message, None, unit, "one scheme", found, fix)
    return Problem(Effect.REJECTED, finding)


def _torn(stored: Stored, layer: Layer) -> Problem:
    message = (
        "the config covers only some parts of a layer that the loader fuses, counting parts with no tensor"
    )
    parts = ", ".join(part.rpartition(".")[2] for part in layer.parts)
    expected, fix = f"one answer for {parts}", rewrite_as(stored.format)
    finding = Finding("fused-scheme-mismatch", "warning", message, None, layer.name, expected, None, fix)
    return Problem(Effect.REJECTED, finding)


def _built_quantized(stored: Stored, layer: Layer, module: str) -> Problem:
    # A dense weight is cast into a parameter of 8-bit codes without complaint, and its scales stay unset.
    is_silent = any(_has_plain_codes(stored, modules[0]) for modules in stored.uses.values())
    effect = Effect.MISREAD if is_silent else Effect.REJECTED
    if not layer.name:
        message = (
            "the loader builds this dense layer without a name, so no entry can keep it from being quantized"
        )
        return limit(message, "Quantize it too with --include, or choose another format.").at([module])
    is_bank = layer.kind is Kind.EXPERTS
    if not is_bank and (ambiguous := ambiguous_entry(stored, module)):
        # The list is right for a loader that reads it in another way.
        return Problem(Effect.UNAPPLIED if is_silent else effect, ambiguous)
    message = "the layer is stored dense, but the loader finds no entry that says so, and builds it quantized"
    place = stored.family.serving_unit(module) if is_bank else module
    asked = layer.parts[0] if is_bank and stored.format == "compressed-tensors" else layer.name
    expected = f"an ignore entry for {asked}"
    fix = rewrite_as(stored.format)
    return Problem(
        effect, Finding("dense-layer-not-ignored", "warning", message, None, place, expected, None, fix)
    )


def _has_plain_codes(stored: Stored, module: str) -> bool:
    codes = stored.source.tensors.get(f"{module}.weight")
    return codes is not None and codes.dtype in ("F8_E4M3", "I8")


def _built_otherwise(stored: Stored, layer: Layer, module: str, is_dense: bool) -> Problem:
    found, fix = f"a look-up of {layer.name or 'an empty name'}", rewrite_as(stored.format)
    if not is_dense:
        message = (
            "under the loader's name for the layer, the config gives another scheme than it was stored with"
        )
        finding = Finding("targets-overlap", "warning", message, None, module, None, found, fix)
    else:
        message = "the layer is quantized, but under the loader's name for it the config leaves it dense"
        finding = ambiguous_entry(stored, module) or Finding(
            "quantized-layer-ignored", "warning", message, None, module, None, found, fix
        )
    return Problem(Effect.REJECTED, finding)
