"""Every query that both databases share, in the SQL that Oracle 19c and PostgreSQL both accept.

Only checked table names and our own column names are put into the text. Values are always bound.
"""

from collections.abc import Container
from typing import NamedTuple

from nats_sinks.store.storage import Wanted
from nats_sinks_sql.dialect import Dialect
from nats_sinks_sql.partitions import extent_query
from nats_sinks_sql.rows import REFUSED
from nats_sinks_sql.schema import KEPT_BY_ERASURE, SUBTREE_FIELD, SUBTREE_HEIGHT, TALLY_FIELD, TIME, Table

IN_LIST = 250
"""Oracle takes 1,000 items. Lists are padded to this length, so that each statement has one text."""
PAGE = 128
COMMITS_PAGE = 512

_MAX_ROWS = 2**18  # More than any batch, so that rows which someone added cannot fill the memory.
_IN = ", ".join("?" * IN_LIST)
_CLOCKS = {
    "created": f"COALESCE(e.MESSAGE_CREATED_AT_EPOCH_NS, e.{TIME})",
    "jetstream": f"e.{TIME}",
    "stored": f"COALESCE(e.STORED_AT_EPOCH_NS, e.{TIME})",
}


def _may_be_wanted(wanted: Wanted) -> tuple[str, list[object]]:
    """Return a condition on the row `e` that is never NULL, and its binds."""
    at = _CLOCKS[wanted.clock]
    sql, binds = f"{at} >= ? AND {at} < ?", list[object]([wanted.since_ns, wanted.until_ns])
    if wanted.metadata_texts:
        # An escape could spell the text, and a rejected message's metadata may be only in its headers.
        patterns = [f"%{text}%" for text in (*wanted.metadata_texts, "\\u")]
        likes = " OR ".join(["{metadata} LIKE ? ESCAPE '!'"] * len(patterns))
        sql += f" AND (e.REASON IS NOT NULL OR e.MISSION_METADATA_JSON IS NULL OR {likes})"
        binds += patterns
    return f"(({sql}) OR COALESCE(e.REASON, '-') = '{REFUSED}')", binds


class Extent(NamedTuple):
    """Where a table has rows. Each query reads one end of an index, however large the table is."""

    first_log: str
    next_log: str
    lowest: str
    highest: str


class Statements:
    def __init__(self, dialect: Dialect) -> None:
        events, keys, commits, logs = (table.name for table in dialect.schema)

        def columns(table: Table, *names: str) -> str:
            chosen = [column for column in table.columns if column.name in names or not names]
            return ", ".join(map(dialect.selected, chosen))

        line_columns = columns(dialect.schema.events, "LOG_INDEX", "PAYLOAD_OFFSET", "PAYLOAD_JSON", "RECORD_JSON")
        commit = columns(dialect.schema.commits, "COMMIT_JSON")
        # As a join, PostgreSQL may read every commit. DISTINCT makes it work a size out once a log, not once a row.
        last_commit = f"SELECT MAX(x.FIRST_INDEX) FROM {commits} x WHERE x.LOG_ID = l.LOG_ID"
        size = f"SELECT c.TREE_SIZE FROM {commits} c WHERE c.LOG_ID = l.LOG_ID AND c.FIRST_INDEX = ({last_commit})"
        heads = f"(SELECT DISTINCT l.LOG_ID, ({size}) AS TREE_SIZE FROM {logs} l) h"
        self._prepare_erased(dialect)
        self._dialect, self._events = dialect, events
        self._metadata = dialect.as_text("e.MISSION_METADATA_JSON")
        self.count_holds = f"SELECT COUNT(*) FROM {commits} WHERE NOTICE_KIND = 'hold'"
        self.subtree_roots = (
            f"SELECT CONTENT_DIGEST FROM {keys} WHERE FIELD_VALUE = ? AND FIELD_NAME = '{SUBTREE_FIELD}' "
            "ORDER BY LOG_INDEX"
        )
        self.batch_of = (
            f"SELECT FIRST_INDEX, TREE_SIZE FROM {commits} WHERE LOG_ID = ? AND FIRST_INDEX <= ? "
            "ORDER BY FIRST_INDEX DESC FETCH FIRST 1 ROWS ONLY"
        )
        self.first_commit = f"SELECT MIN(FIRST_INDEX) FROM {commits} WHERE LOG_ID = ?"
        self.count_notices = (
            f"SELECT COUNT(*) FROM {commits} WHERE LOG_ID = ? AND FIRST_INDEX >= ? AND FIRST_INDEX < ? "
            "AND NOTICE_JSON IS NOT NULL"
        )
        self.count_rows = f"SELECT COUNT(*) FROM {events} WHERE LOG_ID = ? AND LOG_INDEX >= ? AND LOG_INDEX < ?"
        self.last_row = f"SELECT MAX(LOG_INDEX) FROM {events} WHERE LOG_ID = ?"
        self.record_time = f"SELECT STORED_AT_EPOCH_NS FROM {events} WHERE LOG_ID = ? AND LOG_INDEX = ?"
        refused = f"CASE WHEN e.REASON = '{REFUSED}' THEN e.REASON END"
        bounds = ", ".join(f"MIN({at}), MAX({at})" for at in _CLOCKS.values())
        self.measure = (
            f"SELECT e.STATUS, e.REPLAYED, {refused}, COUNT(*), {bounds} FROM {events} e "
            f"WHERE e.LOG_ID = ? AND e.LOG_INDEX >= ? AND e.LOG_INDEX < ? GROUP BY e.STATUS, e.REPLAYED, {refused}"
        )
        self.tallies = (
            f"SELECT FIELD_VALUE FROM {keys} WHERE FIELD_VALUE > ? AND FIELD_VALUE < ? "
            f"AND FIELD_NAME = '{TALLY_FIELD}' ORDER BY FIELD_VALUE FETCH FIRST {COMMITS_PAGE} ROWS ONLY"
        )
        self.delete_tally = f"DELETE FROM {keys} WHERE LOG_ID = ? AND LOG_INDEX = ? AND FIELD_NAME = '{TALLY_FIELD}'"
        self.leases = f"SELECT LOG_ID FROM {logs}"
        self.logs = f"SELECT l.LOG_ID FROM {logs} l WHERE EXISTS (SELECT 1 FROM {commits} c WHERE c.LOG_ID = l.LOG_ID)"
        self.commits_back = (
            f"SELECT FIRST_INDEX, {commit} FROM {commits} WHERE LOG_ID = ? AND FIRST_INDEX < ? "
            "ORDER BY FIRST_INDEX DESC FETCH FIRST 2 ROWS ONLY"
        )
        commits_in = f"FROM {commits} WHERE LOG_ID = ? AND FIRST_INDEX >= ? AND FIRST_INDEX < ?"
        self.commits_in = (
            f"SELECT {columns(dialect.schema.commits)} {commits_in} "
            f"ORDER BY FIRST_INDEX FETCH FIRST {COMMITS_PAGE} ROWS ONLY"
        )
        notice = columns(dialect.schema.commits, "NOTICE_JSON")
        self.notices_within = f"SELECT FIRST_INDEX, NOTICE_KIND {commits_in} AND NOTICE_KIND IS NOT NULL"
        self.batch_starts = f"SELECT FIRST_INDEX {commits_in}"
        self.notices_in = f"SELECT FIRST_INDEX, {notice} {commits_in} AND NOTICE_JSON IS NOT NULL"
        in_range = "WHERE LOG_ID = ? AND LOG_INDEX >= ? AND LOG_INDEX < ? ORDER BY LOG_INDEX"
        self.lines_in = f"SELECT {line_columns} FROM {events} {in_range} FETCH FIRST {_MAX_ROWS} ROWS ONLY"
        self.events_in = (
            f"SELECT {columns(dialect.schema.events)} FROM {events} {in_range} FETCH FIRST {_MAX_ROWS} ROWS ONLY"
        )
        self.keys_in = f"SELECT {columns(dialect.schema.keys)} FROM {keys} {in_range}"
        *cleared, record_column = (column.name for column in dialect.schema.events.columns[KEPT_BY_ERASURE:])
        self.erase_event = (
            f"UPDATE {events} SET STATUS = 'erased', {', '.join(f'{name} = NULL' for name in cleared)}, "
            f"JETSTREAM_TIMESTAMP_EPOCH_NS = ?, {record_column} = ? WHERE LOG_ID = ? AND LOG_INDEX = ?"
        )
        self.erase_keys = (
            f"DELETE FROM {keys} WHERE LOG_ID = ? AND LOG_INDEX BETWEEN ? AND ? "
            f"AND (FIELD_NAME IS NULL OR FIELD_NAME <> '{SUBTREE_FIELD}')"
        )
        # Each of these gives its log's signed size too, since a row that no commit covers is not stored.
        self.deliveries = (
            "SELECT e.LOG_ID, e.LOG_INDEX, h.TREE_SIZE, e.STREAM_SEQUENCE, e.JETSTREAM_TIMESTAMP_EPOCH_NS, "
            f"e.STATUS, e.REASON, e.DETAIL FROM {events} e LEFT JOIN {heads} ON h.LOG_ID = e.LOG_ID "
            f"WHERE e.STREAM_NAME = ? AND e.STREAM_SEQUENCE IN ({_IN}) ORDER BY e.REPLAYED"
        )
        self.claims = (
            "SELECT k.LOG_ID, k.LOG_INDEX, h.TREE_SIZE, k.CLAIMED_IDENTITY, k.CONTENT_DIGEST "
            f"FROM {keys} k LEFT JOIN {heads} ON h.LOG_ID = k.LOG_ID WHERE k.CLAIMED_IDENTITY IN ({_IN})"
        )
        self.arrivals = (
            f"SELECT LOG_ID, LOG_INDEX, STREAM_SEQUENCE, JETSTREAM_TIMESTAMP_EPOCH_NS FROM {events} "
            "WHERE STREAM_NAME = ? AND STREAM_SEQUENCE BETWEEN ? AND ? AND REPLAYED = 0"
        )
        self.next_sequence = f"SELECT MIN(STREAM_SEQUENCE) FROM {events} WHERE STREAM_NAME = ? AND STREAM_SEQUENCE >= ?"
        self.size = (
            f"SELECT c.TREE_SIZE FROM {commits} c WHERE c.LOG_ID = ? "
            f"AND EXISTS (SELECT 1 FROM {logs} l WHERE l.LOG_ID = c.LOG_ID) "
            "ORDER BY c.FIRST_INDEX DESC FETCH FIRST 1 ROWS ONLY"
        )
        self.extents = {
            table: Extent(
                first_log=f"SELECT MIN(LOG_ID) FROM {table}",
                next_log=f"SELECT MIN(LOG_ID) FROM {table} WHERE LOG_ID > ?",
                lowest=f"SELECT MIN({index}) FROM {table} WHERE LOG_ID = ?",
                highest=f"SELECT MAX({index}) FROM {table} WHERE LOG_ID = ?",
            )
            for table, index in (
                (events, "LOG_INDEX"),
                (keys, "LOG_INDEX"),
                (commits, "FIRST_INDEX"),
                (dialect.schema.erased.name, "LAST_INDEX"),
            )
        }

    def _prepare_erased(self, dialect: Dialect) -> None:
        events, erased = dialect.schema.events.name, dialect.schema.erased
        summary = ", ".join(column.name for column in erased.columns[:-1])
        whole = f"{summary}, {dialect.selected(erased.columns[-1])}"
        within = "WHERE LOG_ID = ? AND LAST_INDEX >= ? AND LAST_INDEX < ? AND FIRST_INDEX < ? ORDER BY LAST_INDEX"
        self.erased_in = f"SELECT {whole} FROM {erased.name} {within}"
        self.erased_summaries_in = f"SELECT {summary} FROM {erased.name} {within}"
        self.waiting = f"SELECT {summary} FROM {erased.name} WHERE WAITING_SINCE_EPOCH_NS > 0"
        self.latest_erased = f"SELECT MAX(LATEST_EPOCH_NS) FROM {erased.name}"
        of_stream = f"FROM {erased.name} WHERE STREAM_NAME = ? AND LAST_SEQUENCE >= ?"
        self.next_erased_sequence = f"SELECT MIN(LAST_SEQUENCE) {of_stream}"
        self.erased_by_sequence = f"SELECT {whole} {of_stream} AND LAST_SEQUENCE <= ? AND FIRST_SEQUENCE <= ?"
        binds = ", ".join("?" * len(erased.columns))
        self.insert_erased = f"INSERT INTO {erased.name} ({summary}, ERASED_JSON) VALUES ({binds})"
        self.end_waiting = f"UPDATE {erased.name} SET WAITING_SINCE_EPOCH_NS = NULL WHERE LOG_ID = ? AND LAST_INDEX = ?"
        in_log = f"FROM {events} WHERE LOG_ID = ? AND LOG_INDEX BETWEEN ? AND ?"
        self.delete_events = f"DELETE {in_log} AND {TIME} BETWEEN ? AND ?"
        self.first_in_partition = f"SELECT MIN(LOG_INDEX) {in_log} AND {TIME} >= ? AND {TIME} < ?"
        self.partition_extent = extent_query(events, dialect.schema.logs.name, "?", "?")

    def fixed(self, *, partitioned: bool) -> list[tuple[str, str]]:
        """Return, each with its name, the statements of that layout whose text depends on nothing else."""
        texts = [(name, sql) for name, sql in vars(self).items() if isinstance(sql, str) and name[0] != "_"]
        texts += [("extents", sql) for extent in self.extents.values() for sql in extent]
        if partitioned:
            return [(name, sql) for name, sql in texts if sql != self.erase_event]
        of_partitions = self.batch_starts, self.delete_events, self.first_in_partition, self.partition_extent
        erased = self._dialect.schema.erased.name
        return [(name, sql) for name, sql in texts if sql not in of_partitions and erased not in sql]

    def _condition(self, wanted: Wanted) -> tuple[str, list[object]]:
        sql, binds = _may_be_wanted(wanted)
        return sql.format(metadata=self._metadata), binds

    def unwanted_blocks(self, wanted: Wanted) -> tuple[str, list[object]]:
        """Binds: a span, then these."""
        condition, binds = self._condition(wanted)
        block = f"FLOOR(e.LOG_INDEX / {1 << SUBTREE_HEIGHT})"
        return (
            f"SELECT {block} FROM {self._events} e WHERE e.LOG_ID = ? AND e.LOG_INDEX >= ? AND e.LOG_INDEX < ? "
            f"AND NOT {condition} GROUP BY {block} HAVING COUNT(*) = {1 << SUBTREE_HEIGHT}"
        ), binds

    def last_notices(self, sparse: Container[str]) -> str:
        """Return the query for the last page of one kind of notice, backwards. Binds: the kind."""
        dialect, table = self._dialect, self._dialect.schema.commits
        [index] = (index for index in table.indexes if index.purpose == "lookup")
        selected = ", ".join(dialect.lookup_order(table, index, sparse=False))
        order = dialect.lookup_order(table, index, sparse=dialect.schema.index_name(index) in sparse)
        query = f"SELECT {selected} FROM {table.name} WHERE NOTICE_KIND = ? AND {order[0]} >= 0"
        return dialect.first_rows(f"{query} ORDER BY {' DESC, '.join(order)} DESC", PAGE)

    def lookup(self, column: str, sparse: Container[str], wanted: Wanted | None = None) -> tuple[str, list[object]]:
        """Return the query for a page of the lookup index that begins with this column.

        Binds: the index's columns; the time, time, log, log and index to go on from; and with `wanted`, the last time
        of storing and then these. `sparse` names the indexes that are.
        """
        dialect, schema = self._dialect, self._dialect.schema
        [(table, index)] = (
            (table, index)
            for table in schema
            for index in table.indexes
            if index.purpose == "lookup" and index.columns[0] == column
        )
        alias = "e." if table is schema.events else "k."
        selected = ", ".join(dialect.lookup_order(table, index, sparse=False, alias=alias))
        at, log, place = dialect.lookup_order(table, index, sparse=schema.index_name(index) in sparse, alias=alias)
        conditions = [f"{alias}{name} = ?" for name in index.columns]
        conditions.append(f"{at} >= ? AND ({at} > ? OR {log} > ? OR ({log} = ? AND {place} > ?))")
        binds: list[object] = []
        if wanted:
            condition, binds = self._condition(wanted)
            if table is not schema.events:
                event = f"SELECT 1 FROM {self._events} e WHERE e.LOG_ID = k.LOG_ID AND e.LOG_INDEX = k.LOG_INDEX"
                condition = f"EXISTS ({event} AND {condition})"
            conditions += [f"{at} <= ?", condition]
        query = f"SELECT {selected} FROM {table.name} {alias[0]} WHERE {' AND '.join(conditions)}"
        return dialect.first_rows(f"{query} ORDER BY {at}, {log}, {place}", PAGE), binds
