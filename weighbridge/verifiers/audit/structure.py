"""The model's structure against its config: layers, experts, modules, shapes and names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from weighbridge.families.experts import expert_layout
from weighbridge.families.sizes import Sizes, count
from weighbridge.formats.common.experts import DenseStack, dense_stacks
from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.findings import Finding, Severity
from weighbridge.verifiers.audit.layers import Layer, Layers, Modules
from weighbridge.verifiers.audit.parts import RESTORE, Parts, layer_past_the_end, module_missing, stated_depth
from weighbridge.verifiers.audit.towers import check_towers, tower_layers

_EXPERT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
# A draft model takes its target's model_type, and has only some of its parts.
_DRAFT_CLASS = re.compile(r"(?i:eagle|draft|speculat|dspark|medusa)|MTP")
_LAYER_NUMBER = re.compile(r"\.(\d{1,9})\.", re.ASCII)
_PREDICTION_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
_MISPLACED = re.compile(r"language_model\.(model\.)?(language_model|visual|vision_tower|vision_model)\.")
_WRAPPER_PREFIXES = ("module.", "model.model.", "base_model.model.")
_KEY_PROJECTIONS = {"self_attn.k_proj", "self_attn.qkv_proj"}
_LEAST_LOOPED_LAYERS = 8
# The codes of a model that does not fit its config. `convert` only warns of them: its source is at fault.
STRUCTURE_CODES = (
    "attention-shape",
    "config-missing",
    "expert-missing",
    "layer-missing",
    "layer-unexpected",
    "module-missing",
    "shape-mismatch",
)


def check_names(names: Iterable[str]) -> Iterator[Finding]:
    for name in names:
        is_misplaced = _MISPLACED.search(name) is not None
        if (
            is_misplaced
            or name.startswith(_WRAPPER_PREFIXES)
            or "_orig_mod." in name
            or "_wrapped_module." in name
        ):
            message = "the name repeats a prefix, or keeps one from a wrapper, so loaders will not find it"
            fix = "Rename the tensors as in the original model."
            severity: Severity = "error" if is_misplaced else "warning"
            yield Finding("tensor-name-malformed", severity, message, tensor=name, fix=fix)


def check_structure(checkpoint: Checkpoint, unread: Iterable[str], is_whole: bool) -> Iterator[Finding]:
    """`unread` names tensors that exist but are damaged. With files lost, nothing is called missing."""
    if is_draft(checkpoint.config):
        return
    config, modules = text_config(checkpoint.config), Modules(checkpoint, unread)
    parts = Parts(modules) if modules.is_known else None
    stacks = modules.decoders() if parts or not config.get("is_encoder_decoder") else []
    depths = {stack.key: parts.depth(stack) if parts else stated_depth(config) for stack in stacks}
    if parts is not None:
        yield from parts.check_shapes(depths)
    elif modules.family.model_type:
        yield _unknown_family(modules)
    if not is_whole:
        return
    stacked = {modules.family.key(dense.tensor_name): dense for dense in dense_stacks(checkpoint)}
    for stack in stacks:
        if not (depth := depths[stack.key]):
            continue
        yield from _check_depth(modules, config, stack, depth)
        main = {index: stack.by_index[index] for index in sorted(stack.by_index) if index < depth}
        if parts is None:
            yield from _check_against_peers(config, stack.name, main)
        for index, layer in main.items():
            yield from parts.check_layer(stack, index, layer) if parts else ()
            own = [dense for key, dense in stacked.items() if key.startswith(f"{stack.key}.{index}.")]
            yield from _check_experts(modules, config, layer, own)
        yield from _check_dense_start(config, stack.name, main)
        yield from _check_kv_scales(checkpoint, stack.name, main)
    if parts is not None and any(depths.values()) and any(stack.by_index for stack in stacks):
        yield from parts.check_ends()
    elif stacks and not any(map(modules.family.is_embedding, modules.names.values())) and parts is None:
        message = "no tensor is named like a token embedding"
        yield Finding("module-missing", "warning", message, tensor="embed_tokens", fix=RESTORE)
    yield from check_towers(modules)
    for stack in tower_layers(modules):
        yield from _check_against_peers({}, stack.name, stack.by_index)


def is_draft(config: Json) -> bool:
    return _DRAFT_CLASS.search(str(config.get("architectures"))) is not None


def _unknown_family(modules: Modules) -> Finding:
    family = modules.family
    reason = (
        "has other names than its type's"
        if family.is_known
        else "is of a type that Weighbridge does not know"
    )
    message = f"the model {reason}, so its layers were only counted and held against each other"
    return Finding("family-unknown", "info", message, found=family.model_type)


def _absent(numbers: Iterable[int], total: int) -> tuple[int, list[int]]:
    """How many of 0 to `total` are not among the numbers, and the first few. `total` may be absurd."""
    there = {number for number in numbers if number < total}
    return total - len(there), list(islice((n for n in range(total) if n not in there), 8))


def _check_depth(modules: Modules, config: Json, stack: Layers, depth: int) -> Iterator[Finding]:
    prefix, layers = stack.name, stack.by_index
    expected, found = f"{depth} layers", str(len(layers))
    missing, first = _absent(layers, depth)
    if missing:
        message = "the config promises this layer, but it has no tensors"
        name, *others = (f"{prefix}.{index}" for index in first)
        # A looped model stores its layers once, and counts every pass through them.
        is_looped = first[0] == len(layers) >= _LEAST_LOOPED_LAYERS and depth % len(layers) == 0
        severity: Severity = "warning" if is_looped and not modules.is_known else "error"
        yield Finding(
            "layer-missing", severity, message, None, name, expected, found, RESTORE, missing, (*others,)
        )
    predictors = count(config, *_PREDICTION_KEYS)
    if (
        predictors
        and depth not in layers
        and not any("mtp" in name or "nextn" in name for name in modules.names)
    ):
        message = "the config promises multi-token prediction layers, but they have no tensors"
        fix = "Only speculative decoding needs them, and some models never published theirs."
        yield Finding("layer-missing", "warning", message, None, f"{prefix}.{depth}", fix=fix)
    kinds = {frozenset(layer.modules) for index, layer in layers.items() if index < depth}
    for index in sorted(layers):
        if index >= depth + predictors:
            # A layer unlike the others may be an extra head, under a setting that we do not know.
            severity = "error" if frozenset(layers[index].modules) in kinds else "warning"
            yield layer_past_the_end(stack, index, depth, severity)


def _check_against_peers(config: Json, prefix: str, layers: dict[int, Layer]) -> Iterator[Finding]:
    """Where no entry lists the modules: a block that has only some of what it has in other layers."""
    types = config.get("layer_types")
    by_design = config.get("attention_k_eq_v") or config.get("num_kv_shared_layers")
    blocks: dict[tuple[str, str], dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for index, layer in layers.items():
        kind = str(types[index]) if isinstance(types, list) and index < len(types) else ""
        for module in layer.modules:
            block, _, part = module.rpartition(".")
            if block and not (by_design and part.startswith(("k_", "v_"))):
                blocks[kind, block][index].add(part)
    for (_, block), peers in blocks.items():
        fullest = max(peers.values(), key=len)
        for index, parts in peers.items():
            for part in sorted(fullest - parts) if parts < fullest else ():
                message = "other layers of this kind have this module, and this one does not"
                fix = "Unless the architecture is built that way, export the model again."
                yield Finding(
                    "module-missing", "warning", message, None, f"{prefix}.{index}.{block}.{part}", fix=fix
                )


def _check_experts(
    modules: Modules, config: Json, layer: Layer, stacks: list[DenseStack]
) -> Iterator[Finding]:
    decoder, layout = modules.family.decoder, expert_layout(modules.checkpoint.config)
    counted = Sizes(decoder, config).lengths(decoder.expert_count or " else ".join(_EXPERT_KEYS))
    total = next(iter(counted), 0)
    members: dict[str, set[str]] = defaultdict(set)
    for dense in stacks:
        members[f"{dense.block}.experts"].update(dense.stack.members)
        if (
            total
            and not decoder.expert_count
            and not total <= dense.shape[0] <= total + count(config, "zero_expert_num")
        ):
            code = "expert-missing" if dense.shape[0] < total else "layer-unexpected"
            message, name = "the stack has another number of experts than the config", dense.tensor_name
            yield Finding(
                code, "error", message, None, name, f"{total} experts", str(dense.shape[0]), RESTORE
            )
    for name, experts in layer.banks.items():
        highest = max(experts) + 1
        promised = total if total and "shared" not in name else highest
        expected, found = f"{promised} experts", str(len(experts))
        missing, first = _absent(experts, promised)
        if missing:
            message = "the config promises this expert, but it has no tensors"
            place, *others = (f"{name}.{index}" for index in first)
            yield Finding(
                "expert-missing",
                "error",
                message,
                None,
                place,
                expected,
                found,
                RESTORE,
                missing,
                (*others,),
            )
        if highest > promised + count(config, "zero_expert_num"):
            message = "the layer has more experts than the config"
            yield Finding("layer-unexpected", "error", message, None, name, expected, found, RESTORE)
        parts = max(experts.values(), key=len)
        for index, own in sorted(experts.items()):
            for part in sorted(parts - own):
                yield module_missing(f"{name}.{index}.{part}")
        members[name] |= parts
    for name, held in members.items() if layout.is_known else ():
        # Loaders take `w1` or `gate_proj`, as the family was published, and never the other.
        is_misnamed = not layout.saved and "shared" not in name and held.isdisjoint(layout.members)
        severity: Severity = "warning" if is_misnamed and "auto_map" in modules.checkpoint.config else "error"
        for member in sorted(set(layout.members) - held) if is_misnamed or held < set(layout.members) else ():
            yield module_missing(
                f"{name}.0.{member}" if name in layer.banks else f"{name}.{member}", severity
            )


def _check_dense_start(config: Json, prefix: str, layers: dict[int, Layer]) -> Iterator[Finding]:
    dense = config.get("first_k_dense_replace")
    first = next((n for n, layer in layers.items() if layer.banks or "experts" in str(layer.modules)), None)
    if type(dense) is not int or first is None or "mlp_layer_types" in config:
        return
    if first < dense or (first > dense and config.get("moe_layer_freq", 1) == 1):
        message = "this is the first layer with experts, and first_k_dense_replace names another"
        name, fix = f"{prefix}.{first}", "Correct it in the config."
        yield Finding("layer-unexpected", "error", message, None, name, f"layer {dense}", str(first), fix)


def _check_kv_scales(checkpoint: Checkpoint, prefix: str, layers: dict[int, Layer]) -> Iterator[Finding]:
    cache = checkpoint.kv_cache
    if cache is None or cache.scheme is None or not cache.scheme.static:
        return
    stored = {(match[1], name[-7:]) for name in cache.tensors if (match := _LAYER_NUMBER.search(name))}
    for index, layer in layers.items():
        for part in ("k_scale", "v_scale") if layer.modules.keys() & _KEY_PROJECTIONS else ():
            if (str(index), part) not in stored:
                message = "the config quantizes the KV cache with stored scales, and this one is missing"
                fix = "Calibrate again, or remove the KV-cache scheme from the config."
                name = f"{prefix}.{index}.self_attn.{part}"
                yield Finding("tensor-missing", "error", message, tensor=name, fix=fix)
