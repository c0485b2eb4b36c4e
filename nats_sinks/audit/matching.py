"""Whether a record is exactly what a selection asks for. It goes by its own bytes, and the present profiles."""

import re
from collections.abc import Callable
from functools import cache

from nats_sinks.admission.contents import Contents
from nats_sinks.admission.context import ANY_HIDDEN_ID
from nats_sinks.admission.lineage import BUILT_IN_FIELDS, FIXED_FIELDS, ids_in
from nats_sinks.audit.keys import Locked, ReaderKeys
from nats_sinks.audit.probe import Probe, scalars
from nats_sinks.audit.selection import MARKINGS, Selection, lineage_path
from nats_sinks.common import subjects
from nats_sinks.records.fieldpath import FieldPath
from nats_sinks.records.record import Record, Tombstone
from nats_sinks.store.storage import END, Wanted

field_path = cache(FieldPath)

# JSON can spell these only as themselves, or with \u.
_PLAIN_RUN = re.compile(r"[A-Za-z0-9_.:@+-]+")
_MAX_NEEDLES = 8


def plain_values(path: str, record: Record, contents: Contents, keys: ReaderKeys) -> list[str | None]:
    """Return a record's values at a path that leads into neither the metadata nor the body."""
    if path in FIXED_FIELDS:
        return [*record.values(path)]
    if path.startswith("header."):
        return [*contents.header(path.removeprefix("header."))]
    values: list[str | None] = [*record.labels_list] if path == "label" else [getattr(record, path)]
    if path in MARKINGS and record.reason == "marking_ambiguous":
        for text in contents.header(keys.marking_header(path)):
            values += map(str.strip, text.split(";")) if path == "label" else [text]
    return values


def _has_hidden_id(record: Record) -> bool:
    return ANY_HIDDEN_ID in record.values("message_id")[1:]


def lines_with(needles: list[bytes], lines: list[bytes]) -> list[bytes]:
    """Return the lines that have one of the needles."""
    if len(needles) == 1:
        return [line for line in lines if needles[0] in line]
    return [line for line in lines if any(needle in line for needle in needles)] if needles else []


class Matcher:
    def __init__(
        self,
        selection: Selection,
        keys: ReaderKeys,
        is_indexed: Callable[[str, str, int], bool] = lambda field, log, index: False,
    ) -> None:
        """`is_indexed` says whether a record's stored lineage has all that the present profiles draw for a field."""
        self._selection, self._keys, self._is_indexed = selection, keys, is_indexed
        self._wanted = {path: frozenset(values) for path, values in selection.where.items()}
        self._drawn = {lineage_path(field): field for field in selection.lineage_fields if field not in FIXED_FIELDS}
        """By path, the lineage fields that profiles draw."""
        self._spellings = {
            path: frozenset(each for value in self._wanted[path] for each in keys.spellings(value))
            for path in self._drawn
        }
        if "message_id" in self._wanted:  # That of an encrypted CloudEvent is kept as its digest.
            spellings = frozenset(each for value in self._wanted["message_id"] for each in keys.spellings(value))
            self._spellings["message_id"] = spellings
        self._probes = {
            path: Probe(path, wanted)
            for path, wanted in self._wanted.items()
            if path.startswith(("body.", "metadata."))
        }
        self._needles = max(map(_needles_of, selection.where.values()), key=_selectivity, default=[])
        # A value from an encrypted body is in the line as its digest, also once its profile is gone.
        self._digests = [
            each.encode() for path, spellings in self._spellings.items() for each in spellings - self._wanted[path]
        ]
        self._may_read_body = any(
            path == "message_id"
            or path.startswith("body.")
            or (path in self._drawn and keys.rules.may_read_body(self._drawn[path]))
            for path in selection.where
        )

    @property
    def pushed_down(self) -> Wanted:
        selection = self._selection
        in_metadata = (_needles_of(values) for path, values in selection.where.items() if path.startswith("metadata."))
        texts = tuple(needle.decode() for needle in max(in_metadata, key=_selectivity, default=[]))
        since_ns = -END if selection.since_ns is None else max(-END, min(END, selection.since_ns))
        until_ns = END if selection.until_ns is None else max(-END, min(END, selection.until_ns))
        return Wanted(selection.clock, since_ns, until_ns, texts)

    def sift(self, lines: list[bytes]) -> list[bytes]:
        """Drop lines that cannot match, which costs less than parsing them."""
        for probe in self._probes.values():
            lines = list(filter(probe.may_match, lines))
        if not self._needles:
            return lines
        # An escape, a header block in base64, or an encrypted body could hide the value.
        needles = [*self._needles, b"\\u", b'"headers":null']
        if self._may_read_body or len(self._digests) > _MAX_NEEDLES:
            needles.append(b'"payload_format":"encrypted"')
        else:
            needles += self._digests
        if all(needles[0] in line for line in lines):
            return lines
        joined = b"".join(lines)
        return lines_with([needle for needle in needles if needle in joined], lines)

    def takes(self, log: str, entry: Record | Tombstone) -> bool:
        """Raises Locked if the answer depends on a body that cannot be decrypted."""
        selection = self._selection
        if not selection.in_window(entry):
            return False
        if isinstance(entry, Tombstone):
            return not selection.subjects and all(
                path == "status" and entry.status in wanted for path, wanted in self._wanted.items()
            )
        if selection.subjects and not any(subjects.matches(each, entry.subject) for each in selection.subjects):
            return False
        contents, is_locked = None, False
        for path in self._wanted:
            if path in self._probes and (matches := self._probes[path].matches(entry)) is not None:
                if matches:
                    continue
                return False
            contents = contents or self._keys.contents(entry)
            try:
                if not self._has(path, log, entry, contents):
                    return False
            except Locked:
                is_locked = True
        if is_locked:
            raise Locked
        return True

    def _has(self, path: str, log: str, record: Record, contents: Contents) -> bool:
        wanted = self._wanted[path]
        if path in self._drawn:
            return self._has_lineage(path, log, record, contents)
        if path == "message_id":
            if self._keys.digest_key is None and _has_hidden_id(record) and record.message_id not in wanted:
                return not wanted.isdisjoint(scalars(field_path("body.id").all({"body": contents.body})))
            return record.message_id in self._spellings[path]
        if path.startswith("body."):
            return not wanted.isdisjoint(scalars(field_path(path).all({"body": contents.body})))
        if path.startswith("metadata."):
            found = [value for each in contents.metadata for value in field_path(path).all({"metadata": each})]
            return not wanted.isdisjoint(scalars(found))
        return not wanted.isdisjoint(plain_values(path, record, contents, self._keys))

    def _has_lineage(self, path: str, log: str, record: Record, contents: Contents) -> bool:
        field, wanted, rules = self._drawn[path], self._wanted[path], self._keys.rules
        was_indexed = not self._spellings[path].isdisjoint(record.values(field))
        if field in BUILT_IN_FIELDS:
            ids = (pair for metadata in contents.metadata for pair in ids_in(metadata))
            if was_indexed or any(name == field and value in wanted for name, value in ids):
                return True
        is_locked = False
        for source in rules.sources(contents, field):
            try:
                if not wanted.isdisjoint(source.values(contents)):
                    return True
            except Locked:
                is_locked = True
        # What was drawn at the time stands in only where it cannot be drawn again.
        if was_indexed and (is_locked or rules.names_absent_profile(contents)):
            return True
        if is_locked and not self._is_indexed(field, log, record.log_index):
            raise Locked
        return False


def _needles_of(values: tuple[str, ...]) -> list[bytes]:
    """Return texts of which a line with one of these values must have one. Empty if there are none to tell by."""
    needles = [max(_PLAIN_RUN.findall(value), key=len, default="").encode() for value in values]
    return needles if all(needles) and len(needles) <= _MAX_NEEDLES else []


def _selectivity(needles: list[bytes]) -> int:
    return min(map(len, needles), default=0)
