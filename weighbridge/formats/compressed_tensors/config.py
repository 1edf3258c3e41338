"""Which config group a module belongs to."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from weighbridge.families import Family
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.naming import fold, loader_names
from weighbridge.formats.common.settings import Settings, refuse_unstored_rotation
from weighbridge.formats.compressed_tensors.arguments import WeightArguments, parse_group, preset
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.name_order import natural_key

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

    def __init__(self, entries: Iterable[str], file: str, family: Family) -> None:
        self._names, self._family = set(entries), family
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
        if not self._names:
            return None
        return self.by_name(module) or next(
            filter(None, map(self.by_name, sorted(self._family.other_names(module)))), None
        )

    def by_class(self, module: str) -> str | None:
        wanted = "Embedding" if self._family.is_embedding(module) else "Linear"
        return wanted if wanted in self._names else None

    def entry(self, module: str) -> str | None:
        return self.by_any_name(module) or self.by_class(module)

    def match(self, module: str) -> bool:
        return self.entry(module) is not None


@dataclass(frozen=True)
class Config:
    settings: Settings
    groups: dict[str, WeightArguments | None]
    targets: Targets
    ignore: Targets
    # Groups that quantize activations alone, as written.
    weightless_groups: Json
    family: Family

    def arguments(self, *names: str) -> WeightArguments | None:
        """The arguments for a module that is known to be quantized, under any of its names."""
        by_name = map(self.targets.by_any_name, dict.fromkeys(names))
        entry = next(filter(None, by_name), None) or self.targets.by_class(names[0])
        if entry is not None:
            return self.groups[entry]
        # A class of the model's own may be the one meant; that is certain only if all such groups agree.
        choices = {self.groups[name] for name in self.targets.classes if name not in ("Linear", "Embedding")}
        choices.discard(None)
        return choices.pop() if len(choices) == 1 else None

    def declares_quantized(self, module: str) -> bool:
        entry = self.targets.entry(module)
        return entry is not None and self.groups[entry] is not None and not self.ignore.match(module)

    def weightless_groups_by_name(self, quantized: Iterable[str], dense: Iterable[str]) -> Json:
        """Those groups with the matrices that they won named exactly, so that they fit beside any targets."""
        if not self.weightless_groups:
            return {}
        winners = {module: self.targets.entry(module) for module in dense if not self.ignore.match(module)}
        matrices = self.family.loader_names([*quantized, *winners])
        groups = {}
        for name, group in self.weightless_groups.items():
            entries = self.settings.section("config_groups").section(name).names("targets")
            won = [module for module, entry in winners.items() if entry in entries and not self.groups[entry]]
            others = [
                e
                for e in entries
                if not any(map(Targets([e], self.settings.file, self.family).match, matrices))
            ]
            if targets := others + sorted(self.family.loader_names(won), key=natural_key):
                groups[name] = {**group, "targets": targets}
        return groups


def parse_config(settings: Settings, family: Family) -> Config:
    _refuse_sparsity(settings)
    if settings.has("quantization_config") and not settings.has("config_groups"):
        settings = settings.section("quantization_config")
    _check_format(settings)
    refuse_unstored_rotation(settings)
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
    covered, ignore = (Targets(names, settings.file, family) for names in (groups, settings.names("ignore")))
    return Config(settings, groups, covered, ignore, weightless, family)


def target_patterns(modules: Collection[str], everything: set[str], checkpoint: Checkpoint) -> list[str]:
    """Entries that match these modules under any loader's names, and no other of `everything`."""
    if not modules:
        return []
    chosen, others = (loader_names(checkpoint, names) for names in (modules, everything - set(modules)))
    return [f"re:{pattern}" for pattern in fold(chosen, others)]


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
