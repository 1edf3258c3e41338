"""Finding the adapter for a source or a format name."""

from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

from weighbridge.formats.adapter import Adapter, ReadOptions
from weighbridge.formats.common.companion import all_settings
from weighbridge.formats.common.settings import find_quantization
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import UnsupportedError, WeighbridgeError, damaged
from weighbridge.storage.source import Source

Location = str | Path


def _find_adapters() -> dict[str, Adapter]:
    """Each package here is a format, with an `ADAPTER` in its module `adapter`."""
    packages = sorted(path.parent.name for path in Path(__file__).parent.glob("*/adapter.py"))
    adapters = [import_module(f"{__package__}.{package}.adapter").ADAPTER for package in packages]
    # In the order of detection: dense comes last, since it takes whatever declares nothing.
    return {
        adapter.name: adapter for adapter in sorted(adapters, key=lambda adapter: adapter.name == "dense")
    }


ADAPTERS = _find_adapters()


def writable_formats() -> list[str]:
    return [name for name, adapter in ADAPTERS.items() if adapter.writable]


def target_adapter(name: str) -> Adapter:
    adapter = ADAPTERS.get(name.strip().lower().replace("_", "-"))
    if adapter is not None and adapter.writable:
        return adapter
    problem = "can be read but not written" if adapter else "is not a format"
    guesses = [] if adapter else get_close_matches(name.lower(), writable_formats(), n=1)
    hint = f" Did you mean {guesses[0]}?" if guesses else ""
    raise WeighbridgeError(f"{name!r} {problem}.{hint} The targets are: {', '.join(writable_formats())}.")


def detect(source: Source) -> Adapter:
    method = declared_method(source)
    for adapter in ADAPTERS.values():
        if adapter.detect(source, method):
            return adapter
    if source.package is not None:
        raise UnsupportedError(
            f"{source.origin.label}: this is not a flat state dict, an NVFP4 state dict or a RotorQuant "
            "package. Save the model with save_pretrained() and use that folder."
        )
    raise UnsupportedError(
        f"{source.config_file}: the quantization method {method!r} is not supported. Weighbridge reads "
        f"{', '.join(ADAPTERS)}. Dequantize the model with its own library, save it, and convert that."
    )


def declared_method(source: Source) -> str | None:
    settings = find_quantization(source.config, source.config_file)
    if settings is None:
        return None
    if not settings.has("quant_method"):
        # The oldest compressed-tensors configs, and ModelOpt's own, name no method.
        if settings.has("quant_algo"):
            return "modelopt"
        if settings.has("config_groups") or settings.has("sparsity_config"):
            return "compressed-tensors"
    return settings.text("quant_method")


def read_checkpoint(source: Source, options: ReadOptions | None = None) -> Checkpoint:
    if not source.tensors and source.package is None and not source.faults:
        fix = "Point to the folder that holds the .safetensors files, or to a .pt file."
        raise damaged("weights-missing", "there are no weights here", file=source.origin.label, fix=fix)
    if any(".lora_A." in name for name in source.tensors):
        raise UnsupportedError(
            f"{source.origin.label} holds LoRA adapter weights. "
            "Merge them into the base with PEFT's merge_and_unload(), save the result, and use that."
        )
    adapter = detect(source)
    checkpoint = adapter.read(source, options or ReadOptions())
    adapter.known_keys.note_others(checkpoint, all_settings(source, adapter.own_files))
    return checkpoint
