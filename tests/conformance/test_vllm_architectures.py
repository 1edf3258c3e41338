"""Every architecture that vLLM builds small, in every format. `-s` prints the counts."""

import json

import pytest

import weighbridge
from scripts.tiny_models import model_types, save_tiny_model
from tests.conformance import corpus, loaders, record_vllm
from tests.conformance.agreement import assert_agreement
from tests.conformance.sample import IS_WHOLE, sampled
from weighbridge.runtimes.vllm.model_settings import NEEDED_SETTINGS

pytestmark = pytest.mark.conformance


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("architectures")


@pytest.fixture(scope="module")
def traces(root):
    models = corpus.dense_models(root, sampled(model_types()))
    return {trace["folder"]: trace for trace in loaders.ask("vllm", models, "--trace")}


def test_the_recorded_facts_are_those_of_the_real_loader(traces):
    recorded = {name: row for row in json.loads(record_vllm.FILE.read_text()) for name in row["model_types"]}
    found = {
        name: row for row in json.loads(record_vllm.table(traces.values())) for name in row["model_types"]
    }
    assert len(found) > (150 if IS_WHOLE else 20)
    for name, row in found.items():
        assert facts(recorded.get(name, {})) == facts(row), f"{name}: python -m tests.conformance.record_vllm"


def facts(row):
    return {key: value for key, value in row.items() if key not in ("classes", "model_types")}


def test_the_audit_fails_the_architectures_that_vllm_refuses(root, traces):
    refused = [root / name for name in corpus.REFUSED_BY_VLLM if str(root / name) in traces]
    assert refused
    for folder in refused:
        assert "error" in traces[str(folder)]
        assert not weighbridge.audit(folder, runtime="vllm", headers_only=True).passed, folder.name


def test_models_as_transformers_saves_them_lack_what_vllm_expects(tmp_path):
    folders = [save_tiny_model(name, tmp_path / name) for name in (*NEEDED_SETTINGS, "llava", "gemma3")]
    for answer in loaders.ask("vllm", folders):
        assert not answer["loads"], answer
        assert not weighbridge.audit(answer["folder"], runtime="vllm", headers_only=True).passed, answer


def test_the_audit_agrees_on_each_conversion(root, traces):
    built = [source for source in root.iterdir() if "matrices" in traces.get(str(source), ())]
    built = [source for source in built if source.name not in corpus.UNFILLED_IN_VLLM]
    cases = [(case, source) for source in sorted(built) for case in corpus.architecture_cases(source.name)]
    written = (corpus.convert(case, source, root) for case, source in cases)
    assert_agreement("vllm", "h100", list(filter(None, written)))
