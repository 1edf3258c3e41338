import subprocess
import sys

import jsonschema
import pytest

import weighbridge
from tests.support.fixtures import find, fixture
from tests.support.sidecars import ABSENT, FUSED, QJL, TURBOKV, add_weights, edit, read, sidecar_folder
from weighbridge.formats.turboquant.geometry import CLASS_DEFAULTS, read_geometry
from weighbridge.formats.turboquant.json_schemas import SCHEMAS
from weighbridge.ir.findings import CheckpointError, RefusedError, WeighbridgeError


def model_with(tmp_path, *sidecars, era="era3-file-hashes"):
    return add_weights(sidecar_folder(tmp_path, era, keep=sidecars))


def convert(source, name="out", to="turboquant", **options):
    report = weighbridge.convert(source, source.parent / name, to=to, **options)
    assert report.passed
    return source.parent / name, report


def codes(report):
    return {finding.code for finding in report.findings}


def tensor_bytes(path):
    return {name: (t.dtype, t.read().tobytes()) for name, t in weighbridge.open(path).tensors.items()}


@pytest.mark.parametrize(("kind", "file"), [(None, FUSED), ("turbokv", TURBOKV)])
def test_the_default_sidecars_are_upstreams(tmp_path, kind, file):
    source = model_with(tmp_path)
    output, report = convert(source, sidecar=kind, model_id="example-org/tiny-llama")
    upstream = fixture(f"turboquant/sidecars/era3-file-hashes/{file}")

    def without_notes(path):
        return [line for line in path.read_text().split("\n") if '"notes"' not in line]

    assert without_notes(output / file) == without_notes(upstream)
    assert tensor_bytes(output) == tensor_bytes(source)
    assert (weighbridge.open(source).format, weighbridge.open(output).format) == ("dense", "turboquant")
    assert "pins-copied" in codes(report) and report.check("sidecar-pins").status == "skipped"


def test_the_command_takes_every_setting(tmp_path, cli):
    source = model_with(tmp_path)
    assert cli("convert", source, tmp_path / "a", "--to", "turboquant", "--kv-bits", 3, "--keys-only")[0] == 0
    written = read(tmp_path / "a" / FUSED)
    assert (written["recipe"]["bits"], written["recipe"]["compress_v"]) == (3, False)
    assert written["source_model"] == "unknown"
    assert (
        cli(
            "convert", source, tmp_path / "b", "--to", "turboquant", "--kv-bits", 2, "--skip-layers", "3,1,3"
        )[0]
        == 0
    )
    written = read(tmp_path / "b" / TURBOKV)
    assert (written["nbits"], written["skip_layers"], written["cache_type_k"]) == (2, [1, 3], "turbo2_0")
    arguments = ("--to", "turboquant", "--sidecar", "fused", "--kv-bits", 4, "--skip-layers", "")
    assert cli("convert", tmp_path / "b", tmp_path / "c", *arguments)[0] == 0


def test_each_kind_converts_to_the_other(tmp_path):
    middle, report = convert(model_with(tmp_path, TURBOKV), sidecar="fused")
    assert not (middle / TURBOKV).exists()
    dropped = next(finding for finding in report.findings if finding.code == "sidecar-setting-dropped")
    assert {dropped.tensor, *dropped.examples} >= {"skip_layers", "residual_length", "base_seed"}
    back, _ = convert(middle, "back", sidecar="turboquant.json")
    written = read(back / TURBOKV)
    assert not (back / FUSED).exists() and written["source_model"] == "example-org/tiny-llama"
    assert (written["nbits"], written["skip_layers"], written["residual_length"]) == (4, [], 128)


def test_old_sidecars_keep_their_settings_and_get_the_current_manifest(tmp_path):
    source = model_with(tmp_path, FUSED, TURBOKV, era="era2-table-hashes")
    output, _ = convert(source)
    for file in (FUSED, TURBOKV):
        old, new = read(source / file), read(output / file)
        assert {key for key in old if old[key] != new[key]} == {"notes", "kernel_manifest"}
        assert new["kernel_manifest"]["target_class"] == "kv-cache"


@pytest.mark.parametrize(
    ("present", "options", "message"),
    [
        ([FUSED], {"sidecar": "turbokv"}, "cannot hold a 3-bit cache"),
        ([FUSED], {"sidecar": "turbokv", "kv_bits": 4}, "--keys-and-values"),
        ([TURBOKV], {"sidecar": "fused"}, r"layers \[0, 3\] dense"),
        ([], {"sidecar": "fused", "kv_bits": 2}, "cannot hold a 2-bit cache"),
        ([], {"kv_bits": 8}, "cannot hold"),
        ([], {"skip_layers": [4]}, "layers 0 to 3"),
        ([], {"skip_layers": [0, 1, 2, 3]}, "every layer"),
        ([], {"sidecar": "qjl"}, "not a kind of sidecar"),
    ],
)
def test_settings_that_the_sidecar_cannot_hold_are_refused(tmp_path, present, options, message):
    with pytest.raises(WeighbridgeError, match=message):
        convert(model_with(tmp_path, *present, era="era2-table-hashes"), **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"sliding_window": 64}, "fused", "no sliding window.*--sidecar turbokv can"),
        ({"model_type": "cohere"}, "fused", "logits are wrong"),
        ({"layer_types": ["conv", "full_attention"] * 2}, "turbokv", "hybrid.*Nor can fused"),
        ({"num_key_value_heads": 4}, "turbokv", "k_proj.*512 rows"),
        ({"model_type": "other", "num_attention_heads": ABSENT}, "fused", "num_attention_heads"),
        ({"architectures": ABSENT}, "fused", "architectures"),
    ],
)
def test_models_that_the_runtime_cannot_run_are_refused(tmp_path, changes, kind, message):
    source = model_with(tmp_path)
    edit(source / "config.json", changes)
    with pytest.raises(RefusedError, match=message):
        convert(source, sidecar=kind)


def test_settings_are_never_taken_from_a_damaged_sidecar(tmp_path):
    source = model_with(tmp_path, FUSED)
    edit(source / FUSED, {"recipe.bits": "4"})
    with pytest.raises(CheckpointError, match=r"recipe\.bits"):
        convert(source)


def test_other_formats_carry_the_sidecars_and_come_back_dense(tmp_path):
    source = model_with(tmp_path, FUSED, QJL)
    packed, report = convert(source, "packed", to="compressed-tensors", scheme="w4a16-g32")
    assert all((packed / file).read_bytes() == (source / file).read_bytes() for file in (FUSED, QJL))
    assert "sidecar-quantized-weights" in codes(report)
    assert weighbridge.open(packed).format == "compressed-tensors"
    back = weighbridge.open(convert(packed, "back")[0])
    assert back.format == "turboquant" and not back.weights and QJL in back.side_files
    dense, _ = convert(source, "dense", to="dense", dtype="float32")
    assert (dense / FUSED).read_bytes() == (source / FUSED).read_bytes()


def test_the_json_schemas_accept_the_fixtures_and_nothing_less():
    files = [path for path in find("turboquant/sidecars/*/*.json") if path.name != "config.json"]
    assert {path.stem for path in files} == set(SCHEMAS)
    for path in files:
        schema = SCHEMAS[path.stem]()
        jsonschema.Draft202012Validator.check_schema(schema)
        validator, document = jsonschema.Draft202012Validator(schema), read(path)
        assert validator.is_valid(document) == (path.parent.name != "stand-in"), path
        assert not validator.is_valid(document | {"method": "other"})
        assert not validator.is_valid(document | {"source_model": 1})


@pytest.mark.parametrize("model_type", CLASS_DEFAULTS)
def test_absent_keys_mean_what_they_mean_to_transformers(model_type):
    from transformers import AutoConfig

    def sizes(config):
        geometry = read_geometry(config, "config.json")
        values = geometry.settings.values
        window = values.get("use_sliding_window") is not False and values.get("sliding_window")
        heads = (geometry.query_heads, geometry.kv_heads, geometry.head_dim)
        return (
            geometry.layers,
            geometry.attention_layers,
            heads,
            window or None,
            values.get("attn_logit_softcapping"),
        )

    spelled_out = AutoConfig.for_model(model_type).to_dict() | {"model_type": "other"}
    assert sizes({"model_type": model_type}) == sizes(spelled_out)


def test_the_adapter_imports_nothing_heavy():
    script = "import sys, weighbridge.formats.turboquant.adapter\n"
    script += "print({'torch', 'numba', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
