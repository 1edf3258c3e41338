"""Any checkpoint as a transformers model that runs on its packed weights."""

import warnings
from typing import Any

import torch
import transformers

from weighbridge.formats.opening import open_checkpoint
from weighbridge.formats.registry import Location
from weighbridge.inference.assembly import Assembly, choose_device
from weighbridge.inference.kv_cache import attach_sidecar_cache
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import CONFIG_NAMES, MODEL_DTYPES
from weighbridge.ir.findings import Finding, WeighbridgeError, fold_findings
from weighbridge.storage.text import read_json

_GENERATION_CONFIG = "generation_config.json"


def load_model(
    path: Location | Checkpoint,
    *,
    base: Location | Checkpoint | None = None,
    base_biases: bool = True,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    sidecar_cache: bool = True,
) -> Any:
    """A `transformers.PreTrainedModel` for inference, whose quantized layers stay packed in memory.

    `device` defaults to the GPU if there is one, and `dtype` to the checkpoint's. With `sidecar_cache`,
    `generate` uses the quantized KV cache that a TurboQuant sidecar asks for. A missing or misshapen tensor
    raises `CheckpointError`; a tensor or setting that takes no part gives a warning.

        model = weighbridge.load_model("./model-w4")
        tokens = model.generate(input_ids, max_new_tokens=20)
    """
    chosen_device = choose_device(device)
    checkpoint = open_checkpoint(path, base=base, base_biases=base_biases)
    assembly = Assembly(checkpoint, _choose_dtype(dtype, checkpoint), chosen_device)
    for finding in fold_findings([*assembly.notes, *unapplied_settings(checkpoint)]):
        warnings.warn(str(finding), stacklevel=2)
    assembly.fill()
    model = assembly.model
    model.name_or_path = checkpoint.origin.label
    if file := checkpoint.side_files.get(_GENERATION_CONFIG):
        try:
            model.generation_config = transformers.GenerationConfig.from_dict(read_json(file))
        except (TypeError, ValueError) as error:
            raise WeighbridgeError(f"{file}: transformers rejects these settings: {error}") from error
    if sidecar_cache:
        attach_sidecar_cache(model, checkpoint)
    if checkpoint.weights:
        model.save_pretrained = _refuse_to_save
    return model


def unapplied_settings(checkpoint: Checkpoint) -> list[Finding]:
    if checkpoint.kv_cache is None:
        return []
    message = "the checkpoint's scales for the KV cache are not applied: keys and values stay unquantized"
    return [Finding("kv-cache-unquantized", "info", message, file=checkpoint.origin.label)]


def _choose_dtype(wanted: str | torch.dtype | None, checkpoint: Checkpoint) -> torch.dtype:
    name = CONFIG_NAMES[checkpoint.dtype] if wanted in (None, "auto") else str(wanted).removeprefix("torch.")
    if name not in MODEL_DTYPES:
        raise WeighbridgeError(f"a model cannot run in {wanted!r}: use {', '.join(MODEL_DTYPES)}")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _refuse_to_save(*arguments: object, **keywords: object) -> None:
    raise WeighbridgeError(
        "no loader would read packed layers as transformers saves them: use weighbridge.convert"
    )
