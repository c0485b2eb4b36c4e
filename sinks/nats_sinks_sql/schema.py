"""The tables, for any database. A line's exact bytes are the truth, and every other column is derived from them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol

from nats_sinks.admission.lineage import ID_FIELDS

Kind = Literal["integer", "text", "json", "line"]
Row = tuple[object, ...]

TEXT_BYTES = 512
SUBTREE_HEIGHT = 6


class Rows(Protocol):
    """They can be read more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Row]: ...


class Column(NamedTuple):
    name: str
    kind: Kind
    required: bool = False
    size: int = TEXT_BYTES


class Index(NamedTuple):
    suffix: str
    columns: tuple[str, ...]
    purpose: Literal["primary", "unique", "plain", "lookup"]
    """A lookup also orders its matches by time. Its first column is mostly NULL."""


class Table(NamedTuple):
    name: str
    columns: tuple[Column, ...]
    indexes: tuple[Index, ...]
    erasable: tuple[Column, ...] = ()
    """The columns whose values an erasure must leave no trace of. The time of storing stays in the commit."""


LOOKUP_FIELDS = ("subject", "message_id", *ID_FIELDS)
"""These have a column each. Other lineage fields, and second values of these, go in the keys table."""

MAINTENANCE = "maintenance"
"""The row of the logs table that maintenance commands lock."""
FENCE = "fence"
"""The row of the logs table that a transaction locks if it erases, or enters a hold."""
REPLICA, MOVED = "replica-", "moved-"
"""Rows of the logs table, each with a number. A writer may not delete, so `moved-1` takes the mark `replica-1` off."""
RANGES = "ranges-"
"""Rows of the logs table, each with a day since 1970 of which the store has range tombstones."""
DAY_NS = 86_400 * 10**9
SUBTREE_FIELD = "subtree root"
"""The FIELD_NAME of rows in the keys table that hold Merkle roots. No lineage field has a space."""
TALLY_FIELD = "zone tally"
"""Likewise, of the rows that hold a zone's counts and times."""
TIME = "JETSTREAM_TIMESTAMP_EPOCH_NS"
"""The column by which the events table can be partitioned."""

INTEGER = Column("", "integer")
"""For a bind."""
LOG_ID = Column("LOG_ID", "text", required=True, size=32)
_LOG_INDEX = Column("LOG_INDEX", "integer", required=True)
_STORED_AT = Column("STORED_AT_EPOCH_NS", "integer")

_EVENT_COLUMNS = (
    LOG_ID,
    _LOG_INDEX,
    Column("STATUS", "text", required=True, size=16),
    Column("STREAM_NAME", "text", required=True),
    Column("STREAM_SEQUENCE", "integer", required=True),
    Column("JETSTREAM_TIMESTAMP_EPOCH_NS", "integer", required=True),
    Column("REPLAYED", "integer", required=True),
    Column("REASON", "text"),
    Column("DETAIL", "text"),
    Column("RECEIVED_AT_EPOCH_NS", "integer"),
    _STORED_AT,
    Column("MESSAGE_CREATED_AT_EPOCH_NS", "integer"),
    *(Column(name.upper(), "text") for name in ("priority", "classification", "labels", *LOOKUP_FIELDS)),
    Column("PAYLOAD_OFFSET", "integer"),
    # Oracle wants long values bound last.
    Column("MISSION_METADATA_JSON", "json"),
    Column("PAYLOAD_JSON", "json"),
    Column("RECORD_JSON", "line", required=True),
)
EVENT_WIDTH = len(_EVENT_COLUMNS)
KEPT_BY_ERASURE = 7
"""The leading columns, which say which delivery a row is."""

# A field's name comes from a profile, not from a message. Without its statistics, each page sorts every match.
_FIELD_NAME = Column("FIELD_NAME", "text")
_KEY_COLUMNS = (
    Column("FIELD_VALUE", "text"),
    Column("CLAIMED_IDENTITY", "text", size=64),
    Column("CONTENT_DIGEST", "text", size=64),
)


_ERASED_COLUMNS = (
    LOG_ID,
    Column("LAST_INDEX", "integer", required=True),
    Column("FIRST_INDEX", "integer", required=True),
    Column("STREAM_NAME", "text", required=True),
    Column("FIRST_SEQUENCE", "integer", required=True),
    Column("LAST_SEQUENCE", "integer", required=True),
    Column("EARLIEST_EPOCH_NS", "integer", required=True),
    Column("LATEST_EPOCH_NS", "integer", required=True),
    Column("REPLAYED", "integer", required=True),
    Column("WAITING_SINCE_EPOCH_NS", "integer"),
    Column("ERASED_JSON", "line", required=True),
)
_ERASED_INDEXES = (
    Index("EK", ("LOG_ID", "LAST_INDEX"), "primary"),
    Index("E1", ("STREAM_NAME", "LAST_SEQUENCE"), "plain"),
    Index("E2", ("LATEST_EPOCH_NS",), "plain"),
    Index("E3", ("WAITING_SINCE_EPOCH_NS",), "plain"),
)


class Schema(NamedTuple):
    events: Table
    keys: Table
    commits: Table
    logs: Table

    @classmethod
    def named(cls, name: str) -> Schema:
        delivery = ("STREAM_NAME", "STREAM_SEQUENCE", "JETSTREAM_TIMESTAMP_EPOCH_NS", "REPLAYED")
        lookups = (Index(f"L{n}", (field.upper(),), "lookup") for n, field in enumerate(LOOKUP_FIELDS, 1))
        events = Table(
            name,
            _EVENT_COLUMNS,
            (Index("PK", ("LOG_ID", "LOG_INDEX"), "primary"), Index("U1", delivery, "unique"), *lookups),
            erasable=tuple(column for column in _EVENT_COLUMNS[KEPT_BY_ERASURE:] if column != _STORED_AT),
        )
        keys = Table(
            f"{name}_KEYS",
            (LOG_ID, _LOG_INDEX, _STORED_AT, _FIELD_NAME, *_KEY_COLUMNS),
            (
                Index("K1", ("LOG_ID", "LOG_INDEX"), "plain"),
                Index("K2", ("CLAIMED_IDENTITY",), "unique"),
                Index("K3", ("FIELD_VALUE", "FIELD_NAME"), "lookup"),
            ),
            erasable=_KEY_COLUMNS,
        )
        commits = Table(
            f"{name}_COMMITS",
            (
                LOG_ID,
                Column("FIRST_INDEX", "integer", required=True),
                Column("TREE_SIZE", "integer", required=True),
                Column("BATCH_BYTES", "integer", required=True),
                _STORED_AT,
                Column("NOTICE_KIND", "text", size=64),
                Column("NOTICE_JSON", "line"),
                Column("COMMIT_JSON", "line", required=True),
            ),
            # Two writers at one head would both start at the same index, so this key fences the later one.
            (Index("CK", ("LOG_ID", "FIRST_INDEX"), "primary"), Index("C1", ("NOTICE_KIND",), "lookup")),
        )
        logs = Table(f"{name}_LOGS", (LOG_ID,), (Index("LK", ("LOG_ID",), "primary"),))
        return cls(events, keys, commits, logs)

    @property
    def erased(self) -> Table:
        """Only a partitioned store has this table."""
        return Table(f"{self.events.name}_ERASED", _ERASED_COLUMNS, _ERASED_INDEXES)

    def tables(self, *, partitioned: bool) -> list[Table]:
        """Return them in the order of making. A partitioned table's unique keys must have its partition key."""
        if not partitioned:
            return list(self)
        primary, *others = self.events.indexes
        events = self.events._replace(indexes=(primary._replace(columns=(*primary.columns, TIME)), *others))
        return [self.erased, events, self.keys, self.commits, self.logs]

    @property
    def owner(self) -> str | None:
        return self.events.name.rpartition(".")[0] or None

    def index_name(self, index: Index) -> str:
        return f"{bare_name(self.events)}_{index.suffix}"


def bare_name(table: Table) -> str:
    return table.name.rpartition(".")[2]
