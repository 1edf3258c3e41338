"""Progress on stderr: bars on a terminal, and lines in a log. A library call shows neither."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# A short command leaves no line, and a long one is never silent for longer than the last of these.
_FIRST_LINE_SECONDS, _MOST_SILENT_SECONDS = 5.0, 30.0


@dataclass(eq=False)
class _Step:
    label: str
    total: int
    unit: str
    done: int = 0

    def __str__(self) -> str:
        if self.unit == "B":
            amounts = f"{size_text(self.done)} of {size_text(self.total)}"
        else:
            amounts = f"{self.done:,} of {self.total:,} {self.unit.strip().removesuffix('s')}s"
        return f"{self.label} {100 * self.done // max(self.total, 1)}% ({amounts})"


# Of the whole process, since a step may begin on any thread.
_shown = False
_running: list[_Step] = []


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    global _shown
    before, _shown = _shown, shown
    try:
        yield
    finally:
        _shown = before


def progress_shown() -> bool:
    return _shown


@contextmanager
def log_progress() -> Iterator[None]:
    """Lines come by the clock, so they also come during a step that counts nothing, or is stuck."""
    start, finished = time.monotonic(), threading.Event()

    def write_lines() -> None:
        pause = _FIRST_LINE_SECONDS
        while not finished.wait(pause):
            minutes, seconds = divmod(int(time.monotonic() - start), 60)
            steps = ", ".join(map(str, _running.copy())) or "working"
            sys.stderr.write(f"[{minutes}:{seconds:02d}] {steps}\n")
            pause = min(max(pause, (time.monotonic() - start) / 2), _MOST_SILENT_SECONDS)

    writer = threading.Thread(target=write_lines, daemon=True)
    writer.start()
    try:
        yield
    finally:
        finished.set()
        writer.join()


@contextmanager
def progress(label: str, total: int, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """Yields the function that advances the step. Any thread may call it."""
    if _shown:
        from tqdm import tqdm

        with tqdm(total=total, desc=label, unit=unit, unit_scale=unit == "B", leave=False, delay=0.3) as bar:
            yield bar.update
        return
    step = _Step(label, total, unit)

    def advance(amount: int) -> None:
        step.done += amount

    _running.append(step)
    try:
        yield advance
    finally:
        _running.remove(step)


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
