"""Running the weights check on edited copies of a dense model."""

import weighbridge
from tests.support.checkpoints import save_tensors
from weighbridge.ir.tensor import InMemory


def compare(path, reference, **options):
    return weighbridge.verify(path, reference, checks="weights", **options)


def edited(source, folder, *changes):
    model = weighbridge.open(source)
    arrays = {name: tensor.read_floats().copy() for name, tensor in model.tensors.items()}
    for change in changes:
        change(arrays)
    tensors = {name: InMemory("BF16", values) for name, values in arrays.items()}
    return save_tensors(folder, tensors, model.config)


def quantized(source, folder):
    assert weighbridge.convert(source, folder, "compressed-tensors", scheme="w4a16-g64").passed
    return folder
