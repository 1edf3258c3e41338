"""Reading and writing native FP8 checkpoints, and what they can hold."""

from dataclasses import replace

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.companion import lists_algorithms, read_companion
from weighbridge.formats.common.reading import Reader
from weighbridge.formats.common.settings import find_quantization
from weighbridge.formats.common.skip_lists import all_but_skipped
from weighbridge.formats.fp8.config import KEYS, dynamic_activations, read_config, write_config
from weighbridge.formats.fp8.dialect import FBGEMM, MXFP8, Fp8Dialect, usual_dialect
from weighbridge.formats.fp8.reading import WeightReader, take_kv_cache
from weighbridge.formats.fp8.writing import write_tensors
from weighbridge.ir.checkpoint import Checkpoint, Dialect, KVCache
from weighbridge.ir.findings import RefusedError, UnsupportedError
from weighbridge.ir.scheme import FP4, FP8, FP8_STATIC, WHOLE, Activations, Scheme
from weighbridge.storage.source import Source

# The config of Mistral's own layout, which its repositories hold beside that of transformers.
_MISTRAL_CONFIG = "params.json"


class Fp8(Adapter):
    name = "fp8"
    summary = "FP8 by block or tensor, as DeepSeek, Qwen, GLM, MiniMax and Mistral publish it"
    methods = ("fp8", MXFP8, FBGEMM)
    known_keys = KEYS
    sharing = "model"
    sharing_required = True
    default_scheme = "fp8-block"

    def detect(self, source: Source, method: str | None) -> bool:
        if method is None and any(name.endswith(".qscale_weight") for name in source.tensors):
            raise UnsupportedError(
                f"{source.origin.label}: FP8 in Mistral's own layout ({_MISTRAL_CONFIG} and "
                "consolidated.safetensors) is not supported. Use the same model's files for transformers."
            )
        return method in self.methods and not (method == "fp8" and lists_algorithms(source))

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        settings = find_quantization(source.config, source.config_file)
        assert settings is not None
        config, mistral = read_config(settings), read_companion(source, _MISTRAL_CONFIG)
        describes_fp8 = mistral is not None and any(map(mistral.has, ("quantization", "quantization_config")))
        reader = Reader(source, self.name, (_MISTRAL_CONFIG,) if describes_fp8 else ())
        weights = WeightReader(reader, config)
        weights.read_all()
        cache = take_kv_cache(reader, config)
        checkpoint = reader.finish(all_but_skipped(reader, config.skipped))
        checkpoint.kv_cache, checkpoint.dialect = cache, weights.dialect
        if checkpoint.config.pop("expert_dtype", None):
            checkpoint.dialect = replace(weights.dialect, repeats_expert_dtype=True)
        return checkpoint

    def dialect(self, source: Checkpoint) -> Dialect:
        return source.dialect if isinstance(source.dialect, Fp8Dialect) else usual_dialect(source.config)

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        dialect, granularity = _dialect(site.target), scheme.granularity
        if extra := extras_objection(self.name, scheme):
            return extra
        is_fp4_expert = site.expert and self.is_declared_apart(scheme, site.target)
        if (scheme.element != FP8 and not is_fp4_expert) or scheme.zero or scheme.global_scale:
            return "fp8 holds E4M3 weights with one level of scales, and DeepSeek V4's MXFP4 experts"
        if scheme.is_microscaled:
            return f"groups of 32 do not divide the {site.columns} columns" if site.columns % 32 else None
        if granularity == "channel" and dialect.activation_cap is None:
            return (
                "fp8 has a scale for each block (--scheme fp8-block) or tensor (fp8-static); "
                "one for each row needs --to compressed-tensors"
            )
        if granularity == "group" or (
            granularity == "block" and WHOLE in (scheme.cell_rows, scheme.cell_columns)
        ):
            return "fp8 has a scale for each block or tensor, and groups only as MXFP8"
        held = {"F32", *dialect.scale_dtypes, *(["F8_E8M0"] if granularity == "block" else [])}
        return None if scheme.scale_dtype in held else "fp8 stores these scales as F32"

    def is_declared_apart(self, scheme: Scheme, target: Target) -> bool:
        return scheme.element == FP4 and scheme.is_microscaled and _dialect(target).fp4_experts is not None

    def activation_objection(self, scheme: Scheme) -> str | None:
        if scheme.output_activations:
            return "fp8 does not quantize outputs"
        static = FP8_STATIC if scheme.granularity == "tensor" else None
        if scheme.activations not in (dynamic_activations(scheme), static):
            return f"fp8 does not run {scheme.activations} activations on these weights"
        return None

    def implied_activations(self, scheme: Scheme) -> Activations | None:
        return dynamic_activations(scheme)

    def kv_objection(self, cache: KVCache) -> str | None:
        only_scales = all(
            name.endswith((".q_scale", ".k_scale", ".v_scale")) and scale.size == 1
            for name, scale in cache.tensors.items()
        )
        if cache.scheme != FP8_STATIC or cache.native or not only_scales:
            return "fp8's KV cache is FP8, with one static scale a layer for keys and one for values"
        return None

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        family, dialect = family_of(checkpoint.config), _dialect(target)
        elements = {
            w.scheme.element for module, w in checkpoint.weights.items() if family.expert_bank(module)
        }
        if len(elements) > 1:
            raise RefusedError(
                "fp8 declares one type for all experts, and these would be partly FP8 and partly MXFP4. "
                "Name a --scheme for all of them, or convert with --to compressed-tensors."
            )
        return Output(write_tensors(checkpoint, dialect), write_config(checkpoint, dialect))


def _dialect(target: Target) -> Fp8Dialect:
    return target.dialect if isinstance(target.dialect, Fp8Dialect) else Fp8Dialect()


ADAPTER = Fp8()
