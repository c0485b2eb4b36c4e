"""RFC 3161 timestamps on the text of a checkpoint. Bad input raises ValueError.

Import it only where it is used: it loads a large library.
"""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from cryptography import x509
from rfc3161_client import (
    HashAlgorithm,
    TimestampRequestBuilder,
    VerificationError,
    VerifierBuilder,
    decode_timestamp_response,
)

from nats_sinks.ledger.attestation import timestamps_in, with_timestamp
from nats_sinks.ledger.note import split_note

_GRANTED = 0
_PATH_TO_CERTIFICATES = b"\x30\x30\xa0\x30\xa0"  # The tags of the response, token, content, signed data and list.
_UNSOUND = (ValueError, VerificationError, x509.InvalidVersion, x509.DuplicateExtension)


def _members(der: bytes, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield where each DER value of a span starts, where its content does, and where it ends."""
    while start + 2 <= stop:
        content, size = start + 2, der[start + 1]
        if size & 0x80:
            content += size & 0x7F
            size = int.from_bytes(der[start + 2 : content])
        yield start, content, min(stop, content + size)
        start = content + size


def _decode(answer: bytes) -> Any:
    """OpenSSL lists a chain of certificates out of DER's order, which the library refuses. No signature covers it."""
    start, stop = 0, len(answer)
    for tag in _PATH_TO_CERTIFICATES:
        found = [(content, end) for at, content, end in _members(answer, start, stop) if answer[at] == tag]
        if not found:
            return decode_timestamp_response(answer)
        start, stop = found[-1]
    in_order = b"".join(sorted(answer[at:end] for at, _, end in _members(answer, start, stop)))
    return decode_timestamp_response(answer[:start] + in_order + answer[stop:])


class TimestampRequest:
    def __init__(self, note: str) -> None:
        self._note, self._text = note, split_note(note)[0].encode()
        self._request = TimestampRequestBuilder().data(self._text).hash_algorithm(HashAlgorithm.SHA256).build()
        self.body: bytes = self._request.as_bytes()

    def stamped_note(self, answer: bytes) -> str:
        """Return the note with the authority's answer. Whether that is to be trusted is for its reader to check."""
        try:
            response = _decode(answer)
            asked = response.status == _GRANTED and (response.tst_info.message_imprint.message, response.tst_info.nonce)
        except ValueError:
            raise ValueError("its answer is no RFC 3161 response in DER") from None
        if not asked:
            raise ValueError(f"it refused, with the status {response.status}")
        if asked != (sha256(self._text).digest(), self._request.nonce):
            raise ValueError("its answer is for another request")
        if not response.signed_data.certificates:
            raise ValueError("its answer lacks the certificate that was asked for")
        return with_timestamp(self._note, answer)


class TimestampAuthority:
    """Whoever has a certificate for timestamping under one of these roots."""

    def __init__(self, roots_pem: bytes) -> None:
        roots = x509.load_pem_x509_certificates(roots_pem)
        self._verifier = VerifierBuilder(roots=roots).build()
        self.label = f"a timestamp authority under {roots[0].subject.rfc4514_string()}"
        if len(roots) > 1:
            self.label += " or another root of the file"

    def attested_at_ns(self, note: str) -> int | None:
        for answer in timestamps_in(note):
            with suppress(*_UNSOUND):
                response = _decode(answer)
                if self._verifier.verify_message(response, split_note(note)[0].encode()):
                    return int(response.tst_info.gen_time.timestamp()) * 10**9
        return None
