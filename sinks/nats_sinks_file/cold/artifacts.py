"""Artifacts that are also, or only, in the bucket. Their names are their digests, so they need no stubs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nats_sinks.common.durable import replace_file, sync_directory
from nats_sinks.errors import StoreUnavailable
from nats_sinks.records.record import Artifact
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks_file.cold.bucket import Bucket, Gone, Upload, sha256_of
from nats_sinks_file.cold.stub import PURGE

MARK_PREFIX = "artifact-"


def object_name(sha256: str) -> str:
    return f"artifacts/{sha256}"


class ColdArtifacts(ArtifactFiles):
    def __init__(self, directory: Path, store: Path, bucket: Bucket) -> None:
        super().__init__(directory)
        self._store, self._bucket = store, bucket

    def _uploaded(self, sha256: str) -> Upload | None:
        return self._bucket.uploaded(self._bucket.versions(object_name(sha256)))

    def _mark(self, sha256: str) -> Path:
        return self._store / f"{MARK_PREFIX}{sha256}{PURGE}"

    # Reading

    def chunks(self, sha256: str) -> Iterator[bytes]:
        with suppress(FileNotFoundError):
            return super().chunks(sha256)
        if not (upload := self._uploaded(sha256)):
            raise FileNotFoundError(self.path(sha256))
        return self._cold_chunks(upload)

    def _cold_chunks(self, upload: Upload) -> Iterator[bytes]:
        with suppress(Gone):  # Its reader compares the digest.
            yield from self._bucket.chunks(upload.version)

    def fault(self, artifact: Artifact) -> str | None:
        local = self.local_fault(artifact)
        if (local and self.path(artifact.sha256).exists()) or not (upload := self._uploaded(artifact.sha256)):
            return local
        cold = self._bucket.fault(upload.version, artifact.sha256, read=True)
        return cold and f"in {self._bucket.place(upload.version.name)} {cold}"

    # Writing. One process at a time does this.

    def upload(self, sha256: str, *, is_checked: bool = False) -> None:
        """See that the bucket has an artifact that a record names. One that is gone or changed is left to `verify`."""
        path, mark = self.path(sha256), self._mark(sha256)
        with suppress(FileNotFoundError), self.locked():
            if mark.exists() and path.exists():  # It was erased, and has come again.
                mark.unlink()
                sync_directory(self._store)
        upload = self._uploaded(sha256)
        if upload and upload.sha256 == sha256 and not self._bucket.fault(upload.version, sha256, read=is_checked):
            if not mark.exists():
                self._bucket.renew_lock(upload)
            return
        with suppress(FileNotFoundError), path.open("rb") as file:
            if sha256_of(super().chunks(sha256)) == sha256:
                version = self._bucket.put(object_name(sha256), file, sha256, upload)
                if is_checked and (fault := self._bucket.fault(version, sha256, read=True)):
                    raise StoreUnavailable(f"{self._bucket.place(version.name)} {fault}, just after its upload.")

    def drop(self, sha256: str, stored_at_ns: int) -> None:
        """Delete the local file, unless a later record has claimed it, or another store may read it."""
        path = self.path(sha256)
        if not path.exists() or len(list(self.users.glob("[0-9a-f]" * 24))) > 1:
            return
        self.upload(sha256, is_checked=True)
        if (upload := self._uploaded(sha256)) and self.local_fault(Artifact("", sha256, upload.version.size)) is None:
            with suppress(FileNotFoundError), self.locked():
                if path.stat().st_mtime_ns <= stored_at_ns:
                    path.unlink()

    def _no_longer_named(self, sha256: str) -> None:
        replace_file(self._mark(sha256), [])
