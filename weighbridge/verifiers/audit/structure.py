"""The model's structure against its config: layers, experts, modules, shapes and names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.findings import Finding, Severity
from weighbridge.verifiers.audit.architectures import (
    FAMILIES,
    Family,
    Shape,
    count,
    expert_count,
    layer_shapes,
)

_LAYER = re.compile(r"((?:[^.]+\.)*?(?:layers|h|blocks))\.(\d{1,9})\.(.+)", re.ASCII)
_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,9})\.(.+)", re.ASCII)
_DECODER = re.compile(r"((model|language_model|llm|text_model|transformer|decoder|gpt_neox|backbone)\.)*\w+")
_PREDICTION_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
_MISPLACED = re.compile(r"language_model\.(model\.)?(language_model|visual|vision_tower|vision_model)\.")
_WRAPPER_PREFIXES = ("module.", "model.model.", "base_model.model.")
_LLAMA_NAMES = {"self_attn.q_proj", "self_attn.qkv_proj", "self_attn.o_proj"}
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
_RESTORE = "Export the model again, or correct the config if it is the one at fault."


@dataclass(slots=True)
class _Layer:
    modules: set[str] = field(default_factory=set)
    # The modules of each expert, by bank and number.
    banks: dict[str, dict[int, set[str]]] = field(default_factory=lambda: defaultdict(dict))

    def has(self, module: str) -> bool:
        """A checkpoint may store projections fused, as servers run them."""
        fused = re.sub(r"\b[qkv]_proj$", "qkv_proj", re.sub(r"\b(gate|up)_proj$", "gate_up_proj", module))
        return module in self.modules or fused in self.modules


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
    config = text_config(checkpoint.config)
    family = FAMILIES.get(str(config.get("model_type")))
    shapes: dict[str, Shape] = {module: weight.shape for module, weight in checkpoint.weights.items()}
    present = {name.rpartition(".")[0] for name in unread}
    for name, tensor in checkpoint.tensors.items():
        module, _, part = name.rpartition(".")
        if part == "weight":
            shapes[module] = tensor.shape
        elif len(tensor.shape) == 3:
            present.add(name)
    present.update(shapes)
    prefix, layers = _decoder(present)
    # A wrapper model may give its decoder's modules other names, as does Mistral's own file.
    is_renamed = not any(_LLAMA_NAMES & layer.modules for layer in layers.values())
    if is_renamed and (config is not checkpoint.config or prefix == "layers"):
        family = None
    # A draft model takes its target's model_type, and has only some of its parts.
    if "eagle" in str(checkpoint.config.get("architectures")).lower():
        return
    depth = count(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if not depth or config.get("is_encoder_decoder") or (not layers and family is None):
        return
    if family is not None:
        yield from _check_shapes(config, family, prefix, depth, shapes)
    if not is_whole:
        return
    yield from _check_depth(config, prefix, layers, depth, present)
    main = {index: layers[index] for index in sorted(layers) if index < depth}
    yield from _check_modules(config, family, prefix, main)
    for index, layer in main.items():
        yield from _check_experts(config, f"{prefix}.{index}", layer)
    if family is not None and layers:
        yield from _check_ends(checkpoint, family, prefix, present)
    yield from _check_kv_scales(checkpoint, prefix, main)


def _decoder(modules: Iterable[str]) -> tuple[str, dict[int, _Layer]]:
    """The stack of text decoder layers. Other stacks, such as a vision tower, have their own configs."""
    stacks: dict[str, dict[int, _Layer]] = defaultdict(lambda: defaultdict(_Layer))
    for module in modules:
        if match := _LAYER.fullmatch(module):
            layer = stacks[match[1]][int(match[2])]
            if expert := _EXPERT.fullmatch(match[3]):
                layer.banks[expert[1]].setdefault(int(expert[2]), set()).add(expert[3])
            else:
                layer.modules.add(match[3])
    decoders = [prefix for prefix in sorted(stacks) if _DECODER.fullmatch(prefix)]
    prefix = max(decoders, key=lambda prefix: len(stacks[prefix]), default="model.layers")
    return prefix, dict(stacks[prefix])


def _absent(numbers: Iterable[int], total: int) -> tuple[int, list[int]]:
    """How many of 0 to `total` are not among the numbers, and the first few. `total` may be absurd."""
    there = {number for number in numbers if number < total}
    return total - len(there), list(islice((n for n in range(total) if n not in there), 8))


def _check_depth(
    config: Json, prefix: str, layers: dict[int, _Layer], depth: int, present: set[str]
) -> Iterator[Finding]:
    expected, found = f"{depth} layers", str(len(layers))
    missing, first = _absent(layers, depth)
    if missing:
        message = "the config promises this layer, but it has no tensors"
        name, *others = (f"{prefix}.{index}" for index in first)
        # A looped model stores its layers once, and counts every pass through them.
        is_looped = first[0] == len(layers) >= _LEAST_LOOPED_LAYERS and depth % len(layers) == 0
        severity: Severity = (
            "warning" if is_looped and str(config.get("model_type")) not in FAMILIES else "error"
        )
        yield Finding(
            "layer-missing", severity, message, None, name, expected, found, _RESTORE, missing, (*others,)
        )
    predictors = count(config, *_PREDICTION_KEYS)
    if predictors and depth not in layers and not any("mtp" in name or "nextn" in name for name in present):
        message = "the config promises multi-token prediction layers, but they have no tensors"
        fix = "Speculative decoding needs them: copy them from the original, or set their number to 0."
        finding = Finding("layer-missing", "warning", message, None, f"{prefix}.{depth}", fix=fix)
        yield finding
    kinds = {frozenset(layer.modules) for index, layer in layers.items() if index < depth}
    for index in sorted(layers):
        if index >= depth + predictors:
            message = "the config has fewer layers, so loaders drop this one or fail on it"
            # A layer unlike the others may be an extra head, under a setting that we do not know.
            severity = "error" if frozenset(layers[index].modules) in kinds else "warning"
            yield Finding(
                "layer-unexpected", severity, message, None, f"{prefix}.{index}", expected, found, _RESTORE
            )


def _module_missing(name: str) -> Finding:
    message = "the architecture needs this module, and it has no weight"
    return Finding("module-missing", "error", message, tensor=name, fix=_RESTORE)


def _check_modules(
    config: Json, family: Family | None, prefix: str, layers: dict[int, _Layer]
) -> Iterator[Finding]:
    if family is None:
        yield from _check_against_peers(config, prefix, layers)
        return
    for index, layer in layers.items():
        needed = list(family.modules)
        if not any(module.startswith("mlp.") for module in needed):
            banks = {*layer.banks, *(m.rpartition(".")[0] for m in layer.modules if ".experts." in m)}
            routers = [bank.removesuffix("experts") + "gate" for bank in sorted(banks)]
            has_router = any(module.endswith(".gate") for module in layer.modules)
            needed += routers or (["mlp.experts"] if has_router else FAMILIES["llama"].modules)
        for module in dict.fromkeys(needed):
            if not layer.has(module):
                yield _module_missing(f"{prefix}.{index}.{module}")


def _check_against_peers(config: Json, prefix: str, layers: dict[int, _Layer]) -> Iterator[Finding]:
    """In an unknown architecture, a block that has only some of what the same block has in other layers."""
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


def _check_experts(config: Json, layer_name: str, layer: _Layer) -> Iterator[Finding]:
    total = expert_count(config)
    for bank, experts in layer.banks.items():
        name, highest = f"{layer_name}.{bank}", max(experts) + 1
        promised = total if total and "shared" not in bank else highest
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
                _RESTORE,
                missing,
                (*others,),
            )
        if highest > promised + count(config, "zero_expert_num"):
            message = "the layer has more experts than the config"
            yield Finding("layer-unexpected", "error", message, None, name, expected, found, _RESTORE)
        parts = max(experts.values(), key=len)
        for index, own in sorted(experts.items()):
            for part in sorted(parts - own):
                yield _module_missing(f"{name}.{index}.{part}")


def _check_ends(checkpoint: Checkpoint, family: Family, prefix: str, present: set[str]) -> Iterator[Finding]:
    root, config = prefix.removesuffix("layers"), checkpoint.config
    settings = [section.get("tie_word_embeddings") for section in (config, text_config(config))]
    is_tied = any(settings) or (family.ties_by_default and False not in settings)
    has_head = any(module.endswith("lm_head") for module in present)
    if f"{root}embed_tokens" not in present and not (is_tied and has_head):
        yield _module_missing(f"{root}embed_tokens")
    if f"{root}norm" not in present:
        yield _module_missing(f"{root}norm")
    if "ForCausalLM" in str(config.get("architectures")) and not has_head and not is_tied:
        yield _module_missing("lm_head")


def _check_shapes(
    config: Json, family: Family, prefix: str, depth: int, shapes: dict[str, Shape]
) -> Iterator[Finding]:
    root, hidden = prefix.removesuffix("layers"), count(config, "hidden_size")
    table = (count(config, "vocab_size"), hidden)
    ends: dict[str, Shape] = {f"{root}embed_tokens": table, "lm_head": table, f"{root}norm": (hidden,)}
    in_layer = layer_shapes(config, family)
    for module, shape in shapes.items():
        expected = ends.get(module)
        if (match := _LAYER.fullmatch(module)) and match[1] == prefix and int(match[2]) < depth:
            expert = _EXPERT.fullmatch(match[3])
            expected = in_layer.get(f"{expert[1]}.*.{expert[3]}" if expert else match[3])
        if expected and all(expected) and shape != expected:
            message = "the weight's shape is not the one that the config implies"
            yield Finding(
                "shape-mismatch",
                "error",
                message,
                None,
                module,
                str(list(expected)),
                str(list(shape)),
                _RESTORE,
            )


def _check_kv_scales(checkpoint: Checkpoint, prefix: str, layers: dict[int, _Layer]) -> Iterator[Finding]:
    cache = checkpoint.kv_cache
    if cache is None or cache.scheme is None or not cache.scheme.static:
        return
    stored = {(match[2], name[-7:]) for name in cache.tensors if (match := _LAYER.fullmatch(name))}
    # ModelOpt may export an FP8 cache with no scales at all, which means scales of 1.
    severity: Severity = "warning" if not stored and checkpoint.format == "modelopt" else "error"
    for index, layer in layers.items():
        for part in ("k_scale", "v_scale") if layer.has("self_attn.k_proj") else ():
            if (str(index), part) not in stored:
                message = "the config quantizes the KV cache with stored scales, and this one is missing"
                fix = "Calibrate again, or remove the KV-cache scheme from the config."
                name = f"{prefix}.{index}.self_attn.{part}"
                yield Finding("tensor-missing", severity, message, tensor=name, fix=fix)
