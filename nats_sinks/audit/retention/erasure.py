"""One whole run of `retention apply` or `erase`: verify, erase, and audit the result."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from nats_sinks.audit import memory
from nats_sinks.audit.incremental import Part, Verified
from nats_sinks.audit.retention.book import Book, require_reviewed
from nats_sinks.audit.retention.eraser import Doomed, Eraser, Message, was_interrupted
from nats_sinks.audit.retention.holds import Hold
from nats_sinks.audit.retention.plan import Fate, Judge, Judged, Request, Tally
from nats_sinks.audit.retention.zones import Zone, Zones
from nats_sinks.audit.search import Progress, no_progress
from nats_sinks.audit.selection import Selection
from nats_sinks.audit.verify import Fault, Verification, verify
from nats_sinks.errors import IntegrityError
from nats_sinks.store import receipts
from nats_sinks.store.artifact_files import Removal
from nats_sinks.store.continuity import Continuity
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.storage import Span
from nats_sinks.store.store import Store

PASSES = 5
"""How often a run usually reads what it reads."""

_BATCH_RECORDS = 20_000
# A file store rewrites the segments that a batch touches, so its reach is bounded as well as its count.
_BATCH_REACH_BYTES = 128 * 2**20
_ON_REQUEST = "on request"


@dataclass
class Result:
    erased: int
    left: Tally
    """The fate of what is still there."""
    artifacts: Removal
    copies_outside: list[dict[str, Any]]
    traces: list[str]
    """What the store still has of erased records, each with how to clear it."""
    faults: list[Fault]
    verified: list[Part] | None = None
    """The entries that were verified. None stands for all."""
    partitions_dropped: int = 0

    @property
    def ok(self) -> bool:
        return not (self.faults or self.left.fates[Fate.ERASE] or self.traces or self.artifacts.shared)


def apply(
    store: Store, request: Request | None = None, progress: Progress = no_progress, *, accept_damage: bool = False
) -> Result:
    """Erase what has expired, or what the request means. The holds are respected either way."""
    store.require_logs()
    Continuity(store.storage, store.state)  # It refuses a copy. Damage is left for `verify` to name.
    store.log.free_erased()
    # Only reading a record shows whether it has a request's value in another spelling, or cannot be read.
    if request is None and memory.is_large(store):
        result = _apply_to_due(store, progress, accept_damage)
    else:
        result = _apply_to_all(store, request, progress, accept_damage)
    result.partitions_dropped = store.log.partitions_dropped
    return result


def _apply_to_all(store: Store, request: Request | None, progress: Progress, accept_damage: bool) -> Result:
    before = verify(store, (), progress, store.artifacts)
    eraser = _eraser_after(store, before, accept_damage)
    _settle(store, eraser, progress)
    left = _erase(store, eraser, request, None, progress).tally
    traces = _traces(store) if eraser.erased or before.erased else []
    after = verify(store, (), progress, store.artifacts) if eraser.erased else before
    return Result(eraser.erased, left, eraser.artifacts, _copies_outside(store, eraser), traces, after.faults)


def _apply_to_due(store: Store, progress: Progress, accept_damage: bool) -> Result:
    """Read only what may have expired. Before anything is erased, that and all that is new are verified."""
    verified = Verified(store)
    with store.deciding_reader(OnDamage.SKIP, store.closed_logs() if accept_damage else ()) as reader:
        zones, has_erased = Zones(store, reader), any(reader.notices(receipts.KIND))
        is_idle = _has_none_expired(store, reader, zones, progress) and not (zones.held or verified.has_faults)
        is_idle = is_idle and not (has_erased and _is_erasing(reader, verified)) and not reader.problems
        reader.problems.clear()  # `verify` names them better.
    zones.save()
    if is_idle:
        eraser = Eraser(store, reader.excused)
        require_reviewed(store)
        eraser.remove_artifacts()
        return Result(0, Tally(), eraser.artifacts, [], _traces(store) if has_erased else [], [], verified=[])
    before = verified.check_also(due := zones.to_read(), progress)
    eraser, checked = _eraser_after(store, before.result, accept_damage), before.extent.checked
    eraser.book.start_from(verified.sound_sizes(), verified.notices())
    _settle(store, eraser, progress)
    zones.forget_other_holds(eraser.book.active_holds())
    if zones.to_read() != due:  # The holds have changed.
        before = verified.check_also(due := zones.to_read(), progress)
        _eraser_after(store, before.result, accept_damage)
        checked += before.extent.checked
    left = _erase(store, eraser, None, list(zones.spans_to_read()), progress)
    left.tally.fates[Fate.HELD] += zones.held
    zones.note(left.zones, left.holds)
    zones.save()
    traces = _traces(store) if eraser.erased or has_erased else []
    after = verified.check_also(due, progress) if eraser.erased else before
    copies, checked = _copies_outside(store, eraser), checked + after.extent.checked
    return Result(eraser.erased, left.tally, eraser.artifacts, copies, traces, after.result.faults, checked)


def _has_none_expired(store: Store, reader: Reader, zones: Zones, progress: Progress) -> bool:
    """Read up to the first expired record, and note the zones before it. No hold has a say in that."""
    judge = Judge(store.config, reader, Book(None), None, progress)
    for span in list(zones.spans_to_read()):
        zone = Zone(span.start, span.stop - 1)
        for judged in judge.judge_all(span):
            if judged.fate is not Fate.KEPT:
                return False
            zone.add(judged)
        if reader.problems:
            return False
        if span.log not in reader.excused:
            zones.note([(span.log, zone)])
    return True


def _is_erasing(reader: Reader, verified: Verified) -> bool:
    """Say whether an erasure is unfinished, without going through the receipts that were verified."""
    if not (sizes := verified.sound_sizes()):
        return was_interrupted(reader)
    book = Book(None)
    book.start_from(sizes, verified.notices())
    book.look_up_receipts(reader)
    return book.has_unended_receipts


def _eraser_after(store: Store, before: Verification, accept_damage: bool) -> Eraser:
    """Raise unless that verification allows erasing."""
    eraser = Eraser(store, _logs_to_spare(before, accept_damage))
    if before.artifacts and not store.artifacts:
        raise IntegrityError("Nothing was erased: records name artifacts, and the config has no `artifacts`.")
    return eraser


def _settle(store: Store, eraser: Eraser, progress: Progress) -> None:
    """Finish what a crash interrupted, and see that the holds are complete."""
    eraser.finish(progress)
    eraser.book.add_shared(store)
    with store.log.maintenance():
        eraser.book.reconcile(store)
    eraser.book.require_reviewed()


def _traces(store: Store) -> list[str]:
    with store.log.maintenance():
        return store.log.traces_of_erasure()


class _Round:
    """Judges the records of some spans, or all, under the holds that are in force as it begins."""

    def __init__(self, store: Store, eraser: Eraser, request: Request | None, spans: list[Span] | None) -> None:
        self._store, self._eraser, self._request, self._spans = store, eraser, request, spans
        self.tally = Tally()
        self.holds: list[Hold] = []
        self.zones: list[tuple[str, Zone]] = []

    def run(self, progress: Progress, now_ns: int, *, erasing: bool) -> Self:
        eraser, request = self._eraser, self._request
        with eraser.reader() as reader:
            eraser.book.catch_up(reader)
            self.holds = eraser.book.active_holds()
            ids = {hold.id for hold in self.holds}
            judge = Judge(self._store.config, reader, eraser.book, request, progress, now_ns)
            for batch in _batches(judge, self._judged(judge, reader), request, self.tally, reader):
                if erasing:
                    eraser.erase(batch, ids, _grounds(request))
        return self

    def _judged(self, judge: Judge, reader: Reader) -> Iterator[Judged]:
        if self._spans is None:
            yield from judge.judge_all()
        for span in self._spans or ():
            zone = Zone(span.start, span.stop - 1)
            for judged in judge.judge_all(span):
                zone.add(judged)
                yield judged
            if span.log not in reader.excused:  # Its damage may hide records.
                self.zones.append((span.log, zone))


def _erase(
    store: Store, eraser: Eraser, request: Request | None, spans: list[Span] | None, progress: Progress
) -> _Round:
    """Erase, and return the round that saw what is left."""
    now_ns = time.time_ns()  # Under steady traffic, more has expired by the end of any round.
    for _ in range(2):  # A hold that ends during the first round leaves work for a second.
        erased_before = eraser.erased
        left = _Round(store, eraser, request, spans).run(progress, now_ns, erasing=True)
        if eraser.erased > erased_before or left.tally.fates[Fate.ERASE]:
            left = _Round(store, eraser, request, spans).run(progress, now_ns, erasing=False)
        if not left.tally.fates[Fate.ERASE]:
            break
    store.log.free_erased()
    eraser.remove_artifacts()
    return left


def _batches(
    judge: Judge, records: Iterator[Judged], request: Request | None, tally: Tally, reader: Reader
) -> Iterator[list[Message]]:
    batch: list[Message] = []
    reach = 0
    for judged in records:
        tally.add(judged)
        log, line, record, rule, fate = judged
        if (
            fate is Fate.ERASE
            and log not in reader.excused
            and not (record.replay_of and record.replay_of.log in reader.excused)
        ):
            why = rule.describe() if rule and not request else _ON_REQUEST
            source = judge.source_of(record)
            doomed_source = Doomed.of(source.log, source.line, source.record, why) if source else None
            batch.append(Message(Doomed.of(log, line, record, why), doomed_source))
        if batch:
            reach += len(line)
        if len(batch) >= _BATCH_RECORDS or reach > _BATCH_REACH_BYTES:
            yield batch
            batch, reach = [], 0
    if batch:
        yield batch


def _grounds(request: Request | None) -> dict[str, Any]:
    """Return what a receipt says of a request. It has no value or subject, which could name the person."""
    if request is None:
        return {}
    selection = request.selection or Selection()
    about = {
        "authority": selection.redact(request.authority),
        "reason": selection.redact(request.reason),
        "paths": selection.paths(),
        "before_expiry": request.before_expiry,
    }
    return {"request": about}


def _logs_to_spare(before: Verification, accept_damage: bool) -> set[str]:
    """Return the damaged logs, if that is allowed. Erasing there destroys evidence, and the damage may hide a hold."""
    damaged = {fault.log for fault in before.faults}
    closed = {each["log"] for each in before.discontinuities} - {None}
    all_closed = not before.faults_not_listed and damaged <= closed
    if damaged and not (all_closed and accept_damage):
        problem = f"Nothing was erased, since the store fails verification: {before.faults[0]}."
        if all_closed:
            problem += " Only closed logs are damaged: check that `hold list` lacks no hold, then add --accept-damage."
        else:
            problem += " Put it back from a backup. If there is none, see `nats-sink recover --help`."
        raise IntegrityError(problem)
    return {log for log in damaged if log}


def _copies_outside(store: Store, eraser: Eraser) -> list[dict[str, Any]]:
    copies = [
        {"what": "dead letter", "count": count, "where": f"the stream that keeps the subject {subject}"}
        for subject, count in eraser.letters.items()
    ]
    if eraser.objects and store.config.artifacts:
        where = f"the object store {store.config.artifacts.bucket}"
        copies.append({"what": "artifact", "count": eraser.objects, "where": where})
    for name, follower in store.config.followers_of(store.config.store_name).items() if eraser.erased else ():
        if name in store.config.replica_names:
            where = f"the replica {name}, until the daemon has passed the erasure on"
            copies.append({"what": "record", "count": eraser.erased, "where": where})
        else:
            what = "receipt" if follower.type == "receipts" else "record"
            copies.append({"what": what, "count": eraser.erased, "where": f"whatever the follower {name} delivers to"})
    return copies
