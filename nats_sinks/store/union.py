"""Several stores, read as one. No two have a log of the same id, so each log is simply read where it is."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain

from nats_sinks.common.ranges import Range
from nats_sinks.config.model import Config
from nats_sinks.errors import IntegrityError, StoreUnavailable
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import Record, Ref
from nats_sinks.store.log import Log
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.storage import END, EVERYTHING, Arrival, CrossCheck, RawBatch, Span, Storage, Subtrees, Wanted
from nats_sinks.store.store import Store


class UnionStorage(Storage):
    """What it finds comes one store after another. To have it in the order of storing, merge that of its `parts`."""

    def __init__(self, parts: Sequence[Storage], *, all_are_used: bool = False) -> None:
        """With `all_are_used`, one that has no log is out of reach, as on a disk that is not mounted."""
        self._parts, self._all_are_used = parts, all_are_used
        self._by_log: dict[str, Storage] = {}

    def parts(self) -> Sequence[Storage]:
        return [part for part in self._parts if part.exists()]

    def part_with(self, log: str) -> Storage:
        if log not in self._by_log:
            self.logs()
        return self._by_log.get(log, self._parts[0])

    def describe(self) -> str:
        return "; ".join(part.describe() for part in self._parts)

    def locations(self) -> tuple[str, ...]:
        return self._parts[0].locations()

    def exists(self) -> bool:
        return bool(self.parts())

    def logs(self) -> list[str]:
        found: dict[str, Storage] = {}
        for part in self._parts:
            logs = part.logs() if part.exists() else []
            if self._all_are_used and not logs:
                raise StoreUnavailable(f"The store {part.describe()} is gone. Mount it or move it back.")
            for log in logs:
                if (other := found.setdefault(log, part)) is not part:
                    places = f"{other.describe()} and {part.describe()}"
                    raise IntegrityError(f"{places} both have the log {log}. Give each store a place of its own.")
        self._by_log = found
        return sorted(found)

    def head(self, log: str) -> Commit | None:
        return self.part_with(log).head(log)

    def commit_before(self, log: str, index: int) -> Commit | None:
        return self.part_with(log).commit_before(log, index)

    def batches(self, log: str, start: int = 0, stop: int = END) -> Iterator[RawBatch]:
        return self.part_with(log).batches(log, start, stop)

    def lines(self, span: Span) -> list[bytes]:
        return self.part_with(span.log).lines(span)

    def absent(self, log: str) -> list[str]:
        return self.part_with(log).absent(log)

    def candidates(self, field: str, values: Sequence[str], after: Ref | None) -> Iterator[Span]:
        return self.wanted_candidates(field, values, after, Wanted())

    def wanted_candidates(self, field: str, values: Sequence[str], after: Ref | None, wanted: Wanted) -> Iterator[Span]:
        parts = self.parts()
        for part in parts[parts.index(self.part_with(after.log)) :] if after else parts:
            yield from part.wanted_candidates(field, values, after, wanted)
            after = None

    def narrowed(self, span: Span, wanted: Wanted) -> Iterable[Span]:
        return self.part_with(span.log).narrowed(span, wanted)

    def times(self, wanted: Wanted) -> list[tuple[int, int]]:
        return [each for part in self.parts() for each in part.times(wanted)]

    def notice_candidates(self, kinds: Sequence[str], within: Span | None = None) -> Iterator[Span]:
        parts = [self.part_with(within.log)] if within else self.parts()
        return chain.from_iterable(part.notice_candidates(kinds, within) for part in parts)

    def arrivals(self, stream: str, first: int, last: int) -> Iterator[Arrival]:
        if self._all_are_used:
            self.logs()
        return chain.from_iterable(part.arrivals(stream, first, last) for part in self.parts())

    def published_between(self, arrival: Arrival) -> tuple[int, int]:
        return self.part_with(arrival.log).published_between(arrival)

    def stored_before(self, log: str, time_ns: int, among: Sequence[Range] = EVERYTHING) -> list[Span]:
        return self.part_with(log).stored_before(log, time_ns, among)

    def subtrees(self, log: str, index: int) -> Subtrees | None:
        return self.part_with(log).subtrees(log, index)

    def explain(self, field: str) -> str:
        return "\n".join(part.explain(field) for part in self._parts)

    def counts(self) -> Mapping[str, int]:
        total: Counter[str] = Counter()
        for part in self.parts():
            total.update(part.counts())
        return total

    def cross_check(self, span: Span) -> CrossCheck:
        return self.part_with(span.log).cross_check(span)

    def strays(self) -> list[str]:
        return [stray for part in self.parts() for stray in part.strays()]

    def close(self) -> None:
        for part in self._parts:
            part.close()


class UnionReader(Reader):
    def __init__(self, storage: Storage, members: Mapping[str, Reader], like: Reader) -> None:
        """It reads as far as its members do, and their problems are its own."""
        super().__init__(storage, like.trusted, like._on_damage, like.excused)
        self.members = members
        self.heads = {log: head for member in members.values() for log, head in member.heads.items()}
        for member in members.values():
            self.problems += member.problems
            member.problems = self.problems
            self.pinned |= member.pinned
            self.store_names |= member.store_names

    def finish(self) -> None:
        for member in self.members.values():
            member.finish()
        super().finish()

    def find(self, field: str, *values: str) -> Iterator[tuple[Ref, Record]]:
        found = (member.find(field, *values) for member in self.members.values())
        return heapq.merge(*found, key=lambda each: each[1].stored_at_ns)


class UnionStore(Store):
    """For reading. Each member is checked as it would be alone. What is written goes to the first, `[sink]`."""

    def __init__(self, config: Config, members: Sequence[Store]) -> None:
        self._members = members
        super().__init__(config)
        self.artifacts = members[0].artifacts

    @property
    def members(self) -> Sequence[Store]:
        for member in self._members:
            member.keys, member.is_copy = self.keys or member.keys, self.is_copy or member.is_copy
        return self._members

    def make_storage(self) -> Storage:
        return UnionStorage([member.storage for member in self._members])

    def ignore_cold_copy(self) -> None:
        for member in self._members:
            member.ignore_cold_copy()

    def make_log(self) -> Log:
        return self._members[0].log

    def heads_reader(self, on_damage: OnDamage = OnDamage.RAISE, excused: Collection[str] = ()) -> Reader:
        # `[sink]` is read first, so that its watermarks vouch for no more than the others have.
        readers = [member.heads_reader(on_damage, excused) for member in self.members]
        names = [member.config.store_name for member in self._members]
        return UnionReader(self.storage, dict(zip(names, readers, strict=True)), readers[0])

    def stop(self) -> None:
        with ExitStack() as stack:
            for member in self._members:
                stack.callback(member.stop)
