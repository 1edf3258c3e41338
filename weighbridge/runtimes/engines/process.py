"""A runtime in a process of its own: offline, within a time limit, and gone afterwards."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weighbridge.ir.findings import Finding
from weighbridge.runtimes.engines import launcher, supervisor
from weighbridge.runtimes.engines.interface import EngineError, Request, shortened

TIME_LIMIT_VARIABLE = "WEIGHBRIDGE_SERVE_SECONDS"
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # torch.distributed listens on these interfaces.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_LOG_END_BYTES = 300


@dataclass(frozen=True)
class Running:
    """A program that `started` runs. `process` ends when the program does, and has its exit status."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def wait(self, seconds: float) -> None:
        """Raises unless the program ends well, and in time."""
        try:
            if self.process.wait(seconds):
                raise self.crashed()
        except subprocess.TimeoutExpired:
            raise self.timed_out(seconds) from None

    def crashed(self) -> EngineError:
        message = f"{self.name} ended with status {self.process.returncode}, and gave no scores"
        return EngineError(Finding("serve-failed", "error", message, found=self._last_words()))

    def timed_out(self, seconds: float) -> EngineError:
        message = f"{self.name} gave no scores in {seconds:g} seconds, and was stopped"
        fix = f"If it only needs longer, set {TIME_LIMIT_VARIABLE}."
        return EngineError(Finding("serve-timed-out", "error", message, found=self._last_words(), fix=fix))

    def _last_words(self) -> str | None:
        with self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - _LOG_END_BYTES, 0))
            return shortened(log.read().decode(errors="replace")) or None


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="wb-") as folder:
        yield Path(folder)


@contextmanager
def started(
    name: str, command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None = None
) -> Iterator[Running]:
    """Runs a program in the scratch `folder`. After the block, it and all that it started are gone."""
    log = folder / "log"
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env={**os.environ, **_PRIVATE, "TMPDIR": str(folder), **(variables or {})},
            start_new_session=True,
        ) as process,
    ):
        # Leaving closes the supervisor's input, and waits for it.
        yield Running(name, process, log)


def ask_worker(
    package: str,
    worker: str,
    request: Request,
    settings: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The answer of the `score` function in the file `worker`, run by the Python that has `package`."""
    python = _find_python(package, request.runtime_path)
    if not request.path.is_dir():
        message = f"{package} loads only folders, and this checkpoint is one file"
        raise EngineError(
            Finding("serve-failed", "error", message, fix="Convert it with `convert --runtime`.")
        )
    return run_worker(package, python, worker, request, settings, variables)


def run_worker(
    package: str,
    python: Path,
    worker: str,
    request: Request,
    settings: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """`settings` add to the worker's request, and may replace its entries."""
    # As in an activated environment: engines call the build tools that were installed with them.
    search_path = {"PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()])}
    with scratch_folder() as folder:
        asked, answered = folder / "request.json", folder / "answer.json"
        asked.write_text(json.dumps(worker_request(package, request) | dict(settings or {})), "utf-8")
        command = (python, launcher.__file__, worker, asked, answered)
        with started(package, command, folder, search_path | dict(variables or {})) as running:
            running.wait(request.seconds)
        try:
            answer: dict[str, Any] = json.loads(answered.read_bytes())
        except (OSError, ValueError):
            raise running.crashed() from None
    if not answer.get("is_installed"):
        raise absent(package, f"{python} cannot import it")
    if "error" in answer:
        message = f"{package} cannot load and run this checkpoint"
        fix = "`weighbridge audit --runtime` may name the cause."
        raise EngineError(
            Finding("serve-failed", "error", message, found=shortened(answer["error"]), fix=fix), answer
        )
    return answer


def worker_request(package: str, request: Request) -> dict[str, Any]:
    return {
        "package": package,
        "path": str(request.path),
        "windows": request.windows,
        "top": request.top,
        "tensor_parallel": request.tensor_parallel,
        "use_gpu": request.use_gpu,
        "has_tokenizer": request.has_tokenizer,
    }


def absent(name: str, reason: str) -> EngineError:
    fix = "Install it in an environment of its own, and name that with --runtime-path."
    return EngineError(
        Finding("serve-runtime-absent", "error", f"{name} was not found", found=reason, fix=fix)
    )


def _find_python(package: str, given: Path | None) -> Path:
    """A link is not followed, since its place says which environment is meant."""
    if given is None:
        return Path(sys.executable)
    for candidate in (given, given / "bin" / "python", given / "python"):
        if found := shutil.which(candidate):
            return Path(found).absolute()
    raise absent(package, f"{given} is not a Python, or the folder of one")
