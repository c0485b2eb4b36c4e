"""Accounts for every sequence of the stream, and for what each producer says it sent."""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any

from nats_sinks.accounting.generations import Generation, line_of
from nats_sinks.accounting.losses import Loss, count_once, count_possible
from nats_sinks.accounting.period import spans_of
from nats_sinks.audit.account import Account, SourceAccount, take_account
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.reread import Rereader
from nats_sinks.audit.search import DAMAGED_CONTENT, Search, damaged_record
from nats_sinks.audit.series import Producers
from nats_sinks.common import ranges
from nats_sinks.common.strictjson import decode
from nats_sinks.common.text import printable
from nats_sinks.config.model import Config
from nats_sinks.records.record import Record, Tombstone
from nats_sinks.store.several import with_the_others
from nats_sinks.store.storage import END, Arrival, Span
from nats_sinks.store.store import Store

_STATUSES = ("stored", "duplicate", "quarantined", "erased")
_ABSENCES = ("pending", "missing", "unknown", "passed_over", "filtered_out", "possibly_missing", "accepted")
_MAX_RANGES_SHOWN = 100
_MAX_LOSSES_SHOWN = 1000
_MAX_UNKNOWN_PROFILES = 1000


class _Tally:
    def __init__(self, rereader: Rereader | None, sources: list[SourceAccount]) -> None:
        self._rereader = rereader
        present: dict[str, list[Generation]] = {}
        for generation in filter(None, (source.generation for source in sources)):
            present.setdefault(generation.stream, []).append(generation)
        self._present = {stream: lives for stream, lives in present.items() if not any(each.has_all for each in lives)}
        self.of_earlier_generations: Counter[str] = Counter()
        self.statuses: Counter[tuple[str, str]] = Counter()
        self.flags: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.unknown_profiles: Counter[tuple[str, str | None]] = Counter()
        self.producers = Producers()
        self.unread_series = 0

    def add(self, log: str, entry: Record | Tombstone) -> None:
        self.statuses[entry.stream, entry.status] += 1
        if type(entry) is Record and (entry.flags or entry.reason or entry.series):
            try:
                self._add_findings(entry)
            except DAMAGED_CONTENT:
                raise damaged_record(entry) from None
        if entry.stream in self._present:
            arrival = Arrival(log, entry.log_index, entry.stream_sequence, entry.jetstream_at_ns)
            is_present = any(each.has(arrival) for each in self._present[entry.stream])
            self.of_earlier_generations[entry.stream] += not is_present

    def _add_findings(self, record: Record) -> None:
        self.flags.update(record.flags)
        if record.reason:
            self.reasons[record.reason] += 1
        if "profile_unknown" in record.flags:
            metadata = decode(record.mission_metadata)
            version = metadata.get("profile_version")
            key = printable(str(metadata["profile"]), 128), None if version is None else printable(str(version), 32)
            has_room = key in self.unknown_profiles or len(self.unknown_profiles) < _MAX_UNKNOWN_PROFILES
            self.unknown_profiles[key if has_room else ("(others)", None)] += 1
        if record.status != "stored":
            return
        series = record.series
        if "series_encrypted" in record.flags:
            series = findings.series if (findings := self._rereader and self._rereader.findings(record)) else None
            self.unread_series += series is None
        if series:
            self.producers.add(series, record.jetstream_at_ns)


def coverage(
    config: Config,
    store: Store,
    *,
    keys: ReaderKeys | None = None,
    offline: bool = False,
    since_ns: int | None = None,
    until_ns: int | None = None,
    show_values: bool = False,
    progress: Callable[[int], None] = lambda count: None,
    also: Callable[[str, Record | Tombstone], None] | None = None,
) -> dict[str, Any]:
    """`also` sees every message, so that a caller with more to count needs no second pass.

    For one of several stores, the records are its own, and the losses those of the streams, whatever their route.
    """
    is_period = since_ns is not None or until_ns is not None
    since, until = -END if since_ns is None else since_ns, END if until_ns is None else until_ns
    keys, offline = keys or ReaderKeys(config), offline or config.is_made_up
    with with_the_others(store) as whole:
        account, is_all = take_account(whole, offline=offline, until_ns=until), whole is store
        tally = _Tally(Rereader(config, keys) if keys.decrypt else None, account.sources)
        lines = [each for each in account.history.generations if not each.successor]
        with account.reader as reader:
            # A watermark speaks for one consumer only.
            spans = spans_of(reader, since, until) if is_period and len(lines) == 1 else None
            search, own = Search(reader, keys, progress), set(reader.sizes if is_all else store.storage.logs())
            replays = () if spans is None else (row for row in search.replays_outside(spans) if row[0] in own)
            spans = [Span(log, 0, size) for log, size in reader.sizes.items()] if spans is None else spans
            for log, _, entry in chain(search.interleaved([span for span in spans if span.log in own]), replays):
                if not is_period or since <= entry.jetstream_at_ns < until:
                    tally.add(log, entry)
                    if also:
                        also(log, entry)
    losses = [loss for loss in account.losses if loss.overlaps(since, until)]
    names = sorted({*(stream for stream, _ in tally.statuses), *(each.stream for each in lines)})
    streams = [_stream(name, account, tally, losses, is_period=is_period, is_all=is_all) for name in names]
    notes = _notes(account, streams, offline=offline)
    totals = {name: sum(stream[name] for stream in streams) for name in _STATUSES + _ABSENCES}
    producers = tally.producers.summary()
    if producers and (totals["erased"] or totals["quarantined"] or totals["pending"]):
        notes.append("Producers' gaps are an upper bound: erased, quarantined and pending messages count as absent.")
    if not is_all:
        notes.append(f"Only the records of the store {config.store_name} are counted. Losses are those of all stores.")
    if tally.unread_series:
        notes.append(f"{tally.unread_series} encrypted records are left out of the producers' figures. Add --decrypt.")
    is_ours = set(names) == {source.config.nats.stream for source in account.sources}
    if not show_values:
        _redact(producers)
        tally.unknown_profiles.clear()
    return {
        **totals,
        "ok": not (account.unchecked or totals["passed_over"]) and all(loss.accepted for loss in losses),
        "missing_is_exact": account.is_whole and is_ours and all(each.exact for each in losses),
        "since_ns": since_ns,
        "until_ns": until_ns,
        "losses": [loss_as_json(loss) for loss in _newest_and_unaccepted(losses)],
        "loss_count": len(losses),
        "unchecked": account.unchecked,
        "streams": streams,
        "producers": producers,
        "flags": dict(tally.flags.most_common()),
        "reasons": dict(tally.reasons.most_common()),
        "unknown_profiles": [
            {"profile": profile, "version": version, "count": count}
            for (profile, version), count in tally.unknown_profiles.most_common()
        ],
        "notes": notes,
    }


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
    name: str, account: Account, tally: _Tally, losses: list[Loss], *, is_period: bool, is_all: bool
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
