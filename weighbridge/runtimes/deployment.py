"""Where a model is to be served: on which GPU, and on how many."""

import re
from dataclasses import dataclass

from weighbridge.ir.findings import WeighbridgeError

AMPERE, ADA, HOPPER, BLACKWELL = 80, 89, 90, 100
_MODELS = {
    75: "t4",
    AMPERE: "a100 a800 a30",
    86: "a10 a10g a40 a6000 rtx3090",
    ADA: "l4 l20 l40 l40s rtx4090",
    HOPPER: "h100 h200 h800 h20 gh200",
    BLACKWELL: "b100 b200 gb200",
    103: "b300 gb300",
    120: "rtx5090 rtxpro6000",
    121: "gb10",
}
_CAPABILITIES = {name: capability for capability, names in _MODELS.items() for name in names.split()}
_OLDEST = min(_MODELS)
GPU_NEEDS_RUNTIME = "--gpu says which kernels a runtime has: name the runtime with --runtime"


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    # CUDA's compute capability, as in `sm_90`.
    capability: int

    def __str__(self) -> str:
        return self.name


DEFAULT_GPU = Gpu("h100", HOPPER)


def find_gpu(given: str) -> Gpu:
    """A GPU by its model, such as `a100` or `RTX 4090`, or by its compute capability, such as `sm_90`."""
    name = re.sub(r"[\s_-]|^\s*nvidia", "", given.lower())
    if name in _CAPABILITIES:
        return Gpu(name, _CAPABILITIES[name])
    if (match := re.fullmatch(r"sm([0-9]{2,3})[af]?", name)) and int(match[1]) >= _OLDEST:
        return Gpu(f"sm_{match[1]}", int(match[1]))
    raise WeighbridgeError(
        f"--gpu {given!r} is not one of {', '.join(_CAPABILITIES)}, "
        f"or a compute capability from sm_{_OLDEST} on, such as sm_90"
    )


@dataclass(frozen=True, slots=True)
class Deployment:
    gpu: Gpu = DEFAULT_GPU
    tensor_parallel: int = 1

    @staticmethod
    def of(gpu: str | None = None, tensor_parallel: int = 1) -> "Deployment":
        """From the options `--gpu` and `--tensor-parallel`."""
        if tensor_parallel < 1:
            raise WeighbridgeError(f"--tensor-parallel must be at least 1, not {tensor_parallel}")
        return Deployment(DEFAULT_GPU if gpu is None else find_gpu(gpu), tensor_parallel)
