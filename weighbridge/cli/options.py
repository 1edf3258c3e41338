"""Arguments and options that several commands have."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def completing(*words: str) -> Callable[[], tuple[str, ...]]:
    """What the shell offers for an option's value. The command itself checks what it is given."""
    return lambda: words


Dtype = Annotated[
    str | None,
    Option(
        metavar="D",
        help="bfloat16, float16 or float32. Default: the checkpoint's.",
        autocompletion=completing("bfloat16", "float16", "float32"),
    ),
]
CheckpointPath = Annotated[
    str, Argument(metavar="PATH", help="A folder, a file or a Hub id (org/name[@revision]).")
]
Against = Annotated[str | None, Option(metavar="REF", help="The checkpoint to compare with.")]
Base = Annotated[
    str | None, Option(metavar="MODEL", help="The dense model that supplies what a .pt or GGUF file lacks.")
]
BaseBiases = Annotated[
    bool,
    Option(help="For an NVFP4 state dict: restore the biases that its quantizer dropped, from --base."),
]
Reports = Annotated[
    list[Path] | None,
    Option(
        "--report", metavar="FILE", help="Write a report: .json, .md, .xml (JUnit) or .html. Can be repeated."
    ),
]
Device = Annotated[
    str | None,
    Option(
        metavar="auto|cpu|cuda",
        help="Where to compute. Default: a GPU only for steps that run a model or its kernels.",
        autocompletion=completing("auto", "cpu", "cuda"),
    ),
]
Workers = Annotated[
    int | None, Option(min=1, metavar="N", help="The most threads to use. Default: the cores, up to 32.")
]
Cluster = Annotated[
    str | None,
    Option(
        metavar="ADDRESS", help="Run on a Dask cluster that shares this file system, or on a `local` one."
    ),
]
Runtime = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The runtime that must run it: transformers, vllm, sglang, humming, llama.cpp or mlx.",
        autocompletion=completing("transformers", "vllm", "sglang", "humming", "llama.cpp", "mlx"),
    ),
]
Gpu = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The runtime's GPU: a100, l40s, h100, b200, sm_90 and the like. Default: h100.",
        autocompletion=completing("a100", "l40s", "h100", "h200", "b200"),
    ),
]
TensorParallel = Annotated[
    int, Option(min=1, metavar="N", help="The number of GPUs that will share each layer.")
]
KernelSource = Annotated[
    Path | None,
    Option(metavar="DIR", help="TurboQuant: check the sidecar's kernel hashes against these sources."),
]
