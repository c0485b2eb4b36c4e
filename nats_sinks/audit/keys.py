"""What a reader needs besides the store: the present profiles, and the keys of encrypted records."""

from functools import cached_property, partial

from nats_sinks.admission.contents import Contents
from nats_sinks.admission.encryption import Keyring, blind_value
from nats_sinks.admission.lineage_rules import LineageRules
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError, IntegrityError
from nats_sinks.records.payload import decode_body
from nats_sinks.records.record import Record
from nats_sinks.store.digest_key import read_digest_key


class Locked(Exception):
    """The body is encrypted under a key that is not at hand."""


class ReaderKeys:
    """Loads nothing until a record needs it. `decrypt` is whether bodies may be shown; judging needs no leave."""

    def __init__(self, config: Config, *, decrypt: bool = False) -> None:
        self._config, self.decrypt = config, decrypt
        self._keyring = Keyring(config.encryption)
        self._absent_keys: set[str | None] = set()

    @cached_property
    def digest_key(self) -> bytes | None:
        return read_digest_key(self._config)

    @cached_property
    def rules(self) -> LineageRules:
        return LineageRules(self._config.mission_metadata)

    def readable(self, record: Record) -> Record:
        return self._keyring.decrypted(record) if self.decrypt else record

    def spellings(self, value: str) -> list[str]:
        """Return the value, and what stands for it in the index if it came from an encrypted body."""
        return [value] if self.digest_key is None else [value, blind_value(self.digest_key, value)]

    def contents(self, record: Record) -> Contents:
        """Return the record's own bytes, parsed on demand. Asking for its body may raise Locked."""
        return Contents.of_record(record, self._config.mission_metadata, partial(self._body, record))

    def marking_header(self, marking: str) -> str:
        markings = self._config.message_metadata
        headers = {"classification": markings.classification.header, "priority": markings.priority.header}
        return headers.get(marking, markings.labels.header)

    def _body(self, record: Record) -> bytes:
        if record.payload_format != "encrypted":
            return decode_body(record.payload_format, record.payload, record.payload_layout)
        if record.encryption_key_id in self._absent_keys:
            raise Locked
        try:
            return self._keyring.plain_delivery(record).body
        except ConfigError:
            self._absent_keys.add(record.encryption_key_id)
            raise Locked from None
        except IntegrityError:  # The id names another key now.
            raise Locked from None
