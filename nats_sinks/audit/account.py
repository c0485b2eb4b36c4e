"""Says what was lost: from the notices up to the last watermark, and from the server beyond it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nats_sinks.accounting import generations
from nats_sinks.accounting.generations import Generation
from nats_sinks.accounting.history import History
from nats_sinks.accounting.look import Look, Scope, same_consumer
from nats_sinks.accounting.losses import Loss, acceptance_notices
from nats_sinks.accounting.start import Start, find_start
from nats_sinks.accounting.stored import Stored
from nats_sinks.accounting.tail import Tail
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.config.model import Config
from nats_sinks.config.transport import NatsConfig
from nats_sinks.errors import CustodyError, IntegrityError, StoreUnavailable
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.streams import MAX_HOLES, StreamInfo, StreamNotFound, removed_sequences, stream_info
from nats_sinks.store.reader import Reader
from nats_sinks.store.routing import partners_of
from nats_sinks.store.storage import END
from nats_sinks.store.store import Store

_DAEMON_SECONDS = 5.0
"""A running daemon may hold what seems lost, or know that it was not ours. It says so within this time."""
_POLL_SECONDS = 0.25


@dataclass
class Beyond:
    """What there is beyond the watermark."""

    losses: list[Loss] = field(default_factory=list)
    pending: int = 0
    passed_over: int = 0
    undecided: int = 0
    """Absent, and the server was not asked."""
    stored_later: int = 0
    """Records of messages that were published after the server was asked."""


@dataclass
class SourceAccount:
    config: Config
    """With this source alone."""
    generation: Generation | None
    """The one that its consumer goes on with."""
    look: Look | None = None
    start: Start | None = None
    removed: list[Range] = field(default_factory=list)
    beyond: Beyond = field(default_factory=Beyond)
    is_whole: bool = False
    fork_is_unrecorded: bool = False
    """The stream was recreated or restored, and no daemon has entered that."""


@dataclass
class Account:
    reader: Reader
    """The stores as the account has them."""
    history: History
    sources: list[SourceAccount]
    losses: list[Loss] = field(default_factory=list)
    """All, oldest first."""
    unrecorded: list[Loss] = field(default_factory=list)
    """Those for which the logs have no gap notice."""
    unchecked: list[str] = field(default_factory=list)
    """Why the answer is partial, though a whole one was asked for."""
    server_failed: bool = False
    lacks_stores: bool = False

    @property
    def is_whole(self) -> bool:
        return all(source.is_whole for source in self.sources)

    def of_stream(self, name: str) -> list[SourceAccount]:
        return [source for source in self.sources if source.generation and source.generation.stream == name]


def take_account(store: Store, *, offline: bool = False, until_ns: int = END) -> Account:
    """`store` must be all of the config's, since a stream's messages may be in any."""
    reader = store.reader()
    reader.finish()  # What is wrong with the store is said before the server is waited for.
    history = History(reader)
    account, absent = Account(reader, history, []), store.out_of_reach or _left_out(store)
    for config in _sources(store.config, history):
        generation = history.current(reader, config.nats.stream, config.nats.consumer, config.filters)
        is_whole = bool(generation and until_ns <= generation.mark.at_ns and not absent)
        account.sources.append(SourceAccount(config, generation, is_whole=is_whole))
    if absent:  # All that such a store has would seem lost.
        account.unchecked = [f"No loss was looked for, as that takes every store. {why}" for why in absent]
        account.lacks_stores = True
        return account
    if not (offline or account.is_whole):
        asyncio.run(_ask_server(store, account))
    for source in account.sources:
        generation = source.generation
        if generation and not (source.look or source.is_whole) and generation.mark.complete:
            stored = Stored(account.reader, generation).between(generation.mark.through + 1, END)
            known = [*stored, *history.in_gaps(generation)]
            highest = stored[-1][1] if stored else 0
            source.beyond.undecided = ranges.count(ranges.holes(generation.mark.through + 1, highest, known))
    beyond = [loss for source in account.sources for loss in source.beyond.losses]
    account.unrecorded = [*_holes_of_version_1(account), *beyond]
    account.losses = history.with_acceptance([*history.losses(account.reader), *account.unrecorded])
    return account


def _sources(config: Config, history: History) -> list[Config]:
    """Return the config of each source. Without a config file, the logs say which there are."""
    if not config.is_made_up:
        return config.by_source()
    names = dict.fromkeys((each.stream, each.source["consumer"]) for each in history.generations if not each.successor)
    return [config.model_copy(update={"nats": NatsConfig(stream=stream, consumer=name)}) for stream, name in names]


def _left_out(store: Store) -> list[str]:
    first, *others = store.members
    partners = partners_of(first)
    ids = {each.known_id() for each in others} if partners else set()
    return [
        f"The config lacks the store `{name}`, which has messages of these sources. Add it under `stores`."
        for partner, name in partners.items()
        if partner not in ids
    ]


def accept_losses(store: Store, authority: str, reason: str, *, offline: bool, dry_run: bool) -> list[Loss]:
    """Enter as accepted, and return, the losses that are not yet."""
    for member in store.members:
        member.require_logs()
    store.deciding_reader().finish()
    account = take_account(store, offline=offline)
    if account.server_failed or account.lacks_stores:
        raise CustodyError(f"Nothing was accepted. {account.unchecked[-1]}")
    losses = [loss for loss in account.losses if not loss.accepted]
    if losses and not dry_run:
        for source in account.sources:
            if source.fork_is_unrecorded:  # The acceptance would also cover whatever replaces the stream next.
                raise CustodyError(
                    f"Nothing was accepted. {source.config.nats.stream} was deleted, recreated or restored, and the "
                    "logs do not say so yet. Run the daemon on the new stream (`nats-sink run CONFIG --drain`), "
                    "then try again."
                )
        gaps = [notice for loss in account.unrecorded for notice in loss.gap_notices()]
        with store.log.maintenance():
            store.log.add_notices([*gaps, *acceptance_notices(losses, authority, reason)])
    return losses


async def _here(call: Callable[[], Any]) -> Any:
    return call()


async def _look(connection: Connection, config: Config, known: Generation | None) -> tuple[Look, list[str]]:
    try:
        earlier = await stream_info(connection, config.nats.stream)
        consumer, at_ns = await Consumer(connection, config).lookup(), time.time_ns()
        stream = await stream_info(connection, config.nats.stream)
    except StreamNotFound as error:
        nothing = StreamInfo(config.nats.stream, {}, 1, 0, None, None, 0, None)
        return Look.without_consumer(nothing, Scope(True, [])), [str(error)]
    if consumer is None:
        return Look.without_consumer(stream, known.mark.scope if known else Scope(True, config.filters)), []
    return Look(earlier, consumer, stream, at_ns), []


async def _see_source(account: Account, source: SourceAccount) -> None:
    history = account.history
    async with Connection(source.config.nats) as connection:
        look, unchecked = await _look(connection, source.config, source.generation)
        start = await find_start(connection, look, account.reader, history, _here)
        removed = await removed_sequences(connection, look.stream)
    if removed is None:
        unchecked.append(f"{look.stream.name} has over {MAX_HOLES:,} deleted messages, too many to list.")
    if start.notice:  # As the next run will enter it.
        generations.add_source(history.generations, start.notice.data)
    source.generation, source.look, source.start = history.named(start.generation.id), look, start
    source.removed = [(1, look.stream.first - 1)] if removed is None else removed
    source.is_whole = not unchecked
    account.unchecked += [each for each in unchecked if each not in account.unchecked]


async def _ask_server(store: Store, account: Account) -> None:
    try:
        for source in account.sources:
            if not source.is_whole:
                await _see_source(account, source)
    except IntegrityError, StoreUnavailable:
        raise
    except CustodyError as error:
        advice = "With --offline, the answer is from the logs alone"
        account.unchecked.append(f"The server could not be asked, so recent losses may not show. {error} {advice}.")
        account.server_failed = True
    deadline = time.monotonic() + _DAEMON_SECONDS
    while any(source.look for source in account.sources):
        # The logs after the server: what had left the stream by then, and is in no log now, is really gone.
        account.reader = store.reader()
        account.history.catch_up(account.reader)
        may_change = [_reckon(account, source) for source in account.sources]
        if not any(may_change) or time.monotonic() >= deadline:
            break
        await asyncio.sleep(_POLL_SECONDS)
    for source in account.sources:
        if source.start and source.start.is_fork:
            recorded = {notice.data.get("generation") for _, notice in account.reader.notices(generations.SOURCE)}
            source.fork_is_unrecorded = source.start.generation.id not in recorded


def _reckon(account: Account, source: SourceAccount) -> bool:
    """Work out what is beyond the watermark. Returns whether a running daemon may yet explain a fault there."""
    if not (source.generation and source.look and source.start):
        return False
    tail, consumer = Tail(source.generation, source.look, source.start.latest), source.look.consumer
    tail.see(source.look, source.removed, kept_up=False)
    source.beyond = beyond = _beyond(account, source.removed, tail)
    is_open = beyond.passed_over or not all(loss.accepted for loss in account.history.with_acceptance(beyond.losses))
    return bool(is_open and (consumer.waiting or consumer.unacknowledged))


def _beyond(account: Account, removed: list[Range], tail: Tail) -> Beyond:
    look, stored = tail.look, Stored(account.reader, tail.generation)
    tail.found(found := stored.between(min(tail.floor, look.stream.last) + 1, END))
    in_gaps = account.history.in_gaps(tail.generation)
    exact, possible = tail.lost(ranges.without(tail.absent(look.stream.last), in_gaps), removed)
    losses = [tail.loss(stored, each, exact=each is exact) for each in (exact, possible) if each]
    waiting = ranges.holes(tail.floor + 1, look.stream.last, [*found, *removed, *in_gaps])
    passed_over = ranges.count(ranges.within(waiting, [(1, look.consumer.done_through)]))
    pending = ranges.count(waiting) - passed_over
    if not tail.scope.complete:
        pending = min(pending, look.consumer.pending + look.consumer.unacknowledged)
        passed_over = min(
            passed_over, tail.unexplained + ranges.count(ranges.within(waiting, tail.skipped_by_consumer))
        )
    later = ranges.count(ranges.without(found, [(1, look.stream.last)]))
    return Beyond(losses, pending, passed_over, stored_later=later)


def _holes_of_version_1(account: Account) -> list[Loss]:
    """Version 1 had no watermarks, so a generation that it ended may have losses that no notice names."""
    losses = []
    for generation in account.history.generations:
        successor = generation.successor
        if not (successor and successor.is_version_1 and generation.mark.complete):
            continue
        stored = Stored(account.reader, generation)
        is_same = same_consumer(successor.source["created"], generation.source["created"])
        found = stored.between(generation.first_sequence, successor.first_sequence - 1 if is_same else END)
        known = [*found, *account.history.in_gaps(generation)]
        if found and (holes := ranges.holes(generation.first_sequence, found[-1][1], known)):
            after_ns = max(stored.earliest_times(holes[0][0] - 1), default=generation.mark.at_ns)
            before_ns = max(stored.latest_times(holes[-1][1] + 1), default=successor.mark.at_ns)
            losses.append(Loss(generation.stream, generation.id, holes, True, after_ns, before_ns))
    return losses
