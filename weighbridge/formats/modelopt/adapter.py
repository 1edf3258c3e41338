"""Reading and writing ModelOpt exports, and what they can hold."""

from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.companion import has_companion
from weighbridge.formats.common.reading import Reader
from weighbridge.formats.common.stacked_codes import unstack_modules, unstack_parameters
from weighbridge.formats.modelopt.config import ALGORITHMS, COMPANION, SMOOTHED, read_config, write_config
from weighbridge.formats.modelopt.keys import KEYS
from weighbridge.formats.modelopt.tensors import (
    read_kv_cache,
    read_weight,
    refuse_unsupported_tensors,
    write_kv_cache,
    write_weight,
)
from weighbridge.ir.checkpoint import Checkpoint, KVCache
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.scheme import FP8_STATIC, Activations, Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.storage.source import Source
from weighbridge.storage.text import json_bytes


class ModelOpt(Adapter):
    name = "modelopt"
    summary = "NVIDIA ModelOpt's NVFP4 and FP8, for TensorRT-LLM, vLLM and SGLang"
    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")
    own_files = (COMPANION,)
    known_keys = KEYS
    sharing = "model"
    sharing_required = True
    shares_global_scale = True
    holds_head = True
    default_scheme = "nvfp4a16"

    def detect(self, source: Source, method: str | None) -> bool:
        return method in self.methods or (method is None and has_companion(source, COMPANION))

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        config = read_config(source)
        refuse_unsupported_tensors(source.tensors)
        reader = Reader(source, self.name, self.own_files)
        unstack_parameters(reader)
        unstack_modules(reader, lambda parts: parts.get("weight") if _is_quantized(parts) else None)
        reader.read_modules(_is_quantized, lambda module: read_weight(module, config.algorithm))
        cache = read_kv_cache(reader) if config.has_kv_cache else None
        if config.algorithm == SMOOTHED:
            message = (
                "AWQ folded scales into norms and neighbouring layers, so single layers differ from the base"
            )
            reader.note("scales-folded", "info", message, None, None)
        checkpoint = reader.finish(lambda module: not config.excludes(module))
        checkpoint.kv_cache = cache
        return checkpoint

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        transforms = ("diagonal",) if scheme.is_nvfp4 else ()
        if extra := extras_objection(self.name, scheme, input_transforms=transforms):
            return extra
        known = next(iter(_algorithms(scheme).values()), None)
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
        if _algorithm(scheme) is None:
            return f"no ModelOpt algorithm runs {scheme.activations} activations on these weights"
        return None

    def implied_activations(self, scheme: Scheme) -> Activations | None:
        options = [known.activations for known in _algorithms(scheme).values()]
        return options[0] if options and None not in options else None

    def kv_objection(self, cache: KVCache) -> str | None:
        only_scales = all(
            name.endswith((".k_scale", ".v_scale")) and scale.size == 1
            for name, scale in cache.tensors.items()
        )
        if cache.scheme != FP8_STATIC or cache.native or not only_scales:
            return "ModelOpt's KV cache is FP8, with one static scale a layer for keys and one for values"
        return None

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        algorithms = {_algorithm(weight.scheme) for weight in checkpoint.weights.values()}
        if SMOOTHED in algorithms:
            algorithms.discard("NVFP4")
        algorithm = next(iter(algorithms), "FP8")
        if len(algorithms) > 1 or algorithm is None:
            raise RefusedError(
                "ModelOpt has one algorithm for the whole model, and these layers need several. "
                "Convert with --to compressed-tensors, or choose one with --scheme."
            )
        tensors = dict(checkpoint.tensors)
        for module, weight in checkpoint.weights.items():
            tensors |= {f"{module}.{part}": tensor for part, tensor in write_weight(weight).items()}
        if checkpoint.kv_cache is not None:
            tensors |= write_kv_cache(checkpoint.kv_cache)
        section, companion = write_config(checkpoint, algorithm)
        config = checkpoint.config | {"quantization_config": section}
        return Output(tensors, config, {COMPANION: json_bytes(companion)})


def _is_quantized(parts: dict[str, Tensor]) -> bool:
    weight = parts.get("weight")
    return "weight_scale" in parts or (
        weight is not None and len(weight.shape) > 1 and weight.dtype not in DENSE_FLOATS
    )


def _algorithms(scheme: Scheme) -> dict[str, Scheme]:
    """The algorithms whose weights have this scheme's element and cells."""
    cells = (scheme.element, scheme.cell_rows, scheme.cell_columns)
    return {
        name: known
        for name, known in ALGORITHMS.items()
        if (known.element, known.cell_rows, known.cell_columns) == cells
        and (name == SMOOTHED) == (scheme.input_transform is not None)
    }


def _algorithm(scheme: Scheme) -> str | None:
    matching = (
        name for name, known in _algorithms(scheme).items() if known.activations == scheme.activations
    )
    return next(matching, None)


ADAPTER = ModelOpt()
