"""Checks single records against their batch's checkpoint, without reading the whole log."""

from typing import NamedTuple

from nats_sinks.ledger.commit import decode_commit
from nats_sinks.ledger.tree import Tree
from nats_sinks.records.record import Record, Ref, decode_entry
from nats_sinks.store.continuity import leaves_of
from nats_sinks.store.contract import Store


class _Checked(NamedTuple):
    indexes: range
    lines: list[bytes] | None
    """None if the batch fails."""


class SignedRecords:
    """Keeps the last batch of each log, so ask in log order."""

    def __init__(self, store: Store) -> None:
        self._store, self._trusted = store, store.state.trusted_keys()
        self._last: dict[str, _Checked] = {}

    def has(self, ref: Ref, record: Record) -> bool:
        checked = self._last.get(ref.log)
        if checked is None or ref.index not in checked.indexes:
            checked = self._last[ref.log] = self._check(ref)
        indexes, lines = checked
        return lines is not None and ref.index in indexes and decode_entry(lines[ref.index - indexes.start]) == record

    def _check(self, ref: Ref) -> _Checked:
        before = self._store.commit_before(ref.log, ref.index)
        tree = before.tree() if before else Tree()
        batch = next(self._store.batches(ref.log, tree.size), None)
        lines = batch.lines if batch else []
        indexes = range(tree.size, tree.size + len(lines))
        commit = decode_commit(batch.commit or b"") if batch else None
        if commit is None or tree.extended(leaves_of(lines)) != commit.tree():
            return _Checked(indexes, None)
        try:
            commit.verify(ref.log, self._trusted)
        except ValueError:
            return _Checked(indexes, None)
        return _Checked(indexes, lines)
