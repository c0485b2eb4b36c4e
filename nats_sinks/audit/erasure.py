"""Applies retention: in bounded batches, each with its receipt committed first.

Nothing is kept between runs. After a crash, the records that remain are simply still expired.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace

from nats_sinks.admission.profiles import ARTIFACT_FIELD
from nats_sinks.audit.holds import active_holds
from nats_sinks.audit.logs import LogReader
from nats_sinks.audit.receipts import receipt_for
from nats_sinks.audit.retention import Schedule, is_held, judged, source_of
from nats_sinks.audit.selection import require_logs
from nats_sinks.audit.verify import Verification, verify
from nats_sinks.config.model import Config
from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.tree import leaf_hashes
from nats_sinks.records.record import NULL, Record, Ref, Tombstone
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks.store.contract import Erasure, Store
from nats_sinks.store.plugins import open_store

_BATCH_RECORDS = 20_000
# A file store rewrites the segments that a batch touches, so its reach is bounded as well as its count.
_BATCH_REACH_BYTES = 128 * 2**20
_RECEIPT_RECORDS = 2_500


class _Doomed(NamedTuple):
    log: str
    record: Record
    """Without its content, which a batch need not keep in memory."""
    leaf: bytes
    rule: str


def _doomed(log: str, line: bytes, record: Record, rule: str) -> _Doomed:
    bare = replace(record, payload=NULL, mission_metadata=NULL, security_labels=NULL, headers=None, headers_base64=None)
    return _Doomed(log, bare, leaf_hashes([line])[0], rule)


def _batches(
    store: Store, schedule: Schedule, spared_logs: set[str | None], progress: Callable[[int], None]
) -> Iterator[list[list[_Doomed]]]:
    """Each item is a record, after its replay source if it has one."""
    batch: list[list[_Doomed]] = []
    reach, reader = 0, LogReader(store)
    for log, line, record, rule, fate in judged(store, schedule, progress, spared_logs):
        if rule and fate == "expired" and not {log, (record.replay_of and record.replay_of.log) or log} & spared_logs:
            batch.append([_doomed(log, line, record, rule.describe())])
            if record.replay_of and (source := source_of(reader, record)):
                batch[-1].insert(0, _doomed(record.replay_of.log, *source, rule.describe()))
        reach += len(line) * bool(batch)
        if len(batch) >= _BATCH_RECORDS or reach > _BATCH_REACH_BYTES:
            yield batch
            batch, reach = [], 0
    if batch:
        yield batch


def _erase(store: Store, artifacts: ArtifactFiles | None, batch: list[list[_Doomed]]) -> int:
    with store.maintenance():
        holds = active_holds(store)
        free = [item for item in batch if not is_held(holds, *(each.record for each in item))]
        # Sources first: a crash must not leave one behind with no replay to lead to it.
        for doomed in [item[0] for item in free if len(item) > 1], [item[-1] for item in free]:
            for log, group in groupby(sorted(doomed, key=_place), key=lambda each: each.log):
                _erase_from_log(store, artifacts, log, list(group))
    return len(free)


def _place(doomed: _Doomed) -> tuple[str, int]:
    return doomed.log, doomed.record.log_index


def _erase_from_log(store: Store, artifacts: ArtifactFiles | None, log: str, doomed: list[_Doomed]) -> None:
    erasures = []
    for start in range(0, len(doomed), _RECEIPT_RECORDS):
        some = doomed[start : start + _RECEIPT_RECORDS]
        tombstones = [_tombstone(each) for each in some]
        (receipt,) = store.add_notices([receipt_for(log, tombstones, sorted({each.rule for each in some}))])
        for each, tombstone in zip(some, tombstones, strict=True):
            tombstone.receipt = receipt
            erasures.append(Erasure(each.record, tombstone))
            if artifacts and each.record.artifact:
                artifacts.condemn(each.record.artifact.sha256, each.record.stored_at_ns)
    store.erase(log, erasures)


def _tombstone(doomed: _Doomed) -> Tombstone:
    record = doomed.record
    delivery = record.stream, record.stream_sequence, record.jetstream_at_ns
    return Tombstone(record.log_index, "erased", *delivery, record.replay_of is not None, doomed.leaf, Ref("", 0))


def _logs_to_spare(before: Verification, accept_damage: bool) -> set[str | None]:
    """Erasing from a damaged store would destroy evidence, and the damage might have been a hold."""
    damaged = {fault.log for fault in before.faults}
    all_closed = not before.faults_not_listed and damaged <= {each["log"] for each in before.discontinuities}
    if damaged and not (all_closed and accept_damage):
        way_on = " Only closed logs are damaged: check that `hold list` lacks no hold, then add --accept-damage."
        raise IntegrityError(
            f"Nothing was erased, since the store fails verification: {before.faults[0]}.{way_on * all_closed}"
        )
    return damaged


def apply(
    config: Config, progress: Callable[[int], None] = lambda count: None, *, accept_damage: bool = False
) -> dict[str, Any]:
    """Verify, erase, then audit: look for anything expired that is left, and verify again. Four passes in all."""
    artifacts = ArtifactFiles(config.artifacts.directory) if config.artifacts else None
    schedule = Schedule(config.retention)
    # One reads on while the other takes and gives up the lock.
    with open_store(config) as store, open_store(config) as writer:
        require_logs(store)
        before = verify(store, (), progress, artifacts)
        spared = _logs_to_spare(before, accept_damage)
        if before.artifacts and not artifacts:
            raise IntegrityError("Nothing was erased: records name artifacts, and the config has no `artifacts`.")
        erased = 0
        for _ in range(2):  # A hold that ends during the first round leaves work for a second.
            erased += sum(_erase(writer, artifacts, batch) for batch in _batches(store, schedule, spared, progress))
            fates = Counter(fate for *_, fate in judged(store, schedule, progress, spared))
            if not fates["expired"]:
                break
        with writer.maintenance():  # Also finishes what a crash left undone.
            removed, waiting = artifacts.remove_condemned(partial(_is_named, writer)) if artifacts else (0, 0)
        after = verify(store, (), progress, artifacts) if erased else before
    return {
        "ok": after.ok and not fates["expired"],
        "erased": erased,
        "artifacts_removed": removed,
        "artifacts_waiting": waiting,
        "held": fates["held"],
        "expired_left": fates["expired"],
        "faults": after.faults,
    }


def _is_named(store: Store, digest: str) -> bool:
    return any(record.artifact and record.artifact.sha256 == digest for _, record in store.find(ARTIFACT_FIELD, digest))
