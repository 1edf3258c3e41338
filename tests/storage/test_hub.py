"""Hub sources, downloaded or streamed, against a stand-in on 127.0.0.1."""

import errno
import json
import socket

import pytest
from huggingface_hub import constants

import weighbridge
from tests.support import range_hub
from tests.support.checkpoints import contents, stored_bytes
from tests.support.fixtures import writable_copy
from tests.support.range_hub import COMMIT, REPOSITORY, serving
from weighbridge.storage.hub import streaming
from weighbridge.storage.output.staging import Staging


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = writable_copy("compressed-tensors/w4a16-g128-sharded", tmp_path)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the weights again")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with serving(folder, monkeypatch) as server:
        yield server


def test_a_hub_model_converts_without_its_duplicate_weights(tmp_path, hub):
    report = weighbridge.convert(REPOSITORY, tmp_path / "out", "humming")
    provenance = json.loads((tmp_path / "out" / "weighbridge.json").read_text())
    assert report.reference.hub_commit == provenance["source_commit"] == COMMIT
    assert "pytorch_model.bin" in provenance["left_out"] and "pytorch_model.bin" not in hub.asked_for
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


def test_without_a_network_the_cache_serves_or_the_message_says_why_not(hub, monkeypatch):
    weighbridge.open(REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weighbridge.open(REPOSITORY).origin.commit == COMMIT
    with pytest.raises(weighbridge.WeighbridgeError, match="no such local path, and it could not be fetched"):
        weighbridge.open("acme/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/gated", "is gated"),
        ("acme/absent", "no such Hub repository"),
        (f"{REPOSITORY}@v9", "no such revision"),
    ],
)
def test_what_the_hub_refuses_is_named(hub, name, message):
    with pytest.raises(weighbridge.WeighbridgeError, match=message):
        weighbridge.open(name)


@pytest.fixture
def small_cache(monkeypatch):
    for name, value in (("_LARGE_CHUNK", 10_000), ("_SMALL_CHUNK", 1000), ("_LARGE_CHUNKS_KEPT", 3)):
        monkeypatch.setattr(streaming, name, value)


@pytest.mark.parametrize("to", ["humming", "gptq", "dense"])
def test_streaming_gives_the_same_bytes_and_stores_no_shard(tmp_path, hub, small_cache, to):
    assert weighbridge.convert(REPOSITORY, tmp_path / "streamed", to, stream=True).passed
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    weighbridge.convert(REPOSITORY, tmp_path / "downloaded", to)
    assert contents(tmp_path / "streamed") == contents(tmp_path / "downloaded")


@pytest.mark.parametrize("name", ["vendor/fp8-block-deepseek-v3-ragged", "vendor/mxfp4-gpt-oss"])
def test_a_published_model_streams_to_dense_and_is_the_original_for_like(tmp_path, hub, small_cache, name):
    hub.folder = writable_copy(name, tmp_path)
    assert weighbridge.convert(REPOSITORY, tmp_path / "dense", "dense", stream=True).passed
    assert weighbridge.convert(tmp_path / "dense", tmp_path / "back", like=REPOSITORY).passed
    assert stored_bytes(tmp_path / "back") == stored_bytes(hub.folder)


def test_a_stream_that_breaks_off_goes_on_from_its_finished_shards(tmp_path, hub, small_cache, monkeypatch):
    options, mark = (
        {"stream": True, "max_shard_size": "40kB", "workers": 1, "verify": False},
        Staging.mark_finished,
    )

    def mark_and_break(staging, name, receipt):
        mark(staging, name, receipt)
        hub.most_bytes = 10

    with (
        monkeypatch.context() as patch,
        pytest.raises(weighbridge.WeighbridgeError, match="the download broke off"),
    ):
        patch.setattr(Staging, "mark_finished", mark_and_break)
        weighbridge.convert(REPOSITORY, tmp_path / "out", "humming", **options)
    hub.most_bytes = None
    report = weighbridge.convert(REPOSITORY, tmp_path / "out", "humming", **options)
    assert any("went on from" in finding.message for finding in report.findings)
    assert weighbridge.verify(tmp_path / "out", hub.folder, checks="weights").fidelity == "exact"


def test_an_answer_that_breaks_off_is_taken_up_where_it_ended(tmp_path, hub, small_cache, monkeypatch):
    send = range_hub._Handler._send

    def send_a_part(handler, status, body, **headers):
        part = body[:6000] if status == 206 and len(body) <= 10_000 else body
        send(handler, status, part, **{"Content-Length": len(body)} | headers)

    monkeypatch.setattr(range_hub._Handler, "_send", send_a_part)
    weighbridge.convert(REPOSITORY, tmp_path / "out", "dense", stream=True, verify=False)
    weighbridge.convert(hub.folder, tmp_path / "local", "dense")
    assert stored_bytes(tmp_path / "out") == stored_bytes(tmp_path / "local")


def test_a_hub_that_never_answers_gives_way_to_the_cache(hub, monkeypatch):
    weighbridge.open(REPOSITORY)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("weighbridge.storage.hub.listing.TIMEOUT_SECONDS", 0.2)
        assert "hub-unreachable" in {note.code for note in weighbridge.open(REPOSITORY).notes}


def test_a_full_cache_disk_is_named(hub, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", full)
    with pytest.raises(weighbridge.WeighbridgeError, match="--stream"):
        weighbridge.open(REPOSITORY)


def test_inspect_downloads_no_weights_and_works_offline(cli, tmp_path, hub, monkeypatch):
    remote, local = (json.loads(cli("inspect", place, "--json")[1]) for place in (REPOSITORY, hub.folder))
    assert (remote["modules"], remote["parameters"]) == (local["modules"], local["parameters"])
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    weighbridge.open(REPOSITORY)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert json.loads(cli("inspect", REPOSITORY, "--json")[1])["modules"] == local["modules"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_lineage_and_the_card_come_through_the_hub(tmp_path, hub, stream):
    weighbridge.convert(hub.folder, tmp_path / "first", "gptq", model_id="org/original")
    hub.folder = tmp_path / "first"
    (hub.folder / "README.md").write_text("---\ntags: [gptq]\n---\n")
    assert (
        weighbridge.audit(REPOSITORY, headers_only=True).check("audit").profile.base_model == "org/original"
    )
    weighbridge.convert(REPOSITORY, tmp_path / "out", "humming", stream=stream)
    provenance = json.loads((tmp_path / "out" / "weighbridge.json").read_text())
    assert [step["target_format"] for step in provenance["earlier_steps"]] == ["gptq"]
    assert "\nbase_model: org/original\n" in (tmp_path / "out" / "README.md").read_text()
