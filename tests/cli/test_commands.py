import json
import subprocess
import sys

import pytest

import weighbridge
from tests.support.checkpoints import DOWN, W4, one_layer, save_weights, schemes_of
from tests.support.fixtures import fixture
from tests.support.weights import random_weight
from weighbridge.cli.commands import convert as convert_command
from weighbridge.formats.registry import writable_formats

SHARDED = "compressed-tensors/w4a16-g128-sharded"
REPORT_IMPORTS = """
import sys
from weighbridge.cli.main import run
code = run(sys.argv[1:])
print("loaded", code, *(name for name in ("numba", "torch", "transformers") if name in sys.modules))
"""


def imports_of(*arguments):
    run = subprocess.run(
        [sys.executable, "-c", REPORT_IMPORTS, *arguments], capture_output=True, text=True, check=True
    )
    return run.stdout.rpartition("loaded ")[2].split()


def test_commands_import_only_what_they_need(tmp_path):
    source = fixture(SHARDED)
    assert imports_of("--help") == imports_of("inspect", source) == ["0"]
    assert imports_of("convert", source, tmp_path / "out", "--to", "humming") == ["0"]


def test_inspect_gives_the_schemes_and_sizes(cli):
    code, output, _ = cli("inspect", fixture(SHARDED), "--json")
    summary = json.loads(output)
    assert (code, summary["format"], len(summary["weight_files"])) == (0, "compressed-tensors", 3)
    assert summary["schemes"] == {"int4-g128": {"modules": 14, "parameters": 294912}}
    assert summary["modules"][DOWN]["shape"] == [128, 256]
    assert "int4-g128" in cli("inspect", fixture(SHARDED))[1]


def test_a_name_with_control_characters_stays_text(cli, tmp_path):
    name = "layers.0.\x1b[2J\nPASS"
    paths = [
        save_weights(tmp_path / str(seed), "humming", [random_weight(W4, (64, 128), seed, name=name)])
        for seed in (0, 1)
    ]
    code, output, _ = cli("verify", paths[0], "--against", paths[1])
    assert code == 1 and r"layers.0.\x1b[2J\nPASS" in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("convert", "SRC", "DST", "--to", "huming"), "Did you mean humming?"),
        (("convert", "SRC", "DST", "--to", "fp-quant"), "can be read but not written"),
        (("convert", "SRC", "DST", "--to", "humming", "--dtype", "float32"), "holds bfloat16 or float16"),
        (("convert", "SRC", "DST", "--to", "dense", "--dtype", "int8"), "--dtype must be one of"),
        (("convert", "SRC", "DST", "--to", "dense", "--max-shard-size", "big"), "a size like 500MB"),
        (("convert", "SRC", "DST", "--to", "dense", "--exact", "--allow-lossy"), "contradict"),
        (("convert", "SRC", "DST", "--to", "dense", "--kv-bits", "4"), "turboquant alone"),
        (("convert", "SRC", "DST", "--to", "dense", "--report", "report.txt"), ".json"),
        (("convert", "SRC", "DST", "--to", "rotorquant"), "ends in .pt"),
        (("convert", "SRC", "DST", "--to", "dense", "--stream"), "is a local path"),
        (("convert", "SRC", "DST"), "--to"),
        (("verify", "SRC", "--checks", "weight"), "--checks takes some of"),
        (("verify", "SRC", "--checks", "weights"), "--against"),
        (("verify", "SRC", "--layers", "("), "not a regular expression"),
        (("verify", "SRC", "--checks", "kv"), "no check could run"),
        (("inspect", "./no/such/folder"), "no such file or folder"),
    ],
)
def test_what_cannot_run_exits_with_2_and_no_traceback(cli, tmp_path, arguments, message):
    paths = {"SRC": fixture(SHARDED), "DST": tmp_path / "out"}
    code, output, errors = cli(*(paths.get(word, word) for word in arguments))
    assert (code, output) == (2, "")
    assert message in errors and "Traceback" not in errors
    assert not list(tmp_path.iterdir())


def test_debug_shows_the_traceback(cli):
    assert "Traceback" in cli("inspect", "./no/such/folder", "--debug")[2]


def test_version_and_examples(cli):
    assert cli("--version")[1] == f"weighbridge {weighbridge.__version__}\n"
    assert "--install-completion" in cli("--help")[1]
    assert "weighbridge convert ./w4a16" in cli("convert", "--help")[1]
    assert all(name in convert_command._FORMATS for name in writable_formats())


def test_the_default_is_every_check_that_applies_but_the_model(tmp_path):
    weighbridge.convert(fixture(SHARDED), tmp_path / "out", "humming")
    statuses = {
        check.name: check.status for check in weighbridge.verify(tmp_path / "out", fixture(SHARDED)).checks
    }
    assert statuses == {
        "audit": "passed",
        "weights": "passed",
        "forward": "passed",
        "model": "skipped",
        "kv": "skipped",
    }


def test_gsq_flags_convert_and_run_a_layer(cli, tmp_path):
    source = one_layer(tmp_path / "in", code_range=(7, 11))
    flags = ("--in-dir", source, "--out-dir", tmp_path / "out", "--target-dtype", "float16", "--symmetric")
    assert cli("convert-to-humming", *flags, "--verify-one", "no_such_layer")[0] == 2
    code, output, _ = cli("convert-to-humming", *flags, "--verify-one", r".*\.layers\.0\..*")
    assert code == 0 and "forward  passed" in output
    assert schemes_of(tmp_path / "out") == {DOWN: "int3-g64"}
    assert weighbridge.open(tmp_path / "out").dtype == "F16"


def test_gsq_verify_only_keeps_nothing(cli, tmp_path):
    source = one_layer(tmp_path / "in")
    code, output, _ = cli(
        "convert-to-humming", "--in-dir", source, "--out-dir", tmp_path / "out", "--verify-only"
    )
    assert code == 0 and "forward  passed" in output and list(tmp_path.iterdir()) == [source]


def test_the_shell_completes_commands_and_values(cli, monkeypatch):
    monkeypatch.setenv("_WEIGHBRIDGE_COMPLETE", "complete_bash")
    for line, offered in (
        ("ver", "verify"),
        ("convert a b --to h", "humming"),
        ("verify a --backend t", "triton"),
    ):
        monkeypatch.setenv("COMP_WORDS", f"weighbridge {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
        assert cli()[1].split() == [offered]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("a" * 300, "cannot be read"),
        ("~no-such-user/model", "no such file or folder"),
        ("https://huggingface.co/acme/model/tree/main", "by its id, acme/model"),
    ],
)
def test_a_path_that_cannot_exist_gets_a_named_error(path, message):
    with pytest.raises(weighbridge.WeighbridgeError, match=message):
        weighbridge.open(path)
