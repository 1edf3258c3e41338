"""A seeded campaign of single faults. The plain reference decoder says which of them change the model."""

from collections import Counter

import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import dense_llama
from tests.support.faults import ANY_MODULES, ONE_MODULE, Files
from tests.support.fixtures import base_of, checkpoints

FAULTS_EACH = 70
MADE = {
    "compressed-tensors": {"scheme": "w3a16-g32-asym"},
    "humming": {"scheme": "w4a16-g64-asym", "transform": "hadamard"},
    "gptq": {"scheme": "w2a16-g32-asym"},
    "awq": {"scheme": "w4a16-g64-asym"},
    "modelopt": {"scheme": "nvfp4"},
    "fp8": {"scheme": "fp8-block"},
    "nvfp4": {"scheme": "mxfp4", "transform": "hadamard", "allow_lossy": True},
    "rotorquant": {"scheme": "rotorquant-rank2", "model_id": "org/base"},
    "mlx": {"scheme": "w3a16-g32-asym"},
    "dense": {},
}


def numbers(checkpoint, module):
    static = module in checkpoint.weights and checkpoint.weights[module].input_scale
    return checkpoint.dequantize(module), static.scale.multipliers() if static else 0


def changed_modules(path, clean, base, suspects):
    """None if the files no longer make a model."""
    try:
        faulty = weighbridge.open(path, base=base)
        lost = {name.rpartition(".")[0] for name in clean.tensors.keys() - faulty.tensors.keys()}
        return lost | {
            m for m in suspects if not all(map(np.array_equal, *(numbers(c, m) for c in (faulty, clean))))
        }
    except weighbridge.WeighbridgeError:
        return None


def run_campaign(path, reference, base, folder, count):
    rng = np.random.default_rng(list(path.name.encode()))
    files, clean, tally = Files(path), weighbridge.open(path, base=base), Counter()
    modules = list(clean.weights) or [
        name.removesuffix(".weight") for name in clean.tensors if "_proj.w" in name
    ]
    kinds = ONE_MODULE + ANY_MODULES
    while tally.total() < count:
        plant, module, faulty = (
            kinds[rng.integers(len(kinds))],
            modules[rng.integers(len(modules))],
            files.copy(),
        )
        if not plant(faulty, module, rng):
            continue
        saved = faulty.save(folder)
        is_local = plant in ONE_MODULE and not clean.stacks
        changed = changed_modules(saved, clean, base, [module] if is_local else modules)
        tally["harmless" if changed == set() else plant.__name__] += 1
        if changed == set():
            continue
        try:
            report = weighbridge.verify(saved, reference, checks="audit,weights", base=base, workers=1)
        except weighbridge.UnsupportedError:
            assert changed is None
            continue
        assert not report.passed, (plant.__name__, module)
        if changed:
            failed = {layer.module for layer in report.check("weights").layers if layer.status == "failed"}
            assert all(name in failed or f"{name}.bias" in failed for name in changed), (
                plant.__name__,
                module,
            )
    return tally


@pytest.mark.parametrize("format_name", MADE)
def test_no_fault_in_what_we_write_is_missed(tmp_path, format_name, record_property):
    base = dense_llama(tmp_path / "base", bias=True)
    path = tmp_path / ("made.pt" if format_name == "rotorquant" else "made")
    assert weighbridge.convert(base, path, format_name, **MADE[format_name]).passed
    # Against the same weights in another format, where there is one, so that bytes alone settle nothing.
    reference = path
    if format_name in ("gptq", "awq", "modelopt", "humming", "fp8", "mlx"):
        reference = tmp_path / "reference"
        assert weighbridge.convert(path, reference, "compressed-tensors").passed
    elif format_name == "compressed-tensors":
        reference = tmp_path / "reference"
        assert weighbridge.convert(path, reference, "dense", dtype="float32").passed
    tally = run_campaign(path, reference, base if path.is_file() else None, tmp_path / "faulty", FAULTS_EACH)
    record_property("faults", dict(tally))
    assert tally["harmless"] < FAULTS_EACH / 3


@pytest.mark.parametrize("path", checkpoints(), ids=lambda path: path.name)
def test_a_clean_fixture_raises_no_alarm_and_a_faulty_one_does(tmp_path, path, record_property):
    base = base_of(path)
    resaved = Files(path).save(tmp_path / "clean")
    report = weighbridge.verify(resaved, path, checks="weights", base=base)
    assert report.passed and report.fidelity == "exact"
    count = max(600 // len(checkpoints()), 12)
    record_property("faults", dict(run_campaign(path, path, base, tmp_path / "faulty", count)))
