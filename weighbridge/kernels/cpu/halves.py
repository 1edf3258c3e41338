"""The processor's own conversions between float32 and float16, for vectors of any width."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from weighbridge.kernels.cpu.jit import Kernel

# Without them LLVM would call a library that Numba does not link. Numba caches code by these features too.
HAS_HALVES = {"+avx", "+f16c"} <= set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))


def _conversion(lane: Any, *steps: tuple[str, Any]) -> Kernel:
    def convert(typing: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = values[0]
            for instruction, llvm_lane in steps:
                value = getattr(builder, instruction)(value, ir.VectorType(llvm_lane, vector.count))
            return value

        return type(vector)(lane, vector.count)(vector), generate

    compiled: Kernel = intrinsic(convert)
    return compiled


_SHORT, _HALF = ir.IntType(16), ir.HalfType()
to_halves = _conversion(types.uint32, ("fptrunc", _HALF), ("bitcast", _SHORT), ("zext", ir.IntType(32)))
from_halves = _conversion(types.float32, ("trunc", _SHORT), ("bitcast", _HALF), ("fpext", ir.FloatType()))
