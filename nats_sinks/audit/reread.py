"""Draws again what a profile declares from an encrypted record, whose own copy of that is blinded or absent."""

from nats_sinks.admission.findings import Findings
from nats_sinks.admission.normalize import Normalizer
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.common.strictjson import decode
from nats_sinks.config.model import Config
from nats_sinks.records.record import Record


class Rereader:
    def __init__(self, config: Config, keys: ReaderKeys) -> None:
        self.profiles, self._keys, self._normalizer = keys.rules.profiles, keys, Normalizer(config)

    def findings(self, record: Record) -> Findings | None:
        """None unless the record is encrypted and we were asked to decrypt."""
        if not (self._keys.decrypt and record.payload_format == "encrypted"):
            return None
        envelope = self._normalizer.envelope(self._keys.readable(record).delivery())
        return self.profiles.check(envelope, metadata) if (metadata := decode(record.mission_metadata)) else None
