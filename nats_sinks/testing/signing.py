"""Signs synthetic events as the config's rules demand."""

from collections.abc import Iterator
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from nats_sinks.admission.normalize import Normalizer
from nats_sinks.admission.signatures import HMAC_KEY_SIZES, rules_for, signature_headers
from nats_sinks.config.base import read_text
from nats_sinks.config.model import Config
from nats_sinks.config.protection import SignatureRule, decode_key
from nats_sinks.errors import ConfigError
from nats_sinks.jetstream.messages import as_delivered
from nats_sinks.jetstream.publisher import header_block
from nats_sinks.records.envelope import header_pairs
from nats_sinks.testing.synthetic import Event

_SECTION = "message_authenticity"


def _rule_and_key(config: Config, subject: str, key_file: Path | None) -> tuple[SignatureRule, bytes]:
    if not (rules := rules_for(config.message_authenticity, subject)):
        raise ConfigError(f"{_SECTION}: no rule matches {subject}, so there is no key to sign with. Add one.")
    if key_file is None:
        for rule in rules:
            if rule.algorithm == "hmac-sha256":
                return rule, rule.key(_SECTION, HMAC_KEY_SIZES)
        raise ConfigError(f"{_SECTION}: the config has only the public key. Give the private one with --key-file.")
    key = decode_key(read_text(key_file, "the key file").strip(), f"--key-file {key_file}", range(32, 33))
    public = Ed25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()
    for rule in rules:
        if rule.algorithm == "ed25519" and rule.key(_SECTION) == public:
            return rule, key
    raise ConfigError(f"--key-file {key_file} is the private key of no ed25519 rule for {subject}. Name another file.")


def signed(events: Iterator[Event], config: Config, subject: str, key_file: Path | None) -> Iterator[Event]:
    rule, key = _rule_and_key(config, subject, key_file)
    normalizer = Normalizer(config)

    def sign(event: Event) -> Event:
        envelope = normalizer.envelope(as_delivered(event.message))
        added = signature_headers(envelope, key, rule.algorithm, rule.key_id or "", rule.signed_fields)
        headers = header_block([*header_pairs(event.message.headers), *added])
        return event._replace(message=event.message._replace(headers=headers))

    return map(sign, events)
