"""Reading and writing ModelOpt exports, and what they can hold."""

from collections.abc import Iterable
from dataclasses import replace

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.companion import has_companion, lists_algorithms
from weighbridge.formats.common.reading import Module, Reader
from weighbridge.formats.common.settings import Settings
from weighbridge.formats.common.stacked_codes import unstack_modules, unstack_parameters
from weighbridge.formats.modelopt.algorithms import (
    SMOOTHING,
    native_algorithm,
    written_as,
    written_with_cells,
)
from weighbridge.formats.modelopt.config import COMPANION, NATIVE_FP8, Config, write_config
from weighbridge.formats.modelopt.keys import KEYS
from weighbridge.formats.modelopt.kv_cache import cache_tensors, holds_cache, read_kv_cache
from weighbridge.formats.modelopt.stacks import needs_one_scale, restack
from weighbridge.formats.modelopt.tensors import (
    flatten_stacked_blocks,
    read_weight,
    refuse_unsupported_tensors,
    write_weight,
)
from weighbridge.ir.checkpoint import Checkpoint, Json, KVCache
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.scheme import Activations, Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.storage.source import Source
from weighbridge.storage.text import json_bytes


class ModelOpt(Adapter):
    name = "modelopt"
    summary = "NVIDIA ModelOpt's NVFP4 and FP8, alone or mixed, for TensorRT-LLM, vLLM and SGLang"
    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")
    own_files = (COMPANION,)
    known_keys = KEYS
    sharing = "fused"
    turns_conv1d = True
    sharing_required = True
    holds_dense_siblings = True
    shares_global_scale = True
    holds_head = True
    default_scheme = "nvfp4a16"

    def detect(self, source: Source, method: str | None) -> bool:
        if method == NATIVE_FP8:
            return lists_algorithms(source)
        return method in self.methods or (method is None and has_companion(source, COMPANION))

    def recognizes(self, settings: Settings) -> bool:
        return settings.has("quant_algo") or settings.has("quantization")

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        config = Config(source)
        refuse_unsupported_tensors(source.tensors)
        reader = Reader(source, self.name, self.own_files)
        flatten_stacked_blocks(reader)
        unstack_parameters(reader)
        unstack_modules(reader, lambda parts: parts.get("weight") if _is_quantized(parts) else None)
        reader.read_modules(_is_quantized, lambda module: _read_module(module, config, reader))
        cache = read_kv_cache(reader, config.sections)
        if not config.algorithm_names.isdisjoint(SMOOTHING):
            message = "scales may be folded into norms and neighbours, so single layers differ from the base"
            reader.note("scales-folded", "info", message, None, None)
        checkpoint = reader.finish(
            None if config.is_hybrid else lambda m: config.quantizes(m, reader.stacked_as.get(m))
        )
        checkpoint.kv_cache = cache
        return checkpoint

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        transforms = ("diagonal",) if scheme.is_nvfp4 else ()
        if extra := extras_objection(self.name, scheme, input_transforms=transforms):
            return extra
        known = next(iter(written_with_cells(scheme).values()), None)
        if known is None or scheme.zero:
            return "ModelOpt holds NVFP4, MXFP8, and FP8 with a scale for each tensor, row or 128 x 128 block"
        if scheme.scale_dtype != known.scale_dtype:
            return f"ModelOpt stores the scales of these weights as {known.scale_dtype}"
        if scheme.global_scale != known.global_scale:
            return "in ModelOpt, NVFP4 has exactly one global scale a module, and FP8 has none"
        if site.columns % (scheme.cell_columns or 1):
            return f"groups of {scheme.cell_columns} do not divide the {site.columns} columns"
        return None

    def activation_objection(self, scheme: Scheme) -> str | None:
        if scheme.output_activations:
            return "ModelOpt does not quantize outputs"
        if written_as(scheme) is None:
            weights = replace(scheme, activations=None)
            return f"no ModelOpt algorithm runs {scheme.activations} activations on {weights} weights"
        return None

    def implied_activations(self, scheme: Scheme) -> Activations | None:
        options = [known.activations for known in written_with_cells(scheme).values()]
        return options[0] if options and None not in options else None

    def kv_objection(self, cache: KVCache) -> str | None:
        if not holds_cache(cache):
            return "ModelOpt's KV cache is FP8, with one static scale a layer for keys and one for values"
        return None

    def global_scale_sets(self, config: Json, modules: Iterable[str]) -> list[list[str]]:
        if not needs_one_scale(config):
            return super().global_scale_sets(config, modules)
        family = family_of(config)
        sets: dict[str, list[str]] = {}
        for module in modules:
            fused = family.fused_name(module) or module
            bank = family.expert_bank(module)
            sets.setdefault(f"{bank}.{fused.rpartition('.')[2]}" if bank else fused, []).append(module)
        return list(sets.values())

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        section, companion = write_config(checkpoint)
        tensors = dict(checkpoint.tensors)
        for module, weight in checkpoint.weights.items():
            tensors |= {f"{module}.{part}": tensor for part, tensor in write_weight(weight).items()}
        if checkpoint.kv_cache is not None:
            tensors |= cache_tensors(checkpoint.kv_cache)
        notes = restack(checkpoint, tensors)
        config = checkpoint.config | {"quantization_config": section}
        return Output(tensors, config, {COMPANION: json_bytes(companion)}, notes=notes)


def _is_quantized(parts: dict[str, Tensor]) -> bool:
    weight = parts.get("weight")
    return "weight_scale" in parts or (
        weight is not None and len(weight.shape) > 1 and weight.dtype not in DENSE_FLOATS
    )


def _read_module(module: Module, config: Config, reader: Reader) -> Weight:
    stacked_as = reader.stacked_as.get(module.name)
    algorithm = config.algorithm(module.name, stacked_as)
    if algorithm is None and config.is_hybrid and "weight" in module.tensors:
        algorithm = native_algorithm(module.tensors["weight"].dtype == "F8_E4M3")
    if algorithm is None:
        raise module.fault("module-untargeted", "", "it is quantized, but the config gives it no algorithm")
    stacks = reader.stacks.get(module.name.rpartition(".experts.")[0], ()) if stacked_as else ()
    return read_weight(module, algorithm, any(stack.transposed for stack in stacks))


ADAPTER = ModelOpt()
