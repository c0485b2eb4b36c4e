"""A `defaultdict` of bounded size, which keeps the rest in a temporary file."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import Any

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from nats_sinks.common.strictjson import encode
from nats_sinks.errors import CustodyError

_NONCE_BYTES = 12


class OverflowMap[K, V](dict[K, V]):
    """Change a value only until the next lookup. Keys may be a publisher's values, so the file is encrypted."""

    def __init__(self, key_type: Any, new_value: Callable[[], V], limit: int) -> None:
        """Both types must go through JSON unchanged."""
        self._new_value, self._limit = new_value, limit
        self._decode = msgspec.json.Decoder(tuple[key_type, new_value]).decode  # type: ignore[valid-type]
        self._cipher, self._hash = AESGCM(os.urandom(32)), blake2b(key=os.urandom(32), digest_size=16)
        self._file: sqlite3.Connection | None = None

    def __missing__(self, key: K) -> V:
        try:
            if len(self) >= self._limit:
                self._write_out()
            query = "SELECT item FROM items WHERE name = ?"
            row = self._file.execute(query, (self._name(key),)).fetchone() if self._file else None
        except sqlite3.Error as error:
            raise CustodyError(f"Cannot use a temporary file: {error}. Set TMPDIR to a directory with space.") from None
        value = self[key] = self._opened(row[0])[1] if row else self._new_value()
        return value

    def everything(self) -> Iterator[tuple[K, V]]:
        yield from self.items()
        for (sealed,) in self._file.execute("SELECT item FROM items") if self._file else ():
            if (item := self._opened(sealed))[0] not in self:
                yield item

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write_out(self) -> None:
        if not self._file:
            self._file = sqlite3.connect("")  # SQLite unlinks the file as soon as it has opened it.
            self._file.execute("PRAGMA journal_mode = OFF")
            self._file.execute("CREATE TABLE items (name BLOB PRIMARY KEY, item BLOB) WITHOUT ROWID")
        rows = sorted((self._name(item[0]), self._sealed(item)) for item in self.items())
        with self._file:
            self._file.executemany("INSERT OR REPLACE INTO items VALUES (?, ?)", rows)
        self.clear()

    def _name(self, key: K) -> bytes:
        digest = self._hash.copy()
        digest.update(encode(key))
        return digest.digest()

    def _sealed(self, item: tuple[K, V]) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, encode(item), None)

    def _opened(self, sealed: bytes) -> tuple[K, V]:
        item: tuple[K, V] = self._decode(self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None))
        return item
