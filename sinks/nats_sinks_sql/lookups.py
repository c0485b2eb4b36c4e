"""What a writer asks the tables about earlier messages. A row that no commit covers is not stored."""

from collections.abc import Iterator, Sequence
from typing import Any

from nats_sinks.common import ranges
from nats_sinks.errors import StoreUnavailable
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import Ref, published_between
from nats_sinks.store.contract import Outcome
from nats_sinks.store.destination import Verdict
from nats_sinks.store.storage import Arrival
from nats_sinks.store.verdicts import Earlier, Holder, Known, Sought, identities_of
from nats_sinks_sql.rows import fit
from nats_sinks_sql.statements import IN_LIST
from nats_sinks_sql.storage import SqlStorage

_NEAR = 4096
"""Sequences that are closer than this are looked up together."""


def known_of(storage: SqlStorage, batch: Batch) -> Known:
    deliveries, holders = {}, {}
    wanted = Sought(batch.delivery_ids())
    for stream in set(batch.streams):
        sequences = sorted(sequence for each, sequence in wanted.sequences if each == stream)
        rows = _select_in(storage, storage.sql.deliveries, sequences, fit(stream))
        for log, index, size, sequence, at_ns, status, reason, detail in rows:
            window = at_ns, at_ns
            if status == Verdict.ERASED and wanted.within(stream, sequence, 0, at_ns - 1):
                window = storage.published_between(Arrival(log, index, sequence, at_ns))
            for delivery in wanted.within(stream, sequence, *window):
                ref = _signed(storage, Ref(log, index), size)
                deliveries[delivery] = Earlier(ref, Outcome(Verdict(status), reason, detail))
        for first, last in ranges.merge((sequence, sequence + _NEAR) for sequence in sequences):
            for log, each in storage.erased.with_sequences(stream, first, last - _NEAR):
                for delivery in wanted.within(stream, each.stream_sequence, *published_between(each)):
                    deliveries[delivery] = Earlier(Ref(log, each.log_index), Outcome(Verdict.ERASED))
    rows = _select_in(storage, storage.sql.claims, sorted(set(identities_of(batch))))
    for log, index, size, identity, content in rows:
        holders[identity] = Holder(_signed(storage, Ref(log, index), size), content)
    return Known(deliveries, holders)


def _select_in(storage: SqlStorage, sql: str, values: Sequence[object], *binds: object) -> Iterator[Any]:
    for start in range(0, len(values), IN_LIST):
        some = list(values[start : start + IN_LIST])
        yield from storage.select(sql, *binds, *some, *[some[0]] * (IN_LIST - len(some)))


def _signed(storage: SqlStorage, ref: Ref, signed_size: int | None) -> Ref:
    if ref.index >= (signed_size or 0):
        raise unsigned_rows(storage, ref.log, signed_size or 0)
    return ref


def unsigned_rows(storage: SqlStorage, log: str, signed_size: int) -> StoreUnavailable:
    """Such rows hold a unique key that the message's real record needs, and the daemon may not delete them."""
    schema = storage.dialect.schema
    return StoreUnavailable(
        f"{storage.describe()} has rows that no commit signs, in the way of messages that are not stored. "
        f"Have the owner move them out of {schema.events.name} and {schema.keys.name}: "
        f"they are those WHERE LOG_ID = '{log}' AND LOG_INDEX >= {signed_size}."
    )


def has_unsigned_rows(storage: SqlStorage, log: str) -> bool:
    [(last,)] = storage.select(storage.sql.last_row, log)
    head = storage.head(log)  # After the rows, since a commit appears together with its own.
    return last is not None and last >= (head.size if head else 0)
