"""Values that load without complaint, and that no sound export holds."""

from dataclasses import replace

import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import dense_llama, save_tensors
from tests.support.comparing import edited
from tests.support.weights import random_weight
from weighbridge.converters.planning.named_schemes import parse_scheme
from weighbridge.execution.runner import Threads
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Factor, StaticScale
from weighbridge.verifiers.audit.values import scan_values

DOWN, QUERY = "model.layers.1.mlp.down_proj", "model.layers.1.self_attn.q_proj"
BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"


def named(findings, code):
    return {finding.tensor for finding in findings if finding.code == code}


@pytest.mark.parametrize(
    ("dtype", "top", "is_named"),
    [("F8_E4M3", 448, True), ("F8_E4M3", 256, True), ("I8", 127, True), ("BF16", 448, False)],
)
def test_codes_that_were_cast_without_their_scales_are_named(tmp_path, dtype, top, is_named):
    def cast(arrays):
        values = arrays[f"{DOWN}.weight"]
        values *= top / np.abs(values).max(axis=1, keepdims=True)
        values[:] = InMemory(dtype, np.rint(values) if dtype == "I8" else values).read_floats()

    report = weighbridge.audit(edited(dense_llama(tmp_path / "dense"), tmp_path / "cast", cast))
    assert named(report.findings, "codes-without-scales") == ({f"{DOWN}.weight"} if is_named else set())


@pytest.mark.parametrize("check", [weighbridge.audit, weighbridge.verify])
@pytest.mark.parametrize("model_dtype", ["BF16", "F32"])
@pytest.mark.parametrize(("values", "is_named"), [([7.001, 7.002, 7.003], True), ([0, 1, 7], False)])
def test_a_narrowed_routing_bias_is_named(tmp_path, check, model_dtype, values, is_named):
    def saved(folder, bias_dtype, other_dtype):
        tensors = {BIAS: InMemory(bias_dtype, values), "other": InMemory(other_dtype, np.linspace(1, 2, 50))}
        return save_tensors(tmp_path / folder, tensors, {})

    report = check(saved("narrow", "BF16", "BF16"), against=saved("reference", "F32", model_dtype))
    assert named(report.findings, "tensor-narrowed") == ({BIAS} if is_named else set())


@pytest.mark.parametrize(("name", "room"), [("fp8-static", 448), ("nvfp4", 448 * 6)])
@pytest.mark.parametrize(
    ("layers", "module", "factor", "is_named"),
    [
        (2, QUERY, 1e-3, True),
        (2, QUERY, 1e6, True),
        (5, DOWN, 1e-3, True),
        (5, DOWN, 1e6, True),
        (5, DOWN, 3000, False),
        (2, DOWN, 3000, False),
        (5, DOWN, 0.02, False),
    ],
)
def test_an_implausible_input_scale_is_named(tmp_path, name, room, layers, module, factor, is_named):
    model = weighbridge.open(dense_llama(tmp_path / "dense", layers=layers))
    for each in (key.removesuffix(".weight") for key in list(model.tensors) if "_proj" in key):
        weight = random_weight(parse_scheme(name), model.tensors.pop(f"{each}.weight").shape, name=each)
        scale = Factor.of(8 / room * (factor if each == module else 1))
        model.weights[each] = replace(weight, input_scale=StaticScale(scale))
    found = named(scan_values(model, {}, Threads(1)).findings, "magnitude-implausible")
    assert found == ({f"{module} (input scale)"} if is_named else set())
