"""What loaders of native FP8 share. Each takes only some of the names that its scales go by."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.experts import dense_stacks
from weighbridge.formats.fp8.dialect import INPUT_SCALE_NAMES, SCALE_NAMES
from weighbridge.ir.scheme import FP8
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.stored import Stored, Use

TO_COMPRESSED_TENSORS = "Convert it with --to compressed-tensors."
_NAMES = {
    "block": ("weight_scale_inv",),
    "tensor": ("weight_scale",),
    "channel": ("weight_scale",),
    "group": ("weight_scale",),
    "input": ("input_scale",),
}
DEEPSEEK_V4 = ("deepseek_v4", "deepseek_v41")
# The classes that rename scales as they load.
_MORE_NAMES = {
    "mistral3": {"tensor": ("weight_scale_inv",), "input": ("activation_scale",)},
    "minimax_m3_vl": {"group": ("weight_scale_inv",)},
    "mistral_large4": {"block": ("qscale_weight",)},
} | {model_type: {"block": ("scale",)} for model_type in DEEPSEEK_V4}


def method(stored: Stored) -> str:
    return stored.settings.text("quant_method") if stored.settings else ""


def unread_names(
    stored: Stored, read: Mapping[str, Collection[str]], effect: Effect, fix: str
) -> Iterator[Problem]:
    """`read` has the names that the loader takes for each granularity of FP8 weights, and for `input`."""
    unread: dict[str, list[str]] = defaultdict(list)
    tensors = stored.source.tensors
    for use, modules in stored.uses.items():
        if use.scheme.element == FP8 and not use.is_embedding:
            known = {*read.get(use.scheme.granularity, ()), *read["input"]}
            for part in (name for name in (*SCALE_NAMES, *INPUT_SCALE_NAMES) if name not in known):
                if found := [name for module in modules if (name := f"{module}.{part}") in tensors]:
                    unread[part] += found
    for part, names in unread.items():
        yield limit("the loader does not read FP8 scales under this name", fix, effect, part).at(names)


def server_names(stored: Stored) -> dict[str, tuple[str, ...]]:
    more = _MORE_NAMES.get(stored.family.model_type, {})
    return {kind: (*own, *more.get(kind, ())) for kind, own in _NAMES.items()}


def wrongly_split(stored: Stored) -> list[str]:
    """The quantized experts that are stored one by one, in a family whose dense form is stacked."""
    if not expert_layout(stored.checkpoint.config).saved:
        return []
    samples = (modules[0] for use, modules in stored.uses.items() if use.is_expert)
    return [module for module in samples if f"{module}.weight" in stored.source.tensors]


def stacked_modules(stored: Stored) -> list[str]:
    """One module for each kind of quantized expert that has no tensor of its own."""
    samples = (modules[0] for use, modules in stored.uses.items() if use.is_expert)
    return [module for module in samples if f"{module}.weight" not in stored.source.tensors]


def server_limits(use: Use, deployment: Deployment) -> Iterator[Problem]:
    """vLLM's and SGLang's."""
    scheme = use.scheme
    if use.is_head or use.is_embedding:
        yield limit("the loader builds the head and the embedding of an fp8 model dense")
    if use.is_expert and use.has_bias:
        yield limit("the loader cannot load FP8 experts that have biases", "For gpt-oss, use --to mxfp4.")
    if scheme.granularity != "block":
        return
    if scheme.activations and scheme.activations.static:
        yield limit("the loader runs blocks only with dynamic activations")
    if scheme.cell_rows != scheme.cell_columns:
        yield limit("the loader runs only square blocks", found=scheme)
    if use.is_followed and use.rows % scheme.cell_rows:
        fix = "Convert it with --to compressed-tensors --scheme fp8, which has a scale for each row."
        message = "the loader fuses this matrix with the next, and its rows end inside a block"
        yield limit(message, fix, found=f"{use.rows} rows in blocks of {scheme.cell_rows}")


def server_settings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.settings is None or method(stored) != "fp8":
        return
    fix = "Rewrite the config with `weighbridge convert SRC DST --to fp8`."
    if "activation_scheme" not in stored.settings.values:
        message = "the loader has no default for this key of the quantization config"
        yield limit(message, fix).at(["activation_scheme"])
    granularities = {use.scheme.granularity for use in stored.uses if use.scheme.element == FP8}
    if "block" in granularities and not stored.settings.has("weight_block_size"):
        yield limit("without this key the loader takes one scale a tensor", fix).at(["weight_block_size"])
    if granularities & {"channel", "group"}:
        yield limit("the loader takes FP8 scales for each tensor or block only", TO_COMPRESSED_TENSORS)
    tensors = stored.source.tensors
    as_bytes = [n for n, tensor in tensors.items() if tensor.dtype == "U8" and n.endswith("scale_inv")]
    if "block" in granularities and as_bytes:
        message = "the loader takes block scales that are stored as U8 for numbers, and not for exponents"
        yield limit(message, fix.replace(" the config", " it"), Effect.UNAPPLIED).at(as_bytes)


def all_experts_in_mxfp4(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if dense := [stack.tensor_name for stack in dense_stacks(stored.checkpoint)]:
        message = "the loader ignores modules_to_not_convert, and builds every layer's experts for MXFP4"
        yield limit(message, "Quantize them all.").at(dense)
