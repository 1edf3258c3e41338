"""What each loader can load: formats, schemes and shapes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from weighbridge.families import family_of
from weighbridge.formats.adapter import Site, Target
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.settings import find_quantization
from weighbridge.formats.compressed_tensors.loaders import loader_warnings
from weighbridge.formats.gptq.config import Config as GptqConfig
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.weight import Packing, Weight
from weighbridge.storage.source import Source
from weighbridge.verifiers.audit import vllm
from weighbridge.verifiers.audit.loaders import SERVERS, for_loaders

_CT = "compressed-tensors"
_SERVED = ("dense", _CT, "gptq", "awq", "modelopt", "humming")
_FORMATS = {
    "transformers": ("dense", _CT, "gptq", "awq", "fp-quant"),
    "vllm": _SERVED,
    "sglang": _SERVED,
    "humming": ("humming", _CT, "gptq", "awq", "modelopt"),
}
_REWRITE = "Rewrite it with `weighbridge convert SRC DST --to compressed-tensors`."
_REQUANTIZE = "Convert it with a --scheme that the loader runs, or with --to dense."

# A warning, and the loaders to which it is fatal.
Demand = tuple[Finding, tuple[str, ...]]


def check_needs(source: Source, checkpoint: Checkpoint, runtime: str | None) -> Iterator[Finding]:
    """Silent misreadings are always reported; what a loader refuses aloud, only when it is the chosen one."""
    family = family_of(checkpoint.config)
    if runtime is not None and checkpoint.format not in _FORMATS[runtime]:
        target = "humming" if runtime == "humming" else _CT
        fix = f"Convert it: `weighbridge convert SRC DST --to {target}`."
        expected, found = ", ".join(_FORMATS[runtime]), checkpoint.format
        message = "the loader does not read this format"
        finding = Finding("format-unsupported", "warning", message, None, None, expected, found, fix)
        yield for_loaders(finding, (runtime,), runtime)
        runtime = None
    if checkpoint.format not in _SERVED:
        return
    for finding, affected in _humming_config_demands(source, checkpoint):
        yield for_loaders(finding, affected, runtime)
    limit = cache(_limit)
    dtype = checkpoint.dtype
    for module, weight in checkpoint.weights.items():
        for finding, affected in _weight_demands(checkpoint.format, weight, source.headers_only):
            yield for_loaders(finding, affected, runtime)
        if runtime is None:
            continue
        site = Site(
            *weight.shape,
            Target(dtype),
            family.fused_name(module) is not None,
            family.expert_bank(module) is not None,
        )
        if reason := limit(
            runtime, checkpoint.format, weight.scheme, weight.codes.packing, site, family.is_embedding(module)
        ):
            finding = Finding(
                "loader-limit", "warning", reason, None, module, None, str(weight.scheme), _REQUANTIZE
            )
            yield for_loaders(finding, (runtime,), runtime)
    for finding in vllm.config_limits(source, checkpoint) if runtime == "vllm" else ():
        yield for_loaders(finding, ("vllm",), runtime)
    if (checkpoint.format, runtime) == ("gptq", "transformers"):
        yield from _dynamic_rules(source, checkpoint)
    if checkpoint.format == _CT:
        yield from _known_to_the_writer(checkpoint, runtime)


def _dynamic_rules(source: Source, checkpoint: Checkpoint) -> Iterator[Finding]:
    family = family_of(checkpoint.config)
    config = GptqConfig(replace(source, notes=[]))
    kinds = {(layer.bits, layer.cell_columns) for layer in map(config.layer, checkpoint.weights)}
    if len(kinds) > 1 or any(map(config.skips, filter(family.is_block_linear, dense_matrices(checkpoint)))):
        message = "the layers differ in their schemes, and transformers' GPTQConfig drops the `dynamic` rules"
        finding = Finding("loader-limit", "warning", message, fix="Load the model with GPTQModel or vLLM.")
        yield for_loaders(finding, ("transformers",), "transformers")


def _known_to_the_writer(checkpoint: Checkpoint, runtime: str | None) -> Iterator[Finding]:
    """What `convert` warns of as it writes compressed-tensors. Each message begins with its loader."""
    for finding in loader_warnings(checkpoint, Target(checkpoint.dtype)):
        loader = finding.message.partition(" ")[0].lower()
        if (loader, finding.code) == ("transformers", "transform-ignored-by-loader"):
            continue  # reported with the other loaders that skip transforms
        if loader == runtime or "without an error" in finding.message or finding.code != "loader-limit":
            yield for_loaders(finding, (loader,), runtime)


def _humming_config_demands(source: Source, checkpoint: Checkpoint) -> Iterator[Demand]:
    settings = find_quantization(source.config, source.config_file)
    if settings is None or checkpoint.format != "humming":
        return
    values, file = settings.values, settings.file
    fix = "Rewrite it with `weighbridge convert SRC DST --to humming`."
    if values.get("config_groups") and values.get("dynamic"):
        message = "config_groups takes the place of the top level, so the `dynamic` rules are lost"
        yield Finding("humming-config-misread", "warning", message, file, fix=fix), ("sglang",)
    if values.get("group_size") and not values.get("dtype") and "input_scale_group_size" not in values:
        message = "the short key group_size also applies to the activations, and fails an assertion"
        yield Finding("humming-config-misread", "warning", message, file, fix=fix), (*SERVERS, "humming")
    if checkpoint.dtype == "F16" and not source.config.get("torch_dtype"):
        message = "the config has no torch_dtype, so this float16 model is taken for bfloat16"
        yield Finding("humming-config-misread", "warning", message, file, fix=fix), ("humming",)


def _weight_demands(format_name: str, weight: Weight, headers_only: bool) -> Iterator[Demand]:
    scheme, module = weight.scheme, weight.name
    # Only the values of g_idx can show that it is more than the plain order.
    if scheme.reordered and not headers_only:
        message = "g_idx really reorders the columns, and the loader has no activation order"
        fix = "Requantize with --allow-lossy. Dropping g_idx would pair columns with the wrong scales."
        affected = ("transformers", "vllm", "humming") if format_name == _CT else ("vllm", "humming")
        yield Finding("activation-order-unsupported", "warning", message, tensor=module, fix=fix), affected
    if scheme.granularity == "group" and weight.shape[1] % scheme.cell_columns:
        message = "the group size does not divide the layer's columns"
        expected, found = f"a multiple of {scheme.cell_columns}", str(weight.shape[1])
        finding = Finding(
            "group-size-indivisible", "warning", message, None, module, expected, found, _REQUANTIZE
        )
        yield finding, ("transformers", *SERVERS, "humming") if format_name == _CT else (*SERVERS, "humming")
    if format_name != _CT:
        return
    if scheme.input_transform or scheme.output_transform:
        message = "the loader skips transforms, and gives wrong logits without an error"
        fix = "Serve it with vLLM, or fold the transforms in with `weighbridge convert SRC DST --to dense`."
        finding = Finding("transform-ignored-by-loader", "warning", message, tensor=module, fix=fix)
        yield finding, ("transformers", "sglang", "humming")
    if weight.codes.packing is Packing.PADDED_WORDS:
        message = "the codes are in the padded packing, which compressed-tensors 0.18 replaced"
        finding = Finding("layout-outdated", "warning", message, tensor=module, fix=_REWRITE)
        yield finding, ("transformers", "vllm", "humming")


def _limit(
    runtime: str, format_name: str, scheme: Scheme, packing: Packing, site: Site, embeds: bool
) -> str | None:
    """Why a loader cannot run a weight of a format that it reads."""
    if runtime == "humming" or format_name == "humming":
        return _humming_limit(runtime, format_name, scheme, site)
    element, is_server = scheme.element, runtime in SERVERS
    is_weight_only_int = element.kind == "int" and scheme.activations is None
    if runtime == "vllm" and format_name == "gptq" and (scheme.zero or element.bits not in (4, 8)):
        return "the loader runs only symmetric GPTQ of 4 or 8 bits"
    if runtime == "vllm" and format_name == "modelopt" and scheme.input_transform:
        return "the loader rejects NVFP4_AWQ"
    if not is_server or format_name != _CT:
        return None
    if is_weight_only_int and (packing is Packing.SIGNED_BYTES or scheme.cell_rows != 1):
        return "weight-only integers must be pack-quantized, by group or by channel"
    if is_weight_only_int and element.bits not in (range(2, 9) if runtime == "vllm" else (4, 8)):
        return f"the loader has no kernel for {element.bits}-bit weight-only integers"
    if runtime == "sglang":
        return None
    if embeds and not is_weight_only_int:
        return "a quantized embedding must hold weight-only integers"
    if scheme.input_transform and scheme.input_transform.name in ("shared", "per-block"):
        return (
            "the loader divides a random-matrix transform by the root of its size, and the library does not"
        )
    return vllm.compressed_tensors_limit(scheme, packing, site.expert)


def _humming_limit(runtime: str, format_name: str, scheme: Scheme, site: Site) -> str | None:
    if format_name != "humming":
        # Humming converts the scales of other formats as it loads them, so only the shape matters.
        return "Humming needs a multiple of 8 rows" if site.rows % 8 else None
    if runtime in SERVERS and scheme.zero and site.expert:
        return "the MoE loader rejects Humming zero points"
    if runtime == "vllm" and site.fused and "tensor" in (scheme.granularity, scheme.global_scale):
        return "the loader has room for one per-tensor Humming scale in a fused layer"
    alone = Site(site.rows, site.columns, site.target)
    return ADAPTERS["humming"].objection(scheme, site if runtime in SERVERS else alone)
