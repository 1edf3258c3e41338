import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

import weighbridge
from tests.support.checkpoints import contents
from tests.support.fixtures import writable_copy
from weighbridge.storage.output.staging import Staging, staged, staging_folder

OPTIONS = {"to": "humming", "max_shard_size": "40kB"}
KILLED_RUN = """
import os, signal, sys, weighbridge
from weighbridge.storage.output.staging import Staging
mark, marked = Staging.mark_finished, []
def mark_and_die(*arguments):
    mark(*arguments)
    marked.append(1)
    if len(marked) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
Staging.mark_finished = mark_and_die
weighbridge.convert(sys.argv[1], sys.argv[2], "humming", max_shard_size="40kB")
"""


@pytest.fixture
def source(tmp_path):
    return writable_copy("compressed-tensors/w4a16-g128-sharded", tmp_path)


@pytest.fixture
def interrupted(tmp_path, source, monkeypatch):
    """A destination whose conversion met Ctrl-C after three shards."""
    mark = Staging.mark_finished

    def mark_then_stop(staging, name, receipt):
        mark(staging, name, receipt)
        if name.startswith("model-00003"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Staging, "mark_finished", mark_then_stop)
        weighbridge.convert(source, tmp_path / "out", **OPTIONS)
    assert not (tmp_path / "out").exists()
    return tmp_path / "out"


def resume(source, destination, **options):
    """The messages about resuming, once the output has proved equal to an unbroken run's."""
    report = weighbridge.convert(source, destination, **OPTIONS | options, verify=False)
    weighbridge.convert(source, destination.with_name("unbroken"), **OPTIONS | options)
    assert contents(destination) == contents(destination.with_name("unbroken"))
    assert not staging_folder(destination).exists()
    return " ".join(finding.message for finding in report.findings if finding.code == "resumed")


def first_shard(destination):
    return min((staging_folder(destination) / "output").glob("*.safetensors"))


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_finished_shards_are_not_written_again(source, interrupted):
    shard = first_shard(interrupted)
    written_at = shard.stat().st_mtime_ns
    assert "from 3 of" in resume(source, interrupted)
    assert (interrupted / shard.name).stat().st_mtime_ns == written_at


def test_a_killed_run_goes_on(tmp_path, source):
    run = subprocess.run([sys.executable, "-c", KILLED_RUN, source, tmp_path / "out"], check=False)
    assert run.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
    assert "from 3 of" in resume(source, tmp_path / "out")


@pytest.mark.parametrize("damage", [flip_last_byte, lambda path: os.truncate(path, 100)])
def test_a_damaged_finished_shard_is_written_again(source, interrupted, damage):
    damage(first_shard(interrupted))
    assert "written again" in resume(source, interrupted)


def test_a_source_that_changed_in_place_is_noticed(source, interrupted):
    head = weighbridge.open(source).tensors["lm_head.weight"]
    times = os.stat(head.path)
    with open(head.path, "r+b") as file:
        file.seek(head.offset)
        file.write(b"\0\0")
    os.utime(head.path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "written again" in resume(source, interrupted)


def test_other_options_discard_the_earlier_work(source, interrupted):
    assert "discarded" in resume(source, interrupted, dtype="float16")


def test_a_second_run_on_one_destination_is_turned_away(tmp_path, source):
    with staged(tmp_path / "out") as first:
        first.begin("first")
        with pytest.raises(weighbridge.WeighbridgeError, match="another conversion is writing there"):
            weighbridge.convert(source, tmp_path / "out", **OPTIONS)
        assert first.output.is_dir()


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (OSError(errno.ENOSPC, "No space left on device"), 2, "the disk is full"),
        (OSError(errno.ESTALE, "Stale file handle"), 2, "Stale file handle"),
        (weighbridge.WeighbridgeError("cannot be read: Input/output error"), 2, "Input/output error"),
        (MemoryError(), 2, "out of memory"),
    ],
)
def test_a_passing_fault_keeps_the_finished_shards_and_says_so(
    cli, tmp_path, source, monkeypatch, error, exit_code, message
):
    mark = Staging.mark_finished

    def mark_then_fail(*arguments):
        mark(*arguments)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Staging, "mark_finished", mark_then_fail)
        code, _, errors = cli(
            "convert", source, tmp_path / "out", "--to", "humming", "--max-shard-size", "40kB"
        )
    assert code == exit_code and message in errors and errors.count(".out.partial") == 1
    assert "from 1 of" in resume(source, tmp_path / "out")


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_admits_one_run(tmp_path, source, monkeypatch, number):
    def unsupported(*arguments):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with staged(tmp_path / "out") as first:
        first.begin("first")
        with pytest.raises(weighbridge.WeighbridgeError, match=r"delete .*claim"):
            weighbridge.convert(source, tmp_path / "out", **OPTIONS)
    assert resume(source, tmp_path / "out") == ""
