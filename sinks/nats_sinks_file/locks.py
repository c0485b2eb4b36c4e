"""One writer at a time. The kernel drops these locks when a process dies, so none is ever stale.

The daemon holds `daemon` for life, and `writer` while it writes. Whoever waits for `writer` holds `queue`.
The daemon sees that and steps aside, so a maintenance command and the daemon take turns.
"""

import errno
import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from nats_sinks.common.durable import open_private
from nats_sinks.errors import ConfigError, StoreUnavailable

_WAIT_SECONDS = 60


def refuse_root_in_others_store(directory: Path) -> None:
    with suppress(FileNotFoundError):
        if (owner := (directory / "writer.lock").stat().st_uid) != os.geteuid() == 0:
            raise ConfigError(f"User {owner} owns this store, and could not read root's files. Run as that user.")


class Lock:
    def __init__(self, directory: Path, name: str) -> None:
        self._path = directory / f"{name}.lock"
        self._descriptor = open_private(self._path, os.O_RDWR | os.O_CREAT)

    def try_take(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def take(self, seconds: float = _WAIT_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not self.try_take():
            if time.monotonic() > deadline:
                raise StoreUnavailable(f"Another process has held {self._path} for {seconds} s. Is it stuck?")
            time.sleep(0.005)

    def in_place(self) -> bool:
        """A lock on a file that was deleted or replaced keeps nobody out."""
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._descriptor)


class WriterLock:
    """The right to write, from creation until `close`."""

    def __init__(self, directory: Path) -> None:
        self._locks: list[Lock] = []
        try:
            for name in "queue", "writer":
                self._locks.append(Lock(directory, name))
                self._locks[-1].take()
            self._locks[0].release()
        except BaseException:
            self.close()
            raise

    def check_in_place(self) -> None:
        if not all(lock.in_place() for lock in self._locks):
            raise OSError(errno.ESTALE, "Its directory or a lock file was moved or deleted")

    def wanted(self) -> bool:
        """Whether someone is waiting."""
        if free := self._locks[0].try_take():
            self._locks[0].release()
        return not free

    def close(self) -> None:
        while self._locks:
            self._locks.pop().close()
