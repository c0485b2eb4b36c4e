"""The order of the checks, and the record that results."""

import os
import struct
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from itertools import chain, compress, repeat
from operator import attrgetter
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

_BODY, _SUBJECT, _HEADERS = attrgetter("delivery.body"), attrgetter("subject"), attrgetter("known_headers")
_METADATA, _REJECTION = attrgetter("mission_metadata"), attrgetter("rejection")
_HEX_DIGEST = type(sha256()).hexdigest
_SALTS = struct.Struct("16s" * 1024)


class _Plan(NamedTuple):
    """What applies to one subject."""

    rules: list[PolicyRule]
    verify: SignatureCheck | None
    encryptor: Encryptor | None


def _encode_bodies(records: list[Record], bodies: list[bytes]) -> None:
    """Encode the bodies that are not one line of JSON already."""
    if not need_no_encoding(bodies):
        for record, body in zip(records, bodies, strict=True):
            encoded = encode_body(body, record.payload_sha256 or "")
            record.payload_format, record.payload, record.payload_layout = encoded


def _encrypt(record: Record, delivery: Delivery, encryptor: Encryptor) -> None:
    record.payload_format, record.payload = "encrypted", wrapper("encrypted", encryptor.encrypt(delivery))
    record.payload_sha256, record.encryption_key_id = None, encryptor.key_id


def _digests(envelopes: list[NatsEnvelope]) -> list[str]:
    return list(map(_HEX_DIGEST, map(sha256, map(_BODY, envelopes))))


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
        self._may_exclude = config.pre_sink_policy.enabled and any(
            rule.excludes for rule in config.pre_sink_policy.rules
        )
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
        return self.admit_read(self.normalizer.envelopes(deliveries))

    def excludes(self, envelope: NatsEnvelope) -> bool:
        return self._may_exclude and self._exclusion(envelope) is not None

    def _exclusion(self, envelope: NatsEnvelope) -> Rejection | None:
        rules = None if self._plans is None else self._plans[envelope.subject].rules
        return policy.exclusion(rules, envelope) if rules else None

    def admit_read(self, envelopes: list[NatsEnvelope]) -> list[Record]:
        """Do as `admit_all`, for messages whose headers were read already."""
        if not (self._may_exclude and any(exclusions := list(map(self._exclusion, envelopes)))):
            return self._judge(envelopes)
        judged = iter(self._judge([each for each, why in zip(envelopes, exclusions, strict=True) if not why]))
        return [
            self._excluded(each.delivery, why) if why else next(judged)
            for each, why in zip(envelopes, exclusions, strict=True)
        ]

    def _judge(self, envelopes: list[NatsEnvelope]) -> list[Record]:
        """Take the steps in order, each for the whole group. One that concerns none of it costs next to nothing."""
        digests = _digests(envelopes)
        plans = [] if self._plans is None else list(map(self._plans.__getitem__, map(_SUBJECT, envelopes)))
        encryptors = [plan.encryptor for plan in plans] or [None] * len(envelopes)
        signatures = [
            plan.verify(envelope, digest) if plan.verify and not envelope.rejection else None
            for plan, envelope, digest in zip(plans, envelopes, digests, strict=False)
        ]
        self._read_cloud_events(envelopes, encryptors)  # After the signature, which covers the body already.
        for plan, envelope in zip(plans, envelopes, strict=False):
            if plan.rules:
                policy.check_requirements(plan.rules, envelope, self.profiles.named_by)
        findings = self._check_profiles(envelopes)
        records = self._records(envelopes, digests, encryptors)
        for record, signature in zip(records, signatures, strict=False):
            record.signature = signature
        if self._strategy or any(findings):
            for record, envelope, digest, found, encryptor in zip(
                records, envelopes, digests, findings, encryptors, strict=True
            ):
                self._add_findings(record, envelope, digest, found, self._digest_key if encryptor else None)
        return records

    def _read_cloud_events(self, envelopes: list[NatsEnvelope], encryptors: list[Encryptor | None]) -> None:
        content_types = list(map(dict.get, map(_HEADERS, envelopes), repeat("content_type")))
        if structured := set(filter(is_structured, filter(None, set(content_types)))):
            for envelope, content_type, encryptor in zip(envelopes, content_types, encryptors, strict=True):
                if content_type in structured:
                    read_structured(envelope, partial(blind_value, self._digest_key) if encryptor else None)

    def _check_profiles(self, envelopes: list[NatsEnvelope]) -> list[Findings | None]:
        all_metadata = list(filter(None, map(_METADATA, envelopes)))
        if not any(map(_REJECTION, envelopes)) and self.profiles.have_nothing_to_say(all_metadata):
            return [None] * len(envelopes)
        return list(map(self._check_profile, envelopes))

    def _check_profile(self, envelope: NatsEnvelope) -> Findings | None:
        metadata = envelope.mission_metadata
        findings = self.profiles.check(envelope, metadata) if metadata and not envelope.rejection else None
        if envelope.rejection or "profile_unknown" in envelope.flags or (findings and findings.body_fault):
            # The checks stopped short, but the message must still be found by all that it has.
            findings = findings or Findings(envelope)
            findings.lineage = self._undrawn_lineage(envelope)
        return findings

    def _records(
        self, envelopes: list[NatsEnvelope], digests: list[str], encryptors: list[Encryptor | None]
    ) -> list[Record]:
        records = plain = list(map(self._record, envelopes, digests, strict=True))
        if any(encryptors):
            for record, envelope, encryptor in zip(records, envelopes, encryptors, strict=True):
                if encryptor:
                    _encrypt(record, envelope.delivery, encryptor)
            are_plain = [encryptor is None for encryptor in encryptors]
            plain, envelopes = list(compress(records, are_plain)), list(compress(envelopes, are_plain))
        _encode_bodies(plain, list(map(_BODY, envelopes)))
        return records

    def _undrawn_lineage(self, envelope: NatsEnvelope) -> list[tuple[str, str, bool]]:
        drawn = {*envelope.lineage.items()}
        drawn.update((field, value) for field, values in (envelope.links or {}).items() for value in values)
        found = self._lineage.draw(Contents.of_envelope(envelope, self._config.mission_metadata))
        return [(field, value, in_body) for field, value, in_body in found if (field, value) not in drawn]

    def whole(self, delivery: Delivery) -> Record:
        """Return all of an excluded message, for the DLQ alone, encrypted as it would have been in the store."""
        envelope = self.normalizer.envelope(delivery)
        encryptor = self.keyring.encryptor_for(envelope.subject)
        return self._records([envelope], _digests([envelope]), [encryptor])[0]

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
        record = self._record(envelope, "")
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

    def _record(self, envelope: NatsEnvelope, digest: str) -> Record:
        """Build a message's record. Its body is taken to be plain JSON, until `_records` has looked."""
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
        if envelope.header_text is None:
            record.headers_base64 = delivery.headers
        if not delivery.subject.isascii() and envelope.subject.encode() != delivery.subject:
            record.subject_base64 = delivery.subject
        if rejection := envelope.rejection:
            record.quarantine(rejection.reason, rejection.detail, self._config.dead_letter.active_subject)
        return record
