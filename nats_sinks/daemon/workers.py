"""Processes that run one function from bytes to bytes. Threads would share the interpreter's lock.

A process that is forked from the running daemon could inherit a held lock, a socket, or a data key and its nonce
counter. So the daemon forks once, before it has any of those. That child, the forker, does nothing but fork workers.
"""

import asyncio
import gc
import mmap
import os
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path

SLOT_BYTES = 2**20

_SLOTS = 12
_NUMBER = struct.Struct("I")

Work = Callable[[memoryview], bytes]


class Worker:
    """The daemon's end of one worker process. Use it in a `with` block.

    Jobs and answers pass in order through shared memory. The socket carries only their sizes, so no write blocks.
    """

    def __init__(self, channel: socket.socket, slots: list[memoryview]) -> None:
        self._channel = channel
        self._to_fill, self._to_read = cycle(slots), cycle(slots)
        self._readable = asyncio.Event()
        self._started = False
        self.unanswered = 0

    def __enter__(self) -> Worker:
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel.fileno(), self._readable.set)
        return self

    def __exit__(self, *exception: object) -> None:
        asyncio.get_running_loop().remove_reader(self._channel.fileno())
        self._channel.close()

    @property
    def has_room(self) -> bool:
        """False until the process has started: before that, the one that it replaces may still write to the slots."""
        return self._started and self.unanswered < _SLOTS

    def send(self, job: bytes) -> None:
        next(self._to_fill)[: len(job)] = job
        self.unanswered += 1
        with suppress(ConnectionError):  # `receive` will say so.
            self._channel.send(_NUMBER.pack(len(job)))

    async def receive(self, seconds: float) -> list[memoryview] | None:
        """Return the next answers, or None if none come in time. Raises EOFError if the process has ended.

        They are valid until the next `send`. An answer is empty if the job failed or its answer did not fit.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._readable.wait()
        woken = self._readable.is_set()
        self._readable.clear()
        try:
            sizes = self._channel.recv(_SLOTS * _NUMBER.size)
        except BlockingIOError:
            return [] if woken else None
        except ConnectionError:
            sizes = b""
        if not sizes:
            raise EOFError
        if not self._started:
            self._started = True
            return []
        self.unanswered -= len(sizes) // _NUMBER.size
        return [next(self._to_read)[:size] for (size,) in _NUMBER.iter_unpack(sizes)]


class Forker:
    """Starts and replaces `count` workers. Make it before any thread or job. All end when their daemon does."""

    def __init__(self, work: Work, count: int) -> None:
        self.count = count
        self._slots = [[memoryview(mmap.mmap(-1, SLOT_BYTES)) for _ in range(_SLOTS)] for _ in range(count)]
        self._control, theirs = socket.socketpair()
        with theirs:
            self._pid = _fork(lambda: _fork_on_request(work, self._slots, theirs))

    def start_worker(self, number: int) -> Worker:
        """Start a worker, in place of any with that number. Raises OSError if the forker has ended."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [_NUMBER.pack(number)], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return Worker(ours, self._slots[number])

    def close(self) -> None:
        with self._control, suppress(OSError):  # If SIGCHLD is ignored, the kernel reaps it.
            self._control.shutdown(socket.SHUT_RDWR)
            os.kill(self._pid, signal.SIGCONT)  # Even a frozen one must end its workers.
            os.waitpid(self._pid, 0)


def _fork(life: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        life()
    finally:
        os._exit(0)  # With no traceback, and none of the parent's clean-up.


def _leave_parent(keeping: socket.socket) -> None:
    """Drop the descriptors and signal handlers that a fork brought along."""
    gc.freeze()  # A collection would copy every shared page, and could close a descriptor whose number is reused.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # A terminal and systemd signal the whole group.
        signal.signal(number, signal.SIG_IGN)
    for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        if descriptor > 2 and descriptor != keeping.fileno():
            with suppress(OSError):  # One was the listing's own.
                os.close(descriptor)


def _fork_on_request(work: Work, slots: list[list[memoryview]], control: socket.socket) -> None:
    _leave_parent(keeping=control)
    pids: dict[int, int] = {}
    try:
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, _NUMBER.size, 1)
            if not request:
                return
            (number,) = _NUMBER.unpack(request)
            if number in pids:
                _kill(pids.pop(number))
            # If the fork fails, the daemon sees a worker that has ended, and asks again.
            with socket.socket(fileno=descriptors[0]) as channel, suppress(OSError):
                pids[number] = _fork(partial(_serve, work, slots[number], channel))
    finally:
        for pid in pids.values():
            _kill(pid)


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _serve(work: Work, slots: list[memoryview], channel: socket.socket) -> None:
    _leave_parent(keeping=channel)
    channel.send(_NUMBER.pack(0))  # It has started.
    for slot in cycle(slots):
        if not (size := channel.recv(_NUMBER.size)):
            return
        try:
            answer = work(slot[: _NUMBER.unpack(size)[0]])
            slot[: len(answer)] = answer
        except Exception:  # Or the answer does not fit. The daemon does the job again, and meets any error itself.
            answer = b""
        channel.send(_NUMBER.pack(len(answer)))
