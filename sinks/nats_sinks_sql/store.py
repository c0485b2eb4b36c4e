"""The SQL store. Each database supplies a dialect."""

from collections.abc import Mapping
from typing import ClassVar

from nats_sinks.config.model import Config
from nats_sinks.store.store import Store
from nats_sinks.store.trial import Trial
from nats_sinks_sql import ddl
from nats_sinks_sql.dialect import Dialect
from nats_sinks_sql.log import SqlLog
from nats_sinks_sql.replica import SqlReplica
from nats_sinks_sql.storage import SqlStorage
lazy from nats_sinks_sql.trial.checks import SqlTrial


class SqlStore(Store):
    make_dialect: ClassVar[type[Dialect]]

    def make_storage(self) -> SqlStorage:
        self.dialect = self.make_dialect(self.options)
        return SqlStorage(self.dialect)

    def make_log(self) -> SqlLog:
        return SqlLog(self.config, SqlStorage(self.dialect, writing=True))

    def make_replica(self) -> SqlReplica:
        return SqlReplica(self.dialect)

    def trial(self, logins: Mapping[str, Config], messages: int) -> Trial:
        return SqlTrial(self.config, logins, messages)

    def ddl(self, *, writer: str, auditor: str, retention: str, tablespace: str | None = None) -> str:
        return ddl.script(self.dialect, writer, auditor, retention, tablespace)
