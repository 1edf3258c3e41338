"""Naming sets of modules in the configs that we write: exactly, and in few words."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache

from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.modules import expert_bank, fused_name, is_embedding, is_head, natural_key

HEAD = "lm_head"
_INDEX = re.compile(r"(?<=\.)(\d+)(?=\.|$)")
# A head that is tied to the embedding has no tensor to give its name away.
_TIED_HEADS = {"whisper": "proj_out", "biogpt": "output_projection", "bert": "cls.predictions.decoder"}
_TOWER = r"(?=visual\.|vision_|audio_tower\.|multi_modal_projector\b)"

# Loaders rename some modules as they load, and match the config against their own names.
# Each rule also applies to what the rules before it made.
Renames = tuple[tuple[str, str], ...]
_RENAMES: Renames = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^(language_model\.lm_head|embed_out)$", HEAD),
    (r"vision_tower\.vision_model\.", "vision_tower."),
    (rf"^{_TOWER}", "model."),
    (rf"^model\.{_TOWER}", ""),
    (r"\.block_sparse_moe\.gate$", ".mlp.gate"),
)
_QWEN2_VL: Renames = ((r"^model\.(?=layers\.|embed_tokens$)", "model.language_model."),)
_MODEL_RENAMES: dict[str, Renames] = {
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "nemotron_h": ((r"^backbone\.", "model."),),
    "phimoe": ((r"\.block_sparse_moe\.gate$", ".mlp.router"),),
    "internlm2": ((r"\.w13$", ".gate_up_proj"),),
}
_MULTIMODAL_RENAMES: Renames = ((rf"^{HEAD}$", f"language_model.{HEAD}"),)


def dense_matrices(checkpoint: Checkpoint) -> list[str]:
    """The modules whose weight is a dense matrix."""
    return [
        name.removesuffix(".weight")
        for name, tensor in checkpoint.tensors.items()
        if name.endswith(".weight") and len(tensor.shape) == 2 and tensor.dtype in DENSE_FLOATS
    ]


def unquantized_linears(checkpoint: Checkpoint) -> list[str]:
    """Every module that a loader might take for a quantized Linear, and must not."""
    modules = {module for module in dense_matrices(checkpoint) if not is_embedding(module)}
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 3 and (stacked := re.match(r"(.*\.experts)\.[a-z_]", name)):
            modules.add(stacked[1])
    # A head that is tied to the embedding has no tensor, but it is a Linear all the same.
    if not any(map(is_head, checkpoint.weights)):
        modules.add(HEAD)
    if tied := _TIED_HEADS.get(str(checkpoint.config.get("model_type"))):
        modules |= {tied} - checkpoint.weights.keys()
    return sorted(modules, key=natural_key)


def with_loader_names(modules: Iterable[str], model_config: Json | None = None) -> set[str]:
    """The modules, and what loaders call them. Some names hold only for the kind of model in the config."""
    config = model_config or {}
    own = _MODEL_RENAMES.get(str(config.get("model_type")), ())
    any_rule, rules = _compiled(
        (*own, *_RENAMES, *(_MULTIMODAL_RENAMES if "vision_config" in config else ()))
    )
    names = set(modules)
    renamed = set(filter(any_rule.match, names))
    for pattern, new in rules if renamed else ():
        renamed |= {pattern.sub(new, name) for name in renamed}
    return names | renamed


def with_served_names(modules: Iterable[str], model_config: Json | None = None) -> set[str]:
    """The modules, and the fused matrices and expert banks under which servers look them up."""
    names = set(modules)
    units = {unit for name in names for unit in (fused_name(name), expert_bank(name)) if unit}
    return with_loader_names(names | units, model_config)


def fold(names: Collection[str], others: Collection[str]) -> list[str]:
    """Anchored regular expressions that match all of `names` and none of `others`."""
    chosen, excluded = _by_template(names), _by_template(others)
    patterns = []
    for template in sorted(chosen):
        for indices in _fold_indices(chosen[template], excluded.get(template, set()) - chosen[template]):
            parts = (re.escape(text) + index for text, index in zip(template, (*indices, "$"), strict=True))
            patterns.append("".join(parts))
    return patterns


@cache
def _compiled(renames: Renames) -> tuple[re.Pattern[str], list[tuple[re.Pattern[str], str]]]:
    """The rules, after one pattern that quickly passes over the names that none of them touches."""
    any_rule = "|".join(pattern if pattern[0] == "^" else f".*{pattern}" for pattern, _ in renames)
    return re.compile(any_rule), [(re.compile(pattern), new) for pattern, new in renames]


def _by_template(names: Iterable[str]) -> dict[tuple[str, ...], set[tuple[str, ...]]]:
    """`model.layers.3.mlp` is the template (`model.layers.`, `.mlp`) at the indices (3,)."""
    templates = defaultdict(set)
    for name in names:
        parts = _INDEX.split(name)
        templates[tuple(parts[::2])].add(tuple(parts[1::2]))
    return templates


def _fold_indices(chosen: set[tuple[str, ...]], excluded: set[tuple[str, ...]]) -> list[tuple[str, ...]]:
    if not excluded:
        return [(r"\d+",) * len(next(iter(chosen)))]
    tails: dict[str, tuple[set[tuple[str, ...]], set[tuple[str, ...]]]] = defaultdict(lambda: (set(), set()))
    for side, entries in enumerate((chosen, excluded)):
        for indices in entries:
            tails[indices[0]][side].add(indices[1:])
    heads = defaultdict(list)
    for head in sorted(tails, key=natural_key):
        for tail in _fold_indices(*tails[head]) if tails[head][0] else ():
            heads[tail].append(head)
    return [
        (group[0] if len(group) == 1 else f"(?:{'|'.join(group)})", *tail) for tail, group in heads.items()
    ]
