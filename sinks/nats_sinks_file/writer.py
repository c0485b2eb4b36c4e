"""One turn at writing to a file store: recover, append, and leave everything in order."""

import logging
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from nats_sinks.common import ranges
from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit
from nats_sinks.ledger.note import Checkpoint
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import DeliveryId, Notice, Ref
from nats_sinks.store.chain import Chain, new_log_id
from nats_sinks.store.checks import contradiction
from nats_sinks.store.continuity import Break, Consent, Continuity
from nats_sinks.store.destination import Appended
from nats_sinks.store.identity import new_store_id
from nats_sinks.store.log import Erasure, Log
from nats_sinks.store.storage import END
from nats_sinks.store.verdicts import Earlier, Holder, Known, Sought, identities_of, settle
from nats_sinks_file import compression, eraser, recovery
from nats_sinks_file.appender import Appender
from nats_sinks_file.cold.outline import Seen
from nats_sinks_file.index import BLOCK, SEQUENCE_GROUP
from nats_sinks_file.indexer import Indexer, is_passing, remove_index
from nats_sinks_file.locks import WriterLock
from nats_sinks_file.options import FileOptions
from nats_sinks_file.segment_file import Segment
from nats_sinks_file.segments import LogFiles
from nats_sinks_file.storage import FileStorage

logger = logging.getLogger(__name__)


class Writer:
    """After any error it must be closed. The next one starts from what is on disk."""

    def __init__(
        self,
        owner: Log,
        storage: FileStorage,
        options: FileOptions,
        consent: Consent = Consent(),  # noqa: B008
        *,
        rebuild: bool = False,
    ) -> None:
        self._owner, self._storage, self._directory = owner, storage, options.directory
        self._folder, self._indexes = storage.folder, storage.live_indexes
        self.done: list[str] = []
        """What recovery did, for the operator."""
        with ExitStack() as self._resources:
            self.lock = WriterLock(self._directory)
            self._resources.callback(self.lock.close)
            self._resources.callback(self._indexes.clear)
            continuity = Continuity(storage, owner.state, consent)
            recovery.remove_partial_files(self._folder)
            compression.finish_after_crash(self._folder)
            eraser.finish_after_crash(self._folder)
            breaks = self._recover(continuity, consent)
            logs = storage.logs()
            goes_on = logs and not breaks and logs[-1] not in continuity.closed
            log = logs[-1] if goes_on else new_log_id([*logs, *continuity.identity.saved])
            files = LogFiles(self._folder, log)
            self.chain = Chain(continuity, continuity.identity.id or new_store_id(), log, files.commit_before())
            self._appender = Appender(options, log, files.last)
            self._resources.callback(self._appender.close)
            for each in logs:
                if rebuild:
                    remove_index(self._directory, each)
                self._open_index(each)
            opening = continuity.opening_notices(log, self.chain.store_id, breaks)
            self.add_notices(opening + self.chain.opening_notices(owner.indexing_rules) + self._unrecorded_tails())
            self.chain.save(now=True)
            self.done += continuity.settle(self.chain.store_id, breaks)
            self._resources = self._resources.pop_all()

    def _open_index(self, log: str) -> None:
        self._indexes[log] = Indexer.current(self._folder, log)
        self._resources.callback(self._indexes[log].close)

    def _recover(self, continuity: Continuity, consent: Consent) -> list[Break]:
        """Put the last log's tail in order. Returns the breaks that were accepted, and raises for any other."""
        logs = self._storage.logs()
        if not logs or logs[-1] in continuity.closed:
            return continuity.breaks()
        log, saved = logs[-1], continuity.identity.saved.get(logs[-1])
        note = saved.checkpoint if saved else None
        durable = Checkpoint.parse(note).size if note else 0
        files = LogFiles(self._folder, log)
        segment = files.segment_of(END)
        tail = recovery.read_tail(segment, durable)
        # A log that is behind its checkpoint has lost more than an unfinished batch. Leave it as it is.
        why = "its last commit line is malformed" if tail.damaged else note and contradiction(self._storage, log, note)
        why = why or recovery.misnamed(files, segment)
        if why and not consent.accept:
            raise continuity.refusal(log, why)
        if tail.size > tail.end and not tail.damaged:
            name = str(recovery.set_aside(segment, tail).relative_to(self._directory))
            self.done.append(f"Moved an unfinished batch of {tail.size - tail.end} bytes to {name}.")
            logger.warning("%s Its messages were not acknowledged, so they will come again.", self.done[-1])
        if tail.head and tail.head.size > durable and not segment.is_compressed:
            recovery.make_durable(segment, tail)
        return continuity.breaks([(log, why)] if why else [])

    def _unrecorded_tails(self) -> list[Notice]:
        """Return a notice for each tail that has none. A crash or a refusal can come between the move and that."""
        tails = recovery.unrecorded_tails(self._directory, self._storage)
        return [Notice.of("set_aside", file=name, bytes=size) for name, size in tails.items()]

    @contextmanager
    def _index_faults(self) -> Iterator[None]:
        """Remove a damaged index, so that the next writer rebuilds it."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if not is_passing(error):
                for log in self._indexes:
                    remove_index(self._directory, log)
            raise

    # Appending

    def append(self, batch: Batch) -> Appended:
        owner = self._owner
        self.add_notices(self.chain.indexing_change(owner.indexing_rules))
        known = Known(self._earlier(batch), self._holders(identities_of(batch)))
        settled = settle(batch, known, self.chain.next_ref, owner)
        if not settled.fresh:
            return Appended(settled.outcomes, settled.refs, None)
        signed = self.chain.sign_batch(settled.fresh.lines, self._appender.stage)
        self._commit(signed.commit, lambda index, size: index.add_records(settled, signed, size))
        return Appended(settled.outcomes, settled.refs, signed.commit)

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        if notices:
            lines, signed = self.chain.sign_notices(notices)
            self._appender.stage(lines)
            self._commit(signed.commit, lambda index, size: index.add_notices(notices, signed, size))
        return [Ref(self.chain.log, notice.log_index) for notice in notices]

    def _commit(self, commit: Commit, add_to_index: Callable[[Indexer, int], None]) -> None:
        """Make the staged lines durable, with their commit line, and then index them."""
        log, first = self.chain.log, self.chain.size
        self._appender.stage([encode(commit)])
        self.lock.check_in_place()
        size = self._appender.append(first)
        self.chain.advance(commit)
        with self._index_faults():
            if not (index := self._indexes.get(log)):
                # Only now, so that a log that never got a segment leaves no index behind.
                return self._open_index(log)
            return add_to_index(index, size)

    # What the store already has

    def _earlier(self, batch: Batch) -> dict[DeliveryId, Earlier]:
        """Look up the deliveries that could be stored already: one that is later than all before it cannot be.

        Nor can one whose sequence is higher, which tells where a clock stepped back or another stream is ahead.
        """
        done = [index.done for index in self._indexes.values()]
        newest = max(each.newest_ns for each in done)
        if min(batch.jetstream_times, default=0) > newest:
            return {}
        highest = {stream: max(each.highest_sequence(stream) for each in done) for stream in set(batch.streams)}
        if min(batch.sequences, default=0) > max(highest.values(), default=0):
            return {}
        wanted = Sought(
            (stream, sequence, at_ns)
            for stream, sequence, at_ns in batch.delivery_ids()
            if at_ns <= newest and sequence <= highest[stream]
        )
        found = self._deliveries({(stream, sequence // SEQUENCE_GROUP) for stream, sequence in wanted.sequences})
        # In log order, so that a replay wins over the record that it supersedes.
        return {
            delivery: Earlier(Ref(log, seen.log_index), seen.outcome)
            for log, seen in found
            for delivery in wanted.within(seen.stream, seen.sequence, seen.earliest_ns, seen.latest_ns)
        }

    def _deliveries(self, groups: set[tuple[str, int]]) -> Iterator[tuple[str, Seen]]:
        """Yield, in order, the messages of every block that has one of these streams and groups of sequences."""
        with self._index_faults():
            for log, index in self._indexes.items():
                size, files = index.done.size, LogFiles(self._folder, log)
                blocks: set[int] = set()
                for stream, group in groups:
                    lowest = group * SEQUENCE_GROUP
                    blocks.update(index.delivery_blocks(index.done, stream, lowest, lowest + SEQUENCE_GROUP - 1))
                for first, last in ranges.from_numbers(blocks):
                    for seen in files.deliveries(first * BLOCK, min((last + 1) * BLOCK, size)):
                        yield log, seen

    def _holders(self, identities: list[str]) -> dict[str, Holder]:
        if not identities:
            return {}
        with self._index_faults():
            return {
                identity: Holder(Ref(log, entry), content)
                for log, index in reversed(self._indexes.items())
                for identity, entry, content in index.claims(identities)
            }

    # Upkeep

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        self.lock.check_in_place()
        # The marker then leads the next writer to rebuild an index that failed half way.
        eraser.erase(self._folder, log, erasures, self._indexes[log])
        self._appender.reopen()

    @property
    def open_segment(self) -> Segment | None:
        return self._appender.segment

    def seal(self, *, only_if_full: bool = False) -> None:
        if not self._appender.is_empty and (self._appender.is_full() or not only_if_full):
            self.lock.check_in_place()
            self._appender.roll(self.chain.size)

    def tick(self) -> None:
        self.lock.check_in_place()
        self._appender.check_in_place()
        self.chain.save()
        with self._index_faults():
            for index in self._indexes.values():
                index.update_catalogue()
                index.save()

    def close(self, *, failed: bool = False) -> None:
        with self._resources:
            self.chain.save(now=True)
            for index in () if failed else self._indexes.values():
                with suppress(sqlite3.Error, OSError):  # The next writer catches up.
                    index.update_catalogue(now=True)
                    index.save(now=True)
