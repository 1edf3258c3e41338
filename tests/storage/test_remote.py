import numpy as np
import pytest

from tests.support.fixtures import checkpoints, fixture, writable_copy
from tests.support.planting import codes_of, edited_tensors, only, save_tensors
from tests.support.range_hub import COMMIT, REPOSITORY, serving
from weighbridge.ir.findings import UnsupportedError, WeighbridgeError
from weighbridge.storage.hub.remote import open_remote
from weighbridge.verifiers.audit.audit import audit

SHARDED = "compressed-tensors/w4a16-g128-sharded"


def test_only_headers_travel(tmp_path, monkeypatch):
    folder = writable_copy("compressed-tensors/w4a16-asym-g32", tmp_path)
    with edited_tensors(folder) as tensors:
        tensors["bulk"] = np.ones(2 << 20, np.float32)
    (folder / "model.onnx").write_bytes(bytes(1 << 20))
    with serving(folder, monkeypatch) as hub:
        report = audit(REPOSITORY, headers_only=True, report=tmp_path / "report.json")
    assert report.passed
    assert (report.checkpoint.hub_commit, report.checkpoint.files) == (COMMIT, {})
    assert report.check("values").status == "skipped"
    assert sum(hub.sent) < 80_000


def test_every_fixture_gets_the_findings_of_a_local_header_audit(monkeypatch):
    with serving(None, monkeypatch) as hub:
        for hub.folder in [path for path in checkpoints() if path.is_dir()]:
            remote, local = (audit(place, headers_only=True) for place in (REPOSITORY, hub.folder))
            assert (remote.findings, remote.checks) == (local.findings, local.checks), hub.folder


def test_damaged_shards_are_findings(tmp_path, monkeypatch):
    folder = writable_copy(SHARDED, tmp_path)
    first, second, third = sorted(folder.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-9])
    second.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    third.unlink()
    with serving(folder, monkeypatch):
        report = audit(f"{REPOSITORY}@main", headers_only=True)
    assert codes_of(report) == {"file-truncated", "lfs-pointer", "shard-missing"}
    assert only(report, "file-truncated").file == first.name


@pytest.mark.parametrize("answers_ranges", [True, False])
def test_a_long_header_and_the_values_behind_it(tmp_path, monkeypatch, answers_ranges):
    save_tensors(tmp_path / "model.safetensors", {f"t{n}": np.full((2, 3), n, np.int32) for n in range(3000)})
    with serving(tmp_path, monkeypatch) as hub:
        hub.answers_ranges = answers_ranges
        with open_remote(REPOSITORY) as source:
            assert len(source.tensors) == 3000
            assert source.tensors["t2999"].slice_rows(1, 2).read().tolist() == [[2999] * 3]
    assert not source.origin.root.exists()


def test_what_cannot_be_audited_is_an_error_and_no_finding(tmp_path, monkeypatch):
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    with serving(tmp_path, monkeypatch) as hub:
        with pytest.raises(UnsupportedError, match="without --headers-only"):
            audit(REPOSITORY, headers_only=True)
        with pytest.raises(WeighbridgeError, match="no such Hub repository"):
            audit("acme/absent", headers_only=True)
        hub.folder, hub.most_bytes = fixture(SHARDED), 20
        with pytest.raises(WeighbridgeError, match="fewer bytes"):
            audit(REPOSITORY, headers_only=True)
