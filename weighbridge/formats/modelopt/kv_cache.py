"""ModelOpt's KV-cache settings, and the scales that it keeps on the key and value projections."""

from weighbridge.families import Role, family_of
from weighbridge.formats.common.reading import FLOATS, Reader
from weighbridge.formats.common.settings import Settings
from weighbridge.formats.modelopt.algorithms import MIXED, unsupported
from weighbridge.ir.checkpoint import Json, KVCache
from weighbridge.ir.scheme import FP8_STATIC, NVFP4_ACTIVATIONS
from weighbridge.ir.tensor import Tensor, cast, constant

# In `KVCache.native`: the settings of any cache that is not FP8 throughout.
_NATIVE = "modelopt"
_KIND, _LAYERS = "kv_cache_quant_algo", "kv_cache_quantized_layers"
# The scheme of a kind is that of its coarsest part.
_SCHEMES = {"FP8": FP8_STATIC, "NVFP4": NVFP4_ACTIVATIONS, "FP8_K_NVFP4_V": NVFP4_ACTIVATIONS}
_PARTS = ("k_scale", "v_scale")


def read_kv_cache(reader: Reader, sections: list[Settings]) -> KVCache | None:
    settings = next((section for section in sections if _kind(section)), None)
    if settings is None:
        return None
    kind, listed = _kind(settings), settings.section(_LAYERS)
    layers = {name: listed.section(name).text("quant_algo").upper() for name in listed.values}
    kinds = set(layers.values()) if kind == MIXED and layers else {kind}
    if others := kinds - _SCHEMES.keys():
        raise unsupported(settings, f"KV cache of {min(others)[:80]}", ", ".join(_SCHEMES))
    tensors = _take_scales(reader)
    tensors |= _implied_scales(reader, tensors)
    if kinds == {"FP8"}:
        return KVCache(FP8_STATIC, tensors)
    native: Json = {_KIND: kind}
    if kind == MIXED:
        native |= {_LAYERS: {name: {"quant_algo": own} for name, own in layers.items()}}
    return KVCache(NVFP4_ACTIVATIONS, tensors, {_NATIVE: native})


def holds_cache(cache: KVCache) -> bool:
    only_scales = all(name.endswith(_PARTS) and scale.size == 1 for name, scale in cache.tensors.items())
    return only_scales and (cache.native.keys() == {_NATIVE} if cache.native else cache.scheme == FP8_STATIC)


def cache_tensors(cache: KVCache) -> dict[str, Tensor]:
    tensors = {}
    for name, scale in cache.tensors.items():
        attention, _, part = name.rpartition(".")
        tensors[f"{attention}.{part[0]}_proj.{part}"] = cast(scale, "F32").reshape()
    return tensors


def cache_settings(cache: KVCache | None) -> tuple[Json, Json]:
    """For `config.json`, and for the companion file."""
    if cache is None:
        return {}, {_KIND: None}
    if not cache.native:
        return {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}, {_KIND: "FP8"}
    own = cache.native[_NATIVE]
    if _LAYERS in own:
        own = own | {"kv_cache_schema_version": 1}
    return {"kv_cache_scheme": "NVFP4"} if own[_KIND] == "NVFP4" else own, own


def _kind(settings: Settings) -> str:
    if isinstance(settings.values.get("kv_cache_scheme"), dict):
        cache = settings.section("kv_cache_scheme")
        return f"{cache.text('type')}{cache.integer('num_bits')}".replace("float", "fp").upper()
    kind = settings.text("kv_cache_scheme", "") or settings.text(_KIND, "none")
    return "" if kind == "none" else kind.upper()


def _take_scales(reader: Reader) -> dict[str, Tensor]:
    tensors = {}
    for name in reader.modules:
        parent, _, leaf = name.rpartition(".")
        for part in sorted(reader.modules[name].keys() & _PARTS):
            with reader.source.surviving_damage():
                attention = parent if leaf.endswith("_proj") else name
                tensors[f"{attention}.{part}"] = reader.module(name).take(part, FLOATS, (1,))
    return tensors


def _implied_scales(reader: Reader, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """A cache that is only cast has no scales, and loaders take 1. Half a pair is left to the audit."""
    family = family_of(reader.source.config)
    implied: dict[str, Tensor] = {}
    for module in reader.modules:
        attention, _, leaf = module.rpartition(".")
        if leaf in ("k_proj", "qkv_proj") and family.role(module) is Role.ATTENTION:
            names = [f"{attention}.{part}" for part in _PARTS]
            if stored.keys().isdisjoint(names):
                implied |= dict.fromkeys(names, constant("F32", (1,), 1))
    for name in implied:
        message = "the config quantizes the KV cache, and this scale is not stored, so it is 1"
        reader.note("tensor-missing", "warning", message, name, "Harmless if the cache is only cast.")
    return implied
