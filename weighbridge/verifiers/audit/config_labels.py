"""What a quantization config says of itself: whether its labels agree, and which release reads it."""

from collections.abc import Iterator

from weighbridge.formats.common.settings import Settings, find_quantization
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP6
from weighbridge.ir.weight import Packing
from weighbridge.runtimes.common.config_groups import NEWER_KEYS, group_keys
from weighbridge.storage.source import Source


def check_config_labels(source: Source, checkpoint: Checkpoint) -> Iterator[Finding]:
    settings = find_quantization(source.config, source.config_file)
    if checkpoint.format == "modelopt" and settings is not None:
        yield from _check_label(settings)
    if checkpoint.format != "compressed-tensors" or settings is None:
        return
    needs = {
        *_layout_needs(checkpoint),
        *((13, key) for _, key, _ in group_keys(settings) if key in NEWER_KEYS),
    }
    if needs:
        minor = max(needs)[0]
        reasons = " and ".join(sorted(reason for version, reason in needs if version == minor))
        message = "older releases of compressed-tensors reject or misread this checkpoint"
        fix = "Load it with that release or a later one."
        expected = f"compressed-tensors 0.{minor} or later"
        yield Finding("reader-version-needed", "info", message, settings.file, None, expected, reasons, fix)


def _check_label(settings: Settings) -> Iterator[Finding]:
    """ModelOpt says twice whether activations are quantized, and loaders read one or the other."""
    label = settings.text("quant_algo", "").upper()
    groups = settings.section("config_groups")
    for name in groups.values if label in ("NVFP4", "W4A16_NVFP4") else ():
        if groups.section(name).has("input_activations") != (label == "NVFP4"):
            message = "quant_algo and a config group disagree on whether activations are quantized"
            fix = "Weight-only NVFP4 is labelled W4A16_NVFP4, and has no input_activations or input scales."
            yield Finding("config-conflict", "error", message, settings.file, name, found=label, fix=fix)


def _layout_needs(checkpoint: Checkpoint) -> Iterator[tuple[int, str]]:
    for element, packing in {(w.scheme.element, w.codes.packing) for w in checkpoint.weights.values()}:
        if element == FP6:
            yield 20, "MXFP6"
        elif element.kind == "int" and 32 % element.bits and packing is Packing.STREAM:
            yield 18, f"gapless {element.bits}-bit packing"
