"""Writes a package, a thousand records at a time."""

import time
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from nats_sinks.audit.actions import who
from nats_sinks.audit.bundle import MAX_BUNDLE_BYTES, Bundle, Prover
from nats_sinks.audit.erased import any_erased_within
from nats_sinks.audit.export import decrypted, in_groups
from nats_sinks.audit.package import layout
from nats_sinks.audit.package.archive import Archive, from_start
from nats_sinks.audit.package.layout import Manifest, PlainBody
from nats_sinks.audit.report.markings import Markings
from nats_sinks.audit.report.page import page
from nats_sinks.audit.search import Row, Search, records_of
from nats_sinks.audit.selection import Selection, created_at_ns
from nats_sinks.audit.spreadsheet import Spreadsheet
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import ConfigError, CustodyError, IntegrityError
from nats_sinks.ledger.note import Signer
from nats_sinks.records.record import NULL, Artifact, Record, Ref
from nats_sinks.store.store import Store

_BUNDLE_RECORDS = 1000
_LISTED = 200


class Packager:
    def __init__(
        self, store: Store, search: Search, selection: Selection, *, authority: str | None, reason: str | None
    ) -> None:
        self._search, self._selection, self.prover = search, selection, Prover(search.reader)
        self._artifact_files = {log: member.artifacts for member in store.members for log in member.storage.logs()}
        self._artifacts: set[bytes] = set()
        self._listed: list[tuple[Ref, int, Record]] = []
        self._markings = Markings(store.config)
        self.counts_by_log: Counter[str] = Counter()
        self.manifest = Manifest(
            made_at_ns=time.time_ns(),
            by=who(),
            authority=authority,
            reason=reason,
            question=selection.describe(),
            selection=selection,
            stores=[member.config.store_name for member in store.members],
            checkpoints=[*self.prover.notes.values(), *self.prover.cosigned.values()],
            erased_in_window=any_erased_within(search.reader, selection),
        )

    def write(self, output: BinaryIO, spool_directory: Path, signer: Signer, earlier_notes: Sequence[str]) -> str:
        """Write the package, and return its digest. The spreadsheet waits in `spool_directory` meanwhile."""
        with Archive(output, spool_directory) as archive, TemporaryFile(dir=spool_directory) as spool:
            sheet = Spreadsheet(spool)
            if earlier_notes:
                archive.add(f"{layout.PROOFS}growth.json", _text_of(self.prover.bundle({}, earlier_notes)))
            rows = (row for row in self._search.select(self._selection) if type(row[2]) is Record)
            for number, group in enumerate(in_groups(rows, _BUNDLE_RECORDS), 1):
                self._add(archive, sheet, f"{layout.PROOFS}{number:06d}.json", group)
            self._require_answer()
            archive.add_stream("records.csv", from_start(spool))
            archive.add("report.html", self._report(signer).encode())
            archive.add("README.txt", files(__package__).joinpath("README.txt").read_bytes())
            archive.add(layout.MANIFEST, msgspec.json.format(encode(self.manifest), indent=2) + b"\n")
            return archive.sign(signer)

    def _require_answer(self) -> None:
        """Sign nothing that is partial, or that rests on damage."""
        self._search.reader.finish()
        self._search.require_complete()
        if not self.manifest.records:
            erased = " Records of that time were erased: `prove --record` proves that."
            raise CustodyError(
                f"No record matches, so there is no package.{erased if self.manifest.erased_in_window else ''}"
            )

    def _add(self, archive: Archive, sheet: Spreadsheet, name: str, rows: list[Row]) -> None:
        lines = {Ref(log, entry.log_index): line for log, line, entry in rows}
        archive.add(name, _text_of(self.prover.bundle(lines)))
        shown = list(decrypted(rows, self._search.keys))
        sheet.write(shown)
        bodies = []
        for (ref, record), (_, plain) in zip(records_of(rows), records_of(shown), strict=True):
            self._count(ref, record)
            if plain is not record:
                body = plain.payload_sha256, plain.payload_format, plain.payload, plain.payload_layout
                bodies.append(encode(PlainBody(str(ref), *body)) + b"\n")
            if record.artifact and record.status != "quarantined":
                self._add_artifact(archive, ref, record.artifact)
        if bodies:
            archive.add(layout.decrypted_name(name), b"".join(bodies))
            self.manifest.decrypted += len(bodies)

    def _count(self, ref: Ref, record: Record) -> None:
        manifest = self.manifest
        manifest.records += 1
        manifest.statuses[record.status] = manifest.statuses.get(record.status, 0) + 1
        manifest.encrypted += record.payload_format == "encrypted"
        self.counts_by_log[ref.log] += 1
        self._markings.add(record.classification)
        if len(self._listed) < _LISTED:
            bare = replace(record, payload=NULL, mission_metadata=NULL, security_labels=NULL, headers=None)
            self._listed.append((ref, created_at_ns(record), bare))

    def _add_artifact(self, archive: Archive, ref: Ref, artifact: Artifact) -> None:
        if bytes.fromhex(artifact.sha256) in self._artifacts:
            return
        if (directory := self._artifact_files[ref.log]) is None:
            raise ConfigError(f"Record {ref} names an artifact, but the config has no section `artifacts`. Add it.")
        try:
            digest = archive.add_stream(layout.ARTIFACTS + artifact.sha256, directory.chunks(artifact.sha256))
        except FileNotFoundError:
            digest = None
        if digest != artifact.sha256:
            fault = "was changed" if digest else "is missing"
            raise IntegrityError(f"The artifact of record {ref} {fault}. Restore {directory.path(artifact.sha256)}.")
        self._artifacts.add(bytes.fromhex(artifact.sha256))
        self.manifest.artifacts += 1

    def _report(self, signer: Signer) -> str:
        return page(
            "package.html",
            manifest=self.manifest,
            listed=self._listed,
            markings=self._markings,
            attested=self.prover.attested,
            signed_by=signer.verifier.label,
        )


def _text_of(bundle: Bundle) -> bytes:
    if len(text := encode(bundle)) > MAX_BUNDLE_BYTES:
        raise CustodyError(f"A record is too large to prove: a bundle takes up to {MAX_BUNDLE_BYTES} bytes.")
    return text
