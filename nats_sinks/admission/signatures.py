"""Publishers' signatures: HMAC-SHA256 and Ed25519, over the body's digest and chosen fields."""

import hmac
import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from nats_sinks.common import subjects
from nats_sinks.common.strictjson import decode
from nats_sinks.config.protection import AuthenticityConfig, SignatureRule
from nats_sinks.records.envelope import NatsEnvelope
from nats_sinks.records.record import Verified

Pairs = list[tuple[str, str]]

HMAC_KEY_SIZES = range(16, 4097)

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def statement(
    envelope: NatsEnvelope, digest: str, algorithm: str, key_id: str, fields: Iterable[str]
) -> dict[str, Any]:
    """What is signed. Values are as they stand after defaults."""
    values = {
        field: decode(envelope.security_labels_json) if field == "security_labels" else getattr(envelope, field)
        for field in fields
    }
    return {
        "algorithm": algorithm,
        "key_id": key_id,
        "metadata": values,
        "payload_sha256": digest,
        "schema": "nats_sinks.message_authenticity.v1",
        "version": 1,
    }


def signed_bytes(statement: dict[str, Any]) -> bytes:
    return json.dumps(statement, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def signature_headers(envelope: NatsEnvelope, key: bytes, algorithm: str, key_id: str, fields: Iterable[str]) -> Pairs:
    """Sign a message as a publisher does. An Ed25519 `key` is the private one."""
    data = signed_bytes(statement(envelope, sha256(envelope.delivery.body).hexdigest(), algorithm, key_id, fields))
    is_hmac = algorithm == "hmac-sha256"
    signature = hmac.digest(key, data, "sha256") if is_hmac else Ed25519PrivateKey.from_private_bytes(key).sign(data)
    parts = {"Algorithm": algorithm, "Key-Id": key_id, "Signature": b64encode(signature).decode()}
    return [(f"Nats-Sinks-Authenticity-{name}", value) for name, value in parts.items()]


def rules_for(config: AuthenticityConfig, subject: str) -> list[SignatureRule]:
    return [rule for rule in config.rules if config.enabled and subjects.matches(rule.subject, subject)]


def expected_statement(config: AuthenticityConfig, envelope: NatsEnvelope) -> str | None:
    """Return what the message should have signed: under the rule that it names, or else its subject's first."""
    rules = rules_for(config, envelope.subject)
    named = [rule for rule in rules if rule.key_id == envelope.known_headers.get("signature_key_id")]
    for rule in named or rules:
        digest = sha256(envelope.delivery.body).hexdigest()
        return signed_bytes(statement(envelope, digest, rule.algorithm, rule.key_id or "", rule.signed_fields)).decode()
    return None


class _Key(NamedTuple):
    subject: str
    verified: Verified
    accepts: Callable[[bytes, bytes], bool]


def _key(rule: SignatureRule) -> _Key:
    verified = Verified(rule.algorithm, rule.key_id or "", tuple(dict.fromkeys(rule.signed_fields)))
    if rule.algorithm == "hmac-sha256":
        keyed = hmac.new(rule.key("message_authenticity", HMAC_KEY_SIZES), digestmod="sha256")

        def accepts(signature: bytes, data: bytes) -> bool:
            state = keyed.copy()
            state.update(data)
            return hmac.compare_digest(state.digest(), signature)
    else:
        public = Ed25519PublicKey.from_public_bytes(rule.key("message_authenticity"))

        def accepts(signature: bytes, data: bytes) -> bool:
            try:
                public.verify(signature, data)
            except InvalidSignature:
                return False
            return True

    return _Key(rule.subject, verified, accepts)


SignatureCheck = Callable[[NatsEnvelope, str], Verified | None]
"""Given the body's digest. A fault is noted on the envelope."""


class Signatures:
    def __init__(self, config: AuthenticityConfig) -> None:
        self._keys = [_key(rule) for rule in config.rules] if config.enabled else []
        self._required = config.enabled and config.unmatched_subject_action != "allow"

    def check_for(self, subject: str) -> SignatureCheck | None:
        keys = [key for key in self._keys if subjects.matches(key.subject, subject)]
        return (lambda envelope, digest: _verify(keys, envelope, digest)) if keys or self._required else None


def _verify(keys: list[_Key], envelope: NatsEnvelope, digest: str) -> Verified | None:
    headers = envelope.known_headers
    named = headers.get("signature_algorithm", "").lower(), headers.get("signature_key_id")
    fault = "signature_key_unknown", "no rule for this subject has the key id and algorithm that the message names"
    if not keys:
        fault = "signature_rule_missing", "no message_authenticity rule matches the subject"
    elif not (all(named) and "signature" in headers):
        fault = "signature_missing", "the message lacks one of the three Nats-Sinks-Authenticity headers"
    else:
        for _, verified, accepts in keys:
            if (verified.algorithm, verified.key_id) == named:
                signed = statement(envelope, digest, verified.algorithm, verified.key_id, verified.signed_fields)
                if _is_right(accepts, headers["signature"], signed):
                    return verified
                fault = "signature_invalid", f"the signature does not verify under the key `{verified.key_id}`"
    envelope.reject(*fault)
    return None


def _is_right(accepts: Callable[[bytes, bytes], bool], text: str, signed: dict[str, Any]) -> bool:
    try:
        signature = b64decode(text, validate=True)
    except ValueError:
        return False
    # msgspec is five times as fast, and differs only in how it spells very large and very small floats.
    quick = _encode_sorted(signed)
    return accepts(signature, quick) or ((exact := signed_bytes(signed)) != quick and accepts(signature, exact))
