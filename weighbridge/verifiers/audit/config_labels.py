"""Which release of its library a checkpoint's config and layout need."""

from collections.abc import Iterator

from weighbridge.formats.common.settings import find_quantization
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP6
from weighbridge.ir.weight import Packing
from weighbridge.runtimes.common.config_groups import NEWER_KEYS, group_keys
from weighbridge.storage.source import Source


def check_config_labels(source: Source, checkpoint: Checkpoint) -> Iterator[Finding]:
    settings = find_quantization(source.config, source.config_file)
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


def _layout_needs(checkpoint: Checkpoint) -> Iterator[tuple[int, str]]:
    for element, packing in {(w.scheme.element, w.codes.packing) for w in checkpoint.weights.values()}:
        if element == FP6:
            yield 20, "MXFP6"
        elif element.kind == "int" and 32 % element.bits and packing is Packing.STREAM:
            yield 18, f"gapless {element.bits}-bit packing"
