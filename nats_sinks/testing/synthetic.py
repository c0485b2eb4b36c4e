"""Seeded, clearly synthetic events for any profile that has an example. Only their time header follows the clock."""

import random
import time
from collections.abc import Iterator, Mapping
from copy import deepcopy
from decimal import Decimal
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

from nats_sinks.admission.declaration import Declaration, SeriesPaths
from nats_sinks.admission.findings import as_number
from nats_sinks.common.times import format_time
from nats_sinks.jetstream.messages import json_text
from nats_sinks.jetstream.publisher import Message, header_block
from nats_sinks.records.fieldpath import FieldPath

SUBJECT_ROOT = "mission.synthetic"
FAULTS = ("duplicates", "collisions", "gaps", "stale", "skewed", "malformed")

_TRACKS = 20
_CLOCK_SHIFT_NS = {"stale": -86_400 * 10**9, "skewed": 3600 * 10**9}
_STEP_SECONDS = 10


class Event(NamedTuple):
    message: Message
    fault: str | None
    artifact: tuple[str, bytes] | None
    """The name and content of the object that it is a manifest of."""


def _place(fields: dict[str, Any], path: str | None) -> tuple[Any, str | int] | None:
    """The object or array that holds the path's first value, and its key. None if the example has no such value."""
    if not path or "." not in path:
        return None
    parent, _, last = path.rpartition(".")
    for holder in FieldPath(parent).all(fields):
        if last == "*" and isinstance(holder, list) and holder:
            return holder, 0
        for key in last.split("|"):
            if isinstance(holder, dict) and holder.get(key) is not None:
                return holder, key
    return None


def _put(fields: dict[str, Any], path: str | None, value: object) -> None:
    """A count keeps the example's spelling: a number or a decimal string."""
    if place := _place(fields, path):
        holder, key = place
        holder[key] = str(value) if isinstance(holder[key], str) else value


def _get(fields: dict[str, Any], path: str | None) -> Any:
    return FieldPath(path).first(fields) if path else None


def _advance(fields: dict[str, Any], series: SeriesPaths, number: int, seed: int) -> None:
    """Make the example the next in its series. Each seed is a producer, or a boot, of its own."""
    own = series.boot or series.producer[0]
    name = _get(fields, own)
    _put(fields, own, name + seed if type(name) is int else f"{name}-seed-{seed}")
    if (first := as_number(_get(fields, series.first))) is not None:
        length = int((as_number(_get(fields, series.last)) or first) - first) + 1
        _put(fields, series.first, int(first) + number * length)
        _put(fields, series.last, int(first) + (number + 1) * length - 1)
    if (place := _place(fields, series.time)) and isinstance(place[0], dict):
        step = as_number(_get(fields, series.interval_seconds)) or Decimal(_STEP_SECONDS)
        holder, key = place
        for name, value in holder.items():  # An end time beside it moves too.
            if isinstance(value, str) and ":" in value and (at := as_number(value)) is not None:
                holder[name] = format_time(int((at + number * step) * 10**9))
            elif name == key and isinstance(value, int | float):
                holder[name] = value + (int(number * step) if isinstance(value, int) else number * float(step))


class Synthesizer:
    def __init__(
        self, declared: Declaration, seed: int, size: int = 0, header: str = "Nats-Sinks-Mission-Metadata"
    ) -> None:
        """`size` pads each body to that many bytes."""
        self._declared, self._seed, self._size, self._header = declared, seed, size, header
        self.subject = f"{SUBJECT_ROOT}.{declared.name}"

    def events(self, total: int, faults: Mapping[str, float]) -> Iterator[Event]:
        """`total` messages. Each fault takes its share of them, and at least one if there is room."""
        chance, numbers, number = random.Random(self._seed), count(), 0
        left = {fault: max(1, round(share * total)) for fault, share in faults.items() if share > 0}
        for position in range(total):
            fault = None
            if position and chance.randrange(total - position) < sum(left.values()):
                left[fault := chance.choices(list(left), list(left.values()))[0]] -= 1
            if fault in ("duplicates", "collisions"):
                yield self._event(number, fault)
                continue
            if fault == "gaps":
                next(numbers)
            current = next(numbers)
            number = number if fault == "malformed" else current  # Only a stored event can be repeated.
            yield self._event(current, fault)

    def _event(self, number: int, fault: str | None) -> Event:
        fields, artifact = self._fields(number)
        data = self._body(fields["body"], collides=fault == "collisions")
        _put(fields, self._declared.body_sha256, sha256(data).hexdigest())
        metadata = json_text(fields["metadata"])
        headers = [
            # The stream itself would drop a second Nats-Msg-Id, so a repeat carries its id as CloudEvents does.
            ("ce-id" if fault in ("duplicates", "collisions") else "Nats-Msg-Id", self._name("event", number)),
            ("Nats-Time-Stamp", format_time(time.time_ns() + _CLOCK_SHIFT_NS.get(fault or "", 0))),
            ("Nats-Sinks-Labels", "synthetic"),
            (self._header, metadata[:-1] if fault == "malformed" else metadata),
        ]
        return Event(Message(self.subject.encode(), header_block(headers), data), fault, artifact)

    def _body(self, example: Any, *, collides: bool) -> bytes:
        """Spaces make it differ. They also pad it where a schema may allow no further key."""
        indent = b" " if collides else b""
        if isinstance(example, dict) and self._declared.body is None:
            room = self._size - len(indent) - len(json_text(example | {"padding": ""}).encode())
            example = example | {"padding": "." * room} if room >= 0 else example
        data = (example if isinstance(example, str) else json_text(example)).encode()
        return (indent + data).ljust(self._size)

    def _name(self, noun: str, number: int) -> str:
        return f"synthetic-{self._declared.name}-{noun}-{self._seed}-{number + 1}"

    def _fields(self, number: int) -> tuple[dict[str, Any], tuple[str, bytes] | None]:
        declared = self._declared
        fields: dict[str, Any] = {
            "metadata": deepcopy(declared.example.get("metadata") or {}),
            "body": deepcopy(declared.example.get("body", {"synthetic": True})),
        }
        metadata = fields["metadata"]
        metadata |= {"profile": declared.name, "profile_version": declared.version}
        if "track_id" in metadata:
            metadata["track_id"] = f"TRACK-{9001 + random.Random(f'{self._seed} {number}').randrange(_TRACKS)}"
        if "event_id" in metadata:
            metadata["event_id"] = self._name("event", number)
        if series := declared.series:
            _advance(fields, series, number, self._seed)
        varied = {"message_id", *((series.time, series.first) if series else ())}
        parts = [path for path in declared.identity if _place(fields, path)]
        if parts and varied.isdisjoint(declared.identity):
            path = parts[-1]
            is_text = isinstance(_get(fields, path), str)
            _put(fields, path, self._name("id", number) if is_text else self._seed * 10**9 + number)
        if not (declared.artifact and _get(fields, declared.artifact.digest)):
            return fields, None
        name = self._name("artifact", number)
        _put(fields, declared.artifact.name, name)
        _put(fields, declared.artifact.digest, f"sha256:{sha256(name.encode()).hexdigest()}")
        _put(fields, declared.artifact.size, len(name))
        return fields, (name, name.encode())
