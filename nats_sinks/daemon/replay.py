"""Admits quarantined messages again, from their original bytes, under today's config."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any

from nats_sinks.admission.admit import Admission
from nats_sinks.admission.policy import EXCLUDED
from nats_sinks.audit.quarantine import Choice, quarantined, replayed
from nats_sinks.audit.signed import SignedRecords
from nats_sinks.config.model import Config
from nats_sinks.daemon.artifacts import Fetcher
from nats_sinks.jetstream.connection import Connection
from nats_sinks.records.record import Record, Ref
from nats_sinks.store.contract import Outcome, Store
from nats_sinks.store.digest_key import digest_key_for_writing, read_digest_key, require_digest_key
from nats_sinks.store.verdicts import outcome_of

UNVERIFIED = "unverified"

_BATCH_RECORDS = 4096
_BATCH_BYTES = 8 * 2**20


def replay(config: Config, store: Store, choice: Choice, *, dry_run: bool, limit: int = 50) -> dict[str, Any]:
    """Safe to repeat: the store takes one replay of a delivery, and one that fails again adds nothing."""
    digest_key = read_digest_key(config) if dry_run else digest_key_for_writing(config)
    admission = Admission(config, digest_key)
    signed, unverified = SignedRecords(store), 0
    counts: Counter[str] = Counter()
    remaining: Counter[tuple[str | None, str | None]] = Counter()
    for batch in _batches(store, choice):
        # A replay signs what it reads, so it would launder an edited record.
        records = [_admit_again(admission, ref, record, dry_run) for ref, record in batch if signed.has(ref, record)]
        unverified += len(batch) - len(records)
        if config.artifacts and any(record.artifact for record in records):
            asyncio.run(_fetch_artifacts(config, records, dry_run))
        admitted = [record for record in records if record.status == "stored"]
        changed: dict[int, Outcome] = {}
        if admitted and not dry_run:
            with store.maintenance():
                if digest_key:
                    require_digest_key(store, digest_key)
                changed = dict(store.write_batch(admitted) or {})
        outcomes = [changed.get(at) or outcome_of(record) for at, record in enumerate(admitted)]
        for outcome in outcomes + [outcome_of(record) for record in records if record.status != "stored"]:
            counts[outcome.status] += 1
            if outcome.status == "quarantined":
                remaining[outcome.reason, None if outcome.reason == "collision" else outcome.detail] += 1
    if unverified:
        counts["quarantined"] += unverified
        remaining[UNVERIFIED, "its batch does not match a checkpoint from a trusted key"] = unverified
    return {
        "dry_run": dry_run,
        "considered": counts.total(),
        **{status: counts[status] for status in ("stored", "duplicate", "quarantined")},
        UNVERIFIED: unverified,
        "still_quarantined": [
            {"reason": reason, "detail": detail, "count": count}
            for (reason, detail), count in remaining.most_common(limit)
        ],
    }


def _batches(store: Store, choice: Choice) -> Iterator[list[tuple[Ref, Record]]]:
    """Each is a new search, since writing in between ends the last."""
    superseded, after = replayed(store), None
    while True:
        batch, size = [], 0
        for after, record in quarantined(store, choice, superseded, after):  # noqa: B020
            batch.append((after, record))
            if (size := size + record.payload_size) > _BATCH_BYTES or len(batch) == _BATCH_RECORDS:
                break
        if not batch:
            return
        yield batch


def _admit_again(admission: Admission, ref: Ref, before: Record, dry_run: bool) -> Record:
    if before.payload_format == "excluded":
        before.quarantine(EXCLUDED, "its content is only in the DLQ. Publish it again from there")
        return before
    record = admission.admit(admission.keyring.plain_delivery(before))
    record.replay_of = ref
    # Only a store can tell a collision, and a dry run asks none. Under the same identity it would recur.
    if (
        dry_run
        and before.reason == "collision"
        and record.status == "stored"
        and before.identities == record.identities
    ):
        record.quarantine("collision", before.detail or "")
    return record


async def _fetch_artifacts(config: Config, records: list[Record], dry_run: bool) -> None:
    assert config.artifacts
    async with Connection(config.nats, reads_content=True) as connection:
        fetcher = Fetcher(connection, config.artifacts)
        await (fetcher.bucket.require() if dry_run else fetcher.start())
        for record in records:
            if record.artifact and (fault := await fetcher.fetch(record.artifact, dry_run=dry_run)):
                record.quarantine(*fault)
