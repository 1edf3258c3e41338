"""What a release promised and stored must hold in every later one. Its files never change."""

import json

import jsonschema
import pytest

import weighbridge
from scripts.public_surface import public_surface
from tests.support.checkpoints import stored_bytes, weights_digest
from tests.support.fixtures import DATA
from weighbridge.reports.files import RENDERERS
from weighbridge.verifiers.json_schemas import SCHEMAS

RELEASED = DATA / "released"


def each(name, pattern):
    paths = sorted(RELEASED.glob(pattern))
    assert paths
    return pytest.mark.parametrize(name, paths, ids=lambda path: path.relative_to(RELEASED).as_posix())


def loaded(path):
    return json.loads(path.read_text())


def holds(found, wanted):
    """Whether a document has all of another, whatever keys it gained."""
    if isinstance(wanted, dict):
        return all(key in found and holds(found[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(holds, found, wanted))
    return found == wanted


def test_this_version_has_its_files():
    versions = {loaded(path)["versions"]["weighbridge"] for path in RELEASED.glob("*/report.json")}
    assert {"0.1.0", weighbridge.__version__} <= versions


@each("release", "*")
def test_every_name_argument_flag_and_code_is_still_there(release):
    then, now = set((release / "surface.txt").read_text().splitlines()), set(public_surface())
    assert sorted(line for line in then - now if ": requires " not in line) == []
    newly_required = [line for line in now - then if ": requires " in line]
    assert [line for line in newly_required if f"{line.partition(':')[0]}: exists" in then] == []


@each("release", "*")
def test_inspect_still_gives_every_key(release, monkeypatch):
    monkeypatch.chdir(release)
    then = loaded(release / "inspect.json")
    assert holds(weighbridge.inspect(then["path"]), then)


@each("release", "*")
def test_a_stored_report_and_policy_still_pass_the_gate(release):
    assert weighbridge.gate(release / "report.json", release / "model", policy=release / "policy.toml").passed


@each("release", "*")
def test_a_stored_provenance_file_still_gives_the_original_scales_back(tmp_path, release):
    assert loaded(release / "model" / "weighbridge.json")["reciprocal_originals"]
    assert weighbridge.convert(release / "model", tmp_path / "back", "compressed-tensors").passed
    assert stored_bytes(tmp_path / "back") == stored_bytes(release / "source")


@each("policy", "*/quantized.toml")
def test_a_printed_policy_still_passes_new_codes(policy):
    model = policy.parent / "checkpoints" / "compressed-tensors"
    assert weighbridge.gate(policy.parent / "reports" / "lossy.json", model, policy=policy).passed


@each("baseline", "*/reports/lossy.json")
def test_a_stored_report_is_still_a_baseline(baseline):
    stored = baseline.parents[1] / "checkpoints"
    checks = {"checks": "audit,weights,model", "max_tokens": 128}
    report = weighbridge.verify(stored / "compressed-tensors", stored / "dense", **checks)
    result = weighbridge.gate(report, policy="quantized", baseline=baseline)
    assert result.passed and result.moves, result.findings


@each("path", "*/checkpoints/*")
def test_a_stored_checkpoint_has_the_same_weights_and_passes_its_lineage_on(tmp_path, path):
    base = path.with_name("dense") if path.suffix == ".pt" else None
    assert (
        weights_digest(weighbridge.open(path, base=base))
        == loaded(path.parents[1] / "weights.json")[path.name]
    )
    audit = weighbridge.audit(path, base=base)
    assert audit.passed and "provenance-invalid" not in {finding.code for finding in audit.findings}
    assert weighbridge.convert(path, tmp_path / "out", "dense", base=base, verify=False).passed
    steps = loaded(tmp_path / "out" / "weighbridge.json")["earlier_steps"]
    has_record = (path.parents[1].name, path.suffix) != ("v1", ".pt")
    assert [step["target_format"] for step in steps[-1:]] == [path.stem] * has_record


@each("path", "*/reports/*.json")
def test_a_stored_report_is_read_whole_and_judged_as_before(path):
    report = weighbridge.read_report(path)
    jsonschema.validate(loaded(path), SCHEMAS["report"]())
    assert holds(json.loads(RENDERERS[".json"](report)), loaded(path))
    assert all(report.checks[0].name in render(report) for render in RENDERERS.values())
    if report.members:
        return
    policy = {
        "required_checks": [c.name for c in report.checks if c.name != "plan" and c.status != "skipped"]
    }
    policy |= {"min_fidelity": "lossy"} if report.fidelity else {}
    result = weighbridge.gate(path, path.parents[1] / report.checkpoint.path, policy=policy)
    assert result.passed == report.passed == (path.stem != "failed")
