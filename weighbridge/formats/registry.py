"""Finding the adapter for a source or a format name."""

from dataclasses import replace
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, ReadOptions
from weighbridge.formats.common.companion import all_settings
from weighbridge.formats.common.settings import find_quantization
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import UnsupportedError, WeighbridgeError, damaged
from weighbridge.storage.containers.stored import reading_ahead
from weighbridge.storage.source import Source

Location = str | Path
# Libraries that may leave config.json alone, by the end of a tensor's name that only they use.
_UNDECLARED_FORMATS = {
    ".weight._data": "optimum-quanto",
    ".weight._data._data": "optimum-quanto",
    "._weight_qdata": "torchao",
    ".W_q": "HQQ",
    ".q_invperm": "EXL2",
    ".trellis": "EXL3",
}


class UnreadFormatError(UnsupportedError):
    """No adapter reads the format at all."""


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


def detect(source: Source, method: str | None) -> Adapter:
    for adapter in ADAPTERS.values():
        if adapter.detect(source, method):
            return adapter
    if source.package is not None:
        raise UnsupportedError(
            f"{source.origin.label}: this is not a flat state dict, an NVFP4 state dict or a RotorQuant "
            "package. Save the model with save_pretrained() and use that folder."
        )
    raise _unread(source, f"the quantization method {method!r}")


def declared_method(source: Source) -> str | None:
    """Refuses a method that no adapter reads. What looks like damage may be that format's own way."""
    settings = find_quantization(source.config, source.config_file)
    if settings is None:
        endings = tuple(_UNDECLARED_FORMATS)
        if name := next((name for name in source.tensors if name.endswith(endings)), None):
            library = _UNDECLARED_FORMATS[next(filter(name.endswith, endings))]
            raise _unread(source, f"the format of {library}")
        return None
    if not settings.has("quant_method"):
        for adapter in ADAPTERS.values():
            if adapter.recognizes(settings):
                return adapter.methods[0]
        keys = ", ".join(map(str, settings.values))[:120]
        raise _unread(source, f"a {settings.where} with no quant_method and the keys {keys}")
    method = settings.text("quant_method")
    if source.package is None and not any(method in adapter.methods for adapter in ADAPTERS.values()):
        raise _unread(source, f"the quantization method {method[:80]!r}")
    return method


def _unread(source: Source, what: str) -> UnreadFormatError:
    return UnreadFormatError(
        f"{source.config_file}: {what} is not supported. Weighbridge reads {', '.join(ADAPTERS)}. "
        "Dequantize the model with its own library, save it, and convert that."
    )


def read_checkpoint(source: Source, options: ReadOptions | None = None) -> Checkpoint:
    method = declared_method(source)
    if not source.tensors and source.package is None and not source.faults:
        fix = "Point to the folder that holds the .safetensors files, or to a .pt file."
        raise damaged("weights-missing", "there are no weights here", file=source.origin.label, fix=fix)
    if any(".lora_A." in name for name in source.tensors):
        raise UnsupportedError(
            f"{source.origin.label} holds LoRA adapter weights. "
            "Merge them into the base with PEFT's merge_and_unload(), save the result, and use that."
        )
    adapter = detect(source, method)
    with reading_ahead():
        checkpoint = adapter.read(source, options or ReadOptions())
    family = family_of(checkpoint.config)
    for module, weight in checkpoint.weights.items():
        if kind := adapter.transposes(family, module):
            checkpoint.weights[module] = replace(weight, transposed=kind)
    adapter.known_keys.note_others(checkpoint, all_settings(source, adapter.own_files))
    return checkpoint


def is_always_quantized(format_name: str | None) -> bool:
    """Whether the format alone tells that a checkpoint has quantized weights."""
    adapter = ADAPTERS.get(format_name or "")
    return adapter is not None and not (adapter.stores_dense_only or adapter.holds_unquantized)
