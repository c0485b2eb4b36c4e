"""Every use of nats-py's private parts. pyproject.toml bounds its version for this file's sake."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal
from urllib.parse import unquote

import nats.aio.client
import orjson
from nats.aio.client import Client, Srv
from nats.errors import ProtocolError
from nats.protocol.parser import Parser

from nats_sinks.jetstream.answers import Answers
from nats_sinks.jetstream.framing import Framer, Frames
lazy from nats_sinks.jetstream.websocket import WebSocketTransport

# With the stock 32 kB, asyncio pauses and resumes the socket at every read. Much more would outgrow the cache.
nats.aio.client.DEFAULT_BUFFER_SIZE = 2**18


class _Tap(Parser):
    """Takes our pulls' frames before nats-py's parser sees them."""

    def __init__(
        self,
        client: Client,
        framer: Framer,
        answers: Answers,
        on_frames: Callable[[Frames], None],
        on_reset: Callable[[], None],
    ) -> None:
        self._framer, self._answers, self._on_frames, self._on_reset = framer, answers, on_frames, on_reset
        super().__init__(client)  # type: ignore[no-untyped-call, unused-ignore]

    def reset(self) -> None:
        """nats-py calls this whenever the connection is lost or made anew."""
        super().reset()
        self._framer.reset()
        self._on_reset()

    async def parse(self, data: bytes = b"") -> None:
        try:
            frames = self._framer.feed(data, time.time_ns())
        except ValueError as error:
            raise ProtocolError from error
        if frames.deliveries or frames.statuses:
            self._on_frames(frames)
        if frames.other and (other := self._answers.take(frames.other)):
            await super().parse(b"".join(other))


class _Client(Client):
    async def _connect_to_server(self, s: Srv) -> None:
        if s.uri.scheme not in ("ws", "wss"):
            return await super()._connect_to_server(s)
        s.last_attempt = time.monotonic()
        if self._transport is not None:
            self._transport.close()  # type: ignore[no-untyped-call, unused-ignore]
        self._transport = transport = WebSocketTransport()
        self._transport_encrypted = self._tls_required
        name = self.options.get("tls_hostname") or s.tls_name or s.uri.hostname
        async with asyncio.timeout(self.options["connect_timeout"]):
            return await transport.open(s.uri, self.ssl_context if self._tls_required else None, name)

    def _connect_command(self) -> bytes:
        """nats-py sends a login from the URL without undoing its percent-encoding."""
        command = super()._connect_command()
        if self.options["password"] is not None or self.options["token"] is not None:
            return command
        fields = orjson.loads(command.removeprefix(b"CONNECT"))
        fields |= {key: unquote(fields[key]) for key in ("user", "pass", "auth_token") if fields.get(key)}
        return b"CONNECT %b\r\n" % orjson.dumps(fields)


def tapped_client(
    framer: Framer, answers: Answers, on_frames: Callable[[Frames], None], on_reset: Callable[[], None]
) -> Client:
    client = _Client()
    client._ps = _Tap(client, framer, answers, on_frames, on_reset)
    return client


def write_now(client: Client, commands: bytes) -> bool:
    """Write whole commands to this connection or not at all: nats-py would keep them for the next one."""
    if not (client.is_connected and client._transport):
        return False
    try:
        client._transport.write(commands)
    except OSError, RuntimeError:  # The socket has closed, and the reader is about to notice.
        return False
    return True


def ping_now(client: Client) -> asyncio.Future[bool] | None:
    """Return a future that is done once the server has read all that was written. If the link breaks, it never is."""
    if not write_now(client, b"PING\r\n"):
        return None
    pong: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
    client._pongs.append(pong)
    return pong


def subscriptions(client: Client) -> dict[bytes, bytes]:
    """Return the subject of each of nats-py's own subscriptions, by id."""
    return {b"%d" % number: each.subject.encode() for number, each in client._subs.items()}


def server_demands(client: Client, what: Literal["tls", "auth"]) -> bool:
    return bool(client._server_info.get(f"{what}_required"))


def is_dead(client: Client) -> bool:
    """Whether nats-py has given up: it closed, or the task that should read or reconnect has ended."""
    task = client._reconnection_task if client.is_reconnecting else client._reading_task
    return client.is_closed or (task is not None and task.done())
