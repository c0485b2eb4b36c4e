"""Which records a command is about."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from nats_sinks.admission.lineage import BUILT_IN_FIELDS, FIXED_FIELDS
from nats_sinks.common.times import format_time
from nats_sinks.records import fieldpath
from nats_sinks.records.record import Record, Tombstone

Clock = Literal["created", "jetstream", "stored"]

STATUSES = ("stored", "duplicate", "quarantined", "erased")
MARKINGS = ("classification", "priority", "label")
_PLAIN_PATHS = (*MARKINGS, "status", "reason")


def created_at_ns(record: Record) -> int:
    """Return the publisher's time, or else JetStream's."""
    return record.jetstream_at_ns if record.created_at_ns is None else record.created_at_ns


def lineage_path(field: str) -> str:
    """Return the path of a lineage field: its name, with a prefix if that alone means a marking or the verdict."""
    return f"lineage.{field}" if field in _PLAIN_PATHS else field


def lineage_field(path: str) -> str | None:
    """Return the lineage field that a path names, if it names one."""
    if path.startswith("lineage."):
        return path.removeprefix("lineage.")
    return None if "." in path or path in _PLAIN_PATHS else path


def checked_field(text: str, lineage_fields: Callable[[], Sequence[str]]) -> str:
    """Do as `checked_path`, but take a name that is also a marking or the verdict for the lineage field."""
    if text.strip() in _PLAIN_PATHS and text.strip() in lineage_fields():
        return lineage_path(text.strip())
    return checked_path(text, lineage_fields)


def checked_path(text: str, lineage_fields: Callable[[], Sequence[str]]) -> str:
    """Return the path as a selection spells it. Raises ValueError, listing the choices."""
    root, dot, rest = text.strip().partition(".")
    if dot and root.lower() in ("metadata", "body"):
        return fieldpath.checked_path(f"{root.lower()}.{rest}")
    if dot and root.lower() == "header" and re.fullmatch(r"[!-9;-~]+", rest):
        return f"header.{rest.lower()}"
    if root.lower() == "record" and rest.lower() in _PLAIN_PATHS:
        return rest.lower()
    if not dot and root in (*BUILT_IN_FIELDS, *FIXED_FIELDS):
        return root
    fields = lineage_fields()
    if dot and root.lower() == "lineage":
        return _checked_lineage_path(rest, fields)
    if not dot and (name := root.lower()) in _PLAIN_PATHS:
        if name in fields:
            raise ValueError(f"{name} is ambiguous: write lineage.{name} for the profile's, or record.{name}")
        if root not in fields:
            return name
    return _checked_lineage_path(text.strip(), fields)


def _checked_lineage_path(name: str, fields: Sequence[str]) -> str:
    for spelling in name, name.lower():
        if spelling in fields:
            return lineage_path(spelling)
    # People type a field as their events spell it: segmentId for segment_id.
    alike = [each for each in fields if fieldpath.loose_key(each) == fieldpath.loose_key(name)]
    if len(alike) == 1:
        return lineage_path(alike[0])
    choices = ", ".join([*map(lineage_path, fields), *_PLAIN_PATHS])
    raise ValueError(f"must be a path such as metadata.a.b, body.a.b or header.Name, or one of {choices}")


class Selection(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """All that is set must match. With nothing set, it takes every record."""

    where: dict[str, tuple[str, ...]] = {}
    """By path, the values of which a record must have one."""
    subjects: tuple[str, ...] = ()
    """Patterns, of which one must match."""
    since_ns: int | None = None
    until_ns: int | None = None
    """Exclusive."""
    clock: Clock = "created"

    @property
    def takes_all(self) -> bool:
        return not self.where and not self.subjects and self.since_ns is None and self.until_ns is None

    @property
    def lineage_fields(self) -> list[str]:
        return [field for path in self.where if (field := lineage_field(path))]

    def narrowed(self, path: str, values: Sequence[str]) -> Selection:
        """Return a selection that also asks for one of these values, or for one that it already has at that path."""
        if not values:
            return self
        where = self.where | {path: tuple(dict.fromkeys([*self.where.get(path, ()), *values]))}
        return Selection(where, self.subjects, self.since_ns, self.until_ns, self.clock)

    def time_of(self, entry: Record | Tombstone) -> int:
        """Return its time by the selection's clock. A tombstone has only JetStream's."""
        if isinstance(entry, Record) and self.clock != "jetstream":
            return entry.stored_at_ns if self.clock == "stored" else created_at_ns(entry)
        return entry.jetstream_at_ns

    def in_window(self, entry: Record | Tombstone) -> bool:
        if self.since_ns is None and self.until_ns is None:
            return True
        at = self.time_of(entry)
        return (self.since_ns is None or self.since_ns <= at) and (self.until_ns is None or at < self.until_ns)

    def values(self) -> list[str]:
        """Return what could name a person or a device: the values of all paths but the markings and the verdict."""
        return [value for path, values in self.where.items() if path not in _PLAIN_PATHS for value in values]

    def paths(self) -> list[str]:
        """Return what it tests, without the values. This much may go into the log."""
        return [*self.where, *(["subject"] if self.subjects else [])]

    def redact(self, text: str) -> str:
        """Take the values and subjects out of text that is to go into the log, since they could name a person."""
        # The tokens after a subject's first tend to be the ids.
        tokens = [token for subject in self.subjects for token in subject.split(".")[1:] if token not in "*>"]
        return without_values(text, [*self.values(), *tokens])

    def describe(self, *, with_values: bool = True) -> str:
        parts = [f"subject {' or '.join(self.subjects)}"] if self.subjects else []
        for path, values in self.where.items():
            is_shown = values and (with_values or path in _PLAIN_PATHS)
            parts.append(f"{path} {' or '.join(values) if is_shown else '(redacted)'}")
        for word, at_ns in ("since", self.since_ns), ("before", self.until_ns):
            if at_ns is not None:
                parts.append(f"{self.clock} {word} {format_time(at_ns, 'seconds')}")
        return ", ".join(parts) or "every record"


def without_values(text: str, values: Sequence[str]) -> str:
    """Redact values from text that is apt to quote them, such as the reason for a hold."""
    for value in sorted(filter(None, map(str.strip, values)), key=len, reverse=True):
        # A short value is redacted only as a word of its own, or it would riddle the text.
        pattern = re.escape(value) if len(value) > 3 else rf"(?<!\w){re.escape(value)}(?!\w)"
        text = re.sub(pattern, "(redacted)", text, flags=re.IGNORECASE)
    return text
