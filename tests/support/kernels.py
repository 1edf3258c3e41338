"""Schemes that between them reach every branch of the forward kernels, and checkpoints made of them."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import weighbridge
from tests.support.weights import random_weight
from weighbridge.formats.adapter import Target
from weighbridge.formats.registry import ADAPTERS
from weighbridge.inference.assembly import to_torch
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.scheme import CODEBOOK3, FP4, FP6, FP8, FP8_E5M2, Element, Scheme, TransformKind, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Factor, StaticScale
from weighbridge.storage.source import Source
from weighbridge.verifiers.forward import check_forward
from weighbridge.verifiers.job import CheckOptions, Job

INT4 = Scheme(integer(4), 1, 32, "BF16")
NVFP4 = Scheme(FP4, 1, 16, "F8_E4M3", global_scale="tensor")
ROTOR = TransformKind("rotor", 3, (1, 1.0))
ROTORQUANT = Scheme(CODEBOOK3, 1, 64, "F16", centered=True, input_transform=ROTOR, residual_rank=2)
CODEBOOKS = [
    Scheme(Element("codebook", bits), 1, width, "F32") for bits, width in ((2, 32), (4, 64), (6, 12))
]
BOTH_SIDES = replace(
    INT4, input_transform=TransformKind("hadamard", 32), output_transform=TransformKind("shared", 8)
)
SCHEMES = [
    *(Scheme(integer(bits), 1, 32, "F16", zero="int") for bits in range(1, 9)),
    replace(INT4, zero="float"),
    replace(INT4, reordered=True, zero="int"),
    replace(INT4, cell_columns=12),
    replace(INT4, cell_columns=0),
    replace(INT4, cell_columns=128, scale_dtype="F32"),
    replace(INT4, input_transform=TransformKind("diagonal", 1)),
    BOTH_SIDES,
    replace(NVFP4, input_transform=TransformKind("per-block", 16)),
    replace(NVFP4, global_scale="row"),
    Scheme(FP6, 1, 32, "F8_E8M0"),
    Scheme(FP8, 16, 64, "F32"),
    Scheme(FP8_E5M2, 0, 0, "F32"),
    Scheme(Element("float", 4, 0), 1, 32, "BF16"),
    ROTORQUANT,
    *CODEBOOKS,
]
TRITON_DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def awkward_shape(scheme):
    """One that fills no tile, vector or byte, as far as the scheme's transforms allow."""
    return 40, 160 if scheme.input_transform else 141


def checkpoint_of(schemes, shape=(40, 160), dtype="BF16", bias=False):
    """A checkpoint in memory with a random module of each scheme, named `model.layers.<i>.proj`."""
    weights, tensors = {}, {}
    for index, scheme in enumerate(schemes):
        name = f"model.layers.{index}.proj"
        weights[name] = random_weight(scheme, shape, index, name=name)
        if scheme.activations and scheme.activations.static:
            weights[name] = replace(weights[name], input_scale=StaticScale(Factor.of(0.013)))
        if bias:
            tensors[f"{name}.bias"] = InMemory(dtype, np.random.default_rng(index).normal(size=shape[0]))
    return Checkpoint("test", Origin("test", Path("test")), {"dtype": CONFIG_NAMES[dtype]}, weights, tensors)


def save_as(format_name, checkpoint, folder):
    """Lays a checkpoint out in a format as it is, with no plan that could change or refuse it."""
    output = ADAPTERS[format_name].write(checkpoint, Target(checkpoint.dtype))
    folder.mkdir(parents=True)
    save_file(
        {name: to_torch(tensor.read()).clone() for name, tensor in output.tensors.items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(output.config))
    return folder


def run_check(checkpoint, backend="cpu", **options):
    checkpoint = weighbridge.open(checkpoint)
    return check_forward(
        Job(Source(checkpoint.origin), checkpoint, options=CheckOptions(backend=backend, **options))
    )


def codes_of(outcome):
    return {finding.code for finding in outcome.findings if finding.severity == "error"}


def relative_error(found, wanted):
    wanted = torch.as_tensor(wanted).cpu().double()
    return float((torch.as_tensor(found).cpu().double() - wanted).norm() / wanted.norm())
