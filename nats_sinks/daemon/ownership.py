"""Ties a consumer to its store, through the consumer's description.

A consumer remembers what it has delivered. Given to another store, it would leave that one a history with no start.
"""

import logging
import re
from typing import NamedTuple

from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer, ConsumerInfo
from nats_sinks.records.record import Notice
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.store import Store

_TAG = re.compile(r"\s*\[nats-custody store ([0-9a-f]+)(?:, change ([0-9]{1,9}))?\]")

logger = logging.getLogger(__name__)


class _Tag(NamedTuple):
    store: str
    changes: int
    """How often the consumer has gone to another store. Accepting one change must not accept a later one."""

    def __str__(self) -> str:
        change = f", change {self.changes}" if self.changes else ""
        return f"[nats-custody store {self.store}{change}]"


def _tag_of(consumer: ConsumerInfo) -> _Tag | None:
    found = _TAG.search(consumer.config.get("description", ""))
    return _Tag(found[1], int(found[2] or 0)) if found else None


def other_store(store: Store, consumer: ConsumerInfo) -> str | None:
    """Return the store that has this consumer's earlier messages, if it is not this one, nor one that it replaces."""
    tag = _tag_of(consumer)
    if not (tag and consumer.done_through) or tag.store == store.known_id():
        return None
    if store.storage.exists():
        notices = Reader(store.storage, store.trusted_keys(), OnDamage.SKIP).notices("discontinuity")
        if any((notice.data.get("replaces"), notice.data.get("changes")) == tag for _, notice in notices):
            return None
    return tag.store


def refuse_other_store(store: Store, consumer: ConsumerInfo) -> None:
    try:
        other = other_store(store, consumer)
    finally:
        store.storage.close()  # The daemon has no other use for this connection.
    if other:
        raise IntegrityError(
            f"The consumer {consumer.config.get('durable_name')} has delivered its messages up to "
            f"#{consumer.done_through} to the store {other}, and {store.describe()} is not that store. "
            "Point `sink` at it, or put a copy "
            "here and run `nats-sink recover CONFIG --moved`. To go on without its history, run "
            "`nats-sink recover CONFIG --accept`."
        )


async def name_store(consumer: Consumer, config: Config, store_id: str) -> None:
    """Put the store's identity in the consumer's description, after whatever else that says."""
    before = consumer.info.config.get("description", "")
    tag = _tag_of(consumer.info) or _Tag(store_id, 0)
    if tag.store != store_id:
        tag = _Tag(store_id, tag.changes + 1)
    description = f"{_TAG.sub('', before)} {tag}".strip()
    if description != before and config.consumer_management.mode != "bind_only":
        try:
            await consumer.set_description(description)
        except CustodyError as error:
            logger.warning("Cannot name the store in the consumer's description. %s", error)


async def look_up_consumer(config: Config) -> ConsumerInfo | None:
    async with Connection(config.nats) as connection:
        return await Consumer(connection, config).lookup()


def replacement(other: str, consumer: ConsumerInfo) -> Notice:
    why = f"the consumer had delivered its messages up to #{consumer.done_through} to the store {other}"
    _, changes = _tag_of(consumer) or _Tag(other, 0)
    return Notice.of("discontinuity", log=None, why=why, expected=None, found=None, replaces=other, changes=changes)
