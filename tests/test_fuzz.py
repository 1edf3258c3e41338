"""Any input gives a result or a named error. WEIGHBRIDGE_FUZZ multiplies the number of inputs."""

import faulthandler
import json
import os
import random
import shutil
import tomllib
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch

import weighbridge
from tests.support.checkpoints import save_tensors
from tests.support.fixtures import DATA, writable_copy
from tests.support.gguf_files import edited_gguf
from tests.support.mutation import ODD_VALUES, mutate_bytes, mutate_document
from weighbridge.formats.registry import ADAPTERS, writable_formats
from weighbridge.ir.dtypes import NUMPY
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.decode import Decoded
from weighbridge.reports.files import RENDERERS
from weighbridge.runtimes.registry import all_runtimes
from weighbridge.storage.containers.gguf import read_gguf
from weighbridge.storage.containers.kinds import CONTAINERS
from weighbridge.storage.containers.safetensors import parse_header
from weighbridge.storage.source import open_source
from weighbridge.verifiers.gate.documents import read_policy, read_report

MULTIPLE = int(os.environ.get("WEIGHBRIDGE_FUZZ", 1))
SECONDS_FOR_AN_INPUT = 120
RELEASED = DATA / "released" / "v1"
GGUF = DATA / "gguf-mlx/llama-q4_0.gguf"
MODELS = [
    "compressed-tensors/fp8-static-kv",
    "compressed-tensors/nvfp4-w4a4",
    "compressed-tensors/transform-hadamard-w4a16",
    "compressed-tensors/w3a16-padded",
    "humming/legacy_checkpoint/humming",
    "gguf-mlx/mlx-qwen3moe-mixed",
    "gguf-mlx/mlx-qwen35-dense",
    "gptq-awq/gptq-w4-g32-asym-descact",
    "gptq-awq/awq-gemm-w4-g128",
    "nvfp4/modelopt-nvfp4",
    "nvfp4/fpquant-nvfp4-hadamard",
    "vendor/fp8-autofp8-static-kv",
    "vendor/fp8-block-deepseek-v3-ragged",
    "vendor/fp8-deepseek-v4-published-names",
    "vendor/mxfp4-gpt-oss",
    "vendor/modelopt-mixed-moe",
    "vendor/modelopt-w4a16-awq",
    "vendor/auto-round-gptq-mixed",
    "variants/auto-round-nvfp4",
    "vendor/auto-round-awq-asym",
    "vendor/bnb-int8",
    "vendor/bnb-nf4-double-skip",
]


@pytest.fixture
def fuzz(request, record_property):
    def run(count, attempt):
        for number in range(count * MULTIPLE):
            # A hang inside native code ends the process, with every thread's stack.
            faulthandler.dump_traceback_later(SECONDS_FOR_AN_INPUT, exit=True, file=2)
            try:
                with suppress(weighbridge.WeighbridgeError), warnings.catch_warnings(action="ignore"):
                    attempt(random.Random(f"{request.node.name} {number}"))
            except Exception as error:
                error.add_note(f"input {number}")
                raise
            finally:
                faulthandler.cancel_dump_traceback_later()
        record_property("inputs", count * MULTIPLE)

    return run


def damage_json(path, original, rng):
    if rng.random() < 0.15:
        path.write_bytes(mutate_bytes(json.dumps(original).encode(), rng))
    elif "quantization_config" in original and rng.random() < 0.7:
        section = mutate_document(original["quantization_config"], rng)
        keys = original.keys() & {"quantization_config", "quantization"}
        path.write_text(json.dumps(original | dict.fromkeys(keys, section)))
    else:
        path.write_text(json.dumps(mutate_document(original, rng)))


def use(path, rng, output):
    """What a user would do with it, down to the native kernels."""
    action = rng.randrange(3)
    if action == 0:
        weighbridge.audit(path, runtime=rng.choice((None, *all_runtimes())), workers=1)
    elif action == 1:
        to = rng.choice(writable_formats())
        output = output.with_name(
            CONTAINERS[rng.choice(ADAPTERS[to].destinations)].staged_file or output.name
        )
        is_dry = rng.random() < 0.7
        weighbridge.convert(path, output, to, dry_run=is_dry, allow_lossy=True, overwrite=True, workers=1)
    else:
        for weight in weighbridge.open(path).weights.values():
            assert Decoded(weight).read().shape == weight.shape


def test_safetensors_headers(fuzz):
    data = (DATA / "humming/tensors/uint3_intzp.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")

    def attempt(rng):
        text = json.dumps(mutate_document(json.loads(data[8:end]), rng)).encode()
        file = (
            len(text).to_bytes(8, "little") + text + data[end:]
            if rng.random() < 0.6
            else mutate_bytes(data, rng, end)
        )
        for tensor in parse_header("file", len(file), lambda at, count: file[at : at + count]).values():
            assert 8 <= tensor.offset <= tensor.offset + tensor.nbytes <= len(file)

    fuzz(400, attempt)


def test_indexes(fuzz, tmp_path):
    folder = writable_copy("compressed-tensors/w4a16-g128-sharded", tmp_path)
    index = folder / "model.safetensors.index.json"
    original = json.loads(index.read_text())

    def attempt(rng):
        damage_json(index, original, rng)
        assert all(file.parent == folder for file in open_source(folder).origin.weight_files)

    fuzz(100, attempt)


@pytest.mark.parametrize("name", MODELS)
def test_configs(fuzz, tmp_path, name):
    folder = writable_copy(name, tmp_path)
    originals = {path: json.loads(path.read_text()) for path in sorted(folder.glob("*config.json"))}

    def attempt(rng):
        path = rng.choice([folder / "config.json", *originals])
        damage_json(path, originals[path], rng)
        try:
            use(folder, rng, tmp_path / "out")
        finally:
            path.write_text(json.dumps(originals[path]))

    fuzz(25, attempt)


@pytest.mark.parametrize("name", MODELS)
def test_tensor_shapes_dtypes_and_values(fuzz, tmp_path, name):
    source = open_source(DATA / name)
    parts = ("layers.0.mlp", "layers.0.ffn", "_input")
    originals = {key: tensor for key, tensor in source.tensors.items() if any(part in key for part in parts)}

    def attempt(rng):
        key = rng.choice(sorted(originals))
        dtype = rng.choice(
            (originals[key].dtype,) * 9 + ("U8", "I8", "I32", "I64", "F32", "BF16", "F8_E4M3", "BOOL")
        )
        shape = [
            rng.choice((size,) * 6 + (0, 1, size // 2, size + 1, 2 * size)) for size in originals[key].shape
        ]
        shape = rng.choice((shape,) * 4 + (shape[::-1], shape[1:], [1, *shape], [2, *shape]))
        noise = np.frombuffer(rng.randbytes(int(np.prod(shape)) * NUMPY[dtype].itemsize), NUMPY[dtype])
        save_tensors(tmp_path / "in", originals | {key: InMemory(dtype, noise.reshape(shape))}, source.config)
        use(tmp_path / "in", rng, tmp_path / "out")

    fuzz(10, attempt)


def test_bitsandbytes_states(fuzz, tmp_path):
    """The library keeps each layer's settings as JSON in a tensor of bytes."""
    source = open_source(DATA / "vendor/bnb-nf4-double-skip")
    keys = sorted(key for key in source.tensors if ".quant_state." in key)

    def attempt(rng):
        key = rng.choice(keys)
        damage_json(tmp_path / "state", json.loads(source.tensors[key].read().tobytes()), rng)
        state = InMemory("U8", np.fromfile(tmp_path / "state", np.uint8))
        save_tensors(tmp_path / "in", source.tensors | {key: state}, source.config)
        use(tmp_path / "in", rng, tmp_path / "out")

    fuzz(30, attempt)


def test_gguf_keys(fuzz, tmp_path):
    keys = read_gguf(GGUF).metadata
    numbers = [
        *map(np.uint32, (0, 1, 3, 7, 2**31, 2**32 - 1)),
        *map(np.float32, (0, -1, 0.5, "nan", "inf")),
        *(np.int32(-1), np.uint64(2**63), np.bool_(True)),
    ]
    arrays = [
        np.zeros(0, np.int32),
        np.arange(2, dtype=np.int32),
        np.ones(3, np.float32),
        [],
        ["x"],
        ["", "x y"],
    ]
    odd = [*numbers * 2, *arrays, "", "x", "gpt2", "yarn", "linear", "qwen2", "qwen3moe", "gemma3", "gpt-oss"]
    absent = ["rope.scaling.type", "rope.scaling.factor", "expert_count", "attention.sliding_window"]
    names = [*keys, *(f"llama.{key}" for key in absent), "split.count", "tokenizer.ggml.merges"]

    def attempt(rng):
        changes = {rng.choice(names): rng.choice((None,) * 4 + (*odd,)) for _ in range(rng.choice((1, 1, 2)))}
        use(edited_gguf(GGUF, tmp_path / "in.gguf", keys=changes), rng, tmp_path / "out")

    fuzz(40, attempt)


def test_gguf_tensors(fuzz, tmp_path):
    names = sorted(read_gguf(GGUF).tensors)

    def attempt(rng):
        def noise(values):
            return np.frombuffer(rng.randbytes(values.nbytes), values.dtype).reshape(values.shape)

        shapes = (lambda v: v[: len(v) // 2], lambda v: v[1:], lambda v: v[:0], lambda v: v[0:1], np.ravel)
        change = rng.choice((None, noise, noise, *shapes, lambda v: v[None], lambda v: np.stack([v, v])))
        use(edited_gguf(GGUF, tmp_path / "in.gguf", {rng.choice(names): change}), rng, tmp_path / "out")

    fuzz(25, attempt)


@pytest.mark.parametrize("name", ["era1-labels", "era3-file-hashes", "polarquant"])
def test_sidecars(fuzz, tmp_path, name):
    folder = writable_copy(f"turboquant/sidecars/{name}", tmp_path)
    originals = {path: json.loads(path.read_text()) for path in sorted(folder.iterdir())}

    def attempt(rng):
        path = rng.choice(list(originals))
        damage_json(path, originals[path], rng)
        try:
            weighbridge.audit(folder, workers=1)
        finally:
            path.write_text(json.dumps(originals[path]))

    fuzz(40, attempt)


@pytest.mark.parametrize("to", ["rotorquant", "nvfp4"])
def test_package_records(fuzz, tmp_path, to):
    values = InMemory("BF16", np.random.default_rng(0).normal(size=(8, 32)))
    base = save_tensors(
        tmp_path / "base", {"layers.0.fc.weight": values, "norm.weight": values}, {"dtype": "bfloat16"}
    )
    scheme = "rotorquant-g16-rank2" if to == "rotorquant" else "nvfp4"
    path = tmp_path / "package.pt"
    weighbridge.convert(base, path, to, scheme=scheme, model_id="org/base")
    data, original = path.read_bytes(), torch.load(path, weights_only=True)
    tensors = [
        torch.zeros(shape, dtype=dtype)
        for shape in ((), (0,), (8,), (8, 2), (2, 16, 16))
        for dtype in (torch.uint8, torch.half)
    ]

    def attempt(rng):
        if rng.random() < 0.3:
            path.write_bytes(mutate_bytes(data, rng))
        else:
            torch.save(mutate_document(original, rng, (*ODD_VALUES, *tensors * 3)), path)
        for weight in weighbridge.open(path, base=base).weights.values():
            assert Decoded(weight).read().shape == weight.shape

    fuzz(50, attempt)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    return (
        f"[{', '.join(map(as_toml, value))}]"
        if isinstance(value, list)
        else json.dumps(value).replace("NaN", "nan")
    )


def test_policies(fuzz, tmp_path):
    data, path, report = (
        (RELEASED / "policy.toml").read_bytes(),
        tmp_path / "policy.toml",
        read_report(RELEASED / "report.json"),
    )
    (tmp_path / "model").mkdir()

    def attempt(rng):
        document = mutate_document(tomllib.loads(data.decode()), rng)
        text = "\n".join(f"{json.dumps(key)} = {as_toml(value)}" for key, value in document.items())
        path.write_bytes(text.encode() if rng.random() < 0.7 else mutate_bytes(data, rng))
        assert not weighbridge.gate(report, tmp_path / "model", policy=read_policy(path)).passed

    fuzz(120, attempt)


def test_reports_and_provenance(fuzz, tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(RELEASED / "model", folder)
    report, provenance = (
        json.loads((RELEASED / name).read_text()) for name in ("report.json", "model/weighbridge.json")
    )

    def attempt(rng):
        if rng.random() < 0.3:
            damage_json(folder / "weighbridge.json", provenance, rng)
            assert weighbridge.open(folder).weights
        else:
            damage_json(tmp_path / "report.json", report, rng)
            assert rng.choice(list(RENDERERS.values()))(read_report(tmp_path / "report.json"))

    fuzz(60, attempt)
