"""Holds the audit for transformers against a real load and forward pass, on tiny models that we convert."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import transformers

import weighbridge
from scripts.tiny_models import VOCABULARY, logits
from tests.support.edits import Edit, edits_of_every_key
from weighbridge.runtimes.transformers import Transformers
from weighbridge.runtimes.transformers.worker import silenced

CT = "compressed-tensors"
_INTEGER = """w4a16-g32 w4a16-g32-asym w4a16-channel w8a16-channel-asym w8a16-g128 w2a16-g64 w3a16-g32
    w5a16-g64-asym w6a16-g32 w7a16-channel w8a8 w4a8-g32 w8a8-g32"""
_FLOAT = "fp8 fp8-static fp8-block fp8a16 fp8a16-tensor nvfp4 nvfp4a16 mxfp4 mxfp4a16 mxfp8 mxfp8a16"
SCHEMES = (*_INTEGER.split(), *_FLOAT.split())
_OTHER_VALUES = {
    "quant_method": ["compressed_tensors", "Compressed-Tensors"],
    "quantization_status": ["frozen", "initialized", "calibration", "decompressed", "Compressed"],
    "format": [
        "dense",
        "pack-quantized",
        "naive-quantized",
        "int-quantized",
        "nvfp4-pack-quantized",
        "mixed-precision",
    ],
    "strategy": ["tensor", "channel", "group", "tensor_group", "token"],
    "type": ["int", "float"],
}
# By the bits of the activations, which a dense twin does not round. Garbage is near 1.
_TOLERANCES = {16: 0.08, 8: 0.2, 4: 0.6}
# transformers loads these formats through gptqmodel.
KERNEL_SCHEMES = {"gptq": "w4a16-g32", "awq": "w4a16-g32-asym"}
_CALIBRATED = ("fp8-static", "nvfp4")


@dataclass(frozen=True)
class Trial:
    """What went wrong in the real load, and the errors of the audit with and without its dry load."""

    real: str
    audit: list[str]
    written_rules: list[str]


def trial(path, original=None):
    """`original` are logits that would be right too. Meeting them saves making a dense twin."""
    audit = _errors(path)
    with patch.object(Transformers, "dry_load", lambda *_: None):
        written = _errors(path)
    return Trial(real_fault(path, original), audit, written)


def _errors(path):
    try:
        report = weighbridge.audit(path, runtime="transformers", workers=1)
    except weighbridge.UnsupportedError as error:
        return [str(error)]
    return [f"{each.code}: {each}" for each in report.findings if each.severity == "error"]


def convert(source, destination, to, scheme, **options):
    """False if the conversion is refused."""
    if scheme in _CALIBRATED:
        words = np.random.default_rng(0).integers(16, VOCABULARY // 2, size=256)
        text = destination.with_suffix(".txt")
        text.write_text(" ".join(f"t{word}" for word in words))
        options |= {"calibration": text, "method": "rtn"}
    try:
        with silenced():
            weighbridge.convert(source, destination, to=to, scheme=scheme, verify=False, workers=1, **options)
    except (weighbridge.RefusedError, weighbridge.UnsupportedError):
        return False
    return True


def real_fault(path, original=None):
    """What goes wrong when transformers loads and runs `path`. Empty if nothing does."""
    try:
        found, missing = real_run(path)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if missing:
        return f"{min(missing)} is left random"
    if original is not None and _error(found, original) <= _TOLERANCES[16]:
        return ""
    with tempfile.TemporaryDirectory() as folder:
        twin = Path(folder) / "twin"
        try:
            convert(path, twin, "dense", None, allow_lossy=True)
        except weighbridge.CheckpointError:
            return "the logits are not the original's"
        error = _error(found, real_run(twin)[0])
    rounded = {weight.scheme.activations for weight in weighbridge.open(path).weights.values()} - {None}
    tolerance = _TOLERANCES[min((each.element.bits for each in rounded), default=16)]
    return "" if error <= tolerance else f"the logits are off by {error:.0%}"


def _error(found, wanted):
    """The median over positions, since a router may flip at one."""
    return float(((found - wanted).std(-1) / wanted.std(-1)).nan_to_num(1).median())


def real_run(path):
    """The logits, and the tensors that were not found."""
    with silenced():
        name = json.loads((path / "config.json").read_text())["architectures"][0]
        model, keys = getattr(transformers, name).from_pretrained(
            path, output_loading_info=True, use_kernels=False
        )
        found = logits(model)
    # Some models rule tokens out.
    return found.masked_fill(found < -1e4, 0), keys["missing_keys"]


def config_edits(path):
    """Single edits of a compressed-tensors checkpoint's quantization config."""
    root, group = ("quantization_config",), ("quantization_config", "config_groups", "group_0")
    yield from edits_of_every_key(path, "config.json", root, _OTHER_VALUES)
    for key, value in (("dequantize", True), ("run_compressed", False), ("use_optimized_inference", True)):
        yield Edit("config.json", (*root, key), value)
    for targets in (["LlamaMLP"], ["QuantLinear"], ["Module"], ["re:.*_proj$"], ["re:.*mlp.*"], "Linear"):
        yield Edit("config.json", (*group, "targets"), targets)


def edited_trial(path, edit, wanted):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(path, Path(folder) / "edited")
        edit.apply(copy)
        return trial(copy, wanted)


def architecture_trials(source, folder):
    """By scheme: packed codes, then unpacked ones if those fail. A model that fails dense has only that."""
    try:
        original, missing = real_run(source)
    except Exception:
        original, missing = None, ()
    if original is None or missing:
        return {"dense": trial(source)}
    trials = {}
    for scheme in ("w8a16-channel", "fp8a16"):
        if all(each.real for each in trials.values()) and convert(source, folder / scheme, CT, scheme):
            trials[scheme] = trial(folder / scheme, original)
    return trials


def assert_agreement(result, may_alarm=False):
    """No false pass, with the dry load or without it. `may_alarm` is for a stated reason."""
    for errors in (result.audit, result.written_rules):
        assert errors or not result.real, f"a false pass: {result}"
        assert result.real or not errors or may_alarm, f"a false alarm: {result}"
