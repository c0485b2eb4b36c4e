"""Whether two messages with one identity are the same event, though their content digests differ."""

from decimal import Decimal
from hashlib import sha256

import msgspec
from msgspec import Raw

from nats_sinks.admission.encryption import Keyring
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Record, Ref, decode_entry
from nats_sinks.store.storage import Span, Storage

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(order="sorted", decimal_format="number").encode


def _canonical(text: Raw) -> bytes:
    return _encode(_decode(text))


class Sameness:
    """The digest is of the metadata's bytes, which a retry may have in another order or spacing."""

    def __init__(self, config: Config, storage: Storage) -> None:
        self._keyring, self._storage = Keyring(config.encryption), storage

    def stored(self, ref: Ref) -> Record | None:
        entries = map(decode_entry, self._storage.lines(Span(ref.log, ref.index, ref.index + 1)))
        return next((entry for entry in entries if isinstance(entry, Record)), None)

    def are_same(self, one: Record, other: Record) -> bool:
        if self._described(one) != self._described(other):
            return False
        try:
            return self._body_digest(one) == self._body_digest(other)
        except CustodyError:  # Its key is not at hand.
            return False

    @staticmethod
    def _described(record: Record) -> tuple[object, ...]:
        markings = record.priority, record.classification, record.labels_list
        return markings, record.payload_size, _canonical(record.mission_metadata), _canonical(record.security_labels)

    def _body_digest(self, record: Record) -> str:
        return record.payload_sha256 or sha256(self._keyring.plain_delivery(record).body).hexdigest()
