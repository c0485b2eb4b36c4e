"""Puts a store in order: what the daemon does at each start, and all that `recover` does."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import nullcontext

from nats_sinks.audit.retention.book import restore_holds
from nats_sinks.audit.retention.eraser import Eraser, was_interrupted
from nats_sinks.audit.search import Progress
from nats_sinks.audit.survey import survey
from nats_sinks.audit.witnessing.alarms import ask_witnesses
from nats_sinks.audit.witnessing.entries import Attestations
from nats_sinks.config.routing import DEFAULT_STORE
from nats_sinks.daemon import ownership
from nats_sinks.errors import ConfigError, CustodyError
from nats_sinks.jetstream.consumer import ConsumerInfo
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks.store.continuity import Consent
from nats_sinks.store.digest_key import digest_key_for_writing, require_digest_key
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.store import Store

logger = logging.getLogger(__name__)


def prepare(store: Store, digest_key: bytes | None) -> None:
    """Do what a daemon owes the store before it takes messages. Its log has started."""
    if digest_key:
        require_digest_key(store.log, digest_key)
    if store.artifacts:
        refuse_artifacts_under_old_name(store, store.log.store_id())
        store.artifacts.register(store.log.store_id())
    for line in _restore_holds(store):
        logger.warning("%s", line)
    if was_interrupted(store.log.reader()):
        try:
            for line in _finish_erasures(store, lambda entries: None):
                logger.info("%s", line)
        except CustodyError as error:  # The daemon's role in a database may not erase. New messages come first.
            logger.warning("An erasure is not finished; `nats-sink recover CONFIG` does that. %s", error)
    store.storage.close()


def refuse_artifacts_under_old_name(store: Store, store_id: str) -> None:
    """A named store's artifacts are kept under its name, so a new name would leave them behind."""
    if (files := store.artifacts) and store.config.store_name != DEFAULT_STORE:
        for other in map(ArtifactFiles, files.directory.parent.glob("*/")):
            if (other.users / store_id).exists() and not (files.users / store_id).exists():
                raise ConfigError(
                    f"{store.config.store_key}: this store had the name `{other.directory.name}`, and its artifacts "
                    f"are in {other.directory}. Rename that to {files.directory}."
                )


def recover(store: Store, consent: Consent, progress: Progress) -> Iterator[str]:
    """Yield what was done, a line at a time."""
    taken_over = _taken_over(store) if consent.accept else []
    if not (taken_over or store.saved_here()):
        store.require_logs()  # Or a mistyped path would become a new store.
    if consent.accept and store.config.ledger.witnesses and store.storage.exists():
        _note_what_witnesses_say(store)
    is_promoted = consent.moved and store.storage.exists() and store.storage.is_replica()
    with store.make_replica().promotion() if is_promoted else nullcontext():
        done = store.log.recover(consent)
    yield from done
    if is_promoted:
        yield f"{store.describe()} is no longer a replica."
    with store.log.maintenance():
        for other, consumer in taken_over:
            store.log.add_notices([ownership.replacement(store.config, other, consumer)])
            yield f"Recorded that this store goes on in place of the store {other}."
        digest_key = digest_key_for_writing(store.config)
        if digest_key and require_digest_key(store.log, digest_key, accept=consent.accept):
            yield "Recorded a new digest key. Encrypted records from before will not match new ones."
    yield from _restore_holds(store)
    try:
        yield from _finish_erasures(store, progress)
        yield from survey(store, progress)
    except CustodyError as error:
        if not (consent.accept or consent.damaged):
            raise
        yield f"Erasures and older records were not looked at. {error}"


def damaged_logs(store: Store, progress: Progress) -> frozendict[str, str]:
    """Read the logs that are not closed, and return the first fault of each that has one."""
    store.require_logs()
    faults = {}
    for log in sorted(set(store.storage.logs()) - store.closed_logs()):
        reader = Reader(store.storage, store.trusted_keys(), OnDamage.SKIP)
        for lines in reader.scan(log) if log in reader.heads else ():
            progress(len(lines))
            if reader.problems:
                break
        reader.check_tombstones()
        if reader.problems:
            faults[log] = reader.problems[0]
    return frozendict(faults)


def _note_what_witnesses_say(store: Store) -> None:
    """After a restore of the state directory too, only they know which logs are to be closed."""
    reader = Reader(store.storage, store.trusted_keys(), OnDamage.SKIP)
    answers = ask_witnesses(store, reader, Attestations(reader), store.config.ledger.witnesses)
    for alarm in answers.alarms:
        store.state.raise_alarm(alarm)
    for why in answers.unasked.values():
        logger.warning("Cannot ask a witness whether the store was rolled back. %s", why)


def _taken_over(store: Store) -> list[tuple[str, ConsumerInfo]]:
    """Return each consumer that names another store, with that store. They name only `[sink]`."""
    found = {}
    for source in store.config.by_source() if store.config.store_name == DEFAULT_STORE else ():
        try:
            consumer = asyncio.run(ownership.look_up_consumer(source))
        except CustodyError as error:  # A store can be recovered without the server.
            logger.warning("Cannot ask the server whether the consumer belongs to another store. %s", error)
            break
        if consumer and (other := ownership.other_store(store, consumer)):
            # One notice serves all the consumers that have the same tag.
            found[other, ownership.replacement(store.config, other, consumer).data["changes"]] = other, consumer
    return list(found.values())


def _restore_holds(store: Store) -> Iterator[str]:
    for hold in restore_holds(store):
        yield f"Entered {hold.id} again: the state directory had it, and the store had lost it."


def _finish_erasures(store: Store, progress: Progress) -> Iterator[str]:
    if finished := Eraser(store, excused=store.closed_logs()).finish(progress):
        yield f"Finished the erasure of {finished:,} records that a receipt names."
