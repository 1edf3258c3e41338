"""What a released version wrote must open in every later one. These files never change."""

import pytest

import weighbridge
from tests.support.checkpoints import stored_bytes
from tests.support.fixtures import DATA

RELEASES = sorted((DATA / "released").iterdir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_stored_report_and_policy_still_pass_the_gate(cli, release):
    assert weighbridge.gate(release / "report.json", release / "model", policy=release / "policy.toml").passed
    assert cli("report", release / "report.json")[0] == 0


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_stored_provenance_file_still_gives_the_original_scales_back(tmp_path, release):
    assert weighbridge.convert(release / "model", tmp_path / "back", "compressed-tensors").passed
    assert stored_bytes(tmp_path / "back") == stored_bytes(release / "source")
