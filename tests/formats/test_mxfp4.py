"""gpt-oss. `test_fp8.py` holds its fixture against the expected values, with the other vendors' formats."""

import pytest
import torch

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.support.adapters import edit_settings, edit_tensors, fault_code
from tests.support.checkpoints import codes_of, dense_llama, stored_bytes
from tests.support.fixtures import writable_copy
from tests.support.models import edit_config
from tests.support.vendor import fully_loaded

FIXTURE, EXPERTS = "vendor/mxfp4-gpt-oss", "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny_model("gpt_oss", tmp_path_factory.mktemp("gpt-oss"))


@pytest.mark.parametrize("options", [{"scheme": "mxfp4"}, {"scheme": "mxfp4a16"}, {"allow_lossy": True}])
def test_only_the_experts_are_quantized_and_transformers_reads_them_as_we_do(dense, tmp_path, options):
    assert weighbridge.convert(dense, tmp_path / "out", "mxfp4", **options).passed
    changed = stored_bytes(dense).keys() - stored_bytes(tmp_path / "out").keys()
    assert {name.split(".", 3)[3] for name in changed} == {
        "mlp.experts.gate_up_proj",
        "mlp.experts.down_proj",
    }
    assert weighbridge.convert(tmp_path / "out", tmp_path / "back", "dense", exact=True).passed
    theirs, ours, before = (
        fully_loaded(path).state_dict() for path in (tmp_path / "out", tmp_path / "back", dense)
    )
    for name, values in ours.items():
        assert torch.equal(theirs[name].float(), values.float()), name
        assert (values - before[name]).norm() <= 0.13 * before[name].norm()


def test_another_format_names_this_one_as_the_way_to_quantize_the_experts(dense, tmp_path):
    report = weighbridge.convert(
        dense, tmp_path / "out", "compressed-tensors", scheme="w4a16-g32", dry_run=True
    )
    assert any("--to mxfp4" in (finding.fix or "") for finding in report.findings)


def test_a_layer_left_dense_loads_in_transformers_and_not_in_vllm(dense, tmp_path):
    assert weighbridge.convert(
        dense, tmp_path / "out", "mxfp4", scheme="mxfp4", exclude=r"layers\.0\."
    ).passed
    fully_loaded(tmp_path / "out")
    assert not weighbridge.audit(tmp_path / "out", runtime="vllm").passed
    edit_settings(tmp_path / "out", modules_to_not_convert=["lm_head"])
    assert "dense-layer-not-ignored" in codes_of(weighbridge.audit(tmp_path / "out"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scheme": "mxfp4", "include": "q_proj"}, "only the routed experts"),
        ({"scheme": "mxfp4", "include": "down_proj"}, "one scheme"),
        ({"scheme": "nvfp4a16"}, "power-of-two scale"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(dense, tmp_path, options, reason):
    with pytest.raises(weighbridge.RefusedError, match=reason):
        weighbridge.convert(dense, tmp_path / "out", "mxfp4", **options)


def test_other_models_are_refused(tmp_path):
    with pytest.raises(weighbridge.RefusedError, match="gpt_oss"):
        weighbridge.convert(dense_llama(tmp_path / "llama"), tmp_path / "out", "mxfp4", allow_lossy=True)


@pytest.mark.parametrize(
    ("part", "change", "code"),
    [
        ("down_proj_scales", None, "tensor-missing"),
        ("down_proj_blocks", None, "tensor-unexpected"),
        ("down_proj_scales", lambda t: t[:, :, :1], "tensor-shape"),
        ("down_proj_scales", lambda t: t[:1], "tensor-shape"),
        ("down_proj_blocks", lambda t: t.flatten(2), "tensor-shape"),
        ("down_proj_scales", lambda t: t.float(), "tensor-dtype"),
    ],
)
def test_a_damaged_stack_is_named(tmp_path, part, change, code):
    folder, name = writable_copy(FIXTURE, tmp_path), f"{EXPERTS}.{part}"
    edit_tensors(folder, lambda t: t.update({name: change(t[name]).contiguous()}) if change else t.pop(name))
    assert fault_code(folder) == code


def test_a_block_of_zeros_with_the_least_scale_spoils_no_exact_path(tmp_path):
    def clear(tensors):
        tensors[f"{EXPERTS}.down_proj_blocks"][0, 0, 0] = tensors[f"{EXPERTS}.down_proj_scales"][0, 0, 0] = 0

    folder = writable_copy(FIXTURE, tmp_path)
    edit_tensors(folder, clear)
    assert weighbridge.audit(folder).passed
    for target in ("dense", "compressed-tensors", "modelopt"):
        assert weighbridge.convert(folder, tmp_path / target, target, exact=True).passed
    assert weighbridge.convert(tmp_path / "dense", tmp_path / "back", like=folder).fidelity == "exact"
    assert stored_bytes(tmp_path / "back") == stored_bytes(folder)


def test_openais_own_layout_is_refused_by_name(tmp_path):
    folder = writable_copy(FIXTURE, tmp_path)
    edit_tensors(
        folder,
        lambda t: t.update({"block.0.mlp.mlp1_weight.blocks": t.pop(f"{EXPERTS}.gate_up_proj_blocks")}),
    )
    edit_config(folder, quantization_config=None)
    with pytest.raises(weighbridge.UnsupportedError, match="OpenAI's own"):
        weighbridge.open(folder)


def test_the_configs_of_openais_own_copy_are_not_carried(tmp_path):
    folder = writable_copy(FIXTURE, tmp_path)
    (folder / "original").mkdir()
    for name in ("config.json", "dtypes.json"):
        (folder / "original" / name).write_text("{}")
    assert weighbridge.convert(folder, tmp_path / "out", "dense").passed
    assert not (tmp_path / "out/original").exists()
    assert not codes_of(weighbridge.verify(tmp_path / "out", folder, checks="audit,weights"))
