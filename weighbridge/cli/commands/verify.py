"""`weighbridge verify`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from weighbridge.cli.options import (
    Against,
    Base,
    BaseBiases,
    CheckpointPath,
    Cluster,
    Device,
    Gpu,
    KernelSource,
    Reports,
    Runtime,
    TensorParallel,
    Workers,
    completing,
)
from weighbridge.cli.output import finish

EXAMPLES = """\b
Examples:
  weighbridge verify ./humming --against ./w4a16 --report report.json
  weighbridge verify ./humming --checks forward --backend humming
  weighbridge verify ./w4a16 --against org/model --checks weights,model
  weighbridge verify ./w4a16 --checks serve --runtime vllm --runtime-path ~/vllm/bin/python"""


def command(
    path: CheckpointPath,
    against: Against = None,
    checks: Annotated[
        list[str] | None,
        Option(
            metavar="LIST",
            help="Some of audit,weights,forward,model,kv,serve. Default: all but model and serve.",
        ),
    ] = None,
    layers: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Check only modules that match. Can be repeated.")
    ] = None,
    allow_lossy: Annotated[
        bool, Option("--allow-lossy", help="Accept differences that quantizing again explains.")
    ] = False,
    backend: Annotated[
        str,
        Option(
            metavar="auto|cpu|triton|humming",
            help="The kernels to check.",
            autocompletion=completing("auto", "cpu", "triton", "humming"),
        ),
    ] = "auto",
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Text for the model, kv and serve checks.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=2, metavar="N", help="Use at most this much of the text.")
    ] = None,
    runtime: Runtime = None,
    runtime_path: Annotated[
        Path | None,
        Option(metavar="PATH", help="For the serve check: the runtime's own Python, or folder of programs."),
    ] = None,
    gpu: Gpu = None,
    tensor_parallel: TensorParallel = 1,
    kernel_source: KernelSource = None,
    base: Base = None,
    base_biases: BaseBiases = True,
    device: Device = None,
    workers: Workers = None,
    cluster: Cluster = None,
    report: Reports = None,
) -> None:
    """Check a checkpoint: on its own, against a reference, and through real kernels."""
    from weighbridge.verifiers.verify import verify

    finish(
        verify(
            path,
            against,
            checks=",".join(checks) if checks else None,
            layers=layers or None,
            allow_lossy=allow_lossy,
            backend=backend,
            text=text,
            max_tokens=max_tokens,
            runtime=runtime,
            runtime_path=runtime_path,
            gpu=gpu,
            tensor_parallel=tensor_parallel,
            kernel_source=kernel_source,
            base=base,
            base_biases=base_biases,
            device=device,
            workers=workers,
            cluster=cluster,
            report=report,
        )
    )
