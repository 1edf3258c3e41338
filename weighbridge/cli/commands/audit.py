"""`weighbridge audit`."""

from typing import Annotated

from typer import Argument, Option

from weighbridge.cli import options
from weighbridge.cli.output import finish

EXAMPLES = """\b
Examples:
  weighbridge audit ./model
  weighbridge audit ./model --against ./original --report audit.html
  weighbridge audit org/name --headers-only --runtime vllm --tensor-parallel 4
  weighbridge audit ./models ./other.gguf --report junit.xml

A damaged checkpoint exits with 1, and so does one of several that cannot be audited.
Warnings alone exit with 0."""


def command(
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Folders, files or Hub ids, or a folder of models.")
    ],
    against: options.Against = None,
    base: options.Base = None,
    runtime: options.Runtime = None,
    gpu: options.Gpu = None,
    tensor_parallel: options.TensorParallel = 1,
    headers_only: Annotated[
        bool, Option("--headers-only", help="Read no values. Of a Hub model, download no weights.")
    ] = False,
    kernel_source: options.KernelSource = None,
    workers: options.Workers = None,
    report: options.Reports = None,
) -> None:
    """Find what is wrong with a checkpoint: its files, config, structure and values."""
    from weighbridge.verifiers.audit.audit import audit

    result = audit(
        paths if len(paths) > 1 else paths[0],
        against=against,
        base=base,
        runtime=runtime,
        gpu=gpu,
        tensor_parallel=tensor_parallel,
        headers_only=headers_only,
        kernel_source=kernel_source,
        workers=workers,
        report=report,
    )
    passed = sum(member.passed for member in result.members)
    tally = f"{result.verdict.upper()}: {passed:,} of {result.checkpoint.path} passed"
    finish(result, tally if result.members else None)
