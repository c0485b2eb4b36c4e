"""Times commands at ten times each thing that can grow, to find one whose cost grows faster than its answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click
import orjson

from benchmarks import commands
from benchmarks.commands import NEW_FILE, Command
from benchmarks.contenders import Job, our_config
from benchmarks.fill import fill
from benchmarks.report import Figures
from benchmarks.shapes import Shape, binary_body, header_block, mission_metadata
from nats_sinks import load_config, open_store
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.retention.eraser import Doomed, Eraser, Message
from nats_sinks.audit.retention.holds import Hold, enter_hold, save_copy
from nats_sinks.audit.search import Search
from nats_sinks.audit.selection import Selection
from nats_sinks.common.times import format_time
from nats_sinks.records.record import Record
from nats_sinks.store.continuity import Consent

FACTOR = 10

Work = dict[str, Command]

_SIZE = 780
_NO_SERVER = 1
_RECORDS = 10_000
"""In a store where something else grows."""
_START_NS = 1_767_225_600 * 10**9
_WHY = "--authority", "Court", "--reason", "Inquiry"
_MISSION = "--where", "mission_id=M"
_ALL_EXPIRED = {"retention": {"rules": [{"subject": ">", "keep": "0s"}]}}
_REJECT_ALL = {"mission_metadata": {"max_bytes": 2}}


def _second(number: int) -> str:
    return format_time(_START_NS + number * 10**9)


def _one_mission(number: int) -> bytes:
    metadata = orjson.dumps(mission_metadata(number) | {"mission_id": "M"})
    return header_block(number, metadata, f"Nats-Time-Stamp: {_second(number)}\r\n".encode())


def _own_producer(number: int) -> bytes:
    reading = {"profile": "reading", "source": f"meter-{number}", "event_type": "heat", "value": 1}
    return header_block(number, orjson.dumps(reading | {"timestamp": _second(number), "expected_interval_seconds": 60}))


_SHAPE = Shape(_one_mission)


def _filled(directory: Path, records: int, shape: Shape = _SHAPE) -> Job:
    fill(job := Job(_NO_SERVER, directory, shape, _SIZE, drain=True), records)
    return replace(job, earlier=records)


def _configured(job: Job, **sections: Mapping[str, object]) -> Job:
    our_config(job := replace(job, shape=replace(job.shape, config=sections)))
    return job


def _last_log(job: Job) -> str:
    return max(job.output.glob("*.jsonl")).name.partition(".")[0]


def _work(job: Job, *names: str) -> Work:
    one, last_hour = f"event-{job.earlier - 7:010}", _second(job.earlier - 3600)
    known = {
        "checkpoint": ["checkpoint"],
        "one record": ["query-lineage", "--where", f"message_id={one}"],
        "first page": ["query-lineage", *_MISSION, "--limit", "10"],
        "page with --since": ["query-lineage", *_MISSION, "--since", last_hour],
        "page with --order": ["query-lineage", *_MISSION, "--order", "newest"],
        "empty page": ["query-lineage", "--where", "mission_id=none", "--since", "1s"],
        "late page of a scan": ["query-lineage", "--subject", ">", "--after", f"{_last_log(job)}:{job.earlier - 7}"],
        "--count": ["query-lineage", *_MISSION, "--count"],
        "trace": ["trace", "--message-id", one],
        "prove": ["prove", "--message-id", one],
        "package --since": ["package", *_MISSION, "--since", last_hour, "--output", NEW_FILE, *_WHY],
        "export --since": ["export", "--since", last_hour],
        "quarantine list": ["quarantine", "list"],
        "quarantine replay --dry-run": ["quarantine", "replay", "--dry-run"],
        "hold list": ["hold", "list"],
        "hold add": ["hold", "add", "--where", "track_id=TRACK-9001", *_WHY],
        "retention apply": ["retention", "apply", "--yes"],
        "export": commands.SCANS["export-jsonl"],
        "retention plan": commands.SCANS["retention-plan"],
    }
    work = commands.scans(job) | {name: commands.ours(job, *words) for name, words in known.items()}
    return {name: work[name] for name in names}


def _records(directory: Path, count: int) -> Work:
    """All of them match."""
    few = "checkpoint", "one record", "first page", "page with --since", "page with --order", "trace", "prove"
    every = "--count", "export", "read_records", "coverage", "verify", "report", "hold add"
    return _work(_filled(directory, count), *few, "late page of a scan", "export --since", "package --since", *every)


def _segments(directory: Path, count: int) -> Work:
    config = {"sink": {"segment_bytes": 1}, "delivery": {"batch_size": 4}, **_REJECT_ALL}
    job = _configured(_filled(directory, 4 * count, replace(_SHAPE, config=config, rejected_share=1)))
    return _work(job, "one record", "prove", "quarantine list", "quarantine replay --dry-run", "verify", "report")


def _replays(directory: Path, count: int) -> Work:
    job = _configured(_filled(directory, count, replace(_SHAPE, config=_REJECT_ALL, rejected_share=1)))
    commands.run("replay", commands.ours(job, "quarantine", "replay"), directory)
    return _work(job, "one record", "first page", "trace", "quarantine list", "report")


def _holds(directory: Path, count: int) -> Work:
    """Of four kinds, over bodies that are not JSON and a subject for each record. None covers any."""
    job = _filled(directory, _RECORDS, replace(_SHAPE, body=binary_body, subjects=_RECORDS))
    with open_store(load_config(job.config_path)) as store, store.log.maintenance():
        for number in range(count):
            scope = (
                Selection({"mission_id": ("M",), "track_id": (f"other-{number}",)}),
                Selection({"body.ship": (f"SHIP-{number}",)}),
                Selection(subjects=(f"bench.*.other-{number}",)),
                Selection({"mission_id": ("M",)}, since_ns=number, until_ns=number + 1),
            )[number % 4]
            data = {"version": 2, "id": f"hold-{number:08x}", "scope": scope, "encrypted": None, "authority": "Court"}
            data |= {"reason": "Inquiry", "placed_at_ns": _START_NS, "expires_at_ns": None}
            enter_hold(store, hold := Hold.parse(data, None, None))
            save_copy(store, hold)
    return _work(_configured(job, **_ALL_EXPIRED), "hold list", "retention plan", "report", "retention apply")


def _receipts(directory: Path, count: int) -> Work:
    """Each erasure takes one of as many subjects, which interleave."""
    job = _filled(directory, _RECORDS, replace(_SHAPE, subjects=count + 1))
    config = load_config(job.config_path)
    with open_store(config) as store:
        by_subject: dict[str, list[Message]] = {}
        with store.reader() as reader:
            for log, line, record in Search(reader, ReaderKeys(config)).in_log_order(Selection()):
                assert isinstance(record, Record)
                by_subject.setdefault(record.subject, []).append(Message(Doomed.of(log, line, record, "a rule"), None))
        eraser = Eraser(store)
        for batch in list(by_subject.values())[1:]:
            eraser.erase(batch, (), {})
    return _work(job, "first page", "empty page", "export", "verify", "report", "retention apply")


def _logs(directory: Path, count: int) -> Work:
    """Each lost signing key closes one."""
    job = _filled(directory, _RECORDS // count)
    for _ in range(count - 1):
        (directory / "state/signing.key").unlink()
        with open_store(load_config(job.config_path)) as store:
            store.log.recover(Consent(accept=True))
        fill(job, total := job.earlier + _RECORDS // count)
        job = replace(job, earlier=total)
    return _work(job, "checkpoint", "one record", "page with --order", "prove", "verify", "report")


def _producers(directory: Path, count: int) -> Work:
    return _work(_filled(directory, count, Shape(_own_producer)), "coverage", "report")


AXES: dict[str, tuple[Callable[[Path, int], Work], int]] = {
    "records": (_records, 15_000),
    "segments": (_segments, 200),
    "replays": (_replays, 3_000),
    "holds": (_holds, 100),
    "receipts": (_receipts, 4),
    "logs": (_logs, 3),
    "producers": (_producers, 10_000),
}
"""How to make a store with so many of each, and how many the smaller one has."""


def run(names: Sequence[str], scale: float, directory: Path) -> Iterator[tuple[str, dict[str, Figures]]]:
    for name in names:
        make, usual = AXES[name]
        counts = (smaller := max(2, round(usual * scale))), FACTOR * smaller
        works = []
        for count in counts:
            click.echo(f"Making a store with {count:,} {name}", err=True)
            (place := directory / f"{name}-{count}").mkdir()
            works.append(make(place, count))
        table = {each: _figures(*(commands.run(each, work[each], directory) for work in works)) for each in works[0]}
        yield f"{counts[0]:,} {name} against {counts[1]:,}", table


def _figures(smaller: Figures, larger: Figures) -> Figures:
    return {
        "larger_cpu_seconds": larger["cpu_seconds"],
        "cpu_to_smaller": larger["cpu_seconds"] / smaller["cpu_seconds"],
        "peak_rss_mb": larger["peak_rss_mb"],
        "rss_to_smaller": larger["peak_rss_mb"] / smaller["peak_rss_mb"],
    }
