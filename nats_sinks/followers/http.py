"""POSTs records as lines of JSON. No message has the URL's path, a secret, or anything that the far side said."""

import asyncio
import re
import time
from contextlib import closing, suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import partial
from hashlib import sha256
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlsplit

from nats_sinks import __version__
from nats_sinks.common.retry import Retrier
from nats_sinks.config.followers import HttpConfig
from nats_sinks.config.model import Config
from nats_sinks.config.tls import tls_context
from nats_sinks.errors import ConfigError, StoreUnavailable
from nats_sinks.followers.chunks import Chunk, RecordFollower, Refused

# Only these blame the content. Any other status may be mended on either side, so its records are held.
_REFUSALS = (400, 413, 422)
_ADVICE = {
    3: "Redirects are not followed: set url to the final address",
    4: "Check url and the token",
    5: "Check that server",
}
_MAX_RETRY_AFTER_SECONDS = 3600
_MAX_ANSWER_BYTES = 2**16


def retry_after_seconds(value: str, now: float) -> float:
    """Read a Retry-After header, which has seconds or a date. Anything else asks for no wait."""
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"[0-9]+", value := value.strip()):
            seconds = float(value)
        else:
            date = parsedate_to_datetime(value)
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    return max(0, min(seconds, _MAX_RETRY_AFTER_SECONDS))


class Endpoint:
    """One connection, kept open. Each new one reads the token and the certificates again."""

    def __init__(self, name: str, config: HttpConfig) -> None:
        self._key, self._config, self._url = f"followers.{name}", config, urlsplit(config.url)
        self._connection: HTTPConnection | None = None
        self._login: dict[str, str] = {}

    def prepare(self) -> HTTPConnection:
        """Raise ConfigError for a secret or a certificate that cannot be used. It does not connect."""
        config, url = self._config, self._url
        if (token := config.secret("token")) is not None:
            if not re.fullmatch(r"[ -~]+", token := token.strip()):
                raise ConfigError(f"{self._key}.token: must be one line of printable ASCII. Check it.")
            self._login = {config.token_header: token} if config.token_header else {"Authorization": f"Bearer {token}"}
        if url.scheme == "http":
            return HTTPConnection(url.hostname or "", url.port or 80, timeout=config.timeout_seconds)
        context = tls_context(self._key, config.tls_ca_file, config.tls_cert_file, config.tls_key_file)
        return HTTPSConnection(url.hostname or "", url.port or 443, timeout=config.timeout_seconds, context=context)

    def probe(self) -> str:
        try:
            with closing(self.prepare()) as connection:
                connection.connect()
        except OSError as error:
            raise self._unreachable(error) from None
        return f"{self._config.origin} takes connections; nothing was sent, so no login was tried"

    def post(self, body: bytes, headers: dict[str, str]) -> HTTPResponse:
        try:
            if self._connection:
                with suppress(ConnectionError, HTTPException):  # The far side may have closed it while it was idle.
                    return self._exchange(self._connection, body, headers)
            self.close()
            self._connection = self.prepare()
            self._connection.connect()
            return self._exchange(self._connection, body, headers)
        except (OSError, HTTPException) as error:
            self.close()
            raise self._unreachable(error) from None

    def _exchange(self, connection: HTTPConnection, body: bytes, headers: dict[str, str]) -> HTTPResponse:
        path = (self._url.path or "/") + (f"?{self._url.query}" if self._url.query else "")
        try:
            connection.request("POST", path, body, headers | self._login)
        except OSError as error:
            # A server that finds the body too large may answer and hang up before it has all of it.
            if isinstance(error, TimeoutError) or connection.sock is None:
                raise
        response = connection.getresponse()
        with suppress(OSError, HTTPException):
            response.read(_MAX_ANSWER_BYTES)
        if response.will_close or not response.isclosed() or response.status >= 300:
            response.close()
            self.close()
        return response

    def _unreachable(self, error: Exception) -> StoreUnavailable:
        cause = str(error) if isinstance(error, OSError) else "its answer is not HTTP"
        advice = f"Check that server, and url and the tls_* files of {self._key}"
        return StoreUnavailable(f"Cannot reach {self._config.origin}: {cause}. {advice}.")

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class HttpFollower(RecordFollower):
    def __init__(self, name: str, options: HttpConfig, config: Config, retrier: Retrier) -> None:
        super().__init__(name, config, retrier)
        self._origin, self._endpoint = options.origin, Endpoint(name, options)
        self._not_before = 0.0

    async def send(self, chunk: Chunk) -> dict[int, str]:
        while (wait := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        response = await self._thread.once(partial(self._post, chunk))
        status = response.status
        if 200 <= status < 300:
            return {}
        if status in _REFUSALS:
            raise Refused(f"HTTP status {status}")
        wait = retry_after_seconds(response.getheader("Retry-After", ""), time.time())
        self._not_before = time.monotonic() + wait
        advice = "It asks for a pause" if wait or status == 429 else _ADVICE.get(status // 100, _ADVICE[5])
        raise StoreUnavailable(f"{self._origin} answered with the HTTP status {status}. {advice}.")

    def _post(self, chunk: Chunk) -> HTTPResponse:
        body = b"\n".join([*chunk.lines, b""])
        headers = {
            "Content-Type": "application/x-ndjson",
            "User-Agent": f"nats-custody/{__version__}",
            "Idempotency-Key": sha256(body).hexdigest(),
            "Nats-Sinks-Log": chunk.log,
        }
        return self._endpoint.post(body, headers)

    def _release(self) -> None:
        self._endpoint.close()
        super()._release()
