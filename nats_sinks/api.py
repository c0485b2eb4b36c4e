"""The functions of the public API that have no other home. Import them from `nats_sinks`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Literal, get_args

from nats_sinks.admission.normalize import Normalizer
from nats_sinks.admission.routes import Router
from nats_sinks.admission.signatures import signature_headers
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.search import Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.config.load import config_from
from nats_sinks.config.model import Config
from nats_sinks.config.protection import SignedField
from nats_sinks.errors import ConfigError, CustodyError
from nats_sinks.jetstream.messages import as_delivered, make_message
from nats_sinks.ledger.note import Verifier
from nats_sinks.ledger.receipt import Receipt, open_receipt
from nats_sinks.records.envelope import NatsEnvelope
from nats_sinks.records.record import Record, Status
from nats_sinks.store.plugins import open_store
from nats_sinks.store.reader import OnDamage
from nats_sinks.store.several import despite_outages


@cache
def _plain_normalizer() -> Normalizer:
    sink = {"type": "file", "directory": "unused"}
    return Normalizer(config_from({"nats": {"stream": "unused", "consumer": "unused"}, "sink": sink}))


def read_envelope(
    subject: str, body: bytes, headers: Mapping[str, str] | None = None, *, config: Config | None = None
) -> NatsEnvelope:
    """How the daemon would read a message's markings and metadata, with the defaults of `config` if given."""
    normalizer = Normalizer(config) if config else _plain_normalizer()
    return normalizer.envelope(as_delivered(make_message(subject, body, headers or ())))


def check_event(config: Config, subject: str, body: bytes, headers: Mapping[str, str] | None = None) -> Record:
    """The record that a message would get, offline. Only a store can tell a duplicate or a collision."""
    return Router(config).admit(as_delivered(make_message(subject, body, headers or ())))[1]


def sign_message(
    subject: str,
    body: bytes,
    headers: Mapping[str, str] | None = None,
    *,
    key: bytes,
    key_id: str,
    algorithm: Literal["hmac-sha256", "ed25519"] = "hmac-sha256",
    signed_fields: Sequence[str] = get_args(SignedField),
    config: Config | None = None,
) -> dict[str, str]:
    """Return `headers` with the three signature headers added. An Ed25519 `key` is the 32-byte private key.

    `signed_fields` must be those of the daemon's rule. If the daemon fills a signed field from a default,
    pass its `config`, or set that header yourself.
    """
    if unknown := set(signed_fields) - set(get_args(SignedField)):
        raise ValueError(f"these fields cannot be signed: {', '.join(sorted(unknown))}")
    if algorithm not in ("hmac-sha256", "ed25519"):
        raise ValueError("the algorithm must be hmac-sha256 or ed25519")
    envelope = read_envelope(subject, body, headers, config=config)
    if envelope.rejection:
        raise ValueError(f"the message would be quarantined: {envelope.rejection}")
    added = dict(signature_headers(envelope, key, algorithm, key_id, signed_fields))
    replaced = {name.lower() for name in added}  # An earlier signature may be spelt in another case.
    return {name: value for name, value in (headers or {}).items() if name.lower() not in replaced} | added


def verify_receipt(data: bytes, keys: str) -> Receipt:
    """Return what a receipt says, or raise CustodyError. `keys` is the text of signing.pub, or several, a line each."""
    try:
        trusted = [Verifier.parse(line) for line in keys.split() or [""]]
    except ValueError as error:
        raise ConfigError(f"That is no public key: {error}. Give the text of signing.pub.") from None
    try:
        return open_receipt(data, trusted)
    except ValueError as error:
        raise CustodyError(f"The receipt fails: {error}. Keep the message.") from None


def read_records(
    config: Config, *, status: Status | None = None, subject: str | None = None, decrypt: bool = False
) -> Iterator[Record]:
    """Yield the records that are not erased, in log order.

    Damage, or one of several stores that is out of reach, is left out, and raises at the end.
    """
    if status not in (None, *get_args(Status)):
        raise ValueError(f"status must be one of {', '.join(get_args(Status))}")
    keys = ReaderKeys(config, decrypt=decrypt)
    selection = Selection({"status": (status,)} if status else {}, (subject,) if subject else ())
    with open_store(config) as stores, despite_outages(stores) as store, store.reader(OnDamage.SKIP) as reader:
        for _, record in records_of(Search(reader, keys).in_log_order(selection)):
            yield keys.readable(record)
