"""The shape of a model's attention, from its config and from its tensors' headers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from weighbridge.formats.common.settings import Settings
from weighbridge.formats.turboquant.json_schemas import FUSED, MOST_LAYERS
from weighbridge.formats.turboquant.sidecar import Sidecar
from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.findings import Finding, UnsupportedError
from weighbridge.ir.name_order import natural_key

Shapes = dict[str, tuple[int, ...]]

STALE = "The sidecar was written for another model. `weighbridge convert SRC DST --to turboquant` renews it."

_SIZE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
# What transformers' config classes supply for an absent key. Multimodal configs rely on this heavily.
CLASS_DEFAULTS: dict[str, Json] = {
    model_type: dict(zip(_SIZE_KEYS, sizes, strict=False)) | {"rope_theta": True} | extras
    for model_type, sizes, extras in (
        ("llama", (4096, 32, 32), {}),
        ("mistral", (4096, 32, 32, 8), {"sliding_window": 4096}),
        ("mixtral", (4096, 32, 32, 8), {}),
        ("qwen2", (4096, 32, 32, 32), {"use_sliding_window": False, "sliding_window": 4096}),
        ("qwen2_moe", (2048, 24, 16, 16), {"use_sliding_window": False, "sliding_window": 4096}),
        ("qwen3", (4096, 32, 32, 32, 128), {"use_sliding_window": False, "sliding_window": 4096}),
        ("qwen3_moe", (2048, 24, 32, 4), {"use_sliding_window": False, "sliding_window": 4096}),
        ("qwen3_next", (2048, 48, 16, 2, 256), {"full_attention_interval": 4}),
        ("qwen3_5_text", (4096, 32, 16, 4, 256), {"full_attention_interval": 4}),
        ("qwen3_5_moe_text", (2048, 40, 16, 2, 256), {"full_attention_interval": 4}),
        ("gemma", (3072, 28, 16, 16, 256), {}),
        ("gemma2", (2304, 26, 8, 4, 256), {"sliding_window": 4096, "attn_logit_softcapping": 50.0}),
        ("gemma3_text", (2304, 26, 8, 4, 256), {"sliding_window": 4096}),
        ("gemma4_text", (2304, 30, 8, 4, 256), {"sliding_window": 512}),
    )
}
_TEXT_TYPES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "llava": "llama", "mistral3": "mistral"}
_OLDER_NAMES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
}
# Without tensors, only the model type tells that the projections are fused, or go by other names.
_OTHER_PROJECTIONS = (
    *("phi3", "phi", "gpt2", "gpt_neox", "gpt_bigcode", "falcon", "bloom", "mpt", "codegen"),
    *("persimmon", "jetmoe"),
)
# These compute a gate in the second half of `q_proj`.
_GATED_QUERIES = ("qwen3_next", "qwen3_5", "qwen4")
# fused-turboquant passes over a module whose name has one of these.
_PASSED_OVER = (
    *("encoder_attn", "crossattention", "cross_attn", "img_attn"),
    *("visual", "vision_model", "vision_tower", "image_encoder", "vit"),
)
_ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "attention")


@dataclass(frozen=True)
class Geometry:
    """The text decoder. `settings` is its config, with the class's defaults filled in."""

    settings: Settings
    model_type: str
    architectures: tuple[str, ...]
    multimodal: bool
    layers: int
    attention_layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    # The shapes of each module that has separate projections, by their names. None: there are no tensors.
    modules: dict[str, Shapes] | None

    @property
    def is_latent(self) -> bool:
        return self.settings.has("kv_lora_rank")

    @property
    def is_hybrid(self) -> bool:
        """Whether a recurrent state takes the place of attention in some layers, or lies beside it."""
        has_mamba = any(key.startswith("mamba_") for key in self.settings.values)
        return self.attention_layers > 0 and (self.attention_layers < self.layers or has_mamba)

    @property
    def has_gated_queries(self) -> bool:
        return self.model_type.startswith(_GATED_QUERIES)

    @property
    def head_dim_varies(self) -> bool:
        """From layer to layer, or between keys and values."""
        keys = ("global_head_dim", "swa_head_dim", *(() if self.is_latent else ("v_head_dim",)))
        sizes = [*self._overrides("head_dim"), *map(self.settings.values.get, keys)]
        return any(size not in (None, self.head_dim) for size in sizes)

    @property
    def head_counts_vary(self) -> bool:
        listed = self.settings.values.get("num_attention_heads_per_layer")
        queries = [*self._overrides("num_attention_heads"), *(listed if isinstance(listed, list) else ())]
        return any(count not in (None, self.query_heads) for count in queries) or any(
            count not in (None, self.kv_heads) for count in self._overrides("num_key_value_heads")
        )

    def _overrides(self, key: str) -> list[object]:
        overrides = self.settings.values.get("per_layer_config")
        sections = overrides.values() if isinstance(overrides, dict) else ()
        return [section.get(key) for section in sections if isinstance(section, dict)]

    @property
    def eligible_layers(self) -> int:
        """How many attention modules fused-turboquant would patch."""
        if self.modules is not None:
            return len(self.modules)
        return 0 if self.is_latent or self.model_type in _OTHER_PROJECTIONS else self.attention_layers

    def mismatches(self, sidecar: Sidecar, **further: int) -> Iterator[Finding]:
        """Where the sizes that a sidecar states, and any `further` fields of it, are not this model's."""
        expected = {"head_dim": self.head_dim, "num_hidden_layers": self.layers}
        if sidecar.kind is FUSED:
            expected |= {"n_q_heads": self.query_heads, "n_kv_heads": self.kv_heads}
        for key, value in (expected | further).items():
            if sidecar.document[key] != value:
                message, found = "the sidecar does not match the model's config", str(sidecar.document[key])
                yield Finding(
                    "sidecar-geometry", "error", message, sidecar.file, key, str(value), found, STALE
                )

    def projection_findings(self) -> Iterator[Finding]:
        """Where the tensors contradict the head counts and the head size."""
        if self.head_dim_varies or self.head_counts_vary or self.is_latent:
            return
        queries, keys = self.query_heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q_proj": queries * (1 + self.has_gated_queries), "k_proj": keys, "v_proj": keys}
        widths |= {"o_proj": queries, "out_proj": queries}
        for module, shapes in (self.modules or {}).items():
            # Linear attention may use the same names for heads of its own.
            if "linear_attn" in module:
                continue
            for part in sorted(shapes.keys() & widths.keys()):
                axis = int(part.startswith("o"))
                if len(shapes[part]) != 2 or shapes[part][axis] != widths[part]:
                    yield Finding(
                        "attention-shape",
                        "error",
                        "the projection does not fit the config's head count and head size",
                        tensor=f"{module}.{part}.weight",
                        expected=f"{widths[part]} {('rows', 'columns')[axis]}",
                        found=str(list(shapes[part])),
                        fix="The config and the weights come from different models: fetch both again.",
                    )


def weight_shapes(checkpoint: Checkpoint) -> Shapes:
    """Each module's weight shape, whether it is dense or quantized."""
    dense = {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in checkpoint.tensors.items()
        if name.endswith(".weight")
    }
    return dense | {name: weight.shape for name, weight in checkpoint.weights.items()}


def read_geometry(
    config: Json, file: str, shapes: Shapes | None = None, head_dim: int | None = None
) -> Geometry:
    """Raises UnsupportedError for a config that does not give the sizes, since they cannot be guessed.

    `head_dim` is the user's word, which counts where the config has none.
    """
    section = text_config(config)
    outer_type = str(config.get("model_type") or "")
    model_type = str(section.get("model_type") or _TEXT_TYPES.get(outer_type, outer_type))
    older = {key: section[name] for key, names in _OLDER_NAMES.items() for name in names if name in section}
    values = CLASS_DEFAULTS.get(model_type, {}) | older | section
    if head_dim and not values.get("head_dim"):
        values["head_dim"] = head_dim
    settings = Settings(values, file, "config" if section is config else "text_config")
    needed = (
        "num_hidden_layers",
        "num_attention_heads",
        "head_dim" if values.get("head_dim") else "hidden_size",
    )
    if missing := [key for key in needed if not settings.has(key)]:
        raise UnsupportedError(f"{file} does not give {' or '.join(missing)}")
    layers = settings.integer("num_hidden_layers", least=1, most=MOST_LAYERS)
    heads = settings.integer("num_attention_heads", least=1)
    shared = values.get("multi_query") and not values.get("new_decoder_architecture")
    return Geometry(
        settings,
        model_type,
        tuple(Settings(config, file, "config").names("architectures")),
        multimodal=section is not config or "vision_config" in config,
        layers=layers,
        attention_layers=_count_attention_layers(settings, layers),
        query_heads=heads,
        kv_heads=settings.integer("num_key_value_heads", 1 if shared else heads, least=1),
        head_dim=settings.integer("head_dim", 0) or settings.integer("hidden_size", least=heads) // heads,
        modules=_attention_modules(shapes, layers) if shapes else None,
    )


def _count_attention_layers(settings: Settings, layers: int) -> int:
    if types := settings.names("layer_types") or settings.names("layers_block_type"):
        return sum(kind in _ATTENTION_TYPES for kind in types[:layers])
    for key in ("full_attn_idxs", "attn_layer_indices"):
        if isinstance(indices := settings.values.get(key), list):
            return len(indices)
    if settings.has("hybrid_override_pattern"):
        return settings.text("hybrid_override_pattern").count("*")
    if settings.has("attn_layer_period"):
        period = settings.integer("attn_layer_period", least=1)
        return len(range(settings.integer("attn_layer_offset", 0), layers, period))
    return layers // settings.integer("full_attention_interval", 1, least=1)


def _attention_modules(shapes: Shapes, layers: int) -> dict[str, Shapes]:
    modules: dict[str, Shapes] = defaultdict(dict)
    for name, shape in shapes.items():
        parent, _, part = name.rpartition(".")
        modules[parent][part] = shape
    eligible = [
        name
        for name, parts in modules.items()
        if parts.keys() >= {"q_proj", "k_proj", "v_proj"}
        and parts.keys() & {"o_proj", "out_proj"}
        and not any(word in name.lower() for word in _PASSED_OVER)
        and _is_in_decoder(name, layers)
    ]
    return {name: modules[name] for name in sorted(eligible, key=natural_key)}


def _is_in_decoder(module: str, layers: int) -> bool:
    """Draft layers for speculative decoding are in the files, but not in the loaded model."""
    parts = module.split(".")
    index = next((int(part) for part in parts if part.isdecimal() and len(part) < 10), 0)
    return index < layers and not any(part.startswith(("mtp", "audio")) for part in parts)
