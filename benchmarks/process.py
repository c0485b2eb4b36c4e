"""Runs one contender, and reads the CPU time and memory of its process tree from /proc."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Self

from benchmarks import BenchmarkError

_EXIT_SECONDS = 60
_PSS_SECONDS = 0.25  # Reading it walks the page tables, which would slow the contender if done at each sample.


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")  # utime and stime


def _peak_rss(pid: int) -> int:
    # Not getrusage: a child's ru_maxrss starts at the size of the process that forked it.
    _, found, rest = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    return int(rest.split()[0]) * 1024 if found else 0


def _pss(pid: int) -> int:
    _, found, rest = Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")
    return int(rest.split()[0]) * 1024 if found else 0


def children(pid: int) -> list[int]:
    listings = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for listing in listings for child in listing.read_text().split()]


def descendants(pid: int) -> list[int]:
    """Return a process's children, theirs, and so on, parents first."""
    found = children(pid)
    for child in found:
        with suppress(OSError):  # It has ended.
            found += children(child)
    return found


class Process:
    def __init__(self, name: str, command: list[str], directory: Path, *, discard_output: bool = False) -> None:
        self.peak_rss = self.peak_pss = 0
        self._pss_at = 0.0
        self._name = name
        self._cpu: dict[int, float] = {}
        self._log = directory / "log.txt"
        # These would override the generated config, and could point a contender at a real server.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("NATS_SINKS_")}
        with self._log.open("wb") as log:
            output = subprocess.DEVNULL if discard_output else log
            self._child = subprocess.Popen(command, stdout=output, stderr=log, env=environment, process_group=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    @property
    def cpu_seconds(self) -> float:
        return sum(self._cpu.values())

    @property
    def own_cpu_seconds(self) -> float:
        """Without its children's."""
        return self._cpu.get(self._child.pid, 0)

    def sample(self) -> None:
        pids, rss = [self._child.pid], 0
        for pid in pids:
            with suppress(FileNotFoundError, ProcessLookupError):  # it ended meanwhile
                self._cpu[pid] = cpu_seconds(pid)
                rss += _peak_rss(pid)
                pids.extend(children(pid))
        self.peak_rss = max(self.peak_rss, rss)

    def sample_pss(self) -> None:
        """Add up proportional set sizes, in which a page that forked processes share counts once."""
        if time.monotonic() >= self._pss_at:
            self._pss_at = time.monotonic() + _PSS_SECONDS
            with suppress(FileNotFoundError, ProcessLookupError):  # one ended meanwhile
                self.peak_pss = max(self.peak_pss, sum(map(_pss, [self._child.pid, *descendants(self._child.pid)])))

    def exit_status(self) -> int | None:
        # Left unreaped, so that /proc still has its final CPU time.
        result = os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return None if result is None else result.si_status

    def wait_for_success(self, patience: float = _EXIT_SECONDS) -> None:
        """Keeps sampling to the end, so that work put off until shutdown is counted."""
        deadline = time.monotonic() + patience
        waiter = Thread(target=os.waitid, args=(os.P_PID, self._child.pid, os.WEXITED | os.WNOWAIT), daemon=True)
        waiter.start()
        while waiter.is_alive():
            if time.monotonic() > deadline:
                raise self.failure(f"did not exit within {patience} seconds")
            self.sample()
            waiter.join(0.01)  # wakes at the exit, so that short commands are timed exactly
        self.sample()
        if status := self.exit_status():
            raise self.failure(f"ended with status {status}")

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def failure(self, what: str) -> BenchmarkError:
        log = self.output()[-2000:].strip()
        return BenchmarkError(f"{self._name} {what}. Its output ends:\n{log or '(nothing)'}")
