"""No repeated option loses a value without a word."""

import json

import pytest
from typer.core import TyperOption
from typer.main import get_command

from tests.support.checkpoints import dense_llama
from tests.support.fixtures import fixture
from weighbridge.cli.app import build_app
from weighbridge.cli.repeats import DEMANDS

SOURCE = "compressed-tensors/w4a16-g128-sharded"


def test_every_option_for_one_value_speaks_of_a_second(cli):
    tried = 0
    for name, command in get_command(build_app()).commands.items():
        for option in command.params:
            if isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                flag = option.opts[0]
                error = cli(name, flag, "1", f"{flag}=2", "--help")[2]
                assert error.startswith(
                    f"{'error' if flag in DEMANDS else 'warning'}: {flag} takes one value"
                )
                tried += 1
    assert tried > 40


def test_a_script_may_override_a_setting_and_may_not_lose_a_demand(cli, tmp_path):
    start = ("convert", fixture(SOURCE), tmp_path / "out", "--dry-run", "--to", "dense")
    assert "contradict" in cli(*start, "--base-biases", "--no-base-biases")[2]
    assert cli(*start, "--to", "dense", "--dry-run")[::2] == (0, "")
    code, output, error = cli(*start, "--to", "humming")
    assert code == 0 and "to humming" in output and "The last counts" in error
    assert cli("audit", fixture(SOURCE), "--runtime", "mlx", "--runtime", "transformers")[0] == 2


def test_checks_and_layers_add_up(cli, tmp_path):
    start = (
        "verify",
        fixture(SOURCE),
        "--against",
        fixture(SOURCE),
        "--checks",
        "audit",
        "--checks",
        "weights",
    )
    assert (
        cli(*start, "--layers", "q_proj", "--layers", "re:.*down_proj", "--report", tmp_path / "r.json")[0]
        == 0
    )
    checks = {check["name"]: check for check in json.loads((tmp_path / "r.json").read_text())["checks"]}
    assert checks["audit"]["status"] == "passed"
    assert {layer["module"].rpartition(".")[2] for layer in checks["weights"]["layers"]} == {
        "q_proj",
        "down_proj",
    }
    code, _, error = cli(*start, "--layers", "typo", "--layers", "q_proj")
    assert code == 2 and "'typo' matches no module" in error


@pytest.mark.parametrize("layers", [("0", "2"), ("0,2",)])
def test_skipped_layers_add_up(cli, tmp_path, layers):
    flags = [f"--skip-layers={each}" for each in layers]
    source = dense_llama(tmp_path / "dense", layers=3)
    assert cli("convert", source, tmp_path / "out", "--to", "turboquant", *flags)[0] == 0
    assert json.loads((tmp_path / "out" / "turboquant.json").read_text())["skip_layers"] == [0, 2]
