"""What `--device` chooses, and the record of which device did what."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import fields
from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING, Self

from weighbridge.ir.findings import Finding, WeighbridgeError

if TYPE_CHECKING:
    from weighbridge.ir.tensor import Tensor
    from weighbridge.ir.weight import Weight
    from weighbridge.kernels.decode import Decoded
    from weighbridge.kernels.gpu.streams import Card, Stream
    from weighbridge.kernels.quantize import Rounder
    from weighbridge.kernels.screening import RowSums

DEVICES = ("auto", "cpu", "cuda")


class Work(StrEnum):
    """What has a GPU kernel."""

    ROUNDING = "rounded"
    DEQUANTIZING = "dequantized"
    COMPARING = "compared with the original"


class Gpu:
    """The GPU of one command. The driver and Triton start in the background, while the command plans."""

    def __init__(self) -> None:
        starter = ThreadPoolExecutor(2)
        self._card, self._compiler = starter.submit(open_card), starter.submit(load_compiler)
        starter.shutdown(wait=False)
        # For each work and layer, whether the GPU did all of it.
        self._layers: defaultdict[Work, dict[str, bool]] = defaultdict(dict)

    @property
    def name(self) -> str:
        return self._card.result().driver.name

    def wait(self) -> None:
        """Raises if there is no GPU to use."""
        self._card.result()
        self._compiler.result()

    def stream(self) -> "AbstractContextManager[Stream]":
        self.wait()
        return self._card.result().stream()

    def rounder(self, on_cpu: "Rounder") -> "Rounder":
        self.wait()
        from weighbridge.kernels.gpu.rounding import RounderOnGpu

        return RounderOnGpu(**{field.name: getattr(on_cpu, field.name) for field in fields(on_cpu)}, gpu=self)

    def decoded(self, on_cpu: "Decoded") -> "Tensor":
        self.wait()
        from weighbridge.kernels.gpu.bands import DecodedOnGpu

        return DecodedOnGpu(on_cpu, self)

    def screen(self, weight: "Weight", original: "Tensor", stop: int) -> "RowSums":
        self.wait()
        from weighbridge.kernels.gpu.screening import screen_on_gpu

        return screen_on_gpu(self, weight, original, stop)

    def record(self, work: Work, layer: str, on_gpu: bool) -> None:
        if on_gpu:
            self._layers[work].setdefault(layer, True)
        else:
            self._layers[work][layer] = False

    def layers(self, work: Work) -> tuple[int, int]:
        """How many the GPU did, and how many the CPU did in whole or in part."""
        on_gpu = sum(self._layers[work].values())
        return on_gpu, len(self._layers[work]) - on_gpu

    def account(self) -> Finding:
        gpu, cpu = (
            [f"{count:,} {work}" for work in Work if (count := self.layers(work)[side])] for side in (0, 1)
        )
        message = (
            f"layers on {self.name}: {', '.join(gpu) or 'none'}. On the CPU: "
            f"{', '.join([*cpu, 'all copying, repacking and exact comparing'])}"
        )
        return Finding("device-used", "info", message)

    def __enter__(self) -> Self:
        self.wait()
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(WeighbridgeError):  # a GPU that failed has already said why
            self._card.result().release()


def parse_device(device: str | None, cluster: str | None) -> str:
    name = "auto" if device is None else str(device).strip().lower()
    if name not in DEVICES:
        hint = ". Choose among several GPUs with CUDA_VISIBLE_DEVICES" if name.startswith("cuda") else ""
        raise WeighbridgeError(f"--device must be one of {', '.join(DEVICES)}, not {device!r}{hint}")
    if name == "cuda" and cluster is not None:
        raise WeighbridgeError(
            "--device cuda and --cluster exclude each other: workers compute on their CPUs"
        )
    return name


def start_device(name: str) -> Gpu | None:
    """None stands for the CPU."""
    return Gpu() if name == "cuda" else None


@cache
def open_card() -> "Card":
    from weighbridge.kernels.gpu.driver import Driver
    from weighbridge.kernels.gpu.streams import Card

    return Card(Driver())


def load_compiler() -> None:
    try:
        import triton
        from triton.runtime.cache import triton_key
    except (ImportError, OSError) as error:
        raise WeighbridgeError(
            f"--device cuda needs Triton, which did not load ({error}). "
            "Install it with `pip install 'weighbridge[gpu]'`, or pass --device cpu."
        ) from error
    if triton.knobs.runtime.interpret:
        raise WeighbridgeError("--device cuda compiles for a GPU, which TRITON_INTERPRET forbids: unset it")
    # The first compilation would wait for this digest of the whole compiler.
    triton_key()
