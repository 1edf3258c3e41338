"""Edited copies of GGUF files."""

from weighbridge.ir.tensor import InMemory
from weighbridge.storage.containers.gguf import lay_out, read_gguf


def save_gguf(content, path):
    header, placed = lay_out(content)
    path.write_bytes(header + b"".join(tensor.read().tobytes() for tensor, _ in placed))
    return path


def edited_gguf(source, path, tensors=None, keys=None):
    """`tensors` maps a name to a function of its stored array. None removes a tensor or a key."""
    content = read_gguf(source)
    for name, change in (tensors or {}).items():
        old = content.tensors.pop(name)
        if change is not None:
            content.tensors[name] = InMemory(old.dtype, change(old.read().copy()))
    content.metadata = {k: v for k, v in (content.metadata | (keys or {})).items() if v is not None}
    return save_gguf(content, path)
