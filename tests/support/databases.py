"""The databases that the SQL stores are tested on, behind one interface."""

import os
import re
from contextlib import ExitStack, contextmanager, suppress

import oracledb
import psycopg
import pytest

from tests.support.oracle_rig import Backend, Mirror
from tests.support.postgres_server import PostgresServer

USER, PASSWORD = "sink", "s3cret-of-the-sink"


class Database:
    private = True

    def require_private(self):
        if not self.private:
            pytest.skip("kills or intercepts its database, which ORACLE_DSN does not allow")

    def drop_tables(self, table):
        pass


class Postgres(Database):
    type, user, password = "postgres", USER, PASSWORD

    def __init__(self, server):
        self.server, self.port = server, server.port
        server.sql(f"CREATE ROLE {USER} LOGIN PASSWORD '{PASSWORD}'; GRANT ALL ON SCHEMA public TO {USER}")

    def login(self, port=None, user=USER):
        """Keys for the config's `sink`. `port` is that of a proxy."""
        return {"dsn": f"postgresql://{user}@127.0.0.1:{port or self.port}/postgres", "password": PASSWORD}

    def sql(self, statement, binds=None, user=USER):
        """Run and commit, with binds written `:name`. Returns the rows, or how many changed."""
        if binds:
            statement = re.sub(r"(?<!:):(\w+)", r"%(\1)s", statement.replace("%", "%%"))
        with psycopg.connect(self.login(user=user)["dsn"], password=PASSWORD, autocommit=True) as connection:
            cursor = connection.execute(statement, binds)
            return cursor.fetchall() if cursor.description else cursor.rowcount

    def kill(self):
        self.server.kill()

    def start(self):
        self.server.start()


class Oracle(Database):
    type, private = "oracle", False

    def __init__(self, dsn, user, password):
        self._dsn, self.user, self.password = dsn, user, password

    def login(self):
        return {"dsn": self._dsn, "user": self.user, "password": self.password}

    def sql(self, statement, binds=None):
        with oracledb.connect(**self.login()) as connection, connection.cursor() as cursor:
            cursor.execute(statement, binds, fetch_lobs=False)
            result = cursor.fetchall() if cursor.description else cursor.rowcount
            connection.commit()
            return result

    def start(self):
        pass

    def drop_tables(self, table):
        for suffix in "", "_KEYS", "_COMMITS", "_LOGS", "_ERASED":
            with suppress(oracledb.Error):
                self.sql(f"DROP TABLE {table}{suffix} PURGE")


class OracleRig(Oracle):
    private = True

    def __init__(self, server, mirror):
        super().__init__(None, USER, PASSWORD)
        self.server, self._mirror, self.port = server, mirror, mirror.port

    def login(self, port=None):
        return super().login() | {"dsn": f"127.0.0.1:{port or self.port}/FREEPDB1"}

    def drop_tables(self, table):
        """The rig's dictionary views take seconds once it has many indexes."""
        with suppress(psycopg.Error), self.server.connect() as backend:  # A test may leave it dead, or a lock held.
            backend.execute("SET lock_timeout = '1s'")
            ours = "SELECT CAST(oid AS regclass) FROM pg_class WHERE relkind = 'r' AND relname ILIKE %s"
            for (name,) in backend.execute(ours, [f"{table}%"]).fetchall():
                backend.execute(f"DROP TABLE {name} CASCADE")

    def kill(self):
        self._mirror.kill()
        self.server.kill()

    def start(self):
        self.server.start()
        self._mirror.start()


@contextmanager
def postgres():
    with PostgresServer(at_least=14) as server:
        yield Postgres(server)


@contextmanager
def oracle():
    """The Oracle Database that ORACLE_DSN names, else the rig."""
    if dsn := os.environ.get("ORACLE_DSN"):
        yield Oracle(dsn, os.environ["ORACLE_USER"], os.environ["ORACLE_PASSWORD"])
        return
    with ExitStack() as stack:
        server = stack.enter_context(Backend())
        rig = OracleRig(server, stack.enter_context(Mirror(server, USER, PASSWORD)))
        rig.sql("SELECT 1 FROM DUAL")  # The mirror installs itself at the first login, which must come alone.
        yield rig
