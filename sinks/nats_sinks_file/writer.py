"""One turn at writing to a file store: recover, append, and leave everything in order."""

import logging
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from operator import lt
from typing import TypeVar

from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit
from nats_sinks.ledger.note import Checkpoint
from nats_sinks.records.packed import Packed
from nats_sinks.records.record import DeliveryId, Notice, Record, Ref, Tombstone, delivery_id
from nats_sinks.store import continuity
from nats_sinks.store.chain import Chain, new_log_id
from nats_sinks.store.contract import Erasure, Outcome, Store
from nats_sinks.store.verdicts import Claim, outcome_of, settle
from nats_sinks_file import eraser, recovery, search
from nats_sinks_file.appender import Appender
from nats_sinks_file.indexer import Indexer, is_passing, remove_index
from nats_sinks_file.locks import WriterLock
from nats_sinks_file.options import FileOptions
from nats_sinks_file.segments import LogFiles

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Writer:
    """After any error it must be closed. The next one starts from what is on disk."""

    def __init__(self, store: Store, options: FileOptions, *, accept: bool = False, rebuild: bool = False) -> None:
        self._store, self._directory = store, options.directory
        self.done: list[str] = []
        """What recovery did, for the operator."""
        self.indexes: dict[str, Indexer] = {}
        with ExitStack() as self._resources:
            self.turn = WriterLock(self._directory)
            self._resources.callback(self.turn.close)
            recovery.remove_partial_files(self._directory)
            eraser.finish_after_crash(self._directory)
            breaks = self._recover(accept)
            if breaks:
                signer, open_logs = store.state.ensure_signer(), list[str]()
            else:
                signer, open_logs = continuity.writable(store)
            logs = store.logs()
            used = [*logs, *(each.log for each in breaks)]
            log = logs[-1] if logs and logs[-1] in open_logs else new_log_id(used)
            files = LogFiles(self._directory, log)
            self._chain = Chain(store, log, files.commit_before(), signer)
            self._appender = Appender(options, log, files.segments[-1] if files.segments else None)
            self._resources.callback(self._appender.close)
            for each in logs:
                if rebuild:
                    remove_index(self._directory, each)
                self._open_index(each)
            if notices := continuity.discontinuities(breaks) + self._chain.key_change() + self._unrecorded_tails():
                self.append(notices)
            self._chain.remember(now=True)
            self.done += continuity.close_logs(store, breaks)
            self._resources = self._resources.pop_all()

    def _open_index(self, log: str) -> Indexer:
        if log not in self.indexes:
            self.indexes[log] = Indexer.current(self._directory, log)
            self._resources.callback(self.indexes[log].close)
        return self.indexes[log]

    def _recover(self, accept: bool) -> list[continuity.Break]:
        """Deal with the last log's tail. Returns the breaks that were accepted."""
        store = self._store
        logs, remembered = store.logs(), store.state.remembered()
        kept = remembered.get(logs[-1]) if logs else None
        if not logs or (kept and kept.closed):
            return continuity.find_breaks(store) if accept else []
        log, note = logs[-1], kept.checkpoint if kept else None
        durable = Checkpoint.parse(note).size if note else 0
        segment = LogFiles(self._directory, log).segments[-1]
        tail = recovery.read_tail(segment, durable)
        # A log that is behind its checkpoint has lost more than an unfinished batch. Leave it as it is.
        why = (
            "its last commit line is malformed" if tail.damaged else note and continuity.contradiction(store, log, note)
        )
        why = why or recovery.misnamed(self._directory, log)
        if why and not accept:
            raise continuity.refusal(store, log, why)
        if tail.size > tail.end and not tail.damaged:
            name = str(recovery.set_aside(segment, tail).relative_to(self._directory))
            self.done.append(f"Moved an unfinished batch of {tail.size - tail.end} bytes to {name}.")
            logger.warning("%s Its messages were not acknowledged, so they will come again.", self.done[-1])
        if tail.head and tail.head.size > durable:
            recovery.make_durable(segment, tail)
        breaks = continuity.find_breaks(store) if accept else []
        if why:  # The reason on record is the one that the operator was refused with.
            breaks = [each for each in breaks if each.log != log]
            breaks.append(continuity.Break(log, why, note, head.checkpoint if (head := store.head(log)) else None))
        return breaks

    def _unrecorded_tails(self) -> list[Notice]:
        """Goes by the files, since a crash or a refusal can come between moving a tail and recording that."""
        tails = recovery.tails_set_aside(self._directory)
        for _, notice in self._store.notices("set_aside") if tails else ():
            tails.pop(notice.data.get("file", ""), None)
        return [Notice.of("set_aside", file=name, bytes=size) for name, size in tails.items()]

    @contextmanager
    def _index_faults(self) -> Iterator[None]:
        """A damaged index is removed, so that the next writer rebuilds it."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if not is_passing(error):
                for log in self.indexes:
                    remove_index(self._directory, log)
            raise

    def write_packed(self, batch: Sequence[Packed]) -> dict[int, Outcome]:
        """A message that is later than all before it cannot be a redelivery, and needs no lookup."""
        times = [self._newest_ns(), *[each.jetstream_at_ns for each in batch]]
        all_new = all(map(lt, times, times[1:])) and len({each.stream for each in batch}) == 1
        identities = [identity for each in batch if each.claim for identity in each.claim[0]]
        claims = self._claims(identities)
        if not all_new or claims or len(set(identities)) < len(identities):
            return self._settle([each.record() for each in batch], claims)
        self._commit(self._chain.seal_packed(batch, self._appender.stage), Indexer.add_packed, batch)
        return {}

    def write(self, records: Sequence[Record]) -> dict[int, Outcome]:
        return self._settle(records, self._claims([identity for record in records for identity in record.identities]))

    def _settle(self, records: Sequence[Record], claims: dict[str, Claim]) -> dict[int, Outcome]:
        next_ref = Ref(self._chain.log, self._chain.size)
        fresh, outcomes = settle(records, self._earlier(records), claims, next_ref, self._store.dead_letter_subject)
        if fresh:
            self.append(fresh)
        return outcomes

    def latest(self, stream: str) -> tuple[int, int] | None:
        return max(filter(None, (index.done.latest.get(stream) for index in self.indexes.values())), default=None)

    def _newest_ns(self) -> int:
        return max((at for index in self.indexes.values() for at, _ in index.done.latest.values()), default=-1)

    def _earlier(self, records: Sequence[Record]) -> dict[DeliveryId, Outcome]:
        newest = self._newest_ns()
        wanted = {delivery_id(record) for record in records if record.jetstream_at_ns <= newest}
        entries = self.deliveries({search.group_of(stream, sequence) for stream, sequence, _ in wanted})
        # In log order, so that a replay wins over the record that it supersedes.
        return {delivery_id(entry): outcome_of(entry) for entry in entries if delivery_id(entry) in wanted}

    def deliveries(self, groups: set[tuple[str, int]]) -> Iterator[Record | Tombstone]:
        with self._index_faults():
            for log, index in self.indexes.items() if groups else ():
                yield from search.deliveries(self._directory, log, index, groups)

    def _claims(self, identities: list[str]) -> dict[str, Claim]:
        with self._index_faults():
            return {
                identity: Claim(Ref(log, entry), content)
                for log, index in reversed(self.indexes.items() if identities else ())
                for identity, entry, content in index.claims(identities)
            }

    def append(self, entries: Sequence[Record | Notice]) -> str:
        """Commit the entries as one batch. Returns their log."""
        lines, commit = self._chain.seal(entries)
        self._appender.stage(lines)
        self._commit(commit, Indexer.add, entries)
        return self._chain.log

    def _commit(self, commit: Commit, add_to_index: Callable[[Indexer, T, Commit, int], None], entries: T) -> None:
        """The entries' lines are already staged."""
        chain = self._chain
        self._appender.stage([encode(commit)])
        self.turn.check_in_place()
        size = self._appender.append(chain.size)
        chain.advance(commit)
        with self._index_faults():
            if index := self.indexes.get(chain.log):
                add_to_index(index, entries, commit, size)
            else:  # Only now, so that a log that never got a segment leaves no index behind.
                self._open_index(chain.log)

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        self.turn.check_in_place()
        # The marker then leads the next writer to rebuild an index that failed half way.
        eraser.erase(self._directory, log, erasures, self.indexes[log])
        self._appender.reopen()

    def tick(self) -> None:
        self.turn.check_in_place()
        self._appender.check_in_place()
        self._chain.remember()
        with self._index_faults():
            for index in self.indexes.values():
                index.save()

    def close(self, *, failed: bool = False) -> None:
        with self._resources:
            self._chain.remember(now=True)
            for index in () if failed else self.indexes.values():
                with suppress(sqlite3.Error):  # The next writer catches up.
                    index.save(now=True)
