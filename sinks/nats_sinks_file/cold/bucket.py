"""The objects under one prefix of an S3 bucket. The only code that uses boto3."""

import base64
import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

lazy import boto3
lazy from botocore.config import Config
lazy from botocore.exceptions import BotoCoreError, ClientError
lazy from botocore.parsers import ResponseParserError

from nats_sinks.common.text import printable
from nats_sinks.errors import ConfigError, StoreUnavailable
from nats_sinks_file.options import ColdOptions

_CHUNK_BYTES = 2**20
_GONE = ("404", "412", "NoSuchKey", "NoSuchVersion", "PreconditionFailed", "InvalidRange")
_UNVERSIONED = "null"


class Version(NamedTuple):
    """One version of an object. A lock protects only that: a later one, or a delete marker, still hides it."""

    name: str
    id: str
    etag: str
    """Empty for a delete marker."""
    size: int


class Upload(NamedTuple):
    """A version, with what was said of it when it was put there."""

    version: Version
    sha256: str
    """Empty if something else put it there."""
    revision: int
    """How often the object had been uploaded before."""
    labels: Mapping[str, str]
    locked_until_ns: int
    is_held: bool


class Gone(StoreUnavailable):
    """That version is no longer in the bucket."""


def sha256_of(chunks: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def require_driver() -> None:
    if not find_spec("boto3"):
        raise ConfigError("sink.cold: needs a driver. Run `pip install boto3`, or `pip install '.[s3]'` in a clone.")


class Bucket:
    """It connects at the first call. Faults raise StoreUnavailable."""

    def __init__(self, options: ColdOptions) -> None:
        self.options, self.url = options, options.url
        self._bucket, _, prefix = options.url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""

    @cached_property
    def _client(self) -> Any:
        config = Config(
            connect_timeout=5,
            read_timeout=10,
            retries={"mode": "standard", "total_max_attempts": 3},
            request_checksum_calculation="when_required",  # We give our own.
            response_checksum_validation="when_required",
        )
        return boto3.Session().client("s3", endpoint_url=self.options.endpoint_url, config=config)

    def disconnect(self) -> None:
        """The next call connects again."""
        vars(self).pop("_client", None)

    def place(self, name: str) -> str:
        return f"{self.url}/{name}"

    @contextmanager
    def _faults(self, name: str = "") -> Iterator[None]:
        require_driver()
        try:
            yield
        except (BotoCoreError, ClientError, ResponseParserError) as error:
            if isinstance(error, ClientError) and error.response.get("Error", {}).get("Code") in _GONE:
                raise Gone(f"{self.place(name)} was not found. Check `sink.cold`, and who deletes there.") from None
            cause = printable(str(error), 300).rstrip(".")
            advice = "Check `sink.cold`, the AWS credentials, and the bucket"
            raise StoreUnavailable(f"Cannot use {self.place(name)}: {cause}. {advice}.") from None

    def _at(self, version: Version) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + version.name, "VersionId": version.id}

    # Looking

    def _pages(self, start: str, delimiter: str) -> Iterator[dict[str, Any]]:
        with self._faults(start):
            pages = self._client.get_paginator("list_object_versions")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + start, Delimiter=delimiter):
                if "Name" not in page:  # A web page would pass for an empty bucket.
                    raise StoreUnavailable(f"The answer for {self.url} is not from S3. Check sink.cold.endpoint_url.")
                yield page

    def stems(self) -> list[str]:
        """Return how names begin, up to their first dot."""
        found = (each["Prefix"] for page in self._pages("", ".") for each in page.get("CommonPrefixes", ()))
        return [each.removeprefix(self._prefix)[:-1] for each in found]

    def objects(self, start: str = "") -> dict[str, list[Version]]:
        """Return the versions of each object whose name begins so, the one that a plain read would get first."""
        rows = [
            row
            for page in self._pages(start, "/")
            for kind in ("Versions", "DeleteMarkers")
            for row in page.get(kind, ())
        ]
        found: dict[str, list[Version]] = {}
        for row in sorted(rows, key=lambda row: not row["IsLatest"]):
            name, id = row["Key"].removeprefix(self._prefix), row.get("VersionId") or _UNVERSIONED
            found.setdefault(name, []).append(Version(name, id, row.get("ETag", ""), row.get("Size", 0)))
        return found

    def versions(self, name: str) -> list[Version]:
        return self.objects(name).get(name, [])

    def describe(self, version: Version) -> Upload:
        """Raises Gone."""
        with self._faults(version.name):
            head = self._client.head_object(**self._at(version))
        labels = {key.lower(): value for key, value in head.get("Metadata", {}).items()}
        revision, until = labels.get("revision", ""), head.get("ObjectLockRetainUntilDate")
        is_ours = re.fullmatch(r"[0-9]{1,9}", revision)
        return Upload(
            version,
            sha256=labels.get("sha256", "") if is_ours else "",
            revision=int(revision) if is_ours else -1,
            labels=labels,
            locked_until_ns=int(until.timestamp() * 1e9) if until else 0,
            is_held=head.get("ObjectLockLegalHoldStatus") == "ON",
        )

    def _described(self, versions: Iterable[Version]) -> Iterator[Upload]:
        for version in versions:
            with suppress(Gone):
                if version.etag:
                    yield self.describe(version)

    def uploaded(self, versions: list[Version]) -> Upload | None:
        """Return our last revision among an object's versions; of several with its number, the first."""
        return max(self._described(reversed(versions)), key=lambda upload: upload.revision, default=None)

    def has_object_lock(self) -> bool:
        with self._faults():
            try:
                self._client.get_object_lock_configuration(Bucket=self._bucket)
            except self._client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] != "ObjectLockConfigurationNotFoundError":
                    raise
                return False
        return True

    # Reading

    def chunks(self, version: Version, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Raises Gone. Where there are no versions, the ETag tells that it was overwritten."""
        part = {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
        with self._faults(version.name):
            found = self._client.get_object(**self._at(version), IfMatch=version.etag, **part)
            with closing(found["Body"]) as body:
                yield from body.iter_chunks(_CHUNK_BYTES)

    def fault(self, version: Version, sha256: str, *, read: bool) -> str | None:
        """Say what is wrong with an object that should be this version. `read` also compares all its bytes."""
        versions = self.versions(version.name)
        if version not in versions:
            return "is missing" if not versions else "was replaced, and the version that was uploaded is gone"
        try:
            if read and sha256_of(self.chunks(version)) != sha256:
                return "is damaged"
        except Gone:
            return "is missing"
        if not versions[0].etag:
            return f"is hidden by the delete marker {versions[0].id}"
        return f"was overwritten by the version {versions[0].id}" if versions[0].etag != version.etag else None

    # Writing

    def new_lock_ns(self) -> int:
        """Return until when an object that is uploaded now is locked, or 0."""
        return time.time_ns() + self.options.lock_ns if self.options.lock_ns else 0

    def put(
        self, name: str, file: IO[bytes], sha256: str, earlier: Upload | None, labels: Mapping[str, str] = {}
    ) -> Version:
        """Upload a file, which the server compares with the digest. A later revision takes over the earlier's lock."""
        is_first = earlier is None or not earlier.sha256
        until_ns = self.new_lock_ns() if earlier is None or is_first else earlier.locked_until_ns
        lock = {}
        if until_ns > time.time_ns() + (0 if is_first else 10**9):  # The server refuses a time that has passed.
            lock = {"ObjectLockMode": self.options.lock_mode.upper(), "ObjectLockRetainUntilDate": _date(until_ns)}
        size = file.seek(0, 2)
        file.seek(0)
        with self._faults(name):
            done = self._client.put_object(
                Bucket=self._bucket,
                Key=self._prefix + name,
                Body=file,
                ChecksumSHA256=base64.b64encode(bytes.fromhex(sha256)).decode(),
                Metadata={**labels, "sha256": sha256, "revision": str(earlier.revision + 1 if earlier else 0)},
                **lock,
            )
        version = Version(name, done.get("VersionId") or _UNVERSIONED, done["ETag"], size)
        if lock and not self.describe(version).locked_until_ns:
            advice = "Use a bucket with object lock, and allow s3:GetObjectRetention"
            raise StoreUnavailable(f"{self.place(name)} shows no lock after its upload. {advice}.")
        return version

    def renew_lock(self, upload: Upload) -> None:
        """Lock a version for as long as a new one would be, give or take a hundredth."""
        if (until_ns := self.new_lock_ns()) - upload.locked_until_ns > max(self.options.lock_ns // 100, 10**9):
            retention = {"Mode": self.options.lock_mode.upper(), "RetainUntilDate": _date(until_ns)}
            with self._faults(upload.version.name):
                self._client.put_object_retention(**self._at(upload.version), Retention=retention)

    def locked_among(self, versions: list[Version]) -> list[Upload]:
        """Return those that a lock or a legal hold keeps."""
        return [each for each in self._described(versions) if each.is_held or each.locked_until_ns > time.time_ns()]

    def delete(self, version: Version) -> None:
        """Delete it for good. It overrides no lock, also not in governance mode."""
        with suppress(Gone), self._faults(version.name):
            self._client.delete_object(**self._at(version))


def _date(time_ns: int) -> datetime:
    """Locks are kept to the second."""
    return datetime.fromtimestamp(-(-time_ns // 10**9), UTC)
