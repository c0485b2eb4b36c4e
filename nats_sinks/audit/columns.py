"""Records as columns, from which CSV and Parquet are written. Working a column at a time is twice as fast."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from nats_sinks.audit.search import Row
from nats_sinks.records.record import Record


class Columns:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.logs, _, self.entries = zip(*rows, strict=True)
        self._all_are_records = {Record}.issuperset(map(type, self.entries))

    def __getitem__(self, field: str) -> list[Any]:
        """Return each row's value of a record's field. A tombstone has None for most."""
        if self._all_are_records:
            return list(map(attrgetter(field), self.entries))
        return [getattr(entry, field, None) for entry in self.entries]
