"""Keeps each message to one record when the routes change.

A store knows a redelivery only of its own messages. So the other stores are asked about every message that was
published before the routes last changed, and about any that the server delivers again, as it may have gone to a worker
with other routes.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from nats_sinks.common import ranges
from nats_sinks.common.strictjson import encode
from nats_sinks.config.model import Config
from nats_sinks.daemon.outlet import Outlet
from nats_sinks.errors import ConfigError, StoreUnavailable
from nats_sinks.jetstream.framing import not_delivered_once
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import DeliveryId, Notice, Record, decode_entry, published_between
from nats_sinks.store.contract import Outcome
from nats_sinks.store.destination import Verdict
from nats_sinks.store.log import Log
from nats_sinks.store.routing import Routing, read_routing
from nats_sinks.store.state import State
from nats_sinks.store.storage import Span
from nats_sinks.store.verdicts import Sought

_NEAR = 4096
_PATIENCE_SECONDS = 10


def require_same_stores(state: State, first_id: str, present_ids: Callable[[], Sequence[str | None]]) -> None:
    """Without one of its stores, a stream would seem to have lost messages, and they would be stored again."""
    saved = read_routing(state.directory / (name := f"routes/{first_id}.json"))
    ids = present_ids() if saved else ()
    for store_id, store in saved.stores.items() if saved else ():
        if store_id not in ids:
            raise ConfigError(
                f"The store `{store}` has messages of these sources, and the config no longer has it. Put it back "
                "under `stores`, or correct its place there; it needs no route. If it is gone for good, delete "
                f"{state.directory / name}: what the streams still hold is then stored again, under the present routes."
            )


def digest_of_routes(config: Config, stores: Mapping[str, str]) -> str:
    """`stores` has what stands for each name, so that a new name alone changes nothing."""
    routes = [route.model_dump() | {"store": stores[route.store]} for route in config.routes]
    # A default marking or a policy decides a message's store too.
    deciding = [config.message_metadata, config.mission_metadata, config.pre_sink_policy]
    return sha256(encode([routes, *(each.model_dump(mode="json") for each in deciding)])).hexdigest()


def adopt_routes(config: Config, ids: Sequence[str], *, were_used: bool, newest_ns: int) -> int:
    """Note the routes in the state directory. Returns the time up to which a message may have gone by others."""
    state, name = State(config.ledger), f"routes/{ids[0]}.json"
    require_same_stores(state, ids[0], lambda: ids)
    if len(ids) == 1:
        return 0
    by_name = dict(zip(config.store_names, ids, strict=True))
    digest = digest_of_routes(config, by_name)
    saved = read_routing(state.directory / name)
    changed_at_ns = saved.changed_at_ns if saved else 0
    if were_used and not (saved and saved.digest == digest):
        changed_at_ns = max(changed_at_ns, newest_ns, time.time_ns())
    routing = Routing(digest, changed_at_ns, {store_id: store for store, store_id in by_name.items()})
    if routing != saved:
        state.save_file(name, encode(routing) + b"\n")
    return changed_at_ns


class Placed(NamedTuple):
    """Positions in a batch."""

    elsewhere: set[int]
    """Another store has these."""
    unknown: set[int]
    """A store that is out of reach may have these."""
    rejected: dict[int, Outcome]
    """Of the first kind, those that the store with the DLQ has quarantined. Their letters may not be out yet."""


async def find_elsewhere(batch: Batch, others: Sequence[Outlet], changed_at_ns: int) -> Placed:
    early = {at for at, at_ns in enumerate(batch.jetstream_times) if at_ns <= changed_at_ns}
    again = not_delivered_once(batch.replies)
    placed = Placed(set(), set(), {})
    if not (early or again):
        return placed
    ids = list(batch.delivery_ids())
    asked = {ids[at] for at in early | again}
    for other in others:
        if (found := await _ask(other, asked)) is None:
            placed.unknown.update(early)
        else:
            there = {at: found[ids[at]] for at in sorted(early | again) if ids[at] in found}
            placed.elsewhere.update(there)
            if other.config.dead_letter.active_subject:
                placed.rejected.update({at: rejection for at, rejection in there.items() if rejection})
    placed.unknown.difference_update(placed.elsewhere)
    return placed


async def _ask(outlet: Outlet, deliveries: set[DeliveryId]) -> dict[DeliveryId, Outcome | None] | None:
    """Return None if the store does not answer."""
    assert outlet.store
    with suppress(StoreUnavailable, TimeoutError):
        if outlet.opened.is_set() and not outlet.is_down:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await outlet.thread.once(partial(_recorded, outlet.store.log, deliveries))
    return None


def _recorded(log: Log, deliveries: set[DeliveryId]) -> dict[DeliveryId, Outcome | None]:
    """Return those that the store has, each with its rejection if it is in quarantine.

    A record without content does not count: its message's only copy may still be the one in hand.
    """
    found: dict[DeliveryId, Outcome | None] = {}
    sought, sizes = Sought(deliveries), log.reader().sizes
    for stream in {stream for stream, _, _ in deliveries}:
        near = ranges.merge((sequence, sequence + _NEAR) for each, sequence in sought.sequences if each == stream)
        arrivals = (each for first, last in near for each in log.storage.arrivals(stream, first, last - _NEAR))
        by_log: dict[str, list[int]] = {}
        for each in arrivals:
            if each.log_index < sizes.get(each.log, 0) and (stream, each.sequence) in sought.sequences:
                by_log.setdefault(each.log, []).append(each.log_index)
        spans = [Span(name, first, last + 1) for name in by_log for first, last in ranges.from_numbers(by_log[name])]
        for entry in (decode_entry(line) for span in spans for line in log.storage.lines(span)):
            if entry is None or isinstance(entry, Notice):
                continue
            rejection = None
            if isinstance(entry, Record) and entry.status == "quarantined":
                if entry.payload_format == "excluded":
                    continue
                rejection = Outcome(Verdict.QUARANTINED, entry.reason, entry.detail, redelivered=True)
            for delivery in sought.within(entry.stream, entry.stream_sequence, *published_between(entry)):
                found[delivery] = found.get(delivery, rejection) and rejection  # A replay ends the quarantine.
    return found
