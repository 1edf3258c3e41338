"""What the tests of the vendors' formats share."""

import json

import pytest
import torch
from transformers import Mxfp4Config

from scripts.tiny_models import auto_class


def fully_loaded(folder):
    """The model as transformers loads it, with no key missing."""
    config = json.loads((folder / "config.json").read_text())
    settings = config.get("quantization_config", {})
    if settings.get("quant_method") in ("fp8", "mxfp8") and torch.cuda.is_available():
        pytest.skip("transformers dequantizes FP8 only where there is no GPU")
    # Otherwise transformers would fetch kernels from the Hub.
    options = (
        {"quantization_config": Mxfp4Config(dequantize=True)}
        if settings.get("quant_method") == "mxfp4"
        else {}
    )
    load = auto_class(config["model_type"]).from_pretrained
    model, keys = load(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not keys["missing_keys"]
    return model
