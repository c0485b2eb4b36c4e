"""Reads one path of a plain record's metadata or body, and builds no object for anything else in it.

A scan for a common value takes a third of the time that it would if it parsed each record and its body.
"""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from msgspec import defstruct
from msgspec.json import Decoder

from nats_sinks.admission.contents import NumberText
from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.records.fieldpath import FieldPath
from nats_sinks.records.record import Record

# Neither `*` nor `a|b`, nor a key that msgspec refuses as the name of a field.
_PLAIN_KEY = re.compile(r'[^*|"\\\x00-\x1f\ud800-\udfff]+')


def as_text(value: object) -> str | None:
    """Spell a JSON string, number or boolean as a user would type it."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, str | int) else None


def scalars(found: list[Any]) -> Iterable[str | None]:
    return (as_text(item) for value in found for item in (value if type(value) is list else [value]))


def _holder(key: str, value_type: Any, *others: tuple[str, Any, None]) -> Any:
    """Return the type of a JSON object of which `key` is read, as `value`."""
    return defstruct("Holder", [("value", value_type, None), *others], rename={"value": key}, gc=False)


class Probe:
    """Whether a record has one of the values at a path. Where it cannot tell, the record must be read in full.

    It cannot for a body that is not stored as JSON, for metadata that may be only in the headers, and where the path
    runs into something that is no object.
    """

    def __init__(self, path: str, wanted: frozenset[str]) -> None:
        root, *steps = path.split(".")
        keys = list(takewhile(_PLAIN_KEY.fullmatch, steps))
        self._wanted, self._in_body, self._depth = wanted, root == "body", len(keys)
        self._rest = FieldPath(".".join(["body", *steps[len(keys) :]])) if keys != steps else None
        part: Any = Any
        for key in reversed(keys):
            part = _holder(key, part) | None
        line = _holder(
            "payload" if self._in_body else "mission_metadata",
            part,
            ("payload_format", Any, None),
            ("reason", Any, None),
        )
        self._decode_part = Decoder(part, float_hook=NumberText).decode
        self._decode_line = Decoder(line, float_hook=NumberText).decode

    def may_match(self, line: bytes) -> bool:
        try:
            record = self._decode_line(line)
        except NOT_JSON:
            return True
        return self._judge(record, record.value) is not False

    def matches(self, record: Record) -> bool | None:
        """None if it cannot tell."""
        try:
            part = self._decode_part(record.payload if self._in_body else record.mission_metadata)
        except NOT_JSON:
            return None
        return self._judge(record, part)

    def _judge(self, record: Any, value: Any) -> bool | None:
        is_plain = record.payload_format == "json" if self._in_body else record.reason is None
        if value is None or not is_plain:
            return None
        for _ in range(self._depth):
            if (value := value.value) is None:
                return False
        if self._rest:
            return not self._wanted.isdisjoint(scalars(self._rest.all({"body": value})))
        if type(value) is str:
            return value in self._wanted
        return not self._wanted.isdisjoint(scalars([value]))
