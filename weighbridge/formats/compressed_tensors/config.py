"""Which config group a module belongs to."""

from collections.abc import Iterable
from dataclasses import dataclass

from weighbridge.formats.compressed_tensors.arguments import WeightArguments, parse_group, preset
from weighbridge.formats.matching import Patterns
from weighbridge.formats.naming import with_loader_names
from weighbridge.formats.settings import Settings
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.modules import is_embedding

_FORMATS = (
    "dense",
    "fakequant",
    "mixed-precision",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp6-pack-quantized",
    "mxfp8-quantized",
)
_DECOMPRESS = (
    "Decompress the model with the compressed-tensors release that wrote it, save it, and convert that."
)


class Targets:
    """Exact names, `re:` patterns and class names, ranked as the library ranks them."""

    def __init__(self, entries: Iterable[str], file: str) -> None:
        self._names = set(entries)
        self._expressions = sorted(entry for entry in self._names if entry.startswith("re:"))
        self._patterns = Patterns((entry[3:] for entry in self._expressions), file)
        self.classes = sorted(entry for entry in self._names if entry[:1].isupper() and entry.isidentifier())

    def by_name(self, module: str) -> str | None:
        if module in self._names:
            return module
        index = self._patterns.first(module)
        return None if index is None else self._expressions[index]

    def by_any_name(self, module: str) -> str | None:
        """Configs name modules as transformers has them in memory, which may differ from the file."""
        if entry := self.by_name(module):
            return entry
        aliases = (
            ()
            if module.startswith("model.layers.") and not module.endswith(".gate")
            else with_loader_names([module])
        )
        return next(filter(None, map(self.by_name, sorted(aliases))), None)

    def by_class(self, module: str) -> str | None:
        wanted = "Embedding" if is_embedding(module) else "Linear"
        return wanted if wanted in self._names else None

    def match(self, module: str) -> bool:
        return bool(self.by_any_name(module) or self.by_class(module))


@dataclass(frozen=True)
class Config:
    settings: Settings
    groups: dict[str, WeightArguments | None]
    targets: Targets
    ignore: Targets
    # Groups that quantize activations alone, as written.
    weightless_groups: Json

    def arguments(self, *names: str) -> WeightArguments | None:
        """The arguments for a module that is known to be quantized, under any of its names."""
        entry = next(filter(None, map(self.targets.by_any_name, names)), None) or self.targets.by_class(
            names[0]
        )
        if entry is not None:
            return self.groups[entry]
        # A class of the model's own may be the one meant; that is certain only if all such groups agree.
        choices = {self.groups[name] for name in self.targets.classes if name not in ("Linear", "Embedding")}
        choices.discard(None)
        return choices.pop() if len(choices) == 1 else None

    def declares_quantized(self, module: str) -> bool:
        entry = self.targets.by_any_name(module) or self.targets.by_class(module)
        return entry is not None and self.groups[entry] is not None and not self.ignore.match(module)


def parse_config(settings: Settings) -> Config:
    _refuse_sparsity(settings)
    if settings.has("quantization_config") and not settings.has("config_groups"):
        settings = settings.section("quantization_config")
    _check_format(settings)
    groups: dict[str, WeightArguments | None] = {}
    weightless = {}
    sections = settings.section("config_groups")
    for name, value in sections.values.items():
        if isinstance(value, list):
            arguments, targets = preset(name), sections.names(name)
            if arguments is None and name.upper() != "UNQUANTIZED":
                raise UnsupportedError(
                    f"{settings.file}: the preset {name!r} is not supported. {_DECOMPRESS}"
                )
        else:
            group = sections.section(name)
            _check_format(group)
            arguments, targets = parse_group(group), group.names("targets")
            if arguments is None and (group.has("input_activations") or group.has("output_activations")):
                weightless[name] = value
        groups.update(dict.fromkeys(targets, arguments))
    ignore = Targets(settings.names("ignore"), settings.file)
    return Config(settings, groups, Targets(groups, settings.file), ignore, weightless)


def _check_format(settings: Settings) -> None:
    name = settings.text("format", "dense").replace("_", "-")
    if name not in _FORMATS:
        raise UnsupportedError(f"{settings.file}: the format {name!r} is not supported. {_DECOMPRESS}")


def _refuse_sparsity(settings: Settings) -> None:
    for key in ("sparsity_config", "moe_sparsity_config"):
        # A `dense` sparse model stores its zeros like any other value.
        name = settings.section(key).text("format", "dense")
        if name != "dense":
            raise UnsupportedError(
                f"{settings.file}: the sparse format {name!r} is not supported. {_DECOMPRESS}"
            )
