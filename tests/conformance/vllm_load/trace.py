"""Watches vLLM load a dense checkpoint as if it were quantized, to learn what it asks its config."""

import json
from pathlib import Path
from unittest.mock import patch

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig as Config,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from tests.conformance.vllm_load.activations import activations_of
from tests.conformance.vllm_load.load import configured
from tests.conformance.workers import describe

_KINDS = {
    LinearBase: "linear",
    RoutedExperts: "experts",
    ParallelLMHead: "head",
    VocabParallelEmbedding: "embedding",
}
_NOTHING_QUANTIZED = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
# The bits of 1.0 in bfloat16. The numbers after it mark the matrices.
_FIRST_MARK = 0x3F80


def trace(folder):
    """For each stored matrix, the layers that it fills, as the config is asked about them.

    A layer that is built without asking is `None`, and a matrix that is skipped fills none.
    """
    asked, renames = {}, []
    choose, rename = Config.get_quant_method, Config.apply_vllm_mapper

    def note_layer(config, layer, prefix):
        if kind := next((kind for base, kind in _KINDS.items() if isinstance(layer, base)), None):
            asked[layer] = {"kind": kind, "name": prefix, "parts": _parts(config, layer, prefix)}
        return choose(config, layer, prefix)

    def note_mapper(config, mapper):
        renames.append(_renames(mapper))
        return rename(config, mapper)

    result = {"folder": str(folder)}
    result["architecture"] = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    try:
        with (
            patch.multiple(Config, get_quant_method=note_layer, apply_vllm_mapper=note_mapper),
            configured(folder, hf_overrides={"quantization_config": dict(_NOTHING_QUANTIZED)}) as (
                config,
                loader,
            ),
        ):
            model = loader.create_model(config, config.model_config)
            result |= {"class": type(model).__name__, "renames": renames}
            result["fused"] = dict(config.quant_config.packed_modules_mapping)
            holders = _load_marks(model, loader, config.model_config)
    except Exception as error:
        return result | {"error": describe(error)}
    result["activations"] = activations_of(folder)
    return result | {
        "matrices": {name: [asked.get(layer) for layer in layers] for name, layers in holders.items()}
    }


def _parts(config, layer, prefix):
    if isinstance(layer, RoutedExperts):
        return [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name]
    return list(config.packed_modules_mapping.get(prefix.rpartition(".")[2], ()))


def _renames(mapper):
    patterns = [(pattern.pattern, new) for pattern, new in mapper.orig_to_new_regex.items()]
    renamings = [
        (source, renaming.target_patterns[0])
        for renaming in mapper.orig_to_new_renaming
        for source in renaming.source_patterns
    ]
    steps = {
        "renaming": renamings,
        "regex": patterns,
        "substring": mapper.orig_to_new_substr.items(),
        "prefix": mapper.orig_to_new_prefix.items(),
        "suffix": mapper.orig_to_new_suffix.items(),
    }
    return [[kind, old, new] for kind, pairs in steps.items() for old, new in pairs]


def _load_marks(model, loader, model_config):
    """Loads each matrix as a constant of its own, and finds the layers that hold it afterwards."""
    tensors = dict(loader.get_all_weights(model_config, model))
    marked = {}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.ndim in (2, 3):
            mark = torch.tensor(_FIRST_MARK + 1 + len(marked), dtype=torch.int16).view(torch.bfloat16).item()
            marked[mark], tensors[name] = name, torch.full_like(tensor, mark)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.load_weights(iter(tensors.items()))
    holders = {name: [] for name in marked.values()}
    for layer in model.modules():
        matrices = (each.data for each in layer.parameters(recurse=False) if each.ndim > 1)
        for mark in {value for each in matrices for value in each.flatten().unique_consecutive().tolist()}:
            if mark in marked:
                holders[marked[mark]].append(layer)
    return holders
