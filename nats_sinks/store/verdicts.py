"""The verdicts that need a store's memory: redelivery, duplicate and collision."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nats_sinks.records.record import DeliveryId, Record, Ref, Tombstone, delivery_id
from nats_sinks.store.contract import Outcome


class Claim(NamedTuple):
    """The stored record that holds an identity."""

    ref: Ref
    content: str | None


def outcome_of(entry: Record | Tombstone, *, redelivered: bool = False) -> Outcome:
    if isinstance(entry, Tombstone):
        return Outcome(entry.status, redelivered=redelivered)
    return Outcome(entry.status, entry.reason, entry.detail, redelivered)


def settle(
    records: Sequence[Record],
    earlier: Mapping[DeliveryId, Outcome],
    claims: Mapping[str, Claim],
    next_ref: Ref,
    dead_letter_subject: str | None,
) -> tuple[list[Record], dict[int, Outcome]]:
    """Return the records to append at `next_ref`, and the outcomes that differ from what came in.

    `earlier` and `claims` are what the store holds for these records; for a replayed delivery, the replay.
    A changed record is a copy, so a batch that was rolled back can be settled afresh.
    """
    earlier, claims = dict(earlier), dict(claims)
    fresh: list[Record] = []
    outcomes: dict[int, Outcome] = {}
    for position, record in enumerate(records):
        key = delivery_id(record)
        if (before := earlier.get(key)) and not (record.replay_of and before.status == "quarantined"):
            outcomes[position] = before._replace(redelivered=True)
            continue
        if record.identities and record.status == "stored":
            if held := [claims[identity] for identity in record.identities if identity in claims]:
                record = _second_of_its_identity(record, held, dead_letter_subject)
                outcomes[position] = outcome_of(record)
            else:
                claim = Claim(Ref(next_ref.log, next_ref.index + len(fresh)), record.content)
                claims.update(dict.fromkeys(record.identities, claim))
        if record.replay_of and record.status == "quarantined":
            continue  # Its first quarantine record stands.
        earlier[key] = outcome_of(record)
        fresh.append(record)
    return fresh, outcomes


def _second_of_its_identity(record: Record, held: list[Claim], dead_letter_subject: str | None) -> Record:
    for claim in held:
        if claim.content != record.content:
            detail = f"record {claim.ref} has the same identity and other content"
            collision = replace(record, original=claim.ref)
            collision.quarantine("collision", detail, dead_letter_subject)
            return collision
    return replace(record, status="duplicate", original=held[0].ref)
