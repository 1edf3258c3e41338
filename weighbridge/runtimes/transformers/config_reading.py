"""compressed-tensors configs that we read rightly and transformers does not, mostly without an error.

The loader prepares each module from the config alone, and then casts whatever it finds to fit.
"""

from collections.abc import Iterator
from typing import Any

from weighbridge.formats.compressed_tensors.arguments import storage_format
from weighbridge.formats.compressed_tensors.config import Config, parse_config
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored, Use

_METHOD = "compressed-tensors"
# The library decodes these three alike.
_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized")


def misreadings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    coded = {use: modules for use, modules in stored.uses.items() if _holds_codes(stored, modules[0])}
    settings = stored.settings
    if settings is None or not coded or settings.where.endswith("compression_config"):
        return
    if (method := settings.values.get("quant_method")) != _METHOD:
        message = "transformers does not know this quant_method, and does not apply the scales"
        yield _misread(stored, message, _METHOD, method, Effect.MISREAD if method else Effect.REJECTED)
        return
    config = parse_config(settings, stored.family)
    values = config.settings.values
    if values.get("dequantize") or values.get("run_compressed") is False:
        if len({use.scheme for use in coded if not use.is_expert}) > 1:
            message = "this config has transformers decode every Linear by its first config group"
            yield _misread(stored, message, "no `dequantize` or `run_compressed`", "one of them")
    elif (status := values.get("quantization_status")) != "compressed":
        message = "transformers decodes stored codes only if quantization_status says that they are codes"
        yield _misread(stored, message, "compressed", status)
    for use, modules in coded.items():
        yield from (each.at(modules) for each in _group_misreadings(stored, config, use, modules[0]))


def _group_misreadings(stored: Stored, config: Config, use: Use, module: str) -> Iterator[Problem]:
    entry = config.targets.entry(module)
    if entry is None:
        if not use.is_expert:
            message = "no target names this Linear, so transformers does not apply its scales"
            yield _misread(stored, message, "Linear", ", ".join(config.targets.classes))
        return
    groups = config.settings.section("config_groups").values.values()
    group: dict[str, Any] = next(
        (
            each
            for each in reversed(list(groups))
            if isinstance(each, dict) and entry in (each.get("targets") or ())
        ),
        {},
    )
    is_packed = f"{module}.weight_packed" in stored.source.tensors
    label = group.get("format") or storage_format(use.scheme)
    if label not in (fitting := _fitting_labels(use, is_packed)):
        message = "transformers decodes this layer by a format that is not the one it is stored in"
        yield _misread(stored, message, fitting[0], label)
    if isinstance(group.get("targets"), str):
        yield _misread(stored, "the library needs targets as a list", "a list", "text", Effect.REJECTED)
    if use.scheme.activations and use.scheme.activations.granularity == "channel":
        yield limit("the library has no activation scales by channel")
    strategy = (group.get("weights") or {}).get("strategy")
    if group and use.scheme.global_scale and strategy != "tensor_group":
        message = "transformers applies a global scale only under the strategy tensor_group"
        yield _misread(stored, message, "tensor_group", strategy)


def _fitting_labels(use: Use, is_packed: bool) -> tuple[str, ...]:
    own = storage_format(use.scheme)
    if use.scheme.element.kind == "int":
        return ("pack-quantized",) if is_packed else _UNPACKED
    return _UNPACKED if own in _UNPACKED or not (is_packed or use.scheme.is_microscaled) else (own,)


def _holds_codes(stored: Stored, module: str) -> bool:
    weight = stored.source.tensors.get(f"{module}.weight")
    return weight is None or weight.dtype not in DENSE_FLOATS


def _misread(
    stored: Stored, message: str, expected: str, found: object, effect: Effect = Effect.MISREAD
) -> Problem:
    file, shown, fix = stored.source.config_file, str(found or "none"), rewrite_as(stored.format)
    return Problem(
        effect, Finding("config-misread-by-loader", "warning", message, file, None, expected, shown, fix)
    )
