"""Admits quarantined messages again, from their original bytes, under today's config."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nats_sinks.admission.admit import Admission
from nats_sinks.admission.policy import EXCLUDED
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.quarantine import Choice, quarantined
from nats_sinks.audit.search import Search
from nats_sinks.config.model import Config
from nats_sinks.daemon.artifacts import Fetcher
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.jetstream.connection import Connection
from nats_sinks.records.record import Record, Ref
from nats_sinks.store.contract import Outcome
from nats_sinks.store.digest_key import digest_key_for_writing, read_digest_key, require_digest_key
from nats_sinks.store.reader import OnDamage
from nats_sinks.store.store import Store
from nats_sinks.store.verdicts import outcome_of

_BATCH_RECORDS = 4096
_BATCH_BYTES = 8 * 2**20


def replay(config: Config, store: Store, choice: Choice, *, dry_run: bool, limit: int = 50) -> dict[str, Any]:
    """Safe to repeat: the store takes one replay of a delivery, and one that fails again adds nothing."""
    digest_key = read_digest_key(config) if dry_run else digest_key_for_writing(config)
    admission = Admission(config, digest_key)
    # A replay signs what it reads, so it would launder an edited record.
    search = Search(store.deciding_reader(OnDamage.SKIP), ReaderKeys(config))
    counts: Counter[str] = Counter()
    remaining: Counter[tuple[str | None, str | None]] = Counter()
    for batch in _batches(search, choice):
        records = [_admit_again(admission, ref, record, dry_run) for ref, record in batch]
        if config.artifacts and any(record.artifact for record in records):
            asyncio.run(_fetch_artifacts(config, records, dry_run))
        admitted = [record for record in records if record.status == "stored"]
        changed: dict[int, Outcome] = {}
        if admitted and not dry_run:
            with store.log.maintenance():
                if digest_key:
                    require_digest_key(store.log, digest_key)
                if store.artifacts:
                    store.artifacts.register(store.log.store_id())
                changed = dict(store.write_batch(admitted))
        outcomes = [changed.get(at) or outcome_of(record) for at, record in enumerate(admitted)]
        for outcome in outcomes + [outcome_of(record) for record in records if record.status != "stored"]:
            counts[str(outcome.status)] += 1
            if outcome.status == "quarantined":
                remaining[outcome.reason, None if outcome.reason == "collision" else outcome.detail] += 1
    with suppress(IntegrityError):  # It has the same problems.
        search.reader.finish()
    problems = [f"{problem}." for problem in search.reader.problems]
    try:
        search.require_complete()
    except CustodyError as error:
        problems.append(str(error))
    return {
        "dry_run": dry_run,
        "considered": counts.total(),
        **{status: counts[status] for status in ("stored", "duplicate", "quarantined")},
        "problems": problems,
        "still_quarantined": [
            {"reason": reason, "detail": detail, "count": count}
            for (reason, detail), count in remaining.most_common(limit)
        ],
    }


def _batches(search: Search, choice: Choice) -> Iterator[list[tuple[Ref, Record]]]:
    batch, size = [], 0
    for ref, record in quarantined(search, choice):
        batch.append((ref, record))
        if (size := size + record.payload_size) > _BATCH_BYTES or len(batch) == _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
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
