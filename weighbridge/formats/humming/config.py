"""Humming's `quantization_config`: one set of keys, and per-module overrides of it."""

import re
from collections import defaultdict
from dataclasses import dataclass

from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.naming import fold, served_names, unquantized_linears
from weighbridge.formats.common.settings import Settings
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import WHOLE, Activations, Element, GlobalKind, Scheme, ZeroKind, integer
from weighbridge.storage import limits

SCALE_DTYPES = {
    "float8e4m3": "F8_E4M3",
    "float8e8m0": "F8_E8M0",
    "float8e5m2": "F8_E5M2",
    "float8e5m3": "F8_E5M3",
}
_SCALE_DTYPE_NAMES = {dtype: name for name, dtype in SCALE_DTYPES.items()}
_WIDE_FLOATS = ("", "float16", "half", "bfloat16", "float32")
_WEIGHT_DTYPE_KEYS = ("b_dtype", "weight_dtype", "dtype")
_INPUT_KEYS = ("a_dtype", "input_dtype", "dtype", "input_scale_group_size")
_IGNORE_KEYS = ("ignored_layers", "ignore", "modules_to_not_convert")
_MODES = ("", "none", "static_tensor", "dynamic_token", "dynamic_group", "static_tensor_dynamic_group")


@dataclass(frozen=True, slots=True)
class LayerSettings:
    element: Element
    cell_rows: int
    cell_columns: int
    # None: the model's dtype, or float32 for tensor and block scales.
    scale_dtype: str | None
    zero: ZeroKind | None
    second_scale: GlobalKind | None
    hadamard_size: int
    activations: Activations | None


class Config:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        rules = settings.section("dynamic")
        self._overrides, overriding, skipping = [], [], []
        # GSQ's converter marks overrides with `-:`, which Humming has since come to read as a skip.
        self.has_legacy_rules = False
        for key in rules.values:
            override, pattern = rules.section(key), re.sub(r"^[+-]:", "", key)
            if key.startswith("-:") and not any(map(override.has, _WEIGHT_DTYPE_KEYS)):
                skipping.append(pattern)
            else:
                self.has_legacy_rules |= key.startswith("-:")
                self._overrides.append(override)
                overriding.append(pattern)
        ignored = settings.names(next(filter(settings.has, _IGNORE_KEYS), "ignore"))
        self._fragments = [entry for entry in ignored if not entry.startswith("re:")]
        skipping += [entry[3:] for entry in ignored if entry.startswith("re:")]
        self._overriding, self._skipping = (
            Patterns(overriding, settings.file),
            Patterns(skipping, settings.file),
        )
        self._parsed: dict[int | None, LayerSettings] = {}

    @property
    def has_short_keys(self) -> bool:
        """Whether weights are described by keys that current Humming also applies to activations."""
        sections = (self._settings, *self._overrides)
        names_inputs = any(section.has(key) for section in sections for key in _INPUT_KEYS)
        return any(
            _names_weights_by_short_key(section) or (section.values.get("group_size") and not names_inputs)
            for section in sections
        )

    def skips(self, module: str) -> bool:
        return any(fragment in module for fragment in self._fragments) or self._skipping.match(module)

    def layer(self, *names: str) -> LayerSettings:
        """The settings for a module, under the first of its names that a rule matches."""
        matches = map(self._overriding.first, dict.fromkeys(names))
        index = next((index for index in matches if index is not None), None)
        if index not in self._parsed:
            top, override = self._settings, None if index is None else self._overrides[index]
            merged = (
                top
                if override is None
                else Settings({**top.values, **override.values}, top.file, override.where)
            )
            self._parsed[index] = _parse_layer(merged)
        return self._parsed[index]


def write_config(checkpoint: Checkpoint) -> Json:
    """The commonest scheme at the top, and the others as overrides that repeat every key."""
    with_activations = any(weight.scheme.activations for weight in checkpoint.weights.values())
    by_scheme: dict[Scheme, list[str]] = defaultdict(list)
    for module, weight in checkpoint.weights.items():
        by_scheme[weight.scheme].append(module)
    ranked = sorted(by_scheme, key=lambda scheme: -len(by_scheme[scheme]))
    served = {scheme: served_names(checkpoint, modules) for scheme, modules in by_scheme.items()}
    quantized = set().union(*served.values())
    ignored = served_names(checkpoint, unquantized_linears(checkpoint)) - quantized
    config = {"quant_method": "humming", **_layer_config(ranked[0], with_activations)}
    config["ignore"] = [f"re:{pattern}" for pattern in fold(ignored, quantized)]
    rules = {
        f"+:{pattern}": _layer_config(scheme, with_activations)
        for scheme in ranked[1:]
        for pattern in fold(served[scheme], (quantized | ignored) - served[scheme])
    }
    return config | {"dynamic": rules} if rules else config


def _layer_config(scheme: Scheme, with_activations: bool) -> Json:
    # Never `dtype`, `group_size` or `scale_dtype`: Humming would apply those to the activations too.
    config: Json = {
        "weight_dtype": _element_name(scheme.element, "uint"),
        "weight_scale_group_size": scheme.cell_columns,
        "weight_scale_group_size_n": scheme.cell_rows if scheme.granularity == "block" else 0,
        "weight_scale_type": scheme.granularity,
        "weight_scale_dtype": _SCALE_DTYPE_NAMES.get(scheme.scale_dtype),
        "weight_scale_2_type": {None: "none", "tensor": "tensor", "row": "channel"}[scheme.global_scale],
        "has_zero_point": scheme.zero is not None,
        "is_fp_zero_point": scheme.zero == "float",
        "hadamard_block_size": scheme.input_transform.size if scheme.input_transform else 0,
    }
    if with_activations:
        inputs = scheme.activations
        config["input_dtype"] = inputs and _element_name(inputs.element, "int")
        config["input_scale_group_size"] = inputs.group_size if inputs else 0
        config["input_quant_mode"] = (
            inputs and f"{'static' if inputs.static else 'dynamic'}_{inputs.granularity}"
        )
    return config


def _element_name(element: Element, integer_prefix: str) -> str:
    if element.kind == "int":
        return f"{integer_prefix}{element.bits}"
    return f"float{element.bits}e{element.exponent_bits}m{element.mantissa_bits}"


def _first(settings: Settings, *keys: str) -> str:
    return next((key for key in keys if key in settings.values), keys[0])


def _names_weights_by_short_key(settings: Settings) -> bool:
    return settings.has("dtype") and not (settings.has("b_dtype") or settings.has("weight_dtype"))


def _parse_element(settings: Settings, key: str) -> Element:
    name = settings.text(key)
    if match := re.fullmatch(r"u?int([1-8])", name):
        return integer(int(match[1]))
    match = re.fullmatch(r"float([2-8])_?e([0-5])m([0-7])(?:fn)?", name)
    if match is None or int(match[1]) != 1 + int(match[2]) + int(match[3]):
        raise UnsupportedError(
            f"{settings.file}: {settings.where}.{key}: the dtype {name[:40]!r} is not supported"
        )
    return Element("float", int(match[1]), int(match[2]))


def _parse_scale_dtype(settings: Settings, key: str) -> str | None:
    return SCALE_DTYPES.get(settings.text(key, "", (*SCALE_DTYPES, *_WIDE_FLOATS)))


def _parse_layer(settings: Settings) -> LayerSettings:
    width = settings.integer(_first(settings, "weight_scale_group_size", "group_size"), 0)
    height = settings.integer(_first(settings, "weight_scale_group_size_n", "group_size_n"), 0)
    implied = "block" if height > 1 else "group" if width else "channel"
    kinds = ("group", "channel", "block", "tensor", "group_tensor")
    kind = settings.text(_first(settings, "weight_scale_type", "scale_type"), implied, kinds)
    second = settings.text(
        _first(settings, "weight_scale_2_type", "scale_2_type"), "none", ("none", "tensor", "channel")
    )
    if kind == "block" and not height:
        raise settings.invalid(f"{settings.where} has block scales but no weight_scale_group_size_n")
    hadamard_size = settings.integer("hadamard_block_size", 0, most=limits.TRANSFORM_SIZE)
    if hadamard_size & (hadamard_size - 1):
        raise settings.invalid(f"{settings.where}.hadamard_block_size must be a power of two", hadamard_size)
    zero: ZeroKind = "float" if settings.flag("is_fp_zero_point", False) else "int"
    second_scale: GlobalKind = "row" if second == "channel" else "tensor"
    return LayerSettings(
        _parse_element(settings, next(filter(settings.has, _WEIGHT_DTYPE_KEYS), "weight_dtype")),
        *{"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "block": (height, width)}.get(kind, (1, width)),
        scale_dtype=_parse_scale_dtype(
            settings, _first(settings, "bs_dtype", "weight_scale_dtype", "scale_dtype")
        ),
        zero=zero if settings.flag("has_zero_point", False) else None,
        second_scale=second_scale if second != "none" or kind == "group_tensor" else None,
        hadamard_size=hadamard_size,
        activations=_parse_activations(settings),
    )


def _parse_activations(settings: Settings) -> Activations | None:
    def key(*names: str) -> str:
        # Short keys that describe the weights were never meant for the activations.
        return _first(settings, *(names[:-1] if _names_weights_by_short_key(settings) else names))

    dtype_key = key("a_dtype", "input_dtype", "dtype")
    mode = settings.text(_first(settings, "input_quant_mode", "quant_mode", "quantization_mode"), "")
    if settings.text(dtype_key, "") in _WIDE_FLOATS or mode == "none":
        return None
    if mode not in _MODES:
        raise UnsupportedError(f"{settings.file}: the activation mode {mode[:40]!r} is not supported")
    element = _parse_element(settings, dtype_key)
    group_size = settings.integer(key("input_scale_group_size", "group_size"), 0)
    static = mode.startswith("static")
    if mode.endswith("group") or (not mode and group_size):
        scale_dtype = _parse_scale_dtype(settings, key("input_scale_dtype", "scale_dtype"))
        return Activations(element, "group", group_size, static, scale_dtype=scale_dtype)
    return Activations(element, "tensor" if static else "token", static=static)
