"""Opening and closing connections to Oracle.

Oracle commits an open transaction at a clean logoff, and rolls it back when the socket just closes. The driver rolls
back before it logs off only if it knows of a transaction, and after a call that timed out it does not. So in thin
mode every connection is made unable to log off, and `close` lifts that once a rollback has succeeded.
"""

import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, SecretStr

from nats_sinks.config.base import ConfigPath
from nats_sinks.errors import CustodyError, StoreUnavailable, missing_extra
from nats_sinks_sql.options import SqlOptions
from nats_sinks_sql.reserved import ORACLE_WORDS

try:
    import oracledb as oracledb
except ImportError:
    raise missing_extra("oracle", "oracledb") from None

_REFUSED_LOGIN = {"ORA-01017", "ORA-28000", "ORA-28001"}
# Native Network Encryption, as the driver and as the server report it, and passwords with only a 10G verifier.
_NEEDS_THICK_MODE = re.compile("DPY-3001|ORA-12660|DPY-3015")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 900
_ADDRESS_SECONDS = 5
_CLOSE_TIMEOUT_MS = 1000  # On a stalled link, closing would wait out the whole deadline again.
_CACHED_STATEMENTS = 40  # Each is an open cursor, and OPEN_CURSORS can be as low as 50.


def _checked_dsn(dsn: str) -> str:
    if "@" in dsn or re.search(r"(password|pwd|secret)\s*=", dsn, re.IGNORECASE) or not dsn.strip():
        raise ValueError("must be host:port/service, a descriptor or a TNS alias; the login goes in user and password")
    return dsn.strip()


def _checked_user(user: str) -> str:
    if "/" in user and not re.fullmatch('"[^"]*"', user):  # A habit from SQL*Plus: user/password.
        raise ValueError("must be the user's name alone; the password goes in password, password_env or password_file")
    return user


class OracleOptions(SqlOptions):
    dsn: Annotated[str, AfterValidator(_checked_dsn)]
    user: Annotated[str, AfterValidator(_checked_user)]
    config_dir: ConfigPath | None = None
    """The directory of tnsnames.ora."""
    wallet_location: ConfigPath | None = None
    """The directory of ewallet.pem, for mTLS."""
    wallet_password: SecretStr | None = None
    wallet_password_env: str | None = None
    wallet_password_file: ConfigPath | None = None
    thick_mode: bool = False
    """Connect through Oracle Instant Client, which Native Network Encryption needs."""

    @classmethod
    def reserved_among(cls, names: list[str]) -> set[str]:
        return ORACLE_WORDS.intersection(names)


def error_code(error: BaseException) -> str:
    return str(getattr(error.args[0] if error.args else None, "full_code", ""))


def _cause(error: BaseException) -> str:
    return " ".join(line for line in str(error).split("\n") if not line.startswith("Help:")).rstrip(".")


class Login:
    """Opens connections, each within the deadline."""

    def __init__(self, options: OracleOptions, database: str) -> None:
        self._options, self._database = options, database
        self._refusal: tuple[str | None, float, StoreUnavailable] | None = None
        self._pause = _FIRST_PAUSE_SECONDS
        self._last_answered = options.dsn

    def connect(self) -> oracledb.Connection:
        """A refused password is tried again only slowly, or the account would lock. A new one is tried at once."""
        password = self._options.secret("password")
        if self._refusal and self._refusal[0] == password and time.monotonic() < self._refusal[1]:
            raise self._refusal[2].with_traceback(None)
        self._choose_mode()
        try:
            db = self._connect_to_any_address(password)
        except (oracledb.Error, OSError) as error:
            cause, advice = _cause(error) or "no answer", "Check it, sink.dsn, user and password"
            if _NEEDS_THICK_MODE.search(cause) and not self._options.thick_mode:
                advice = "Install Oracle Instant Client and set sink.thick_mode = true"
            failure = StoreUnavailable(f"Cannot connect to {self._database}: {cause}. {advice}.")
            if error_code(error) in _REFUSED_LOGIN:
                self._refusal = password, time.monotonic() + self._pause, failure
                self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            raise failure from None
        self._refusal, self._pause = None, _FIRST_PAUSE_SECONDS
        db.call_timeout = max(1, int(self._options.timeout_seconds * 1000))
        return db

    def _choose_mode(self) -> None:
        """Left to choose, the driver makes every login wait for the process's first, which may never end."""
        options = self._options
        try:
            if not options.thick_mode:
                oracledb.enable_thin_mode()  # type: ignore[no-untyped-call]
            elif oracledb.is_thin_mode():
                oracledb.init_oracle_client(config_dir=str(options.config_dir) if options.config_dir else None)
        except oracledb.Error as error:
            advice = "Give every Oracle store of one command the same sink.thick_mode"
            if error_code(error).startswith("DPI-"):
                advice = "sink.thick_mode needs Oracle Instant Client 19 or later, found by ldconfig or LD_LIBRARY_PATH"
            raise CustodyError(f"Cannot connect to {self._database}: {_cause(error)}. {advice}.") from None

    def _connect_to_any_address(self, password: str | None) -> oracledb.Connection:
        """The driver moves on from an address that refuses, or drops packets, but not from a listener that hangs."""
        options = self._options
        deadline = time.monotonic() + options.timeout_seconds
        config_dir = options.config_dir and str(options.config_dir)
        alone = [] if options.thick_mode else _each_address_alone(options.dsn, config_dir)
        patience = min(_ADDRESS_SECONDS, options.timeout_seconds / max(3, len(alone) + 1))
        settings = {
            "user": options.user,
            "password": password,
            "config_dir": config_dir,
            "wallet_location": options.wallet_location and str(options.wallet_location),
            "wallet_password": options.secret("wallet_password"),
            "tcp_connect_timeout": patience,
            "expire_time": 1,
            "stmtcachesize": _CACHED_STATEMENTS,
        }
        # The first address comes last, since it is the one that the whole DSN has most likely just waited for.
        dsns = list(dict.fromkeys([self._last_answered, options.dsn, *alone[1:], *alone[:1]]))
        for dsn in dsns:
            attempt = _Attempt(dsn, settings)
            if dsn == dsns[-1] or attempt.finds_listener(patience):
                break
            attempt.abandon()
        self._last_answered = options.dsn
        db = attempt.connection(deadline - time.monotonic())
        self._last_answered = dsn
        return db


class _Attempt:
    """A login in a thread of its own, since the driver's timeout covers only the TCP handshake."""

    def __init__(self, dsn: str, settings: dict[str, Any]) -> None:
        self._login: Future[oracledb.Connection] = Future()
        self._answered, self._progressed = threading.Event(), threading.Event()
        threading.Thread(target=self._log_in, args=[dsn, settings], daemon=True).start()

    def _log_in(self, dsn: str, settings: dict[str, Any]) -> None:
        # The connection keeps its first callback for good, so that must not refer back to the connection.
        callback = partial(_note_answer, self._answered, self._progressed)
        try:
            db = oracledb.connect(dsn, **settings, round_trip_callback=callback)
            db.round_trip_callback = _refuse_logoff
            self._login.set_result(db)
        except Exception as error:
            self._login.set_exception(error)
        self._progressed.set()

    def finds_listener(self, seconds: float) -> bool:
        self._progressed.wait(seconds)
        return self._answered.is_set()

    def connection(self, seconds: float) -> oracledb.Connection:
        try:
            return self._login.result(seconds)
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        self._login.add_done_callback(_close_abandoned)


def _note_answer(answered: threading.Event, progressed: threading.Event, round_trip: str) -> None:
    if round_trip != "connect":  # The listener has accepted that one, then.
        answered.set()
        progressed.set()


def _each_address_alone(dsn: str, config_dir: Any) -> list[str]:
    """Return a descriptor for each address, if the DSN has several to choose from."""
    params = oracledb.ConnectParams(config_dir=config_dir)
    params.parse_connect_string(dsn)
    descriptor = params.get_connect_string() or ""
    if "SOURCE_ROUTE" in descriptor:  # Its addresses are hops of one route.
        return []
    descriptors = []
    for description in _clauses(descriptor, "DESCRIPTION"):
        addresses = list(_clauses(description, "ADDRESS"))
        rest = description
        for clause in [*_clauses(description, "ADDRESS_LIST"), *addresses]:
            rest = rest.replace(clause, "")
        descriptors += [f"{rest[:-1]}{address})" for address in addresses]
    return descriptors if len(descriptors) > 1 else []


def _clauses(descriptor: str, name: str) -> Iterator[str]:
    """Yield each `(NAME=...)`, up to its matching parenthesis."""
    for opening in re.finditer(rf"\({name}=", descriptor):
        depth = 0
        for end in range(opening.start(), len(descriptor)):
            depth += {"(": 1, ")": -1}.get(descriptor[end], 0)
            if depth == 0:
                yield descriptor[opening.start() : end + 1]
                break


def _close_abandoned(login: Future[oracledb.Connection]) -> None:
    if login.exception() is None:
        close(login.result())


def _refuse_logoff(round_trip: str) -> None:
    """Make the driver close the socket without a logoff, also at garbage collection and at interpreter exit."""
    if round_trip == "logoff":
        raise ConnectionAbortedError("a logoff could commit an open transaction")


def close(db: oracledb.Connection) -> None:
    """Roll back and log off. If the rollback fails, never log off."""
    with suppress(oracledb.Error, OSError):
        db.call_timeout = min(db.call_timeout or _CLOSE_TIMEOUT_MS, _CLOSE_TIMEOUT_MS)
        try:
            db.rollback()
            db.round_trip_callback = None
        except oracledb.Error, OSError:
            if not db.thin:
                threading.Thread(target=_close_once_rolled_back, args=[db], daemon=True).start()
                return
            db.call_timeout = 1  # The driver may try its own rollback. It drops a socket that stays silent.
        db.close()


def _close_once_rolled_back(db: oracledb.Connection) -> None:
    """Thick mode cannot drop its socket, so keep the connection until it has rolled back or is dead."""
    while db.is_healthy():
        with suppress(oracledb.Error):
            db.rollback()
            break
        time.sleep(1)
    with suppress(oracledb.Error):
        db.close()
