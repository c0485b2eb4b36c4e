"""What the checks learn about one message, beyond what its envelope says."""

import re
from decimal import Decimal
from typing import Any

from nats_sinks.common.memo import Memo
from nats_sinks.common.strictjson import decode_objects
from nats_sinks.common.times import parse_time
from nats_sinks.records.envelope import NatsEnvelope
from nats_sinks.records.payload import MAX_JSON_BYTES, MAX_JSON_LEVELS
from nats_sinks.records.record import Artifact, Series

_DECIMAL = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")
_BILLION = Decimal(10**9)


class Findings:
    """Made only for messages that need it: the plain path never pays for one."""

    series: Series | None = None
    series_in_body = False
    artifact: Artifact | None = None
    body_fault = ""
    _body: dict[str, Any] | None = None

    def __init__(self, envelope: NatsEnvelope) -> None:
        self.envelope = envelope
        self.lineage: list[tuple[str, str, bool]] = []
        """Field, value, and whether it came from the body."""
        self.identities: list[tuple[list[Any], bool]] = []
        """The parts of each identity, and whether any came from the body."""

    @property
    def body(self) -> dict[str, Any] | None:
        """None unless it is a JSON object that every parser reads alike. `body_fault` then says why."""
        if self._body is None and not self.body_fault:
            try:
                if len(self.envelope.delivery.body) > MAX_JSON_BYTES:
                    raise ValueError(f"is larger than {MAX_JSON_BYTES} bytes")
                (self._body,) = decode_objects([self.envelope.delivery.body], levels=MAX_JSON_LEVELS)
            except ValueError as error:
                self.body_fault = str(error)
        return self._body

    def fields(self, metadata: dict[str, Any] | None, *, with_body: bool, with_time: bool = True) -> dict[str, Any]:
        envelope = self.envelope
        created_ns = envelope.delivery.jetstream_at_ns if envelope.created_at_ns is None else envelope.created_at_ns
        return {
            "metadata": metadata,
            "body": self.body if with_body else None,
            "subject": envelope.subject,
            "message_id": envelope.message_id,
            "created_at": Decimal(created_ns) / _BILLION if with_time else None,
        }


def as_number(value: object) -> Decimal | int | None:
    """A number, a decimal string, or an ISO 8601 time as seconds since the epoch."""
    if type(value) is str:
        return _numbers[value]
    if type(value) is int or type(value) is Decimal:
        return value
    return Decimal(str(value)) if type(value) is float else None


def _number_in(text: str) -> Decimal | int | None:
    if _DECIMAL.fullmatch(text):
        return Decimal(text) if "." in text else int(text)
    try:
        return Decimal(parse_time(text)) / _BILLION
    except ValueError:
        return None


_numbers = Memo(_number_in)  # A rule and a series often read the same field.


def as_id(value: object) -> str | None:
    return str(value) if type(value) in (str, int) else None
