"""What vLLM runs of auto-round's own format."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from weighbridge.formats.auto_round.config import INTERLEAVED, Config, Declared
from weighbridge.formats.common.transposed import group_width
from weighbridge.ir.scheme import Scheme
from weighbridge.runtimes.common.layers import Building, Fits, Kind, Layer, TornLayerError
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Problem, limit
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.vllm.architectures import Architecture
from weighbridge.runtimes.vllm.experts import MARLIN_GROUPS

_PACKINGS = tuple(f"auto_round:{name}" for name in ("auto_gptq", "auto_awq", "fp8", "llm_compressor"))
_FIX = "For vLLM, convert with --to compressed-tensors."


def settings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = Config(replace(stored.source, notes=[]))
    packing = config.settings.text("packing_format", _PACKINGS[0])
    if config.settings.text("quant_method") != "auto-round" or packing not in _PACKINGS:
        yield limit(f"the loader reads auto-round only packed as {', '.join(_PACKINGS)}", _FIX, found=packing)
        return
    for use, modules in stored.uses.items():
        scheme = use.scheme
        if scheme.is_nvfp4:
            yield limit("the loader does not read auto-round's NVFP4", _FIX).at(modules)
        if scheme.granularity == "block" and use.is_followed and use.rows % scheme.cell_rows:
            yield limit("the loader needs whole blocks of rows in a fused layer", found=use.rows).at(modules)
        needs_marlin = scheme.element.kind == "int" and scheme.element.bits in (4, 8) and not use.is_expert
        fits_marlin = not scheme.zero and scheme.cell_columns in MARLIN_GROUPS
        if needs_marlin and config.packing != INTERLEAVED and not fits_marlin:
            message = "the loader runs 4 and 8 bits only symmetric, in groups of 32, 64 or 128 or by row"
            yield limit(message, _FIX, found=scheme).at(modules)


def layers(stored: Stored, architecture: Architecture) -> Building:
    config, family = Config(replace(stored.source, notes=[])), stored.family
    has_blocks = config.settings.has("block_name_to_quantize")
    # The config names modules as they are stored, and the loader renames its entries as it does tensors.
    stored_as: dict[str, list[str]] = {}
    for module in (*stored.checkpoint.weights, *stored.dense_matrices):
        if layer := architecture.layer(family, module):
            stored_as.setdefault(layer.name, []).append(module)

    def declared(module: str, kind: Kind) -> Declared | None:
        own = config.declared(module)
        is_covered = config.covers(module) if has_blocks else kind is not Kind.HEAD
        return None if own.is_dense or not (is_covered or own.origin != "default") else own

    def build(layer: Layer) -> Fits | None:
        if layer.kind is Kind.EMBEDDING or layer.name not in stored_as:
            return None
        answers = [declared(module, layer.kind) for module in stored_as[layer.name]]
        if len({own and own.bits for own in answers}) > 1:
            raise TornLayerError
        return None if answers[0] is None else partial(_fits, answers[0])

    return build


def _fits(declared: Declared, scheme: Scheme) -> bool:
    if scheme.element.kind != "int" or not scheme.cell_columns:
        return declared.bits == scheme.element.bits
    built = (declared.bits, group_width(declared.settings, "group_size"))
    return built == (scheme.element.bits, scheme.cell_columns)
