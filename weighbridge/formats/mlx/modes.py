"""MLX's four modes of quantization, and the section of the config that gives each module one."""

from collections.abc import Mapping
from dataclasses import dataclass

from weighbridge.formats.common.settings import Settings, find_quantization, quantization_sections
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import FP4, FP8, Scheme
from weighbridge.storage.source import Source

KEY = "quantization"
AFFINE = "affine"
AFFINE_BITS = (1, 2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)
FLOAT_MODES = {
    "mxfp4": Scheme(FP4, 1, 32, "F8_E8M0"),
    "mxfp8": Scheme(FP8, 1, 32, "F8_E8M0"),
    "nvfp4": Scheme(FP4, 1, 16, "F8_E4M3"),
}
_FIELDS = ("group_size", "bits", "mode")


@dataclass(frozen=True, slots=True)
class Mode:
    name: str
    bits: int
    group_size: int

    @staticmethod
    def of(scheme: Scheme) -> "Mode":
        bits, width = scheme.element.bits, scheme.cell_columns
        return Mode(AFFINE if scheme.element.kind == "int" else _float_mode(bits, width), bits, width)

    @staticmethod
    def parse(settings: Settings) -> "Mode":
        name = settings.text("mode", AFFINE)
        if name != AFFINE and name not in FLOAT_MODES:
            raise UnsupportedError(
                f"{settings.file}: {settings.where}: the mode {name[:40]!r} is not supported"
            )
        own = FLOAT_MODES.get(name)
        bits, width = (own.element.bits, own.cell_columns) if own else (4, 64)
        mode = Mode(name, settings.integer("bits", bits), settings.integer("group_size", width))
        if not mode.exists:
            raise settings.invalid(f"{settings.where} is no quantization that MLX has", mode.to_json())
        return mode

    @staticmethod
    def by_shapes(words: int, groups: int, columns: int, has_byte_scales: bool) -> "Mode | None":
        """The one that fits a row of so many columns."""
        bits, width = 32 * words // columns, columns // max(groups, 1)
        mode = Mode(_float_mode(bits, width) if has_byte_scales else AFFINE, bits, width)
        return mode if mode.exists and (bits * columns, width * groups) == (32 * words, columns) else None

    @property
    def exists(self) -> bool:
        if self.name == AFFINE:
            return self.bits in AFFINE_BITS and self.group_size in AFFINE_GROUPS
        return self.name in FLOAT_MODES and self.name == _float_mode(self.bits, self.group_size)

    def to_json(self) -> Json:
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.name}


class Declared:
    """Modules go by mlx-lm's names."""

    def __init__(self, settings: Settings) -> None:
        for key in ("bits", "group_size"):
            settings.integer(key)
        self.usual = Mode.parse(settings)
        # None: the module is declared dense.
        self.overrides: dict[str, Mode | None] = {}
        for key, value in settings.values.items():
            if isinstance(value, Mapping) and value:
                self.overrides[key] = Mode.parse(settings.section(key))
            elif _is_switch(key, value):
                self.overrides[key] = self.usual if value else None

    @staticmethod
    def of(source: Source) -> "Declared | None":
        if source.config.get(KEY) is not None:
            return Declared(Settings(source.config[KEY], source.config_file, KEY))
        settings = find_quantization(source.config, source.config_file)
        return Declared(settings) if settings else None


def unknown_keys(source: Source) -> Json:
    """Those of the section, and of its copy, that are neither a mode's nor a module's."""
    found: Json = {}
    copies = (settings.values for settings in quantization_sections(source.config, source.config_file))
    for section in (source.config.get(KEY) or {}, *copies):
        for key, value in section.items():
            if isinstance(value, Mapping):
                found |= {f"{key}.{inner}": each for inner, each in value.items() if inner not in _FIELDS}
            elif key not in _FIELDS and not _is_switch(key, value):
                found[key] = value
    return found


def _is_switch(key: str, value: object) -> bool:
    """Whether an entry says of a module only whether it is quantized."""
    return isinstance(value, bool) and ("." in key or key == "lm_head")


def _float_mode(bits: int, width: int) -> str:
    cells = {(scheme.element.bits, scheme.cell_columns): name for name, scheme in FLOAT_MODES.items()}
    return cells.get((bits, width), "")
