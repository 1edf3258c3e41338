"""A path that cannot serve is refused before any work, and nothing is left behind."""

import os

import pytest

import weighbridge
from tests.support.fixtures import fixture

MODEL = fixture("compressed-tensors/w4a16-g128-sharded")
CONVERT = ("convert", MODEL, "out", "--to=humming")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/m",
        "gs://bucket/m",
        "file:///m",
        "hf://org/m",
        "./s3://bucket/m",
        "r2:bucket/m",
        "me@host:m",
    ],
)
def test_a_url_is_no_destination(cli, url):
    code, _, errors = cli("convert", MODEL, url, "--to=humming")
    assert code == 2 and "this is a URL" in errors
    with pytest.raises(weighbridge.WeighbridgeError, match="this is a URL"):
        weighbridge.convert(MODEL, f"{url}.gguf")
    assert not os.listdir()


@pytest.mark.parametrize(
    "arguments",
    [
        ("inspect", "URL"),
        ("audit", "URL"),
        ("audit", MODEL, "--against", "URL"),
        ("audit", MODEL, "--report", "URL.json"),
        ("verify", MODEL, "--against", MODEL, "--checks=model", "--text", "URL"),
        ("verify", MODEL, "--report", "URL.json"),
        ("convert", "URL", "out", "--to=dense"),
        ("convert", MODEL, "out", "--like", "URL"),
        (*CONVERT, "--calibration", "URL"),
        (*CONVERT, "--report", "URL.json"),
        ("card", "URL.json"),
        ("gate", "URL.json", "--checkpoint", MODEL),
        ("gate", fixture("released/v1/report.json"), "--checkpoint", "URL"),
        ("gate", fixture("released/v1/report.json"), "--checkpoint", MODEL, "--policy", "URL.toml"),
    ],
    ids=lambda words: " ".join(word for word in words if isinstance(word, str)),
)
def test_a_url_is_no_other_path_either(cli, arguments):
    code, _, errors = cli(*(str(word).replace("URL", "s3://bucket/m") for word in arguments))
    assert code == 2 and "this is a URL" in errors and not os.listdir()


@pytest.mark.parametrize("report", ["file/r.json", "folder.json", "r" * 300 + ".json", "/proc/r.json"])
def test_a_report_that_cannot_be_written_stops_the_conversion_first(cli, tmp_path, report):
    (tmp_path / "file").touch()
    (tmp_path / "folder.json").mkdir()
    code, _, errors = cli(*CONVERT, "--report", report)
    assert code == 2 and report in errors and sorted(os.listdir()) == ["file", "folder.json"]


def test_a_report_cannot_lie_inside_a_file_that_is_yet_to_be_written(cli):
    code, _, errors = cli("convert", MODEL, "m.gguf", "--report", "m.gguf/r.json")
    assert code == 2 and "m.gguf/r.json: cannot be written" in errors and not os.listdir()


@pytest.mark.parametrize("name", ["llama3:8b", "run-10:30/model"])
def test_a_colon_alone_makes_no_remote_place(name):
    assert weighbridge.convert(MODEL, name, "humming").passed and os.path.isdir(name)


@pytest.mark.parametrize("name", ["README.md", "NOTICE.md", "modules.json", "index.html", "tests.xml"])
@pytest.mark.parametrize("has_config", [True, False])
def test_a_report_replaces_a_report_and_no_other_file_of_a_model(cli, tmp_path, name, has_config):
    weighbridge.convert(MODEL, "out", "humming")
    if not has_config:
        os.remove("out/config.json")
    path = tmp_path / "out" / name
    path.unlink(missing_ok=True)
    for _ in range(2):
        assert cli("audit", MODEL, "--report", path)[0] == 0
    for text in ("[]", '<div align="center">Quantized with Weighbridge</div>'):
        path.write_text(text)
        code, _, errors = cli("audit", MODEL, "--report", path)
        assert code == 2 and "the model has a file of this name" in errors and path.read_text() == text
