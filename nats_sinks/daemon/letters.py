"""What a rejected message looks like on the dead-letter stream. No I/O."""

import math
from binascii import hexlify
from hashlib import sha256
from typing import Any

from nats_sinks.admission.policy import EXCLUDED
from nats_sinks.common.memo import Memo
from nats_sinks.common.strictjson import encode
from nats_sinks.common.text import printable
from nats_sinks.common.times import format_time
from nats_sinks.jetstream.dlq import Letter
from nats_sinks.jetstream.framing import delivery_counts
from nats_sinks.records.envelope import header_pairs
from nats_sinks.records.record import Record
from nats_sinks.store.contract import Outcome

SCHEMA = "nats_sinks.dead_letter.v1"

_MALFORMED = {"marking_ambiguous", "mission_metadata_invalid", "security_labels_invalid", "profile_invalid"}

_shown_subjects = Memo[str, str](lambda text: printable(text, 200).encode("ascii", "backslashreplace").decode()[:1000])


def letters_for(record: Record, outcome: Outcome, reply: bytes, max_body: int) -> list[Letter]:
    """Return a message's letter, or its chunks.

    The publisher's headers travel in the body. Sent as headers, some would make the stream drop or wipe letters.
    """
    error_type = "ValidationError" if outcome.reason in _MALFORMED else "PolicyViolationError"
    subject = _shown_subjects[record.subject]
    headers = f"Nats-Sinks-Error-Type: {error_type}\r\nNats-Sinks-Original-Subject: {subject.strip()}\r\n".encode()
    identity = f"{record.consumer}:{record.stream}:{record.stream_sequence}:{record.jetstream_at_ns}"
    letter_id = b"dlq-" + hexlify(sha256(identity.encode()).digest()[:16])
    deliveries, pending = delivery_counts(reply)
    about = {
        "schema": SCHEMA,
        "error_type": error_type,
        "error": f"{outcome.reason}: {outcome.detail}",
        "reason": outcome.reason,
        "stream": record.stream,
        "stream_sequence": record.stream_sequence,
        "jetstream_at_ns": record.jetstream_at_ns,
        "timestamp": format_time(record.jetstream_at_ns, "microseconds"),
        "consumer": record.consumer,
        "consumer_sequence": record.consumer_sequence,
        "idempotency_key": f"stream-sequence:{record.stream}:{record.stream_sequence}",
        "idempotency_key_unavailable_reason": None,
        "pending": pending,
        "redelivered": deliveries > 1,
    }
    body = encode(about | _content(record))
    if len(body) > max_body and outcome.reason == EXCLUDED:
        return _in_chunks(Letter(letter_id, headers, body), about, max_body)
    if len(body) > max_body:
        pointer = {key: about[key] for key in ("stream", "stream_sequence", "jetstream_at_ns")}
        payload = _payload_facts(record, omitted_reason="too_large")
        body = encode(about | {"subject": subject, "payload": payload, "quarantine_record": pointer})
    return [Letter(letter_id, headers, body)]


def _in_chunks(whole: Letter, about: dict[str, Any], max_body: int) -> list[Letter]:
    """Split a letter that is too large. The store has none of an excluded message, so the DLQ must get it all."""
    size = max(64, (max_body - len(encode(about)) - 200) * 3 // 4)
    count, digest = math.ceil(len(whole.body) / size), sha256(whole.body).hexdigest()
    # Another attempt may differ, for instance in its nonce. The digest keeps the two sets of chunks apart.
    return [
        Letter(
            whole.id + f"-{digest[:16]}-{number}-of-{count}".encode(),
            whole.headers,
            encode(about | {"chunk": {"sha256": digest, "number": number, "count": count}, "chunk_base64": piece}),
        )
        for number, piece in enumerate((whole.body[at : at + size] for at in range(0, len(whole.body), size)), 1)
    ]


def _content(record: Record) -> dict[str, Any]:
    wire = record.delivery()
    return {
        "subject": record.subject,
        "message_id": record.message_id,
        "priority": record.priority,
        "classification": record.classification,
        "labels": record.labels_list,
        "headers": dict(header_pairs(wire.headers)),
        "payload": _payload_facts(record, omitted_reason=None),
        "subject_base64": wire.subject,
        "headers_base64": wire.headers,
        "payload_base64": wire.body,
        "encryption_key_id": record.encryption_key_id,
    }


def _payload_facts(record: Record, *, omitted_reason: str | None) -> dict[str, Any]:
    return {
        "present": omitted_reason is None,
        "omitted": omitted_reason is not None,
        "omitted_reason": omitted_reason,
        "original_size_bytes": record.payload_size,
        "delivered_size_bytes": record.payload_size,
        # Only a headers_only consumer sets that header, and we refuse those.
        "nats_msg_size_header": None,
        "nats_msg_size_header_malformed": False,
    }
