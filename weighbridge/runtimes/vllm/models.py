"""What vLLM's class for an architecture demands of a checkpoint, in any format."""

import re
from collections.abc import Iterator
from dataclasses import replace

from weighbridge.families.cuts import mamba_groups
from weighbridge.families.experts import expert_layout
from weighbridge.families.sizes import count
from weighbridge.formats.common.experts import dense_stacks
from weighbridge.formats.compressed_tensors.arguments import storage_format
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.scheme import FP8
from weighbridge.runtimes.common.layers import Kind
from weighbridge.runtimes.common.servers import class_of, server
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, unknown
from weighbridge.runtimes.stored import Stored, Use
from weighbridge.runtimes.vllm.architectures import architecture_of

# Decoders that are published with stacked experts, and whose class also takes one module for each expert.
_TAKE_SPLIT_EXPERTS = (
    *("aria_text", "gemma4_text", "llama4_text", "minimax_m3_vl_text", "mistral4", "qwen3_vl_moe_text"),
    *("granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared"),
)
# Decoders whose class multiplies by the embedding, whatever the config says. Cohere's skip a stored head.
_SKIP_HEAD = ("cohere", "cohere2", "cohere2_moe")
_HEADLESS = ("bloom", "gemma2", "gemma3n_text", *_SKIP_HEAD)
_DENSE_HEAD = ("opt", "zaya")
_SMALLEST_EXPERT_GROUP = 32
_KEEP_G_IDX = ("mamba2", "zaya")
_SPLITTING_FORMATS = ("compressed-tensors", "gptq", "awq", "humming", "modelopt")
_FLAT_TOWER = re.compile(r"(model\.)?vision_tower\.(embeddings|encoder)\.")
_SAVED_V4 = re.compile(r"hc_head\.hc_|\.attn\.norm\.")


def is_merged(use: Use) -> bool:
    """Whether the matrix is loaded as one of several parts of a layer."""
    layer = architecture_of(use.config).layer(use.family, use.module)
    return use.is_fused or bool(layer and layer.kind is Kind.LINEAR and layer.parts)


def quantizable(use: Use, deployment: Deployment) -> Iterator[Problem]:
    architecture = architecture_of(use.config)
    layer = architecture.layer(use.family, use.module)
    if architecture.is_refused:
        yield _no_class()
    elif use.is_expert and use.family.model_type == "gpt_oss" and use.format not in ("mxfp4", "modelopt"):
        message = "the loader reads gpt-oss's quantized experts only as stacks"
        yield limit(message, "Convert it with --to mxfp4 --scheme mxfp4.")
    elif layer and layer.kind is Kind.PLAIN:
        fix = "Leave it dense with --exclude, or convert the model with --runtime vllm."
        yield limit("the loader builds this layer dense, whatever the config says", fix)
    elif reason := _own_handling(use):
        yield limit(reason, "Leave it dense with --exclude, or convert the model with --runtime vllm.")
    elif use.is_expert and use.format in _SPLITTING_FORMATS and _wants_stacks(use.config):
        message = "the loader is not known to take this model's experts one by one, only as published"
        yield limit(message, "Leave them dense with --exclude, or convert the model with --runtime vllm.")


def _own_handling(use: Use) -> str | None:
    """Where a model class handles a layer's tensors itself, in a way that only some formats survive."""
    model_type, scheme = use.family.model_type, use.scheme
    if use.is_head and _decoder_type(use.config) in (*_HEADLESS, *_DENSE_HEAD):
        return "the loader's class for this model has no place for a quantized head"
    if model_type == "bloom" and use.module.endswith(".query_key_value"):
        is_by_row = scheme.cell_rows == 1 and not (scheme.zero or scheme.global_scale)
        has_shape = (
            use.format == "compressed-tensors" and scheme.element.kind == "int" and not scheme.activations
        )
        if (
            use.format in ("gptq", "awq")
            or has_shape
            or not is_by_row
            or (scheme.activations and scheme.activations.static)
        ):
            return (
                "the loader reorders each of this layer's tensors by head, as if it had a row for each output"
            )
    if (
        use.module.endswith(".indexer.wk")
        and use.family.is_served_dense(use.module)
        and scheme.element != FP8
    ):
        return "the loader decodes this layer as it loads it, and can only from FP8"
    if use.is_expert and use.format == "fp8" and model_type == "zaya":
        return "the loader's class for this model knows neither split experts nor this format's stacks"
    if use.format == "gptq" and model_type in _KEEP_G_IDX:
        return "the loader's class for this model has no parameter for g_idx, and does not skip it"
    return None


def as_cut(use: Use) -> Use:
    """vLLM halves the groups of GPTQ and AWQ experts until they fit a GPU's share."""
    width = use.scheme.cell_columns
    if use.is_expert and use.format in ("gptq", "awq") and width.bit_count() == 1:
        return replace(use, scheme=replace(use.scheme, cell_columns=min(width, _SMALLEST_EXPERT_GROUP)))
    return use


def shared_mixer(use: Use, deployment: Deployment) -> Iterator[Problem]:
    """A Mamba-2 mixer with one group is cut by code of its own, which knows `weight` and `weight_scale`."""
    if (
        deployment.tensor_parallel == 1
        or mamba_groups(use.config) != 1
        or not use.module.endswith(".in_proj")
    ):
        return
    scheme, inputs = use.scheme, use.scheme.activations
    is_packed = use.format in ("gptq", "awq") or (
        use.format == "compressed-tensors" and storage_format(scheme).endswith("pack-quantized")
    )
    if is_packed or scheme.cell_rows != 1 or scheme.zero or scheme.global_scale or (inputs and inputs.static):
        message = "across GPUs, the loader cuts this Mamba layer rightly only with plain codes and row scales"
        yield limit(message, "Leave it dense with --exclude, or use --to compressed-tensors --scheme fp8.")


def own_head(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    family, decoder = stored.family, _decoder_type(stored.checkpoint.config)
    if decoder not in _HEADLESS or family.ties_head is not False:
        return
    message = "the loader's class for this model uses the embedding as the head, and this head is untied"
    effect = Effect.UNAPPLIED if decoder in _SKIP_HEAD else Effect.UNSUPPORTED
    yield limit(message, "Serve it with transformers, or tie the head.", effect).at([family.head])


def _decoder_type(config: Json) -> object:
    return text_config(config).get("model_type")


def _wants_stacks(config: Json) -> bool:
    return bool(expert_layout(config).saved) and _decoder_type(config) not in _TAKE_SPLIT_EXPERTS


def model_class(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config, tensors = stored.checkpoint.config, stored.source.tensors
    architecture, decoder = architecture_of(config), text_config(config)
    if architecture.is_refused and not stored.uses:
        yield _no_class()
    widths = (None, 4 * count(decoder, "hidden_size"))
    if stored.family.model_type == "falcon" and decoder.get("ffn_hidden_size") not in widths:
        message = "the loader's class for this model builds every MLP four times as wide as the model"
        yield limit(message, "Serve it with transformers.").at(["ffn_hidden_size"])
    flat = next((name for name in tensors if _FLAT_TOWER.match(name)), None)
    if flat and any(".vision_model." in key for key in architecture.layers):
        message = "the loader knows this tower's tensors only under vision_tower.vision_model"
        yield limit(message, "Rename them as in the published model, which newer saves do not.").at([flat])
    if stored.family.model_type == "deepseek_v4" and (saved := list(filter(_SAVED_V4.search, tensors))):
        message = "the loader knows this tensor only under the name that the model was published with"
        yield limit(message, "Convert it with --like and the published checkpoint.").at(saved)
    if any(map(stored.family.tower, architecture.layers)) and not any(map(stored.family.tower, tensors)):
        message = "the loader builds this model's vision tower, which has no tensors"
        yield limit(message, "Copy them from the original model, or serve it with --language-model-only.")
    stacks = dense_stacks(stored.checkpoint) if stored.family.model_type == "qwen3_vl_moe" else []
    if upright := [dense.tensor_name for dense in stacks if not dense.stack.transposed]:
        message = "the loader reads this model's stacked experts only transposed, as they were published"
        yield limit(message, "Quantize them, or take the published model.").at(upright)
    is_llama4 = decoder.get("model_type") == "llama4_text"
    if is_llama4 and dense_stacks(stored.checkpoint) and any(".experts.0." in name for name in tensors):
        message = "once the loader has met stacked experts in this model, it takes all others for stacked too"
        yield limit(message, "Quantize the experts of every layer, or of none.")


def unrecorded_class(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = stored.checkpoint.config
    architecture, name = architecture_of(config), class_of(config)
    if architecture.layers or architecture.is_refused:
        return
    yield from server("vllm").class_problems(stored)
    if name in server("vllm").classes:
        yield unknown("the rules were not held against the loader's class for this model", name)


def _no_class() -> Problem:
    return limit(
        "the loader cannot build this architecture, even through transformers", "Serve it with transformers."
    )
