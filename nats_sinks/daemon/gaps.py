"""Notices messages that left the stream before they reached any log, and enters that in ours."""

from collections.abc import Callable, Iterable

from nats_sinks.common import ranges
from nats_sinks.common.times import parse_time
from nats_sinks.daemon.observer import Observer
from nats_sinks.daemon.sink_thread import SinkThread
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer, ConsumerInfo
from nats_sinks.jetstream.streams import StreamInfo, stream_info
from nats_sinks.records.packed import InFlight
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.contract import Store

_MAX_RANGES_IN_NOTICE = 1000


class GapWatch:
    """A jump in sequence proves nothing: workers, filters and redeliveries all cause those.

    So this looks only at sequences that can no longer be delivered, and asks the store about them.
    """

    def __init__(
        self, connection: Connection, consumer: Consumer, store: Store, thread: SinkThread, observer: Observer
    ) -> None:
        self._connection, self._consumer, self._store = connection, consumer, store
        self._thread, self._observer = thread, observer
        self._source: tuple[str, bool] | None = None
        """When the consumer was made, and whether its filter covers the stream."""
        self._floor = 0
        """The first sequence that is not yet accounted for."""
        self._since_ns = 0
        self._known: list[ranges.Range] = []
        """Sequences from the floor on that we committed, or that some gap notice has."""
        self._last_notice: Ref | None = None

    def committed(self, deliveries: Iterable[InFlight]) -> None:
        self._known += ranges.from_numbers([delivery.stream_sequence for delivery in deliveries])

    async def check(self, held: Callable[[], list[InFlight]]) -> None:
        # The consumer first: what it had finished cannot have been removed unread later.
        consumer = await self._consumer.refresh()
        stream = await stream_info(self._connection, self._consumer.stream)
        exact = stream.covered_by(consumer.filters) and consumer.config["deliver_policy"] != "last_per_subject"
        if (consumer.created, exact) != self._source:
            await self._thread.until_done(lambda: self._enter_source(consumer, stream, exact))
            self._source, self._known = (consumer.created, exact), []
        last = max(consumer.done_through, stream.first - 1)
        if exact:
            suspect = last if stream.has_holes else stream.first - 1
        else:
            # Other subjects leave a work queue or an interest stream all the time.
            suspect = stream.first - 1 if stream.config.get("retention") == "limits" else 0
        coming = ranges.from_numbers(delivery.stream_sequence for delivery in held())
        if holes := ranges.holes(self._floor, suspect, self._known + coming):
            gap = await self._thread.until_done(lambda: self._enter_gap(holes, exact))
            if gap:
                self._observer.gap(stream.name, gap, exact=exact)
        self._floor = max(self._floor, last + 1)
        self._known = [span for span in ranges.merge(self._known) if span[1] >= self._floor]

    def _enter_source(self, consumer: ConsumerInfo, stream: StreamInfo, exact: bool) -> None:
        """A `source` notice says from which sequence on this store answers for the stream."""
        this = {"stream": stream.name, "consumer": self._consumer.name, "created": consumer.created}
        sources = [notice for _, notice in self._store.notices("source") if this.items() <= notice.data.items()]
        known = source = sources[-1] if sources else None
        at_ns, sequence = self._store.latest(stream.name) or (0, 0)
        start = max(stream.first, consumer.done_through + 1)
        if source and source.data["complete"] != exact:
            # The filter or the stream's subjects changed at some time since we last looked. Claim nothing for that.
            first = start if exact else self._unchecked_from(source, at_ns, sequence)
            first = max(first, source.data["first_sequence"])
            changes = {"complete": exact, "filters": consumer.filters, "first_sequence": first}
            self._store.add_notices([source := Notice.of("source", **source.data | changes)])
        elif source is None:
            source = Notice.of(
                "source",
                **this,
                complete=exact,
                filters=consumer.filters,
                first_sequence=start,
                stream_first=stream.first,
                stream_first_at_ns=stream.first_at_ns or parse_time(consumer.created),
                maybe_recreated=stream.may_be_new_since(at_ns, sequence),
            )
            self._store.add_notices([source])
        self._floor, self._since_ns = source.data["first_sequence"], source.data["stream_first_at_ns"]
        self._last_notice = None
        if 0 < sequence <= stream.last:
            if known and at_ns >= self._since_ns:
                self._floor = max(self._floor, sequence + 1)
            elif not known:  # A new consumer on an old stream: what left in between is a gap too.
                self._floor = min(self._floor, sequence + 1)

    def _unchecked_from(self, source: Notice, at_ns: int, sequence: int) -> int:
        """The first sequence that no check under this source has accounted for, given the store's latest message."""
        if self._source:
            return self._floor
        stream, since_ns = self._consumer.stream, source.data["stream_first_at_ns"]
        gaps = (notice.data for _, notice in self._store.notices("gap"))
        ends = [gap["sequences"][-1][1] for gap in gaps if (gap["stream"], gap["since_ns"]) == (stream, since_ns)]
        return max([sequence if at_ns >= since_ns else 0, *ends]) + 1

    def _enter_gap(self, holes: list[ranges.Range], exact: bool) -> list[ranges.Range]:
        stream, first, last = self._consumer.stream, holes[0][0], holes[-1][1]
        present = self._store.sequences(stream, first, last, self._since_ns)
        newest = self._last_notice
        for newest, notice in self._store.notices("gap", self._last_notice):  # noqa: B007
            if (notice.data["stream"], notice.data["since_ns"]) == (stream, self._since_ns):
                present += [(start, end) for start, end in notice.data["sequences"]]
        gap = ranges.holes(first, last, present + ranges.holes(first, last, holes))
        pieces = (gap[at : at + _MAX_RANGES_IN_NOTICE] for at in range(0, len(gap), _MAX_RANGES_IN_NOTICE))
        about = {"stream": stream, "since_ns": self._since_ns, "exact": exact}
        if notices := [Notice.of("gap", **about, count=ranges.count(piece), sequences=piece) for piece in pieces]:
            self._store.add_notices(notices)
        self._last_notice = newest
        return gap
