"""AES-256-GCM for bodies, bound to the delivery. Subjects and headers stay readable.

An encrypted body is: version (1 byte), key salt (16), nonce (12), ciphertext, tag (16). The data key is derived from
the configured key and the salt. Each process draws its own salt and counts its nonces, so none can repeat.
"""

import hmac
import os
from functools import lru_cache
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec.structs import replace

from nats_sinks.common import subjects
from nats_sinks.config.protection import EncryptionConfig
from nats_sinks.errors import IntegrityError
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.payload import encode_body
from nats_sinks.records.record import Record

_VERSION = b"\x01"
_CONTEXT = b"nats_sinks.encrypted.v1"
_SALT_END, _NONCE_END = 17, 29
# Far below what GCM allows one key.
_BYTES_PER_DATA_KEY = 2**35


@lru_cache(maxsize=256)
def _data_key(key: bytes, salt: bytes) -> AESGCM:
    return AESGCM(HKDF(SHA256(), 32, salt, _CONTEXT).derive(key))


def _bound_to(wire: Delivery) -> bytes:
    return b"%b\n%b\n%d\n%d\n%b" % (
        _CONTEXT,
        wire.stream.encode(),
        wire.stream_sequence,
        wire.jetstream_at_ns,
        wire.subject,
    )


def blind(digest_key: bytes, data: bytes) -> str:
    """Stands in for a digest of, or a value from, an encrypted body. Without the key it confirms no guess."""
    return hmac.digest(digest_key, data, "sha256")[:16].hex()


def blind_value(digest_key: bytes, value: str) -> str:
    return "hmac:" + blind(digest_key, b"value\n" + value.encode())


class Encryptor:
    def __init__(self, key_id: str, key: bytes) -> None:
        self.key_id, self._key = key_id, key
        self._budget = 0

    def encrypt(self, delivery: Delivery) -> bytes:
        if self._budget <= 0:
            salt = os.urandom(_SALT_END - 1)
            self._prefix, self._cipher = _VERSION + salt, _data_key(self._key, salt).encrypt
            self._count, self._budget = 0, _BYTES_PER_DATA_KEY
        self._count += 1
        self._budget -= len(delivery.body) + 64
        nonce = self._count.to_bytes(_NONCE_END - _SALT_END)
        return self._prefix + nonce + self._cipher(nonce, delivery.body, _bound_to(delivery))


class Keyring:
    """Reads a key only when it is needed, so a reader needs only the keys of what it reads."""

    def __init__(self, config: EncryptionConfig) -> None:
        self._config = config
        self._keys: dict[str, bytes] = {}
        self._encryptors: dict[str, Encryptor] = {}

    def _key(self, key_id: str) -> bytes:
        if key_id not in self._keys:
            self._keys[key_id] = self._config.key_named(key_id)
        return self._keys[key_id]

    def prepare_for_encrypting(self) -> None:
        for _, key_id in self._config.choices:
            if key_id:
                self._encryptors[key_id] = Encryptor(key_id, self._key(key_id))

    def encryptor_for(self, subject: str) -> Encryptor | None:
        choices = (key_id for pattern, key_id in self._config.choices if subjects.matches(pattern, subject))
        return self._encryptors[key_id] if (key_id := next(choices, None)) else None

    def plain_delivery(self, record: Record) -> Delivery:
        """The message as it was published."""
        wire = record.delivery()
        return self.decrypt(wire, record.encryption_key_id or "") if record.payload_format == "encrypted" else wire

    def decrypt(self, wire: Delivery, key_id: str) -> Delivery:
        encrypted, key = wire.body, self._key(key_id)
        try:
            if not encrypted.startswith(_VERSION):
                raise ValueError
            cipher = _data_key(key, encrypted[1:_SALT_END])
            return replace(
                wire, body=cipher.decrypt(encrypted[_SALT_END:_NONCE_END], encrypted[_NONCE_END:], _bound_to(wire))
            )
        except InvalidTag, ValueError:
            raise IntegrityError(
                f"Cannot decrypt {wire.stream} #{wire.stream_sequence} with the key `{key_id}`. "
                "Either that id now names another key, or the record was changed, which `nats-sink verify` shows."
            ) from None

    def decrypted(self, record: Record) -> Record:
        """A copy with the body as a plain record would have it."""
        if record.payload_format != "encrypted":
            return record
        body = self.plain_delivery(record).body
        digest = sha256(body).hexdigest()
        payload_format, payload, layout = encode_body(body, digest)
        return replace(
            record, payload_sha256=digest, payload_format=payload_format, payload=payload, payload_layout=layout
        )
