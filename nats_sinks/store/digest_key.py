"""The key for digests of encrypted bodies. It outlives key rotation, or duplicates would look like collisions."""

import os
from hashlib import sha256

from nats_sinks.config.base import read_text
from nats_sinks.config.model import Config
from nats_sinks.config.protection import decode_key
from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.note import base64_text
from nats_sinks.records.record import Notice
from nats_sinks.store.reader import Reader
from nats_sinks.store.state import State
lazy from nats_sinks.store.log import Log

_FILE = "digest.key"


def _from_file(config: Config) -> bytes:
    path = config.ledger.state_directory / _FILE
    return decode_key(read_text(path, "the digest key"), str(path))


def read_digest_key(config: Config) -> bytes | None:
    """None if there is none that this user may read: an auditor can do without."""
    readable = os.access(config.ledger.state_directory / _FILE, os.R_OK)
    return config.encryption.digest_key() or (_from_file(config) if readable else None)


def digest_key_for_writing(config: Config) -> bytes | None:
    """None only if nothing is encrypted. Whether it is this store's key is for `require_digest_key` to say."""
    if not config.encryption.enabled:
        return None
    if key := config.encryption.digest_key():
        return key
    State(config.ledger).ensure_file(_FILE, f"{base64_text(os.urandom(32))}\n".encode())
    return _from_file(config)


def fingerprint(key: bytes) -> str:
    return sha256(b"nats_sinks.digest_key.v1\n" + key).hexdigest()[:16]


def is_stores_key(reader: Reader, key: bytes | None) -> bool | None:
    """Say whether the store uses this digest key. None if it has never used one."""
    used = [notice.data.get("fingerprint") for _, notice in reader.notices("digest_key")]
    return (key is not None and used[-1] == fingerprint(key)) if used else None


def refuse_other_key(reader: Reader, state: State, key: bytes | None) -> None:
    if is_stores_key(reader, key) is False:
        raise IntegrityError(
            f"The digest key is not the one that {reader.storage.describe()} uses, so duplicates would not be "
            f"recognized. Restore {state.directory / _FILE}, or set encryption.digest_key_b64. "
            "If it is lost, run `nats-sink recover CONFIG --accept`."
        )


def require_digest_key(log: Log, key: bytes, *, accept: bool = False) -> bool:
    """Enter a first or an accepted key in the log, and refuse any other. Returns whether one was replaced."""
    reader = log.reader()
    if not accept:
        refuse_other_key(reader, log.state, key)
    if not (known := is_stores_key(reader, key)):
        log.add_notices([Notice.of("digest_key", fingerprint=fingerprint(key))])
    return known is False
