"""The content-addressed directory of artifacts. A file has its name only once it is whole, right and synced."""

import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from nats_sinks.common.durable import PARTIAL_SUFFIX, make_directory, replace_file, sync_directory, write_all
from nats_sinks.errors import StoreUnavailable
from nats_sinks.records.record import Artifact

# How long a manifest may take from claiming its object to being committed.
_CLAIM_NS = 24 * 3600 * 10**9


@dataclass
class Removal:
    """What became of the artifacts that no record names any more."""

    removed: int = 0
    waiting: int = 0
    """Kept for now, since a new manifest has claimed them."""
    shared: int = 0
    """Kept, since another store uses the directory and may name them."""


def _chunks_of(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(2**20), b"")


class ArtifactFiles:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.root = directory / "v1" / "sha256"
        self._condemned = directory / "v1" / "condemned"
        self.users = directory / "v1" / "stores"

    def path(self, sha256: str) -> Path:
        return self.root / sha256[:2] / sha256

    def prepare(self) -> None:
        make_directory(self.root)
        # A download holds a lock on its file, so any that can be locked was cut short.
        for partial in self.root.glob(f"*{PARTIAL_SUFFIX}"):
            with suppress(BlockingIOError, FileNotFoundError), partial.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()

    def register(self, store_id: str) -> None:
        """Say that a store keeps its artifacts here, so that no other deletes them."""
        if not (self.users / store_id).exists():
            make_directory(self.root)
            make_directory(self.users)
            with self.locked():
                replace_file(self.users / store_id, [])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """So that no manifest claims a file between retention's last look at it and its deletion."""
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def claim(self, artifact: Artifact) -> bool:
        """Whether it is here already, and sound. Touching it tells retention that a manifest is on its way."""
        try:
            with self.locked():
                os.utime(path := self.path(artifact.sha256))
        except FileNotFoundError:
            return False
        sync_directory(path.parent)  # Whoever named it may have died before this.
        sync_directory(self.root)
        return self.local_fault(artifact) is None

    def chunks(self, sha256: str) -> Iterator[bytes]:
        """Raises FileNotFoundError at once."""
        return _chunks_of(self.path(sha256).open("rb"))

    def fault(self, artifact: Artifact) -> str | None:
        """Read every copy of it, and say what is wrong."""
        return self.local_fault(artifact)

    def local_fault(self, artifact: Artifact) -> str | None:
        """Read the whole file, and say what is wrong with it."""
        try:
            with self.path(artifact.sha256).open("rb") as file:
                digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        except FileNotFoundError:
            return "is missing"
        return None if digest == artifact.sha256 and artifact.size in (None, size) else "was changed"

    def condemn(self, sha256: str, stored_at_ns: int) -> None:
        """Before a record that names it is erased, so that a crash cannot leave the file unnoticed."""
        make_directory(self._condemned)
        replace_file(self._condemned / f"{sha256}.{stored_at_ns}", [])

    def remove_condemned(self, store_id: str, is_named: Callable[[str], bool]) -> Removal:
        """Delete those that no record names any more."""
        self.register(store_id)
        is_shared = any(path.name != store_id for path in self.users.glob("[0-9a-f]" * len(store_id)))
        marks: dict[str, list[Path]] = {}
        for mark in sorted(self._condemned.glob(f"{'[0-9a-f]' * 64}.*[0-9]")):
            marks.setdefault(mark.stem, []).append(mark)
        result = Removal()
        for sha256, its_marks in marks.items():
            path = self.path(sha256)
            is_wanted = is_named(sha256)
            if not is_wanted and path.exists():
                if is_shared:
                    result.shared += 1
                    continue
                stored_at_ns = max(int(mark.suffix[1:]) for mark in its_marks)
                with self.locked():
                    if max(stored_at_ns, time.time_ns() - _CLAIM_NS) < path.stat().st_mtime_ns:
                        result.waiting += 1
                        continue  # Its marks stay, for the next run.
                    path.unlink()
                result.removed += 1
            if path.parent.exists():
                sync_directory(path.parent)  # Also if an earlier run deleted the file, and died before this.
            if not is_wanted:
                self._no_longer_named(sha256)
            for mark in its_marks:
                mark.unlink()
        return result

    def _no_longer_named(self, sha256: str) -> None:
        """See to any other copy of an artifact whose file is gone."""


class Download:
    """A file being written. Unless `keep` succeeds, it is gone at the end of the `with` block."""

    def __init__(self, files: ArtifactFiles) -> None:
        if not files.root.is_dir():
            raise StoreUnavailable(f"The artifact directory {files.directory} is gone. Mount it or move it back.")
        self._files, self._hash, self.size = files, hashlib.sha256(), 0
        self._descriptor, name = tempfile.mkstemp(PARTIAL_SUFFIX, dir=files.root)
        self._path = Path(name)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)
        self._path.unlink(missing_ok=True)

    def write(self, chunks: list[bytes]) -> None:
        for chunk in chunks:
            write_all(self._descriptor, chunk, self.size)
            self._hash.update(chunk)
            self.size += len(chunk)

    def keep(self, sha256: str) -> bool:
        """False if the content has another digest."""
        if self._hash.hexdigest() != sha256:
            return False
        target = self._files.path(sha256)
        os.fsync(self._descriptor)
        target.parent.mkdir(0o700, exist_ok=True)
        with self._files.locked():
            os.utime(self._path)  # This is a claim too.
            self._path.replace(target)
        sync_directory(target.parent)
        sync_directory(self._files.root)
        return True
