import json
from functools import reduce
from operator import getitem

import pytest
import transformers

import weighbridge
from tests.support.adapters import edit_settings
from tests.support.comparing import compare
from tests.support.fixtures import checkpoints, fixture, writable_copy
from tests.support.planting import codes_of, edited_json

GPTQ = "gptq-awq/gptq-w4-g32-asym-descact"


@pytest.mark.parametrize(
    "name",
    ["gptq-awq/awq-gemm-w4-g128", "gptq-awq/gptq-w4-g32-asym-descact", "compressed-tensors/nvfp4-w4a4"],
)
@pytest.mark.parametrize(("key", "value"), [("rotation", "hadamard"), ("rotation_config", {"r4": True})])
def test_a_rotation_that_the_files_do_not_hold_is_refused(tmp_path, name, key, value):
    folder = writable_copy(name, tmp_path)
    edit_settings(folder, **{key: value})
    with pytest.raises(weighbridge.UnsupportedError, match=f"{key} is not supported"):
        weighbridge.open(folder)
    edit_settings(folder, **{key: ""})
    assert weighbridge.open(folder).weights


def mappings_in(section, path=()):
    """The path of every mapping whose keys are settings, and not the names of groups or modules."""
    of_names = {"config_groups", "dynamic", "extra_config", "quantized_layers"}
    if isinstance(section, dict) and of_names.isdisjoint(path[-1:]):
        yield path
    children = section.items() if isinstance(section, dict) else enumerate(section)
    for key, value in children:
        if isinstance(value, dict | list) and key not in ("meta", "producer", "observer_kwargs"):
            yield from mappings_in(value, (*path, key))


@pytest.mark.parametrize("original", [path for path in checkpoints() if path.is_dir()], ids=lambda p: p.name)
def test_an_unknown_key_is_found_at_any_depth_of_any_file(tmp_path, original):
    assert not weighbridge.open(original).unknown_settings
    folder = writable_copy(original, tmp_path)
    for file in [folder / "config.json", *folder.glob("*quant*_config.json")]:
        text = file.read_text()
        root = ("quantization_config",) if file.name == "config.json" else ()
        for path in mappings_in(reduce(dict.get, root, json.loads(text)) or [], root):
            document = json.loads(text)
            reduce(getitem, path, document)["novel"] = False
            file.write_text(json.dumps(document))
            (key,) = weighbridge.open(folder).unknown_settings
            assert key.endswith("novel")
        file.write_text(text)


@pytest.mark.parametrize("target", ["gptq", "dense"])
def test_dropping_an_unknown_key_is_lossy(tmp_path, target):
    folder, out = writable_copy(GPTQ, tmp_path), tmp_path / "out"
    edit_settings(folder, activation={"mode": "w4afp8"})
    assert "setting-unknown" in codes_of(weighbridge.audit(folder), "warning")
    with pytest.raises(weighbridge.RefusedError, match="activation"):
        weighbridge.convert(folder, out, target)
    assert weighbridge.convert(folder, out, target, allow_lossy=True).fidelity == "lossy"
    assert "activation" in json.loads((out / "weighbridge.json").read_text())["left_out"]
    assert compare(out, folder).fidelity == compare(folder, fixture(GPTQ)).fidelity == "lossy"
    assert compare(folder, folder).fidelity == "exact"


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (GPTQ, lambda: transformers.GPTQConfig(4, "a/b", "c4", 32, desc_act=True, sym=False, model_seqlen=8)),
        ("gptq-awq/awq-gemm-w4-g128", lambda: transformers.AwqConfig(modules_to_not_convert=["visual"])),
        ("nvfp4/fpquant-nvfp4-hadamard", lambda: transformers.FPQuantConfig(hadamard_group_size=32)),
    ],
)
def test_the_keys_that_transformers_writes_are_known(tmp_path, name, written):
    folder = writable_copy(name, tmp_path)
    with edited_json(folder) as config:
        config["quantization_config"] = written().to_dict() | config["quantization_config"]
    assert not weighbridge.open(folder).unknown_settings


@pytest.mark.parametrize(
    ("changes", "unknown"),
    [
        ({"data_type": "int", "act_bits": 16, "adapter": None, "extras": {}, "meta": {"new": 1}}, []),
        ({"data_type": "mx_fp", "act_bits": 8}, ["data_type", "act_bits"]),
        ({"adapter": {"name": "lora", "rank": 32}}, ["adapter"]),
    ],
)
def test_a_key_may_be_harmless_at_one_value_only(tmp_path, changes, unknown):
    folder = writable_copy(GPTQ, tmp_path)
    edit_settings(folder, **changes)
    assert list(weighbridge.open(folder).unknown_settings) == unknown
