"""Which holds cover a record. Finding is exact, but holding is generous: a near match counts, and so does doubt."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Context, Decimal
from functools import cached_property
from typing import Any, get_args

from nats_sinks.admission.contents import Contents
from nats_sinks.admission.context import EVENT_IDS, header_value
from nats_sinks.admission.lineage import BUILT_IN_FIELDS, FIXED_FIELDS
from nats_sinks.audit.keys import Locked, ReaderKeys
from nats_sinks.audit.matching import field_path, plain_values
from nats_sinks.audit.probe import as_text
from nats_sinks.audit.retention.sieves import SubjectSieve, TextSieve, ValueSieve, WindowSieve, as_bits, numbers_in
from nats_sinks.audit.selection import MARKINGS, Clock, Selection, lineage_field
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


def _is_time_unclear(scope: Selection, record: Record) -> bool:
    return scope.clock == "created" and not _UNCLEAR_TIME.isdisjoint(record.flags)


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
        self.texts = set(filter(None, map(_folded, values)))
        # People write a pattern where an exact subject is expected.
        self.patterns = [text for text in self.texts if path == "subject" and not subjects.is_literal(text)]

    def is_met(self, reading: _Reading, subject: str) -> bool:
        if reading.could_be_anything or not self.values.isdisjoint(reading.values):
            return True
        if any(subjects.matches(pattern, subject) for pattern in self.patterns):
            return True
        return reading.is_unclear and any(text in reading.text for text in self.texts)


class _PathSieve:
    """The scopes whose condition on one path a record may meet."""

    def __init__(self) -> None:
        self.all = 0
        self._values, self._texts, self._patterns = ValueSieve(), TextSieve(), SubjectSieve()

    def add(self, condition: _Condition, number: int) -> None:
        self.all |= 1 << number
        for value in condition.values:
            self._values.add(value, number)
        for text in condition.texts:
            self._texts.add(text, number)
        for pattern in condition.patterns:
            self._patterns.add(pattern, number)

    def may_meet(self, reading: _Reading, subject: str) -> int:
        if reading.could_be_anything:
            return self.all
        found = self._values.having(reading.values) | self._patterns.taking(subject)
        return found | self._texts.within(reading.text) if reading.is_unclear else found


class Scopes:
    """Several scopes, arranged so that the time to judge a record grows only with the paths that they test."""

    def __init__(self, scopes: Iterable[Selection], keys: ReaderKeys) -> None:
        self._scopes, self._keys = list(scopes), keys
        self._conditions = [
            [_Condition(path, values) for path, values in scope.where.items() if values] for scope in self._scopes
        ]
        self._paths: defaultdict[str, _PathSieve] = defaultdict(_PathSieve)
        patterns = SubjectSieve()
        for number, scope in enumerate(self._scopes):
            for condition in self._conditions[number]:
                self._paths[condition.path].add(condition, number)
            for pattern in scope.subjects:
                patterns.add(pattern.casefold(), number)
        for_any_subject = as_bits(number for number, scope in enumerate(self._scopes) if not scope.subjects)
        self._for_subject = Memo[str, int](lambda subject: for_any_subject | patterns.taking(subject))
        self._windows = [
            (Selection(clock=clock), sieve) for clock in get_args(Clock) if (sieve := self._window_sieve(clock)).all
        ]

    def _window_sieve(self, clock: Clock) -> WindowSieve:
        windows = {n: (each.since_ns, each.until_ns) for n, each in enumerate(self._scopes) if each.clock == clock}
        return WindowSieve({number: window for number, window in windows.items() if window != (None, None)})

    def covering(self, record: Record) -> Iterator[int]:
        """Yield the position of each scope that covers the record."""
        for number, _ in self.judged(record):
            yield number

    def judged(self, record: Record) -> Iterator[tuple[int, bool]]:
        """Yield the position of each scope that covers the record, and whether the record was too unclear to tell."""
        if not self._scopes:
            return
        subject = record.subject.casefold()
        candidates = self._for_subject[subject]
        for by_clock, windows in self._windows:
            if not _is_time_unclear(by_clock, record):
                candidates &= ~windows.all | windows.open_at(by_clock.time_of(record))
        if not candidates:
            return
        contents = self._keys.contents(record)
        readings = Memo[str, _Reading](lambda path: _Reading(path, record, contents, self._keys))
        for path, sieve in self._paths.items():
            if candidates & sieve.all:
                candidates &= ~sieve.all | sieve.may_meet(readings[path], subject)
        for number in numbers_in(candidates):
            conditions = self._conditions[number]
            if all(each.is_met(readings[each.path], subject) for each in conditions) and self._takes(number, record):
                used = [readings[each.path] for each in conditions]
                yield number, any(each.could_be_anything or each.is_unclear for each in used)

    def _takes(self, number: int, record: Record) -> bool:
        scope, subject = self._scopes[number], record.subject.casefold()
        if scope.subjects and not any(subjects.matches(pattern.casefold(), subject) for pattern in scope.subjects):
            return False
        return _is_time_unclear(scope, record) or scope.in_window(record)

    def covers(self, *records: Record | None) -> bool:
        return any(True for record in records if record for _ in self.judged(record))
