"""Opens readers on a store that is being written, cheaply enough to do so after each commit."""

import time

from nats_sinks.errors import IntegrityError, StoreUnavailable
from nats_sinks.store.reader import Reader
from nats_sinks.store.store import Store

_FULL_CHECK_SECONDS = 2.0


class Tail:
    """Between full checks of the store's identity and checkpoints, it only sees that signed heads have grown."""

    def __init__(self, store: Store) -> None:
        self.store = store
        store.ignore_cold_copy()
        self._last: Reader | None = None
        self._checked_at = 0.0

    def reader(self) -> Reader:
        last, self._last = self._last, None
        is_fresh = time.monotonic() - self._checked_at < _FULL_CHECK_SECONDS
        self._last = (self._grown_from(last) if last and is_fresh else None) or self._checked()
        return self._last

    def _grown_from(self, last: Reader) -> Reader | None:
        reader = Reader(self.store.storage, last.trusted)
        if reader.heads.keys() != last.heads.keys():
            return None
        for log, head in reader.heads.items():
            if head != last.heads[log]:
                if head.size <= last.heads[log].size:
                    return None
                try:
                    head.verify(log, reader.trusted)
                except ValueError:
                    return None
        reader.pinned = last.pinned
        return reader

    def _checked(self) -> Reader:
        store = self.store
        if not store.storage.logs():  # The writer holds its messages for the same reason, and so do we.
            raise StoreUnavailable(f"The store {store.describe()} is gone. Mount it or move it back.")
        with store.heads_reader() as reader:
            if not reader.trusted:
                raise IntegrityError(f"There is no key in {store.state.directory} to check the store with. Restore it.")
        self._checked_at = time.monotonic()
        return reader
