"""Spreads jobs over the cores, in forked processes. Threads would share the interpreter's lock."""

import gc
import math
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

Progress = Callable[[int], None]


def usable_cores() -> int:
    """Return the cores that this process may run on, or its container's CPU limit if that is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # With no limit, the quota is `max`.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def forkable_cores() -> int:
    """Return how many processes `spread` may use. A fork could inherit a lock that another thread holds."""
    return usable_cores() if sys.platform == "linux" and threading.active_count() == 1 else 1


def spread[J, R](
    work: Callable[[J, Progress], R], jobs: Sequence[J], processes: int, progress: Progress
) -> Generator[R]:
    """Yield the result of each job, in order. The processes take turns, and this one is the first of them.

    Close every connection that `work` uses beforehand. The jobs of a process that fails are done here, so an error
    is always raised from here.
    """
    with ExitStack() as stack:
        answers: dict[int, BinaryIO] = {}
        for turn in range(1, processes):
            with suppress(OSError):  # There may be a limit on processes.
                answers[turn] = _start(work, jobs[turn::processes], stack)
        for number, job in enumerate(jobs):
            answer = None
            if pipe := answers.get(number % processes):
                with suppress(EOFError, pickle.UnpicklingError):
                    answer = pickle.load(pipe)
            if answer:
                progress(answer[0])
            yield answer[1] if answer else work(job, progress)


def _start[J, R](work: Callable[[J, Progress], R], jobs: Sequence[J], stack: ExitStack) -> BinaryIO:
    reading, writing = os.pipe()
    answers = stack.enter_context(os.fdopen(reading, "rb"))
    with os.fdopen(writing, "wb") as pipe:
        if pid := os.fork():
            stack.callback(_end, pid)
            return answers
        try:
            gc.freeze()  # A collection would copy every shared page, and could close the parent's connections.
            answers.close()  # If the parent is killed, the next answer then ends this process.
            for job in jobs:
                steps: list[int] = []
                result = work(job, steps.append)
                pickle.dump((sum(steps), result), pipe)
                pipe.flush()
        finally:
            os._exit(0)  # With no traceback, and none of the parent's clean-up.


def _end(pid: int) -> None:
    with suppress(OSError):  # If SIGCHLD is ignored, the kernel has reaped it.
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
