"""The files of a package. The signature covers the list of digests, and that covers every other file."""

from msgspec import Raw, Struct

from nats_sinks.audit.selection import Selection
from nats_sinks.records.payload import Format, Layout

SCHEMA = "nats_sinks.package.v1"
SIGNATURE, DIGESTS, MANIFEST = "SIGNATURE", "SHA256SUMS", "manifest.json"
PROOFS, DECRYPTED, ARTIFACTS = "proofs/", "decrypted/", "artifacts/"


class Manifest(Struct, tag_field="schema", tag=SCHEMA):
    """What was asked, and what was found."""

    made_at_ns: int
    by: str
    authority: str | None
    reason: str | None
    question: str
    selection: Selection
    stores: list[str]
    checkpoints: list[str]
    """How far each log was searched, and then its last cosigned checkpoint. The proofs lead to these."""
    erased_in_window: bool
    records: int = 0
    statuses: dict[str, int] = {}
    encrypted: int = 0
    decrypted: int = 0
    artifacts: int = 0


class PlainBody(Struct, gc=False):
    """The body of an encrypted record, in the fields that a plain record has."""

    record: str
    payload_sha256: str | None
    payload_format: Format
    payload: Raw
    payload_layout: Layout | None


def statement(digest_of_digests: str) -> str:
    """Return the text that is signed. It has two lines, so it cannot pass for a checkpoint."""
    return f"{SCHEMA}\n{digest_of_digests}\n"


def decrypted_name(proofs_name: str) -> str:
    return f"{DECRYPTED}{proofs_name.removeprefix(PROOFS)}l"
