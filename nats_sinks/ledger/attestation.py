"""What outsiders add to a checkpoint, as further signature lines: C2SP cosignatures and RFC 3161 timestamps."""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Protocol

from cryptography.exceptions import InvalidSignature

from nats_sinks.ledger.note import Verifier, signature_line, split_note

TIMESTAMP_NAME = "rfc3161"
# A signed note keeps the type 0xff for signatures that it does not define itself.
_TIMESTAMP_ID = sha256(TIMESTAMP_NAME.encode() + b"\n\xffnats_sinks.timestamp.v1").digest()[:4]
_LAST_SECOND = 2**63 // 10**9


class Attester(Protocol):
    """A witness or a timestamp authority, as someone who trusts it knows it."""

    label: str

    def attested_at_ns(self, note: str) -> int | None:
        """Return when it signed the note's checkpoint. None unless the note has a valid signature of it."""


class WitnessKey(Verifier):
    """A witness's public key, for c2sp.org/tlog-cosignature."""

    algorithm = b"\x04"

    def cosignature_in(self, note: str) -> bytes | None:
        """Return the key id, time and signature of the note's first valid cosignature by this key."""
        text, signatures = split_note(note)
        for name, signature in signatures:
            seconds = int.from_bytes(signature[4:12])
            if (name, signature[:4]) == (self.name, self.id) and seconds < _LAST_SECOND:
                with suppress(InvalidSignature):
                    self.key.verify(signature[12:], f"cosignature/v1\ntime {seconds}\n{text}".encode())
                    return signature
        return None

    def attested_at_ns(self, note: str) -> int | None:
        signature = self.cosignature_in(note)
        return int.from_bytes(signature[4:12]) * 10**9 if signature else None


def with_timestamp(note: str, response: bytes) -> str:
    return note + signature_line(TIMESTAMP_NAME, _TIMESTAMP_ID + response)


def timestamps_in(note: str) -> list[bytes]:
    """Return the authorities' responses that the note carries, unchecked."""
    return [data[4:] for name, data in split_note(note)[1] if (name, data[:4]) == (TIMESTAMP_NAME, _TIMESTAMP_ID)]


def attesters_named_in(note: str) -> list[str]:
    """Return the names on the signature lines that follow the log's own, unchecked."""
    return [name for name, _ in split_note(note)[1][1:]]


def merged(notes: Iterable[str]) -> list[str]:
    """Join the notes that are of one checkpoint, so that it has all their signatures."""
    lines: dict[str, list[str]] = {}
    for note in notes:
        text, signatures = split_note(note)
        lines.setdefault(text, []).extend(signature_line(*each) for each in signatures)
    return [f"{text}\n{''.join(dict.fromkeys(each))}" for text, each in lines.items()]
