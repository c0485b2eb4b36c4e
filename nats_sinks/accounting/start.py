"""Brings the logs and a look at the server together: which generation goes on, and from where."""

from typing import NamedTuple

from nats_sinks.accounting import sources
from nats_sinks.accounting.generations import Generation, Message
from nats_sinks.accounting.history import History
from nats_sinks.accounting.look import Look
from nats_sinks.accounting.sources import ForkCheck, OnStore
from nats_sinks.accounting.stored import Stored
from nats_sinks.jetstream.connection import Connection
from nats_sinks.records.record import Notice
from nats_sinks.store.reader import Reader
from nats_sinks.store.storage import END


class Start(NamedTuple):
    generation: Generation
    latest: Message | None
    notice: Notice | None
    """A `source` notice that the logs lack. It must be durable before any message is."""

    @property
    def is_fork(self) -> bool:
        return self.notice is not None and "replaces" in self.notice.data


async def find_start(connection: Connection, look: Look, reader: Reader, history: History, on_store: OnStore) -> Start:
    """It changes nothing. `reader` must be older than `look`, or its records would seem to be beyond the stream."""
    consumer, stream, sizes = connection.config.consumer, look.stream.name, reader.sizes
    old = await on_store(lambda: history.current(reader, stream, consumer, look.scope.filters))
    if old is None:
        takes_over = await on_store(lambda: _took_over(reader))
        is_known = any(each.stream == stream for each in history.generations)
        notice = sources.first_source(look, consumer, sizes, takes_over=takes_over, stream_is_known=is_known)
        return Start(Generation.of(notice.data), None, notice)
    stored = Stored(reader, old)
    latest = await on_store(stored.latest)
    if fork := await ForkCheck(connection, look, old, latest, stored, on_store).fork():
        end = await on_store(lambda: _whole_through(stored, old))
        notice = sources.source_after_fork(look, consumer, sizes, old, fork, end)
        return Start(Generation.of(notice.data), None, notice)
    return Start(old, latest.message, sources.source_if_changed(look, consumer, sizes, old))


def _took_over(reader: Reader) -> bool:
    return any(notice.data.get("replaces") for _, notice in reader.notices("discontinuity"))


def _whole_through(stored: Stored, generation: Generation) -> Message:
    mark = generation.mark
    for first, last in stored.between(mark.through + 1, END)[:1]:
        if first == mark.through + 1:
            return Message(last, max(stored.earliest_times(last)))
    return Message(mark.through, mark.at_ns)
