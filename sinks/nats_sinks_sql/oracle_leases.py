"""Leases on Oracle: row locks, on a connection of their own, since a commit would release them.

A transaction that never ends keeps a tablespace from being made read-only, and Autonomous Database kills it. So a
thread ends the transaction every few seconds and locks the rows again, which also shows whether they are still ours.
DBMS_LOCK needs no transaction, but takes a grant from SYS.

A lease can be lost between two renewals. Nothing rests on it alone: unique keys guard the logs, and the fence erasure.
"""

import threading
import time

from nats_sinks_sql.oracle_login import close, oracledb

_YIELD_SECONDS = 0.25
_RELOCK_SECONDS = 1.0
_CLOSE_SECONDS = 3


class Leases:
    def __init__(self, db: oracledb.Connection, table: str, renewal_seconds: float) -> None:
        self._db, self._renewal_seconds = db, renewal_seconds
        self._sql = f"SELECT LOG_ID FROM {table} WHERE LOG_ID = :1 FOR UPDATE SKIP LOCKED"
        self._held: set[str] = set()
        self._seen_taken: set[str] = set()
        self._in_use, self._ending = threading.Lock(), threading.Event()
        self.lost: str | None = None
        """Why the leases are no longer held, if they are not."""
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def take(self, name: str) -> bool:
        with self._in_use:
            taken = self._lock(name)
            if taken and name in self._seen_taken:
                # Someone who polls would sooner or later hit its holder's renewal. Give the holder time to relock.
                self._renew()
                time.sleep(_YIELD_SECONDS)
                taken = self._lock(name)
            (self._held if taken else self._seen_taken).add(name)
            return taken

    def _lock(self, name: str) -> bool:
        with self._db.cursor() as cursor:
            cursor.execute(self._sql, [name])
            return bool(cursor.fetchall())

    def _renew(self) -> None:
        self._db.rollback()
        deadline = time.monotonic() + _RELOCK_SECONDS
        for name in self._held:
            while not self._lock(name):
                if time.monotonic() > deadline:
                    self.lost = f"another session took {name}"
                    return
                time.sleep(0.01)

    def _keep_renewing(self) -> None:
        while not self.lost and not self._ending.wait(self._renewal_seconds):
            try:
                with self._in_use:
                    self._renew()
            except (oracledb.Error, OSError) as error:
                self.lost = str(error).split("\n")[0].rstrip(".") or "no answer"
        with self._in_use:
            close(self._db)

    def release(self) -> None:
        """Start to free the leases."""
        self._ending.set()

    def close(self) -> None:
        self.release()
        self._renewer.join(_CLOSE_SECONDS)
