"""`verify` notices a change to any column or row that a reader would trust."""

from nats_sinks.audit.verify import verify
from nats_sinks.store.plugins import open_store
from nats_sinks_sql.schema import Schema
from tests.evidence.helpers import write
from tests.support.site import message, numbered

ROWS = {
    "": ["STREAM_SEQUENCE = 2"],
    "_KEYS": ["LOG_INDEX = 4"],
    "_COMMITS": ["FIRST_INDEX = 0", "FIRST_INDEX = 4", "FIRST_INDEX = 5"],
    "_LOGS": ["LOG_ID LIKE '0%'"],
}
"""With batches of one: entries 0 to 2 are notices, and message n is entry n + 2."""


def passes(config):
    with open_store(config) as store:
        return verify(store).ok


def unnoticed(site, harms):
    """Which of these (suffix, statement) pairs `verify` misses. Each is undone before the next."""
    site.configure(delivery={"batch_size": 1})
    markings = {"Nats-Sinks-Priority": "high", "Nats-Time-Stamp": "2026-01-01T00:00:00Z"}
    metadata = {"track_id": "T-1", "correlation": {"track_id": "T-2"}}
    site.drain([message(b'{"n":%d}' % n, markings, id=f"m-{n}", metadata=metadata) for n in range(3)])
    config, missed = site.config, []
    for suffix in ROWS:
        site.sql(f"CREATE TABLE {{T}}_B{suffix} AS SELECT * FROM {{T}}{suffix}")
    for suffix, statement in harms:
        assert site.sql(statement), statement
        if passes(config):
            missed.append(statement)
        site.sql(f"DELETE FROM {{T}}{suffix}")
        site.sql(f"INSERT INTO {{T}}{suffix} SELECT * FROM {{T}}_B{suffix}")
    assert passes(config)
    for suffix in ROWS:
        site.sql(f"DROP TABLE {{T}}_B{suffix}")
    return missed


def test_an_edit_to_any_column_is_noticed(sql_site):
    line = "HEXTORAW('7B7D')" if sql_site.database.type == "oracle" else "'{}'"
    values = {"text": "'forged'", "json": "'{}'", "line": line, "integer": "77"}
    edits = [
        (table.name, f"UPDATE {{T}}{table.name} SET {column.name} = {values[column.kind]} WHERE {row}")
        for table in Schema.named("")  # Each name is then a suffix.
        for row in ROWS[table.name]
        for column in table.columns
        if column.name != "BATCH_BYTES"  # It only sizes fetches.
    ]
    assert unnoticed(sql_site, edits) == []


def test_blanked_deleted_and_added_rows_are_noticed(sql_site):
    harms = [(suffix, f"DELETE FROM {{T}}{suffix} WHERE {row}") for suffix, rows in ROWS.items() for row in rows]
    for column in "PRIORITY", "TRACK_ID", "PAYLOAD_JSON", "PAYLOAD_OFFSET", "MISSION_METADATA_JSON":
        harms.append(("", f"UPDATE {{T}} SET {column} = NULL WHERE STREAM_SEQUENCE = 2"))
    rest = "STATUS, STREAM_NAME, JETSTREAM_TIMESTAMP_EPOCH_NS, REPLAYED, RECORD_JSON"
    for place in "LOG_ID, -1", "LOG_ID, 0", "LOG_ID, 6", "LOG_ID, 900", "'0002-000000000000', 0", "'maintenance', 0":
        copy = f"SELECT {place}, 99, {rest} FROM {{T}} WHERE STREAM_SEQUENCE = 2"
        harms.append(("", f"INSERT INTO {{T}} (LOG_ID, LOG_INDEX, STREAM_SEQUENCE, {rest}) {copy}"))
        claim = f"SELECT {place}, 'forged' FROM {{T}} WHERE STREAM_SEQUENCE = 2"
        harms.append(("_KEYS", f"INSERT INTO {{T}}_KEYS (LOG_ID, LOG_INDEX, CLAIMED_IDENTITY) {claim}"))
    rest = "LOG_ID, TREE_SIZE, BATCH_BYTES, STORED_AT_EPOCH_NS, NOTICE_KIND, NOTICE_JSON, COMMIT_JSON"
    for first in -1, 900:
        copy = f"SELECT {first}, {rest} FROM {{T}}_COMMITS WHERE FIRST_INDEX = 0"
        harms.append(("_COMMITS", f"INSERT INTO {{T}}_COMMITS (FIRST_INDEX, {rest}) {copy}"))
    assert unnoticed(sql_site, harms) == []


def test_an_edited_column_is_noticed_in_any_part_of_a_long_batch(sql_site):
    write(sql_site.config, numbered(600), batch=600)
    assert passes(sql_site.config)
    assert sql_site.sql("UPDATE {T} SET PRIORITY = 'forged' WHERE STREAM_SEQUENCE = 555")
    assert not passes(sql_site.config)
