"""Checks a package with nothing but public keys, one file at a time. A fault raises ValueError."""

import zlib
from collections import Counter
from collections.abc import Sequence
from hashlib import file_digest, sha256
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import msgspec

from nats_sinks.audit.bundle import MAX_BUNDLE_BYTES, check_note, parse_bundle, proved_by
from nats_sinks.audit.package import layout
from nats_sinks.audit.package.layout import Manifest, PlainBody
from nats_sinks.audit.search import DAMAGED_CONTENT
from nats_sinks.audit.witnessing.proved import Attested, Outsiders
from nats_sinks.ledger.attestation import Attester
from nats_sinks.ledger.note import Verifier, verify_note
from nats_sinks.records.payload import decode_body
from nats_sinks.records.record import Record

_MAX_SIGNATURE_BYTES = 2**16
_DIGEST_LINE_BYTES = 200
_UNREADABLE = (BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, OSError)

_decode_body = msgspec.json.Decoder(PlainBody).decode


class _SignedFiles:
    """The files of a zip. Making it checks that they are just those that were signed."""

    def __init__(self, archive: ZipFile, packagers: Sequence[Verifier]) -> None:
        self._zip = archive
        self._require_plain_zip()
        if any(entry.filename.endswith(f"/{layout.SIGNATURE}") for entry in archive.infolist()[:1000]):
            raise ValueError(
                "its files are inside a folder. Check the zip as it was made, or zip that folder's content"
            )
        note = self.read(layout.SIGNATURE, _MAX_SIGNATURE_BYTES).decode()
        try:
            self.signed_by = verify_note(note, packagers)
        except ValueError as error:
            raise ValueError(f"the package's signature fails: {error}") from None
        # There is room for the lines of files that were removed, so that those can be named.
        digests = self.read(layout.DIGESTS, 2**24 + _DIGEST_LINE_BYTES * len(archive.infolist()))
        self.digest = sha256(digests).hexdigest()
        if note.rpartition("\n\n")[0] + "\n" != layout.statement(self.digest):
            raise ValueError(f"{layout.DIGESTS} is not the list that was signed")
        self.digests = {line[66:]: line[:64] for line in digests.decode().splitlines()}
        self._require_listed_files()

    def _require_plain_zip(self) -> None:
        entries = self._zip.infolist()
        if self._zip.comment or any(entry.comment for entry in entries):
            raise ValueError("the zip file has a comment, which no signature covers")
        if len({entry.filename for entry in entries}) < len(entries):
            raise ValueError("the zip file has a name twice")
        # zipfile expands the other methods without a limit.
        if any(entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
            raise ValueError("the zip file uses a compression other than deflate")

    def _require_listed_files(self) -> None:
        folders = (layout.PROOFS, layout.DECRYPTED, layout.ARTIFACTS)  # Zipping it anew gives them entries.
        for entry in self._zip.infolist():
            is_folder = entry.filename in folders and not entry.file_size
            if not (
                entry.filename in self.digests or entry.filename in (layout.SIGNATURE, layout.DIGESTS) or is_folder
            ):
                raise ValueError(f"{entry.filename} was added to the package")
        for name, digest in self.digests.items():
            with self._open(name) as file:
                if file_digest(file, "sha256").hexdigest() != digest:
                    raise ValueError(f"{name} was changed")

    def _open(self, name: str) -> Any:
        try:
            return self._zip.open(name)
        except KeyError:
            raise ValueError(f"{name} is missing from the package") from None

    def read(self, name: str, limit: int = MAX_BUNDLE_BYTES) -> bytes:
        with self._open(name) as file:
            if (size := self._zip.getinfo(name).file_size) > limit:
                raise ValueError(f"{name} is larger than {limit} bytes")
            return bytes(file.read(size + 1))  # Without a size, zipfile expands more than the entry claims.


def check_package(
    file: BinaryIO, trusted: Sequence[Verifier], packagers: Sequence[Verifier], required: Sequence[Attester] = ()
) -> dict[str, Any]:
    """Say what it holds, without content. The `trusted` keys sign the logs, and one of the `packagers` the package."""
    try:
        with ZipFile(file) as archive:
            return _check(_SignedFiles(archive, packagers), trusted, Outsiders(required))
    except _UNREADABLE as error:
        raise ValueError(f"it is not a sound zip file: {error}") from None


def _check(files: _SignedFiles, trusted: Sequence[Verifier], outsiders: Outsiders) -> dict[str, Any]:
    if layout.MANIFEST not in files.digests:
        raise ValueError(f"its signature does not cover {layout.MANIFEST}")
    manifest = msgspec.json.decode(files.read(layout.MANIFEST), type=Manifest)
    for note in manifest.checkpoints:
        check_note(note, trusted)
    found = _Found(files, set(manifest.checkpoints), trusted)
    for name in files.digests:
        if name.startswith(layout.PROOFS):
            try:
                outsiders.require_of(found.add_bundle(name))
            except ValueError as error:
                raise ValueError(f"in {name}, {error}") from None
    found.require_as_in(manifest)
    about = {"ok": True, "package": files.digest, "signed_by": files.signed_by.label, "growth": found.growth}
    return about | outsiders.summary() | {name: getattr(manifest, name) for name in manifest.__struct_fields__}


class _Found:
    """What the proofs show. The packager's word counts for none of it."""

    def __init__(self, files: _SignedFiles, notes: set[str], trusted: Sequence[Verifier]) -> None:
        self._files, self._notes, self._trusted = files, notes, trusted
        self._statuses: Counter[str] = Counter()
        self._needed: set[str] = set()
        """The artifacts and the files of decrypted bodies that belong to a proved record."""
        self._encrypted = self._decrypted = 0
        self.growth: list[dict[str, Any]] = []

    def add_bundle(self, name: str) -> Attested:
        proved = proved_by(parse_bundle(self._files.read(name).decode()), self._trusted)
        if not proved.notes <= self._notes:
            raise ValueError("a proof leads to a checkpoint that the manifest does not have")
        if not proved.entries:  # In the others it only leads from attested checkpoints.
            self.growth += proved.growth
        encrypted = {}
        for ref, record in proved.entries.items():
            if not isinstance(record, Record):
                raise ValueError(f"{ref} is no record")
            self._statuses[record.status] += 1
            if record.payload_format == "encrypted":
                encrypted[str(ref)] = record.payload_size
            if record.artifact and record.status != "quarantined":
                self._needed.add(artifact := layout.ARTIFACTS + record.artifact.sha256)
                if self._files.digests.get(artifact) != record.artifact.sha256:
                    raise ValueError(f"the artifact of {ref} is missing or was changed")
        self._encrypted += len(encrypted)
        if (bodies := layout.decrypted_name(name)) in self._files.digests:
            self._add_bodies(bodies, encrypted)
        return proved.attested

    def _add_bodies(self, name: str, sizes: dict[str, int]) -> None:
        """Without the key, only a body's size can be compared with its record."""
        self._needed.add(name)
        for body in map(_decode_body, self._files.read(name).split(b"\n")[:-1]):
            try:
                size = len(decode_body(body.payload_format, body.payload, body.payload_layout))
            except DAMAGED_CONTENT:
                size = -1
            if sizes.pop(body.record, None) != size:
                raise ValueError(f"the decrypted body of {body.record} fits no encrypted record")
            self._decrypted += 1

    def require_as_in(self, manifest: Manifest) -> None:
        for name in self._files.digests:
            if name.startswith((layout.ARTIFACTS, layout.DECRYPTED)) and name not in self._needed:
                raise ValueError(f"{name} belongs to no record of the package")
        artifacts = sum(name.startswith(layout.ARTIFACTS) for name in self._needed)
        found = self._statuses.total(), dict(self._statuses), self._encrypted, self._decrypted, artifacts
        if found != (manifest.records, manifest.statuses, manifest.encrypted, manifest.decrypted, manifest.artifacts):
            raise ValueError("the counts of the manifest are not those of the proved records")
