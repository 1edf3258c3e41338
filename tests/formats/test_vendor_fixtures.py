"""What ModelOpt, auto-round and bitsandbytes wrote, against the values that those libraries give."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import weighbridge
from tests.support.fixtures import find

FIXTURES = [
    path.parent for kind in ("modelopt", "auto-round", "bnb") for path in find(f"vendor/{kind}-*/config.json")
]


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_the_dense_form_has_the_librarys_values_and_loads_whole(path, tmp_path):
    assert [finding for finding in weighbridge.audit(path).findings if finding.severity != "info"] == []
    assert weighbridge.convert(path, tmp_path / "dense", "dense", dtype="float32").passed
    written = load_file(tmp_path / "dense" / "model.safetensors")
    for name, wanted in load_file(path.with_name(f"{path.name}.expected.safetensors")).items():
        np.testing.assert_array_equal(written[name], wanted, name)
    assert not list((tmp_path / "dense").glob("*quant*"))
    _, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", output_loading_info=True)
    assert not any(loading.values()), loading
