import logging
import os
import signal
import subprocess
import sys

import pytest

import weighbridge
from tests.support.checkpoints import contents, dense_llama
from weighbridge.execution.cluster import open_runner
from weighbridge.storage.output.staging import Staging

distributed = pytest.importorskip("distributed")
OPTIONS = {"to": "humming", "scheme": "w4a16-g64", "max_shard_size": "10kB"}


@pytest.fixture
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, scheduler_kwargs=scheduler, **options
    ) as local:
        yield local


def test_the_output_is_that_of_a_local_run_though_a_worker_is_killed(tmp_path, cluster, monkeypatch):
    source = dense_llama(tmp_path / "in", layers=12)
    weighbridge.convert(source, tmp_path / "local", **OPTIONS)
    mark, killed = Staging.mark_finished, []

    def mark_and_kill(staging, name, receipt):
        mark(staging, name, receipt)
        if name.startswith("model-00003"):
            killed.append(cluster.workers[0].pid)
            os.kill(killed[0], signal.SIGKILL)

    monkeypatch.setattr(Staging, "mark_finished", mark_and_kill)
    report = weighbridge.convert(source, tmp_path / "remote", cluster=cluster.scheduler_address, **OPTIONS)
    assert killed and report.passed
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    checked = weighbridge.verify(tmp_path / "remote", source, cluster=cluster.scheduler_address)
    assert checked.passed and checked.check("forward").status == "passed"


def test_a_local_cluster_is_started_on_request(cli, tmp_path):
    source = dense_llama(tmp_path / "in", layers=1)
    code, output, _ = cli(
        "convert", source, tmp_path / "out", "--to", "dense", "--cluster", "local", "--workers", 1
    )
    assert code == 0 and "PASS" in output


def test_a_lost_scheduler_is_named_and_the_finished_shards_are_kept(tmp_path, cluster, monkeypatch):
    source, mark = dense_llama(tmp_path / "in", layers=30), Staging.mark_finished

    def mark_and_close(*arguments):
        mark(*arguments)
        cluster.close()

    options = {"to": "dense", "max_shard_size": "10kB"}
    with (
        monkeypatch.context() as patch,
        pytest.raises(weighbridge.WeighbridgeError, match="the cluster lost"),
    ):
        patch.setattr(Staging, "mark_finished", mark_and_close)
        weighbridge.convert(source, tmp_path / "out", cluster=cluster.scheduler_address, **options)
    report = weighbridge.convert(source, tmp_path / "out", **options)
    assert report.passed and "resumed" in {finding.code for finding in report.findings}


def test_a_killed_scheduler_leaves_no_traceback_in_the_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    script = """
import time, distributed
local = dict(host="127.0.0.1", dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"})
with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp://", **local) as cluster:
    print(cluster.scheduler_address, flush=True)
    time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as scheduler:
        try:
            with (
                pytest.raises(weighbridge.WeighbridgeError, match="the cluster lost"),
                open_runner(1, scheduler.stdout.readline().strip()) as runner,
            ):
                list(runner.map(signal.raise_signal, [signal.SIGKILL]))
        finally:
            scheduler.kill()
    assert not [record for record in caplog.records if record.exc_info]


def test_local_workers_leave_ctrl_c_to_the_command():
    with open_runner(1, "local") as runner:
        assert list(runner.map(signal.getsignal, [signal.SIGINT])) == [signal.SIG_IGN]
