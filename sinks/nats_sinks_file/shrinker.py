"""Replaces each long run of range tombstones in a segment with one line, and drops the commits within it."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import COMMIT_PREFIX, HINT_SIZE, Commit, decode_commit
from nats_sinks.records.record import TOMBSTONE_PREFIX, RangeTombstone, decode_entry
from nats_sinks.store import runs

_MIN_ENTRIES = 32
# A batch is read whole, so joining stops at either of these.
_JOINED_ENTRIES = 8192
_JOINED_BYTES = 4 * 2**20


class _Shrinker:
    def __init__(self) -> None:
        self._waiting: list[tuple[bytes, RangeTombstone | Commit]] = []
        """Consecutive range tombstones, and the commits among them."""
        self._dropped: list[Commit] = []
        self._packed: list[range] = []
        self._kept_bytes = 0
        """These three are of the batch that is being written."""

    def take(self, line: bytes) -> Iterator[bytes]:
        if line.startswith(TOMBSTONE_PREFIX) and type(entry := decode_entry(line)) is RangeTombstone:
            self._waiting.append((line, entry))
            return
        commit = decode_commit(line[:-1]) if line.startswith(COMMIT_PREFIX) else None
        if commit and self._waiting and self._may_drop(commit):
            self._waiting.append((line, commit))
            return
        if self._waiting:
            yield from self.flush()
        yield self._written(line, commit)

    def _may_drop(self, commit: Commit) -> bool:
        first = next((each for _, each in self._waiting if isinstance(each, Commit)), commit)
        joined = commit.size - (self._dropped[0] if self._dropped else first).first
        return joined < _JOINED_ENTRIES and self._kept_bytes < _JOINED_BYTES

    def flush(self) -> Iterator[bytes]:
        waiting, self._waiting = self._waiting, []
        tombstones = [each for _, each in waiting if isinstance(each, RangeTombstone)]
        if len(tombstones) >= _MIN_ENTRIES:
            end = len(waiting) - 1 if isinstance(waiting[-1][1], Commit) else len(waiting)
            inner = [each for _, each in waiting[:end] if isinstance(each, Commit)]
            yield runs.pack(tombstones, {commit.size for commit in inner}) + b"\n"
            self._dropped += inner
            self._packed.append(range(tombstones[0].log_index, tombstones[-1].log_index + 1))
            waiting = waiting[end:]
        for line, each in waiting:
            yield self._written(line, each if isinstance(each, Commit) else None)

    def _written(self, line: bytes, commit: Commit | None) -> bytes:
        if commit is None:
            self._kept_bytes += len(line)
            return line
        if self._packed:
            hints = bytearray(b"".join(each.hints for each in (*self._dropped, commit)))
            first = commit.size - len(hints) // HINT_SIZE
            for run in self._packed:
                hints[(run.start - first) * HINT_SIZE : (run.stop - first) * HINT_SIZE] = bytes(len(run) * HINT_SIZE)
            line = encode(replace(commit, hints=bytes(hints))) + b"\n"
        self._dropped, self._packed, self._kept_bytes = [], [], 0
        return line


def shrunk(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield whole batches' lines, which have their line ends, with each long run of range tombstones as one line."""
    shrinker = _Shrinker()
    for line in lines:
        yield from shrinker.take(line)
    yield from shrinker.flush()
