"""Holds as entries of the log: placing and releasing them, and reading them back."""

import os
import secrets
import time
from base64 import b64decode
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec.structs import replace

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.selection import Selection, lineage_path, without_values
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import IntegrityError
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.digest_key import digest_key_for_writing, is_stores_key, refuse_other_key, require_digest_key
from nats_sinks.store.store import Store

_CONTEXT = b"nats_sinks.hold.v2"
_NONCE_BYTES = 12


class _ScopeV1(msgspec.Struct):
    subject: str | None = None
    classification: str | None = None
    field: str | None = None
    values: list[str] = []

    def selection(self) -> Selection:
        selection = Selection(subjects=(self.subject,) if self.subject else ())
        selection = selection.narrowed("classification", [self.classification] if self.classification else [])
        return selection.narrowed(lineage_path(self.field), self.values[:1]) if self.field else selection


class _About(msgspec.Struct):
    id: str
    authority: str
    reason: str
    placed_at_ns: int
    expires_at_ns: int | None


@dataclass
class Hold:
    id: str
    scope: Selection
    """A path with no values has them encrypted, under a digest key that is not at hand. It then takes any value."""
    authority: str
    reason: str
    placed_at_ns: int
    expires_at_ns: int | None
    data: dict[str, Any]
    """As its notice has it."""
    ref: Ref | None
    """None if only the state directory has it."""
    release: Notice | None = None
    release_ref: Ref | None = None

    @classmethod
    def parse(cls, data: dict[str, Any], ref: Ref | None, digest_key: bytes | None) -> Hold:
        try:
            about = msgspec.convert(data, _About)
            if data.get("version") == 2:
                encrypted = msgspec.convert(data["encrypted"], str | None)
                scope = msgspec.convert(data["scope"], Selection)
                scope = replace(scope, where=scope.where | _decrypted(encrypted, about.id, digest_key))
            else:
                scope = msgspec.convert(data["scope"], _ScopeV1).selection()
        except ValueError, KeyError:
            raise IntegrityError(f"The hold at {ref} is not one that this version can read. Upgrade it.") from None
        return cls(scope=scope, data=data, ref=ref, **msgspec.structs.asdict(about))

    @property
    def is_readable(self) -> bool:
        return all(self.scope.where.values())

    @property
    def is_shared(self) -> bool:
        """Whether it is for every store of the config, and not only the one that it was placed in."""
        return not self.data.get("this_store_only")

    @property
    def released_at_ns(self) -> int | None:
        return self.release.stored_at_ns if self.release else None

    def state(self, now_ns: int) -> str:
        if self.release:
            return "released"
        return "expired" if self.expires_at_ns is not None and self.expires_at_ns <= now_ns else "active"


def _cipher(digest_key: bytes) -> AESGCM:
    return AESGCM(HKDF(SHA256(), 32, None, _CONTEXT).derive(digest_key))


def _decrypted(text: str | None, hold_id: str, digest_key: bytes | None) -> dict[str, tuple[str, ...]]:
    if not (text and digest_key):
        return {}
    data = b64decode(text)
    try:
        plain = _cipher(digest_key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], hold_id.encode())
    except InvalidTag:  # The key was replaced.
        return {}
    return msgspec.json.decode(plain, type=dict[str, tuple[str, ...]])


def _digest_key_for(store: Store, secret_paths: Iterable[str]) -> bytes | None:
    """Return the key under which to hide values that a body may have, if the store encrypts bodies or ever did."""
    if not secret_paths:
        return None
    if key := digest_key_for_writing(store.config):
        require_digest_key(store.log, key)
        return key
    key, reader = ReaderKeys(store.config).digest_key, store.log.reader()
    refuse_other_key(reader, store.state, key)
    # Of several stores, another may have encrypted bodies.
    return key if is_stores_key(reader, key) or store.config.whole.stores else None


def add_hold(
    store: Store, scope: Selection, authority: str, reason: str, expires_at_ns: int | None, *, is_shared: bool = True
) -> Hold:
    """Enter a hold. Once this returns, no erasure touches its scope: each reads the holds under the same lock."""
    hold_id, rules = f"hold-{secrets.token_hex(4)}", ReaderKeys(store.config).rules
    fields = (field for field in scope.lineage_fields if field == "message_id" or rules.may_read_body(field))
    from_body = list(map(lineage_path, fields))
    secret = {path: values for path, values in scope.where.items() if path.startswith("body.") or path in from_body}
    store.require_logs()
    with store.log.maintenance():
        encrypted = None
        if key := _digest_key_for(store, secret):
            nonce, hidden = os.urandom(_NONCE_BYTES), Selection(secret).values()
            encrypted = nonce + _cipher(key).encrypt(nonce, encode(secret), hold_id.encode())
            scope = replace(scope, where=scope.where | dict.fromkeys(secret, ()))
            authority, reason = without_values(authority, hidden), without_values(reason, hidden)
        data = {"version": 2, "id": hold_id, "scope": scope, "encrypted": encrypted, "authority": authority}
        data |= {"reason": reason, "placed_at_ns": time.time_ns(), "expires_at_ns": expires_at_ns}
        if not is_shared:
            data["this_store_only"] = True
        hold = Hold.parse(msgspec.json.decode(encode(data)), None, key)
        enter_hold(store, hold)
        save_copy(store, hold)
    return hold


def share_hold(store: Store, hold: Hold) -> None:
    """Enter a hold that was placed in another store."""
    store.require_logs()
    with store.log.maintenance():
        enter_hold(store, hold)
        save_copy(store, hold)


def enter_hold(store: Store, hold: Hold) -> None:
    """Call it inside `maintenance`. `seen` orders the hold against the receipts of other logs, with no clock."""
    [hold.ref] = store.log.add_notices([Notice.of("hold", **hold.data | {"seen": store.log.reader().sizes})])


def _copy_name(store_id: str, hold_id: str) -> str:
    return f"holds/{store_id}/{hold_id}.json"


def save_copy(store: Store, hold: Hold) -> None:
    """Keep a hold in the state directory too, where a restore of the store does not reach it. A released one goes."""
    name = _copy_name(store.log.store_id(), hold.id)
    if hold.release:
        (store.state.directory / name).unlink(missing_ok=True)
    elif not (store.state.directory / name).exists():
        store.state.save_file(name, encode(hold.data) + b"\n")


def saved_copies(store: Store, store_id: str, digest_key: bytes | None) -> list[Hold]:
    holds = []
    for path in sorted(store.state.directory.glob(_copy_name(store_id, "*"))):
        try:
            holds.append(Hold.parse(msgspec.json.decode(path.read_bytes(), type=dict[str, Any]), None, digest_key))
        except FileNotFoundError:  # It was released just now.
            continue
        except ValueError, IntegrityError:
            raise IntegrityError(f"{path} is damaged. Restore it, or delete it if `hold list` has that hold.") from None
    return holds
