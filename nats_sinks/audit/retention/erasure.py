"""One whole run of `retention apply` or `erase`: verify, erase, and audit the result."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nats_sinks.audit.retention.eraser import Doomed, Eraser, Message
from nats_sinks.audit.retention.plan import Fate, Judge, Request, Tally
from nats_sinks.audit.search import Progress, no_progress
from nats_sinks.audit.selection import without_values
from nats_sinks.audit.verify import Fault, Verification, verify
from nats_sinks.errors import IntegrityError
from nats_sinks.store.artifact_files import Removal
from nats_sinks.store.continuity import Continuity
from nats_sinks.store.reader import Reader
from nats_sinks.store.store import Store

PASSES = 5
"""How often a run usually reads the store."""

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

    @property
    def ok(self) -> bool:
        return not (self.faults or self.left.fates[Fate.ERASE] or self.traces or self.artifacts.shared)


def apply(
    store: Store, request: Request | None = None, progress: Progress = no_progress, *, accept_damage: bool = False
) -> Result:
    """Erase what has expired, or what the request means. The holds are respected either way."""
    store.require_logs()
    Continuity(store.storage, store.state)  # It refuses a copy. Damage is left for `verify` to name.
    before = verify(store, (), progress, store.artifacts)
    eraser = Eraser(store, _logs_to_spare(before, accept_damage))
    if before.artifacts and not store.artifacts:
        raise IntegrityError("Nothing was erased: records name artifacts, and the config has no `artifacts`.")
    eraser.finish(progress)
    with store.log.maintenance():
        eraser.book.reconcile(store)
    eraser.book.require_reviewed()
    for _ in range(2):  # A hold that ends during the first round leaves work for a second.
        erased_before = eraser.erased
        left = _round(store, eraser, request, progress, erasing=True)
        if eraser.erased > erased_before or left.fates[Fate.ERASE]:
            left = _round(store, eraser, request, progress, erasing=False)
        if not left.fates[Fate.ERASE]:
            break
    eraser.remove_artifacts()
    with store.log.maintenance():
        traces = store.log.traces_of_erasure() if eraser.erased or before.erased else []
    after = verify(store, (), progress, store.artifacts) if eraser.erased else before
    return Result(eraser.erased, left, eraser.artifacts, _copies_outside(store, eraser), traces, after.faults)


def _round(store: Store, eraser: Eraser, request: Request | None, progress: Progress, *, erasing: bool) -> Tally:
    tally = Tally()
    with eraser.reader() as reader:
        eraser.book.catch_up(reader)
        holds = {hold.id for hold in eraser.book.active_holds()}
        for batch in _batches(Judge(store.config, reader, eraser.book, request), request, tally, reader, progress):
            if erasing:
                eraser.erase(batch, holds, _grounds(request))
    return tally


def _batches(
    judge: Judge, request: Request | None, tally: Tally, reader: Reader, progress: Progress
) -> Iterator[list[Message]]:
    batch: list[Message] = []
    reach = 0
    for judged in judge.judge_all(progress):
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
    selection, hidden = request.selection, list[str]()
    if selection:
        # The tokens after a subject's first tend to be the ids.
        tokens = [token for subject in selection.subjects for token in subject.split(".")[1:] if token not in "*>"]
        hidden = [*selection.values(), *tokens]
    about = {
        "authority": without_values(request.authority, hidden),
        "reason": without_values(request.reason, hidden),
        "paths": [*selection.where, *(["subject"] if selection.subjects else [])] if selection else [],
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
    return copies
