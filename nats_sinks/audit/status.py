"""How things stand now, from the server, the daemon and the store. Each can be out of reach on its own."""

import asyncio
import http.client
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from nats_sinks.audit.account import take_account
from nats_sinks.common.strictjson import decode
from nats_sinks.config.model import Config, MetricsConfig
from nats_sinks.errors import CustodyError
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.streams import stream_info
from nats_sinks.records.record import Ref, decode_entry
from nats_sinks.store.store import Store

_SAMPLE_SECONDS = 0.5


async def _consumer(config: Config) -> dict[str, Any]:
    async with Connection(config.nats) as connection:
        stream, consumer = await stream_info(connection, config.nats.stream), Consumer(connection, config)
        before, started = await consumer.lookup(), time.monotonic()
        if before:
            await asyncio.sleep(_SAMPLE_SECONDS)
        if not (before and (info := await consumer.lookup())):
            return {"backlog": stream.messages, "messages_per_second": 0, "pulling": False}
    done = (info.delivered - info.unacknowledged) - (before.delivered - before.unacknowledged)
    return {
        "backlog": info.pending + info.unacknowledged,
        "messages_per_second": round(max(0, done) / (time.monotonic() - started), 1),
        "pulling": bool(info.waiting or before.waiting or done),
    }


def _daemon(config: MetricsConfig) -> dict[str, Any] | None:
    host, port = config.address
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=2)) as connection:
            connection.request("GET", "/readyz")
            report = decode(connection.getresponse().read(2**16))
            return {"state": report["state"], "holding": report["holding"]}
    except (OSError, http.client.HTTPException, ValueError, TypeError, KeyError):
        return None


def _store(store: Store) -> dict[str, Any]:
    logs, counts = [], dict[str, int]()
    if store.storage.logs() or store.identity().saved:  # Before the first run there is neither.
        with store.reader() as reader:
            for log, head in reader.heads.items():
                at_ns = getattr(decode_entry(reader.line(Ref(log, head.size - 1))), "stored_at_ns", None)
                logs.append({"log": log, "size": head.size, "root": head.tree().root(), "committed_at_ns": at_ns})
        counts.update(store.storage.counts())
    statuses = ("stored", "duplicate", "quarantined", "erased")
    space, lag = store.storage.space(), store.storage.upload_lag()
    return {
        "counts": {status: counts.get(status, 0) for status in statuses},
        "checkpoints": logs,
        "space": space and space._asdict(),
        "upload_lag": lag and lag._asdict(),
    }


def _losses(store: Store, *, offline: bool) -> tuple[dict[str, int], list[str]]:
    account = take_account(store, offline=offline)
    unaccepted = [loss for loss in account.losses if not loss.accepted]
    counts = {
        "missing": sum(loss.count for loss in unaccepted if loss.exact),
        "possibly_missing": sum(loss.count for loss in unaccepted if not loss.exact),
        "unknown_ends": sum(loss.beyond is not None for loss in unaccepted),
        "passed_over": account.beyond.passed_over,
    }
    problems = (
        ["Not every message is accounted for. `nats-sink coverage CONFIG` says more."] if any(counts.values()) else []
    )
    accepted = sum(loss.count for loss in account.losses if loss.accepted)
    return counts | {"accepted": accepted}, problems + account.unchecked


def status(config: Config, store: Store) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(
        ("backlog", "messages_per_second", "pulling", "counts", "checkpoints", "space", "upload_lag", "losses")
    )
    problems = []
    looks: list[Callable[[], dict[str, Any]]] = [lambda: asyncio.run(_consumer(config)), lambda: _store(store)]
    for look in looks:
        try:
            found |= look()
        except (CustodyError, OSError) as error:
            problems.append(str(error))
    if found["checkpoints"]:
        try:
            found["losses"], more = _losses(store, offline=found["backlog"] is None)
            problems += more
        except (CustodyError, OSError) as error:
            problems.append(str(error))
    return found | {"daemon": _daemon(config.metrics) if config.metrics.enabled else None, "problems": problems}
