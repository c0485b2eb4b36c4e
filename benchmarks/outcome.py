"""Checks that a drain did what its shape intends. A rate for the wrong work would mislead."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import BenchmarkError, backlog
from benchmarks.contenders import Job
from benchmarks.wire import Connection
from nats_sinks import load_config, open_store, read_records

_DLQ = "REJECTS"


def require_statuses(job: Job, **intended: int) -> None:
    with open_store(load_config(job.config_path)) as store:
        found = +Counter(store.storage.counts())
    if found != Counter(intended):
        raise BenchmarkError(f"the store should hold {intended}, but holds {dict(found)}")


@contextmanager
def checked(job: Job, messages: int) -> Iterator[None]:
    """Check the outcome of one of our drains into an empty store. Provides the DLQ, if the shape has one."""
    rejected = int(messages * job.shape.rejected_share)
    with _dead_letters(job, rejected):
        yield
    require_statuses(job, stored=messages - rejected, quarantined=rejected)
    first = next(read_records(load_config(job.config_path)))
    if "profile_unknown" in first.flags or not job.shape.took_effect(first):
        raise BenchmarkError(f"the shape's feature left no mark on its first record: {first.line().decode()}")


@contextmanager
def _dead_letters(job: Job, intended: int) -> Iterator[None]:
    if not (section := job.shape.config.get("dead_letter")):
        yield
        return
    with Connection(job.port) as connection:
        connection.api(f"STREAM.CREATE.{_DLQ}", {"name": _DLQ, "subjects": [section["subject"]], "storage": "file"})
    yield
    with Connection(job.port) as connection:
        letters = backlog.stream_length(connection, _DLQ)
        connection.api(f"STREAM.DELETE.{_DLQ}")  # or it would drop the next turn's letters as repeats
    if letters != intended:
        raise BenchmarkError(f"the DLQ should hold {intended:,} letters, but holds {letters:,}")
