"""Checkpoints as people really have them give the same bytes as clean ones; those past a limit, a refusal."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import weighbridge
from tests.support.checkpoints import contents, dense_llama, stored_bytes
from tests.support.fixtures import fixture, writable_copy

SHARDED = "compressed-tensors/w4a16-g128-sharded"
UNDER_A_MEMORY_CAP = """
import resource, sys
from weighbridge.cli.main import run
import weighbridge.formats.registry
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (size, size))
print(*(run(["inspect", path]) for path in sys.argv[1:]))
"""


def resaved(encoding, newline="\n", ending=""):
    def change(folder):
        for path in folder.glob("*.json"):
            path.write_bytes((path.read_text().replace("\n", newline) + ending).encode(encoding))
        return folder

    return change


def in_capitals(folder):
    config = json.loads((folder / "config.json").read_text())
    settings = config["quantization_config"]
    settings["quant_method"] = "Compressed-Tensors"
    settings["config_groups"]["group_0"]["weights"] |= {"type": "INT", "strategy": "GROUP"}
    (folder / "config.json").unlink()
    (folder / "Config.JSON").write_text(json.dumps(config))
    return folder


def as_hub_cache(folder):
    snapshot = folder.parent / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(folder / str(number))
        (snapshot / path.name).symlink_to(f"../../{folder.name}/{number}")
    return snapshot


def read_only(folder):
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    return folder


def with_clutter(folder):
    for name in (".DS_Store", "._model-00001-of-00003.safetensors", ".git/HEAD", ".cache/huggingface/x.lock"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("clutter")
    return folder


VARIANTS = {
    "BOM": resaved("utf-8-sig"),
    "CRLF and blank lines": resaved("utf-8", "\r\n", "\r\n\r\n"),
    "UTF-16": resaved("utf-16", "\r\n"),
    "UTF-16 without a BOM": resaved("utf-16-le"),
    "capitals": in_capitals,
    "Hub cache": as_hub_cache,
    "read-only": read_only,
    "clutter": with_clutter,
    "spaces and accents": lambda folder: folder.rename(folder.with_name("mon modèle [v2]")),
    "the config's path": lambda folder: folder / "config.json",
    "one shard's path": lambda folder: folder / "model-00002-of-00003.safetensors",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_same_output(tmp_path, variant):
    source = VARIANTS[variant](writable_copy(SHARDED, tmp_path))
    weighbridge.convert(fixture(SHARDED), tmp_path / "clean", "humming")
    assert weighbridge.convert(source, tmp_path / "sortie é", "humming").passed
    assert contents(tmp_path / "sortie é") == contents(tmp_path / "clean")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_side_file_that_transformers_cannot_decode_is_named(tmp_path, encoding):
    source = writable_copy(SHARDED, tmp_path)
    (source / "generation_config.json").write_text("{}", encoding)
    for report in (weighbridge.audit(source), weighbridge.convert(source, tmp_path / "out", "humming")):
        assert [(f.code, f.file) for f in report.findings if f.severity == "warning"] == [
            ("text-encoding", "generation_config.json")
        ]


def test_pytorch_model_bin_serves_as_a_source_and_as_a_base(tmp_path):
    import torch
    from safetensors.torch import load_file

    dense, pickled = dense_llama(tmp_path / "dense"), tmp_path / "pickled"
    pickled.mkdir()
    shutil.copy(dense / "config.json", pickled)
    torch.save(load_file(dense / "model.safetensors"), pickled / "pytorch_model.bin")
    weighbridge.convert(pickled, tmp_path / "fp4.pt", "nvfp4", scheme="nvfp4")
    for base in (dense, pickled):
        assert weighbridge.convert(
            tmp_path / "fp4.pt", tmp_path / f"from-{base.name}", "dense", base=base
        ).passed
    assert stored_bytes(tmp_path / "from-pickled") == stored_bytes(tmp_path / "from-dense")
    with pytest.raises(weighbridge.RefusedError, match="--base"):
        weighbridge.convert(tmp_path / "fp4.pt", tmp_path / "partial", "dense")


def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(weighbridge.WeighbridgeError, match="no such file or folder in models/"):
        weighbridge.open("models/lama")


def sparse_file(path, opening, size):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(opening)
    os.truncate(path, size)
    return path


def with_header(path, entries):
    header = json.dumps(entries).encode()
    return sparse_file(path, len(header).to_bytes(8, "little") + header, 8 + len(header))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    entry = {"dtype": "U8", "data_offsets": [0, 0]}
    paths = [
        sparse_file(tmp_path / "header.safetensors", (1 << 33).to_bytes(8, "little") + b"{", 1 << 34),
        with_header(tmp_path / "shape.safetensors", {"w": entry | {"shape": [1 << 40, 1 << 40, 0]}}),
        with_header(tmp_path / "rank.safetensors", {"w": entry | {"shape": [0] * 1000}}),
        with_header(tmp_path / "empty.safetensors", {"w": entry | {"shape": [1 << 40, 0]}}),
        sparse_file(tmp_path / "many" / "config.json", b'{"a":[' + b"[]," * 7_000_000, 21_000_006),
        sparse_file(tmp_path / "large" / "config.json", b"{", 1 << 32),
        sparse_file(tmp_path / "deep" / "config.json", b'{"a":' + b"[" * 100_000, 100_005),
    ]
    run = subprocess.run(
        [sys.executable, "-c", UNDER_A_MEMORY_CAP, *paths], capture_output=True, text=True, check=True
    )
    assert run.stdout.split() == ["2"] * len(paths)
    assert run.stderr.count("the limit of") == len(paths)


def test_more_tensors_than_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr("weighbridge.storage.limits.TENSOR_COUNT", 20)
    with pytest.raises(weighbridge.UnsupportedError, match="more tensors than the limit of 20"):
        weighbridge.open(fixture(SHARDED))
