"""Prometheus metrics. Every label has a small, fixed set of values, and none comes from a publisher."""

import time
from bisect import bisect_right
from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from nats_sinks import __version__
from nats_sinks.audit.followers import Lag
from nats_sinks.audit.witnessing.entries import Standing
from nats_sinks.common import ranges
from nats_sinks.config.model import MetricsConfig
from nats_sinks.daemon.health import READY, STATES, Health
from nats_sinks.daemon.observer import Observer, Pulse, SourceState
from nats_sinks.records.batch import Batch
from nats_sinks.store.contract import Outcome
from nats_sinks.store.storage import UploadLag

_LATENCY_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_AGE_SECONDS = (0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 21_600, 86_400)
_MAX_REASONS = 50  # Another sink can make up its own.
_DESTINATIONS = ("store", "dlq", "artifacts", "checkpoints", "permissions", "uploads")


class _Histogram(Collector):
    """A histogram that takes a batch at once. The library's own would cost a lock and two microseconds a message."""

    def __init__(self, name: str, about: str, bounds: Sequence[float], registry: CollectorRegistry) -> None:
        self._name, self._about, self._bounds = f"nats_sinks_{name}_seconds", about, (*bounds, float("inf"))
        self._totals = [0] * len(self._bounds), 0
        registry.register(self)

    def observe(self, nanoseconds: list[int]) -> None:
        nanoseconds.sort()
        counts, total = self._totals
        added = (bisect_right(nanoseconds, bound * 1e9) for bound in self._bounds)
        self._totals = [count + more for count, more in zip(counts, added, strict=True)], total + sum(nanoseconds)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        counts, total = self._totals
        bounds = [*(str(float(bound)) for bound in self._bounds[:-1]), "+Inf"]
        yield HistogramMetricFamily(self._name, self._about, list(zip(bounds, counts, strict=True)), total / 1e9)


class _State(Collector):
    """Reads the state at each scrape, since a daemon that is stuck sends no events."""

    def __init__(self, health: Health) -> None:
        self._health = health

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily("nats_sinks_state", "1 for the state that /readyz reports.", labels=["state"])
        current = self._health.state()
        for state in STATES:
            family.add_metric([state], int(state == current))
        yield family


class Metrics(Observer):
    def __init__(self, config: MetricsConfig, health: Health) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"nats_sinks_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"nats_sinks_{name}", about, labels, registry=registry)

        self._fetched = counter("messages_fetched", "Messages received, redeliveries included.")
        self._written = counter("messages_written", "Records made durable, of any status.")
        self._acked = counter("messages_acked", "Messages acknowledged.")
        self._dead_lettered = counter("messages_dlq", "Rejected messages that the dead-letter stream confirmed.")
        self._outcomes = counter("outcomes", "Messages by what became of them.", "outcome")
        self._reasons = counter("quarantined", "Quarantined messages by reason.", "reason")
        self._retries = counter("retries", "Failed attempts that will be repeated.", "destination")
        self._gaps = counter("gap_messages", "Messages that left the stream unread.", "exact")
        self._healed = counter("healed_messages", "Messages that the consumer had passed, fetched from the stream.")
        self._unaccepted = gauge("unaccepted_loss_messages", "Messages that are or may be lost, and not yet accepted.")
        # With a label, they are absent until there is a figure. A database has none.
        self._space = gauge("store_bytes", "A file store's size, and what is left on its disk.", "kind")
        self._upload_lag = gauge("upload_lag_seconds", "How long the oldest sealed segment has waited for the bucket.")
        self._upload_backlog = gauge("upload_backlog_segments", "Sealed segments that the bucket lacks.")
        self._pending_erasures = gauge("pending_erasure_objects", "Objects with a version that is still to be deleted.")
        self._holding = gauge("holding", "1 while a fault holds messages up.", "destination")
        self._backlog = gauge(
            "backlog_messages", "Messages that the consumer has yet to acknowledge, over all workers."
        )
        self._source_backlog = gauge(
            "source_backlog_messages", "A source's messages that are not acknowledged.", "source"
        )
        self._source_lag = gauge("source_lag_seconds", "The age of a source's oldest waiting message.", "source")
        self._source_limit = gauge("source_limit_ratio", "How near that message is to a limit of its stream.", "source")
        self._source_written = counter("source_messages_written", "A source's records made durable.", "source")
        self._written_by: dict[str, int] = {}
        self._follower_entries = gauge("follower_lag_entries", "Entries that a follower has yet to pass.", "follower")
        self._follower_seconds = gauge("follower_lag_seconds", "The age of the oldest of those entries.", "follower")
        self._follower_refused = gauge("follower_refused_records", "Records on a follower's refused list.", "follower")
        of_each = "store", "witness"
        self._unwitnessed = gauge(
            "unwitnessed_entries", "Entries that a witness or authority has yet to sign.", *of_each
        )
        self._unwitnessed_seconds = gauge("unwitnessed_seconds", "The age of the oldest of those entries.", *of_each)
        self._rollback = gauge("witness_rollback", "1 while a witness has seen a larger or another log.", *of_each)
        self._connected = gauge("nats_connected", "1 while connected to NATS.")
        self._last_commit = gauge("last_commit_timestamp_seconds", "When this process last committed a batch.")
        gauge("ready", "1 while /readyz answers 200.").set_function(lambda: health.state() in READY)
        registry.register(_State(health))
        gauge("build_info", "The version that is running.", "version").labels(__version__).set(1)
        self._commit = _Histogram("commit", "Time to make one batch durable.", _LATENCY_SECONDS, registry)
        self._ack = _Histogram("ack_latency", "Time from receiving a message to its ACK.", _LATENCY_SECONDS, registry)
        # A series must exist at zero, or its first increase goes unseen.
        for family, values in [
            (self._outcomes, ("stored", "duplicate", "quarantined", "redelivered")),
            (self._retries, _DESTINATIONS),
            (self._holding, _DESTINATIONS),
            (self._gaps, ("true", "false")),
        ]:
            for value in values:
                family.labels(value)
        self._seen_reasons: set[str] = set()
        self._stale_ns = config.event_stale_after_seconds * 1e9 if config.event_freshness_enabled else None
        if self._stale_ns is not None:
            self._at_receive = _Histogram(
                "event_age_at_receive", "Age of events when received.", _AGE_SECONDS, registry
            )
            self._at_store = _Histogram("event_age_at_store", "Age of events when stored.", _AGE_SECONDS, registry)
            self._skew = _Histogram(
                "source_clock_skew", "How far ahead of our clock events are.", _AGE_SECONDS, registry
            )
            self._stale = counter("events_stale", "Events older than event_stale_after_seconds when stored.")

    def fetched(self, count: int) -> None:
        self._fetched.inc(count)

    def committed(self, batch: Batch, outcomes: Mapping[int, Outcome], seconds: float) -> None:
        self._commit.observe([int(seconds * 1e9)])
        self._last_commit.set_to_current_time()
        self._outcomes.labels("stored").inc(len(batch) - len(outcomes))
        tally = Tally(
            ("redelivered", None) if each.redelivered else (each.status, each.reason) for each in outcomes.values()
        )
        for (outcome, reason), count in tally.items():
            self._outcomes.labels(outcome).inc(count)
            if outcome == "quarantined" and reason:
                if len(self._seen_reasons) < _MAX_REASONS:
                    self._seen_reasons.add(reason)
                self._reasons.labels(reason if reason in self._seen_reasons else "other").inc(count)
        self._written.inc(len(batch) - tally["redelivered", None])
        if self._stale_ns is not None:
            again = {at for at, outcome in outcomes.items() if outcome.redelivered}
            fresh = batch.select([at for at in range(len(batch)) if at not in again]) if again else batch
            self._observe_freshness(fresh, self._stale_ns)

    def _observe_freshness(self, batch: Batch, stale_ns: float) -> None:
        now = time.time_ns()
        times = zip(batch.created_times, batch.jetstream_times, strict=True)
        created = [jetstream_at if created_at is None else created_at for created_at, jetstream_at in times]
        ages = [received_at - at for received_at, at in zip(batch.received_times, created, strict=True)]
        self._skew.observe([-age for age in ages if age < 0])
        self._at_receive.observe([age if age > 0 else 0 for age in ages])
        self._at_store.observe(at_store := sorted([now - at if at < now else 0 for at in created]))
        self._stale.inc(len(at_store) - bisect_right(at_store, stale_ns))

    def acked(self, batch: Batch) -> None:
        now = time.time_ns()
        self._acked.inc(len(batch))
        self._ack.observe([now - received_at for received_at in batch.received_times])

    def dead_lettered(self, count: int) -> None:
        self._dead_lettered.inc(count)

    def holding(self, what: str, error: BaseException) -> None:
        self._retries.labels(what).inc()
        self._holding.labels(what).set(1)

    def resumed(self, what: str) -> None:
        self._holding.labels(what).set(0)

    def gap(self, stream: str, sequences: list[ranges.Range], *, exact: bool) -> None:
        self._gaps.labels(str(exact).lower()).inc(ranges.count(sequences))

    def healed(self, stream: str, sequences: list[ranges.Range]) -> None:
        self._healed.inc(ranges.count(sequences))

    def unaccepted_losses(self, count: int) -> None:
        self._unaccepted.set(count)

    def source(self, name: str, state: SourceState) -> None:
        self._source_backlog.labels(name).set(state.backlog)
        self._source_lag.labels(name).set(state.lag_seconds)
        self._source_limit.labels(name).set(state.limit_share)
        self._source_written.labels(name).inc(state.written - self._written_by.get(name, 0))
        self._written_by[name] = state.written

    def follower(self, lag: Lag) -> None:
        self._follower_entries.labels(lag.name).set(lag.lag_entries)
        self._follower_seconds.labels(lag.name).set(lag.lag_seconds)
        self._follower_refused.labels(lag.name).set(lag.refused)

    def witnessed(self, store: str, standing: Standing, *, rollback: bool) -> None:
        self._unwitnessed.labels(store, standing.by).set(standing.waiting_entries)
        self._unwitnessed_seconds.labels(store, standing.by).set(standing.waiting_seconds)
        self._rollback.labels(store, standing.by).set(rollback)

    def space(self, used_bytes: int, free_bytes: int) -> None:
        self._space.labels("used").set(used_bytes)
        self._space.labels("free").set(free_bytes)

    def upload_lags(self, lags: list[UploadLag]) -> None:
        self._upload_lag.set(max((lag.seconds for lag in lags), default=0))
        self._upload_backlog.set(sum(lag.segments for lag in lags))
        self._pending_erasures.set(sum(lag.pending_erasures for lag in lags))

    def pulse(self, pulse: Pulse) -> None:
        self._connected.set(pulse.connected)
        self._backlog.set(pulse.pending + pulse.unacknowledged)
