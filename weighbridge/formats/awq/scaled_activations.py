"""AWQ cannot fold a scale through a GELU, so such models divide by it at run time, before the next Linear."""

from dataclasses import replace

import numpy as np

from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import TransformKind
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.transform import Transform
from weighbridge.ir.weight import Weight

_NEXT_LINEARS = ("dense_4h_to_h", "down_proj", "c_proj", "fc_out", "fc2")


def take_scaled_activations(reader: Reader) -> None:
    """Make each activation's divisors a transform of the Linear that it feeds, as other loaders drop them."""
    for name in [name for name, parts in reader.modules.items() if parts.keys() == {"scales"}]:
        parent, _, leaf = name.rpartition(".")
        if not leaf.startswith(("act", "gelu")):
            continue
        fed = (reader.weights.get(f"{parent}.{linear}") for linear in _NEXT_LINEARS)
        with reader.source.surviving_damage():
            _absorb(reader, reader.module(name), next(filter(None, fed), None))


def _absorb(reader: Reader, module: Module, weight: Weight | None) -> None:
    stored = module.take("scales", FLOATS, (weight.shape[1],) if weight else None)
    if reader.source.headers_only:
        return
    divisors = stored.read_floats(np.float64)
    if (divisors == 1).all():
        module.leave_out("scales", "all ones, so it changes nothing")
        return
    if not (np.isfinite(divisors) & (divisors != 0)).all():
        raise module.fault("value-not-finite", "scales", "a divisor is zero, NaN or infinite", stored)
    if weight is None:
        raise UnsupportedError(
            f"{stored.file}: {module.name}.scales divides an activation, and no quantized Linear is known "
            "to follow it. Dequantize the model with the library that wrote it."
        )
    transform = Transform(TransformKind("diagonal", 1), InMemory("F64", 1 / divisors.reshape(-1, 1, 1)))
    scheme = replace(weight.scheme, input_transform=transform.kind)
    reader.weights[weight.name] = replace(weight, scheme=scheme, input_transform=transform)
    module.leave_out("scales", f"it is part of the weight of {weight.name}")
