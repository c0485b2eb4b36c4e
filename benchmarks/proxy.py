"""A loopback TCP proxy that counts bytes and round trips."""

import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from select import select
from socketserver import BaseRequestHandler, ThreadingTCPServer


@contextmanager
def counting_proxy(host: str, port: int) -> Iterator[tuple[int, Counter[str]]]:
    """Its port, and counts that are complete on exit. A round trip is a request followed by a reply."""
    counts, lock, closing = Counter[str](), threading.Lock(), threading.Event()

    class Relay(BaseRequestHandler):
        def handle(self) -> None:
            client, awaits_reply = self.request, False
            with suppress(OSError), socket.create_connection((host, port), timeout=60) as server:
                for end in client, server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while not closing.is_set():
                    for source in select([client, server], [], [], 0.1)[0]:
                        if not (data := source.recv(1 << 16)):
                            return
                        is_request = source is client
                        with lock:
                            counts["bytes_sent" if is_request else "bytes_received"] += len(data)
                            if awaits_reply and not is_request:
                                counts["round_trips"] += 1
                        awaits_reply = is_request
                        (server if is_request else client).sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield listener.server_address[1], counts
        finally:
            closing.set()
            listener.shutdown()
