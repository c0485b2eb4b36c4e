"""The order of the checks, and the record that results."""

import os
import struct
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from itertools import chain, compress, repeat
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from nats_sinks.admission import policy
from nats_sinks.admission.contents import Contents
from nats_sinks.admission.context import is_structured, read_structured
from nats_sinks.admission.encryption import Encryptor, Keyring, blind_value
from nats_sinks.admission.findings import Findings
from nats_sinks.admission.identity import content_digest, identity_digest, strategy_for
from nats_sinks.admission.lineage import ARTIFACT_FIELD
from nats_sinks.admission.lineage_rules import LineageRules
from nats_sinks.admission.normalize import Normalizer
from nats_sinks.admission.profiles import Profiles
from nats_sinks.admission.signatures import SignatureCheck, Signatures
from nats_sinks.common import subjects
from nats_sinks.common.memo import Memo
from nats_sinks.config.model import Config
from nats_sinks.config.protection import PolicyRule
from nats_sinks.errors import ConfigError, Rejection
from nats_sinks.records.envelope import Delivery, NatsEnvelope
from nats_sinks.records.payload import encode_body, need_no_encoding, wrapper
from nats_sinks.records.record import NULL, Record

_SALTS = struct.Struct("16s" * 1024)


class _Plan(NamedTuple):
    """What applies to one subject."""

    rules: list[PolicyRule]
    verify: SignatureCheck | None
    encryptor: Encryptor | None


_NO_PLAN = _Plan([], None, None)


def _with_bodies(records: list[Record], deliveries: Sequence[Delivery]) -> list[Record]:
    """Encode the plain bodies that are not one line of JSON already."""
    plain = [record.payload_format == "json" for record in records]
    bodies = [delivery.body for delivery in compress(deliveries, plain)]
    if not need_no_encoding(bodies):
        for record, body in zip(compress(records, plain), bodies, strict=True):
            record.payload_format, record.payload, record.payload_layout = encode_body(
                body, record.payload_sha256 or ""
            )
    return records


class Admission:
    """Turns deliveries into records. Making it checks the config. Not for use by two threads at a time."""

    def __init__(self, config: Config, digest_key: bytes | None = None) -> None:
        """Records that will be stored need the store's `digest_key` if any is encrypted."""
        self._config = config
        self.normalizer = Normalizer(config)
        self.profiles = Profiles(config.mission_metadata)
        self._lineage = LineageRules(config.mission_metadata, self.profiles)
        self._check_required_profiles()
        self._signatures = Signatures(config.message_authenticity)
        self.keyring = Keyring(config.encryption)
        self.keyring.prepare_for_encrypting()
        self._digest_key = digest_key or os.urandom(32)
        self._strategy = strategy_for(config.sink.idempotency)
        planned = config.pre_sink_policy.enabled or config.message_authenticity.enabled or config.encryption.enabled
        self._plans = Memo(self._plan_for) if planned else None
        # One system call for a thousand salts.
        self._salts = chain.from_iterable(map(_SALTS.unpack, map(os.urandom, repeat(_SALTS.size))))

    def _check_required_profiles(self) -> None:
        """Refuse an unknown name, which would quarantine every message for a fault of the config."""
        for rule in self._config.pre_sink_policy.rules if self._config.pre_sink_policy.enabled else []:
            for name in rule.require_profiles if isinstance(rule.require_profiles, list) else []:
                if self.profiles.get(name) is None:
                    advice = "Fix the name, or add its directory to mission_metadata.profile_dirs"
                    raise ConfigError(f"pre_sink_policy: require_profiles has `{name}`, which is no profile. {advice}.")

    def _plan_for(self, subject: str) -> _Plan:
        rules = self._config.pre_sink_policy.rules if self._config.pre_sink_policy.enabled else []
        ours = [rule for rule in rules if subjects.matches(rule.subject, subject)]
        return _Plan(ours, self._signatures.check_for(subject), self.keyring.encryptor_for(subject))

    def admit(self, delivery: Delivery) -> Record:
        """Return a record that is `stored` or `quarantined`. Only a store can find a duplicate or a collision."""
        return self.admit_all([delivery])[0]

    def admit_all(self, deliveries: Sequence[Delivery]) -> list[Record]:
        """Return each message's record. All their bodies are parsed at once, so keep the group small."""
        return _with_bodies(list(map(self._judge, self.normalizer.envelopes(deliveries))), deliveries)

    def admit_read(self, envelopes: Sequence[NatsEnvelope]) -> list[Record]:
        """Do as `admit_all`, for messages whose headers were read already."""
        return _with_bodies(list(map(self._judge, envelopes)), [envelope.delivery for envelope in envelopes])

    def excludes(self, envelope: NatsEnvelope) -> bool:
        return bool(self._plans is not None and policy.exclusion(self._plans[envelope.subject].rules, envelope))

    def _judge(self, envelope: NatsEnvelope) -> Record:
        delivery = envelope.delivery
        rules, verify, encryptor = _NO_PLAN if self._plans is None else self._plans[envelope.subject]
        if rules and (exclusion := policy.exclusion(rules, envelope)):
            return self._excluded(delivery, exclusion)
        digest = sha256(delivery.body).hexdigest()
        verified = verify(envelope, digest) if verify and not envelope.rejection else None
        # After the signature, which covers the body already.
        if (content_type := envelope.known_headers.get("content_type")) and is_structured(content_type):
            read_structured(envelope, partial(blind_value, self._digest_key) if encryptor else None)
        if rules:
            policy.check_requirements(rules, envelope, self.profiles.named_by)
        metadata = envelope.mission_metadata
        findings = self.profiles.check(envelope, metadata) if metadata and not envelope.rejection else None
        if envelope.rejection or "profile_unknown" in envelope.flags or (findings and findings.body_fault):
            # The checks stopped short, but the message must still be found by all that it has.
            findings = findings or Findings(envelope)
            findings.lineage = self._undrawn_lineage(envelope)
        record = self._record(envelope, digest, encryptor)
        record.signature = verified
        if findings or self._strategy:
            self._add_findings(record, envelope, digest, findings, self._digest_key if encryptor else None)
        return record

    def _undrawn_lineage(self, envelope: NatsEnvelope) -> list[tuple[str, str, bool]]:
        drawn = {*envelope.lineage.items()}
        drawn.update((field, value) for field, values in (envelope.links or {}).items() for value in values)
        found = self._lineage.draw(Contents.of_envelope(envelope, self._config.mission_metadata))
        return [(field, value, in_body) for field, value, in_body in found if (field, value) not in drawn]

    def whole(self, delivery: Delivery) -> Record:
        """Return all of an excluded message, for the DLQ alone, encrypted as it would have been in the store."""
        envelope = self.normalizer.envelope(delivery)
        encryptor = self.keyring.encryptor_for(envelope.subject)
        return _with_bodies([self._record(envelope, sha256(delivery.body).hexdigest(), encryptor)], [delivery])[0]

    def _excluded(self, delivery: Delivery, exclusion: Rejection) -> Record:
        """Return a record that says which delivery it was, and nothing of the message."""
        envelope = NatsEnvelope(
            delivery=replace(delivery, subject=b"", headers=b"", body=b""),
            subject="",
            header_text="",
            known_headers={},
            message_id=None,
            priority=None,
            classification=None,
            labels=(),
            labels_text=None,
            security_labels_json=NULL,
            mission_metadata=None,
            mission_metadata_json=NULL,
            created_at_ns=None,
            lineage={},
            rejection=exclusion,
        )
        record = self._record(envelope, "", None)
        record.payload_format, record.payload, record.payload_sha256 = "excluded", NULL, None
        return record

    def _add_findings(
        self, record: Record, envelope: NatsEnvelope, digest: str, findings: Findings | None, key: bytes | None
    ) -> None:
        """Add identities, lineage, series and artifact. With a `key`, nothing from the body is left readable."""
        identities = findings.identities if findings else []
        if self._strategy and (identity := self._strategy(envelope, digest, findings)):
            identities.append(identity)
        if identities and record.status == "stored":
            record.identities = tuple([identity_digest(identity, key) for identity in identities])
            record.content = content_digest(envelope, digest, key)
        if findings is None:
            return
        for field, value, in_body in findings.lineage:
            envelope.link(field, blind_value(key, value) if key and in_body else value)
        if record.status == "stored":
            if key and findings.series_in_body:
                envelope.flag("series_encrypted")
            else:
                record.series = findings.series
            if findings.artifact and (artifacts := self._config.artifacts):
                if any(subjects.matches(pattern, envelope.subject) for pattern in artifacts.subjects):
                    record.artifact = findings.artifact
                    envelope.link(ARTIFACT_FIELD, findings.artifact.sha256)
                else:
                    envelope.flag("artifact_not_kept")
        record.links, record.flags = envelope.links, envelope.flags

    def _record(self, envelope: NatsEnvelope, digest: str, encryptor: Encryptor | None) -> Record:
        """Build a message's record. A plain body is taken to be JSON, until `_with_bodies` has looked."""
        delivery = envelope.delivery
        # In the order of Record's fields. With keywords this call takes 1.6 µs instead of 0.2, a tenth of all ingest.
        record = Record(
            0,  # log_index
            0,  # stored_at_ns
            "stored",
            envelope.subject,
            delivery.stream,
            delivery.stream_sequence,
            delivery.consumer,
            delivery.consumer_sequence,
            envelope.message_id,
            envelope.priority,
            envelope.classification,
            envelope.labels_text,
            envelope.labels,
            envelope.mission_metadata_json,
            envelope.lineage,
            envelope.created_at_ns,
            delivery.jetstream_at_ns,
            delivery.received_at_ns,
            next(self._salts),
            envelope.header_text,
            len(delivery.body),
            digest,
            "json",
            Raw(delivery.body),
            None,  # payload_layout
            envelope.security_labels_json,
            envelope.links,
            envelope.flags,
        )
        if encryptor:
            record.payload_format, record.payload = "encrypted", wrapper("encrypted", encryptor.encrypt(delivery))
            record.payload_sha256, record.encryption_key_id = None, encryptor.key_id
        if envelope.header_text is None:
            record.headers_base64 = delivery.headers
        if not delivery.subject.isascii() and envelope.subject.encode() != delivery.subject:
            record.subject_base64 = delivery.subject
        if rejection := envelope.rejection:
            record.quarantine(rejection.reason, rejection.detail, self._config.dead_letter.active_subject)
        return record
