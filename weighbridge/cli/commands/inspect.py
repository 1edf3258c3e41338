"""`weighbridge inspect`."""

import json
from collections import defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from weighbridge.cli.options import Base, CheckpointPath
from weighbridge.cli.output import print_findings, print_table, say
from weighbridge.execution.progress import size_text
from weighbridge.ir.findings import UnsupportedError, fold_findings

if TYPE_CHECKING:
    from weighbridge.ir.checkpoint import Checkpoint

EXAMPLES = """\b
Examples:
  weighbridge inspect ./model
  weighbridge inspect ./quantized.pt --base org/model --json"""


def command(
    path: CheckpointPath,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every quantized module.")] = False,
    base: Base = None,
) -> None:
    """Show a checkpoint's format, schemes and size, from its headers."""
    checkpoint, size = _open(path, base)
    summary = _summary(checkpoint, size)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    facts = [
        ("format", summary["format"]),
        ("model", f"{summary['model_type'] or 'unknown type'}, {summary['dtype']}"),
        ("parameters", f"{summary['parameters']:,}"),
        ("weight files", f"{len(summary['weight_files']):,} ({size_text(summary['bytes'])})"),
        ("other tensors", f"{summary['other_tensors']:,}"),
        ("KV cache", summary["kv_cache"]),
        ("side files", ", ".join(summary["side_files"])),
    ]
    print_table([fact for fact in facts if fact[1]])
    if summary["schemes"]:
        say()
        rows = [
            (name, f"{entry['modules']:,}", f"{entry['parameters']:,}")
            for name, entry in summary["schemes"].items()
        ]
        print_table([("scheme", "modules", "parameters"), *rows])
    print_findings(fold_findings(checkpoint.notes))


def _open(path: str, base: str | None) -> tuple["Checkpoint", int]:
    """The checkpoint and its size. A Hub model's weights are downloaded only if they have no headers."""
    from weighbridge.formats.opening import Opener
    from weighbridge.storage.source import find_local

    with Opener(base, needs_side_files=False) as opener:
        try:
            remote = None if find_local(path) else opener.remote_source(path)
        except UnsupportedError:
            remote = None
        if remote is not None:
            return opener.read(remote), sum(tensor.nbytes for tensor in remote.tensors.values())
        checkpoint = opener.open(path)
        return checkpoint, sum(file.stat().st_size for file in checkpoint.origin.weight_files)


def _summary(checkpoint: "Checkpoint", size: int) -> dict[str, Any]:
    from weighbridge.ir.dtypes import CONFIG_NAMES

    names = {scheme: str(scheme) for scheme in {weight.scheme for weight in checkpoint.weights.values()}}
    schemes: dict[str, dict[str, int]] = defaultdict(lambda: {"modules": 0, "parameters": 0})
    for weight in checkpoint.weights.values():
        schemes[names[weight.scheme]]["modules"] += 1
        schemes[names[weight.scheme]]["parameters"] += weight.size
    files, cache = checkpoint.origin.weight_files, checkpoint.kv_cache
    return {
        "schema_version": 1,
        "path": checkpoint.origin.label,
        "hub_commit": checkpoint.origin.commit,
        "format": checkpoint.format,
        "model_type": checkpoint.config.get("model_type"),
        "dtype": CONFIG_NAMES[checkpoint.dtype],
        "parameters": sum(entry["parameters"] for entry in schemes.values())
        + sum(tensor.size for tensor in checkpoint.tensors.values()),
        "bytes": size,
        "weight_files": [file.name for file in files],
        "side_files": sorted(checkpoint.side_files),
        "other_tensors": len(checkpoint.tensors),
        "kv_cache": str(cache.scheme) if cache and cache.scheme else None,
        "schemes": schemes,
        "modules": {
            name: {"scheme": names[w.scheme], "shape": w.shape} for name, w in checkpoint.weights.items()
        },
        "findings": [asdict(finding) for finding in fold_findings(checkpoint.notes)],
    }
