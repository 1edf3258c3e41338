"""`weighbridge.json` through a chain of conversions."""

import hashlib
import json
import shutil
import zipfile

import gguf
import jsonschema
import pytest
import torch

import weighbridge
from tests.support.checkpoints import codes_of, contents, dense_llama, stored_bytes
from tests.support.fixtures import DATA
from tests.support.models import save_model
from tests.support.tokenizers import save_small_tokenizer
from weighbridge.verifiers.json_schemas import SCHEMAS
from weighbridge.verifiers.model.text import BUILT_IN_TEXT

CT, COMMIT = "compressed-tensors", "0123456789" * 4
OLD = DATA / "released" / "v1" / "model"


def record(folder):
    return json.loads((folder / "weighbridge.json").read_text())


def route(document):
    steps = [*document["earlier_steps"], document]
    return [(step["source_format"], step["target_format"], step["fidelity"]) for step in steps]


@pytest.fixture
def w4(tmp_path):
    dense = dense_llama(tmp_path / "hub" / "models--org--base" / "snapshots" / COMMIT, layers=1)
    options = {"scheme": ["w4a16-g64", "down_proj=w8a16-g64"], "exclude": ["o_proj"]}
    assert weighbridge.convert(dense, tmp_path / "w4", CT, **options).passed
    return tmp_path / "w4"


def test_every_step_is_kept_with_its_source_and_options(w4, tmp_path):
    weighbridge.convert(w4, tmp_path / "humming", "humming")
    weighbridge.convert(tmp_path / "humming", tmp_path / "back", CT)
    last = record(tmp_path / "back")
    assert route(last) == [("dense", CT, "lossy"), (CT, "humming", "exact"), ("humming", CT, "exact")]
    first = last["earlier_steps"][0]
    assert (first["source_hub_id"], first["source_commit"], last["chain_fidelity"]) == (
        "org/base",
        COMMIT,
        "lossy",
    )
    assert first["options"] == {"scheme": ["w4a16-g64", "down_proj=w8a16-g64"], "exclude": ["o_proj"]}
    assert first["schemes"] == {"int4-g64": 5, "int8-g64": 1}
    jsonschema.validate(last, SCHEMAS["provenance"]())


def test_no_local_name_or_way_of_running_reaches_the_files(tmp_path):
    text = BUILT_IN_TEXT.read_text()
    for place, newline, workers in (("private-a", "\n", 1), ("private-b", "\r\n", 2)):
        folder = tmp_path / place
        save_model(folder / "dense", tokenizer=True, num_hidden_layers=1)
        (folder / f"{place}.txt").write_text(text, newline=newline)
        calibration = {"calibration": folder / f"{place}.txt", "calibration_tokens": 128, "damping": 0.05}
        named = {"model_id": str(folder), "workers": workers}
        weighbridge.convert(folder / "dense", folder / "w4", CT, scheme="w4a16-g32", **calibration, **named)
        weighbridge.convert(folder / "dense", folder / "like", like=folder / "w4")
    for name in ("w4", "like"):
        assert contents(tmp_path / "private-a" / name) == contents(tmp_path / "private-b" / name)
    assert record(folder / "w4")["calibration"] == {
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "method": "gptq",
        "tokens": 128,
        "damping": 0.05,
        "activation_quantile": None,
    }


def test_the_step_of_the_first_releases_file_is_kept_with_keys_that_someone_added(tmp_path):
    old = record(shutil.copytree(OLD, tmp_path / "old")) | {"ticket": "REL-7"}
    (tmp_path / "old" / "weighbridge.json").write_text(json.dumps(old))
    assert weighbridge.convert(tmp_path / "old", tmp_path / "new", "humming").passed
    new = record(tmp_path / "new")
    del old["schema_version"], old["reciprocal_originals"]
    assert (new["schema_version"], new["earlier_steps"]) == (1, [old])
    assert (new["fidelity"], new["chain_fidelity"]) == ("exact", "rounded")
    jsonschema.validate(record(OLD), SCHEMAS["provenance"]())


@pytest.mark.parametrize(
    "change",
    [
        lambda old: "{",
        lambda old: json.dumps({"weighs": "lorries"}),
        lambda old: json.dumps(old | {"schema_version": True}),
        lambda old: json.dumps(old | {"schema_version": 2}),
    ],
)
def test_an_unparsable_foreign_or_newer_record_stops_the_conversion(cli, tmp_path, change):
    source = shutil.copytree(OLD, tmp_path / "old")
    (source / "weighbridge.json").write_text(change(record(OLD)))
    code, _, error = cli("convert", source, tmp_path / "new", "--to", "dense")
    assert code == 2 and "weighbridge.json" in error and not (tmp_path / "new").exists()
    assert "weighbridge.json" in "".join(cli("audit", source)[1:])


@pytest.mark.parametrize("change", [{"fidelity": "perfect"}, {"earlier_steps": [{"tool_version": "0.1.0"}]}])
def test_steps_that_cannot_be_read_are_a_gap_and_the_scales_still_come_back(tmp_path, change):
    source = shutil.copytree(OLD, tmp_path / "old")
    (source / "weighbridge.json").write_text(json.dumps(record(OLD) | change))
    for report in (weighbridge.convert(source, tmp_path / "new", CT), weighbridge.audit(source)):
        assert report.passed and "provenance-invalid" in codes_of(report, "warning")
    new = record(tmp_path / "new")
    assert (new["follows_gap"], new["chain_fidelity"], new["earlier_steps"]) == (True, None, [])
    assert stored_bytes(tmp_path / "new") == stored_bytes(OLD.with_name("source"))


def test_a_record_that_another_tool_copied_vouches_for_no_chain(w4, tmp_path):
    weighbridge.convert(w4, tmp_path / "humming", "humming")
    exact = record(tmp_path / "humming") | {"earlier_steps": [], "source_hub_id": "org/other"}
    (w4 / "weighbridge.json").write_text(json.dumps(exact))
    report = weighbridge.convert(w4, tmp_path / "new", "humming")
    new = record(tmp_path / "new")
    assert (new["follows_gap"], new["chain_fidelity"], len(new["earlier_steps"])) == (True, None, 1)
    assert report.check("audit").profile.base_model is None


def test_a_gguf_file_passes_the_lineage_on(tmp_path):
    save_small_tokenizer(save_model(tmp_path / "dense", num_hidden_layers=1, vocab_size=704), "gpt2")
    weighbridge.convert(tmp_path / "dense", tmp_path / "w8", CT, scheme="w8a16-g32", model_id="org/base")
    file = tmp_path / "model.gguf"
    weighbridge.convert(tmp_path / "w8", file)
    inside = json.loads(gguf.GGUFReader(file).fields["weighbridge.provenance"].contents())
    assert [step[1] for step in route(inside)] == [CT, "gguf"]
    report = weighbridge.convert(file, tmp_path / "back", "dense")
    assert route(record(tmp_path / "back"))[:2] == route(inside)
    assert report.check("audit").profile.base_model == "org/base"

    file.write_bytes(file.read_bytes().replace(b'"tool_version"', b'"tool_versiom"'))
    assert "provenance-invalid" in codes_of(weighbridge.convert(file, tmp_path / "gap", "dense"), "warning")
    gap = record(tmp_path / "gap")
    assert gap["follows_gap"] and gap["chain_fidelity"] is None and "weighbridge.json" in gap["left_out"]


def test_a_torch_file_passes_the_lineage_on_and_loads_as_before(tmp_path):
    dense, file = dense_llama(tmp_path / "dense", layers=1), tmp_path / "model.pt"
    weighbridge.convert(dense, file, "nvfp4", scheme="nvfp4")
    assert not any("weighbridge" in key for key in torch.load(file, weights_only=True, mmap=True))
    assert zipfile.ZipFile(file).testzip() is None
    weighbridge.convert(file, tmp_path / "back", "dense", base=dense)
    assert [step[:2] for step in route(record(tmp_path / "back"))] == [("dense", "nvfp4"), ("nvfp4", "dense")]
