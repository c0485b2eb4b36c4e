"""Finds the records of a selection: through the index as far as it reaches, and by reading the rest."""

import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from operator import itemgetter

from nats_sinks.admission.context import ANY_HIDDEN_ID
from nats_sinks.admission.lineage import FIXED_FIELDS
from nats_sinks.audit.keys import Locked, ReaderKeys
from nats_sinks.audit.matching import Matcher, lines_with
from nats_sinks.audit.selection import Selection, lineage_path
from nats_sinks.audit.superseded import Superseded
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import ConfigError, CustodyError, IntegrityError
from nats_sinks.records.record import ANY_QUARANTINE, ANY_REPLAY, Entry, Record, Ref, Tombstone
from nats_sinks.store.indexing import IndexReach
from nats_sinks.store.reader import Reader
from nats_sinks.store.storage import Span
from nats_sinks.store.union import UnionReader

Row = tuple[str, bytes, Record | Tombstone]
"""A message's log, line and entry."""
After = Ref | Mapping[str, Ref] | None
"""Where a page ended: at a record, or, by the name of each store, at the last record that was given of it."""
Progress = Callable[[int], None]
"""Told how many more entries were read."""

DAMAGED_CONTENT = (ValueError, TypeError, AttributeError, LookupError, RecursionError)
"""What reading a record's body or metadata raises if its line was edited, and still decodes."""

_PART_LINES = 256
_WORTH_A_HINT = 100_000
# These have few values, so another field is the better way into the index.
_BROAD_FIELDS = ("subject", "source_system", "tenant", "region", "mission_id")

logger = logging.getLogger(__name__)


def no_progress(entries: int) -> None: ...


def damaged_record(record: Record | Tombstone) -> IntegrityError:
    return IntegrityError(f"Entry {record.log_index} is damaged. `nats-sink verify CONFIG` says where it is.")


class Search:
    """Gives each message once, under its effective status: a replay stands for the record that it supersedes."""

    def __init__(self, reader: Reader, keys: ReaderKeys, progress: Progress = no_progress) -> None:
        self.reader, self.keys, self._progress = reader, keys, progress
        self.locked = 0
        """Encrypted records that could not be judged."""
        self._beyond: dict[str, list[Span]] = {}
        members = reader.members if isinstance(reader, UnionReader) else {}
        self._members = {name: Search(member, keys, progress) for name, member in members.items()}

    @cached_property
    def superseded(self) -> Superseded:
        return Superseded(self.reader)

    @cached_property
    def _reach(self) -> IndexReach:
        return IndexReach(self.reader, self.keys.rules, self.keys.digest_key)

    def beyond_index(self, field: str) -> list[Span]:
        if field not in self._beyond:
            self._beyond[field] = [] if field in (*FIXED_FIELDS, "quarantine") else self._reach.beyond(field)
        return self._beyond[field]

    def _is_indexed(self, field: str, log: str, index: int) -> bool:
        return not any(span.log == log and span.start <= index < span.stop for span in self.beyond_index(field))

    def require_complete(self) -> None:
        if locked := self.locked + sum(member.locked for member in self._members.values()):
            raise CustodyError(
                f"The answer is partial: {locked:,} encrypted records could not be judged. "
                "Put their keys in the config's `encryption` section."
            )

    def index_for(self, selection: Selection) -> str | None:
        """Return the field by which to look the selection up, if it has one."""
        if fields := selection.lineage_fields:
            return min(fields, key=lambda field: (_count(self.beyond_index(field)), field in _BROAD_FIELDS))
        return "quarantine" if selection.where.get("status") == ("quarantined",) else None

    def times(self, selection: Selection) -> list[tuple[int, int]]:
        """Return what `Storage.times` does, or nothing if a narrower window would leave no less to read."""
        for each in self._members.values() or [self]:
            if (field := each.index_for(selection)) and each.beyond_index(field):
                return []
        return self.reader.storage.times(Matcher(selection, self.keys).pushed_down)

    def select(self, selection: Selection, after: After = None, *, use_index: bool = True) -> Iterator[Row]:
        """Yield the selected messages in the order of storing, from the one that follows `after`."""
        if isinstance(after, Ref) and not 0 <= after.index < self.reader.sizes.get(after.log, 0):
            raise ConfigError(f"--after {after} is no record of this store. Start from the first page.")
        if self._members:
            return self._select_in_each(selection, after, use_index)
        if isinstance(after, Mapping):
            raise ConfigError("--after is from a query of several stores. Start from the first page.")
        matcher = Matcher(selection, self.keys, self._is_indexed)
        field = self.index_for(selection) if use_index else None
        if field is None:
            # Where the other logs were at that record is not known, so those are read from their start.
            logs = [
                span._replace(start=after.index) if after and span.log == after.log else span
                for span in self._everything()
            ]
            sources = [self._scan(self._narrowed([span], matcher, use_index), matcher) for span in logs]
        else:
            spans = self.beyond_index(field)
            if not spans:
                return self._look_up(field, selection, matcher, after)
            if _count(spans) > _WORTH_A_HINT:
                advice = "`nats-sink recover CONFIG` finds out how many of them need reading"
                logger.info("Reading %d entries that were not indexed by today's %s. %s.", _count(spans), field, advice)
            sources = [self._scan([each for each in spans if each.log == log], matcher) for log in self.reader.heads]
            sources.append(self._look_up(field, selection, matcher, None))
        rows = heapq.merge(*sources, key=_order_of_storing) if len(sources) > 1 else sources[0]
        return _following(iter(rows), after) if after else iter(rows)

    def _select_in_each(self, selection: Selection, after: After, use_index: bool) -> Iterator[Row]:
        """Each store goes on from a place of its own, since their clocks and commits keep no common order."""
        places = after if isinstance(after, Mapping) else {}
        found = [each.select(selection, places.get(name), use_index=use_index) for name, each in self._members.items()]
        rows = iter(heapq.merge(*found, key=_order_of_storing))
        return _following(rows, after) if isinstance(after, Ref) else rows

    def in_log_order(self, selection: Selection, *, use_index: bool = True) -> Iterator[Row]:
        """Yield the selected messages one log after another, or, by a lineage field, in the order of storing."""
        if selection.lineage_fields:
            return self.select(selection, use_index=use_index)
        if selection.takes_all:
            return self._scan(self._everything(), None)
        matcher = Matcher(selection, self.keys)
        return self._scan(self._narrowed(self._everything(), matcher, use_index), matcher)

    def _narrowed(self, spans: list[Span], matcher: Matcher, use_index: bool) -> Iterator[Span]:
        for span in spans:
            yield from self.reader.storage.narrowed(span, matcher.pushed_down) if use_index else [span]

    def interleaved(self, spans: list[Span]) -> Iterator[list[Row]]:
        """Yield the messages of the spans, a part of one log at a time. Workers' logs take turns by time."""

        def parts(span: Span) -> Iterator[tuple[int, list[Row]]]:
            stored_at_ns = 0
            for rows in self._parts(span, None):
                if rows:
                    stored_at_ns = getattr(rows[-1][2], "stored_at_ns", stored_at_ns)
                    yield stored_at_ns, rows

        for _, rows in heapq.merge(*map(parts, spans), key=itemgetter(0)):
            yield rows

    def replays_outside(self, spans: list[Span]) -> Iterator[Row]:
        """Yield the replays that `interleaved` leaves out. Each can be stored long after its message."""
        for ref, record in self.reader.find("replay_of", ANY_REPLAY):
            is_inside = any(span.log == ref.log and span.start <= ref.index < span.stop for span in spans)
            if not is_inside:
                yield ref.log, self.reader.line(ref), record

    def _everything(self) -> list[Span]:
        return [Span(log, 0, size) for log, size in self.reader.sizes.items()]

    def _scan(self, spans: Iterable[Span], matcher: Matcher | None) -> Iterator[Row]:
        return chain.from_iterable(rows for span in spans for rows in self._parts(span, matcher))

    def _parts(self, span: Span, matcher: Matcher | None) -> Iterator[list[Row]]:
        for lines in self.reader.read(span):
            self._progress(len(lines))
            # Entries decode a third faster in parts that fit the processor's cache.
            for at in range(0, len(lines), _PART_LINES):
                part = lines[at : at + _PART_LINES]
                if matcher:
                    yield self._matching(self._messages(span.log, matcher.sift(part)), matcher)
                else:
                    yield self._messages(span.log, part)

    def _look_up(self, field: str, selection: Selection, matcher: Matcher, after: Ref | None) -> Iterator[Row]:
        if field == "quarantine":
            values, needles = [ANY_QUARANTINE], [b'"status":"quarantined"']
        else:
            values = list(selection.where[lineage_path(field)])
            if field == "message_id" or field not in FIXED_FIELDS:
                values = [each for value in values for each in self.keys.spellings(value)]
            if field == "message_id" and self.keys.digest_key is None:
                values.append(ANY_HIDDEN_ID)
            needles = [encode(value) for value in values]
        wanted = set(values)
        for log, lines in self.reader.candidates(field, values, after, matcher.pushed_down):
            rows = self._messages(log, lines_with(needles, lines))
            indexed: list[Row] = [
                (log, line, entry)
                for _, line, entry in rows
                if type(entry) is Record
                and not wanted.isdisjoint(entry.values(field))
                and self._is_indexed(field, log, entry.log_index)
            ]
            yield from self._matching(indexed, matcher)

    def _messages(self, log: str, lines: list[bytes]) -> list[Row]:
        lines, entries = self.reader.decode_apart(log, lines)
        messages = self.messages_among(log, entries)
        if len(messages) < len(entries):
            kept = set(map(id, messages))
            lines = [line for line, entry in zip(lines, entries, strict=True) if id(entry) in kept]
        return list(zip(repeat(log), lines, messages))

    def messages_among(self, log: str, entries: Sequence[Entry]) -> list[Record | Tombstone]:
        """Leave out notices, and what is no message of its own."""
        if members := [each for each in self._members.values() if log in each.reader.heads]:
            return members[0].messages_among(log, entries)
        stored: list[Record | Tombstone] = [
            each for each in entries if type(each) is Record and each.status == "stored"
        ]
        if len(stored) == len(entries):
            return stored
        # An erased replay and its erased source are one message.
        messages = [
            each for each in entries if type(each) is Record or (isinstance(each, Tombstone) and not each.replayed)
        ]
        doubtful = [Ref(log, each.log_index) for each in messages if each.status in ("quarantined", "erased")]
        superseded = {ref.index for ref in self.superseded.among(doubtful)}
        return [each for each in messages if each.log_index not in superseded] if superseded else messages

    def _matching(self, rows: list[Row], matcher: Matcher) -> list[Row]:
        taken = []
        for log, line, entry in rows:
            try:
                if matcher.takes(log, entry):
                    taken.append((log, line, entry))
            except Locked:
                self.locked += 1
        return taken


def records_of(rows: Iterable[Row]) -> Iterator[tuple[Ref, Record]]:
    """Leave out what is erased."""
    return ((Ref(log, entry.log_index), entry) for log, _, entry in rows if type(entry) is Record)


def _count(spans: list[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def _order_of_storing(row: Row) -> tuple[int, str, int]:
    log, _, entry = row
    return entry.stored_at_ns if type(entry) is Record else entry.jetstream_at_ns, log, entry.log_index


def _following(rows: Iterator[Row], after: Ref) -> Iterator[Row]:
    for log, _, entry in rows:
        if Ref(log, entry.log_index) == after:
            yield from rows
            return
    raise CustodyError(f"The record {after} is no longer among the matches. Start from the first page.")
