"""`weighbridge convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from weighbridge.cli.options import (
    Base,
    BaseBiases,
    Cluster,
    Device,
    Dtype,
    Gpu,
    Reports,
    Runtime,
    TensorParallel,
    Workers,
    completing,
)
from weighbridge.cli.output import finish
from weighbridge.ir.findings import WeighbridgeError

EXAMPLES = """\b
Examples:
  weighbridge convert ./w4a16 ./humming --to humming
  weighbridge convert ./tuned ./tuned-fp8 --like org/model-FP8
  weighbridge convert ./gptq ./served --runtime vllm --gpu a100 --tensor-parallel 2
  weighbridge convert org/model ./w4a16 --to compressed-tensors --scheme w4a16-g128
  weighbridge convert org/model ./mixed --to compressed-tensors --scheme w4a16 --scheme down_proj=w8a16
  weighbridge convert ./quantized.pt ./dense --to dense --base org/model
  weighbridge convert ./gptq ./awq --to awq --dry-run"""

_FORMATS = (
    "compressed-tensors",
    "humming",
    "nvfp4",
    "rotorquant",
    "turboquant",
    "modelopt",
    "fp8",
    "mxfp4",
    "gguf",
    "mlx",
    "gptq",
    "awq",
    "dense",
)


def command(
    source: Annotated[
        str, Argument(metavar="SRC", help="A folder, a file or a Hub id (org/name[@revision]).")
    ],
    destination: Annotated[str, Argument(metavar="DST", help="A new folder, or a .gguf or .pt file.")],
    to: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help=f"{', '.join(_FORMATS)}. Default: the most faithful one that --runtime runs.",
            autocompletion=completing(*_FORMATS),
        ),
    ] = None,
    runtime: Runtime = None,
    gpu: Gpu = None,
    tensor_parallel: TensorParallel = 1,
    dtype: Dtype = None,
    scheme: Annotated[
        list[str] | None,
        Option(
            metavar="[REGEX=]S",
            help="Quantize to w4a16-g64, w4a16-g128-asym, w8a16-channel, fp8, nvfp4, ... "
            "Repeat it as REGEX=S to give the modules that match another scheme; the first match wins.",
        ),
    ] = None,
    like: Annotated[
        str | None,
        Option(
            metavar="CHECKPOINT", help="Quantize a dense SRC to this checkpoint's format, schemes and layers."
        ),
    ] = None,
    include: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Quantize only modules that match. Can be repeated.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="REGEX", help="Leave modules that match as they are. Can be repeated."),
    ] = None,
    allow_lossy: Annotated[
        bool, Option("--allow-lossy", help="Requantize or drop what the target cannot hold.")
    ] = False,
    exact: Annotated[bool, Option("--exact", help="Refuse to round anything.")] = False,
    keep_bits: Annotated[
        bool, Option("--keep-bits", help="Humming: keep the bit width, even if fewer bits would do.")
    ] = False,
    symmetric: Annotated[
        bool, Option("--symmetric", help="Write no zero points, even if that takes more bits.")
    ] = False,
    base: Base = None,
    base_biases: BaseBiases = True,
    model_id: Annotated[
        str | None,
        Option(metavar="ID", help="The original model's Hub id, to record in the output."),
    ] = None,
    splitting_rule: Annotated[
        str | None,
        Option(metavar="NAME", help="For GGUF: llama.cpp's name for how the tokenizer splits text, or none."),
    ] = None,
    calibration: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text to calibrate on: plain, or JSON Lines with `text` or `messages`."),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            metavar="rtn|gptq",
            help="rtn rounds to nearest. Default: gptq with --calibration, else rtn.",
            autocompletion=completing("rtn", "gptq"),
        ),
    ] = None,
    transform: Annotated[
        str,
        Option(
            metavar="identity|hadamard|wush",
            help="Rotate before quantizing.",
            autocompletion=completing("identity", "hadamard", "wush"),
        ),
    ] = "identity",
    activation_quantile: Annotated[
        float | None, Option(metavar="Q", help="The quantile of activations that a static scale covers.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, Option(metavar="N", help="Calibrate on at most this many tokens. Default: 131072.")
    ] = None,
    damping: Annotated[
        float | None,
        Option(metavar="SHARE", help="GPTQ: added to the Hessian's diagonal. Default: 0.01 of its mean."),
    ] = None,
    sidecar: Annotated[
        str | None, Option(metavar="KIND", help="TurboQuant: the settings file to write, fused or turbokv.")
    ] = None,
    kv_bits: Annotated[
        int | None, Option(metavar="N", help="TurboQuant: bits for each cached value.")
    ] = None,
    keys_only: Annotated[
        bool | None, Option("--keys-only/--keys-and-values", help="TurboQuant: what the cache compresses.")
    ] = None,
    skip_layers: Annotated[
        list[str] | None, Option(metavar="0,1,...", help="TurboQuant: layers to leave uncompressed.")
    ] = None,
    head_dim: Annotated[
        int | None, Option(metavar="N", help="TurboQuant: the head size, where the config does not give it.")
    ] = None,
    sidecar_calibration: Annotated[
        str | None,
        Option(metavar="NAME", help="TurboQuant: record the data that the settings were chosen on."),
    ] = None,
    calibration_samples: Annotated[
        int | None, Option(metavar="N", help="TurboQuant: record how many samples of it. Default: 128.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Plan, and write nothing.")] = False,
    no_verify: Annotated[bool, Option("--no-verify", help="Do not read the output back.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace DST once the new output is whole.")
    ] = False,
    max_shard_size: Annotated[
        str, Option(metavar="SIZE", help="The size of a weight file, such as 500MB or 2GiB.")
    ] = "2GB",
    device: Device = None,
    workers: Workers = None,
    cluster: Cluster = None,
    stream: Annotated[
        bool, Option("--stream", help="Read a Hub source piece by piece, with at most 2.4 GB on disk.")
    ] = False,
    report: Reports = None,
) -> None:
    """Convert a checkpoint to another format, and read every weight back before the output gets its name."""
    from weighbridge.converters.convert import convert

    result = convert(
        source,
        destination,
        to,
        runtime=runtime,
        gpu=gpu,
        tensor_parallel=tensor_parallel,
        dtype=dtype,
        scheme=scheme,
        like=like,
        include=include or None,
        exclude=exclude,
        allow_lossy=allow_lossy,
        exact=exact,
        keep_bits=keep_bits,
        symmetric=symmetric,
        base=base,
        base_biases=base_biases,
        model_id=model_id,
        splitting_rule=splitting_rule,
        calibration=calibration,
        method=method,
        transform=transform,
        activation_quantile=activation_quantile,
        calibration_tokens=calibration_tokens,
        damping=damping,
        sidecar=sidecar,
        kv_bits=kv_bits,
        keys_only=keys_only,
        skip_layers=_layer_numbers(",".join(skip_layers)) if skip_layers else None,
        head_dim=head_dim,
        sidecar_calibration=sidecar_calibration,
        calibration_samples=calibration_samples,
        dry_run=dry_run,
        verify=not no_verify,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
        device=device,
        workers=workers,
        cluster=cluster,
        stream=stream,
        report=report,
    )
    if dry_run:
        finish(result, f"PLANNED: {destination} would be {result.fidelity}; nothing was written")
    if not result.passed:
        finish(result, f"FAIL: the output did not pass its checks, so {destination} was not written")
    finish(
        result,
        f"WRITTEN: {destination}, planned as {result.fidelity} and not read back" if no_verify else None,
    )


def _layer_numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",") if word.strip()]
    except ValueError:
        raise WeighbridgeError(
            f"--skip-layers takes layer numbers with commas between them, not {text!r}"
        ) from None
