"""RotorQuant's rotation. A package does not store it: the seed and the tensor's name generate it."""

import hashlib
import math
import struct

import numpy as np

from weighbridge.ir.scheme import TransformKind
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.transform import Transform


def rotor(tensor_name: str, seed: int, angle_scale: float) -> Transform:
    """The 3 x 3 input transform of the tensor called `tensor_name`, which includes `.weight`."""
    digest = hashlib.sha256(f"{seed}:{tensor_name}".encode()).digest()
    *direction, turn = (2 * word / (2**32 - 1) - 1 for word in struct.unpack_from("<4I", digest))
    length = math.hypot(*direction)
    x, y, z = (1.0, 0.0, 0.0) if length < 1e-12 else (part / length for part in direction)
    angle = turn * math.pi / 2 * angle_scale
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * (cross @ cross)
    return Transform(TransformKind("rotor", 3, (seed, angle_scale)), InMemory("F64", matrix[None]))
