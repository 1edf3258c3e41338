"""A state dict is completed by its reference, and must not pass on what it took from there."""

import pytest
import torch

import weighbridge
from tests.support.models import save_model
from tests.support.planting import codes_of
from weighbridge.verifiers.gate.policy import Policy


@pytest.mark.parametrize("is_base_named", [False, True])
def test_a_state_dict_that_lost_a_layer_fails_the_gate(tmp_path, is_base_named):
    original, file, dense = save_model(tmp_path / "original"), tmp_path / "model.pt", tmp_path / "dense"
    weighbridge.convert(original, file, "nvfp4", scheme="nvfp4", allow_lossy=True)
    weighbridge.convert(file, dense, "dense", base=original)

    def gate():
        base, saved = dense if is_base_named else None, tmp_path / "report.json"
        report = weighbridge.verify(file, dense, checks="audit,weights", base=base, report=saved)
        return report, weighbridge.gate(saved, file, policy=Policy(min_fidelity="lossy"))

    assert gate()[1].passed
    records = torch.load(file)
    del records["model.layers.1.mlp.down_proj"]
    torch.save(records, file)
    report, result = gate()
    assert codes_of(result) == {"coverage-too-low"}
    lost = [f.tensor for f in report.findings if (f.code, f.severity) == ("tensor-from-reference", "warning")]
    assert lost == ["model.layers.1.mlp.down_proj"]
