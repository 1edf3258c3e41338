"""The ModelOpt algorithms that vLLM runs, and how it finds each layer's in a mixed model."""

from collections.abc import Iterator
from dataclasses import replace

from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.companion import read_companion
from weighbridge.formats.modelopt.algorithms import MIXED, Algorithm, written_as
from weighbridge.formats.modelopt.config import COMPANION, NATIVE_FP8, Config
from weighbridge.ir.scheme import FP4, FP8, Scheme, integer
from weighbridge.runtimes.common.layers import Building, Fits, Kind, Layer, TornLayerError, any_scheme
from weighbridge.runtimes.deployment import AMPERE, BLACKWELL, Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored, Use
from weighbridge.runtimes.vllm import lookups
from weighbridge.runtimes.vllm.architectures import Architecture
from weighbridge.runtimes.vllm.renames import renamed

_USE_COMPRESSED_TENSORS = "For vLLM, convert with --to compressed-tensors."
_COMPANION_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "INT8_PB_WO", "NVFP4", MIXED)
_DECODER_PREFIXES = ("language_model.model.", "model.language_model.")


def limits(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme = use.scheme
    is_int8_in_groups = (scheme.element, scheme.granularity) == (integer(8), "group")
    if scheme.input_transform:
        yield limit("the loader rejects NVFP4_AWQ, and every algorithm with a pre_quant_scale", found=scheme)
    elif scheme.residual_rank or not (is_int8_in_groups or written_as(scheme)):
        yield limit("the loader has no method for this algorithm", _USE_COMPRESSED_TENSORS, found=scheme)
    if any(part in use.module for part in lookups.MODELOPT_TOWERS):
        message = "vLLM takes a ModelOpt model's vision tower to be dense, whatever the config says"
        yield limit(message, _USE_COMPRESSED_TENSORS)
    if use.is_expert and any(stack.bias for stack in expert_layout(use.config).saved):
        message = "the loader has no place for the biases or the scales of this model's ModelOpt experts"
        yield limit(message, "For vLLM, convert with --to mxfp4.")
    elif use.is_expert and scheme.element == FP8 and scheme.granularity in ("channel", "block"):
        message = "the loader holds one scale a matrix for ModelOpt's FP8 experts"
        yield limit(message, _USE_COMPRESSED_TENSORS, found=scheme)
    if scheme.element == FP8 and deployment.gpu.capability < AMPERE:
        yield limit("the loader runs ModelOpt's FP8 only from sm_80 on", found=deployment.gpu)


def settings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    cache = stored.checkpoint.kv_cache
    if not stored.checkpoint.weights:
        yield limit("the loader needs a quant_algo, and this export has only a KV cache", "Use --to dense.")
    elif cache and any("kv_cache_quantized_layers" in own for own in cache.native.values()):
        message = "the loader has one kind of KV cache for all layers, and ignores kv_cache_quantized_layers"
        yield limit(message, None, Effect.CAVEAT)
    elif cache and cache.scheme and cache.scheme.element == FP4 and deployment.gpu.capability < BLACKWELL:
        yield limit(
            "the loader has attention for an NVFP4 KV cache only from sm_100 on", found=deployment.gpu
        )


def algorithm_in_config(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """vLLM reads the companion file only in place of `config.json`'s section, and knows less there."""
    section = stored.settings or read_companion(stored.source, COMPANION)
    if section is None or not stored.checkpoint.weights or section.text("quant_method", "") == NATIVE_FP8:
        return
    if section.has("quantization"):
        algorithm = section.section("quantization").text("quant_algo", "").upper()
        is_modelopts = section.section("producer").values.get("name") == "modelopt"
        if is_modelopts and algorithm not in _COMPANION_ALGORITHMS:
            message = "the loader knows this algorithm only as the quant_algo of a quantization_config"
            yield limit(message, rewrite_as(stored.format), found=algorithm)
    elif not section.has("quant_algo"):
        message = f"the quantization_config has no quant_algo, and the loader does not look in {COMPANION}"
        yield limit(message, rewrite_as(stored.format))


def block_scales(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """ModelOpt drops the axes of a matrix that is a single block."""
    for use, modules in stored.uses.items():
        scales = stored.source.tensors.get(f"{modules[0]}.weight_scale")
        if use.scheme.granularity == "block" and scales is not None and not scales.shape:
            message = "the loader needs block scales with their axes, and this one is a plain number"
            yield limit(message, rewrite_as(stored.format)).at(modules)


def stacks(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.family.model_type == "llama4_text" and (
        scales := [name for name in stored.source.tensors if name.endswith("_proj_weight_scale")]
    ):
        message = "the loader reads ModelOpt's stacked experts only in the Llama 4 that has a vision tower"
        yield limit(message, rewrite_as(stored.format)).at(scales)


def layers(stored: Stored, architecture: Architecture) -> Building:
    uniform = lookups.modelopt(stored, architecture)
    config = Config(replace(stored.source, notes=[]))
    if not (listed := config.layers):
        return uniform
    own = {renamed(key, architecture.mappers): algorithm for key, algorithm in listed.items()}
    # For each parent of a key: the first algorithm below it.
    below: dict[str, Algorithm] = {}
    for key, algorithm in own.items():
        while (key := key.rpartition(".")[0]) and key not in below:
            below[key] = algorithm

    # In a hybrid, these are built by the FP8 config that it began with.
    modules = stored.checkpoint.weights if config.is_hybrid else ()
    native = {layer.name for module in modules if (layer := architecture.layer(stored.family, module))}

    def build(layer: Layer) -> Fits | None:
        algorithm = _resolve(layer, own, below)
        if layer.kind is Kind.EMBEDDING:
            is_offered = algorithm is not None and algorithm[0] == "W4A16_NVFP4"
        else:
            is_offered = uniform(layer) is not None
        if algorithm is None and layer.name in native:
            return any_scheme
        if algorithm is None or not is_offered:
            return None
        return lambda scheme: _bare(scheme) == _bare(algorithm[1])

    return build


def _resolve(layer: Layer, own: dict[str, Algorithm], below: dict[str, Algorithm]) -> Algorithm | None:
    """By the layer's name, by its parts', by what lies below it, or for experts by their neighbours."""
    names = _spellings(layer.name)
    if direct := next(filter(None, map(own.get, names)), None):
        return direct
    parts = layer.parts if layer.kind is Kind.LINEAR else ()
    if len(found := {own[name] for part in parts for name in _spellings(part) if name in own}) > 1:
        raise TornLayerError
    parents = [*names, layer.name.removesuffix(".experts")]
    return found.pop() if found else next(filter(None, map(below.get, parents)), None)


def _spellings(name: str) -> list[str]:
    names = [name, "lm_head"] if name.endswith(".lm_head") else [name]
    swaps = (_DECODER_PREFIXES, _DECODER_PREFIXES[::-1])
    return names + [new + name.removeprefix(old) for old, new in swaps if name.startswith(old)]


def _bare(scheme: Scheme) -> Scheme:
    return replace(scheme, scale_dtype="")
