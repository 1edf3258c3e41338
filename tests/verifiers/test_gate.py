import json
import shutil

import pytest

import weighbridge
from tests.support.fixtures import fixture, writable_copy
from tests.support.planting import codes_of, edited_json, edited_tensors, only, remove
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.verifiers.audit.audit import audit
from weighbridge.verifiers.gate.gate import gate
from weighbridge.verifiers.gate.policy import Policy

SOURCE = "compressed-tensors/w4a16-g128-sharded"


def verify(folder, against=SOURCE, **options):
    against = fixture(against) if isinstance(against, str) else against
    checks = "audit,weights" if against else "audit"
    return weighbridge.verify(
        folder / "model", against, checks=checks, report=folder / "report.json", **options
    )


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    weighbridge.convert(
        fixture(SOURCE),
        folder / "model",
        to="humming",
        max_shard_size=100_000,
        report=folder / "convert.json",
    )
    assert verify(folder).passed
    return folder


@pytest.fixture
def release(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "release")


def judge(release, policy=None, report="report.json"):
    if policy is not None:
        (release / "policy.toml").write_text(policy)
    return gate(release / report, release / "model", policy=policy and release / "policy.toml")


def weights_check(report):
    return next(check for check in report["checks"] if check["name"] == "weights")


@pytest.mark.parametrize("report", ["report.json", "convert.json"])
def test_an_untouched_release_passes(cli, release, report):
    code, out, _ = cli("gate", release / report, "--checkpoint", release / "model")
    assert (code, out[:5]) == (0, "PASS:")


def test_one_changed_byte_of_any_shard_fails(cli, release):
    shards = sorted((release / "model").glob("*.safetensors"))
    assert len(shards) > 1
    for shard in shards:
        data = shard.read_bytes()
        shard.write_bytes(data[:-99] + bytes([data[-99] ^ 1]) + data[-98:])
        code, out, _ = cli("gate", release / "report.json", "--checkpoint", release / "model")
        assert (code, f"[file-changed] {shard.name}" in out) == (1, True)
        assert not judge(release, 'editable_files = ["*"]').passed
        shard.write_bytes(data)


def test_added_and_removed_files_fail_unless_the_policy_lists_them(release):
    (release / "model" / "weighbridge.json").unlink()
    (release / "model" / "assets").mkdir()
    (release / "model" / "assets" / "plot.png").touch()
    assert codes_of(judge(release)) == {"file-added", "file-removed"}
    assert judge(release, 'editable_files = ["assets/*", "weighbridge.json"]').passed


def test_the_report_and_the_model_card_may_be_added(release):
    (release / "model" / "README.md").write_text("# Model")
    (release / "model" / "report.html").write_text("<p>")
    shutil.copy(release / "report.json", release / "model")
    assert judge(release).passed
    assert judge(release, report="model/report.json").passed
    assert only(judge(release, "editable_files = []"), "file-added").file == "README.md"


def test_a_report_with_no_reference_fails(release):
    assert verify(release, against=None).passed
    assert codes_of(judge(release)) == {"reference-missing", "check-missing"}
    assert judge(release, 'required_checks = ["audit"]').passed


def test_a_report_of_some_layers_fails(release):
    assert verify(release, layers=r"layers\.0\.").passed
    assert codes_of(judge(release)) == {"coverage-too-low"}
    assert judge(release, "min_coverage.weights = 0.4").passed


def test_a_pattern_that_selects_every_layer_and_hides_a_changed_tensor_fails(tmp_path):
    source = "compressed-tensors/w4a16-asym-g32"
    with edited_tensors(writable_copy(source, tmp_path).rename(tmp_path / "model")) as tensors:
        tensors["model.norm.weight"][:] = 7
    assert verify(tmp_path, against=source, layers="proj|embed|lm_head").passed
    assert only(judge(tmp_path), "coverage-too-low").found == "all but 5 tensors"


def test_a_dense_model_that_was_only_resharded_passes(tmp_path):
    weighbridge.convert(fixture(SOURCE), tmp_path / "dense", "dense")
    weighbridge.convert(tmp_path / "dense", tmp_path / "model", "dense", max_shard_size=100_000)
    assert verify(tmp_path, against=tmp_path / "dense").passed
    assert judge(tmp_path).passed
    assert verify(tmp_path, against=tmp_path / "dense", layers="norm").passed
    assert codes_of(judge(tmp_path, "min_coverage.weights = 0.9")) == {"coverage-too-low"}


@pytest.mark.parametrize(
    ("option", "codes"),
    [({"dry_run": True}, {"check-missing", "hashes-missing"}), ({"verify": False}, {"check-missing"})],
)
def test_a_conversion_that_checked_nothing_fails(release, option, codes):
    report = release / "report.json"
    weighbridge.convert(
        fixture(SOURCE), release / "model", "humming", overwrite=True, report=report, **option
    )
    assert codes_of(judge(release)) == codes


def test_a_faithful_conversion_of_a_model_that_lacks_a_layer_fails(tmp_path):
    source = writable_copy("compressed-tensors/w4a16-asym-g32", tmp_path)
    with edited_tensors(source) as tensors:
        remove(tensors, "model.layers.1.")
    assert weighbridge.convert(source, tmp_path / "model", "humming", report=tmp_path / "report.json").passed
    assert only(judge(tmp_path), "structure-unproven").tensor == "model.layers.1"


def test_a_changed_or_lost_base_model_fails(cli, tmp_path):
    dense, package, report = tmp_path / "dense", tmp_path / "model.pt", tmp_path / "report.json"
    weighbridge.convert(fixture(SOURCE), dense, "dense")
    weighbridge.convert(dense, package, "rotorquant", allow_lossy=True, model_id="acme/base", report=report)
    policy = Policy(min_fidelity="lossy")
    assert codes_of(gate(report, package, policy=policy), "warning") == {"base-unchecked"}
    assert codes_of(gate(report, package, policy=policy, base=dense)) == {"base-unchecked"}
    base = shutil.copytree(dense, tmp_path / "base")
    assert weighbridge.verify(package, dense, base=base, checks="audit,weights", report=report).passed
    assert gate(report, package, policy=policy).findings == []
    with edited_json(base) as config:
        config["rms_norm_eps"] = 1
    assert only(gate(report, package, policy=policy), "file-changed").file == str(base / "config.json")
    shutil.rmtree(base)
    assert codes_of(gate(report, package, policy=policy)) == {"base-unchecked"}
    (tmp_path / "policy.toml").write_text('min_fidelity = "lossy"')
    options = ("--checkpoint", package, "--policy", tmp_path / "policy.toml", "--base", dense)
    assert cli("gate", report, *options)[0] == 0


def test_the_config_beside_a_lone_file_counts(tmp_path):
    folder = writable_copy("compressed-tensors/w4a16-asym-g32", tmp_path)
    file, policy = folder / "weights.safetensors", Policy(required_checks=["audit"])
    report = audit((folder / "model.safetensors").rename(file), report=tmp_path / "report.json")
    assert gate(report, file, policy=policy).passed
    with edited_json(folder) as config:
        config["rms_norm_eps"] = 1
    assert only(gate(report, file, policy=policy), "file-changed").file == "config.json"


def test_links_count_as_what_they_lead_to(release):
    config = release / "model" / "config.json"
    config.symlink_to(config.rename(release / "blob"))
    assert judge(release).passed
    (release / "model" / "tokenizer.model").symlink_to("nowhere")
    (release / "blob").write_text((release / "blob").read_text() + " ")
    assert codes_of(judge(release)) == {"file-changed", "file-unhashable"}


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "hf_quant_config.json"])
def test_no_policy_frees_the_files_that_decode_the_weights(release, name):
    (release / "model" / name).write_text("{}")
    assert [finding.file for finding in judge(release, 'editable_files = ["*.json"]').findings] == [name]


def test_the_report_may_be_written_into_the_checkpoint_under_any_names(release):
    paths = [release / "model" / name for name in ("proof.json", "junit.xml", "ci/page.html", "summary.md")]
    report = weighbridge.verify(release / "model", fixture(SOURCE), checks="audit,weights", report=paths)
    assert weighbridge.read_report(str(paths[0])) == weighbridge.read_report(paths[0]) == report
    assert gate(paths[0], release / "model").passed
    assert gate(report, release / "model").passed
    paths[1].write_text("<other/>")
    assert only(gate(report, release / "model"), "file-added").file == "junit.xml"


def test_a_checkpoint_compared_with_itself_or_its_copy_fails(release):
    twin = shutil.copytree(release / "model", release / "twin")
    (twin / "notes.txt").touch()
    for reference in (release / "model", twin):
        assert verify(release, against=reference).passed
        assert codes_of(judge(release)) == {"reference-is-checkpoint"}


def test_a_report_without_hashes_fails(release):
    audit(release / "model", headers_only=True, report=release / "report.json")
    assert codes_of(judge(release, 'required_checks = ["audit"]')) == {"hashes-missing"}


@pytest.mark.parametrize(
    ("policy", "codes"),
    [
        ("", {"fidelity-too-low"}),
        ('min_fidelity = "lossy"', set()),
        ('min_fidelity = "lossy"\nlimits.weights.relative_error.max = 0.5', set()),
        ('min_fidelity = "lossy"\nlimits.weights.relative_error.max = 0.01', {"figure-past-limit"}),
        ('min_fidelity = "lossy"\nlimits.weights.relative_eror.max = 0.5', {"figure-missing"}),
        ('min_fidelity = "lossy"\nlimits.model.kl.max = 0.5', {"check-missing"}),
    ],
)
def test_new_codes_need_a_policy(tmp_path, policy, codes):
    weighbridge.convert(
        fixture(SOURCE), tmp_path / "model", to="humming", scheme="w3a16-g32", report=tmp_path / "report.json"
    )
    assert codes_of(judge(tmp_path, policy or None)) == codes


@pytest.mark.parametrize(
    ("check", "codes"),
    [
        ({}, set()),
        ({"status": "skipped"}, {"check-missing"}),
        ({"status": "failed"}, {"check-failed"}),
        ({"backend": "triton"}, {"backend-wrong"}),
        ({"figures": {"kl": 0.11, "top1_agreement": 0.9}}, {"figure-past-limit"}),
        ({"figures": {"kl": 0.1, "top1_agreement": 0.89}}, {"figure-past-limit"}),
        ({"figures": {"kl": float("nan"), "top1_agreement": 0.9}}, {"figure-missing"}),
        ({"figures": {"kl": None, "top1_agreement": 0.9}}, {"figure-missing"}),
        ({"figures": {"kl": 0.1}}, {"figure-missing"}),
    ],
)
def test_backends_and_limits(release, check, codes):
    sound = {"name": "model", "status": "passed", "summary": "", "backend": "cpu"}
    with edited_json(release, "report.json") as report:
        report["checks"] = [check for check in report["checks"] if check["name"] != "model"]
        report["checks"].append(sound | {"figures": {"kl": 0.1, "top1_agreement": 0.9}} | check)
    policy = 'backends.model = "cpu"\n[limits.model]\nkl.max = 0.1\ntop1_agreement.min = 0.9'
    assert codes_of(judge(release, policy)) == codes


def test_one_layer_whose_figure_is_not_finite_fails(release):
    with edited_json(release, "report.json") as report:
        weights_check(report)["layers"][3]["figures"]["relative_error"] = None
    assert only(judge(release), "figure-missing").tensor == weights_check(report)["layers"][3]["module"]


def test_waivers_excuse_an_audit_and_never_a_measurement(cli, release):
    with edited_json(release, "report.json") as report:
        report["verdict"], report["checks"][0]["status"] = "fail", "failed"
        report["findings"] = [
            {"code": "tensor-lost", "severity": "error", "message": "lost"},
            {"code": "scale-zero", "severity": "warning", "message": "zero"},
        ]
    waiver = '[[waivers]]\ncode = "tensor-lost"\nreason = "No MTP in this release"\n'
    assert codes_of(judge(release)) == {"finding-not-waived", "check-failed"}
    assert codes_of(judge(release, "fail_on_warnings = true\n" + waiver)) == {"finding-not-waived"}
    assert codes_of(judge(release, waiver + waiver.replace("lost", "added")), "warning") == {"waiver-unused"}
    code, out, _ = cli(
        "gate",
        release / "report.json",
        "--checkpoint",
        release / "model",
        "--policy",
        release / "policy.toml",
    )
    assert (code, "waived [tensor-lost] No MTP in this release" in out) == (0, True)
    with edited_json(release, "report.json") as report:
        weights_check(report)["status"] = "failed"
    assert codes_of(judge(release, waiver)) == {"check-failed"}


@pytest.mark.parametrize(
    ("policy", "complaint"),
    [
        ('min_fidelty = "exact"', "did you mean min_fidelity"),
        ("limits.model.kl.maximum = 1", "did you mean max"),
        ('[[waivers]]\ncode = "a"\nreason = "b"\nfail_on_warnings = true', "wrong table"),
        ('required_checks = ["wieghts"]', "required_checks.0"),
        ("required_checks = []", "at least 1"),
        ("limits.model.kl.max = nan", "finite"),
        ("limits.model.kl = {}", "needs min or max"),
        ("min_coverage.weights = 50", "less than or equal to 1"),
        ('[[waivers]]\ncode = "scale-zero"\nreason = " "', "waivers.0.reason"),
        ("schema_version = 2", "newer Weighbridge"),
        ("= 1", "not valid TOML"),
    ],
)
def test_a_faulty_policy_is_an_error(release, policy, complaint):
    with pytest.raises(WeighbridgeError, match=complaint):
        judge(release, policy)


def test_an_empty_policy_is_not_taken_for_the_default(release):
    (release / "policy.toml").touch()
    with pytest.raises(WeighbridgeError, match="the policy is empty"):
        gate(release / "report.json", release / "model", policy=release / "policy.toml")


def test_a_policy_saved_on_windows(release):
    (release / "policy.toml").write_bytes('min_fidelity = "exact"\r\n'.encode("utf-16"))
    assert gate(release / "report.json", release / "model", policy=release / "policy.toml").passed


@pytest.mark.parametrize("text", ["", "[]", "{}", json.dumps({"schema_version": 1, "verdict": "pass"})])
def test_what_is_no_report_cannot_be_gated(cli, release, text):
    (release / "report.json").write_text(text)
    code, _, err = cli("gate", release / "report.json", "--checkpoint", release / "model")
    assert (code, "report.json" in err) == (2, True)
