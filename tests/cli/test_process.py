"""The command as a process: its streams, its signals and its log."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.support.fixtures import fixture, writable_copy
from weighbridge.execution import progress

COMMAND = [sys.executable, "-m", "weighbridge"]
MODEL = "compressed-tensors/w4a16-g128-sharded"
# The real entry point, which gets a signal as it imports a module.
INTERRUPTED_AT = """
import os, sys
module, number = sys.argv.pop(1), int(sys.argv.pop(1))
def watch(event, details):
    if event == "import" and details[0] == module:
        os.kill(os.getpid(), number)
sys.addaudithook(watch)
from weighbridge.cli.main import main
main()
"""


def redirected(redirection, *arguments):
    script = f'exec "$@" {redirection}'
    return subprocess.run(["sh", "-c", script, "sh", *COMMAND, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_pipe_that_nobody_reads_leaves_the_verdict_alone(tmp_path, is_sound):
    folder = writable_copy(MODEL, tmp_path)
    if not is_sound:
        next(folder.glob("model-*.safetensors")).unlink()
    reading, writing = os.pipe()
    os.close(reading)
    run = subprocess.run(
        [*COMMAND, "audit", folder, "--headers-only"], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (run.returncode, run.stderr) == (0 if is_sound else 1, b"")


def test_a_conversion_needs_no_stream(tmp_path):
    run = redirected("<&- >&- 2>&-", "convert", fixture(MODEL), tmp_path / "out", "--to", "humming")
    assert run.returncode == 0 and (tmp_path / "out" / "model.safetensors").is_file()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_is_lost_to_a_full_disk_is_an_error():
    run = redirected(">/dev/full", "inspect", fixture(MODEL), "--json")
    assert run.returncode == 2 and "No space left" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("module", "number"),
    [("typer", signal.SIGINT), ("numpy", signal.SIGINT), ("pydantic", signal.SIGTERM)],
)
def test_an_early_interruption_gives_one_line(module, number):
    run = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_AT, module, str(int(number)), "audit", fixture(MODEL)],
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    assert (run.returncode, run.stderr) == (130, "error: interrupted\n")


def test_a_log_gets_plain_lines_of_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0.01)
    log, deadline = "", time.monotonic() + 30
    with progress.log_progress(), progress.progress("writing", 4000) as advance:
        advance(1000)
        while "25%" not in log and time.monotonic() < deadline:
            time.sleep(0.01)
            log += capsys.readouterr().err
    assert re.search(r"^\[0:\d\d\] writing 25% \(1.0 kB of 4.0 kB\)$", log, re.MULTILINE) and "\r" not in log
