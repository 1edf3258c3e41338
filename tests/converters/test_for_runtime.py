"""`convert --runtime`."""

import json
import shlex
import subprocess
import sys

import pytest

import weighbridge
from tests.support.models import save_model
from weighbridge import RefusedError, WeighbridgeError

CT = "compressed-tensors"
_WIDE = {"hidden_size": 128, "intermediate_size": 256}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("dense"), **_WIDE)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("experts"), "mixtral", num_hidden_layers=1, **_WIDE)


def quantized(source, folder, to=CT, scheme="w4a16-g64", **options):
    assert weighbridge.convert(source, folder / "source", to, scheme=scheme, verify=False, **options).passed
    return folder / "source"


def schemes(path):
    return {str(weight.scheme) for weight in weighbridge.open(path).weights.values()}


@pytest.mark.parametrize(
    ("to", "scheme", "runtime", "chosen"),
    [
        ("gptq", "w4a16-g64", "vllm", "gptq"),
        ("gptq", "w4a16-g64-asym", "vllm", CT),
        ("humming", "w4a16-g64", "transformers", CT),
        ("modelopt", "nvfp4a16", "transformers", CT),
    ],
)
def test_the_format_is_the_most_faithful_one_that_the_runtime_runs(
    dense, tmp_path, to, scheme, runtime, chosen
):
    report = weighbridge.convert(quantized(dense, tmp_path, to, scheme), tmp_path / "out", runtime=runtime)
    assert report.passed and report.checkpoint.format == chosen and report.fidelity != "lossy"
    assert weighbridge.audit(tmp_path / "out", runtime=runtime).passed


def test_a_dense_model_stays_dense_unless_a_scheme_is_named(dense, tmp_path):
    assert weighbridge.convert(dense, tmp_path / "a", runtime="vllm").checkpoint.format == "dense"
    assert weighbridge.convert(dense, tmp_path / "b", runtime="vllm", scheme="fp8").checkpoint.format == CT


def test_dense_is_the_last_resort_and_says_so(dense, tmp_path):
    source = quantized(dense, tmp_path, transform="hadamard")
    report = weighbridge.convert(source, tmp_path / "out", runtime="transformers")
    assert report.checkpoint.format == "dense"
    assert any(finding.code == "left-dense" and finding.severity == "warning" for finding in report.findings)


def test_groups_are_split_exactly_to_suit_the_tensor_parallel_size(dense, tmp_path):
    source = quantized(dense, tmp_path, scheme="w4a16-g128")
    assert not weighbridge.audit(source, runtime="vllm", tensor_parallel=2).passed
    report = weighbridge.convert(source, tmp_path / "out", runtime="vllm", tensor_parallel=2)
    assert report.fidelity == "exact" and "int4-g64" in schemes(tmp_path / "out")
    assert weighbridge.audit(tmp_path / "out", runtime="vllm", tensor_parallel=2).passed
    assert report.serve_command.endswith("--tensor-parallel-size 2")


def test_an_embedding_that_the_runtime_cannot_load_is_written_dense(dense, tmp_path):
    source = quantized(dense, tmp_path, include="_proj|embed_tokens")
    assert weighbridge.convert(source, tmp_path / "out", CT, runtime="transformers").passed
    assert weighbridge.open(source).weights.keys() - weighbridge.open(tmp_path / "out").weights.keys() == {
        "model.embed_tokens"
    }


@pytest.mark.parametrize(
    ("to", "scheme", "runtime"),
    [
        ("gptq", "w4a16-g64-asym", "vllm"),
        ("humming", "w4a16-g64", "transformers"),
        (CT, "w8a8", "transformers"),
    ],
)
def test_a_refusal_writes_nothing_and_names_a_way_that_works(experts, tmp_path, cli, to, scheme, runtime):
    command = ("convert", experts, tmp_path / "out", "--runtime", runtime)
    code, _, error = cli(*command, "--to", to, "--scheme", scheme)
    assert code == 2 and not list(tmp_path.iterdir())
    way = error.partition(" would run: ")[2].partition(",")[0].strip(". \n").split()
    assert way and cli(*command, *way, *(() if "--scheme" in way else ("--scheme", scheme)))[0] == 0
    assert weighbridge.audit(tmp_path / "out", runtime=runtime).passed


def test_a_size_that_no_scheme_can_suit_is_refused(dense, tmp_path):
    with pytest.raises(RefusedError, match="These sizes work: 1, 2, 4"):
        weighbridge.convert(dense, tmp_path / "out", runtime="vllm", tensor_parallel=3, dry_run=True)


def test_a_part_of_a_model_is_refused_for_a_runtime(dense, tmp_path):
    source = quantized(dense, tmp_path)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert weighbridge.convert(source, tmp_path / "a", CT).passed
    with pytest.raises(RefusedError, match="would not run"):
        weighbridge.convert(source, tmp_path / "b", CT, runtime="vllm")


@pytest.mark.parametrize("name", ["my model; $(reboot) 'x'", "-out"])
def test_the_last_line_is_the_serving_command_with_the_path_as_one_word(
    dense, tmp_path, cli, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    code, out, _ = cli("convert", "--runtime", "vllm", "--", dense, name)
    *program, path = shlex.split(out.splitlines()[-1])
    assert code == 0 and program == ["vllm", "serve"]
    assert not path.startswith("-") and (tmp_path / path / "config.json").exists()


def test_a_dry_run_has_no_serving_command(dense, tmp_path):
    assert weighbridge.convert(dense, tmp_path / "out", runtime="vllm", dry_run=True).serve_command is None


def test_without_a_runtime_the_summary_says_which_should_load_it(dense, tmp_path):
    def loading(to):
        report = weighbridge.convert(dense, tmp_path / "out", to, scheme="w4a16-g64", dry_run=True)
        return set(report.check("plan").summary.partition("should load in ")[2].split(", "))

    assert loading(CT) >= {"transformers", "vllm"}
    assert "vllm" in loading("humming") and "transformers" not in loading("humming")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--to"),
        ({"to": CT, "gpu": "a100"}, "--runtime"),
        ({"to": CT, "tensor_parallel": 2}, "--runtime"),
        ({"runtime": "vllm", "gpu": "voodoo"}, "sm_90"),
        ({"runtime": "tgi"}, "vllm"),
    ],
)
def test_options_that_cannot_be_followed_are_usage_errors(dense, tmp_path, options, message):
    with pytest.raises(WeighbridgeError, match=message):
        weighbridge.convert(dense, tmp_path / "out", **options)


def test_converting_for_transformers_does_not_import_it(dense, tmp_path):
    program = (
        "import sys, weighbridge; assert weighbridge.convert(*sys.argv[1:], runtime='transformers').passed; "
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, dense, tmp_path / "out"], check=True)
