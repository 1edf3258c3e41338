"""Stages that run at the same time on one set of threads."""

import threading
import time
from concurrent.futures import CancelledError, Future

import pytest

from weighbridge.execution.cluster import open_runner
from weighbridge.execution.runner import Threads, awaited
from weighbridge.execution.slots import taking_turns


def test_stages_together_use_no_more_threads_than_asked_for():
    runner, running, most = Threads(3), set(), []

    def task(number):
        running.add(threading.get_ident())
        most.append(len(running))
        time.sleep(0.001)
        running.remove(threading.get_ident())
        return number

    with runner.beside(lambda: list(runner.map(task, range(100)))) as other:
        assert list(runner.map(task, range(100))) == other() == list(range(100))
    assert max(most) == 3


def test_a_task_that_waits_for_another_stage_lends_it_the_only_thread():
    runner, answer, is_waiting = Threads(1), Future(), threading.Event()

    def wait(_):
        is_waiting.set()
        return awaited(answer)

    with runner.beside(lambda: list(runner.map(wait, [None]))) as waited:
        is_waiting.wait()
        list(runner.map(answer.set_result, ["written"]))
        assert waited() == ["written"]


@pytest.mark.parametrize(("sizes", "at_once"), [([1, 100_000], 1), ([1, 200_000], 2)])
def test_tasks_on_small_tensors_run_one_at_a_time(sizes, at_once):
    running, most = set(), []

    def task(number):
        with taking_turns(sizes):
            running.add(number)
            time.sleep(0.005)
            most.append(len(running))
            running.remove(number)

    list(Threads(2).map(task, range(20)))
    assert max(most) == at_once


@pytest.mark.parametrize("workers", [1, 3])
def test_small_tasks_that_wait_for_another_stage_lend_it_their_turn(workers):
    runner, answer, is_waiting = Threads(workers), Future(), threading.Event()

    def wait(_):
        with taking_turns([1]):
            is_waiting.set()
            return awaited(answer)

    def write(text):
        with taking_turns([1]):
            answer.set_result(text)

    with runner.beside(lambda: list(runner.map(wait, range(8)))) as waited:
        is_waiting.wait()
        list(runner.map(write, ["written"]))
        assert waited() == ["written"] * 8


def test_an_error_stops_the_other_stage():
    runner, started, stopped = Threads(2), threading.Event(), []

    def endless():
        try:
            for _ in runner.map(lambda _: started.set(), iter(int, 1)):
                pass
        except CancelledError:
            stopped.append(True)

    with pytest.raises(KeyboardInterrupt), runner.beside(endless):
        started.wait()
        raise KeyboardInterrupt
    assert stopped


@pytest.mark.parametrize(
    ("cores", "asked", "given"), [(2, 16, 2), (16, 3, 3), (200, None, 32), (200, 100, 100)]
)
def test_there_are_never_more_threads_than_cores(monkeypatch, cores, asked, given):
    monkeypatch.setattr("weighbridge.execution.runner.usable_cores", lambda: cores)
    with open_runner(asked, None) as runner:
        assert runner.workers == given
