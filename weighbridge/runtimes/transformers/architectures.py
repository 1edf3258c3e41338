"""What stops transformers in single architectures, from a table that its own loads made.

Some models read a Linear's `weight` themselves, which a packed layer does not have. Others rearrange tensors
as they load, in ways that do not allow for scales. `python -m scripts.transformers_limits` writes the table.
"""

import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from weighbridge.families.experts import expert_layout, is_built_split
from weighbridge.formats.common.experts import split_blocks
from weighbridge.formats.compressed_tensors.arguments import storage_format
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Scheme
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, unknown
from weighbridge.runtimes.stored import Stored, Use

TABLE = "architectures.json"
# The code of findings from the table. A dry load asks the installed release, and takes their place.
CODE = "loader-architecture-limit"
EVERY_MODULE, DENSE = "*", "16-bit"
_USE_FP8 = "--to compressed-tensors --scheme fp8a16 loads."
USE_DENSE = "For transformers, convert with --to dense, or run it with weighbridge.load_model."


def module_kind(module: str) -> str:
    """The name within its block, or within its expert."""
    names = module.split(".")
    return ".".join(names[max((at for at, name in enumerate(names) if name.isdigit()), default=-1) + 1 :])


def quantized_modules(use: Use, deployment: Deployment) -> Iterator[Problem]:
    storage = _storage(use.scheme) if use.format == "compressed-tensors" else use.format
    entry = _entry(use.config)
    if {EVERY_MODULE, module_kind(use.module)} & set(entry.get(storage, ())):
        message = (
            f"transformers cannot load this layer of a {use.family.model_type} model with {storage} codes"
        )
        takes_fp8 = "fp8" not in entry and not use.family.is_transposed(use.module)
        yield _limit(message, f"{_USE_FP8} {USE_DENSE}" if takes_fp8 else USE_DENSE)


def unknown_type(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.uses and not stored.family.is_known:
        message = "the rules do not know whether transformers runs a quantized model of this type"
        yield unknown(message, stored.family.model_type or "no type", CODE)


def short_floats(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if DENSE in _entry(stored.checkpoint.config) and stored.checkpoint.dtype != "F32":
        message = f"transformers mixes dtypes in a 16-bit {stored.family.model_type} model, and fails"
        yield _limit(message, "Convert it with --dtype float32.")


def split_expert(use: Use, deployment: Deployment) -> Iterator[Problem]:
    # These two formats have stacks of their own, and their own rules say when.
    if use.is_expert and use.format not in ("fp8", "mxfp4") and _needs_stacks(use.config, use.format):
        message = "transformers reads this model's experts only as dense stacks, and leaves others random"
        yield limit(message, USE_DENSE, Effect.UNAPPLIED)


def unstackable_expert(use: Use, deployment: Deployment) -> Iterator[Problem]:
    """For GPTQ and AWQ the loader replaces Linears, and it holds experts as stacks."""
    has_linears = (use.format, use.family.model_type) == ("awq", "minicpm5_moe")
    if use.is_expert and expert_layout(use.config).is_known and not has_linears:
        message = "transformers does not read GPTQ or AWQ experts, and leaves them random without an error"
        yield limit(message, "For transformers, convert with --to compressed-tensors.", Effect.UNAPPLIED)


def dense_split_experts(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if _needs_stacks(stored.checkpoint.config, stored.format) and (blocks := split_blocks(stored.checkpoint)):
        message = "transformers reads this model's experts only as stacks, and leaves these random"
        yield limit(message, "Stack them with `convert --to dense`.", Effect.MISREAD).at(list(blocks))


def _needs_stacks(config: Json, format_name: str) -> bool:
    return bool(expert_layout(config).saved) and not is_built_split(config, format_name)


def _storage(scheme: Scheme) -> str:
    label = storage_format(scheme)
    return "packed" if label.endswith("pack-quantized") else "int8" if label == "int-quantized" else "fp8"


def _entry(config: Json) -> dict[str, list[str]]:
    """That of the model's own type, or else that of the decoder which it wraps."""
    types = (str(section.get("model_type")) for section in (config, text_config(config)))
    return next(filter(None, map(_table().get, types)), {})


@cache
def _table() -> dict[str, dict[str, list[str]]]:
    table: dict[str, dict[str, list[str]]] = json.loads((files(__package__) / TABLE).read_bytes())
    return table


def _limit(message: str, fix: str) -> Problem:
    return Problem(Effect.UNSUPPORTED, Finding(CODE, "warning", message, fix=fix))
