"""`weighbridge.inspect`: a checkpoint's format, schemes and size, from its headers."""

import re
from collections import Counter, defaultdict
from dataclasses import asdict
from typing import NamedTuple

from weighbridge.formats.common.naming import is_recomputed
from weighbridge.formats.opening import Opener
from weighbridge.formats.registry import Location
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import UnsupportedError, fold_findings
from weighbridge.storage.source import Source, find_local

# Of the model's bytes, for all the tensors that differ only in their layer's or expert's number.
_LARGE_SHARE = 0.01
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Size(NamedTuple):
    """Bits count all that is stored for a weight, such as its share of the scales and zero points."""

    parameters: int
    bytes: int
    bits_per_weight: float | None
    bits_per_quantized_weight: float | None


def inspect(path: Location, *, base: Location | None = None) -> Json:
    """What `weighbridge inspect --json` prints. Of a Hub model, only headers and configs are downloaded.

    summary = weighbridge.inspect("model-w4a16")
    print(summary["bits_per_weight"], summary["large_dense_tensors"])
    """
    with Opener(base, needs_side_files=False) as opener:
        try:
            source = None if find_local(path) else opener.remote_source(path)
        except UnsupportedError:  # its files have no headers
            source = None
        source = source or opener.source(path)
        checkpoint = opener.read(source)
        size, files = size_of(source, checkpoint), source.origin.weight_files
        if all(file.is_file() for file in files):
            size = size._replace(bytes=sum(file.stat().st_size for file in files))
        return _summary(checkpoint, size)


def size_of(source: Source, checkpoint: Checkpoint) -> Size:
    """`bytes` leave out the files' headers. The bits also count what a package takes from its base."""
    files, tensors = source.origin.weight_files, checkpoint.tensors.values()
    stored, borrowed = sum(tensor.nbytes for tensor in source.tensors.values()), 0
    if source.package is not None:
        own = set(map(str, files))
        stored = sum(file.stat().st_size for file in files)
        borrowed = sum(tensor.nbytes for tensor in tensors if tensor.file not in own)
    dense = sum(tensor.nbytes for tensor in tensors)
    quantized = sum(weight.size for weight in checkpoint.weights.values())
    parameters = quantized + sum(
        tensor.size for name, tensor in checkpoint.tensors.items() if not is_recomputed(name)
    )
    whole = stored + borrowed
    return Size(parameters, stored, _bits(whole, parameters), _bits(whole - dense, quantized))


def _bits(size: int, count: int) -> float | None:
    return round(8 * size / count, 3) if count else None


def _large_dense_tensors(checkpoint: Checkpoint, size: Size) -> list[Json]:
    """The largest first. A `*` in a name stands for any number."""
    kinds: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) > 1:
            kinds[_NUMBER.sub("*", name), tensor.dtype][name] = tensor.nbytes
    whole = size.parameters * (size.bits_per_weight or 0) / 8
    return [
        {
            "name": kind if len(sizes) > 1 else next(iter(sizes)),
            "dtype": dtype,
            "tensors": len(sizes),
            "bytes": sizes.total(),
            "share": round(sizes.total() / whole, 4),
        }
        for (kind, dtype), sizes in sorted(kinds.items(), key=lambda entry: -entry[1].total())
        if 0 < _LARGE_SHARE * whole <= sizes.total()
    ]


def _summary(checkpoint: Checkpoint, size: Size) -> Json:
    names = {scheme: str(scheme) for scheme in {weight.scheme for weight in checkpoint.weights.values()}}
    schemes: dict[str, dict[str, int]] = defaultdict(lambda: {"modules": 0, "parameters": 0})
    for weight in checkpoint.weights.values():
        schemes[names[weight.scheme]]["modules"] += 1
        schemes[names[weight.scheme]]["parameters"] += weight.size
    files, cache = checkpoint.origin.weight_files, checkpoint.kv_cache
    findings = fold_findings(checkpoint.notes)
    return {
        "schema_version": 1,
        "path": checkpoint.origin.label,
        "hub_commit": checkpoint.origin.commit,
        "format": checkpoint.format,
        "model_type": checkpoint.config.get("model_type"),
        "dtype": CONFIG_NAMES[checkpoint.dtype],
        **size._asdict(),
        "weight_files": [file.name for file in files],
        "side_files": sorted(checkpoint.side_files),
        "other_tensors": len(checkpoint.tensors),
        "large_dense_tensors": _large_dense_tensors(checkpoint, size),
        "kv_cache": str(cache.scheme) if cache and cache.scheme else None,
        "schemes": dict(schemes),
        "modules": {
            name: {"scheme": names[w.scheme], "shape": list(w.shape)}
            for name, w in checkpoint.weights.items()
        },
        "findings": [asdict(finding) | {"examples": list(finding.examples)} for finding in findings],
    }
