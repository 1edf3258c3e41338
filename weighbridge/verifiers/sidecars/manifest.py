"""A sidecar's kernel manifest against the known ones, and its pins against the kernels' source."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from weighbridge.formats.turboquant.fields import shown
from weighbridge.formats.turboquant.json_schemas import MANIFEST
from weighbridge.formats.turboquant.manifest import TARGETS
from weighbridge.formats.turboquant.sidecar import Sidecar
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding
from weighbridge.storage.text import read_text, unreadable

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_MAPS = ("block_layout_version", "codebook_hash", "per_block_tolerance", "codebook_hash_source")
_REWRITE = (
    "Write the sidecar again; `weighbridge convert SRC DST --to turboquant` writes the current manifest."
)
_SOURCES_LIMIT = 64


def manifest_findings(sidecar: Sidecar) -> list[Finding]:
    if "kernel_manifest" not in sidecar.document:
        message = "there is no kernel manifest, so the publishing gate refuses this sidecar"
        return [Finding("manifest-absent", "warning", message, sidecar.file, fix=_REWRITE)]
    manifest = sidecar.document["kernel_manifest"]
    findings = list(MANIFEST.check(manifest, sidecar.file, "kernel_manifest"))
    if not any(finding.severity == "error" for finding in findings):
        contents = list(_targets(sidecar, manifest)) or [*_constants(sidecar, manifest), *_pins(manifest)]
        findings += (
            replace(
                each, file=sidecar.file, tensor=f"kernel_manifest.{each.tensor}", fix=each.fix or _REWRITE
            )
            for each in contents
        )
    return findings


def manifest_era(sidecar: Sidecar) -> int:
    """Of a manifest in which no error was found."""
    manifest = sidecar.document.get("kernel_manifest")
    if manifest is None:
        return 0
    if "codebook_hash_source" in manifest:
        return 3
    return 2 if any(map(_DIGEST.fullmatch, manifest["codebook_hash"].values())) else 1


def _targets(sidecar: Sidecar, manifest: Json) -> Iterator[Finding]:
    listed, expected = manifest["kernel_target"], list(sidecar.kind.targets)
    listed = re.findall(r"\w+", listed) if isinstance(listed, str) else listed
    # Only the release audit minds the order.
    if (listed != expected) if sidecar.is_release else (sorted(listed) != sorted(expected)):
        message = "the kernel targets are not those of the method"
        yield Finding(
            "manifest-targets", "error", message, None, "kernel_target", shown(expected), shown(listed)
        )
    for key in _MAPS:
        if key in manifest and manifest[key].keys() != set(expected):
            message, found = "the map does not have one entry for each target", shown(list(manifest[key]))
            yield Finding("manifest-targets", "error", message, None, key, shown(expected), found)


def _constants(sidecar: Sidecar, manifest: Json) -> Iterator[Finding]:
    for name in sidecar.kind.targets:
        known = TARGETS[name]
        if (layout := manifest["block_layout_version"][name]) != known.layout:
            message, place = "the block layout is not the kernel's", f"block_layout_version.{name}"
            yield Finding("manifest-layout", "error", message, None, place, known.layout, shown(layout))
        if (tolerance := manifest["per_block_tolerance"][name]) != known.tolerance:
            message, place = "the tolerance is not the kernel's", f"per_block_tolerance.{name}"
            expected = str(known.tolerance)
            yield Finding("manifest-tolerance", "error", message, None, place, expected, shown(tolerance))
    expected = sidecar.kind.target_class
    if (found := manifest.get("target_class", expected)) != expected:
        message = "the target class is not that of the method"
        yield Finding("manifest-target-class", "error", message, None, "target_class", expected, shown(found))
    if ("target_class" in manifest) != ("codebook_hash_source" in manifest):
        message = "target_class and codebook_hash_source come together or not at all"
        yield Finding("manifest-mixed-eras", "error", message, tensor="target_class")


def _pins(manifest: Json) -> Iterator[Finding]:
    pins, sources = manifest["codebook_hash"], manifest.get("codebook_hash_source")
    era = 3 if sources else 2 if any(map(_DIGEST.fullmatch, pins.values())) else 1
    for name, pin in pins.items():
        known, place = TARGETS[name], f"codebook_hash.{name}"
        known_pins = {1: (known.label,), 2: (known.table_pin,), 3: known.file_pins}
        if pin in known_pins[era]:
            if era == 1:
                message = "the pin is a label, which says nothing of the kernel's content"
                yield Finding("manifest-labels", "warning", message, tensor=place)
        elif any(pin in others for others in known_pins.values()):
            message = "the pin belongs to another era than the rest of the manifest"
            yield Finding("manifest-mixed-eras", "error", message, tensor=place, found=shown(pin))
        elif _DIGEST.fullmatch(pin):
            message, fix = "the digest is not a known one", "Recompute it with --kernel-source DIR."
            yield Finding("manifest-pin-unknown", "warning", message, tensor=place, found=pin, fix=fix)
        else:
            message, expected = "the pin is malformed", "sha256: and 64 hexadecimal digits"
            yield Finding("manifest-pin-malformed", "error", message, None, place, expected, shown(pin))
    pin_of_files: dict[tuple[str, ...], str] = {}
    for name, files in (sources or {}).items():
        if not 1 <= len(files) <= _SOURCES_LIMIT or not all(map(_stays_inside, files)):
            message = f"the sources must be 1 to {_SOURCES_LIMIT} relative paths inside the repository"
            place = f"codebook_hash_source.{name}"
            yield Finding("manifest-source-path", "error", message, tensor=place, found=shown(files))
        if pin_of_files.setdefault(tuple(files), pins[name]) != pins[name]:
            message, place = "two targets have the same sources, but not one digest", f"codebook_hash.{name}"
            expected, found = shown(pin_of_files[tuple(files)]), shown(pins[name])
            yield Finding("manifest-pins-differ", "error", message, None, place, expected, found)


def _stays_inside(name: str) -> bool:
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def recomputed_pin_findings(sidecar: Sidecar, tree: Path) -> Iterator[Finding]:
    """For a sound manifest of era 2 or 3."""
    manifest = sidecar.document["kernel_manifest"]
    sources = manifest.get("codebook_hash_source")
    for name, pin in manifest["codebook_hash"].items():
        known, place = TARGETS[name], f"kernel_manifest.codebook_hash.{name}"
        files = sources[name] if sources else [known.table_file]
        table = None if sources else known.table
        paths = [path for file in files if (path := _locate(tree, file, by_name=not sources))]
        digest = None
        if len(paths) == len(files):
            digest = _table_digest(paths[0], table) if table else _files_digest(paths)
        if digest is None:
            message, fix = (
                "the kernel source lacks what is pinned",
                "Point --kernel-source at the repository's root.",
            )
            wanted = f"{table} in {files[0]}" if table else shown(files)
            yield Finding("pin-source-missing", "error", message, sidecar.file, place, wanted, fix=fix)
        elif digest != pin:
            message = "the kernel source is not the one that was pinned"
            fix = "Check out the revision that the sidecar was written for, or write the sidecar again."
            yield Finding("pin-mismatch", "error", message, sidecar.file, place, digest, pin, fix)


def _locate(tree: Path, file: str, by_name: bool) -> Path | None:
    """Era 2 names no paths, and upstream has moved the files, so the only one of that name will do."""
    try:
        if (tree / file).is_file():
            return tree / file
        matches = [path for path in tree.rglob(PurePosixPath(file).name) if path.is_file()] if by_name else []
    except OSError:
        return None
    return matches[0] if len(matches) == 1 else None


def _files_digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise unreadable(path, error) from error
    return f"sha256:{digest.hexdigest()}"


def _table_digest(path: Path, table: str) -> str | None:
    text = " ".join(read_text(path).split())
    definition = re.search(rf"(static )?const \w+ {table} ?\[[^\]]*\] ?= ?\{{.*?\}} ?;", text)
    return f"sha256:{hashlib.sha256(definition[0].encode()).hexdigest()}" if definition else None
