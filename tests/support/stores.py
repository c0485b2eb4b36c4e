"""A Site for each kind of store, with the same ways to look into it and to damage it.

Records are named by their stream sequence. Damage is done behind the product's back, with the daemon stopped.
"""

import json
import secrets
from abc import ABC, abstractmethod
from contextlib import contextmanager, suppress

import oracledb
import psycopg

from nats_sinks.store.plugins import open_store
from tests.support.proxy import Proxy
from tests.support.site import Site


class StoreSite(Site, ABC):
    def notices(self, kind):
        with open_store(self.config) as store:
            return [notice.data for _, notice in store.reader().notices(kind)]

    def assert_holds(self, messages, status="all"):
        """Each once, and `verify` passes. In any order, since redeliveries change it."""
        assert sorted(self.wire(*([] if status == "all" else ["--status", status]))) == sorted(messages)
        assert self.json("verify")["records"] == len(messages)

    @abstractmethod
    def exists(self):
        """Whether the store has been made."""

    @abstractmethod
    def edit(self, sequence, old, new):
        """Replace bytes in the record's line."""

    @abstractmethod
    def delete(self, sequence):
        """Remove the record alone."""

    @abstractmethod
    def insert(self, sequence, forged_sequence):
        """Add an unsigned copy of the record, under another sequence, to the end of its log."""

    @abstractmethod
    def truncate(self, sequence):
        """Cut the log back to the commit before the record, as restoring a backup does."""


def _replaced(line, old, new):
    assert old in line
    return line.replace(old, new)


def _renumbered(line, sequence, forged_sequence):
    return _replaced(line, b'"stream_sequence":%d,' % sequence, b'"stream_sequence":%d,' % forged_sequence)


class FileSite(StoreSite):
    def exists(self):
        return self.store.exists()

    @contextmanager
    def _rewriting(self, sequence):
        """Yields the record's segment, its lines to change in place, and the record's position."""
        for path in self.segments():
            lines = path.read_bytes().splitlines(keepends=True)
            for at, line in enumerate(lines):
                if json.loads(line).get("stream_sequence") == sequence:
                    yield path, lines, at
                    path.write_bytes(b"".join(lines))
                    return
        raise AssertionError(f"no record has the sequence {sequence}")

    def _from_on(self, path):
        return [each for each in self.segments() if each >= path and each.name.split(".")[0] == path.name.split(".")[0]]

    def edit(self, sequence, old, new):
        with self._rewriting(sequence) as (_, lines, at):
            lines[at] = _replaced(lines[at], old, new)

    def delete(self, sequence):
        with self._rewriting(sequence) as (_, lines, at):
            del lines[at]

    def insert(self, sequence, forged_sequence):
        with self._rewriting(sequence) as (path, lines, at):
            forged = _renumbered(lines[at], sequence, forged_sequence)
        with self._from_on(path)[-1].open("ab") as file:
            file.write(forged)

    def truncate(self, sequence):
        with self._rewriting(sequence) as (path, lines, at):
            del lines[at:]
            while lines and "checkpoint" not in json.loads(lines[-1]):
                lines.pop()
        for later in self._from_on(path)[bool(lines) :]:
            later.unlink()


class SqlSite(StoreSite):
    def __init__(self, server, directory, database):
        super().__init__(server, directory)
        self.database, self.table = database, f"T_{secrets.token_hex(6).upper()}"
        database.start()  # An earlier test may have left it dead.
        sink = {"type": database.type, "directory": None, "table": self.table, "auto_create": True}
        self.configure(sink=sink | database.login())

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self.database.drop_tables(self.table)

    def sql(self, statement, binds=None, **options):
        """Run and commit. `{T}` is the table, and binds are written `:name`. Returns the rows, or how many changed."""
        return self.database.sql(statement.replace("{T}", self.table), binds, **options)

    @contextmanager
    def proxied(self):
        """Points the config, but not `sql`, at a fault proxy."""
        self.database.require_private()
        with Proxy(self.database.port) as proxy:
            self.configure(sink=self.database.login(proxy.port))
            yield proxy

    def exists(self):
        with suppress(oracledb.DatabaseError, psycopg.errors.UndefinedTable):
            return bool(self.sql("SELECT COUNT(*) FROM {T}"))
        return False

    def _place(self, sequence):
        [(log, index)] = self.sql("SELECT LOG_ID, LOG_INDEX FROM {T} WHERE STREAM_SEQUENCE = :n", {"n": sequence})
        return {"log": log, "at": index}

    def _text(self, column, place):
        selected = f"CAST({column} AS text)" if self.database.type == "postgres" else column
        [(value,)] = self.sql(f"SELECT {selected} FROM {{T}} WHERE LOG_ID = :log AND LOG_INDEX = :at", place)
        return value.encode() if isinstance(value, str) else value or b""

    def _bound(self, column, text):
        return text if (self.database.type, column) == ("oracle", "RECORD_JSON") else text.decode()

    def edit(self, sequence, old, new):
        place = self._place(sequence)
        column = "PAYLOAD_JSON" if old in self._text("PAYLOAD_JSON", place) else "RECORD_JSON"
        binds = place | {"text": self._bound(column, _replaced(self._text(column, place), old, new))}
        self.sql(f"UPDATE {{T}} SET {column} = :text WHERE LOG_ID = :log AND LOG_INDEX = :at", binds)

    def delete(self, sequence):
        self.sql("DELETE FROM {T} WHERE LOG_ID = :log AND LOG_INDEX = :at", self._place(sequence))

    def insert(self, sequence, forged_sequence):
        place = self._place(sequence)
        [(end,)] = self.sql("SELECT MAX(TREE_SIZE) FROM {T}_COMMITS WHERE LOG_ID = :log", {"log": place["log"]})
        line = self._bound("RECORD_JSON", _renumbered(self._text("RECORD_JSON", place), sequence, forged_sequence))
        copied = "LOG_ID, STATUS, STREAM_NAME, JETSTREAM_TIMESTAMP_EPOCH_NS, REPLAYED, STORED_AT_EPOCH_NS, SUBJECT"
        self.sql(
            f"INSERT INTO {{T}} ({copied}, LOG_INDEX, STREAM_SEQUENCE, RECORD_JSON) "
            f"SELECT {copied}, {end}, {forged_sequence}, :line FROM {{T}} WHERE LOG_ID = :log AND LOG_INDEX = :at",
            place | {"line": line},
        )

    def truncate(self, sequence):
        place = self._place(sequence)
        batch = "SELECT MAX(FIRST_INDEX) FROM {T}_COMMITS WHERE LOG_ID = :log AND FIRST_INDEX <= :at"
        [(place["at"],)] = self.sql(batch, place)
        for table, index in ("{T}", "LOG_INDEX"), ("{T}_KEYS", "LOG_INDEX"), ("{T}_COMMITS", "FIRST_INDEX"):
            self.sql(f"DELETE FROM {table} WHERE LOG_ID = :log AND {index} >= :at", place)
