"""A source that changes during a run, and a written shard that only our own reader accepts."""

import os
import pickle
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import weighbridge
from tests.support.checkpoints import codes_of, contents, dense_llama
from weighbridge.converters import carry_out
from weighbridge.converters import convert as converting
from weighbridge.storage.containers import safetensors

CHANGED = pytest.raises(weighbridge.WeighbridgeError, match="changed while it was being")


def longer_header(folder):
    shard, new = folder / "model.safetensors", folder.parent / "new"
    save_file(load_file(shard), new, {"note": "x" * 64})
    new.replace(shard)


def one_byte_under_the_old_mtime(folder):
    shard = folder / "model.safetensors"
    before = shard.stat()
    with shard.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def other_config(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("llama", "mistral"))


def new_tokenizer(folder):
    (folder / "tokenizer.json").write_text("{}")


@pytest.fixture
def source(tmp_path):
    return dense_llama(tmp_path / "source", layers=1, dtype="F32")


def before(monkeypatch, step, action):
    module = converting if step == "_report" else carry_out
    real = getattr(module, step)
    monkeypatch.setattr(module, step, lambda *args, **options: (action(), real(*args, **options))[1])


@pytest.mark.parametrize("change", [longer_header, one_byte_under_the_old_mtime, other_config, new_tokenizer])
@pytest.mark.parametrize(
    ("step", "verify"),
    [("Writing", True), ("Writing", False), ("read_back", True), ("_report", True)],
)
def test_nothing_is_published_and_the_next_run_is_right(tmp_path, source, monkeypatch, change, step, verify):
    with monkeypatch.context() as patch, CHANGED:
        before(patch, step, lambda: change(source))
        weighbridge.convert(source, tmp_path / "out", "dense", verify=verify)
    assert not (tmp_path / "out").exists()
    for name in ("out", "fresh"):
        weighbridge.convert(source, tmp_path / name, "dense")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_log_or_a_new_training_checkpoint_does_not_stop_the_run(tmp_path, source, monkeypatch):
    def go_on_training():
        (source / "train.log").write_text("step 600")
        dense_llama(source / "checkpoint-600", layers=1)

    before(monkeypatch, "Writing", go_on_training)
    assert weighbridge.convert(source, tmp_path / "out", "dense").passed


def test_a_cluster_worker_refuses_the_changed_file(tmp_path, source, monkeypatch):
    pytest.importorskip("distributed")
    before(monkeypatch, "Writing", lambda: longer_header(source))
    monkeypatch.setattr("weighbridge.storage.changes.Watch.confirm", lambda watch: None)
    with CHANGED:
        weighbridge.convert(source, tmp_path / "out", "dense", verify=False, cluster="local", workers=1)
    assert not (tmp_path / "out").exists()


def test_a_tensor_of_a_torch_file_knows_its_file_in_another_process(tmp_path):
    import torch

    torch.save({"a.weight": torch.ones(4, 4), "b.weight": torch.ones(4, 8).T}, tmp_path / "model.pt")
    tensors = pickle.loads(pickle.dumps(weighbridge.open(tmp_path / "model.pt").tensors))
    assert all(tensor.read().all() for tensor in tensors.values())
    torch.save({"c.weight": torch.zeros(40, 40)}, tmp_path / "other.pt")
    shutil.move(tmp_path / "other.pt", tmp_path / "model.pt")
    for tensor in tensors.values():
        with CHANGED:
            tensor.read()


@pytest.mark.parametrize("verify", [True, False])
def test_the_library_is_a_second_witness(tmp_path, source, monkeypatch, verify):
    """The same misunderstanding in our writer and our reader: a name for float32 that nobody else knows."""

    def lay_out(*arguments):
        header, offsets = safetensors.lay_out(*arguments)
        return header.replace(b'"F32"', b'"G32"'), offsets

    parse = safetensors.parse_json
    monkeypatch.setattr("weighbridge.storage.output.writer.lay_out", lay_out)
    monkeypatch.setattr(safetensors, "parse_json", lambda text, file: parse(text.replace("G32", "F32"), file))
    report = weighbridge.convert(source, tmp_path / "out", "dense", verify=verify)
    assert codes_of(report) == {"shard-rejected"} and not (tmp_path / "out").exists()
