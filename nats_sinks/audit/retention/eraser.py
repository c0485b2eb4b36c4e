"""Erases records, a bounded batch at a time. Each batch goes through the same steps, under one lock:

1. Read the holds again, and drop what they cover.
2. Commit receipts, which name those holds.
3. Replace the records with tombstones.
4. Commit that the receipts were carried through.

After a crash, `finish` does steps 1, 3 and 4 for the receipts that lack the last.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace

from nats_sinks.admission.lineage import ARTIFACT_FIELD
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.retention import review
from nats_sinks.audit.retention.book import END, Book
from nats_sinks.audit.retention.scope import Scopes
from nats_sinks.audit.search import Progress, no_progress
from nats_sinks.ledger.tree import leaf_hashes
from nats_sinks.records.record import NULL, Notice, Record, Ref, delivery_id
from nats_sinks.store import receipts
from nats_sinks.store.artifact_files import Removal
from nats_sinks.store.log import Erasure
from nats_sinks.store.reader import Reader
from nats_sinks.store.receipts import Item
from nats_sinks.store.store import Store

_RECEIPT_RECORDS = 2_500
_MANY_RECORDS = 1_000
"""A run that erases so many uses range receipts, which take next to no space. A smaller one keeps each time."""


class Doomed(NamedTuple):
    log: str
    record: Record
    """Without its content, which a batch need not keep in memory."""
    item: Item
    rule: str

    @classmethod
    def of(cls, log: str, line: bytes, record: Record, rule: str) -> Doomed:
        item = Item(record.log_index, leaf_hashes([line])[0], *delivery_id(record), record.replay_of is not None)
        empty = {"payload": NULL, "mission_metadata": NULL, "security_labels": NULL}
        return cls(log, replace(record, headers=None, headers_base64=None, **empty), item, rule)

    def erasure(self, listed: Item, receipt: Ref) -> Erasure:
        """`listed` is the record as that receipt has it."""
        return Erasure(self.record, listed._replace(leaf_hash=self.item.leaf_hash).tombstone(receipt))


class Message(NamedTuple):
    """A record, and the quarantine record that it was replayed from. They go or stay together."""

    last: Doomed
    source: Doomed | None

    @property
    def records(self) -> list[Doomed]:
        return [self.source, self.last] if self.source else [self.last]


class Eraser:
    def __init__(self, store: Store, excused: Collection[str] = ()) -> None:
        self._store, self._excused, self._keys = store, excused, ReaderKeys(store.config)
        self.book = Book(self._keys.digest_key)
        self.erased = 0
        self.letters: Counter[str] = Counter()
        """Dead letters of the erased records, by subject."""
        self.objects = 0
        """Erased records whose artifact came from the bucket."""
        self.artifacts = Removal()

    def reader(self) -> Reader:
        return self._store.deciding_reader(excused=self._excused)

    @contextmanager
    def _locked(self) -> Iterator[Reader]:
        with self.reader() as reader:  # Most of it before the lock, for which a daemon may have to wait.
            self.book.catch_up(reader)
        self.book.add_shared(self._store)
        with self._store.log.maintenance():
            self.book.add_saved_copies(self._store)
            with self.reader() as reader:
                self.book.catch_up(reader)
            self.book.require_reviewed()
            yield reader

    def erase(self, batch: Sequence[Message], judged_under: Collection[str], grounds: dict[str, Any]) -> None:
        """Erase messages that none of the holds `judged_under` covers, unless a newer one does."""
        self._store.log.prepare_erasure(Ref(each.log, each.item.log_index) for one in batch for each in one.records)
        with self._locked() as reader:
            holds = self.book.active_holds()
            if newer := [hold.scope for hold in holds if hold.id not in judged_under]:
                scopes = Scopes(newer, self._keys)
                batch = [each for each in batch if not scopes.covers(*_read_again(reader, each))]
            grounds = grounds | {"holds": [hold.id for hold in holds], "seen": dict(self.book.read_to)}
            entered: list[Ref] = []
            in_ranges = self._store.log.shrinks_runs and self.erased + len(batch) >= _MANY_RECORDS
            # Sources first: a crash must not leave one behind with no replay to lead to it.
            for doomed in [each.source for each in batch if each.source], [each.last for each in batch]:
                doomed.sort(key=lambda each: (each.log, each.record.log_index))
                for log, group in groupby(doomed, key=lambda each: each.log):
                    starts = _generation_starts(reader, log) if in_ranges else None
                    entered += self._erase_from(log, list(group), grounds, starts)
            self._end(entered, [])
        self.erased += len(batch)

    def _erase_from(
        self, log: str, doomed: list[Doomed], grounds: dict[str, Any], generation_starts: list[int] | None
    ) -> list[Ref]:
        by_index = {each.item.log_index: each for each in doomed}
        entered, erasures = [], []
        for items, receipt_for in _receipts(doomed, generation_starts):
            rules = sorted({by_index[item.log_index].rule for item in items})
            [receipt] = self._store.log.add_notices([receipt_for(rules=rules, **grounds)])
            entered.append(receipt)
            erasures += [by_index[item.log_index].erasure(item, receipt) for item in items]
        self._replace(log, sorted(erasures, key=lambda each: each.record.log_index))
        return entered

    def _replace(self, log: str, erasures: list[Erasure]) -> None:
        for record, _ in erasures:
            if self._store.artifacts and record.artifact:
                self._store.artifacts.condemn(record.artifact.sha256, record.stored_at_ns)
        self._store.log.erase(log, erasures)
        self.objects += sum(record.artifact is not None for record, _ in erasures)
        self.letters.update(record.dead_letter_subject for record, _ in erasures if record.dead_letter_subject)

    def _end(self, entered: Collection[Ref], spared: list[review.Leftover]) -> None:
        if entered:
            kept = [f"{each.receipt} {each.record.log_index}" for each in spared]
            self._store.log.add_notices([Notice.of(END, receipts=sorted(map(str, entered)), spared=kept)])

    def finish(self, progress: Progress = no_progress) -> int:
        """Read on for the holds, then erase what receipts name and is still there. Returns how many.

        Call it before `erase`.
        """
        finished = self._finish_receipts(progress)
        self._store.log.free_erased()
        self.remove_artifacts()
        return finished

    def remove_artifacts(self) -> None:
        """Delete the artifacts of erased records that no other record names, also those that a crash left."""
        if artifacts := self._store.artifacts:
            with self._store.log.maintenance(), self.reader() as reader:
                removal = artifacts.remove_condemned(self._store.log.store_id(), partial(is_named, reader))
            removal.removed += self.artifacts.removed
            self.artifacts = removal

    def _finish_receipts(self, progress: Progress) -> int:
        with self.reader() as reader:
            self.book.catch_up(reader, progress)
        covered, receipts_now = reader.tombstones.covered, self.book.receipts.items()
        unended = {ref for ref, each in receipts_now if each.seen is not None and str(ref) not in self.book.ended}
        if not unended and not any(review.leftovers(reader, self.book, covered)):
            return 0
        with self._locked() as reader:
            left = [each for each in review.leftovers(reader, self.book, covered) if each.log not in self._excused]
            scopes = Scopes((hold.scope for hold in self.book.active_holds()), self._keys)
            held = {delivery_id(each.record) for each in left if scopes.covers(each.record)}
            # Two receipts can name one record.
            free = {(each.log, each.item.log_index): each for each in left if delivery_id(each.record) not in held}
            for log, group in groupby(sorted(free), key=lambda place: place[0]):
                doomed = [free[place] for place in group]
                self._replace(log, [Erasure(each.record, each.item.tombstone(each.receipt)) for each in doomed])
            spared = [each for each in left if delivery_id(each.record) in held]
            self._end(unended | {each.receipt for each in left}, spared)
        finished = len({delivery_id(each.record) for each in free.values()})
        self.erased += finished
        return finished


def _receipts(
    doomed: list[Doomed], generation_starts: list[int] | None
) -> Iterator[tuple[list[Item], Callable[..., Notice]]]:
    """Share records of one log out among receipts: range receipts, if it is given where generations start."""
    log, listed = doomed[0].log, [each.item for each in doomed]
    if generation_starts is not None:
        if groups := receipts.grouped((item for item in listed if not item.replayed), generation_starts):
            yield receipts.items_in(groups), partial(receipts.range_receipt_for, log, groups)
        listed = [item for item in listed if item.replayed]
    for start in range(0, len(listed), _RECEIPT_RECORDS):
        some = listed[start : start + _RECEIPT_RECORDS]
        yield some, partial(receipts.receipt_for, log, some)


def _generation_starts(reader: Reader, log: str) -> list[int]:
    """A recreated stream repeats sequences, so a redelivery could be mistaken for another generation's message."""
    return sorted(notice.data.get("sizes", {}).get(log, ref.index) for ref, notice in reader.notices("source"))


def is_named(reader: Reader, digest: str) -> bool:
    return any(
        record.artifact and record.artifact.sha256 == digest for _, record in reader.find(ARTIFACT_FIELD, digest)
    )


def _read_again(reader: Reader, message: Message) -> Iterator[Record]:
    for each in message.records:
        for _, entry in reader.decode(each.log, [reader.line(Ref(each.log, each.record.log_index))]):
            if isinstance(entry, Record):
                yield entry


def was_interrupted(reader: Reader) -> bool:
    """Say quickly whether the last erasure was left unfinished."""
    last = reader.last_notice(receipts.KIND, END)
    return last is not None and last.kind == receipts.KIND and "seen" in last.data
