"""Shapes that exercise our features, most of which the peers lack."""

from base64 import b64encode
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, get_args

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from benchmarks.backlog import SUBJECTS
from benchmarks.shapes import SHAPES, SUBJECT_ROOT, Shape
from nats_sinks import sign_message
from nats_sinks.admission.profiles import Profiles
from nats_sinks.config.metadata import MissionMetadataConfig
from nats_sinks.config.protection import SignedField
from nats_sinks.jetstream.publisher import header_block
from nats_sinks.testing.synthetic import Synthesizer

Algorithm = Literal["hmac-sha256", "ed25519"]

_KEY, _KEY_ID = bytes(range(32)), "synthetic"  # protects nothing
_PROFILES = {each.declared.name: each.declared for each in Profiles(MissionMetadataConfig()).all}


class _Examples(Synthesizer):
    def message(self, number: int) -> tuple[bytes, bytes]:
        _, headers, body = self._event(number, None).message
        return headers, body


@cache
def _examples(profile: str, size: int) -> _Examples:
    headers, _ = _Examples(_PROFILES[profile], seed=0).message(0)
    return _Examples(_PROFILES[profile], seed=0, size=max(0, size - len(headers)))


@dataclass(frozen=True, kw_only=True)
class _Profiled(Shape):
    profile: str

    def message(self, number: int, size: int) -> tuple[bytes, bytes, bytes]:
        return f"{SUBJECT_ROOT}.{self.profile}".encode(), *_examples(self.profile, size).message(number)


@dataclass(frozen=True, kw_only=True)
class _Signed(Shape):
    algorithm: Algorithm

    def message(self, number: int, size: int) -> tuple[bytes, bytes, bytes]:
        """The default message, with the signature on top of `size`."""
        subject, block, body = super().message(number, size)
        headers = dict(line.split(": ", 1) for line in block.decode().splitlines()[1:-1])
        signed = sign_message(subject.decode(), body, headers, key=_KEY, key_id=_KEY_ID, algorithm=self.algorithm)
        return subject, header_block(list(signed.items())), body


def _key(key: bytes) -> dict[str, Any]:
    return {"key_id": _KEY_ID, "key_b64": b64encode(key).decode()}


def _signed(algorithm: Algorithm, verifying_key: bytes) -> Shape:
    rule = {"subject": SUBJECTS, "algorithm": algorithm, "signed_fields": get_args(SignedField), **_key(verifying_key)}
    config = {"message_authenticity": {"rules": [rule]}}
    return _Signed(algorithm=algorithm, config=config, took_effect=lambda record: record.signature)


def _strategy(name: str) -> Shape:
    return Shape(config={"sink": {"idempotency": {"strategy": name}}}, took_effect=lambda record: record.identities)


def _profiled(name: str) -> Shape:
    has_identity = bool(_PROFILES[name].identity)
    return _Profiled(profile=name, took_effect=lambda record: bool(record.identities) == has_identity)


_POLICY = {
    "require_priority": True,
    "require_classification": True,
    "require_profiles": True,
    "required_labels": ["synthetic"],
    "max_payload_bytes": 65_536,
    "allowed_classifications": ["PUBLIC"],
}
_DLQ = {"dead_letter": {"subject": "rejects.bench"}}

ALL_SHAPES = {
    **SHAPES,
    **{f"profile-{name}": _profiled(name) for name in _PROFILES},
    "message-id": _strategy("message_id"),
    "fingerprint": _strategy("fingerprint"),
    "encryption": Shape(config={"encryption": _key(_KEY)}, took_effect=lambda each: each.payload_format == "encrypted"),
    "all-features": Shape(
        config={"sink": {"idempotency": {"strategy": "message_id"}, "compression": "zstd"}, "encryption": _key(_KEY)},
        took_effect=lambda record: record.identities and record.payload_format == "encrypted",
        peer_has_features=True,
    ),
    # Slow enough for a worker to admit every message, so that the daemon does only what cannot be handed over.
    "paced": Shape(config={"nats": {"max_messages_per_second": 15_000}}),
    "hmac": _signed("hmac-sha256", _KEY),
    "ed25519": _signed("ed25519", Ed25519PrivateKey.from_private_bytes(_KEY).public_key().public_bytes_raw()),
    "policy": Shape(config={"pre_sink_policy": {"rules": [_POLICY]}, **_DLQ}),
    # Freshness needs a creation time, which only the spaced shape has: compare it with that row.
    "spaced-metrics": replace(
        SHAPES["spaced"], config={"metrics": {"listen": "127.0.0.1:0", "event_freshness_enabled": True}}
    ),
    "half-rejected-dlq": replace(SHAPES["half-rejected"], config=_DLQ),
}
