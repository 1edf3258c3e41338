"""Which kernel runs the check. One that was asked for by name runs, or the check does not."""

import ctypes
import platform
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import WeighbridgeError

BACKENDS = ("auto", "cpu", "triton", "humming")
_INSTALL = "Install it with `pip install 'weighbridge[gpu]'`, or pass --backend cpu."


@dataclass(frozen=True, slots=True)
class Backend:
    name: str
    # As torch names it, and as a report does.
    device: str
    device_name: str
    # Why `auto` did not take a GPU kernel that this machine might have run.
    passed_over: str | None = None


def choose_backend(name: str, checkpoint: Checkpoint) -> Backend:
    if name not in BACKENDS:
        raise WeighbridgeError(f"--backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    if name in ("triton", "humming"):
        return _triton() if name == "triton" else _humming(checkpoint)
    reasons: list[str] = []
    if name == "auto" and _gpu_name() is not None:
        for gpu_backend in ("humming", "triton") if checkpoint.format == "humming" else ("triton",):
            try:
                found = choose_backend(gpu_backend, checkpoint)
                return Backend(found.name, found.device, found.device_name, " ".join(reasons) or None)
            except WeighbridgeError as error:
                reasons.append(str(error))
    return Backend("cpu", "cpu", f"CPU ({platform.machine()})", " ".join(reasons) or None)


def humming_folder(checkpoint: Checkpoint) -> Path:
    root = checkpoint.origin.root
    return root.parent if root.is_file() else root


def _triton() -> Backend:
    _require("triton", "weighbridge.kernels.triton.launch", "triton")
    from weighbridge.kernels.triton.launch import INTERPRETED

    if INTERPRETED:
        return Backend("triton", "cpu", "Triton's interpreter")
    return _on_gpu("triton")


def _humming(checkpoint: Checkpoint) -> Backend:
    if checkpoint.format != "humming":
        raise WeighbridgeError(
            f"--backend humming loads Humming checkpoints, and this one is {checkpoint.format}. "
            "Convert it with `weighbridge convert SRC DST --to humming`, or pass --backend triton."
        )
    backend = _on_gpu("humming")
    _require("humming", "weighbridge.kernels.humming", "humming-kernels")
    return backend


def _on_gpu(name: str) -> Backend:
    if (gpu := _gpu_name()) is None:
        raise WeighbridgeError(
            f"--backend {name} needs a CUDA device, and torch sees none. Pass --backend cpu."
        )
    return Backend(name, "cuda", gpu)


def _require(name: str, module: str, package: str) -> None:
    try:
        import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        message = f"--backend {name} needs {package}, which did not load ({error})."
        raise WeighbridgeError(f"{message} {_INSTALL}") from error


def has_gpu_driver() -> bool:
    """Importing torch takes seconds, which a machine with no driver need not spend."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _gpu_name() -> str | None:
    if not has_gpu_driver():
        return None
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None
