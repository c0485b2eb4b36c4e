"""Records as Parquet files, in a folder for each day of JetStream's time."""

from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import Any

from nats_sinks.audit.columns import Columns
from nats_sinks.audit.export import Rows, in_groups, make_empty_directory
from nats_sinks.common.durable import open_private
from nats_sinks.common.strictjson import encode
from nats_sinks.common.times import format_time
from nats_sinks.errors import missing_extra

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise missing_extra("parquet", "pyarrow", "--format parquet needs a library") from None

_DAY_NS = 86_400 * 10**9
_GROUP = 512
_ROW_GROUP_BYTES = 2**24
_MAX_OPEN_FILES = 16

_TEXTS = (
    *("status", "reason", "detail", "stream", "subject", "message_id", "classification", "priority", "labels"),
    *("headers", "payload_format", "payload_sha256"),
)
_NUMBERS = ("log_index", "stream_sequence", "payload_size")
_TIMES = ("created_at", "jetstream_at", "stored_at")
_JSON = ("mission_metadata", "payload")
# On other columns, dictionaries would double the time of writing, and statistics would serve no query.
_FEW_VALUES = ["log", "status", "reason", "stream", "subject", "classification", "priority", "labels", "payload_format"]
_SEARCHED = [*_FEW_VALUES, "message_id", *_NUMBERS, *_TIMES, *(f"{name}_ns" for name in _TIMES)]


def _json_texts(texts: list[Any]) -> Any:
    """Take JSON as it is stored. A JSON null becomes SQL's."""
    sizes = [len(text or b"null") for text in texts]
    if len(b"null") in sizes:
        return pa.array(
            [None if text == b"null" else text for text in (bytes(each or b"null") for each in texts)], pa.string()
        )
    # One copy for the whole column, in place of one for each row.
    offsets = array("i", accumulate(sizes, initial=0))
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(texts)))


def _batch(columns: Columns) -> Any:
    arrays = {"log": pa.array(columns.logs, pa.string())}
    arrays |= {name: pa.array(columns[name], pa.int64()) for name in _NUMBERS}
    for name in _TIMES:
        # Spark reads no timestamp in nanoseconds.
        times = columns[f"{name}_ns"]
        arrays[name] = pa.array([at and at // 1000 for at in times], pa.int64()).view(pa.timestamp("us", "UTC"))
        arrays[f"{name}_ns"] = pa.array(times, pa.int64())
    arrays |= {name: pa.array(columns[name], pa.string()) for name in _TEXTS}
    arrays |= {name: _json_texts(columns[name]) for name in _JSON}
    arrays["lineage"] = _json_texts(list(map(encode, columns["lineage"])))
    return pa.record_batch(arrays)


def _by_day(rows: Rows) -> Iterator[tuple[int, Any]]:
    for group in in_groups(rows, _GROUP):
        days = [entry.jetstream_at_ns // _DAY_NS for _, _, entry in group]
        for day in (distinct := set(days)):
            its = group if len(distinct) == 1 else [row for row, at in zip(group, days, strict=True) if at == day]
            yield day, _batch(Columns(its))


class _Files:
    """A day that comes again after its file was closed gets another."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._made = directory, 0
        self._open: dict[int, tuple[Any, Any]] = {}

    def write(self, batches_by_day: dict[int, list[Any]]) -> None:
        for day, batches in batches_by_day.items():
            if day not in self._open:
                if len(self._open) >= _MAX_OPEN_FILES:
                    self._close(next(iter(self._open)))
                self._open[day] = self._create(day, batches[0].schema)
            self._open[day][0].write_table(pa.Table.from_batches(batches))

    def _create(self, day: int, schema: Any) -> tuple[Any, Any]:
        folder = self._directory / f"day={format_time(day * _DAY_NS)[:10]}"
        folder.mkdir(0o700, exist_ok=True)
        self._made += 1
        path = folder / f"part-{self._made:05d}.parquet"
        open(path, "xb", opener=open_private).close()
        file = pa.OSFile(bytes(path), "wb")
        return pq.ParquetWriter(file, schema, use_dictionary=_FEW_VALUES, write_statistics=_SEARCHED), file

    def _close(self, day: int) -> None:
        for each in self._open.pop(day):
            each.close()

    def close(self) -> None:
        for day in list(self._open):
            self._close(day)


def write_parquet(rows: Rows, directory: Path) -> int:
    make_empty_directory(directory)
    count = size = 0
    pending: dict[int, list[Any]] = {}
    # Encoding and compressing hold no lock of Python's, so a thread does that while the next rows are read.
    with closing(_Files(directory)) as files, ThreadPoolExecutor(1) as thread:
        writing = thread.submit(files.write, {})
        try:
            for day, batch in _by_day(rows):
                pending.setdefault(day, []).append(batch)
                count, size = count + batch.num_rows, size + batch.get_total_buffer_size()
                if size >= _ROW_GROUP_BYTES:
                    writing.result()
                    writing, pending, size = thread.submit(files.write, pending), {}, 0
        finally:  # What could be read is written, also if the rest cannot.
            writing.result()
            files.write(pending)
    return count
