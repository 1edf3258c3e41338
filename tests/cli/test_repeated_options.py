"""No repeated option loses a value."""

import json

import pytest
from typer.core import TyperOption
from typer.main import get_command

from tests.support.checkpoints import dense_llama
from tests.support.fixtures import fixture
from weighbridge.cli.app import build_app

SOURCE = "compressed-tensors/w4a16-g128-sharded"


def test_every_option_for_one_value_refuses_two(cli):
    tried = 0
    for name, command in get_command(build_app()).commands.items():
        for option in command.params:
            if isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                code, _, error = cli(name, option.opts[0], "1", f"{option.opts[0]}=2")
                assert code == 2 and f"{option.opts[0]} takes one value" in error, (name, option.name)
                tried += 1
    assert tried > 40


def test_opposite_flags_are_refused_and_the_same_value_twice_is_not(cli, tmp_path):
    start = ("convert", fixture(SOURCE), tmp_path / "out", "--dry-run", "--to", "dense")
    assert "contradict" in cli(*start, "--base-biases", "--no-base-biases")[2]
    assert cli(*start, "--to", "dense", "--dry-run")[0] == 0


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
