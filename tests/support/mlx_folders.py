"""Changing a folder of one safetensors file in place, without the product's own writer."""

import json

from safetensors.torch import load, save_file


def edit_config(folder, change):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))


def edit_tensors(folder, change, library="mlx"):
    path = folder / "model.safetensors"
    tensors = dict(sorted(load(path.read_bytes()).items()))  # its own order differs from run to run
    change(tensors)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": library})
