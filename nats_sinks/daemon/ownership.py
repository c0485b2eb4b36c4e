"""Ties a consumer to its store, through the consumer's description.

A consumer remembers what it has delivered. Given to another store, it would leave that one a history with no start.
Where the description may not be changed, the state directory keeps the tag.
"""

import logging
import re
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

import msgspec

from nats_sinks.accounting.look import same_consumer
from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer, ConsumerInfo
from nats_sinks.records.record import Notice
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.state import State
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


class _SavedTag(msgspec.Struct, tag_field="schema", tag="nats_sinks.consumer.v1"):
    stream: str
    consumer: str
    created: str
    store: str
    changes: int


def _file_name(consumer: ConsumerInfo) -> str:
    return f"consumers/{sha256(encode([consumer.stream, consumer.name])).hexdigest()[:24]}.json"


def _saved_tag(config: Config, consumer: ConsumerInfo) -> _Tag | None:
    path = config.ledger.state_directory / _file_name(consumer)
    try:
        with suppress(FileNotFoundError):
            saved = msgspec.json.decode(path.read_bytes(), type=_SavedTag)
            if same_consumer(saved.created, consumer.created):
                return _Tag(saved.store, saved.changes)
    except NOT_JSON:
        raise IntegrityError(f"{path} is damaged. Restore it, or delete it to forget the consumer's store.") from None
    return None


def _tag_of(config: Config, consumer: ConsumerInfo) -> _Tag | None:
    found = _TAG.search(consumer.config.get("description", ""))
    tags = _Tag(found[1], int(found[2] or 0)) if found else None, _saved_tag(config, consumer)
    return max(filter(None, tags), key=lambda tag: tag.changes, default=None)


def other_store(store: Store, consumer: ConsumerInfo) -> str | None:
    """Return the store that has this consumer's earlier messages, if it is not this one, nor one that it replaces."""
    tag = _tag_of(store.config, consumer)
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
            f"The consumer {consumer.name} has delivered its messages up to "
            f"#{consumer.done_through} to the store {other}, and {store.describe()} is not that store. "
            "Point `sink` at it, or put a copy "
            "here and run `nats-sink recover CONFIG --moved`. To go on without its history, run "
            "`nats-sink recover CONFIG --accept`."
        )


async def name_store(consumer: Consumer, config: Config, store_id: str) -> None:
    """Put the store's identity in the consumer's description, after whatever else that says."""
    before = consumer.info.config.get("description", "")
    tag = _tag_of(config, consumer.info) or _Tag(store_id, 0)
    if tag.store != store_id:
        tag = _Tag(store_id, tag.changes + 1)
    description = f"{_TAG.sub('', before)} {tag}".strip()
    if description == before:
        return
    if config.consumer_management.mode != "bind_only":
        try:
            await consumer.set_description(description)
            return
        except CustodyError as error:
            logger.warning("Cannot name the store in the consumer's description. %s", error)
    if tag != _saved_tag(config, info := consumer.info):
        saved = _SavedTag(info.stream, info.name, info.created, *tag)
        State(config.ledger).save_file(_file_name(info), encode(saved) + b"\n")


async def look_up_consumer(config: Config) -> ConsumerInfo | None:
    async with Connection(config.nats) as connection:
        return await Consumer(connection, config).lookup()


def replacement(config: Config, other: str, consumer: ConsumerInfo) -> Notice:
    why = f"the consumer had delivered its messages up to #{consumer.done_through} to the store {other}"
    _, changes = _tag_of(config, consumer) or _Tag(other, 0)
    return Notice.of("discontinuity", log=None, why=why, expected=None, found=None, replaces=other, changes=changes)
