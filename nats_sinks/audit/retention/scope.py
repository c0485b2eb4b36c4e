"""Which holds cover a record. Finding is exact, but holding is generous: a near match counts, and so does doubt."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Context, Decimal
from functools import cached_property
from typing import Any

from nats_sinks.admission.contents import Contents
from nats_sinks.admission.context import EVENT_IDS, header_value
from nats_sinks.admission.lineage import BUILT_IN_FIELDS, FIXED_FIELDS
from nats_sinks.audit.keys import Locked, ReaderKeys
from nats_sinks.audit.matching import field_path, plain_values
from nats_sinks.audit.probe import as_text
from nats_sinks.audit.selection import MARKINGS, Selection, lineage_field
from nats_sinks.common import subjects
from nats_sinks.common.memo import Memo
from nats_sinks.common.strictjson import decode_objects
from nats_sinks.records.payload import MAX_JSON_LEVELS
from nats_sinks.records.record import Record

_MALFORMED = ("marking_ambiguous", "mission_metadata_invalid", "profile_invalid")
_UNCLEAR_TIME = frozenset({"created_at_malformed", "created_at_encrypted"})
_DIGEST_PREFIX = "hmac:"
_NUMBER = re.compile(r"[+-]?[0-9]{1,60}(\.[0-9]{0,60})?(e[+-]?[0-9]{1,3})?")
_EXACT = Context(prec=200)
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_INVISIBLE = dict.fromkeys(map(ord, "\0\\\u200b\u200c\u200d\u2060\ufeff"))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_INVISIBLE).strip()


def _loose(text: str) -> str:
    """Spell a value so that letter case, padding and the form of a number make no difference."""
    text = _folded(text)
    return str(Decimal(text).normalize(_EXACT)) if _NUMBER.fullmatch(text) else text


_loose_values = Memo(_loose)


def _leaves(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif (text := as_text(item)) is not None:
            yield text


def _unescaped(escapes: re.Match[str]) -> str:
    return bytes.fromhex(escapes[0].replace("\\u", "")).decode("utf-16-be", "ignore")


class _Reading:
    """What one record has at one path, and whether that is all."""

    def __init__(self, path: str, record: Record, contents: Contents, keys: ReaderKeys) -> None:
        self._record, self._contents, self._keys = record, contents, keys
        self.values: set[str] = set()
        self.is_unclear = False
        """The record cannot be read well enough to tell, so its raw text decides."""
        self.could_be_anything = path == "classification" and record.reason == "marking_ambiguous"
        try:
            self._read(path)
            if self.is_unclear:
                _ = self.text
        except Locked:
            self.could_be_anything = True

    @cached_property
    def text(self) -> str:
        contents = self._contents
        parts = [contents.subject.encode(), contents.header_block, self._record.mission_metadata, contents.body_bytes]
        return _folded(_ESCAPES.sub(_unescaped, b"\n".join(parts).decode(errors="ignore")))

    @property
    def _is_malformed(self) -> bool:
        return self._record.reason in _MALFORMED or self._contents.has_unparsed_metadata

    def _add(self, found: Any) -> None:
        self.values.update(map(_loose_values.__getitem__, _leaves(found)))

    def _read(self, path: str) -> None:
        record, contents = self._record, self._contents
        if path.startswith("body."):
            self._add_from_body(path, None)
        elif path.startswith("metadata."):
            self._add(field_path(path).all_loosely({"metadata": contents.metadata}))
            self.is_unclear = self._is_malformed
        elif (field := lineage_field(path)) and field not in FIXED_FIELDS:
            self._read_lineage(field)
        else:
            values = plain_values(path, record, contents, self._keys)
            self._add(values)
            if path.startswith("header.") or path in MARKINGS:  # These can be lists.
                self._add([re.split("[,;]", value) for value in values if value])
            elif path == "message_id":
                self._add([contents.header("Nats-Msg-Id"), list(map(header_value, contents.header("ce-id")))])
                if contents.is_cloud_event:
                    self._add_from_body("body.id", None)

    def _add_from_body(self, path: str, metadata: Any) -> None:
        self._add(field_path(path).all_loosely(self._contents.fields(metadata, with_body=True)))
        try:
            if self._contents.body is None:
                raise ValueError
            decode_objects([self._contents.body_bytes], levels=MAX_JSON_LEVELS)
        except ValueError:
            self.is_unclear = True

    def _read_lineage(self, field: str) -> None:
        record, contents, rules = self._record, self._contents, self._keys.rules
        self._add(record.values(field))
        if self._has_unexplained_digest(field):
            self._add(contents.body)
        for name in (name for name, filled in EVENT_IDS.items() if filled == field):
            self._add(list(map(header_value, contents.header(f"ce-{name}"))))
        if field == "trace_id" and contents.is_cloud_event:
            self._add([str(each).split("-") for each in field_path("body.traceparent").all({"body": contents.body})])
        for holder in "metadata", "metadata.correlation", "metadata.source":
            if holder == "metadata" or field in BUILT_IN_FIELDS:
                self._add(field_path(f"{holder}.{field}").all_loosely({"metadata": contents.metadata}))
        for source in rules.sources(contents, field):
            if source.path.in_body:
                self._add_from_body(source.path.text, source.metadata)
            else:
                self._add(source.path.all_loosely(contents.fields(source.metadata, with_body=False)))
        self.is_unclear = self.is_unclear or self._is_malformed
        # No schema has vouched for where such a message keeps the field, so it may be anywhere.
        for metadata in contents.metadata:
            if metadata.get("profile") is not None and (record.reason or not rules.profiles.named_by(metadata)):
                self._add([metadata, contents.body])
                self.is_unclear = self.is_unclear or contents.body is None

    def _has_unexplained_digest(self, field: str) -> bool:
        """Say whether an earlier profile drew the field from a place in the encrypted body that today's do not name."""
        if self._record.payload_format != "encrypted":
            return False
        digests = {value for value in self._record.values(field) if value.startswith(_DIGEST_PREFIX)}
        for source in self._keys.rules.sources(self._contents, field) if digests else ():
            for value in source.values(self._contents):
                digests.difference_update(self._keys.spellings(value))
        return bool(digests)


class _Condition:
    def __init__(self, path: str, values: Sequence[str]) -> None:
        self.path = path
        self.values = set(map(_loose, values))
        self._texts = set(filter(None, map(_folded, values)))
        # People write a pattern where an exact subject is expected.
        self.patterns = [text for text in self._texts if path == "subject" and not subjects.is_literal(text)]

    def is_met(self, reading: _Reading, subject: str) -> bool:
        if reading.could_be_anything or not self.values.isdisjoint(reading.values):
            return True
        if any(subjects.matches(pattern, subject) for pattern in self.patterns):
            return True
        return reading.is_unclear and any(text in reading.text for text in self._texts)


class Scopes:
    """Several scopes, arranged so that the time to judge a readable record does not grow with their number."""

    def __init__(self, scopes: Iterable[Selection], keys: ReaderKeys) -> None:
        self._scopes, self._keys = list(scopes), keys
        self._conditions = [
            [_Condition(path, values) for path, values in scope.where.items() if values] for scope in self._scopes
        ]
        self._unkeyed: list[int] = []
        self._by_value: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, conditions in enumerate(self._conditions):
            # Each scope is filed under one condition. Many may share a marking, so another is the better one.
            exact = [each for each in conditions if not each.patterns]
            if key := min(exact, key=lambda each: each.path in (*MARKINGS, "status", "tenant", "region"), default=None):
                for value in key.values:
                    self._by_value[key.path][value].append(number)
            else:
                self._unkeyed.append(number)
        self._unkeyed_for = Memo[str, list[int]](
            lambda subject: [number for number in self._unkeyed if self._takes_subject(number, subject)]
        )

    def covering(self, record: Record) -> Iterator[int]:
        """Yield the position of each scope that covers the record."""
        for number, _ in self.judged(record):
            yield number

    def judged(self, record: Record) -> Iterator[tuple[int, bool]]:
        """Yield the position of each scope that covers the record, and whether the record was too unclear to tell."""
        if not self._scopes:
            return
        contents, subject = self._keys.contents(record), record.subject.casefold()
        readings = Memo[str, _Reading](lambda path: _Reading(path, record, contents, self._keys))
        candidates = set(self._unkeyed_for[subject])
        for path, by_value in self._by_value.items():
            reading = readings[path]
            in_doubt = reading.could_be_anything or reading.is_unclear
            for value in by_value if in_doubt else by_value.keys() & reading.values:
                candidates.update(by_value[value])
        for number in candidates:
            conditions = self._conditions[number]
            if all(each.is_met(readings[each.path], subject) for each in conditions) and self._takes(number, record):
                used = [readings[each.path] for each in conditions]
                yield number, any(each.could_be_anything or each.is_unclear for each in used)

    def _takes_subject(self, number: int, subject: str) -> bool:
        patterns = self._scopes[number].subjects
        return not patterns or any(subjects.matches(pattern.casefold(), subject) for pattern in patterns)

    def _takes(self, number: int, record: Record) -> bool:
        scope = self._scopes[number]
        time_is_unclear = scope.clock == "created" and not _UNCLEAR_TIME.isdisjoint(record.flags)
        return self._takes_subject(number, record.subject.casefold()) and (time_is_unclear or scope.in_window(record))

    def covers(self, *records: Record | None) -> bool:
        return any(True for record in records if record for _ in self.judged(record))
