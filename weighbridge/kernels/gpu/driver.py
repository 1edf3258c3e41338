"""The few calls of NVIDIA's driver that move bytes and run a compiled Triton program.

Triton launches through torch, whose import takes longer than the conversion of an 8B model. Its compiler
needs no torch, so we launch what it compiled ourselves.
"""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from weighbridge.ir.findings import WeighbridgeError

_LIBRARY = "libcuda.so.1"
_MAJOR, _MINOR, _NON_BLOCKING = 75, 76, 1
_OLDEST_CAPABILITY, _WARP = 80, 32
_SCALARS: dict[str, Any] = {"i32": c_int, "fp32": c_float}
# Triton ends a kernel's parameters with pointers to scratch memory, which ours do not use.
_SCRATCH_POINTERS = 4
# These return in microseconds, far sooner than a thread would get the GIL back. The others free it.
_QUICK_CALLS = ("cuCtxPushCurrent_v2", "cuMemcpyAsync", "cuMemsetD8Async", "cuLaunchKernel")


@dataclass(frozen=True, slots=True)
class Function:
    handle: int
    threads: int
    shared_bytes: int
    parameters: tuple[Any, ...]


def compile_program(
    program: Any, types: Mapping[str, str], constants: Mapping[str, object], capability: int
) -> Any:
    """Without contraction into fused multiply-adds, so that each operation rounds as it does on the CPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    source = ASTSource(program, {**types, **dict.fromkeys(constants, "constexpr")}, dict(constants))
    return triton.compile(source, GPUTarget("cuda", capability, _WARP), {"enable_fp_fusion": False})


class Driver:
    """The first visible GPU, in the context that torch would use. Addresses and streams are integers."""

    def __init__(self) -> None:
        try:
            self._library, self._with_gil = ctypes.CDLL(_LIBRARY), ctypes.PyDLL(_LIBRARY)
        except OSError as error:
            raise WeighbridgeError(
                "--device cuda needs an NVIDIA GPU, and no driver for one is installed. Pass --device cpu."
            ) from error
        device, major, minor, name = c_int(), c_int(), c_int(), ctypes.create_string_buffer(256)
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDeviceGetAttribute", byref(major), _MAJOR, device)
        self._call("cuDeviceGetAttribute", byref(minor), _MINOR, device)
        self.name, self._capability = name.value.decode(), 10 * major.value + minor.value
        if self._capability < _OLDEST_CAPABILITY:
            raise WeighbridgeError(
                f"--device cuda: Triton needs compute capability 8.0, and {self.name} has "
                f"{major.value}.{minor.value}. Pass --device cpu."
            )
        self._context = self._create("cuDevicePrimaryCtxRetain", device)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The calls below need this. A caller's thread gets back the GPU that it had chosen for torch."""
        self._call("cuCtxPushCurrent_v2", c_void_p(self._context))
        try:
            yield
        finally:
            self._with_gil.cuCtxPopCurrent_v2(byref(c_void_p()))

    def new_stream(self) -> int:
        return self._create("cuStreamCreate", _NON_BLOCKING)

    def allocate(self, size: int) -> int:
        return self._create("cuMemAlloc_v2", c_size_t(size))

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", c_uint64(address))

    def allocate_pinned(self, size: int) -> int:
        return self._create("cuMemHostAlloc", c_size_t(size), 0)

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", c_void_p(address))

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        """In either direction: the driver knows where each address lies."""
        self._call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream))

    def clear(self, stream: int, address: int, size: int) -> None:
        self._call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), c_void_p(stream))

    def wait(self, stream: int) -> None:
        self._call("cuStreamSynchronize", c_void_p(stream))

    def load(self, program: Any, types: Mapping[str, str], constants: Mapping[str, object]) -> Any:
        compiled = compile_program(program, types, constants, self._capability)
        module = self._create("cuModuleLoadData", compiled.asm["cubin"])
        return Function(
            self._create("cuModuleGetFunction", c_void_p(module), compiled.metadata.name.encode()),
            compiled.metadata.num_warps * _WARP,
            compiled.metadata.shared,
            tuple(_SCALARS.get(kind, c_uint64) for kind in types.values()),
        )

    def launch(self, stream: int, function: Function, programs: int, arguments: Sequence[float]) -> None:
        values = [kind(value) for kind, value in zip(function.parameters, arguments, strict=True)]
        values += [c_uint64()] * _SCRATCH_POINTERS
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (programs, 1, 1, function.threads, 1, 1, function.shared_bytes)
        self._call("cuLaunchKernel", c_void_p(function.handle), *shape, c_void_p(stream), pointers, None)

    def _create(self, name: str, *arguments: object) -> int:
        result = c_uint64()
        self._call(name, byref(result), *arguments)
        return result.value

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._with_gil if name in _QUICK_CALLS else self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            cause = (text.value or b"unknown error").decode()
            raise WeighbridgeError(
                f"--device cuda: the driver's {name} failed: {cause} ({status}). Pass --device cpu."
            )
