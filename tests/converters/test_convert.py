"""What is carried, and what happens when the source, the disk or the destination is not as it should be."""

import errno
import json
import os
import shutil

import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import (
    DOWN,
    W4,
    codes_of,
    contents,
    one_layer,
    save_tensors,
    save_weights,
    stored_bytes,
)
from tests.support.fixtures import DATA, writable_copy
from tests.support.weights import random_weight
from weighbridge.formats.humming import adapter as humming
from weighbridge.ir.tensor import InMemory, mapped
from weighbridge.storage.source import open_source

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def source(tmp_path):
    return writable_copy("compressed-tensors/w4a16-g128-sharded", tmp_path)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def drop_a_scale(folder):
    opened = open_source(folder)
    tensors = {
        name: InMemory(t.dtype, t.read())
        for name, t in opened.tensors.items()
        if name != f"{DOWN}.weight_scale"
    }
    shutil.rmtree(folder)
    save_tensors(folder, tensors, opened.config)


def set_quantization(**settings):
    return lambda folder: edit_json(
        folder / "config.json", lambda c: c["quantization_config"].update(settings)
    )


def make_lora(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")


DAMAGE = {
    "truncated": (lambda folder: os.truncate(folder / SHARD, 30_000), f"{SHARD}: the file is truncated"),
    "pointer": (
        lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
        "git lfs pull",
    ),
    "missing shard": (lambda folder: (folder / SHARD).unlink(), f"{SHARD}: the index lists this shard"),
    "stale index": (
        lambda folder: edit_json(
            folder / "model.safetensors.index.json", lambda i: i["weight_map"].pop("lm_head.weight")
        ),
        "lm_head.weight: the index omits",
    ),
    "index escapes": (
        lambda folder: edit_json(
            folder / "model.safetensors.index.json", lambda i: i["weight_map"].update(x="../x")
        ),
        "outside its folder",
    ),
    "missing scale": (drop_a_scale, f"{DOWN}.weight_scale: the module's scheme needs this tensor"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "no config declares"),
    "sparse": (
        set_quantization(sparsity_config={"format": "sparse-24-bitmask"}),
        "sparse format 'sparse-24-bitmask'",
    ),
    "unknown method": (set_quantization(quant_method="novel"), "'novel' is not supported"),
    "lora": (make_lora, "merge_and_unload"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_source_gets_one_clear_message(cli, tmp_path, source, kind):
    damage, message = DAMAGE[kind]
    damage(source)
    before = contents(source)
    code, output, errors = cli("convert", source, tmp_path / "out", "--to", "humming")
    assert (code, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert contents(source) == before and list(tmp_path.iterdir()) == [source]


def test_a_destination_that_would_harm_something_is_refused(tmp_path, source):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    for destination, overwrite, message in (
        (tmp_path / "old", False, "already exists"),
        (source, True, "is the source"),
        (source / "inner", True, "inside the source"),
        (tmp_path / "link" / "inner", True, "inside the source"),
        (tmp_path, True, "contains the source"),
    ):
        with pytest.raises(weighbridge.WeighbridgeError, match=message):
            weighbridge.convert(source, destination, "humming", overwrite=overwrite)
    assert contents(tmp_path) == before


def fill_the_disk(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    monkeypatch.setattr(os, "copy_file_range", full, raising=False)


def test_a_full_disk_leaves_the_old_destination_whole(tmp_path, source, monkeypatch):
    weighbridge.convert(source, tmp_path / "out", "dense")
    before = contents(tmp_path)
    fill_the_disk(monkeypatch)
    with pytest.raises(weighbridge.WeighbridgeError, match="the disk is full"):
        weighbridge.convert(source, tmp_path / "out", "humming", overwrite=True)
    assert contents(tmp_path) == before
    monkeypatch.undo()
    weighbridge.convert(source, tmp_path / "out", "humming", overwrite=True)
    assert weighbridge.open(tmp_path / "out").format == "humming"


def test_too_little_space_is_found_in_the_plan(tmp_path, source, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(weighbridge.WeighbridgeError, match=r"needs .* kB, and the disk has 1\.0 kB free"):
        weighbridge.convert(source, tmp_path / "out", "humming", dry_run=True)


@pytest.mark.parametrize("part", ["weight", "weight_scale"])
def test_the_read_back_catches_a_faulty_writer(cli, tmp_path, source, monkeypatch, part):
    write = humming._write_weight

    def faulty(weight):
        parts = write(weight)
        if weight.name == DOWN:
            parts[part] = mapped(parts[part], parts[part].dtype, lambda values: np.roll(values, 1, axis=1))
        return parts

    monkeypatch.setattr(humming, "_write_weight", faulty)
    code, output, _ = cli("convert", source, tmp_path / "out", "--to", "humming")
    assert code == 1 and f"{DOWN}: the values differ" in output
    assert list(tmp_path.iterdir()) == [source]


def test_a_scale_that_is_not_finite_is_not_published(tmp_path):
    weight = random_weight(W4, (64, 128), name=DOWN)
    weight.scales.values[5, 1] = np.nan
    report = weighbridge.convert(
        save_weights(tmp_path / "in", "compressed-tensors", [weight]), tmp_path / "out", "humming"
    )
    assert "scale-not-finite" in codes_of(report) and not (tmp_path / "out").exists()


def test_every_file_is_carried_or_named(tmp_path, source):
    (source / "extra").mkdir()
    carried = {"tokenizer.json": b"{}", "modeling_x.py": b"raise SystemExit", "extra/notes.txt": b"notes"}
    for name, content in {**carried, "pytorch_model.bin": b"", "recipe.yaml": b""}.items():
        (source / name).write_bytes(content)
    report = weighbridge.convert(source, tmp_path / "out", "humming")
    written = contents(tmp_path / "out")
    assert written.keys() == {*carried, "config.json", "model.safetensors", "weighbridge.json"}
    assert carried.items() <= written.items()
    provenance = json.loads(written["weighbridge.json"])
    assert provenance["left_out"].keys() == {"pytorch_model.bin", "recipe.yaml"}
    assert (provenance["source_format"], provenance["fidelity"]) == ("compressed-tensors", "exact")
    assert {f.tensor for f in report.findings if f.code == "left-out"} == provenance["left_out"].keys()


def test_tensors_of_an_unknown_architecture_are_carried(tmp_path):
    others = {
        "counter": InMemory("I64", 7),
        "mask": InMemory("F32", [[0, -np.inf]]),
        "empty": InMemory("BF16", np.zeros((0, 4))),
        "blocks.0.conv.weight": InMemory("BF16", np.ones((2, 3, 4))),
    }
    source = save_weights(
        tmp_path / "in", "compressed-tensors", [random_weight(W4, (64, 128), name="blocks.0.fc")], others
    )
    assert weighbridge.convert(source, tmp_path / "out", "humming").passed
    assert all(stored_bytes(tmp_path / "out")[name] == stored_bytes(source)[name] for name in others)


def test_shards_respect_their_size_and_keep_modules_whole(tmp_path, source):
    assert weighbridge.convert(source, tmp_path / "out", "humming", max_shard_size="40kB").passed
    weight_map = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())["weight_map"]
    assert weight_map.keys() == stored_bytes(tmp_path / "out").keys()
    assert len({(name.rpartition(".")[0], shard) for name, shard in weight_map.items()}) == len(
        {n.rpartition(".")[0] for n in weight_map}
    )
    sizes = [shard.stat().st_size for shard in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) > 4 and max(sizes) < 42_000


def test_the_result_is_the_same_without_a_kernel_side_copy(tmp_path, source, monkeypatch):
    weighbridge.convert(source, tmp_path / "fast", "humming")
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    weighbridge.convert(source, tmp_path / "plain", "humming")
    assert contents(tmp_path / "plain") == contents(tmp_path / "fast")


def test_a_dry_run_writes_nothing_and_passes_no_check_that_it_did_not_run(cli, tmp_path):
    source = one_layer(tmp_path / "in")
    code, output, _ = cli("convert", source, tmp_path / "a" / "out", "--to", "humming", "--dry-run")
    assert code == 0 and "nothing was written" in output and list(tmp_path.iterdir()) == [source]
    report = weighbridge.convert(source, tmp_path / "out", "humming", verify=False)
    assert [check.status for check in report.checks] == ["passed", "skipped", "skipped"]


def test_a_sidecar_that_would_fail_the_audit_is_refused_before_writing(tmp_path, source):
    shutil.copy(DATA / "turboquant/sidecars/stand-in/fused_turboquant.json", source)
    with pytest.raises(
        weighbridge.CheckpointError, match=f"{source.name}/fused_turboquant.json: .*placeholder"
    ):
        weighbridge.convert(source, tmp_path / "out", "dense", dry_run=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["out/llama/config.json", "out/llama/model.safetensors"], "only a checkpoint"),
        (["out/config.json", "out/main.py"], "only a checkpoint"),
        (["out"], "only a checkpoint"),
        (["out/config.json", "out/model.safetensors", "out/.git/HEAD"], "Git repository"),
        (["out/config.json", "out/model.safetensors", "out/text.txt"], "contains the source"),
    ],
)
def test_overwrite_deletes_nothing_but_a_checkpoint(tmp_path, source, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    before, text = contents(tmp_path), next(tmp_path.glob("*/text.txt"), None)
    with pytest.raises(weighbridge.WeighbridgeError, match=message):
        weighbridge.convert(source, tmp_path / "out", "humming", overwrite=True, calibration=text)
    assert contents(tmp_path) == before


def test_a_folder_that_cannot_be_renamed_is_refused_before_the_work(tmp_path, source, monkeypatch):
    for name in ("volume", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(os.path, "ismount", lambda path: path.name == "volume")
    for destination, message in (("../volume", "mount point"), (".", "working directory")):
        with pytest.raises(weighbridge.WeighbridgeError, match=message):
            weighbridge.convert(source, destination, "humming", dry_run=True)
        assert weighbridge.convert(source, f"{destination}/out", "humming").passed


def test_a_report_never_replaces_a_file_of_the_model(tmp_path, source):
    for path in (source / "config.json", tmp_path / "out" / "weighbridge.json"):
        with pytest.raises(weighbridge.WeighbridgeError, match="Give the report another"):
            weighbridge.convert(source, tmp_path / "out", "humming", report=path)
    assert weighbridge.convert(
        source, tmp_path / "out", "humming", report=tmp_path / "out/report.json"
    ).passed


def test_a_pipe_in_the_source_is_left_out(tmp_path, source):
    os.mkfifo(source / "pipe")
    report = weighbridge.convert(source, tmp_path / "out", "humming", report=tmp_path / "report.json")
    assert report.passed and "pipe" in {finding.tensor for finding in report.findings}
