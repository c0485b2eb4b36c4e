"""NATS over WebSocket, as a transport for nats-py.

Its own needs aiohttp, which would slow the start of every command, and queues what we must write at once.
"""

import asyncio
import ssl
from collections.abc import Iterable
from urllib.parse import ParseResult

from nats.aio.transport import TcpTransport
from wsproto import ConnectionType, WSConnection, events
from wsproto.utilities import ProtocolError

_READ_BYTES = 2**18


class WebSocketTransport(TcpTransport):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._socket = WSConnection(ConnectionType.CLIENT)
        self._received = bytearray()
        self._is_open = self._has_ended = False

    async def open(self, uri: ParseResult, tls: ssl.SSLContext | None, tls_name: str | None) -> None:
        port = uri.port or (443 if uri.scheme == "wss" else 80)
        self._io_reader, self._io_writer = await asyncio.open_connection(
            uri.hostname, port, ssl=tls, server_hostname=tls_name if tls else None, limit=_READ_BYTES
        )
        target = (uri.path or "/") + (f"?{uri.query}" if uri.query else "")
        self._send(events.Request(host=uri.netloc.rpartition("@")[2], target=target))
        while not self._is_open:
            await self._receive()
            if self._has_ended:
                raise ConnectionError("it does not speak WebSocket there")

    def _send(self, event: events.Event) -> None:
        assert self._io_writer
        try:
            self._io_writer.write(self._socket.send(event))
        except ProtocolError:
            raise ConnectionError("the WebSocket has closed") from None

    async def _receive(self) -> None:
        assert self._io_reader
        if not (data := await self._io_reader.read(_READ_BYTES)):
            self._has_ended = True
            return
        try:
            self._socket.receive_data(data)
        except ProtocolError:
            raise ConnectionError("it does not speak WebSocket there") from None
        for event in self._socket.events():
            if isinstance(event, events.BytesMessage):
                self._received += event.data
            elif isinstance(event, events.Ping):
                self._send(event.response())
            elif isinstance(event, events.AcceptConnection):
                self._is_open = True
            elif isinstance(event, events.CloseConnection | events.RejectConnection):
                self._has_ended = True

    def _take(self, size: int) -> bytes:
        taken = bytes(self._received[:size])
        del self._received[:size]
        return taken

    def write(self, payload: bytes) -> None:
        self._send(events.BytesMessage(payload))

    def writelines(self, payload: Iterable[bytes]) -> None:
        self.write(b"".join(payload))

    async def read(self, buffer_size: int) -> bytes:
        while not (self._received or self._has_ended):
            await self._receive()
        return self._take(buffer_size)

    async def readline(self) -> bytes:
        while not (b"\n" in self._received or self._has_ended):
            await self._receive()
        return self._take(self._received.find(b"\n") + 1 or len(self._received))

    def at_eof(self) -> bool:
        return self._has_ended and not self._received
