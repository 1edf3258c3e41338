"""Which Linears transformers builds quantized, in the formats whose config only says which to leave out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from weighbridge.formats.auto_round.config import Config as AutoRoundConfig
from weighbridge.formats.bitsandbytes.adapter import SKIPPED
from weighbridge.formats.common.skip_lists import SkipList
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.stored import Stored

# What model classes add to every skip list, as `_keep_in_fp32_modules`.
_ALWAYS_SKIPPED = (
    *("indexer.weights_proj", "indexer.scorer.weights_proj", "_message_gate.down_proj", "DenseReluDense.wo"),
    *("compressor.kv_proj", "compressor.gate_proj", "compressor.indexer.kv_proj"),
    "compressor.indexer.gate_proj",
)


def skip_list(stored: Stored, key: str, entries: Iterable[str], fix: str) -> Iterator[Problem]:
    skipped, family = SkipList((*entries, *_ALWAYS_SKIPPED), stored.source.config_file), stored.family

    def is_built_quantized(module: str) -> bool:
        return not any(map(skipped.covers, family.loader_names([family.expert_bank(module) or module])))

    return _built_otherwise(stored, is_built_quantized, key, fix)


def bitsandbytes(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """It quantizes only Linears, and the loader holds experts in stacks."""
    entries = stored.settings.names(SKIPPED) if stored.settings else []
    banks = set(filter(None, map(stored.family.expert_bank, stored.dense_matrices)))
    return skip_list(stored, SKIPPED, (*entries, *banks), f"Correct {SKIPPED}.")


def auto_round(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = AutoRoundConfig(replace(stored.source, notes=[]))

    def is_built_quantized(module: str) -> bool:
        # A layer with an entry in `extra_config` is the reader's to judge.
        is_judged = config.declared(module).origin != "default" or stored.family.expert_bank(module)
        return module in stored.checkpoint.weights if is_judged else config.covers(module)

    if config.settings.has("block_name_to_quantize"):
        fix = "Correct block_name_to_quantize, or give the layer an entry in extra_config."
        yield from _built_otherwise(stored, is_built_quantized, "block_name_to_quantize", fix)


def _built_otherwise(
    stored: Stored, is_built_quantized: Callable[[str], bool], key: str, fix: str
) -> Iterator[Problem]:
    linears = (m for use, modules in stored.uses.items() for m in modules if not use.is_expert)
    for module in (*linears, *filter(stored.family.is_block_linear, stored.dense_matrices)):
        is_quantized = module in stored.checkpoint.weights
        if is_built_quantized(module) != is_quantized:
            code = "quantized-layer-ignored" if is_quantized else "dense-layer-not-ignored"
            message = f"as the loader reads {key}, it builds this layer otherwise than it is stored"
            yield Problem(Effect.UNAPPLIED, Finding(code, "warning", message, tensor=module, fix=fix))
