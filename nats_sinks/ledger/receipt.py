"""A signed statement that a message has a durable record. Bad input raises ValueError, saying what is wrong."""

import re
from collections.abc import Iterable
from hashlib import sha256

import msgspec
from cryptography.exceptions import InvalidSignature

from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.ledger.note import Signer, UnknownKey, Verifier, base64_bytes, base64_text

# No checkpoint starts with this line, so neither kind of signature can stand for the other.
_CONTEXT = b"nats_sinks.receipt.v1\n"
_SIGNED = re.compile(rb'(\{"schema":"nats_sinks\.receipt\.v1",.*),"signature":"([A-Za-z0-9+/]{86}==)"\}', re.DOTALL)


class Receipt(msgspec.Struct, tag_field="schema", tag="nats_sinks.receipt.v1", frozen=True, gc=False):
    message_id: str | None
    subject: str
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    status: str
    reason: str | None
    payload_sha256: str | None
    """None if the body is encrypted or excluded."""
    record: str
    original: str | None
    """For a duplicate or a collision: the record that holds the identity."""
    stored_at_ns: int
    key: str

    def confirms(self, subject: str, message_id: str, body: bytes) -> bool:
        """Say whether this very message was accepted. An encrypted one is known by its subject and id alone."""
        is_same = (self.subject, self.message_id) == (subject, message_id)
        has_body = self.payload_sha256 in (None, sha256(body).hexdigest())
        return is_same and has_body and self.status in ("stored", "duplicate")


def sign_receipt(receipt: Receipt, signer: Signer) -> bytes:
    unsigned = encode(receipt)
    return b'%b,"signature":"%b"}' % (unsigned[:-1], base64_text(signer.signature(_CONTEXT + unsigned)).encode())


def open_receipt(data: bytes, trusted: Iterable[Verifier]) -> Receipt:
    """Return what the receipt says, if a trusted key signed it."""
    if not (parts := _SIGNED.fullmatch(data)):
        raise ValueError("it is not a receipt as it was published")
    unsigned = parts[1] + b"}"
    try:
        receipt = msgspec.json.decode(unsigned, type=Receipt)
    except NOT_JSON:
        raise ValueError("it is malformed") from None
    for verifier in trusted:
        if verifier.label == receipt.key:
            try:
                verifier.key.verify(base64_bytes(parts[2].decode()), _CONTEXT + unsigned)
            except InvalidSignature:
                raise ValueError(f"its signature by {verifier.label} is wrong") from None
            return receipt
    raise UnknownKey("it is not signed by a trusted key")
