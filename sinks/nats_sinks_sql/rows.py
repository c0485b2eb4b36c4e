"""Entries to rows and back. `verify` derives each row again, so no column can be edited unnoticed."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from nats_sinks.admission.lineage import ID_FIELDS
from nats_sinks.common.memo import Memo
from nats_sinks.common.strictjson import encode
from nats_sinks.common.text import printable
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import NULL, Notice, Record, Tombstone
from nats_sinks_sql.schema import EVENT_WIDTH, SUBTREE_FIELD, SUBTREE_HEIGHT, TEXT_BYTES, Row

REFUSED = "store_refused"
"""The reason on a record whose row the database refused. Its optional columns are NULL."""

_ID_FIELDS = frozenset(ID_FIELDS)
_PAYLOAD_KEY = b',"payload":'
# PostgreSQL's JSON operators fail on this escape, and one such row would break a DBA's whole query.
_NUL_ESCAPE = b"\\u0000"
_BACKSLASH = ord("\\")
_SIGNED_LATER = b"null"
_NO_OPTIONAL_COLUMNS = (None,) * (6 + len(ID_FIELDS))

Derived = tuple[Row, Row, bytes | None, int, int, list[Row]]
"""A record's rows, less all that depends on its place in the log. It is a plain tuple, so as to pass between processes.

The columns before and after the time of storing; the metadata; how far from the end of the line a JSON body starts,
and its size; and its rows of the keys table.
"""


class CommitRow(NamedTuple):
    log: str
    first_index: int
    tree_size: int
    batch_bytes: int
    stored_at_ns: int | None
    notice_kind: str | None
    notice: bytes | None
    commit: bytes

    @property
    def ends_batch(self) -> bool:
        return self.notice is None or self.commit != _SIGNED_LATER


class KeyRow(NamedTuple):
    log: str
    log_index: int
    stored_at_ns: int | None
    field_name: str | None
    field_value: str | None
    claimed_identity: str | None
    content_digest: str | None


def fit(text: str | None) -> str | None:
    """Text that a column cannot hold becomes its start and its digest, which can still be looked up."""
    if text is None or (
        text and "\0" not in text and (len(text) * 4 <= TEXT_BYTES or len(text.encode()) <= TEXT_BYTES)
    ):
        return text
    start = printable(text[:200]).encode()[:400].decode(errors="ignore")
    return f"{start}...sha256:{sha256(text.encode()).hexdigest()}"


_fitted_streams = Memo[str, str | None](fit)


def _fit_all(texts: tuple[str | None, ...]) -> tuple[str | None, ...]:
    """Do as `fit` for each. One look at them all nearly always shows that there is nothing to do."""
    joined = "".join(filter(None, texts))
    if len(joined) <= TEXT_BYTES and joined.isascii() and "\0" not in joined and "" not in texts:
        return texts
    return tuple(map(fit, texts))


def _queryable(json: bytes) -> bytes | None:
    return None if _BACKSLASH in json and _NUL_ESCAPE in json else json


def derive(record: Record, line: bytes) -> Derived:
    verdict = (
        record.status,
        _fitted_streams[record.stream],
        record.stream_sequence,
        record.jetstream_at_ns,
        int(record.replay_of is not None),
        None if record.reason is None else fit(record.reason),
        None if record.detail is None else fit(record.detail),
        record.received_at_ns,
    )
    if record.reason == REFUSED:
        return verdict, _NO_OPTIONAL_COLUMNS, None, 0, 0, _keys(record)
    texts = (record.priority, record.classification, record.labels, record.subject or None, record.message_id)
    optional = (record.created_at_ns, *_fit_all((*texts, *map(record.lineage.get, ID_FIELDS))))
    metadata = None if record.mission_metadata == NULL else _queryable(bytes(record.mission_metadata))
    payload = _queryable(bytes(record.payload)) if record.payload_format == "json" else None
    if not payload:
        return verdict, optional, metadata, 0, 0, _keys(record)
    start = line.index(_PAYLOAD_KEY) + len(_PAYLOAD_KEY)
    if not line.startswith(payload, start):  # The metadata has such a key too.
        start = line.index(_PAYLOAD_KEY + payload) + len(_PAYLOAD_KEY)
    return verdict, optional, metadata, len(line) - start, len(payload), _keys(record)


def _keys(record: Record) -> list[Row]:
    """Return the lookups that no column of the record's own row serves, and the identities that it holds."""
    has_more = record.links or record.reason or record.replay_of
    if not (has_more or record.identities) and _ID_FIELDS.issuperset(record.lineage):
        return []
    refused = record.reason == REFUSED
    pairs = [(field, value) for field, value in record.lineage.items() if refused or field not in _ID_FIELDS]
    if has_more:
        pairs += [(field, value) for field, values in (record.links or {}).items() for value in values]
        pairs += record.marks()
        if refused:
            pairs += [(field, value) for field in ("subject", "message_id") for value in record.values(field)]
        pairs = list(dict.fromkeys(pairs))
    keys: list[Row] = [(fit(field), fit(value), None, None) for field, value in pairs]
    if record.identities and record.status == "stored":
        keys += [(None, None, identity, record.content) for identity in set(record.identities)]
    return keys


def record_rows(
    log: str, first_index: int, stored_at_ns: int, derived: Sequence[Derived], lines: Sequence[bytes]
) -> tuple[list[Row], list[Row]]:
    """Return the rows of the events table and of the keys table, for stamped lines."""
    events: list[Row] = []
    keys: list[Row] = []
    for index, (each, line) in enumerate(zip(derived, lines, strict=True), first_index):
        verdict, optional, metadata, from_end, size, its_keys = each
        offset = payload = None
        if size:  # The body is kept once, in the column that a DBA can query.
            offset = len(line) - from_end
            payload, line = line[offset : offset + size], b"%bnull%b" % (line[:offset], line[offset + size :])
        events.append((log, index, *verdict, stored_at_ns, *optional, offset, metadata, payload, line))
        for key in its_keys:
            keys.append((log, index, stored_at_ns, *key))
    return events, keys


def tombstone_row(log: str, tombstone: Tombstone, line: bytes) -> Row:
    delivery = fit(tombstone.stream), tombstone.stream_sequence, tombstone.jetstream_at_ns, int(tombstone.replayed)
    kept = (log, tombstone.log_index, tombstone.status, *delivery)
    return (*kept, *[None] * (EVENT_WIDTH - len(kept) - 1), line)


def line_of(*, offset: Any, payload: Any, record: Any) -> bytes:
    """Join PAYLOAD_OFFSET, PAYLOAD_JSON and RECORD_JSON into the exact line."""
    line: bytes = record or b""
    return line if offset is None or payload is None else line[: int(offset)] + payload + line[int(offset) + 4 :]


def subtrees_key(log: str, first_index: int) -> str:
    return f"{log}:{first_index}"


def subtree_rows(log: str, first_index: int, roots: list[bytes]) -> Iterator[KeyRow]:
    """Yield a row for each subtree that the batch from this index on completes, at the subtree's last entry."""
    for number, root in enumerate(roots, (first_index >> SUBTREE_HEIGHT) + 1):
        last = (number << SUBTREE_HEIGHT) - 1
        yield KeyRow(log, last, None, SUBTREE_FIELD, subtrees_key(log, first_index), None, root.hex())


def commit_row(log: str, commit: Commit, lines: list[bytes], notice: Notice | None) -> CommitRow:
    """A notice is a batch of its own and lives in this row, so that the events table has only messages."""
    row = CommitRow(log, commit.first, commit.size, sum(map(len, lines)), None, None, None, encode(commit))
    return row._replace(stored_at_ns=notice.stored_at_ns, notice_kind=notice.kind, notice=lines[0]) if notice else row


def notice_rows(log: str, commit: Commit, lines: list[bytes], notices: Sequence[Notice]) -> list[CommitRow]:
    """A file store signs several notices at once. In a replica each has its row, and the last has their commit."""
    rows = [
        CommitRow(log, each.log_index, each.log_index + 1, len(line), each.stored_at_ns, each.kind, line, _SIGNED_LATER)
        for each, line in zip(notices, lines, strict=True)
    ]
    return [*rows[:-1], rows[-1]._replace(commit=encode(commit))]
