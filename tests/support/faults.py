"""Single faults, planted in a checkpoint's files with torch and safetensors, never with the product."""

import copy
import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

CODES = ("weight_packed", "qweight", "e2m1", "packed_indices", "blocks", "weight")
SCALES = ("weight_scale", "scales", "scale_quant", "weight_scale_inv", "scale_inv", "scale")
SCALES += ("absmax", "SCB")
ZEROS = ("weight_zero_point", "zero_point", "qzeros", "biases")
GLOBALS = ("weight_global_scale", "weight_scale_2", "global_scale")
INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")
TRANSFORMS = ("transform", "forward_hadamard_matrix", "pre_quant_scale")
GROUP_KEYS = ("group_size", "weight_scale_group_size", "block_size")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Files:
    """A checkpoint's content, with `places[module][part]` giving the dict and the key that hold a tensor."""

    def __init__(self, path):
        self.path = path
        if path.is_file():
            self.content, self.documents = torch.load(path, weights_only=True), {}
        else:
            self.content = {
                name: t for shard in path.glob("*.safetensors") for name, t in load_file(shard).items()
            }
            names = [file for file in path.glob("*.json") if "index" not in file.name]
            self.documents = {file.name: json.loads(file.read_text()) for file in names}

    def copy(self):
        duplicate = copy.copy(self)
        duplicate.content, duplicate.documents = _copy_dicts(self.content), copy.deepcopy(self.documents)
        return duplicate

    def parts(self, module):
        content = self.content
        record = content.get(module) or content.get("quantized", {}).get(f"{module}.weight")
        found = {part: (record, part) for part in record or {}}
        for holder in (content, content.get("passthrough", {})):
            found |= {
                name.rpartition(".")[2]: (holder, name)
                for name in holder
                if name.rpartition(".")[0] in (module, f"{module}.weight")
            }
        return found or self._stacked_parts(module)

    def _stacked_parts(self, module):
        """For one matrix of an expert, the tensors of the whole stack that holds it."""
        stack = re.sub(r"experts\.\d+\.(gate|up)_", "experts.gate_up_", module)
        stack = re.sub(r"experts\.\d+\.", "experts.", stack)
        switched = re.sub(r"experts\.\d+\.", "switch_mlp.", module)
        stack = switched if f"{switched}.weight" in self.content else stack
        names = [name for name in self.content if stack != module and name.startswith(stack)]
        return {name[len(stack) + 1 :] or "weight": (self.content, name) for name in names}

    def find(self, module, names):
        parts = self.parts(module)
        return next(
            (parts[name] for name in names if name in parts and parts[name][0][parts[name][1]] is not None),
            None,
        )

    def save(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if self.path.is_file():
            torch.save(self.content, folder / "model.pt")
            return folder / "model.pt"
        save_file({name: t.contiguous() for name, t in self.content.items()}, folder / "model.safetensors")
        for name, document in self.documents.items():
            (folder / name).write_text(json.dumps(document))
        return folder


def _copy_dicts(value):
    return {key: _copy_dicts(item) for key, item in value.items()} if isinstance(value, dict) else value


def _edit_element(place, rng, change, width=None):
    """Changes one element of a tensor, seen as an integer."""
    if place is None:
        return False
    holder, key = place
    tensor = holder[key]
    raw = tensor.view(_INTEGERS[tensor.itemsize]).contiguous().clone()
    flat = raw.reshape(-1).view(_INTEGERS[width or tensor.itemsize])
    index = int(rng.integers(flat.numel()))
    flat[index] = change(flat[index])
    holder[key] = raw.view(tensor.dtype)
    return True


def flipped_code_bit(files, module, rng):
    return _edit_element(files.find(module, CODES), rng, lambda byte: byte ^ (1 << int(rng.integers(8))), 1)


def swapped_nibbles(files, module, rng):
    return _edit_element(files.find(module, CODES), rng, lambda byte: (byte << 4) | (byte >> 4), 1)


def scale_off_by_one_step(files, module, rng):
    return _edit_element(
        files.find(module, SCALES), rng, lambda bits: bits + 1 if rng.random() < 0.5 else bits - 1
    )


def zero_point_off_by_one(files, module, rng):
    place = files.find(module, ZEROS)
    if place and place[0][place[1]].is_floating_point():
        zeros = place[0][place[1]] = place[0][place[1]].clone()
        zeros.view(-1)[int(rng.integers(zeros.numel()))] += 1
        return True
    return _edit_element(place, rng, lambda word: word ^ 1)


def inverted_global_scale(files, module, rng):
    if place := files.find(module, GLOBALS):
        place[0][place[1]] = 1 / place[0][place[1]]
    return bool(place)


def wrong_activation_scale(files, module, rng):
    return _edit_element(files.find(module, INPUT_SCALES), rng, lambda bits: bits + int(rng.integers(2, 64)))


def _transform(files, module):
    shared = [(files.content, name) for name in files.content if re.search(r"_input\.weight$", name)]
    return files.find(module, TRANSFORMS) or (shared[0] if shared else None)


def transposed_transform(files, module, rng):
    place = _transform(files, module)
    matrix = place and place[0][place[1]]
    if matrix is None or matrix.dim() < 2 or matrix.shape[-1] != matrix.shape[-2]:
        return False
    place[0][place[1]] = matrix.transpose(-1, -2).contiguous()
    return True


def dropped_transform(files, module, rng):
    settings = files.documents.get("config.json", {}).get("quantization_config", {})
    if settings.get("hadamard_block_size"):
        settings["hadamard_block_size"] = 0
        return True
    if (place := _transform(files, module)) is None:
        return False
    settings.pop("transform_config", None)
    del place[0][place[1]]
    return True


def wrong_rotor_seed(files, module, rng):
    if "seed" in files.content:
        files.content["seed"] += int(rng.integers(1, 1000))
    return "seed" in files.content


def lost_bias(files, module, rng):
    if place := files.find(module, ("bias",)):
        del place[0][place[1]]
    return bool(place)


def swapped_layers(files, module, rng):
    twin = re.sub(r"layers\.([01])\.", lambda match: f"layers.{1 - int(match[1])}.", module)
    ours, theirs = files.parts(module), files.parts(twin)
    if ours.keys() != theirs.keys():
        return False
    for (first, key), (second, other_key) in ((ours[part], theirs[part]) for part in ours):
        first[key], second[other_key] = second[other_key], first[key]
    return True


def wrong_group_size(files, module, rng):
    factor = 2 if rng.random() < 0.5 else 0.5

    def change(section):
        keys = [key for key in GROUP_KEYS if isinstance(section.get(key), int) and section[key] > 0]
        section.update({key: int(section[key] * factor) for key in keys})
        if section.get("weight_block_size"):
            keys.append("weight_block_size")
            section["weight_block_size"] = [
                max(int(size * factor), 1) for size in section["weight_block_size"]
            ]
        return sum(change(child) for child in section.values() if isinstance(child, dict)) + len(keys)

    return bool(change(files.documents) or (files.path.is_file() and change(files.content)))


ONE_MODULE = (
    flipped_code_bit,
    swapped_nibbles,
    scale_off_by_one_step,
    zero_point_off_by_one,
    inverted_global_scale,
    wrong_activation_scale,
    lost_bias,
    swapped_layers,
)
ANY_MODULES = (transposed_transform, dropped_transform, wrong_rotor_seed, wrong_group_size)
