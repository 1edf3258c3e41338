"""Asks the installed transformers to load a checkpoint and run a few tokens, on tensors that hold nothing."""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from weighbridge.inference.architecture import model_class, model_config
from weighbridge.ir.findings import Finding, UnsupportedError, WeighbridgeError
from weighbridge.runtimes.engines.interface import DryLoad, cause_of
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.transformers import architectures
from weighbridge.runtimes.transformers.engine import LIBRARIES, config_to_load
from weighbridge.runtimes.transformers.findings import failure, key_findings
from weighbridge.runtimes.transformers.fp8 import needs_gpu
from weighbridge.runtimes.transformers.hollow import Hollow, NeedsValuesError, NoLargeTensors
from weighbridge.runtimes.transformers.worker import logits_of, silenced
from weighbridge.storage.containers.torch_types import TORCH_DTYPES

# The libraries that load with torch alone. Compiled kernels need real memory.
_PURE_TORCH = ("transformers", "compressed_tensors")
_SCALES = ("weight_scale", "weight_global_scale", "weight_scale_inv")
_TOKENS = 4


def dry_load(stored: Stored) -> DryLoad:
    release = f"transformers {transformers.__version__}"
    if obstacle := _obstacle(stored):
        return DryLoad.untried(obstacle)
    try:
        with silenced():
            config = model_config(config_to_load(stored), "its config")
            architecture = model_class(config, "its config")
    except UnsupportedError as error:
        return DryLoad.untried(str(error).removeprefix("its config: "))
    except WeighbridgeError as error:
        return DryLoad(release, [failure("rejects the config", cause_of(error.__cause__ or error))])
    step = "cannot load this checkpoint"
    findings: list[Finding] = []
    try:
        with silenced(), torch.no_grad(), torch.random.fork_rng([]), NoLargeTensors():
            model, keys = architecture.from_pretrained(
                None,
                config=config,
                state_dict=dict(_stand_ins(stored)),
                dtype="auto",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                local_files_only=True,
                use_kernels=False,
            )
            findings += [*key_findings(keys), *_dropped_scales(model, keys["unexpected_keys"])]
            step = "loads this checkpoint, and fails at the first forward pass"
            logits_of(model, torch.arange(_TOKENS)[None])
    except NeedsValuesError as error:
        return DryLoad(None, [*findings, *DryLoad.untried(f"{error} needs the real weights").findings])
    except Exception as error:  # whatever the libraries raise is the result
        findings += _merge_failures(error) or [failure(step, cause_of(error))]
    return DryLoad(release, findings, settles=(architectures.CODE,))


def _obstacle(stored: Stored) -> str | None:
    source, library = stored.source, LIBRARIES.get(stored.format)
    if library is None:
        return f"transformers has no loader for {stored.format}"
    if library not in _PURE_TORCH:
        return f"transformers loads {stored.format} through kernels that need the real weights"
    if needs_gpu(stored):
        return "transformers loads this form of FP8 rightly only on a GPU"
    if find_spec(library) is None:
        return f"{library.replace('_', '-')} is not installed"
    if stored.format == "fp8" and find_spec("accelerate") is None:
        return "accelerate is not installed"
    if not source.config.get("model_type"):
        return "no config names the model's type"
    if unnamed := {tensor.dtype for tensor in source.tensors.values()} - TORCH_DTYPES.keys():
        return f"torch has no type for {min(unnamed)}"
    return None


def _stand_ins(stored: Stored) -> Iterator[tuple[str, torch.Tensor]]:
    weights = stored.checkpoint.weights
    for name, tensor in stored.source.tensors.items():
        dtype = getattr(torch, TORCH_DTYPES[tensor.dtype])
        module, _, part = name.rpartition(".")
        if part == "weight_shape" and tensor.shape == (2,) and module in weights:
            yield name, torch.tensor(weights[module].shape, dtype=dtype)
        elif len(tensor.shape) < 2:
            yield name, torch.ones(tensor.shape, dtype=dtype)
        else:
            yield name, Hollow(tensor.shape, dtype)


def _dropped_scales(model: Any, unused: Iterable[str]) -> Iterator[Finding]:
    """Unused tensors of layers that the model lacks are harmless. Those of layers that it runs are not."""
    modules = dict(model.named_modules())
    places = (name.rpartition(".") for name in sorted(unused))
    if dropped := [f"{module}.{part}" for module, _, part in places if part in _SCALES and module in modules]:
        yield failure("runs this layer without its scales, and raises no error", None, dropped)


def _merge_failures(error: Exception) -> list[Finding]:
    """transformers logs why it could not merge tensors, and raises an error that does not say it."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        causes: Mapping[str, Any] = getattr(frame.f_locals.get("loading_info"), "conversion_errors", {})
        if causes:
            names = sorted(causes)
            # After the traceback come the error's own words again, and the operation that failed.
            cause = " ".join(str(causes[names[0]]).splitlines()[-2:])
            return [failure("cannot build this parameter from the stored tensors", cause, names)]
    return []
