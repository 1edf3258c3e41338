"""A runtime's process: how it fails, what it is told, and that none of it is left."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from weighbridge.ir.checkpoint import Origin
from weighbridge.runtimes.engines.interface import EngineError, Request, Scores
from weighbridge.runtimes.engines.process import ask_worker
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.vllm import engine
from weighbridge.storage.source import Source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")

# Starts one child in its own group and one in a new session, and writes down all three processes.
_STARTS_CHILDREN = """
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
    children = [subprocess.Popen(sleep, start_new_session=apart).pid for apart in (False, True)]
    Path(request["path"], "new").write_text(json.dumps([os.getpid(), *children]))
    Path(request["path"], "new").rename(Path(request["path"], "pids"))
"""


def worker_file(folder, body):
    imports = "import json, os, subprocess, sys, time\nfrom pathlib import Path\n"
    (folder / "worker.py").write_text(f"{imports}def score(request, answer):{body}")
    return str(folder / "worker.py")


def request_for(folder, **options):
    stored = Stored(Source(Origin("model", Path(folder))), None)
    return Request(stored=stored, windows=[[1, 2]], top=2, has_tokenizer=False, **{"seconds": 120} | options)


def failure(folder, body="pass", package="json", **options):
    with pytest.raises(EngineError) as raised:
        ask_worker(package, worker_file(folder, body), request_for(folder, **options))
    return raised.value.finding


def alive(folder):
    return [pid for pid in json.loads((folder / "pids").read_text()) if Path(f"/proc/{pid}").exists()]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_absent_runtime_is_a_failure(tmp_path):
    assert failure(tmp_path, package="no_such_runtime").code == "serve-runtime-absent"
    assert failure(tmp_path, runtime_path=tmp_path / "nowhere").code == "serve-runtime-absent"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("raise MemoryError('out of it')", "MemoryError: out of it"),
        ("sys.exit(0)", "SystemExit"),
        ("Path(sys.argv[-1]).write_text('{'); os._exit(0)", "gave no scores"),
        ("print('last words', flush=True); os.kill(os.getpid(), 9)", "status 137"),
        ("print('last words', flush=True); os._exit(0)", "last words"),
    ],
)
def test_an_engine_that_gives_no_answer_is_a_failure_with_its_cause(tmp_path, body, said):
    finding = failure(tmp_path, body)
    assert finding.code == "serve-failed" and said in str(finding)


@pytest.mark.parametrize("scores", [{}, {"tokens": [[1], [1, 2]], "logprobs": [[0], [0, 0]]}])
def test_an_answer_without_a_table_of_scores_is_a_failure(scores):
    with pytest.raises(EngineError, match="not a table of scores"):
        Scores.of({"version": "1", "device": "cpu", "kernels": []} | scores)


def test_an_engine_that_hangs_is_stopped(tmp_path):
    assert failure(tmp_path, "time.sleep(600)", seconds=0.3).code == "serve-timed-out"


def test_nothing_is_left_after_an_answer(tmp_path):
    body = f"{_STARTS_CHILDREN}    answer['folder'] = os.getcwd()"
    answer = ask_worker("json", worker_file(tmp_path, body), request_for(tmp_path))
    assert not alive(tmp_path) and not Path(answer["folder"]).exists()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_is_left_when_weighbridge_is_stopped(tmp_path, ending):
    worker = worker_file(tmp_path, f"{_STARTS_CHILDREN}    time.sleep(600)")
    program = (
        "import signal, sys; from tests.runtimes.test_engine_process import *; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "ask_worker('json', sys.argv[1], request_for(sys.argv[2]))"
    )
    command, variables = (
        [sys.executable, "-c", program, worker, tmp_path],
        os.environ | {"TMPDIR": str(tmp_path)},
    )
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=variables, stderr=subprocess.DEVNULL
    ) as parent:
        wait_for((tmp_path / "pids").exists)
        assert len(alive(tmp_path)) == 3
        parent.send_signal(ending)
    wait_for(lambda: not alive(tmp_path))


def test_the_path_may_name_an_environment(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").symlink_to(sys.executable)
    worker = worker_file(tmp_path, "answer['python'] = sys.executable")
    answer = ask_worker("json", worker, request_for(tmp_path, runtime_path=tmp_path))
    assert answer["python"] == str(tmp_path / "bin" / "python")


def test_vllm_is_kept_private_whatever_the_user_has_set(tmp_path, monkeypatch):
    private = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    private |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "DO_NOT_TRACK": "1"}
    for name in private:
        monkeypatch.setenv(name, "0")
    (tmp_path / "vllm.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(engine.worker, "__file__", worker_file(tmp_path, "answer.update(os.environ); 1 / 0"))
    with pytest.raises(EngineError) as raised:
        engine.score(request_for(tmp_path))
    assert {name: raised.value.answer[name] for name in private} == private
