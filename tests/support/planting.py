"""Planting faults in checkpoints, without the product's own reader and writer."""

import json
from contextlib import contextmanager

import numpy as np

from weighbridge.ir.dtypes import NUMPY

_NAMES = {dtype: name for name, dtype in reversed(NUMPY.items())}


def load_tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], NUMPY[entry["dtype"]])
        .reshape(entry["shape"])
        .copy()
        for name, entry in entries.items()
    }


def save_tensors(path, tensors):
    entries, position = {}, 0
    for name, values in tensors.items():
        span = [position, position + values.nbytes]
        entries[name] = {"dtype": _NAMES[values.dtype], "shape": list(values.shape), "data_offsets": span}
        position = span[1]
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for values in tensors.values():
            file.write(values.tobytes())


@contextmanager
def edited_tensors(folder, file="model.safetensors"):
    tensors = load_tensors(folder / file)
    yield tensors
    save_tensors(folder / file, tensors)


@contextmanager
def edited_json(folder, file="config.json"):
    document = json.loads((folder / file).read_text())
    yield document
    (folder / file).write_text(json.dumps(document))


def remove(tensors, prefix):
    names = [name for name in tensors if name.startswith(prefix)]
    assert names
    return {name: tensors.pop(name) for name in names}


def codes_of(report, severity="error"):
    return {finding.code for finding in report.findings if finding.severity == severity}


def only(report, code):
    (finding,) = [finding for finding in report.findings if finding.code == code]
    return finding
