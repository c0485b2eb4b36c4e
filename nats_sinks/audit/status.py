"""How things stand now, from the server, the daemon and the store. Each can be out of reach on its own."""

import asyncio
import http.client
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from nats_sinks.accounting.generations import line_of
from nats_sinks.accounting.losses import Loss, count_once, count_possible
from nats_sinks.accounting.stored import Stored
from nats_sinks.audit.account import Account, SourceAccount, take_account
from nats_sinks.audit.followers import lags
from nats_sinks.audit.witnessing.alarms import ask_witnesses, each_once, saved_alarms
from nats_sinks.audit.witnessing.entries import Attestations
from nats_sinks.audit.witnessing.remote import Rollback
from nats_sinks.common.strictjson import decode
from nats_sinks.config.model import Config, MetricsConfig
from nats_sinks.errors import CustodyError
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.streams import stream_info
from nats_sinks.records.record import Ref, decode_entry
from nats_sinks.store.reader import Reader
from nats_sinks.store.several import named, with_the_others, within_reach
from nats_sinks.store.store import Store

_SAMPLE_SECONDS = 0.5


@contextmanager
def _noting(problems: list[str], store: Store | None = None) -> Iterator[None]:
    try:
        yield
    except (CustodyError, OSError) as error:
        problems.append(named(store, error) if store and store.config.whole.stores else str(error))


async def _consumer(connection: Connection, config: Config) -> dict[str, Any]:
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
        "counts": {"waiting": info.pending, "unacknowledged": info.unacknowledged, "deliveries": info.delivered},
    }


async def _ask_consumers(config: Config, sources: list[dict[str, Any]], problems: list[str]) -> None:
    async def ask(source: Config, found: dict[str, Any]) -> None:
        with _noting(problems):
            found |= await _consumer(connection, source)

    async with Connection(config.nats) as connection:
        await asyncio.gather(*map(ask, config.by_source(), sources, strict=True))


def _daemon(config: MetricsConfig) -> dict[str, Any] | None:
    host, port = config.address
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=2)) as connection:
            connection.request("GET", "/readyz")
            report = decode(connection.getresponse().read(2**16))
            return {"state": report["state"], "holding": report["holding"]}
    except OSError, http.client.HTTPException, ValueError, TypeError, KeyError:
        return None


def _witnesses(store: Store, reader: Reader, problems: list[str]) -> list[dict[str, Any]]:
    ledger, alarms, found = store.config.ledger, saved_alarms(store), []
    if ledger.attesters:
        known = Attestations(reader)
        answers = ask_witnesses(store, reader, known, ledger.witnesses)
        alarms = each_once(*alarms, *answers.alarms)
        for by in ledger.attesters:
            faults = {"rollback": any(alarm.by == by for alarm in alarms), "fault": answers.unasked.get(by)}
            found.append(known.standing(by)._asdict() | faults)
    problems += (str(Rollback(alarm.log, alarm.why)) for alarm in alarms)
    return found


def _store(store: Store, problems: list[str]) -> dict[str, Any]:
    logs, counts, witnesses = [], dict[str, int](), []
    if store.storage.logs() or store.identity().saved:  # Before the first run there is neither.
        with store.reader() as reader:
            for log, head in reader.heads.items():
                at_ns = getattr(decode_entry(reader.line(Ref(log, head.size - 1))), "stored_at_ns", None)
                logs.append({"log": log, "size": head.size, "root": head.tree().root(), "committed_at_ns": at_ns})
            witnesses = _witnesses(store, reader, problems)
        counts.update(store.storage.counts())
    statuses = ("stored", "duplicate", "quarantined", "erased")
    space, lag = store.storage.space(), store.storage.upload_lag()
    return {
        "counts": {status: counts.get(status, 0) for status in statuses},
        "checkpoints": logs,
        "followers": [lag._asdict() for lag in lags(store)],
        "witnesses": witnesses,
        "space": space and space._asdict(),
        "upload_lag": lag and lag._asdict(),
    }


def _count_losses(losses: list[Loss], sources: list[SourceAccount]) -> dict[str, int]:
    unaccepted = [loss for loss in losses if not loss.accepted]
    return {
        "missing": count_once(loss for loss in unaccepted if loss.exact),
        "possibly_missing": count_possible(unaccepted),
        "unknown_ends": sum(loss.beyond is not None for loss in unaccepted),
        "passed_over": sum(source.beyond.passed_over for source in sources),
        "accepted": count_once(loss for loss in losses if loss.accepted),
    }


def _lag_seconds(account: Account, source: SourceAccount) -> float | None:
    """Return an upper bound on the age of the oldest waiting message. No message is read for it."""
    if not ((look := source.look) and source.generation):
        return None
    done = Stored(account.reader, source.generation).earliest_times(look.consumer.done_through)
    since_ns = max(source.generation.mark.at_ns, look.stream.first_at_ns or 0, *done)
    return round(max(0, time.time_ns() - since_ns) / 1e9, 1)


def _add_losses(store: Store, found: dict[str, Any], sources: list[dict[str, Any]], problems: list[str]) -> None:
    with with_the_others(within_reach(store)) as whole:
        account = take_account(whole, offline=all(each["backlog"] is None for each in sources))
        if not account.lacks_stores:
            found["losses"] = _count_losses(account.losses, account.sources)
            if any(count for name, count in found["losses"].items() if name != "accepted"):
                problems.append("Not every message is accounted for. `nats-sink coverage CONFIG` says more.")
            for source, each in zip(account.sources, sources, strict=True):
                line = source.generation and line_of(source.generation.id)
                own = [loss for loss in account.losses if line_of(loss.generation) == line]
                each["losses"] = _count_losses(own, [source])
                if each["backlog"] and len(sources) > 1:
                    each["lag_seconds"] = _lag_seconds(account, source)
    problems += account.unchecked


def _all_stores(stores: list[dict[str, Any]]) -> dict[str, Any]:
    """Add up those that answered."""
    counts = Counter[str]()
    for each in stores:
        counts.update(each["counts"] or {})
    heads = [head | {"store": each["store"]} for each in stores for head in each["checkpoints"] or ()]
    followers = [follower for each in stores for follower in each["followers"] or ()]
    witnesses = [witness | {"store": each["store"]} for each in stores for witness in each["witnesses"] or ()]
    return (
        {"counts": dict(counts), "checkpoints": heads, "followers": followers, "witnesses": witnesses} if counts else {}
    )


def status(config: Config, store: Store) -> dict[str, Any]:
    """With several sources or stores, the figures are totals, and `sources` or `stores` has those of each."""
    of_store = dict.fromkeys(("counts", "checkpoints", "space", "upload_lag", "followers", "witnesses"))
    of_source = dict.fromkeys(("backlog", "messages_per_second", "pulling"))
    found: dict[str, Any] = of_source | of_store | {"losses": None}
    problems: list[str] = []
    sources: list[dict[str, Any]] = [
        {"source": each.source_name, **of_source, **dict.fromkeys(("lag_seconds", "counts", "losses"))}
        for each in config.by_source()
    ]
    with _noting(problems):
        asyncio.run(_ask_consumers(config, sources, problems))
    if all(each["backlog"] is not None for each in sources):
        found["backlog"] = sum(each["backlog"] for each in sources)
        found["messages_per_second"] = round(sum(each["messages_per_second"] for each in sources), 1)
        found["pulling"] = any(each["pulling"] for each in sources)
    for each in sources:
        each["lag_seconds"] = 0 if each["backlog"] == 0 else None
    stores = []
    for member in store.members:
        stores.append({"store": member.config.store_name, "place": member.describe(), **of_store})
        with _noting(problems, member):
            stores[-1] |= _store(member, problems)
    found |= _all_stores(stores) if config.stores else {name: stores[0][name] for name in of_store}
    if found["checkpoints"]:
        with _noting(problems):
            _add_losses(store, found, sources, problems)
    found |= {"sources": sources} if config.sources else {}
    found |= {"stores": stores} if config.stores else {}
    problems = list(dict.fromkeys(problems))
    return found | {"daemon": _daemon(config.metrics) if config.metrics.enabled else None, "problems": problems}
