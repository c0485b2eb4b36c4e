"""Publishes numbered messages, and remembers which of them JetStream confirmed."""

import re
import socket
import threading
from array import array
from contextlib import suppress
from itertools import cycle

from benchmarks.wire import frame
from campaign.messages import Messages

_WINDOW = 1000
_SILENCE_SECONDS = 3
_ANSWER = re.compile(rb'MSG \S+\.([0-9]+) 1 [0-9 ]+\r\n(?:\{"stream":"\w+", ?"seq": ?([0-9]+)\}|[^\r]*)\r\n')


class Publisher(threading.Thread):
    """Never sends a number twice, so that a second record of one is never the publisher's doing."""

    def __init__(self, ports: list[int], seed: int, stream: str, kind: type[Messages] = Messages) -> None:
        super().__init__(daemon=True)
        self._ports, self._messages, self._inbox = ports, kind(seed, stream), b"receipts." + stream.encode()
        self.sequences = array("Q")
        self.confirmed = 0
        self.target = 0
        """It publishes until this many are confirmed."""
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def run(self) -> None:
        for port in cycle(self._ports):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), _SILENCE_SECONDS) as link:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.sendall(b'CONNECT {"verbose":false,"headers":true,"no_responders":true}\r\n')
                link.sendall(b"SUB %b.* 1\r\n" % self._inbox)
                while not self._stopping.is_set():
                    before = self.confirmed
                    if before < self.target:
                        self._publish(link, min(_WINDOW, self.target - before))
                    if self.confirmed == before:
                        self._stopping.wait(0.3 if before < self.target else 0.02)
            if self._stopping.wait(0.05):
                return

    def _publish(self, link: socket.socket, count: int) -> None:
        first, make = len(self.sequences), self._messages.make
        self.sequences.extend([0] * count)
        link.sendall(b"".join([frame(*make(n), b"%b.%d" % (self._inbox, n)) for n in range(first, first + count)]))
        data = b""
        while count:
            if not (more := link.recv(2**18)):
                raise ConnectionResetError
            if b"PING\r\n" in more:
                link.sendall(b"PONG\r\n")
            data, end = data + more, 0
            for answer in _ANSWER.finditer(data):
                number, end = int(answer[1]), answer.end()
                count -= number >= first
                if answer[2] and not self.sequences[number]:
                    self.sequences[number] = int(answer[2])
                    self.confirmed += 1
            data = data[end:]
