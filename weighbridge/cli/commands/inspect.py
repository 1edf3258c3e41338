"""`weighbridge inspect`."""

import json
from typing import Annotated

from typer import Option

from weighbridge.cli.options import Base, CheckpointPath
from weighbridge.cli.output import print_findings, print_table, say
from weighbridge.execution.progress import size_text
from weighbridge.ir.findings import Finding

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
    from weighbridge.formats.inspection import inspect

    summary = inspect(path, base=base)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    bits, in_layers = summary["bits_per_weight"], summary["bits_per_quantized_weight"]
    facts = [
        ("format", summary["format"]),
        ("model", f"{summary['model_type'] or 'unknown type'}, {summary['dtype']}"),
        ("parameters", f"{summary['parameters']:,}"),
        ("weight files", f"{len(summary['weight_files']):,} ({size_text(summary['bytes'])})"),
        (
            "bits a weight",
            bits and f"{bits:.2f}" + (f" ({in_layers:.2f} in the quantized layers)" if in_layers else ""),
        ),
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
    if summary["large_dense_tensors"]:
        say()
        dense = [
            (
                each["name"],
                f"{each['tensors']:,}",
                each["dtype"],
                size_text(each["bytes"]),
                f"{each['share']:.0%}",
            )
            for each in summary["large_dense_tensors"]
        ]
        print_table([("large dense tensors", "count", "dtype", "size", "of the model"), *dense])
    print_findings([Finding(**finding) for finding in summary["findings"]])
