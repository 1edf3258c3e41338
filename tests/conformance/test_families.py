"""The families' data against the libraries that it was taken from."""

import subprocess
from pathlib import Path

import pytest

from scripts.family_facts.vllm_tables import FOLDER, tables_text
from scripts.family_facts.writing import DATA, entry_texts
from tests.conformance.loaders import PYTHON
from tests.conformance.sample import sampled
from tests.support.meta_models import as_saved, needs_the_recorded_release, structure_faults, variants
from weighbridge.families.entries import entry_of
from weighbridge.runtimes.engines.interface import BuiltModel
from weighbridge.verifiers.audit.built_model import check_built_model

pytestmark = pytest.mark.conformance
WITH_A_CLASS = sorted(path.stem for path in DATA.glob("*.toml") if entry_of(path.stem).architecture)


@needs_the_recorded_release
@pytest.mark.parametrize("model_type", sampled(WITH_A_CLASS))
def test_an_entry_is_what_the_script_writes(model_type):
    for name, text in entry_texts(model_type).items():
        # Of several wrappers with one decoder, the first describes it.
        if model_type in (
            name,
            next((each for each in WITH_A_CLASS if entry_of(each).decoder == name), None),
        ):
            assert text == (DATA / f"{name}.toml").read_text()


@needs_the_recorded_release
@pytest.mark.parametrize("model_type", sampled(WITH_A_CLASS))
def test_no_false_alarm_with_several_switches_flipped(model_type):
    for model in variants(model_type, 2):
        assert not structure_faults(saved := as_saved(model))
        shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        assert not check_built_model(saved, BuiltModel(saved.config, shapes, is_binding=True))


def test_the_fused_sets_and_dense_layers_are_those_of_vllms_source():
    program = "import importlib.util; print(importlib.util.find_spec('vllm').submodule_search_locations[0])"
    package = subprocess.run([PYTHON, "-c", program], capture_output=True, text=True, check=True).stdout
    assert tables_text(Path(package.strip())) == (FOLDER / "vllm.toml").read_text()
