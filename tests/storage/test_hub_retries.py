"""A Hub that is busy, broken or away, while the cache holds an older commit. The Hub is on 127.0.0.1."""

import shutil
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, get_session

import weighbridge
from tests.support import range_hub
from tests.support.checkpoints import dense_llama, stored_bytes
from tests.support.range_hub import COMMIT, REPOSITORY, serving
from weighbridge.storage.hub import retries
from weighbridge.verifiers.gate.policy import Policy

NEWER = "beef" * 10
CAVEAT = f"from the cached {REPOSITORY}@{COMMIT}, which may not be the revision asked for"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with serving(dense_llama(tmp_path / "model", layers=1), monkeypatch) as server:
        server.waits = []
        monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=server.waits.append, time=time.time))
        assert weighbridge.audit(REPOSITORY).passed
        yield server


def refuse(hub, part, *answers):
    left = list(answers)
    hub.refuse = lambda path: left.pop(0) if part in path and left else None


def push_a_broken_commit(hub, monkeypatch):
    shard = hub.folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    monkeypatch.setattr(range_hub, "COMMIT", NEWER)


@pytest.mark.parametrize(("part", "headers_only"), [("/api/", False), ("/api/", True), ("/blob/", True)])
@pytest.mark.parametrize("status", [429, 500, 503])
def test_one_refusal_is_waited_out_and_the_newest_commit_judged(hub, monkeypatch, part, headers_only, status):
    push_a_broken_commit(hub, monkeypatch)
    refuse(hub, part, (status, {"Retry-After": 7}))
    report = weighbridge.audit(REPOSITORY, headers_only=headers_only)
    assert (report.passed, report.checkpoint.hub_commit, hub.waits) == (False, NEWER, [7])


def test_the_wait_is_a_date_or_else_doubles(hub):
    date = formatdate(time.time() + 100, usegmt=True)
    refuse(hub, "/api/", (502, {}), (429, {"Retry-After": "soon"}), (429, {"Retry-After": date}))
    assert weighbridge.audit(REPOSITORY).passed
    assert hub.waits[:2] == [1, 2] and 60 < hub.waits[2] <= 100


@pytest.mark.parametrize(("headers", "waits"), [({}, [1, 2, 4, 8]), ({"Retry-After": 86400}, [])])
def test_a_hub_that_stays_busy_passes_only_a_commit_asked_for_by_name(cli, hub, headers, waits):
    hub.refuse = lambda path: (429, headers)
    code, _, errors = cli("audit", REPOSITORY)
    assert (code, hub.waits) == (2, waits) and "HTTP 429" in errors
    code, output, _ = cli("audit", f"{REPOSITORY}@{COMMIT}")
    assert code == 0 and CAVEAT not in output


def test_offline_every_verdict_says_that_it_is_about_the_cached_copy(cli, tmp_path, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    out, report = tmp_path / "out", tmp_path / "report.json"
    for command in (
        ("audit", REPOSITORY),
        ("audit", REPOSITORY, "--headers-only"),
        ("convert", REPOSITORY, tmp_path / "streamed", "--to", "dense", "--stream"),
        ("convert", REPOSITORY, out, "--to", "dense", "--dtype", "float32"),
        ("audit", out, "--against", REPOSITORY),
        ("verify", out, "--against", REPOSITORY, "--report", report),
        ("gate", report, "--checkpoint", out),
    ):
        code, output, _ = cli(*command)
        assert code == 0 and output.splitlines()[-1].endswith(CAVEAT), command
    for suffix in (".md", ".xml", ".html"):
        cli("report", report, report.with_suffix(suffix))
        assert "may not be the revision asked for" in report.with_suffix(suffix).read_text()
    weighbridge.verify(hub.folder, out, report=report)
    assert cli("gate", report, "--checkpoint", REPOSITORY)[1].splitlines()[-1].endswith(CAVEAT)
    strict = Policy(schema_version=1, fail_on_warnings=True)
    assert not weighbridge.gate(report, REPOSITORY, policy=strict).passed
    assert weighbridge.gate(report, hub.folder, policy=strict).passed


@pytest.mark.parametrize(
    ("stream", "status", "count"), [(True, 503, 7), (True, 403, 3), (True, 410, 1), (False, 403, 1)]
)
def test_a_transfer_outlasts_a_long_fault_and_expired_links(tmp_path, hub, stream, status, count):
    shutil.rmtree(tmp_path / "cache")
    refuse(hub, "/blob/model.safetensors", *[(status, {})] * count)
    assert weighbridge.convert(REPOSITORY, tmp_path / "out", "dense", stream=stream).passed
    assert stored_bytes(tmp_path / "out") == stored_bytes(hub.folder)
    assert hub.waits == [1, 2, 4, 8, 15, 30, 60][:count]


@pytest.mark.parametrize(("headers", "waits"), [({}, [1, 2, 4]), ({"X-Error-Code": "GatedRepo"}, [])])
def test_a_refusal_that_lasts_ends_the_transfer(cli, tmp_path, hub, headers, waits):
    hub.refuse = lambda path: (403, headers) if "/blob/model.safetensors" in path else None
    assert cli("convert", REPOSITORY, tmp_path / "out", "--to", "dense", "--stream")[0] == 2
    assert hub.waits == waits


def test_every_request_has_a_timeout(cli, tmp_path, hub, monkeypatch):
    shutil.rmtree(tmp_path / "cache")
    client, requests = get_session(), []
    monkeypatch.setitem(client.event_hooks, "request", [*client.event_hooks["request"], requests.append])
    for command in (
        ("inspect", REPOSITORY),
        ("audit", REPOSITORY, "--headers-only"),
        ("convert", REPOSITORY, tmp_path / "out", "--to", "dense", "--dtype", "float32", "--stream"),
        ("verify", REPOSITORY, "--against", tmp_path / "out", "--report", tmp_path / "report.json"),
        ("gate", tmp_path / "report.json", "--checkpoint", REPOSITORY),
    ):
        requests.clear()
        assert cli(*command)[0] == 0 and requests
        assert [request.url for request in requests if None in request.extensions["timeout"].values()] == []


@pytest.mark.parametrize("flags", [(), ("--headers-only",)])
def test_offline_a_cache_without_the_weights_is_no_damaged_model(cli, tmp_path, hub, monkeypatch, flags):
    next((tmp_path / "cache").rglob("model.safetensors")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    code, _, errors = cli("audit", REPOSITORY, *flags)
    assert code == 2 and "could not be fetched" in errors
