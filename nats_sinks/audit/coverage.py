"""Accounts for every sequence of the stream, and for what each producer says it sent."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

from nats_sinks.audit.accounting import StreamSnapshot, account
from nats_sinks.audit.generations import SequenceMap
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.reread import Rereader
from nats_sinks.audit.search import DAMAGED_CONTENT, Search, damaged_record
from nats_sinks.audit.series import Producers
from nats_sinks.audit.snapshot import look_at_stream
from nats_sinks.common.strictjson import decode
from nats_sinks.common.text import printable
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Record, Tombstone
from nats_sinks.store.reader import Reader
from nats_sinks.store.store import Store

_STATUSES = ("stored", "duplicate", "quarantined", "erased")
_ABSENCES = ("pending", "missing", "unknown", "passed_over", "filtered_out")
_MAX_UNKNOWN_PROFILES = 1000


class _Tally:
    def __init__(self, rereader: Rereader | None, sources: list[dict[str, Any]]) -> None:
        self._rereader, self._sources = rereader, sources
        self.statuses: Counter[tuple[str, str]] = Counter()
        self._sequences: dict[str, SequenceMap] = {}
        self.flags: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.unknown_profiles: Counter[tuple[str, str | None]] = Counter()
        self.producers = Producers()
        self.unread_series = 0

    def sequences(self, stream: str) -> SequenceMap:
        if stream not in self._sequences:
            self._sequences[stream] = SequenceMap(each for each in self._sources if each["stream"] == stream)
        return self._sequences[stream]

    def add(self, log: str, entry: Record | Tombstone) -> None:
        self.statuses[entry.stream, entry.status] += 1
        if type(entry) is Record:
            if entry.flags or entry.reason or entry.series:
                try:
                    self._add_findings(entry)
                except DAMAGED_CONTENT:
                    raise damaged_record(entry) from None
            if entry.replay_of:
                log = "replays"  # One may be from an earlier generation of the stream than its neighbours.
        self.sequences(entry.stream).add(log, entry.stream_sequence, entry.jetstream_at_ns)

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


def _notices(reader: Reader, kind: str) -> list[dict[str, Any]]:
    return [notice.data for _, notice in reader.notices(kind)]


def _ask_server(config: Config, offline: bool) -> tuple[StreamSnapshot | None, list[str]]:
    bound = "so `missing` counts only the gaps that the daemon recorded, and is a lower bound"
    if offline:
        return None, [f"The server was not asked, {bound}."]
    try:
        return asyncio.run(look_at_stream(config))
    except CustodyError as error:
        return None, [f"The server could not be asked, {bound}. {error}"]


def coverage(
    config: Config,
    store: Store,
    *,
    keys: ReaderKeys | None = None,
    offline: bool = False,
    show_values: bool = False,
    progress: Callable[[int], None] = lambda count: None,
    also: Callable[[str, Record | Tombstone], None] | None = None,
) -> dict[str, Any]:
    """`also` sees every message, so that a caller with more to count needs no second pass."""
    store.reader().finish()  # What is wrong with the store is said before the server is waited for.
    # The server first: what had left the stream by then, and is in no log afterwards, is really gone.
    snapshot, notes = _ask_server(config, offline)
    keys = keys or ReaderKeys(config)
    with store.reader() as reader:
        sources, gaps = _notices(reader, "source"), _notices(reader, "gap")
        tally = _Tally(Rereader(config, keys) if keys.decrypt else None, sources)
        for log, _, entry in Search(reader, keys, progress).interleaved():
            tally.add(log, entry)
            if also:
                also(log, entry)
    if snapshot:  # And again, since the logs may have grown past what it then said.
        later, notes = _ask_server(config, offline)
        snapshot = later and snapshot._replace(last=later.last)
    exact = not notes
    streams: list[dict[str, Any]] = []
    for name in sorted({*(stream for stream, _ in tally.statuses), *(source["stream"] for source in sources)}):
        generations = tally.sequences(name).generations(source for source in sources if source["stream"] == name)
        ours = [gap for gap in gaps if gap["stream"] == name]
        absences = account(generations, ours, snapshot if name == config.nats.stream else None)
        streams.append({"stream": name} | {status: tally.statuses[name, status] for status in _STATUSES} | absences)
        one_generation = absences["lives"] == 1 and not absences["maybe_recreated"]
        exact = exact and name == config.nats.stream and absences["filter_covers_stream"] and one_generation
        notes += _stream_notes(streams[-1], asked=name == config.nats.stream)
    totals = {name: sum(stream[name] for stream in streams) for name in _STATUSES + _ABSENCES}
    producers = tally.producers.summary()
    if producers and (totals["erased"] or totals["quarantined"] or totals["pending"]):
        notes.append("Producers' gaps are an upper bound: erased, quarantined and pending messages count as absent.")
    if tally.unread_series:
        notes.append(f"{tally.unread_series} encrypted records are left out of the producers' figures. Add --decrypt.")
    if not show_values:
        _redact(producers)
        tally.unknown_profiles.clear()
    return {
        **totals,
        "missing_is_exact": exact,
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


def _stream_notes(stream: dict[str, Any], *, asked: bool) -> list[str]:
    name = stream["stream"]
    notes = {
        f"{name} is not the config's stream, so its `missing` is a lower bound.": not asked,
        f"The filter is narrower than {name}, so what left it unread is `unknown`: it may not have been ours.": (
            not stream["filter_covers_stream"]
        ),
        f"What left {name} before the first start, or could not be looked up, is `unknown`.": (
            stream["unknown"] and stream["filter_covers_stream"]
        ),
        f"{name} was recreated or restored. What an earlier generation held beyond our last record is not known.": (
            stream["lives"] > 1
        ),
        f"{name} may have been recreated after one of our records, and have lost its first messages unread.": (
            stream["maybe_recreated"]
        ),
        f"The consumer has passed {stream['passed_over']} messages that are in {name} and in no log. "
        "Delete the consumer, and the next run stores them.": stream["passed_over"],
    }
    return [note for note, applies in notes.items() if applies]
