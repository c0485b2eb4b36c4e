"""Keeps one daemon running, as a service manager would, and notes the exits that we did not cause."""

import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.process import descendants

_ROOT = Path(__file__).resolve().parent.parent
_STOP_SECONDS = 30
_MOST_FAILURES = 10


class Exit(NamedTuple):
    code: int
    said: str
    failed_start: bool
    """By design, a daemon that cannot reach JetStream as it starts says so and exits."""


class Daemon(threading.Thread):
    process: subprocess.Popen[str]

    def __init__(self, command: list[str], log: Path) -> None:
        super().__init__(daemon=True)
        self._command, self._log = command, log
        self.exits: list[Exit] = []
        self.ready = False
        self.given_up = False
        self._expected: tuple[int, ...] = ()
        self._stopping = threading.Event()
        self._starting = threading.Lock()
        self._spawn()

    def _spawn(self) -> None:
        # A pipe, since a limit on file size would silence a log file.
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", cwd=_ROOT
        )
        self._expected = ()

    def run(self) -> None:
        while True:
            self._follow()
            self._stopping.wait(0.1)
            with self._starting:
                if self._stopping.is_set() or self.given_up:
                    return
                self._spawn()

    def _follow(self) -> None:
        last, crashed = "", False
        with self.process as process, self._log.open("a", buffering=1) as log:
            for line in process.stdout or ():
                log.write(line)
                last = line.strip()
                self.ready |= "Connected to" in line
                crashed |= "Traceback" in line
        was_ready, self.ready = self.ready, False
        if crashed or process.returncode not in self._expected:
            about_nats = "NATS" in last or "JetStream" in last or "$JS" in last
            said = ("After a traceback: " if crashed else "") + last
            self.exits.append(Exit(process.returncode, said, about_nats and not (was_ready or crashed)))
            failures = len([each for each in self.exits if not each.failed_start])
            self.given_up = "--accept" in last or failures >= _MOST_FAILURES

    def helpers(self) -> list[int]:
        with suppress(OSError):  # It has ended.
            return descendants(self.process.pid)
        return []

    @contextmanager
    def killed(self) -> Iterator[None]:
        """kill -9, and no restart until the block ends."""
        with self._starting:
            self._expected = (-signal.SIGKILL,)
            self.process.kill()
            self.process.wait()
            self.ready = False
            yield

    def terminate(self) -> None:
        with self._starting:
            # One that is still starting has no handler yet.
            self._expected = (0,) if self.ready else (0, -signal.SIGTERM)
            self.process.terminate()
            self.process.send_signal(signal.SIGCONT)
            try:
                self.process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()

    def stop(self) -> None:
        self._stopping.set()
        self.terminate()
        self.join()
