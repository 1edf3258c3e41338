"""Finding and reading sidecars, and the cache settings that they hold."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from weighbridge.formats.turboquant.fields import MEND, shown
from weighbridge.formats.turboquant.json_schemas import FUSED, KINDS, RELEASE, TURBOQUANT_KINDS, Kind
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import CheckpointError, Finding, WeighbridgeError, damaged
from weighbridge.storage.inventory import find_name
from weighbridge.storage.text import parse_json, read_text

SIDECAR_BYTES = 1 << 20
# The folders of a bundle in which its publishing gate looks.
BUNDLE_FOLDERS = ("", "text/", "mtp/", "evals/", "quantization/")


@dataclass(frozen=True)
class Recipe:
    """The cache that a TurboQuant sidecar describes."""

    kind: Kind
    bits: int = 4
    # "boundary": values stay dense in the first two and the last two attention layers.
    compress_values: bool | Literal["boundary"] = True
    skip_layers: tuple[int, ...] = ()
    seed: int = 42
    residual_length: int = 0


@dataclass(frozen=True)
class Sidecar:
    path: Path
    kind: Kind
    document: Json

    @property
    def file(self) -> str:
        return str(self.path)

    @property
    def is_stand_in(self) -> bool:
        return self.document.get("status") == "local-standin" or self.document.get("publishEligible") is False

    @property
    def is_release(self) -> bool:
        """Whether this is a bundle's release record alone, with no geometry and no settings."""
        has_recipe = self.document.keys() & {"head_dim", "recipe"}
        return self.document.get("status") == "release-sidecar" and not has_recipe

    @property
    def head_dim_override(self) -> int | None:
        """Of a sidecar whose fields are sound."""
        return self.document.get("recipe", {}).get("head_dim") if self.kind is FUSED else None

    def field_findings(self) -> Iterator[Finding]:
        """What is wrong with single fields, outside the manifest. Without an error, all can be read."""
        if self.is_stand_in:
            message = "this is a placeholder that must not be published, not a sidecar"
            fix = "Delete it, and write a real one with `weighbridge convert SRC DST --to turboquant`."
            reasons = self.document.get("publishBlockingReasons")
            found = shown(reasons) if reasons else None
            yield Finding("sidecar-stand-in", "error", message, self.file, found=found, fix=fix)
            return
        document = {key: value for key, value in self.document.items() if key != "kernel_manifest"}
        yield from (RELEASE if self.is_release else self.kind.fields).check(document, self.file)
        method = document.get("method")
        if isinstance(method, str) and method != self.kind.method:
            message = "the method is not the one that the file's name stands for"
            expected, found = shown(self.kind.method), shown(method)
            yield Finding("sidecar-method", "error", message, self.file, "method", expected, found, MEND)

    def recipe(self) -> Recipe:
        """The settings of a TurboQuant sidecar. Raises if a field is damaged."""
        for finding in self.field_findings():
            if finding.severity == "error":
                raise CheckpointError(finding)
        if self.is_release:
            raise WeighbridgeError(f"{self.file} is a bundle's release record, which holds no cache settings")
        document = self.document
        if self.kind is FUSED:
            return Recipe(FUSED, document["recipe"]["bits"], document["recipe"]["compress_v"])
        return Recipe(
            self.kind,
            document["nbits"],
            skip_layers=tuple(document["skip_layers"]),
            seed=document["base_seed"],
            residual_length=document["residual_length"],
        )


def find_sidecars(files: Mapping[str, Path]) -> list[tuple[Kind, Path]]:
    """The sidecars among a model's or a bundle's files, which are given by relative path."""
    places = [(kind, find_name(files, folder + kind.file)) for folder in BUNDLE_FOLDERS for kind in KINDS]
    return [(kind, files[name]) for kind, name in places if name]


def cache_sidecar_names(files: Mapping[str, Path]) -> dict[Kind, str]:
    """The TurboQuant sidecars that lie beside a model's config, the preferred one first."""
    return {kind: name for kind in TURBOQUANT_KINDS if (name := find_name(files, kind.file))}


def find_recipe(files: Mapping[str, Path]) -> tuple[Sidecar, Recipe] | None:
    """The sidecar by which a model is run, if it has one that holds settings."""
    for kind, name in cache_sidecar_names(files).items():
        sidecar = read_sidecar(kind, files[name])
        if sidecar.is_stand_in or not sidecar.is_release:
            return sidecar, sidecar.recipe()
    return None


def read_sidecar(kind: Kind, path: Path) -> Sidecar:
    """Stricter than a config: the gates that read sidecars are in several languages, whose parsers differ."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise damaged("json-invalid", "a key is given twice", file=path, found=shown(key), fix=MEND)
            seen.add(key)

    def refuse_non_finite(literal: str) -> None:
        if not math.isfinite(float(literal)):
            raise damaged("json-invalid", "a number is not finite", file=path, found=literal[:40], fix=MEND)

    text = read_text(path, SIDECAR_BYTES)
    document = parse_json(text, path)
    json.loads(
        text,
        object_pairs_hook=refuse_repeats,
        parse_float=refuse_non_finite,
        parse_constant=refuse_non_finite,
    )
    return Sidecar(path, kind, document)
