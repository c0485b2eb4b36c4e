"""Accounts for every sequence of the stream, and for what each producer says it sent."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from nats_sinks.accounting.generations import Generation, line_of
from nats_sinks.accounting.losses import Loss, count_once, count_possible
from nats_sinks.accounting.period import spans_of
from nats_sinks.audit.account import Account, take_account
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.reread import Rereader
from nats_sinks.audit.search import DAMAGED_CONTENT, Progress, Search, damaged_record, no_progress
from nats_sinks.audit.series import Producers
from nats_sinks.common import ranges
from nats_sinks.common.strictjson import decode
from nats_sinks.common.text import printable
from nats_sinks.config.model import Config
from nats_sinks.records.record import Entry, Record, Series, Tombstone
from nats_sinks.store.several import with_the_others
from nats_sinks.store.storage import END, Arrival, Span
from nats_sinks.store.store import Store

_STATUSES = ("stored", "duplicate", "quarantined", "erased")
_ABSENCES = ("pending", "missing", "unknown", "passed_over", "filtered_out", "possibly_missing", "accepted")
_MAX_RANGES_SHOWN = 100
_MAX_LOSSES_SHOWN = 1000
_MAX_UNKNOWN_PROFILES = 1000

Messages = list[Record | Tombstone]
Period = tuple[int | None, int | None]
"""From when, and before when, by JetStream's time."""


@dataclass
class Tally:
    """What some messages add up to."""

    statuses: Counter[tuple[str, str]] = field(default_factory=Counter)
    of_earlier_generations: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    unknown_profiles: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    unread_series: int = 0
    series: list[tuple[Series, int]] = field(default_factory=list)
    """With their JetStream times. These cannot be added up, as their order matters."""

    def add_unknown_profile(self, key: tuple[str, str | None], count: int) -> None:
        has_room = key in self.unknown_profiles or len(self.unknown_profiles) < _MAX_UNKNOWN_PROFILES
        self.unknown_profiles[key if has_room else ("(others)", None)] += count

    def take(self, other: Tally) -> None:
        """Add all but the series."""
        self.statuses.update(other.statuses)
        self.of_earlier_generations.update(other.of_earlier_generations)
        self.flags.update(other.flags)
        self.reasons.update(other.reasons)
        self.unread_series += other.unread_series
        for key, count in other.unknown_profiles.items():
            self.add_unknown_profile(key, count)


class Census:
    """Counts a store's messages, whoever reads them, and sets them against the account of the streams."""

    def __init__(
        self, config: Config, store: Store, whole: Store, keys: ReaderKeys, offline: bool, period: Period
    ) -> None:
        offline = offline or config.is_made_up
        self._config, self._keys, self._offline, self._period = config, keys, offline, period
        since_ns, until_ns = period
        self._is_period, self._is_all = period != (None, None), whole is store
        self._since, self._until = -END if since_ns is None else since_ns, END if until_ns is None else until_ns
        self._account = account = take_account(whole, offline=offline, until_ns=self._until)
        own = set(account.reader.sizes if self._is_all else store.storage.logs())
        self.sizes = {log: size for log, size in account.reader.sizes.items() if log in own}
        self._lines = [each for each in account.history.generations if not each.successor]
        self._rereader = Rereader(config, keys) if keys.decrypt else None
        present: dict[str, list[Generation]] = {}
        for generation in filter(None, (source.generation for source in account.sources)):
            present.setdefault(generation.stream, []).append(generation)
        self._present = {stream: lives for stream, lives in present.items() if not any(each.has_all for each in lives)}
        self._search = Search(account.reader, keys)
        self._tally, self.producers = Tally(), Producers()

    def messages_among(self, log: str, entries: list[Entry]) -> Messages:
        """Return those that count, of consecutive entries that the caller has read and checked."""
        if entries and entries[-1].log_index >= (size := self.sizes.get(log, 0)):
            entries = [each for each in entries if each.log_index < size]
        return self._search.messages_among(log, entries)

    def read(self, progress: Progress) -> Iterator[tuple[str, Messages]]:
        """Forget what was counted, and yield all that is to be, in the order of storing."""
        self.producers.close()
        self._tally, self.producers = Tally(), Producers()
        since, until, reader = self._since, self._until, self._account.reader
        with reader:
            # A watermark speaks for one consumer only.
            spans = spans_of(reader, since, until) if self._is_period and len(self._lines) == 1 else None
            search = Search(reader, self._keys, progress)
            replays = () if spans is None else ([row] for row in search.replays_outside(spans) if row[0] in self.sizes)
            spans = [Span(log, 0, size) for log, size in self.sizes.items()] if spans is None else spans
            for rows in chain(search.interleaved([span for span in spans if span.log in self.sizes]), replays):
                messages = [entry for _, _, entry in rows]
                if self._is_period:
                    messages = [each for each in messages if since <= each.jetstream_at_ns < until]
                yield rows[0][0], messages

    def count(self, tally: Tally, log: str, messages: Messages) -> None:
        tally.statuses.update([(each.stream, each.status) for each in messages])
        for record in [
            each for each in messages if type(each) is Record and (each.flags or each.reason or each.series)
        ]:
            try:
                self._count_findings(tally, record)
            except DAMAGED_CONTENT:
                raise damaged_record(record) from None
        for entry in messages if self._present else ():
            if entry.stream in self._present:
                arrival = Arrival(log, entry.log_index, entry.stream_sequence, entry.jetstream_at_ns)
                if not any(each.has(arrival) for each in self._present[entry.stream]):
                    tally.of_earlier_generations[entry.stream] += 1

    def _count_findings(self, tally: Tally, record: Record) -> None:
        for flag in record.flags:
            tally.flags[flag] += 1
        if record.reason:
            tally.reasons[record.reason] += 1
        if "profile_unknown" in record.flags:
            metadata = decode(record.mission_metadata)
            version = metadata.get("profile_version")
            key = printable(str(metadata["profile"]), 128), None if version is None else printable(str(version), 32)
            tally.add_unknown_profile(key, 1)
        if record.status != "stored":
            return
        series = record.series
        if "series_encrypted" in record.flags:
            series = findings.series if (findings := self._rereader and self._rereader.findings(record)) else None
            tally.unread_series += series is None
        if series:
            tally.series.append((series, record.jetstream_at_ns))

    def take(self, tally: Tally) -> None:
        """Give it the tallies in the order of storing."""
        self._tally.take(tally)
        for series, arrived_ns in tally.series:
            self.producers.add(series, arrived_ns)

    def result(self, *, show_values: bool) -> dict[str, Any]:
        account, tally, is_all = self._account, self._tally, self._is_all
        account.reader.finish()
        losses = [loss for loss in account.losses if loss.overlaps(self._since, self._until)]
        names = sorted({*(stream for stream, _ in tally.statuses), *(each.stream for each in self._lines)})
        streams = [_stream(name, account, tally, losses, is_period=self._is_period, is_all=is_all) for name in names]
        notes = _notes(account, streams, offline=self._offline)
        totals = {name: sum(stream[name] for stream in streams) for name in _STATUSES + _ABSENCES}
        producers, producer_count, producers_with_gaps = self.producers.summary()
        if producers and (totals["erased"] or totals["quarantined"] or totals["pending"]):
            notes.append(
                "Producers' gaps are an upper bound: erased, quarantined and pending messages count as absent."
            )
        if not is_all:
            name = self._config.store_name
            notes.append(f"Only the records of the store {name} are counted. Losses are those of all stores.")
        if unread := tally.unread_series:
            notes.append(f"{unread} encrypted records are left out of the producers' figures. Add --decrypt.")
        is_ours = set(names) == {source.config.nats.stream for source in account.sources}
        if not show_values:
            _redact(producers)
            tally.unknown_profiles.clear()
        return {
            **totals,
            "ok": not (account.unchecked or totals["passed_over"]) and all(loss.accepted for loss in losses),
            "missing_is_exact": account.is_whole and is_ours and all(each.exact for each in losses),
            "since_ns": self._period[0],
            "until_ns": self._period[1],
            "losses": [loss_as_json(loss) for loss in _newest_and_unaccepted(losses)],
            "loss_count": len(losses),
            "unchecked": account.unchecked,
            "streams": streams,
            "producers": producers,
            "producer_count": producer_count,
            "producers_with_gaps": producers_with_gaps,
            "flags": dict(tally.flags.most_common()),
            "reasons": dict(tally.reasons.most_common()),
            "unknown_profiles": [
                {"profile": profile, "version": version, "count": count}
                for (profile, version), count in tally.unknown_profiles.most_common()
            ],
            "notes": notes,
        }


@contextmanager
def open_census(
    config: Config, store: Store, keys: ReaderKeys, *, offline: bool, period: Period = (None, None)
) -> Iterator[Census]:
    """For one of several stores, the records are its own, and the losses those of the streams, whatever their route."""
    with with_the_others(store) as whole:
        census = Census(config, store, whole, keys, offline, period)
        try:
            yield census
        finally:
            census.producers.close()


def coverage(
    config: Config,
    store: Store,
    *,
    keys: ReaderKeys | None = None,
    offline: bool = False,
    since_ns: int | None = None,
    until_ns: int | None = None,
    show_values: bool = False,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    with open_census(config, store, keys or ReaderKeys(config), offline=offline, period=(since_ns, until_ns)) as census:
        for log, messages in census.read(progress):
            census.count(tally := Tally(), log, messages)
            census.take(tally)
        return census.result(show_values=show_values)


def _redact(producers: list[dict[str, Any]]) -> None:
    """Number the producers, whose names and boots are metadata values."""
    numbers: dict[str, int] = {}
    for each in producers:
        number = numbers.setdefault(each["producer"], len(numbers) + 1)
        each |= {"producer": f"Producer {number}", "boot": each["boot"] and "(redacted)"}


def loss_as_json(loss: Loss) -> dict[str, Any]:
    return {
        "stream": loss.stream,
        "generation": loss.generation,
        "exact": loss.exact,
        "count": loss.count if loss.sequences else None,
        "sequences": loss.sequences[:_MAX_RANGES_SHOWN],
        "range_count": len(loss.sequences),
        "beyond": loss.beyond,
        "after_ns": loss.after_ns,
        "before_ns": loss.before_ns,
        "accepted": loss.accepted and loss.accepted._asdict(),
    }


def _newest_and_unaccepted(losses: list[Loss]) -> list[Loss]:
    shown = sorted(losses, key=lambda loss: not loss.accepted)[-_MAX_LOSSES_SHOWN:]
    return sorted(shown, key=lambda loss: loss.before_ns)


def _stream(
    name: str, account: Account, tally: Tally, losses: list[Loss], *, is_period: bool, is_all: bool
) -> dict[str, Any]:
    """Put each sequence of a stream in a class."""
    lives = [each for each in account.history.generations if each.stream == name]
    losses = [loss for loss in losses if loss.stream == name]
    missing = [
        span
        for life in dict.fromkeys(loss.generation for loss in losses)
        for span in ranges.merge(
            span for loss in losses if loss.exact and loss.generation == life for span in loss.sequences
        )
    ]
    possible = count_possible(losses)
    statuses = {status: tally.statuses[name, status] for status in _STATUSES}
    counts = dict.fromkeys(_ABSENCES, 0) | {
        "missing": ranges.count(missing),
        "unknown": possible,
        "possibly_missing": possible,
        "accepted": count_once(loss for loss in losses if loss.accepted),
    }
    sources = account.of_stream(name)
    present = [source.generation for source in sources if source.generation]
    for source in sources:
        counts["pending"] += source.beyond.pending
        counts["passed_over"] += source.beyond.passed_over
        counts["unknown"] += source.beyond.undecided
    if lives and not is_period:
        before_start = [(1, lives[0].first_sequence - 1)]
        last = sources[-1] if sources and all(source.look for source in sources) else None
        is_first_life = last and not any(cut.above == 0 and cut.sizes for cut in present[0].cuts)
        still_there = ranges.count(ranges.without(before_start, last.removed)) if last and is_first_life else 0
        counts["unknown"] += ranges.count(before_start) - still_there
        counts["filtered_out"] = still_there
        if last and last.look and not last.look.scope.complete and is_all:
            stored = sum(statuses.values()) - tally.of_earlier_generations[name] - last.beyond.stored_later
            lost = count_once(loss for loss in losses if any(loss.generation == each.id for each in present))
            ours = stored + lost + counts["pending"] + counts["passed_over"]
            start = ranges.count(before_start) if is_first_life else 0
            counts["filtered_out"] += max(0, last.look.stream.last - start - ours)
    # Each source of a stream notes that it was replaced.
    once = [each for each in lives if line_of(each.id) not in [line_of(other.id) for other in present[1:]]]
    replaced = [each for each in once if each.first_source.get("replaces")]
    return {
        "stream": name,
        **statuses,
        **counts,
        "missing_ranges": missing[:_MAX_RANGES_SHOWN],
        "missing_range_count": len(missing),
        "lives": 1 + len(replaced) + sum(each.until_ns < END for each in once),
        "maybe_recreated": any(each.unsure_through or each.first_source.get("maybe_recreated") for each in lives),
        "filter_covers_stream": bool(lives) and (present or lives)[-1].source["complete"],
    }


def _notes(account: Account, streams: list[dict[str, Any]], *, offline: bool) -> list[str]:
    notes = list(account.unchecked)
    if offline and not account.is_whole:
        notes.append("The server was not asked, so only the losses that the daemon recorded are known.")
    for stream in streams:
        name = stream["stream"]
        if not account.of_stream(name):
            notes.append(f"{name} is not the config's stream, so only the losses that the daemon recorded are known.")
        if stream["unknown"] > stream["possibly_missing"]:
            notes.append(f"What left {name} before the first start, or could not be looked up, is `unknown`.")
        if stream["passed_over"]:
            notes.append(
                f"The consumer has passed {stream['passed_over']:,} messages that are in {name} and in no log. "
                "Run the daemon, which fetches them, before the stream drops them."
            )
    return notes
