"""The connection to NATS: logging in, staying connected, and the JetStream API."""

import asyncio
import logging
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import nats.errors
from nats.aio.client import Client

from nats_sinks.common.strictjson import NOT_JSON, decode, encode
from nats_sinks.config.base import redact_url
from nats_sinks.config.transport import NatsConfig
from nats_sinks.errors import CustodyError, Denied, NatsUnavailable
from nats_sinks.jetstream import tap
from nats_sinks.jetstream.answers import SUBSCRIPTION, Answers
from nats_sinks.jetstream.framing import Framer, Frames
from nats_sinks.jetstream.login import login_options

REQUEST_SECONDS = 5.0
_SHARED_INBOX, _OWN_INBOX = "_INBOX", "_INBOX.custody"
_RECONNECT_SECONDS = 0.5
_REPEAT_ERROR_SECONDS = 60
_ELECTION_SECONDS = 10.0
_NO_LEADER = 10008
_VIOLATION = re.compile(r'permissions violation for (publish to|publish with reply of|subscription to) "(.*?)"')
_RESERVED_REPLY = "_R_.nats-custody-permission-check"
_FAILURES = (OSError, nats.errors.Error, TimeoutError)

logger = logging.getLogger(__name__)


class ApiError(CustodyError):
    """JetStream answered, and said no."""

    def __init__(self, subject: str, error: dict[str, Any]) -> None:
        self.code: int = error.get("err_code", 0)
        self.description = str(error.get("description"))
        super().__init__(f"JetStream refused {subject}: {self.description}.")


class _NoLeader(NatsUnavailable):
    """JetStream is there, and did nothing because an election is under way."""


def _read_answer(subject: str, body: bytes) -> dict[str, Any] | CustodyError:
    try:
        answer = decode(body)
    except NOT_JSON:
        answer = None
    if not isinstance(answer, dict):
        return NatsUnavailable(f"Something other than JetStream answered {subject}.")
    if error := answer.get("error"):
        refusal = ApiError(subject, error)
        if refusal.code == _NO_LEADER:
            return _NoLeader(str(refusal))
        return NatsUnavailable(str(refusal)) if error.get("code") == 503 else refusal
    return answer


def _subscribing(subjects: dict[bytes, bytes]) -> bytes:
    return b"".join(b"SUB %b %b\r\n" % (subject, number) for number, subject in subjects.items())


class Connection:
    client: Client

    def __init__(self, config: NatsConfig, *, reads_content: bool = False) -> None:
        # All users of an account share `_INBOX`. One more token lets permissions keep others from hearing artifacts.
        self.inbox_prefix = config.inbox_prefix or (_OWN_INBOX if reads_content else _SHARED_INBOX)
        self.config = config
        self.api_prefix = config.api_prefix or (f"$JS.{config.domain}.API" if config.domain else "$JS.API")
        self.epoch = 0
        """Changes whenever the connection does. Subscriptions and pulls of another epoch are gone."""
        self.on_frames: Callable[[Frames], None] = lambda frames: None
        self.on_denied_publish: Callable[[str], bool] = lambda subject: False
        """Gets the subject in lower case. It returns True if it will report the denial itself."""
        self.inbox_denied = False
        """The server has refused or ended a subscription on this connection."""
        self.denied: str | None = None
        """The last thing that the server said we lack permission for."""
        self._listeners: dict[object, set[tuple[str, str]]] = {}
        """The violations that each caller of `_violations_of` has heard so far."""
        self._subscriptions: dict[bytes, bytes] = {}
        self._deaf = False
        """The denied subscription is the one for the answers to requests."""
        self._last_error: Exception | None = None
        self._established = False
        self._told_at: dict[str, float] = {}
        self._requests: dict[asyncio.Timeout, str] = {}
        """The subject of each request that waits for its answer."""
        self._refused: set[asyncio.Timeout] = set()
        self._answers = Answers()

    async def __aenter__(self) -> Self:
        await self._connect()
        if self.inbox_prefix == _SHARED_INBOX and not self.config.inbox_prefix and await self._has_only_own_inbox():
            await self.__aexit__()
            self.inbox_prefix, self.denied = _OWN_INBOX, None
            await self._connect()
        return self

    async def _has_only_own_inbox(self) -> bool:
        """Say whether this is the daemon's login, with no more permissions than the daemon needs."""
        try:
            if await self.may_subscribe(f"{_SHARED_INBOX}.probe.*"):
                return False
            return await self.may_subscribe(f"{_OWN_INBOX}.probe.*")
        except NatsUnavailable:
            return False

    async def __aexit__(self, *exception: object) -> None:
        self._established = False
        await self._close()

    @property
    def address(self) -> str:
        url = self.client.connected_url
        return redact_url(url.geturl() if url else self.config.servers[0])

    @property
    def connected(self) -> bool:
        return self.client.is_connected

    @property
    def server_version(self) -> tuple[int, int, int]:
        version = self.client.connected_server_version
        return version.major, version.minor, version.patch

    @property
    def max_payload(self) -> int:
        return self.client.max_payload

    async def _connect(self) -> None:
        self._last_error, login = None, login_options(self.config)
        framer = Framer(self.config.stream, self.config.consumer)
        self.client = tap.tapped_client(framer, self._answers, lambda frames: self.on_frames(frames), self._next_epoch)
        try:
            await self.client.connect(
                self.config.servers,
                inbox_prefix=self.inbox_prefix,
                name=f"nats-custody {self.config.consumer}",
                error_cb=self._on_error,
                disconnected_cb=self._on_disconnect,
                reconnected_cb=self._on_reconnect,
                connect_timeout=3,
                ping_interval=5,
                # The first attempt fails fast, so that a wrong address or login is told at once.
                # But without `allow_reconnect`, one node that hangs up keeps nats-py from trying the others.
                allow_reconnect=len(self.config.servers) > 1,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                **login,
            )
        except (*_FAILURES, ValueError) as error:
            await self._close()
            raise self._explain(self._last_error or error) from None
        self.client.options.update(
            allow_reconnect=True, max_reconnect_attempts=-1, reconnect_time_wait=_RECONNECT_SECONDS
        )
        self._established, self._last_error = True, None

    def _explain(self, error: Exception) -> NatsUnavailable:
        servers, cause = (
            ", ".join(map(redact_url, self.config.servers)),
            str(error) or "it did not answer in time",
        )
        demands_tls = tap.server_demands(self.client, "tls")
        # The server hangs up as it refuses a login, and the reset can overtake its reason.
        hung_up = isinstance(error, ConnectionResetError | BrokenPipeError) and tap.server_demands(self.client, "auth")
        if "authoriz" in cause.lower() or "authentication" in cause.lower() or (hung_up and not demands_tls):
            advice = "Check nats.user and password, token, creds_file or nkey_seed_file"
            return NatsUnavailable(f"NATS at {servers} refused the login. {advice}.")
        about_tls = isinstance(error, ssl.SSLError | nats.errors.SecureConnWantedError) or "tls" in cause.lower()
        # Under TLS 1.3 a refused certificate can look like any other hang-up.
        if about_tls or demands_tls:
            return NatsUnavailable(f"TLS with NATS at {servers} failed: {cause}. Check the nats.tls_* files.")
        advice = "Check that it is running, and nats.url"
        if (isinstance(error, TimeoutError) or "expecting INFO" in cause) and not self.config.tls_handshake_first:
            advice += ". A server with handshake_first needs nats.tls_handshake_first"
        return NatsUnavailable(f"Cannot reach NATS at {servers}: {cause}. {advice}.")

    async def _close(self) -> None:
        # In a task of its own: during a reconnect it can raise CancelledError, which would pass for our own.
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(self.client.close(), return_exceptions=True), 2)

    def _next_epoch(self) -> None:
        self.epoch += 1
        self._subscriptions, self.inbox_denied, self._deaf = {}, False, False
        # Their answers are lost with the connection, and commits would wait behind them.
        for request in self._requests:
            if not request.expired():
                request.reschedule(0)

    async def _on_error(self, error: Exception) -> None:
        self._last_error, text = error, str(error).removeprefix("nats: ") or type(error).__name__
        if (violation := _VIOLATION.search(text.lower())) and self._on_violation(violation[1], violation[2], text):
            return
        # Each ACK and each inbox has a subject of its own, and would get a line of its own.
        kind, now = re.sub(r'(\$js\.ack|_inbox)[^"]*', r"\1", text.lower()), time.monotonic()
        self._told_at = {told: at for told, at in self._told_at.items() if now - at < _REPEAT_ERROR_SECONDS}
        if self._established and kind not in self._told_at:
            self._told_at[kind] = now
            logger.warning("NATS: %s", text)

    def _on_violation(self, action: str, subject: str, text: str) -> bool:
        """Pass a denial on to whom it concerns. Returns whether one of them will report it."""
        for heard in self._listeners.values():
            heard.add((action, subject))
        if action == "publish with reply of":
            return subject == _RESERVED_REPLY.lower()
        self.denied = text
        if action == "subscription to":
            self.inbox_denied = True
            if subject.encode() in map(bytes.lower, tap.subscriptions(self.client).values()):
                self._deaf = True
                self._refuse(list(self._requests))
            return True
        watched = self.on_denied_publish(subject)
        refused = self._refuse([each for each, asked in self._requests.items() if asked.lower() == subject])
        return watched or refused or bool(self._listeners)

    def _refuse(self, denied: list[asyncio.Timeout]) -> bool:
        """End the requests that the server has just denied, since no answer will come. Their callers say so."""
        for request in denied:
            self._refused.add(request)
            if not request.expired():
                request.reschedule(0)
        return bool(denied)

    def _denial(self, subject: str) -> Denied:
        action = f"subscribe to {self.inbox_prefix}.*.*" if self._deaf else f"publish to {subject}"
        return Denied(f"NATS at {self.address} reported a permissions violation for {action}: grant that.")

    async def _on_disconnect(self) -> None:
        if self._established:
            logger.warning("Lost the connection to NATS. Reconnecting, for as long as it takes.")

    async def _on_reconnect(self) -> None:
        self._last_error, self._told_at = None, {}
        logger.info("Reconnected to %s.", self.address)

    async def heal(self) -> None:
        """Connect anew if nats-py has given up, as it does after a server error or if its reader dies."""
        if tap.is_dead(self.client):
            await self._close()
            try:
                await self._connect()
            except CustodyError as error:  # A secret's file may be missing just now, while it is replaced.
                await self._on_error(error)
                await asyncio.sleep(_RECONNECT_SECONDS)
            else:
                await self._on_reconnect()

    def send(self, commands: bytes) -> bool:
        return tap.write_now(self.client, commands)

    def subscribe(self, subjects: dict[bytes, bytes]) -> bool:
        """Subscribe to subjects, each under its id, for as long as this connection lasts."""
        self._subscriptions |= subjects
        return self.send(_subscribing(subjects))

    async def subscribe_again(self) -> None:
        """Renew all subscriptions, since a grant does not bring back a denied one. The server ignores repeats."""
        commands = _subscribing(tap.subscriptions(self.client) | self._subscriptions)
        violations = await self._violations_of(commands, "our subscriptions")
        if not any(action == "subscription to" for action, _ in violations):
            self.inbox_denied = self._deaf = False

    def once_read(self, callback: Callable[[], None]) -> None:
        """Call back when the server has read all that was sent, and has reported any denial of it."""
        if pong := tap.ping_now(self.client):
            pong.add_done_callback(lambda _: callback())

    async def flush(self) -> None:
        """Wait until the server has read what was sent, if it can be reached."""
        with suppress(*_FAILURES):
            if self.connected:
                await self.client.flush(2)

    async def publish(self, subject: str, body: bytes) -> None:
        """Publish a message, and raise NatsUnavailable unless the server took it. No stream need have kept it."""
        await self.publish_all(b"PUB %b %d\r\n%b\r\n" % (subject.encode(), len(body), body), [subject])

    async def publish_all(self, commands: bytes, subjects: list[str]) -> None:
        """Do as `publish`, for whole commands that publish to those subjects."""
        violations = await self._violations_of(commands, "a message")
        for subject in subjects if violations else ():
            if ("publish to", subject.lower()) in violations:
                raise self._denial(subject)

    async def send_and_wait(self, commands: bytes, what: str) -> None:
        """Send commands, and raise NatsUnavailable unless the server has read and allowed them all."""
        for _, subject in await self._violations_of(commands, what):
            raise self._denial(subject)

    async def may_publish(self, subject: str) -> bool:
        """Ask whether we may publish to a subject. No subscriber or stream gets a message.

        The server checks the permission first, and then drops a message whose reply subject is a reserved one.
        """
        command = f"PUB {subject} {_RESERVED_REPLY} 0\r\n\r\n".encode()
        return ("publish to", subject.lower()) not in await self._violations_of(command, f"a check of {subject}")

    async def may_subscribe(self, subject: str) -> bool:
        command = f"SUB {subject} check\r\nUNSUB check\r\n".encode()
        return ("subscription to", subject.lower()) not in await self._violations_of(command, f"a check of {subject}")

    async def _violations_of(self, commands: bytes, what: str) -> set[tuple[str, str]]:
        """Send commands, and return the action and subject of each denial that came until the server had read them."""
        epoch, key = self.epoch, object()
        heard = self._listeners[key] = set()
        try:
            if not self.send(commands):
                raise ConnectionError
            await self.client.flush(int(REQUEST_SECONDS))
            if self.epoch != epoch:
                raise ConnectionError
        except _FAILURES:
            raise NatsUnavailable(f"NATS at {self.address} did not take {what}.") from None
        finally:
            del self._listeners[key]
        return heard

    @asynccontextmanager
    async def _requesting(self, subject: str) -> AsyncIterator[None]:
        """End the wait for an answer that cannot come, and raise NatsUnavailable with the cause of any failure."""
        if not self.connected:
            raise NatsUnavailable(f"Not connected to NATS at {self.address}.")
        if self._deaf:
            await self.subscribe_again()
            if self._deaf:
                raise self._denial(subject)
        try:
            async with asyncio.timeout(None) as request:
                self._requests[request] = subject
                try:
                    yield
                finally:
                    del self._requests[request]
        except nats.errors.NoRespondersError:
            raise self._nobody_answers(subject) from None
        except (*_FAILURES, RuntimeError):
            if request in self._refused:
                raise self._denial(subject) from None
            if not self.connected:
                raise NatsUnavailable(f"Not connected to NATS at {self.address}.") from None
            cause = f"It reported a {self.denied}: grant that" if self.denied else "It may be busy or have no leader"
            raise NatsUnavailable(f"NATS at {self.address} did not answer {subject}. {cause}.") from None
        finally:
            self._refused.discard(request)

    def _nobody_answers(self, subject: str) -> NatsUnavailable:
        advice = "Check that JetStream is on for this account, and nats.domain or api_prefix"
        return NatsUnavailable(f"Nothing at {self.address} answers {subject}. {advice}.")

    async def request(self, subject: str, body: bytes) -> bytes:
        async with self._requesting(subject):
            return (await self.client.request(subject, body, REQUEST_SECONDS)).data

    async def ask(self, subject: str, body: bytes) -> dict[str, Any]:
        """A request that JetStream answers with JSON."""
        if isinstance(answer := _read_answer(subject, await self.request(subject, body)), CustodyError):
            raise answer
        return answer

    async def ask_all(self, subject: str, requests: list[tuple[bytes, bytes]]) -> list[dict[str, Any] | CustodyError]:
        """Send header blocks and bodies in one write. Returns each one's answer, or what `ask` would raise for it."""
        inbox, expected = f"{self.inbox_prefix}.{self._answers.token}".encode(), self._answers.expect(len(requests))
        failure, target = self._nobody_answers(subject), subject.encode()
        commands = [
            b"HPUB %b %b.%d %d %d\r\n%b%b\r\n"
            % (target, inbox, number, len(block), len(block) + len(body), block, body)
            for number, (block, body) in zip(expected.numbers, requests, strict=True)
        ]
        try:
            async with self._requesting(subject), asyncio.timeout(REQUEST_SECONDS):
                if SUBSCRIPTION not in self._subscriptions:
                    self.subscribe({SUBSCRIPTION: inbox + b".*"})
                if not self.send(b"".join(commands)):
                    raise ConnectionError
                await expected.complete.wait()
        except NatsUnavailable as error:
            failure = error
        finally:
            self._answers.forget(expected)
        # Where nobody listens, the server answers with a status and no body.
        return [_read_answer(subject, body) if body else failure for body in map(expected.bodies.get, expected.numbers)]

    async def api(self, operation: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Call the JetStream API. It waits out an election, which would end a command or a daemon that is starting."""
        subject, request = f"{self.api_prefix}.{operation}", encode(body) if body else b""
        deadline = time.monotonic() + _ELECTION_SECONDS
        while time.monotonic() < deadline:
            with suppress(_NoLeader):
                return await self.ask(subject, request)
            await asyncio.sleep(0.25)
        return await self.ask(subject, request)
