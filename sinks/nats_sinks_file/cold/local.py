"""Changes what a store's directory has of its cold segments.

    a local copy alone       not uploaded yet, or erased from since
    a stub                   the bucket has it as it is now; a local copy is only for speed
    a purge mark             the bucket may have versions with erased records

Each change is made under `cold.lock`. Only an erasure holds that lock while it uses the bucket.
"""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from nats_sinks.common.durable import PARTIAL_SUFFIX, open_private, replace_file, sync_directory, write_all
from nats_sinks.errors import IntegrityError, StoreUnavailable
from nats_sinks.records.record import Ref
from nats_sinks_file.cold.bucket import Gone
from nats_sinks_file.cold.stub import END_OF, PURGE, STUB, Pin, beside, read_pin, require_bucket_of
from nats_sinks_file.folder import Folder
from nats_sinks_file.index import BLOCK
from nats_sinks_file.locks import Lock
from nats_sinks_file.segment_file import Segment
from nats_sinks_file.segments import LogFiles

_ATTEMPTS = 5


class LocalFiles:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._is_locked = folder, False

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self._is_locked:
            yield
            return
        with closing(Lock(self._folder.path, "cold")) as lock:
            lock.take()
            self._is_locked = True
            try:
                yield
            finally:
                self._is_locked = False

    def write(self, path: Path, chunks: Callable[[], Iterable[bytes]], is_wanted: Callable[[], bool]) -> bool:
        """Write a file without the lock, and give it its name if it is still wanted then."""
        for _ in range(_ATTEMPTS):
            partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
            descriptor, offset = open_private(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL), 0
            try:
                for chunk in chunks():
                    write_all(descriptor, chunk, offset)
                    offset += len(chunk)
                os.fsync(descriptor)
                with self.locked(), suppress(FileNotFoundError):  # Each new writer takes it for a crash's.
                    if not is_wanted():
                        return False
                    partial.replace(path)
                    sync_directory(path.parent)
                    return True
            finally:
                os.close(descriptor)
                partial.unlink(missing_ok=True)
        raise StoreUnavailable(f"Other commands kept {path} from being written. Run it again.")

    def fetch(self, segment: Segment) -> None:
        """Bring back the local copy of a segment that has none."""
        path = segment.compressed_path
        if not _has_copy(path) and (pin := read_pin(path)):
            self.write(path, lambda: self._checked(pin), lambda: read_pin(path) == pin and not _has_copy(path))

    def _checked(self, pin: Pin) -> Iterator[bytes]:
        bucket, digest = require_bucket_of(pin, self._folder.bucket), sha256()
        with suppress(Gone):
            for chunk in bucket.chunks(pin.object):
                digest.update(chunk)
                yield chunk
        if digest.hexdigest() != pin.sha256:
            raise IntegrityError(f"{bucket.place(pin.name)} is damaged or gone. `nats-sink verify CONFIG` says more.")

    def unpin(self, segment: Segment) -> None:
        """Have a segment uploaded again. It must have a local copy."""
        with self.locked():
            sync_directory(self._folder.path)  # Whoever fetched that copy may have died before this.
            beside(segment.path, END_OF).unlink(missing_ok=True)
            sync_directory(self._folder.path)
            beside(segment.path, STUB).unlink(missing_ok=True)
            sync_directory(self._folder.path)

    def supersede(self, segment: Segment, receipt: Ref | None = None) -> None:
        """Say that the local copy is to replace what the bucket has, once that has the receipt."""
        with self.locked():
            self.fetch(segment)
            replace_file(beside(segment.path, PURGE), [str(receipt or "").encode()])
            self.unpin(segment)

    def fetch_around(self, log: str, indexes: Iterable[int]) -> None:
        """Fetch what an erasure of these entries reads: the segments of their blocks."""
        files = LogFiles(self._folder, log)
        for block in sorted({index // BLOCK for index in indexes}):
            for segment in files.within(block * BLOCK, (block + 1) * BLOCK):
                if segment.is_cold:
                    self.fetch(segment)

    @contextmanager
    def erasing(self, log: str, indexes: Iterable[int]) -> Iterator[Callable[[Segment, Ref], None]]:
        """Yield what to call before a segment is replaced. The store may be cold though this config does not say so."""
        names = self._folder.listing().names
        if self._folder.bucket or "cold.lock" in names or any(name.endswith(STUB) for name in names):
            with self.locked():
                self.fetch_around(log, indexes)
                yield self.supersede
        else:
            yield lambda segment, receipt: None


def _has_copy(compressed: Path) -> bool:
    return compressed.with_suffix("").exists() or compressed.exists()
