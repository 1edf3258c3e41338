"""Driving one adapter without the planner, and editing checkpoints with the libraries that made them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weighbridge
from weighbridge.formats.adapter import Site, Target
from weighbridge.formats.opening import Opener
from weighbridge.formats.registry import ADAPTERS, read_checkpoint
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.kernels.decode import Decoded
from weighbridge.storage.containers.stored import StoredTensor
from weighbridge.storage.containers.torch_writer import plan_torch_file
from weighbridge.storage.output.writer import FilePlan, write_pieces
from weighbridge.storage.source import open_source

K_PROJ = "model.layers.0.self_attn.k_proj"


def carry_out(plan, path):
    plan.create(path)
    for piece in plan.pieces():
        write_pieces(path, [piece])
    plan.finish(path)
    return path


def checkpoint_of(*weights, tensors=None, config=None):
    by_name = {weight.name: weight for weight in weights}
    return Checkpoint(
        "dense", Origin("memory", None), config or {"dtype": "bfloat16"}, by_name, tensors or {}
    )


def write(format_name, checkpoint, path):
    """Write a checkpoint to which the adapter has no objection, and give the adapter's Output."""
    adapter = ADAPTERS[format_name]
    target = Target(checkpoint.dtype, path.suffix == ".pt", "example/tiny")
    for weight in checkpoint.weights.values():
        assert adapter.objection(weight.scheme, Site(*weight.shape, target)) is None
    output = adapter.write(checkpoint, target)
    if output.package is not None:
        carry_out(plan_torch_file(output.package), path)
        return output
    path.mkdir()
    carry_out(FilePlan.safetensors(output.tensors), path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(output.config))
    for name, content in output.files.items():
        (path / name).write_bytes(content)
    return output


def objection(format_name, scheme, rows=64, columns=128, dtype="BF16"):
    return ADAPTERS[format_name].objection(scheme, Site(rows, columns, Target(dtype)))


def open_alone(path, faults=None):
    """A checkpoint without its base model."""
    return read_checkpoint(open_source(path, faults))


def open_headers(path, monkeypatch, base=None):
    """A checkpoint as a header audit sees it. Reading any tensor's values fails the test."""
    source = open_source(path)
    source.headers_only = True
    opener = Opener(base and weighbridge.open(base))
    with monkeypatch.context() as patch:
        for method in ("read_rows", "read_columns"):
            patch.setattr(StoredTensor, method, lambda *_: pytest.fail("a tensor's values were read"))
        return opener.read(source)


def fault_code(path, **options):
    with pytest.raises(weighbridge.CheckpointError) as caught:
        weighbridge.open(path, **options)
    return caught.value.finding.code


def note_codes(checkpoint):
    return {note.code for note in checkpoint.notes}


def edit_json(path, **changes):
    """Change keys of a file's quantization settings. None removes one."""
    document = json.loads(path.read_text())
    section = document.get("quantization_config") or document.get("quantization") or document
    section.update(changes)
    for key in [key for key, value in changes.items() if value is None]:
        del section[key]
    path.write_text(json.dumps(document))


def edit_settings(folder, **changes):
    for name in ("config.json", "quantize_config.json", "hf_quant_config.json"):
        if (folder / name).exists():
            edit_json(folder / name, **changes)


def remove_section(folder):
    config = json.loads((folder / "config.json").read_text())
    section = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    return section


def stored_tensors(path):
    """Every tensor, as its own library reads it. A dict's records are flattened."""
    if path.suffix == ".pt":
        records = torch.load(path, weights_only=True)
        return {f"{name}.{key}": value for name, record in records.items() for key, value in record.items()}
    return {name: value for shard in path.glob("*.safetensors") for name, value in load_file(shard).items()}


def edit_tensors(folder, change):
    tensors = {name: value.clone() for name, value in stored_tensors(folder).items()}
    change(tensors)
    for stale in folder.glob("model*.safetensors*"):
        stale.unlink()
    save_file(tensors, folder / "model.safetensors")


def assert_same_bytes(found, wanted):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        if torch.is_tensor(value):
            assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
            assert torch.equal(_bytes(found[name]), _bytes(value)), name
        else:
            assert found[name] == value, name


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def assert_decodes_as_expected(path, checkpoint, exactly=False):
    """Hold both decoders against the weights and the outputs that the format's own library gave."""
    compared = 0
    stem = path.name.removesuffix(".pt")
    for kind in ("expected", "forward"):
        golden = path.with_name(f"{stem}.{kind}.safetensors")
        values = load_file(golden) if golden.exists() else {}
        for name, wanted in values.items():
            module, _, part = name.rpartition(".")
            if part not in ("weight", "a16"):
                continue
            fast, plain = Decoded(checkpoint.weights[module]).read(), checkpoint.dequantize(module)
            if part == "a16":
                row = values[f"input.{fast.shape[1]}"][:1].double().numpy()
                fast, plain = row @ fast.T, row @ plain.T
            elif exactly:
                assert np.array_equal(fast, wanted.numpy()), name
            assert max(relative_error(found, wanted.numpy()) for found in (fast, plain)) < 1e-6, name
            compared += 1
    assert compared


def assert_same_weights(found, wanted):
    assert found.weights.keys() == wanted.weights.keys()
    for module in wanted.weights:
        assert np.array_equal(found.dequantize(module), wanted.dequantize(module)), module


def dense_model(folder, tensors, **config):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **config}))
    (folder / "tokenizer.json").write_text("{}")
    return folder


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8) if tensor.itemsize > 1 else tensor.view(torch.uint8)
