"""auto-round's settings: a packing, one scheme for the model, and `extra_config` to override it."""

import re
from dataclasses import dataclass
from typing import Literal

from weighbridge.families import family_of
from weighbridge.formats.common.companion import read_companion
from weighbridge.formats.common.gptq_keys import TOOL_RECORDS
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.packed_words import V1, V2
from weighbridge.formats.common.settings import (
    KnownKeys,
    Settings,
    find_quantization,
    refuse_unstored_rotation,
)
from weighbridge.ir.findings import Finding, UnsupportedError, damaged
from weighbridge.storage.source import Source

COMPANION = "quantization_config.json"
INTERLEAVED, MINIFLOATS = "awq", "floats"
# By what follows `auto_round:`. Each integer packing is named after the format whose layout it has.
_PACKINGS = {
    **dict.fromkeys(("auto_gptq", "gptq"), V1),
    **dict.fromkeys(("", "gptqmodel"), V2),
    **dict.fromkeys(("auto_awq", "awq"), INTERLEAVED),
    **dict.fromkeys(("fp8", "llm_compressor"), MINIFLOATS),
}
_SCHEME = KnownKeys("bits group_size sym data_type act_bits act_data_type act_group_size act_sym act_dynamic")
KEYS = (
    _SCHEME
    | _SCHEME.under("extra_config.*")
    | TOOL_RECORDS
    | KnownKeys(
        """packing_format static_kv_dtype static_kv_granularity static_attention_granularity model_free
        activation_scheme=dynamic fmt=e4m3 weight_block_size extra_config.*.scale_dtype desc_act=false"""
    )
)
_LAYOUT_KEYS = ("packing_format", "bits", "group_size", "sym", "data_type", "extra_config")
_MODULE_NAME = re.compile(r"[\w.]+")


@dataclass(frozen=True, slots=True)
class Declared:
    """What the config says of one module, and by which of its means."""

    settings: Settings
    origin: Literal["name", "pattern", "default"]

    @property
    def bits(self) -> int:
        return self.settings.integer("bits", least=1, most=32)

    @property
    def is_dense(self) -> bool:
        return self.bits >= 16

    @property
    def activation_bits(self) -> int | None:
        bits = self.settings.integer("act_bits", 16, least=1, most=32)
        return bits if bits < 16 else None


class Config:
    def __init__(self, source: Source) -> None:
        main, companion = (
            find_quantization(source.config, source.config_file),
            read_companion(source, COMPANION),
        )
        settings = main or companion
        if settings is None:
            raise damaged("file-missing", "the file is missing", file=COMPANION, fix="Download it again.")
        self.settings, self._extra = settings, settings.section("extra_config")
        for section in (settings, *map(self._extra.section, self._extra.values)):
            refuse_unstored_rotation(section)
        if settings.has("static_attention_dtype"):
            raise self.unsupported("static_attention_dtype")
        self.packing = self._packing()
        self._family = family_of(source.config)
        self.default = Declared(settings, "default")
        self._expressions = [key for key in self._extra.values if not _MODULE_NAME.fullmatch(key)]
        self._patterns = Patterns((f".*?(?:{key})" for key in self._expressions), settings.file)
        others = companion.values if companion else settings.values
        if differing := [key for key in _LAYOUT_KEYS if others.get(key) != settings.values.get(key)]:
            message, fix = (
                f"{COMPANION} disagrees with config.json, which was followed",
                "Make the two agree.",
            )
            found = ", ".join(differing)
            source.notes.append(
                Finding("config-conflict", "warning", message, settings.file, found=found, fix=fix)
            )

    def declared(self, module: str) -> Declared:
        """The entry with the module's name, or else the first pattern that is found in it."""
        names = [module, *sorted(self._family.loader_names([module]))]
        if key := next((name for name in names if name in self._extra.values), None):
            return Declared(self._overridden(key), "name")
        index = min((i for i in map(self._patterns.first, names) if i is not None), default=None)
        return (
            self.default if index is None else Declared(self._overridden(self._expressions[index]), "pattern")
        )

    def covers(self, module: str) -> bool:
        """Whether the module lies in a block that was to be quantized."""
        listed = self.settings.values.get("block_name_to_quantize") or ""
        blocks = listed.split(",") if isinstance(listed, str) else listed if isinstance(listed, list) else []
        starts = tuple(block.strip() for block in blocks if isinstance(block, str))
        return any(name.startswith(starts) for name in self._family.loader_names([module]))

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.settings.file}: auto-round's {what} is not supported. "
            "Export the model from auto-round again, with format='llm_compressor'."
        )

    def _overridden(self, key: str) -> Settings:
        entry = self._extra.section(key)
        present = {name: value for name, value in entry.values.items() if value is not None}
        return Settings({**self.settings.values, **present}, entry.file, entry.where)

    def _packing(self) -> str:
        # Early releases named it `backend`, with a kernel's name at the end.
        key = "packing_format" if self.settings.has("packing_format") else "backend"
        label = self.settings.text(key, "auto")
        if label == "auto":
            return V1
        layout = label.removeprefix("auto_round").removeprefix(":").partition(":")[0]
        if layout not in _PACKINGS:
            raise self.unsupported(f"{key} {label[:80]!r}")
        return _PACKINGS[layout]
