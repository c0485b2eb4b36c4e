"""The verdicts that need a store's memory: redelivery, duplicate and collision. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import NamedTuple

from nats_sinks.records.batch import Batch
from nats_sinks.records.record import DeliveryId, Record, Ref, Tombstone
from nats_sinks.store.contract import Outcome
from nats_sinks.store.destination import Verdict, rejections_of
lazy from nats_sinks.store.log import Log

_STORED = Outcome(Verdict.STORED)


class Earlier(NamedTuple):
    """The record that a delivery already has; for one that was replayed, the replay."""

    ref: Ref
    outcome: Outcome


class Holder(NamedTuple):
    """The stored record that holds an identity."""

    ref: Ref
    content: str | None


class Known(NamedTuple):
    """What the store holds that bears on a batch."""

    deliveries: Mapping[DeliveryId, Earlier] = {}
    holders: Mapping[str, Holder] = {}


class Sought:
    """Deliveries to look for in a store, where an erased one may have only bounds for its time."""

    def __init__(self, deliveries: Iterable[DeliveryId]) -> None:
        self.sequences: dict[tuple[str, int], list[int]] = {}
        """The JetStream times for each stream and sequence."""
        for stream, sequence, at_ns in deliveries:
            self.sequences.setdefault((stream, sequence), []).append(at_ns)

    def within(self, stream: str, sequence: int, earliest_ns: int, latest_ns: int) -> list[DeliveryId]:
        times = self.sequences.get((stream, sequence), ())
        return [(stream, sequence, at_ns) for at_ns in times if earliest_ns <= at_ns <= latest_ns]


class Settled(NamedTuple):
    fresh: Batch
    """What to append."""
    statuses: Counter[str]
    """How appending it changes the store's counts."""
    outcomes: dict[int, Outcome]
    refs: list[Ref | None]


def outcome_of(entry: Record | Tombstone) -> Outcome:
    if isinstance(entry, Tombstone):
        return Outcome(Verdict.ERASED)
    return Outcome(Verdict(entry.status), entry.reason, entry.detail)


def identities_of(batch: Batch) -> list[str]:
    return [identity for claim in batch.claims if claim for identity in claim.identities]


def settle(batch: Batch, known: Known, next_ref: Ref, owner: Log) -> Settled:
    """Decide what to append at `next_ref`. The batch stays as it is, so it can be settled again after a rollback."""
    outcomes = rejections_of(batch)
    if _is_all_new(batch, known):
        refs: list[Ref | None] = list(map(Ref, [next_ref.log] * len(batch), count(next_ref.index)))
        return Settled(batch, Counter(stored=len(batch) - len(outcomes), quarantined=len(outcomes)), outcomes, refs)
    deliveries, holders = dict(known.deliveries), dict(known.holders)
    fresh: list[int] = []
    changed: dict[int, Record] = {}
    statuses: Counter[str] = Counter()
    refs = []

    def record_at(ref: Ref) -> Record | None:
        is_in_batch = ref.log == next_ref.log and ref.index >= next_ref.index
        return batch.record(fresh[ref.index - next_ref.index]) if is_in_batch else owner.sameness.stored(ref)

    for position, delivery in enumerate(batch.delivery_ids()):
        earlier, is_replay = deliveries.get(delivery), batch.replays[position]
        if earlier and not (is_replay and earlier.outcome.status == Verdict.QUARANTINED):
            outcomes[position] = earlier.outcome._replace(redelivered=True)
            refs.append(earlier.ref)
            continue
        ref, repeat = Ref(next_ref.log, next_ref.index + len(fresh)), None
        if claim := batch.claims[position]:
            if held := [holders[identity] for identity in claim.identities if identity in holders]:
                repeat = _as_repeat(batch.record(position), held, record_at, owner)
                outcomes[position] = outcome_of(repeat)
            else:
                holders.update(dict.fromkeys(claim.identities, Holder(ref, claim.content)))
        outcome = outcomes.get(position, _STORED)
        if is_replay and outcome.status == Verdict.QUARANTINED:
            refs.append(earlier.ref if earlier else None)  # Its first quarantine record stands.
            continue
        if repeat:
            changed[len(fresh)] = repeat
        deliveries[delivery] = Earlier(ref, outcome)
        fresh.append(position)
        refs.append(ref)
        statuses[str(outcome.status)] += 1
        if is_replay:
            statuses["quarantined"] -= 1
    to_append = batch.select(fresh)
    for position, record in changed.items():
        to_append.replace(position, record, owner.derive)
    return Settled(to_append, statuses, outcomes, refs)


def _is_all_new(batch: Batch, known: Known) -> bool:
    if known.deliveries or known.holders or any(batch.replays):
        return False
    identities = identities_of(batch)
    return len(set(batch.sequences)) == len(batch) and len(set(identities)) == len(identities)


def _as_repeat(record: Record, held: list[Holder], record_at: Callable[[Ref], Record | None], owner: Log) -> Record:
    """Mark a record whose identity is taken as a duplicate or a collision."""
    for holder in held:
        if holder.content == record.content:
            continue
        if not ((earlier := record_at(holder.ref)) and owner.sameness.are_same(earlier, record)):
            record.original = holder.ref
            detail = f"record {holder.ref} has the same identity and other content"
            record.quarantine("collision", detail, owner.dead_letter_subject)
            return record
    record.status, record.original = "duplicate", held[0].ref
    return record
