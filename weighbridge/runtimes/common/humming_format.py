"""What holds wherever Humming's own format is loaded, since its library reads it for every runtime."""

from collections.abc import Iterator

from weighbridge.formats.adapter import Site, Target
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import INT8_DYNAMIC
from weighbridge.runtimes.common.files import fatal_note
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored, Use

no_stacked_experts = fatal_note("humming-stacked-experts", Effect.REJECTED)


def kernel_limits(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme = use.scheme
    if reason := ADAPTERS["humming"].objection(scheme, Site(use.rows, use.columns, Target(use.dtype))):
        yield limit(reason, found=scheme)
    if use.dtype == "F16" and scheme.element.exponent_bits >= 4 and scheme.granularity == "channel":
        message = "in float16, Humming rounds a row's sum before scaling it, so FP8 weights can overflow"
        yield limit(message, "Add --dtype bfloat16.", Effect.CAVEAT)
    if scheme.activations == INT8_DYNAMIC and scheme.granularity == "group":
        message = "under INT8 activations, Humming rounds group scales to 1024ths of the largest"
        yield limit(message, None, Effect.CAVEAT)


def server_limits(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme = use.scheme
    if scheme.zero and use.is_expert:
        yield limit("the MoE loader rejects Humming zero points", "Quantize symmetrically.", found=scheme)
    elif scheme.zero == "int" and scheme.element.bits == 5 and use.is_fused:
        yield limit("the loader misplaces 5-bit integer zero points in fused layers", found=scheme)


def misread_config(stored: Stored, message: str, effect: Effect) -> Problem:
    file, fix = stored.source.config_file, rewrite_as("humming")
    return Problem(effect, Finding("humming-config-misread", "warning", message, file, fix=fix))


def no_short_group_size(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    values = stored.settings.values if stored.settings else {}
    if values.get("group_size") and not values.get("dtype") and "input_scale_group_size" not in values:
        message = "the short key group_size also applies to the activations, and fails an assertion"
        yield misread_config(stored, message, Effect.REJECTED)
