"""Writes a package's zip file. What must be kept of each file in it waits on disk, as there can be millions."""

import pickle
from collections.abc import Iterable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Self
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from nats_sinks.audit.package import layout
from nats_sinks.ledger.note import Signer

_CHUNK_BYTES = 2**20
_LEVEL = 1  # Deflate's fastest.


def from_start(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, _CHUNK_BYTES), b"")


class _SpooledEntries:
    """Stands in for ZipFile's list of entries, which it reads only to write the directory at the end."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._count = spool, 0

    def append(self, entry: ZipInfo) -> None:
        pickle.dump(entry, self._spool)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[ZipInfo]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(self._count))


class Archive:
    """A zip file that keeps the digest of each of its files."""

    def __init__(self, output: IO[bytes], spool_directory: Path) -> None:
        self._digests, self._entries = (TemporaryFile(dir=spool_directory) for _ in range(2))  # noqa: SIM115
        self._zip = ZipFile(output, "w", ZIP_DEFLATED, compresslevel=_LEVEL)
        self._zip.filelist = _SpooledEntries(self._entries)  # type: ignore[assignment]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._digests, self._entries:
            self._zip.close()

    def add(self, name: str, content: bytes) -> None:
        self._zip.writestr(name, content)
        self._note(name, sha256(content).hexdigest())

    def add_stream(self, name: str, chunks: Iterable[bytes]) -> str:
        """Add a file of any size, and return its digest."""
        self._note(name, digest := self._write(name, chunks))
        return digest

    def _write(self, name: str, chunks: Iterable[bytes]) -> str:
        digest = sha256()
        with self._zip.open(name, "w", force_zip64=True) as target:
            for chunk in chunks:
                target.write(chunk)
                digest.update(chunk)
        return digest.hexdigest()

    def _note(self, name: str, digest: str) -> None:
        self._digests.write(f"{digest}  {name}\n".encode())
        self._zip.NameToInfo.clear()

    def sign(self, signer: Signer) -> str:
        """Add the list of digests and its signature. Returns the list's own digest, which names the package."""
        digest = self._write(layout.DIGESTS, from_start(self._digests))
        self._zip.writestr(layout.SIGNATURE, signer.sign(layout.statement(digest)))
        return digest
