"""An architecture quantized and made dense again, with transformers as the judge of the result."""

import json

import pytest
import torch

import weighbridge
from scripts.tiny_models import auto_class, logits, save_tiny_model

SCHEME = "w8a16-g8"
# Eight bits move a matrix by 0.4%, and a token's logits by a few times that.
EIGHT_BITS, CLOSE = 0.01, 0.05


def built_small(model_type, folder):
    """Skips a model that transformers cannot build small, run on text alone, or load again."""
    try:
        save_tiny_model(model_type, folder)
        _, missing = loaded(folder)
    except Exception as error:
        pytest.skip(f"transformers cannot build a small {model_type}: {str(error)[:80]}")
    if missing:
        pytest.skip(f"transformers does not load the {model_type} that it saved")
    return folder


def loaded(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    load = auto_class(model_type).from_pretrained
    model, info = load(folder, dtype=torch.float32, output_loading_info=True)
    return model, info["missing_keys"]


def round_trip(source, scratch):
    """What became of the model: `refused`, `quantized`, or `quantized, with dense stacks`."""
    quantized, dense = scratch / "quantized", scratch / "dense"
    try:
        report = weighbridge.convert(source, quantized, "compressed-tensors", scheme=SCHEME, workers=1)
    except weighbridge.RefusedError as refusal:
        _assert_true(str(refusal), source)
        return "refused"
    assert report.passed, report.findings
    verified = weighbridge.verify(quantized, source, checks="audit,weights", workers=1)
    assert verified.passed, verified.findings
    restored = weighbridge.convert(quantized, dense, "dense", dtype="float32", workers=1)
    assert restored.passed, restored.findings

    (model, missing), (original, _) = loaded(dense), loaded(source)
    assert not missing
    for (name, found), wanted in zip(model.named_parameters(), original.parameters(), strict=True):
        assert not (found - wanted).norm() > EIGHT_BITS * wanted.norm(), name
    # A token that a router sends elsewhere changes all that follow it. A wrong matrix changes every token.
    found, wanted = logits(model, texts=4), logits(original, texts=4)
    assert ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).quantile(0.25) < CLOSE
    stacks = [
        name
        for name, tensor in weighbridge.open(quantized).tensors.items()
        if len(tensor.shape) == 3
        and tensor.shape[0] > 1
        and min(tensor.shape[1:]) >= 32
        and ".layers." in name
    ]
    named = sum(finding.count for finding in report.findings if finding.code == "left-dense")
    assert named >= len(stacks), stacks
    return "quantized, with dense stacks" if stacks else "quantized"


def _assert_true(reason, source):
    """The model's own modules must bear a refusal out."""
    modules = list(loaded(source)[0].modules())
    if "Conv1D" in reason:
        assert any(type(module).__name__ == "Conv1D" for module in modules)
    elif "no runtime loads" in reason:
        # Servers build all its other layers dense, and the refusal must name the way to insist.
        options = {"scheme": SCHEME, "include": r"experts\.\d", "dry_run": True}
        assert "--include" in reason
        assert weighbridge.convert(source, source.with_name("forced"), "compressed-tensors", **options).passed
    else:
        assert "do not divide" in reason, reason
        assert any(getattr(module, "in_features", 8) % 8 for module in modules)
