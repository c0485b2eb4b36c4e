"""Holds: entries of the log that keep records from retention."""

import secrets
import time
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from nats_sinks.common import subjects
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.records.record import Notice, Record
from nats_sinks.store.contract import Store


def may_be_classified(record: Record, classification: str) -> bool:
    return record.reason == "marking_ambiguous" or (record.classification or "").casefold() == classification.casefold()


class Scope(Struct, omit_defaults=True):
    """All that is set must match, for records stored later too. With nothing set, every record is held."""

    subject: str | None = None
    classification: str | None = None
    field: str | None = None
    values: Sequence[str] = ()
    """The value, and what stands for it in records whose body is encrypted."""

    def takes(self, record: Record) -> bool:
        return (
            (self.subject is None or subjects.matches(self.subject, record.subject))
            and (self.classification is None or may_be_classified(record, self.classification))
            and (self.field is None or not set(self.values).isdisjoint(record.values(self.field)))
        )

    def describe(self, *, with_value: bool = True) -> str:
        value = self.values[0] if with_value and self.values else "(redacted)"
        parts = [("subject", self.subject), ("classification", self.classification), (self.field, self.field and value)]
        return ", ".join(f"{name} {text}" for name, text in parts if text) or "every record"


class Hold(Struct):
    id: str
    scope: Scope
    authority: str
    reason: str
    expires_at_ns: int | None
    placed_at_ns: int = 0
    released_at_ns: int | None = None
    released_by: str | None = None

    def state(self, now_ns: int) -> str:
        if self.released_at_ns is not None:
            return "released"
        return "expired" if self.expires_at_ns is not None and self.expires_at_ns <= now_ns else "active"


def all_holds(store: Store) -> list[Hold]:
    holds = {}
    for ref, notice in store.notices("hold"):
        try:
            hold = msgspec.convert(notice.data | {"placed_at_ns": notice.stored_at_ns}, Hold)
        except ValueError:
            raise IntegrityError(f"The hold at {ref} is damaged. `nats-sink verify CONFIG` says more.") from None
        holds[hold.id] = hold
    for _, notice in store.notices("hold_release"):
        if released := holds.get(str(notice.data.get("id"))):
            released.released_at_ns, released.released_by = notice.stored_at_ns, notice.data.get("authority")
    return list(holds.values())


def active_holds(store: Store) -> list[Hold]:
    now_ns = time.time_ns()
    return [hold for hold in all_holds(store) if hold.state(now_ns) == "active"]


def add_hold(store: Store, scope: Scope, authority: str, reason: str, expires_at_ns: int | None) -> str:
    """Once this returns, no erasure touches the scope: each erasure batch reads the holds under the same lock."""
    hold_id = f"hold-{secrets.token_hex(4)}"
    about = {"authority": authority, "reason": reason, "expires_at_ns": expires_at_ns}
    with store.maintenance():
        store.add_notices([Notice.of("hold", id=hold_id, scope=msgspec.to_builtins(scope), **about)])
    return hold_id


def release_hold(store: Store, hold_id: str, authority: str | None, reason: str | None) -> bool:
    """False if it was released already."""
    with store.maintenance():
        if not (hold := next((hold for hold in all_holds(store) if hold.id == hold_id), None)):
            raise CustodyError(f"There is no hold {hold_id}. `nats-sink hold list CONFIG` gives their ids.")
        if hold.released_at_ns is None:
            store.add_notices([Notice.of("hold_release", id=hold_id, authority=authority, reason=reason)])
    return hold.released_at_ns is None
