"""Verifies what is new and a share of the rest, and remembers when each entry was last checked.

An entry is either new, or faulty, or passed at a known time. Every run checks the first two kinds, so a fault is
reported until it is gone. The share is taken from those that passed longest ago.
"""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nats_sinks.audit import memory
from nats_sinks.audit.memory import MemoryFile
from nats_sinks.audit.search import Progress, no_progress
from nats_sinks.audit.verify import Prior, StoreCheck, Verification
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.errors import ConfigError, StoreUnavailable
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.storage import END
from nats_sinks.store.store import Store

_CLOCK_SLACK_NS = 3600 * 10**9

logger = logging.getLogger(__name__)


class Stretch(Struct, array_like=True):
    first: int
    last: int
    checked_at_ns: int


class _Log(Struct):
    checkpoint: str
    size: int
    passed: list[Stretch]
    """In order. The entries that these leave out are faulty."""
    notices: list[Notice]

    def faulty(self) -> list[Range]:
        return ranges.holes(0, self.size - 1, ((each.first, each.last) for each in self.passed))


class _Memory(Struct, tag_field="schema", tag="nats_sinks.verified.v1"):
    logs: dict[str, _Log] = {}
    keys: list[str] = []
    """Those that signed what passed."""
    rotated_at_ns: int = 0
    strays_at_ns: int | None = None
    """When the store was last seen to have no strays."""


class Part(Struct):
    log: str
    first: int
    last: int
    checked_at_ns: int


class Extent(Struct):
    """What a run checked, and when the rest was last checked."""

    checked: list[Part]
    not_checked: list[Part]
    strays_checked_at_ns: int | None
    """None if this run looked for them."""


class Checked(NamedTuple):
    result: Verification
    extent: Extent


def by_log(parts: Iterable[Part]) -> dict[str, list[Range]]:
    found = defaultdict(list)
    for each in parts:
        found[each.log].append((each.first, each.last))
    return {log: ranges.merge(entries) for log, entries in found.items()}


def count(parts: Iterable[Part]) -> int:
    return sum(map(ranges.count, by_log(parts).values()))


class Verified:
    """What is known to have passed in the store at this place."""

    def __init__(self, store: Store) -> None:
        self._store, self._file = store, MemoryFile(store, "verified", _Memory)
        self._saved = found = self._file.read() or _Memory()
        self._has_other_keys = not set(found.keys) <= set(map(str, store.trusted_keys()))
        is_valid = not self._has_other_keys and memory.has_grown_from(
            store, (each.checkpoint for each in found.logs.values())
        )
        self._memory = found if is_valid else _Memory()

    @property
    def has_faults(self) -> bool:
        return any(each.faulty() for each in self._memory.logs.values())

    def sound_sizes(self) -> dict[str, int]:
        """Return, for each log, how many of its entries passed before the first that did not."""
        return {log: (each.faulty() or [(each.size, 0)])[0][0] for log, each in self._memory.logs.items()}

    def notices(self) -> dict[Ref, Notice]:
        return {
            Ref(log, notice.log_index): notice for log, each in self._memory.logs.items() for notice in each.notices
        }

    def check_all(self, progress: Progress = no_progress, checkpoints: Sequence[str] = ()) -> Verification:
        """Check everything. It is remembered if that spares a later run any work, and if this user may."""
        self._memory = _Memory()
        result, _ = self._check({}, progress, checkpoints, looks_for_strays=True)
        has_state = os.path.isdir(self._store.state.directory)  # noqa: PTH112
        if has_state and result.logs and (self._saved.logs or memory.is_large(self._store)):
            self._save_if_allowed(result, logging.DEBUG)
        return result

    def check_share(self, period_ns: int, progress: Progress = no_progress, checkpoints: Sequence[str] = ()) -> Checked:
        """Check enough that, at this pace, every entry has its turn within the period."""
        try:
            self._file.require_writable()
        except StoreUnavailable as error:
            raise ConfigError(
                f"--incremental must remember what it has checked. {error} Or name a state directory of your own, "
                "with --key, or leave --incremental out."
            ) from None
        now_ns, is_first = time.time_ns(), not self._memory.logs
        share = _share(self._memory, now_ns, period_ns)
        # A listing grows with the store, so it has one turn in each round too.
        begins_round = is_first or any(first == 0 for first, _ in share.get(min(self._memory.logs), ()))
        checked = self._check(share, progress, checkpoints, looks_for_strays=begins_round)
        self._memory.rotated_at_ns = now_ns
        if is_first and self._saved.logs:
            why = "a key that is not trusted now" if self._has_other_keys else "entries that the store no longer has"
            checked.result.notes.append(f"Everything was checked, since the last run rested on {why}.")
        try:
            self._save(checked.result)
        except StoreUnavailable as error:
            if checked.result.ok:  # Faults are the more urgent news.
                raise
            logger.warning("%s", error)
        return checked

    def check_also(self, entries: Mapping[str, Sequence[Range]], progress: Progress = no_progress) -> Checked:
        """Check these in place of a share."""
        checked = self._check(entries, progress, (), looks_for_strays=False)
        self._save_if_allowed(checked.result, logging.WARNING)
        return checked

    def _check(
        self,
        entries: Mapping[str, Sequence[Range]],
        progress: Progress,
        checkpoints: Sequence[str],
        *,
        looks_for_strays: bool,
    ) -> Checked:
        before, now_ns = self._memory, time.time_ns()
        skips_strays = not (looks_for_strays or before.strays_at_ns is None or self._store.storage.finds_strays_quickly)
        again = {log: [*each.faulty(), *entries.get(log, ())] for log, each in before.logs.items()}
        prior = Prior({log: each.size for log, each in before.logs.items()}, self.notices(), again, skips_strays)
        check = StoreCheck(self._store, prior=prior)
        result = check.run(progress, checkpoints)
        self._memory = _Memory(
            logs=dict(_logs_after(before, check, now_ns)),
            keys=sorted({*before.keys, *check.signers}),
            rotated_at_ns=before.rotated_at_ns or now_ns,
            strays_at_ns=before.strays_at_ns if skips_strays else None if check.strays else now_ns,
        )
        checked = [Part(log, *each, now_ns) for log, spans in check.checked.items() for each in ranges.merge(spans)]
        not_checked = [
            Part(log, each.first, each.last, each.checked_at_ns)
            for log, known in before.logs.items()
            for each in _without(known.passed, check.checked[log])
        ]
        return Checked(result, Extent(checked, not_checked, before.strays_at_ns if skips_strays else None))

    def _save_if_allowed(self, result: Verification, level: int) -> None:
        try:
            self._save(result)
        except StoreUnavailable as error:
            logger.log(level, "What was verified is not remembered. %s", error)

    def _save(self, result: Verification) -> None:
        if self._has_other_keys and not result.ok:  # A wrong --key must not cost the next run a full check.
            return
        # Keep the faults that another run has found meanwhile.
        meanwhile = self._file.read() or _Memory()
        for log, theirs in meanwhile.logs.items():
            known = self._saved.logs[log].faulty() if log in self._saved.logs else []
            if ours := self._memory.logs.get(log):
                ours.passed = _without(ours.passed, ranges.without(theirs.faulty(), known))
        if meanwhile.strays_at_ns is None and self._saved.strays_at_ns is not None:
            self._memory.strays_at_ns = None
        self._file.write(self._memory)
        self._saved = self._memory


def _logs_after(before: _Memory, check: StoreCheck, now_ns: int) -> Iterator[tuple[str, _Log]]:
    notices = sorted(check.essentials().items(), key=lambda item: item[0].index)
    for summary in check.result.logs:
        log, size = summary.log, summary.entries
        # Under a lost key only the head vouches for a log, so no part of it can be checked alone.
        if summary.checkpoint and log not in check.untrusted_logs:
            asked = ranges.merge([*check.prior.again.get(log, ()), (check.prior.sizes.get(log, 0), size - 1)])
            passed = _without(before.logs[log].passed, asked) if log in before.logs else []
            passed += (Stretch(first, last, now_ns) for first, last in asked)
            passed = _without(passed, [*check.suspect[log], (size, END)])
            own = [notice for ref, notice in notices if ref.log == log and ref.index < size]
            yield log, _Log(summary.checkpoint, size, sorted(passed, key=lambda each: each.first), own)


def _without(stretches: Iterable[Stretch], others: Iterable[Range]) -> list[Stretch]:
    others = ranges.merge(others)
    return [
        replace(each, first=first, last=last)
        for each in stretches
        for first, last in ranges.holes(each.first, each.last, others)
    ]


def _share(known: _Memory, now_ns: int, period_ns: int) -> dict[str, list[Range]]:
    """Choose whole zones, oldest first: the part of the period that has gone by, and all that could not wait."""
    interval_ns = max(0, now_ns - known.rotated_at_ns)
    budget = max(memory.ZONE, sum(each.size for each in known.logs.values()) * interval_ns // period_ns)

    def checked_at_ns(stretch: Stretch) -> int:
        """A time in the future is from a clock that was wrong."""
        return stretch.checked_at_ns if stretch.checked_at_ns <= now_ns + _CLOCK_SLACK_NS else 0

    share: defaultdict[str, list[Range]] = defaultdict(list)
    stretches = ((log, stretch) for log, each in known.logs.items() for stretch in each.passed)
    for log, stretch in sorted(stretches, key=lambda found: checked_at_ns(found[1])):
        can_wait = checked_at_ns(stretch) + period_ns > now_ns + interval_ns
        if can_wait and budget <= 0:
            break
        last = min(stretch.last, stretch.first + budget - 1) if can_wait else stretch.last
        stop = min(known.logs[log].size, (last // memory.ZONE + 1) * memory.ZONE)
        zones = stretch.first // memory.ZONE * memory.ZONE, stop - 1
        budget -= ranges.count(ranges.without([zones], share[log]))
        share[log] = ranges.merge([*share[log], zones])
    return share
