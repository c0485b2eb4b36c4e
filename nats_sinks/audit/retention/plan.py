"""Decides the fate of each record: under the rules, or under a request to erase. It changes nothing."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain
from typing import Any, NamedTuple

from nats_sinks.audit.followers import followed_size
from nats_sinks.audit.keys import Locked, ReaderKeys
from nats_sinks.audit.matching import Matcher
from nats_sinks.audit.retention.book import Book
from nats_sinks.audit.retention.schedule import Schedule
from nats_sinks.audit.retention.scope import Scopes
from nats_sinks.audit.search import Progress, Search, no_progress
from nats_sinks.audit.selection import Selection
from nats_sinks.config.model import Config
from nats_sinks.config.retention import RetentionRule
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Notice, Record, Ref, decode_entry
from nats_sinks.store.reader import Reader
from nats_sinks.store.storage import Span
from nats_sinks.store.store import Store

_MAX_LISTED = 100


class Fate(StrEnum):
    ERASE = "expired"
    HELD = "held"
    WAITING = "waiting"
    """Its dead letter may not be out yet, or a follower has yet to pass it on."""
    KEPT = "kept"
    """By a rule; for retention, also for want of one."""
    UNREADABLE = "unreadable"
    """A request may mean it, but it cannot be read well enough to tell."""
    SIMILAR = "similar"
    """It has a request's value in another spelling, or in another place."""


@dataclass(frozen=True)
class Request:
    """An order to erase chosen records, whatever their age."""

    selection: Selection | None
    records: frozenset[Ref]
    authority: str
    reason: str
    before_expiry: bool = False


class Ruling(NamedTuple):
    rule: RetentionRule | None
    fate: Fate | None
    """None if a request has nothing to do with the record."""


class Judged(NamedTuple):
    log: str
    line: bytes
    record: Record
    rule: RetentionRule | None
    fate: Fate


class Judge:
    def __init__(
        self,
        config: Config,
        reader: Reader,
        book: Book,
        request: Request | None = None,
        progress: Progress = no_progress,
        now_ns: int | None = None,
    ) -> None:
        self._config, self._reader, self._book, self._request = config, reader, book, request
        self._keys, self._schedule = ReaderKeys(config), Schedule(config.retention, now_ns)
        self._sources = {(each.nats.stream, each.nats.consumer) for each in config.by_source()}
        self._search = Search(reader, self._keys, progress)
        self._holds = Scopes((hold.scope for hold in book.active_holds()), self._keys)
        self._followed: dict[str, int] = {}
        if request and request.selection:
            self._exactly = Matcher(request.selection, self._keys)
            self._nearly = Scopes([request.selection], self._keys)

    def judge_all(self, within: Span | None = None) -> Iterator[Judged]:
        """Yield, in log order, every record; under a request, those that it means or may mean."""
        search = self._search
        rows = chain.from_iterable(search.interleaved([within])) if within else search.in_log_order(Selection())
        for log, line, entry in rows:
            if type(entry) is Record:
                rule, fate = self.on_request(log, entry, self._request) if self._request else self.by_rules(log, entry)
                if fate:
                    yield Judged(log, line, entry, rule, fate)

    def by_rules(self, log: str, record: Record) -> Ruling:
        rule = self._schedule.rule_for(record)
        if rule is None or not self._schedule.has_expired(record, rule):
            return Ruling(rule, Fate.KEPT)
        return Ruling(rule, self._unless_needed(log, record))

    def on_request(self, log: str, record: Record, request: Request) -> Ruling:
        # The name of a quarantine record stands for its replay too.
        if Ref(log, record.log_index) not in request.records and record.replay_of not in request.records:
            if request.selection is None:
                return Ruling(None, None)
            try:
                if not self._exactly.takes(log, record):
                    for _, is_unclear in self._nearly.judged(record):
                        return Ruling(None, Fate.UNREADABLE if is_unclear else Fate.SIMILAR)
                    return Ruling(None, None)
            except Locked:
                return Ruling(None, Fate.UNREADABLE)
        rule, fate = self._schedule.longest_rule(record), self._unless_needed(log, record)
        if fate is Fate.ERASE and rule and not (request.before_expiry or self._schedule.has_expired(record, rule)):
            return Ruling(rule, Fate.KEPT)
        return Ruling(rule, fate)

    def _unless_needed(self, log: str, record: Record) -> Fate:
        source = self.source_of(record)
        if self._holds.covers(record, source and source.record):
            return Fate.HELD
        if self._is_awaited(log, record) or (source and self._is_awaited(source.log, source.record)):
            return Fate.WAITING
        return Fate.ERASE

    def _is_awaited(self, log: str, record: Record) -> bool:
        if log not in self._followed:
            self._followed[log] = followed_size(self._config, self._reader.storage, log)
        return record.log_index >= self._followed[log] or self._awaits_letter(log, record)

    def _awaits_letter(self, log: str, record: Record) -> bool:
        is_ours = self._config.dead_letter.enabled and (record.stream, record.consumer) in self._sources
        return is_ours and bool(record.dead_letter_subject) and not self._book.has_sent_letter(log, record)

    def source_of(self, record: Record) -> Judged | None:
        """Return the quarantine record that a replay came from. It has the same content, and shares its fate."""
        if (ref := record.replay_of) is None or ref.log in self._reader.excused:
            return None
        if ref.index >= self._reader.sizes.get(ref.log, 0):  # A restore took it.
            return None
        source = decode_entry(line := self._reader.line(ref))
        return Judged(ref.log, line, source, None, Fate.ERASE) if isinstance(source, Record) else None


class Tally:
    """Counts fates, in all and by rule, and names some of the records that a request leaves."""

    def __init__(self) -> None:
        self.fates: Counter[Fate] = Counter()
        self._by_rule: Counter[tuple[int, Fate]] = Counter()
        self.listed: dict[Fate, list[str]] = {Fate.UNREADABLE: [], Fate.SIMILAR: []}

    def add(self, judged: Judged) -> None:
        self.fates[judged.fate] += 1
        self._by_rule[id(judged.rule), judged.fate] += 1
        if judged.fate in self.listed and len(self.listed[judged.fate]) < _MAX_LISTED:
            self.listed[judged.fate].append(str(Ref(judged.log, judged.record.log_index)))

    def by_rule(self, config: Config) -> list[dict[str, Any]]:
        return [
            {"rule": rule.describe() if rule else "no rule: keep for ever"}
            | {str(fate): self._by_rule[id(rule), fate] for fate in (Fate.ERASE, Fate.HELD, Fate.WAITING, Fate.KEPT)}
            for rule in (*config.retention.rules, None)
        ]


def plan(
    store: Store, request: Request | None = None, progress: Progress = no_progress, excused: Collection[str] = ()
) -> tuple[Tally, Book]:
    """Count what would be erased. It reads the store twice: for the holds, and for the records."""
    book, tally = Book(ReaderKeys(store.config).digest_key), Tally()
    with store.reader(excused=excused) as reader:
        for ref in request.records if request else ():
            # A mistyped name must not pass for a record that is gone.
            if isinstance(decode_entry(reader.line(ref)), Notice):
                raise CustodyError(f"The entry {ref} is no message, and cannot be erased. Check its name.")
        book.catch_up(reader, progress)
        book.add_saved_copies(store)
        book.add_shared(store)
        for judged in Judge(store.config, reader, book, request, progress).judge_all():
            tally.add(judged)
    return tally, book
