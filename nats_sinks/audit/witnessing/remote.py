"""Asks a witness (c2sp.org/tlog-witness) or a timestamp authority. No message has anything that either said."""

import re
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlsplit, urlunsplit

from nats_sinks import __version__
from nats_sinks.audit.subtrees import SubtreeRoots
from nats_sinks.config.followers import origin_of_url
from nats_sinks.config.witnesses import WitnessConfig
from nats_sinks.errors import ConfigError, IntegrityError, StoreUnavailable
from nats_sinks.ledger.commit import Commit, origin_of
from nats_sinks.ledger.note import base64_text, signature_line, split_note
from nats_sinks.ledger.proofs import consistency_spans
from nats_sinks.store.checks import read_batch
from nats_sinks.store.storage import Storage
lazy from nats_sinks.ledger.timestamp import TimestampRequest

ROLLBACK_ADVICE = (
    "The store was rolled back or rewritten. Put the right one back; or, after a deliberate restore, "
    "stop the daemon and run `nats-sink recover CONFIG --accept`"
)

_TIMEOUT_SECONDS = 10
_MAX_ANSWER_BYTES = 2**15
_MAX_ATTEMPTS = 5


class Rollback(IntegrityError):
    """A witness has signed something that the log did not grow from."""

    def __init__(self, log: str, why: str) -> None:
        super().__init__(f"ROLLBACK of log {log}: {why}. {ROLLBACK_ADVICE}.")
        self.why = why


class NotEnrolled(ConfigError):
    """The witness does not know a log, or its key."""


class _Answer(NamedTuple):
    status: int
    body: bytes


def _connection(url: str) -> HTTPConnection:
    parts = urlsplit(url)
    if parts.scheme == "https":
        return HTTPSConnection(parts.hostname or "", parts.port or 443, timeout=_TIMEOUT_SECONDS)
    return HTTPConnection(parts.hostname or "", parts.port or 80, timeout=_TIMEOUT_SECONDS)


def _unreachable(url: str, error: Exception) -> StoreUnavailable:
    cause = str(error) if isinstance(error, OSError) else "its answer is not HTTP"
    return StoreUnavailable(f"Cannot reach {origin_of_url(url)}: {cause}. Check that server, and its url in `ledger`.")


def probe(url: str) -> str:
    try:
        with closing(_connection(url)) as connection:
            connection.connect()
    except OSError as error:
        raise _unreachable(url, error) from None
    return f"{origin_of_url(url)} takes connections; nothing was sent"


def _post(url: str, body: bytes, content_type: str) -> _Answer:
    parts, headers = urlsplit(url), {"Content-Type": content_type, "User-Agent": f"nats-custody/{__version__}"}
    try:
        with closing(_connection(url)) as connection:
            connection.request("POST", urlunsplit(("", "", parts.path or "/", parts.query, "")), body, headers)
            with connection.getresponse() as response:
                return _Answer(response.status, response.read(_MAX_ANSWER_BYTES))
    except (OSError, HTTPException) as error:
        raise _unreachable(url, error) from None


def timestamped(url: str, note: str) -> str:
    """Return the note with a timestamp."""
    request = TimestampRequest(note)
    answer = _post(url, request.body, "application/timestamp-query")
    try:
        if answer.status != 200:
            raise ValueError(f"it answered with the HTTP status {answer.status}")
        return request.stamped_note(answer.body)
    except ValueError as error:
        raise StoreUnavailable(
            f"No timestamp from {origin_of_url(url)}: {error}. Check ledger.timestamp_url."
        ) from None


class Witness:
    """One witness, asked about the logs of one store."""

    def __init__(self, config: WitnessConfig, storage: Storage) -> None:
        parts = urlsplit(config.url)
        path = parts.path.rstrip("/").removesuffix("/add-checkpoint") + "/add-checkpoint"
        self._url, self.key, self._storage = parts._replace(path=path).geturl(), config.verifier, storage

    def cosign(self, log: str, head: Commit, known_size: int) -> str:
        """Return a cosigned note of that head or a later one. `known_size` is a guess at what the witness has."""
        for _ in range(_MAX_ATTEMPTS):  # Another worker may be asking too.
            if known_size > head.size:
                head = self._head_with(log, known_size)
            if isinstance(answer := self._add(log, head, known_size), str):
                return answer
            known_size = answer
        raise StoreUnavailable(f"The witness {self.key.label} keeps naming another size for log {log}.")

    def compare(self, log: str, head: Commit, cosigned_size: int) -> None:
        """Raise Rollback unless the log grew from what the witness has. It tells the witness of nothing newer.

        The log is known to have grown from a cosigned checkpoint of `cosigned_size`.
        """
        known_size = self._add(log, head, head.size)
        if isinstance(known_size, str) or known_size in (0, cosigned_size):
            return
        self._head_with(log, known_size)
        commit = self._storage.commit_before(log, known_size)
        if commit and commit.size == known_size:
            self._add(log, commit, known_size)
        elif not ((batch := read_batch(self._storage, log, known_size)) and batch.hashed.shrunk):
            raise self._other_tree(log, known_size)  # It saw a commit of that size, and no erasure has dropped one.

    def _head_with(self, log: str, size: int) -> Commit:
        """Read the head again, since the log may have grown."""
        head = self._storage.head(log)
        if not head or head.size < size:
            ours = head.size if head else 0
            raise Rollback(log, f"the witness {self.key.label} has seen {size} entries, and it has {ours}")
        return head

    def _other_tree(self, log: str, size: int) -> Rollback:
        return Rollback(log, f"its first {size} entries are not the ones that the witness {self.key.label} has seen")

    def _add(self, log: str, head: Commit, old_size: int) -> str | int:
        """Return the cosigned note, or the size that the witness has if that is not `old_size`."""
        spans = consistency_spans(old_size, head.size) if 0 < old_size < head.size else []
        lines = [f"old {old_size}", *map(base64_text, SubtreeRoots(self._storage, log).of(spans)), "", head.checkpoint]
        status, body = _post(self._url, "\n".join(lines).encode(), "text/plain; charset=utf-8")
        if status == 200:
            return self._cosigned(head.checkpoint, body)
        size = int(body) if status == 409 and re.fullmatch(rb"[0-9]{1,18}\n?", body) else None
        if status == 422 or size == old_size or (status == 409 and size is None and old_size == head.size):
            raise self._other_tree(log, old_size)
        if size is not None:
            return size
        if status in (403, 404):
            name, signature = split_note(head.checkpoint)[1][0]
            raise NotEnrolled(
                f"The witness {self.key.label} does not know the log {origin_of(log)} with the key "
                f"{name}+{signature[:4].hex()} (HTTP status {status}). Send its operator what "
                "`nats-sink witnesses CONFIG` prints, or check its url."
            )
        raise StoreUnavailable(f"The witness {self.key.label} answered with the HTTP status {status}. Check its url.")

    def _cosigned(self, note: str, answer: bytes) -> str:
        try:
            signature = self.key.cosignature_in(note + answer.decode())
            is_of_this_note = split_note(note + answer.decode())[0] == split_note(note)[0]
        except ValueError:
            signature = None
        if not (signature and is_of_this_note):
            place = origin_of_url(self._url)
            raise ConfigError(f"ledger.witnesses: {place} gave no cosignature by {self.key.label}. Check url and key.")
        return note + signature_line(self.key.name, signature)
