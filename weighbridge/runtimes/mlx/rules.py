"""What mlx-lm makes of a folder. It loads strictly: every tensor needs a place, and every place a tensor."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from weighbridge.families.mlx import REQUIRED, mlx_entries, mlx_entry
from weighbridge.formats.common.experts import dense_stacks
from weighbridge.formats.mlx.model_settings import approximations, mismatches
from weighbridge.formats.mlx.modes import KEY
from weighbridge.formats.mlx.places import homeless
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.runtimes.common.files import other_files, shadowing
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored
from weighbridge.storage.inventory import CONFIG

_WEIGHT_FILES = "model*.safetensors"
_REWRITE = rewrite_as("mlx")


def _effect(stored: Stored, of_own_folder: Effect) -> Effect:
    """What is a flaw in a folder for mlx-lm is only its limit with any other."""
    return of_own_folder if stored.format == "mlx" else Effect.UNSUPPORTED


def model_settings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = stored.source.config
    entry = mlx_entry(config)
    if entry is None:
        message = f"what mlx-lm makes of this model type is not known. It is for {', '.join(mlx_entries())}"
        yield limit(message, None, found=str(config.get("model_type"))[:60])
        return
    try:
        wrong, rough = mismatches(config, entry), approximations(config, entry)
    except CheckpointError as error:
        yield Problem(_effect(stored, Effect.REJECTED), error.finding)
        return
    for each in wrong:
        effect, message = (
            Effect.MISREAD,
            f"mlx-lm computes with another {each.key} than transformers",
        )
        if each.applied == REQUIRED:
            effect, message = Effect.REJECTED, f"mlx-lm needs {each.key}, and does not find it"
        expected, found = (None if v == REQUIRED else repr(v)[:80] for v in (each.stated, each.applied))
        finding = Finding("setting-misread-by-loader", "warning", message, CONFIG, each.key, expected, found)
        yield Problem(_effect(stored, effect), replace(finding, fix=_REWRITE))
    yield from (limit(message, None, Effect.CAVEAT) for message in rough)


def layer_kinds(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    entry, kinds = mlx_entry(stored.source.config), stored.source.config.get("layer_types")
    if entry and isinstance(kinds, list) and kinds:
        for kind in entry.needed_layers:
            if kind not in kinds:
                yield limit(f"mlx-lm stops at such a model if its layer_types have no {kind}", None)


def tensors_have_places(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    entry, model = mlx_entry(stored.source.config), stored.checkpoint
    if entry is None:
        return
    names = [] if stored.is_planned and stored.format == "mlx" else _unwanted_head(stored, entry.head)
    names += homeless(model, entry, is_converted=stored.format == "mlx")
    if names:
        problem = limit("mlx-lm has no place for this tensor, and stops", _REWRITE)
        yield Problem(_effect(stored, Effect.REJECTED), problem.at(names).finding)


def _unwanted_head(stored: Stored, head_kind: str) -> list[str]:
    """Most classes drop the dense copy of a tied head. None drops its scales."""
    family, model = stored.family, stored.checkpoint
    if not family.ties_head or head_kind in ("stored", "present"):
        return []
    keeps_dense = head_kind == "tied" or family.model_type == "phi3"
    return list(filter(family.is_head, (*model.weights, *(stored.dense_matrices if keeps_dense else ()))))


def weight_files(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """The loader takes every file of one pattern, and reads no index."""
    origin = stored.source.origin
    if stored.is_planned:
        return
    for path in origin.weight_files:
        if path.parent != origin.root or not fnmatchcase(path.name, _WEIGHT_FILES):
            yield limit(f"mlx-lm reads only the files {_WEIGHT_FILES} of a folder", _REWRITE, found=path.name)
            return
    for problem in shadowing(name for name in other_files(stored) if fnmatchcase(name, _WEIGHT_FILES)):
        yield Problem(_effect(stored, problem.effect), problem.finding)


def quantization_key(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.checkpoint.weights and stored.source.config.get(KEY) is None:
        message = f"mlx-lm finds this quantization only under the key {KEY}"
        finding = Finding("config-misread-by-loader", "warning", message, CONFIG, fix=_REWRITE)
        yield Problem(Effect.REJECTED, finding)


def stacked_codes(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    scales = (name for name in stored.source.tensors if name.endswith(".scales"))
    apart = [name for name in scales if stored.family.expert_bank(name)]
    if apart and stored.family.model_type not in ("mixtral", "qwen2_moe"):
        yield limit("mlx-lm loads these quantized experts only stacked", _REWRITE, Effect.REJECTED).at(apart)


def experts_apart(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.family.model_type != "qwen3_5_moe" and (stacks := dense_stacks(stored.checkpoint)):
        problem = limit("mlx-lm does not load dense experts that are stacked in this way", _REWRITE)
        yield problem.at([stack.tensor_name for stack in stacks])


def one_dtype(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    # State-space layers keep their decay in float32 on purpose, and cast the result.
    tensors = {
        name: t for name, t in stored.source.tensors.items() if not name.endswith((".A_log", ".dt_bias"))
    }
    dtypes = {tensor.dtype for tensor in tensors.values()} & CONFIG_NAMES.keys()
    if len(dtypes) > 1:
        message = "the tensors are of several dtypes, so MLX computes in float32, which is slower"
        fix = "Convert it with one --dtype."
        yield limit(message, fix, Effect.CAVEAT, ", ".join(sorted(CONFIG_NAMES[dtype] for dtype in dtypes)))
