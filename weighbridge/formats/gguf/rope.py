"""RoPE as a config states it and as a GGUF file does, through one description that both are compared in."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weighbridge.families.gguf import GgufEntry
from weighbridge.formats.gguf.keys import Keys, as_float32
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.dtypes import DENSE_FLOATS, Array
from weighbridge.ir.findings import UnsupportedError, damaged
from weighbridge.ir.tensor import InMemory, Tensor

CONFIG_KEYS = (
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "rope_local_base_freq",
    "partial_rotary_factor",
)
TENSORS = _DIVISORS, _SHORT, _LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_ORIGINAL, _LOCAL_BASE = "original_max_position_embeddings", "rope_local_base_freq"
_USUAL_BASE = 10000.0
# llama.cpp takes these from its command line, whatever the file says.
_YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
# llama.cpp's converter works the divisors out in float32.
_FLOAT32_ARITHMETIC = 1e-5


@dataclass(frozen=True)
class Rope:
    """`divisors` is Llama 3's kind: each frequency is divided by a number of its own, which `short` holds."""

    base: float
    # How many of a head's values are turned.
    width: int
    kind: str = "default"
    factor: float = 1.0
    original: int = 0
    attention: float = 1.0
    short: tuple[float, ...] = ()
    long: tuple[float, ...] = ()
    # The base in layers with a sliding window, where those are not scaled.
    local_base: float | None = None

    def acts_like(self, other: "Rope") -> bool:
        exact = [(r.base, r.width, r.kind, r.factor, r.original, r.local_base) for r in (self, other)]
        ours, theirs = ((r.attention, *r.short, *r.long) for r in (self, other))
        return (
            exact[0] == exact[1]
            and len(ours) == len(theirs)
            and bool(np.allclose(ours, theirs, rtol=_FLOAT32_ARITHMETIC, atol=0))
        )


def stated_rope(config: Json, entry: GgufEntry, head_dim: int, context: int) -> Rope:
    """In the spelling of transformers 4 or 5. A kind that GGUF has no keys for keeps a name that says why."""
    config = entry.defaults | {key: value for key, value in config.items() if value is not None}
    section = config.get("rope_scaling") or config.get("rope_parameters") or {}
    local: Json = {}
    if "full_attention" in section:
        section, local = section["full_attention"], section.get("sliding_attention") or {}
    values = config | {key: value for key, value in section.items() if value is not None}
    width = int(head_dim * values.get("partial_rotary_factor", 1))
    local_base = local.get("rope_theta", config[_LOCAL_BASE]) if _LOCAL_BASE in entry.defaults else None
    plain = Rope(as_float32(values["rope_theta"]), width, local_base=local_base and as_float32(local_base))
    kind = section.get("rope_type") or section.get("type") or "default"
    original = config.get(_ORIGINAL) or values.get(_ORIGINAL) or context
    factor = as_float32(values.get("factor", context / original))
    if local.get("rope_type", "default") != "default":
        return replace(plain, kind="scaling in layers with a sliding window")
    if kind == "default" or (kind == "linear" and factor == 1):
        return plain
    if kind == "linear":
        return replace(plain, kind=kind, factor=factor)
    if kind == "llama3":
        low, high = values["low_freq_factor"], values["high_freq_factor"]
        return _with_divisors(plain, _llama3_divisors(plain, factor, low, high, original))
    if kind == "yarn":
        usual = _YARN_BETAS | {"attention_factor": None, "mscale": None, "mscale_all_dim": None}
        usual |= {"truncate": True} if entry.yarn_truncates else {}
        if odd := [key for key, value in usual.items() if values.get(key, value) != value]:
            return replace(plain, kind=f"yarn with its own {odd[0]}")
        return replace(plain, kind=kind, factor=factor, original=original)
    if kind not in ("longrope", "su"):
        return replace(plain, kind=str(kind))
    short, long = (tuple(map(float, values[key])) for key in ("short_factor", "long_factor"))
    attention = values.get("attention_factor", _longrope_attention(factor, original))
    if short == long and attention == 1 and "divisors" in entry.ropes:
        return _with_divisors(plain, np.array(short))
    return replace(plain, kind="longrope", original=original, attention=attention, short=short, long=long)


def rope_objection(rope: Rope, entry: GgufEntry, head_dim: int) -> str | None:
    if rope.kind != "default" and rope.kind not in entry.ropes:
        return f"RoPE of the kind {'llama3' if rope.kind == 'divisors' else rope.kind!r}"
    return "RoPE on a part of each head" if rope.width != head_dim and "partial" not in entry.ropes else None


def rope_content(rope: Rope) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys under `ARCHITECTURE.`, and the tensors."""
    keys: dict[str, Any] = {"rope.freq_base": rope.base, "rope.dimension_count": rope.width}
    keys |= {"rope.freq_base_swa": rope.local_base} if rope.local_base else {}
    keys |= {"rope.scaling.original_context_length": rope.original} if rope.original else {}
    if rope.kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": rope.factor}
    if rope.kind == "longrope":
        keys["rope.scaling.attn_factor"] = float(rope.attention)
        return keys, {_LONG: InMemory("F32", rope.long), _SHORT: InMemory("F32", rope.short)}
    return keys, {_DIVISORS: InMemory("F32", rope.short)} if rope.short else {}


def stored_rope(
    keys: Keys, tensors: dict[str, Tensor], entry: GgufEntry, head_dim: int, context: int
) -> Rope:
    """What llama.cpp applies. It takes a factor without a type for linear scaling."""
    local_base = keys.number("rope.freq_base_swa", _USUAL_BASE) if _LOCAL_BASE in entry.defaults else None
    base, width = keys.number("rope.freq_base", _USUAL_BASE), keys.size("rope.dimension_count", head_dim)
    rope = Rope(base, width, local_base=local_base)
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0))
    original = keys.size("rope.scaling.original_context_length", context)
    keys.allow({f"rope.scaling.yarn_{key}": value for key, value in _YARN_BETAS.items()})
    keys.allow({"rope.freq_base_swa": base})
    keys.ignore("rope.scaling.finetuned")
    divisors = {name: _read_divisors(name, tensors[name], width) for name in TENSORS if name in tensors}
    if kind == "yarn" or (kind == "linear" and factor != 1):
        rope = replace(rope, kind=kind, factor=factor, original=original if kind == "yarn" else 0)
    elif kind not in ("none", "linear", "longrope"):
        rope = replace(rope, kind=kind[:40])
    attention = keys.number("rope.scaling.attn_factor", 1.0)
    if divisors and (rope.kind != "default" or divisors.keys() not in ({_DIVISORS}, {_SHORT, _LONG})):
        rope = replace(rope, kind=f"{rope.kind} with {' and '.join(divisors)}")
    elif _DIVISORS in divisors:
        rope = _with_divisors(rope, np.array(divisors[_DIVISORS]))
    elif divisors:
        short, long = divisors[_SHORT], divisors[_LONG]
        rope = replace(rope, kind="longrope", original=original, attention=attention, short=short, long=long)
    if attention != rope.attention:  # llama.cpp applies it with every kind
        rope = replace(rope, kind=f"{rope.kind} with rope.scaling.attn_factor")
    if objection := rope_objection(rope, entry, head_dim):
        raise UnsupportedError(f"{keys.file}: {objection} is not supported for {entry.architecture}")
    return rope


def rope_settings(rope: Rope, entry: GgufEntry, head_dim: int, context: int) -> Json:
    """As transformers 5 spells it."""
    section: Json = {"rope_type": rope.kind, "rope_theta": rope.base}
    section |= {"partial_rotary_factor": rope.width / head_dim} if rope.width != head_dim else {}
    section |= {"factor": rope.factor} if rope.kind in ("linear", "yarn") else {}
    section |= {_ORIGINAL: rope.original} if rope.original else {}
    if rope.kind == "yarn" and not entry.yarn_truncates:
        section |= _YARN_BETAS | {"truncate": False}
    if rope.kind == "divisors":
        section |= _as_llama3(rope) or _as_longrope(replace(rope, long=rope.short, original=context), context)
    if rope.kind == "longrope":
        section |= _as_longrope(rope, context)
    if rope.local_base:
        local = {"rope_type": "default", "rope_theta": rope.local_base}
        section = {"full_attention": section, "sliding_attention": local}
    on_top = {_ORIGINAL: rope.original} if rope.original and _ORIGINAL in entry.defaults else {}
    return {"rope_parameters": section} | on_top


def _read_divisors(name: str, tensor: Tensor, width: int) -> tuple[float, ...]:
    if tensor.dtype not in DENSE_FLOATS or tensor.shape != (width // 2,):
        message, expected = "RoPE needs one divisor for each frequency", f"F32 [{width // 2}]"
        raise damaged(
            "tensor-shape", message, file=tensor.file, tensor=name, expected=expected, found=tensor.describe()
        )
    values = tensor.read_floats()
    if not (np.isfinite(values) & (values > 0)).all():
        message = "a divisor of RoPE's frequencies is zero, negative or not finite"
        raise damaged("value-not-finite", message, file=tensor.file, tensor=name, fix="Convert it again.")
    return tuple(map(as_float32, values))


def _with_divisors(plain: Rope, divisors: Array) -> Rope:
    return plain if (divisors == 1).all() else replace(plain, kind="divisors", short=tuple(divisors.tolist()))


def _wavelengths(rope: Rope) -> Array:
    return np.asarray(2 * math.pi * rope.base ** (np.arange(rope.width // 2) * 2 / rope.width))


def _llama3_divisors(rope: Rope, factor: float, low: float, high: float, original: int) -> Array:
    turns = original / _wavelengths(rope)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low).astype(float)
    return np.asarray(1 / (kept + (1 - kept) / factor))


def _as_llama3(rope: Rope) -> Json | None:
    """The divisors do not fix all four parameters, so those of every published model are tried."""
    factor, low, high = as_float32(max(rope.short)), 1.0, 4.0
    for original in (8192, *(1 << bits for bits in range(3, 21))):
        if rope.acts_like(replace(rope, short=tuple(_llama3_divisors(rope, factor, low, high, original)))):
            found = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high, _ORIGINAL: original}
            return {"rope_type": "llama3"} | found
    return None


def _as_longrope(rope: Rope, context: int) -> Json:
    """With equal lists, this kind can state any divisors."""
    section: Json = {"rope_type": "longrope", _ORIGINAL: rope.original}
    section |= {"short_factor": list(rope.short), "long_factor": list(rope.long)}
    usual = _longrope_attention(context / rope.original, rope.original)
    is_usual = math.isclose(rope.attention, usual, rel_tol=_FLOAT32_ARITHMETIC)
    return section if is_usual else section | {"attention_factor": rope.attention}


def _longrope_attention(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 and original > 1 else 1.0
