"""Every fixture, to every writable format. The judge is the reference decoder, not our own check."""

import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import largest_change
from tests.support.fixtures import base_of, checkpoints
from weighbridge.formats.common.experts import split_like
from weighbridge.formats.registry import ADAPTERS
from weighbridge.storage.containers.kinds import CONTAINERS

TARGETS = [
    (name, CONTAINERS[kind].staged_file or "out")
    for name, adapter in ADAPTERS.items()
    for kind in adapter.destinations
    if adapter.writable
]
FLOAT64_NOISE = 1e-12


def holds(adapter, scheme):
    """What each format can hold, stated apart from its adapter. Only a source beyond this may be refused."""
    element, transform = scheme.element, scheme.input_transform and scheme.input_transform.name
    is_int, is_float = element.kind == "int", element.kind == "float"
    # A center need not be near any zero point.
    is_int &= not scheme.centered or adapter.name in ("gguf", "mlx")
    is_fp4 = is_float and element.bits == 4
    plain = not (transform or scheme.output_transform or scheme.reordered or scheme.residual_rank)
    return {
        "dense": True,
        "turboquant": True,
        "compressed-tensors": plain
        and (is_int or is_float)
        and not (scheme.activations and scheme.activations.peak),
        "humming": plain and (is_int or is_float) and not scheme.activations,
        "gguf": plain
        and not scheme.activations
        and (
            (is_fp4 and scheme.is_microscaled and not scheme.global_scale)
            or (is_int and scheme.cell_columns % 32 == 0 and not (scheme.zero and element.bits == 8))
        ),
        "mlx": plain
        and not (scheme.activations or scheme.global_scale)
        and (scheme.is_microscaled or scheme.is_nvfp4 or (is_int and scheme.cell_columns % 32 == 0)),
        "gptq": is_int and not transform and not scheme.activations,
        "awq": is_int and plain and element.bits <= 4 and not scheme.activations,
        "modelopt": is_fp4 and plain and not (scheme.activations and scheme.is_microscaled),
        "fp8": not is_int and plain and element.bits == 8 and scheme.granularity in ("tensor", "block"),
        "mxfp4": is_fp4 and plain and scheme.is_microscaled and not scheme.activations,
        "nvfp4": is_fp4 and scheme.is_nvfp4 and not scheme.activations and plain,
        "rotorquant": (scheme.centered and not scheme.is_affine)
        or (is_int and plain and element.bits <= 3 and not scheme.zero),
    }[adapter.name]


@pytest.mark.parametrize("path", checkpoints(), ids=lambda path: path.name)
def test_each_pair_is_exact_or_rounded_within_its_bound_or_refused(path, tmp_path):
    base = base_of(path)
    source = weighbridge.open(path, base=base)
    for name, leaf in TARGETS:
        output = tmp_path / name / leaf
        options = {"base": base, "model_id": "org/base" if name == "rotorquant" else None}
        model_type = source.config.get("model_type")
        if name == "turboquant" and (source.config.get("sliding_window") or model_type == "ministral3"):
            options["sidecar"] = "turbokv"
        if name == "turboquant" and model_type == "deepseek_v3":
            continue  # no sidecar's library runs latent attention
        if name == "mxfp4" and model_type != "gpt_oss":
            with pytest.raises(weighbridge.RefusedError, match="gpt_oss"):
                weighbridge.convert(path, output, name, allow_lossy=True, **options)
            continue
        if name == "gguf" and model_type == "qwen3_moe" and not source.config.get("norm_topk_prob"):
            with pytest.raises(weighbridge.RefusedError, match="norm_topk_prob"):
                weighbridge.convert(path, output, name, allow_lossy=True, **options)
            continue
        if name in ("gguf", "mlx") and ADAPTERS[name].model_objection(source.config):
            with pytest.raises(weighbridge.RefusedError, match=f"{model_type!r}|no config makes"):
                weighbridge.convert(path, output, name, allow_lossy=True, **options)
            continue
        try:
            report = weighbridge.convert(path, output, name, **options)
        except weighbridge.RefusedError as refusal:
            assert not output.exists()
            assert "--allow-lossy" in str(refusal)
            fits = all(holds(ADAPTERS[name], weight.scheme) for weight in source.weights.values())
            is_capped = "activation_scale_ub" in str(refusal)
            assert not fits or source.kv_cache or is_capped or (name, leaf) == ("nvfp4", "model.pt"), (
                name,
                refusal,
            )
            report = weighbridge.convert(path, output, name, allow_lossy=True, **options)
            assert report.fidelity == "lossy"
        assert report.passed, (name, report.findings)
        dense = tmp_path / "base"
        if leaf.endswith(".pt") and not dense.exists():
            weighbridge.convert(path, dense, "dense", base=base)
        written = weighbridge.open(output, base=dense if leaf.endswith(".pt") else None)
        assert written.format == name
        written = split_like(written, source)
        if report.fidelity == "lossy":
            for module in source.weights:
                ours, theirs = written.dequantize(module), source.dequantize(module)
                assert np.linalg.norm(ours - theirs) < 0.3 * np.linalg.norm(theirs), (name, module)
        else:
            bound = report.check("plan").figures["bound"]
            assert (report.fidelity == "exact") == (bound == 0), name
            assert largest_change(written, source) <= bound + FLOAT64_NOISE, name
