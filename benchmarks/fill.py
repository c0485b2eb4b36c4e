"""Fills a file store with the records that the daemon would write, without a server."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

from benchmarks.backlog import CONSUMER, STREAM
from benchmarks.contenders import Job, our_config
from benchmarks.outcome import require_statuses
from nats_sinks import Delivery, load_config
from nats_sinks.admission.admit import Admission
from nats_sinks.records.batch import Batch, Derive
from nats_sinks.store.log import Log
from nats_sinks.store.plugins import open_store

_GROUP = 128  # as the daemon admits them


def fill(job: Job, total: int, bodies: int = 1_000, published_ns: Callable[[int], int] | None = None) -> None:
    """From `job.earlier` records up to `total`."""
    # Bodies repeat, which saves time: no lookup or identity of the default config comes from one.
    body = cache(job.shape.body)
    job = replace(job, shape=replace(job.shape, body=lambda number, size: body(number % bodies, size)))
    config = load_config(our_config(job))
    admission, log, step = Admission(config), open_store(config).log, config.delivery.batch_size
    # The sink's own thread, so that the next batch is built during each fsync.
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(log.start).result()
            writing = None
            for first in range(job.earlier, total, step):
                batch = _batch(job, admission, log.derive, range(first, min(first + step, total)), published_ns)
                if writing:
                    writing.result()
                writing = thread.submit(_write, log, batch)
            if writing:
                writing.result()
        finally:
            thread.submit(log.stop).result()
    rejected = int(total * job.shape.rejected_share)
    require_statuses(job, stored=total - rejected, quarantined=rejected)


def _write(log: Log, batch: Batch) -> None:
    log.append(batch)
    log.tick()  # its housekeeping, which the daemon also calls for


def _batch(
    job: Job, admission: Admission, derive: Derive, numbers: range, published_ns: Callable[[int], int] | None
) -> Batch:
    batch = Batch()
    for start in range(0, len(numbers), _GROUP):
        now = time.time_ns()
        group = [
            Delivery(*job.shape.message(number, job.size), STREAM, number + 1, now, CONSUMER, number + 1, now)
            for number in numbers[start : start + _GROUP]
        ]
        if published_ns:
            for delivery in group:
                delivery.jetstream_at_ns = published_ns(delivery.stream_sequence - 1)
        batch.extend(Batch.of(admission.admit_all(group), derive, group))
    return batch
