"""The read-back and the hashes follow the writer, which large outputs alone would otherwise show."""

import fcntl
import hashlib
import os
import threading

import pytest

import weighbridge
from tests.support.adapters import edit_settings, edit_tensors
from tests.support.checkpoints import codes_of, contents, dense_llama
from weighbridge.converters import carry_out
from weighbridge.converters.quantizing import rounded
from weighbridge.converters.writing import following, shards
from weighbridge.storage.output import shared_file, writer
from weighbridge.storage.output.staging import staging_folder
from weighbridge.storage.source import open_source

pytestmark = pytest.mark.usefixtures("many_cores")
SHARDED = {"max_shard_size": "60kB"}
CONVERSIONS = [
    ("dense", "compressed-tensors", {"scheme": "w4a16-g32"}),
    ("dense", "compressed-tensors", {"scheme": "nvfp4a16"}),
    ("dense", "modelopt", {"scheme": "nvfp4a16"}),
    ("dense", "fp8", {"scheme": "fp8-block"}),
    ("dense", "awq", {"scheme": "w4a16-g32", "dtype": "float16"}),
    ("dense", "mlx", {"scheme": "w4a16-g32"}),
    *(("w4", name, {}) for name in ("humming", "gptq", "awq", "mlx", "dense", "compressed-tensors")),
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    dense_llama(folder / "dense")
    weighbridge.convert(folder / "dense", folder / "w4", "compressed-tensors", scheme="w4a16-g32")
    return folder


@pytest.fixture
def follow(monkeypatch):
    """Gives the followers that were made."""
    followers = []
    monkeypatch.setattr(carry_out, "_LEAST_BYTES_TO_FOLLOW", 0)
    monkeypatch.setattr(
        carry_out, "Follower", lambda *given: followers.append(following.Follower(*given)) or followers[-1]
    )
    return followers


@pytest.fixture
def rounding_threads(monkeypatch):
    threads, round_band = set(), rounded.Bands._round
    monkeypatch.setattr(
        rounded.Bands, "_round", lambda *given: threads.add(threading.current_thread()) or round_band(*given)
    )
    return threads


def results(report):
    return [(check.name, check.status, check.figures, check.layers) for check in report.checks]


@pytest.mark.parametrize(("source", "to", "options"), CONVERSIONS)
def test_bytes_and_results_depend_on_neither_workers_nor_task_sizes(
    request, tmp_path, sources, monkeypatch, source, to, options
):
    plain = weighbridge.convert(sources / source, tmp_path / "plain", to, workers=1, **options, **SHARDED)
    followers = request.getfixturevalue("follow")
    monkeypatch.setattr(shards, "PIECE_BYTES", 1)
    monkeypatch.setattr(writer, "PIECE_BYTES", 5000)
    monkeypatch.setattr(rounded, "_BAND_WEIGHTS", 5000)
    for workers, most_together in ((1, 1 << 20), (7, 0)):
        monkeypatch.setattr(writer, "_MOST_BYTES_TOGETHER", most_together)
        output, saved = tmp_path / str(workers), tmp_path / f"{workers}.json"
        report = weighbridge.convert(
            sources / source, output, to, workers=workers, report=saved, **options, **SHARDED
        )
        assert report.passed and results(report) == results(plain)
        assert contents(output) == contents(tmp_path / "plain")
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in contents(output).items()}
        assert report.checkpoint.files == hashes
    assert len(followers) == 2


@pytest.mark.parametrize("part", ["weight_packed", "weight_scale", "weight_shape", "weight_global_scale"])
def test_the_read_back_reads_what_is_in_the_file(tmp_path, sources, follow, monkeypatch, part):
    """Also for the small tensors that the reader took before the writer ran."""
    scheme = "nvfp4a16" if part == "weight_global_scale" else "w4a16-g32"
    options = {"to": "compressed-tensors", "scheme": scheme, **SHARDED}
    weighbridge.convert(sources / "dense", tmp_path / "sound", **options)
    name = f"model.layers.1.mlp.down_proj.{part}"
    tensor, finish = open_source(tmp_path / "sound").tensors[name], shards.Writing._finish

    def damage_and_finish(writing, shard):
        if shard == os.path.basename(tensor.path):
            with (staging_folder(tmp_path / "out") / "output" / shard).open("r+b") as file:
                file.seek(tensor.offset)
                file.write(bytes([tensor.read_bytes(0, 1)[0] ^ 1]))
        finish(writing, shard)

    monkeypatch.setattr(shards.Writing, "_finish", damage_and_finish)
    report = weighbridge.convert(sources / "dense", tmp_path / "out", **options)
    assert len(follow) == 2 and codes_of(report) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), KeyboardInterrupt()])
def test_a_fault_in_the_writer_ends_those_who_wait_for_it(tmp_path, sources, follow, monkeypatch, error):
    write, calls = shards.write_into, []

    def fail_later(*given):
        calls.append(1)
        if len(calls) > 2:
            raise error
        write(*given)

    monkeypatch.setattr(shards, "write_into", fail_later)
    with pytest.raises((weighbridge.WeighbridgeError, KeyboardInterrupt)) as caught:
        weighbridge.convert(sources / "w4", tmp_path / "out", "dense", report=tmp_path / "r.json", **SHARDED)
    assert follow and (caught.value is error or "Input/output error" in str(caught.value))
    assert not (tmp_path / "out").exists()


def test_an_interrupt_just_before_the_writer_ends_those_who_wait(tmp_path, sources, follow, monkeypatch):
    waiting, rescued, wait_for = threading.Event(), [], shards.Writing.wait_for

    def interrupt(writing):
        assert waiting.wait(60)
        rescue.args = [writing]
        rescue.start()
        raise KeyboardInterrupt

    rescue = threading.Timer(20, lambda writing: rescued.append(1) or writing.abandon())
    monkeypatch.setattr(shards.Writing, "wait_for", lambda *given: waiting.set() or wait_for(*given))
    monkeypatch.setattr(shards.Writing, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        weighbridge.convert(sources / "w4", tmp_path / "out", "dense", **SHARDED)
    rescue.cancel()
    assert follow and not rescued


@pytest.mark.parametrize(
    ("to", "options"),
    [
        *(conversion[1:] for conversion in CONVERSIONS if conversion[2]),
        *(("compressed-tensors", {"scheme": name}) for name in ("w3a16-g32-asym", "fp8", "fp8a16-tensor")),
        *((name, {"scheme": "w4a16-g32-asym", "dtype": "float16"}) for name in ("gptq", "awq")),
    ],
)
def test_the_read_back_rounds_nothing_again(tmp_path, sources, follow, monkeypatch, to, options):
    calls, round_band = [], rounded.Bands._round
    monkeypatch.setattr(rounded, "_BAND_WEIGHTS", 5000)
    monkeypatch.setattr(rounded.Bands, "_round", lambda *given: calls.append(1) or round_band(*given))
    weighbridge.convert(sources / "dense", tmp_path / "unchecked", to, verify=False, **options, **SHARDED)
    of_writer = len(calls)
    assert weighbridge.convert(sources / "dense", tmp_path / "out", to, **options, **SHARDED).passed
    assert len(calls) == 2 * of_writer > 0


@pytest.mark.parametrize("part", ["weight_packed", "weight_scale", "weight_zero_point"])
def test_the_checksums_cover_every_part_to_its_last_band(tmp_path, sources, monkeypatch, part):
    monkeypatch.setattr(rounded, "_BAND_WEIGHTS", 1)
    options = {"to": "compressed-tensors", "scheme": "w4a16-g32-asym"}
    weighbridge.convert(sources / "dense", tmp_path / "sound", **options)
    tensor = open_source(tmp_path / "sound").tensors[f"model.layers.1.mlp.down_proj.{part}"]
    at, finish = tensor.nbytes - 2, shards.Writing._finish

    def damage_and_finish(writing, shard):
        with (staging_folder(tmp_path / "out") / "output" / shard).open("r+b") as file:
            file.seek(tensor.offset + at)
            file.write(bytes([tensor.read_bytes(at, at + 1)[0] ^ 1]))
        finish(writing, shard)

    monkeypatch.setattr(shards.Writing, "_finish", damage_and_finish)
    report = weighbridge.convert(sources / "dense", tmp_path / "out", **options)
    assert "weight-differs" in codes_of(report) and not (tmp_path / "out").exists()


def test_laying_out_a_gguf_file_rounds_no_band_and_foresees_its_size(tmp_path, sources, rounding_threads):
    options = {"to": "gguf", "scheme": "w4a16-g32-asym", "splitting_rule": "none"}
    report = weighbridge.convert(sources / "dense", tmp_path / "out.gguf", **options)
    assert report.passed and rounding_threads and threading.main_thread() not in rounding_threads
    planned = weighbridge.convert(sources / "dense", tmp_path / "dry.gguf", dry_run=True, **options)
    assert planned.checks[0].figures == report.checks[0].figures


def test_a_config_promises_powers_of_two_without_rounding(tmp_path, sources, rounding_threads):
    weighbridge.convert(sources / "dense", tmp_path / "original", "fp8", scheme="fp8-block")
    edit_tensors(tmp_path / "original", lambda found: [found[n].fill_(2**-10) for n in found if "_inv" in n])
    edit_settings(tmp_path / "original", scale_fmt="ue8m0")
    assert weighbridge.convert(sources / "dense", tmp_path / "out", like=tmp_path / "original").passed
    assert '"ue8m0"' in (tmp_path / "out/config.json").read_text()
    assert rounding_threads and threading.main_thread() not in rounding_threads


def test_shards_that_wait_for_a_worker_are_not_open(tmp_path, sources, monkeypatch):
    opened, counts, map_file = set(), [], shared_file._map_if_in_memory

    def is_open(descriptor, inode):
        try:
            # A thread that reads or flushes a finished shard may get the writer's old descriptor.
            is_for_writing = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
            return is_for_writing and os.fstat(descriptor).st_ino == inode
        except OSError:
            return False

    def count_and_map(descriptor):
        opened.add((descriptor, os.fstat(descriptor).st_ino))
        counts.append(sum(is_open(*each) for each in opened))
        return map_file(descriptor)

    monkeypatch.setattr(shared_file, "_map_if_in_memory", count_and_map)
    assert weighbridge.convert(sources / "w4", tmp_path / "out", "dense", workers=1, **SHARDED).passed
    assert len(counts) > 8 and max(counts) == 1


def test_rounded_weights_go_through_no_scratch_file(tmp_path, sources, monkeypatch):
    seen, finish = [], shards.Writing._finish

    def look_and_finish(*given):
        seen.append(list((staging_folder(tmp_path / "out") / "scratch").iterdir()))
        finish(*given)

    monkeypatch.setattr(shards.Writing, "_finish", look_and_finish)
    assert weighbridge.convert(
        sources / "dense", tmp_path / "out", "compressed-tensors", scheme="nvfp4a16"
    ).passed
    assert seen == [[]]
