"""The fields of each kind of sidecar."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from weighbridge.formats.turboquant.fields import Field
from weighbridge.ir.checkpoint import Json

PAPER = "arXiv:2504.19874"
MOST_LAYERS = 100_000

_TEXT = Field("string")
_FLAG = Field("boolean")
_COUNT = Field("integer", least=0)
_SIZE = Field("integer", least=1)
_AMOUNT = Field("number", least=0)
_SEED = Field("integer", least=-(2**63), most=2**64 - 1 - MOST_LAYERS)


def _optional(field: Field) -> Field:
    return replace(field, required=False)


MANIFEST = Field(
    "object",
    required=False,
    members={
        "kernel_target": Field("array string", each=_TEXT),
        "block_layout_version": Field("object", each=_TEXT),
        "codebook_hash": Field("object", each=_TEXT),
        "per_block_tolerance": Field("object", each=Field("number", positive=True)),
        "codebook_hash_source": Field("object", required=False, each=Field("array", each=_TEXT)),
        "target_class": _optional(_TEXT),
    },
)

_KV_CACHE = {
    "method": _TEXT,
    "source_model": _TEXT,
    "head_dim": _SIZE,
    "num_hidden_layers": Field("integer", least=1, most=MOST_LAYERS),
    "calibration_file": Field("string null"),
}
_TURBOQUANT = _KV_CACHE | {"calibration_samples": _COUNT, "notes": _optional(_TEXT)}

_FUSED = _TURBOQUANT | {
    "architecture": _TEXT,
    "n_q_heads": _SIZE,
    "n_kv_heads": _SIZE,
    "eligible_layers": _COUNT,
    "recipe": Field(
        "object",
        members={
            "bits": Field("integer", choices=(2, 3, 4)),
            "compress_v": Field("boolean string", choices=(True, False, "boundary")),
            "verify": _FLAG,
            "head_dim": Field("integer null", least=1),
            "paper": _TEXT,
            "library": _TEXT,
            "kernels": _TEXT,
        },
    ),
}

_TURBOKV = _TURBOQUANT | {
    "paper": _TEXT,
    "library": _TEXT,
    "nbits": Field("integer", choices=(2, 4)),
    "residual_length": _COUNT,
    "base_seed": _SEED,
    "skip_layers": Field("array", each=Field("integer")),
    "norm_threshold": Field("number", positive=True),
    "trellis": _optional(_FLAG),
    "context_length": Field("integer null", required=False, least=1),
    "cache_type_k": _optional(_TEXT),
}

_QJL = _KV_CACHE | {
    "paper": _TEXT,
    "vendored_upstream": _TEXT,
    "vendored_commit": _TEXT,
    "build_required_command": _TEXT,
    "key_bits": Field("integer", choices=(1,)),
    "value_bits": Field("integer", choices=(2, 4)),
    "projection_dim_per_head": _SIZE,
    "projection_dim_per_head_initial": _SIZE,
    "projection_seed": _SEED,
    "initial_layers_count": _COUNT,
    "outlier_count_general": _COUNT,
    "outlier_count_initial_layers": _COUNT,
    "group_size": _SIZE,
    "buffer_size": _COUNT,
    "n_full_attention_layers": _COUNT,
    "kv_bytes_per_token_baseline": Field("integer", least=1, most=2**53),
    "kv_bytes_per_token_qjl_plus_value": Field("integer", least=1, most=2**53),
    "kv_reduction_factor_estimated": Field("number", least=0, most=2**53),
    "calibration": Field(
        "object", members={"per_layer_outlier_count": Field("object", each=_COUNT)}, is_open=True
    ),
}

_POLARQUANT = {
    "method": _optional(_TEXT),
    "source_model": _TEXT,
    "n_layers_quantized": _COUNT,
    "n_params_quantized": _COUNT,
    "average_block_mse": _AMOUNT,
    "max_block_mse": _AMOUNT,
    "elapsed_seconds": _AMOUNT,
    "recipe": Field(
        "object",
        members={
            "bits": Field("integer", least=2, most=6),
            "block_size": _SIZE,
            "use_qjl": _FLAG,
            "min_numel": _COUNT,
            "skip_lm_head": _FLAG,
            "skip_embedding": _FLAG,
            "dtype": _TEXT,
            "paper": _TEXT,
            "upstream_commit": _TEXT,
            "upstream_repo": _TEXT,
        },
    ),
}

# What a bundle's release step puts under a sidecar's name. It has no geometry and no cache settings.
RELEASE = Field(
    "object",
    members={"method": _TEXT, "contexts": Field("array"), "text_quant": _optional(_TEXT)},
    is_open=True,
)


@dataclass(frozen=True, eq=False)
class Kind:
    """A kind of sidecar. `name` is that of the library that reads it; `library` adds the version."""

    name: str
    file: str
    method: str
    # Every field but the manifest, which no runtime reads.
    fields: Field
    targets: tuple[str, ...]
    target_class: str = "kv-cache"
    library: str | None = None


_TURBO_TARGETS = ("turbo3", "turbo4", "turbo3_tcq")
FUSED = Kind(
    "fused-turboquant",
    "fused_turboquant.json",
    "fused-turboquant",
    Field("object", members=_FUSED),
    _TURBO_TARGETS,
    library="fused-turboquant 0.1.0",
)
TURBOKV = Kind(
    "turbokv",
    "turboquant.json",
    "turboquant",
    Field("object", members=_TURBOKV),
    _TURBO_TARGETS,
    library="turbokv (import: turboquant) v0.1.0",
)
QJL = Kind("qjl", "qjl_config.json", "qjl", Field("object", members=_QJL), ("qjl1_256",))
POLARQUANT = Kind(
    "polarquant",
    "polarquant_config.json",
    "polarquant",
    Field("object", members=_POLARQUANT),
    ("polar_q4",),
    "weights",
)
KINDS = (FUSED, TURBOKV, QJL, POLARQUANT)
# The two that describe a TurboQuant cache. Where a model has both, the first is used.
TURBOQUANT_KINDS = (FUSED, TURBOKV)


def _json_schema(kind: Kind) -> Json:
    schema = kind.fields.schema()
    schema["properties"]["method"]["const"] = kind.method
    schema["properties"]["kernel_manifest"] = MANIFEST.schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": kind.file, **schema}


SCHEMAS: dict[str, Callable[[], Json]] = {
    kind.file.removesuffix(".json"): partial(_json_schema, kind) for kind in KINDS
}
