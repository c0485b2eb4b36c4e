"""What holds, rules and selections should do, in plain terms. It imports nothing of the product."""

import json
from dataclasses import dataclass, field

PROFILE = "parcel"
FIELD = "parcel_id"
"""The lineage field that the profile declares, at a path that changes."""


@dataclass
class Sent:
    sequence: int
    subject: str
    metadata: dict | str | None
    """Text is broken JSON."""
    body: dict | bytes
    """Bytes are no JSON."""
    key: str | None
    drawn_then: list[str] = field(default_factory=list)
    """Its values of FIELD under the profile of the day when it was stored."""

    @property
    def names_profile(self):
        return isinstance(self.metadata, dict) and self.metadata.get("profile") == PROFILE

    def at(self, path):
        root, name = path.split(".")
        holder = self.metadata if root == "metadata" else self.body
        value = holder.get(name, []) if isinstance(holder, dict) else []
        return [str(each) for each in (value if isinstance(value, list) else [value])]

    def raw(self, root):
        part = self.metadata if root == "metadata" else self.body
        if isinstance(part, bytes):
            return part.decode(errors="ignore")
        return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)


@dataclass(frozen=True)
class Scope:
    where: dict[str, list[str]]
    subject: str | None = None


def loose(text):
    return text.strip().lower()


@dataclass
class Model:
    records: dict[int, Sent] = field(default_factory=dict)
    holds: dict[str, Scope] = field(default_factory=dict)
    rules: list[tuple[str, str]] = field(default_factory=list)
    """Each is a subject or `>`, and how long to keep."""
    profile_path: str | None = None
    """Where the profile says FIELD is. None while there is no such profile."""
    keys_at_hand: set[str] = field(default_factory=set)

    def store(self, record):
        if record.names_profile and self.profile_path:
            record.drawn_then = record.at(self.profile_path)
        self.records[record.sequence] = record

    def is_locked(self, record):
        return record.key is not None and record.key not in self.keys_at_hand

    def has_expired(self, record):
        keeps = [keep for subject, keep in self.rules if subject in (">", record.subject)]
        return bool(keeps) and all(keep == "0s" for keep in keeps)

    def _values(self, record, path):
        if path == "tenant":
            return record.at("metadata.tenant")
        if path != FIELD:
            return record.at(path)
        if not record.names_profile:
            return []
        return record.at(self.profile_path) if self.profile_path else record.drawn_then

    def matches(self, record, scope):
        """Say whether the record is exactly what was asked for, as one who has every key would."""
        if scope.subject not in (None, record.subject):
            return False
        return all(set(values) & set(self._values(record, path)) for path, values in scope.where.items())

    def may_match_unread(self, record, scope):
        """Without the key, what was drawn from a body when it came stands in for the body."""
        return self.is_locked(record) and bool(set(scope.where.get(FIELD, ())) & set(record.drawn_then))

    def must_hold(self, record, scope):
        if scope.subject not in (None, record.subject):
            return False
        return all(
            any(self._must_hold_value(record, path, loose(value)) for value in values)
            for path, values in scope.where.items()
        )

    def _must_hold_value(self, record, path, value):
        own = self._values(record, path) + (record.drawn_then if path == FIELD else [])
        if value in map(loose, own):
            return True
        if path == FIELD and record.names_profile and self.profile_path is None:
            return value in map(loose, record.at("metadata.parcel") + record.at("body.parcel"))
        place = self.profile_path if path == FIELD and record.names_profile else path
        if place.startswith("body."):
            return self.is_locked(record) or (isinstance(record.body, bytes) and value in loose(record.raw("body")))
        return isinstance(record.metadata, str) and value in loose(record.metadata)

    def could_hold(self, record, scope):
        """The most that a hold may keep: records that have its values anywhere, or that cannot be decrypted."""
        if scope.subject not in (None, record.subject):
            return False
        text = loose(record.raw("metadata") + record.raw("body"))
        return self.is_locked(record) or all(
            any(loose(value) in text for value in values) for values in scope.where.values()
        )
