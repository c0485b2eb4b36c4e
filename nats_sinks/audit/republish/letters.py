"""Reads excluded messages back from the dead-letter stream: joined, decrypted, and each once."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from nats_sinks.admission.admit import Admission
from nats_sinks.admission.encryption import Keyring
from nats_sinks.admission.policy import EXCLUDED
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.matching import Matcher
from nats_sinks.audit.selection import Selection
from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.config.model import Config
from nats_sinks.config.protection import AuthenticityConfig, EncryptionConfig
from nats_sinks.errors import ConfigError, CustodyError
from nats_sinks.jetstream.blocking import BlockingConnection
from nats_sinks.jetstream.streams import next_message, stream_info
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import DeliveryId, delivery_id


class _Chunk(Struct):
    sha256: str
    number: int
    count: int


class _Letter(Struct, tag_field="schema", tag="nats_sinks.dead_letter.v1"):
    reason: str
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    consumer: str
    subject_base64: bytes | None = None
    headers_base64: bytes = b""
    payload_base64: bytes = b""
    encryption_key_id: str | None = None
    chunk: _Chunk | None = None
    chunk_base64: bytes = b""


def _parse(body: bytes) -> _Letter | None:
    try:
        return msgspec.json.decode(body, type=_Letter)
    except NOT_JSON:
        return None


class ExcludedMessages:
    """The letters that the stream had when this was made. It can be read again, and removes none."""

    def __init__(self, config: Config, nats: BlockingConnection, selection: Selection) -> None:
        if not (subject := config.dead_letter.active_subject):
            raise ConfigError("--from-dlq needs dead_letter.subject in the config. Only `[sink]` has a DLQ.")
        if not (names := nats.run(nats.connection.api("STREAM.NAMES", {"subject": subject})).get("streams")):
            raise CustodyError(f"No stream keeps dead_letter.subject {subject}. Check the config.")
        self._nats, self._subject = nats, subject
        self._stream = nats.run(stream_info(nats.connection, names[0]))
        self._sources = {(each.nats.stream, each.nats.consumer) for each in config.by_source()}
        self._keyring, self._matcher = Keyring(config.encryption), Matcher(selection, ReaderKeys(config))
        # It only makes the records that the selection judges, and must not ask for keys to do that.
        keyless: dict[str, Any] = {"encryption": EncryptionConfig(), "message_authenticity": AuthenticityConfig()}
        self._admission = Admission(config.model_copy(update=keyless))
        self.incomplete: set[DeliveryId] = set()
        """Messages of which the stream has only some chunks. Nothing tells whether the selection means them."""
        self.others = 0
        """What is no letter, or is one of a consumer that the config does not name."""

    def __iter__(self) -> Iterator[Delivery]:
        seen: set[DeliveryId] = set()
        for letter, sent_at_ns in self._whole_letters():
            if delivery_id(letter) in seen:  # It was sent again, after the stream had forgotten its id.
                continue
            seen.add(delivery_id(letter))
            message = self._message(letter)
            record = self._admission.whole(message)
            record.quarantine(EXCLUDED, "")
            record.stored_at_ns = sent_at_ns
            if self._matcher.takes("", record):
                yield message
        self.incomplete -= seen

    def _message(self, letter: _Letter) -> Delivery:
        content = letter.subject_base64 or b"", letter.headers_base64, letter.payload_base64
        message = Delivery(*content, *delivery_id(letter), letter.consumer, 0, letter.jetstream_at_ns)
        return self._keyring.decrypt(message, letter.encryption_key_id) if letter.encryption_key_id else message

    def _whole_letters(self) -> Iterator[tuple[_Letter, int]]:
        # By the whole letter's digest, since a retry may have sent another set.
        sets: dict[str, dict[int, bytes]] = {}
        for letter, sent_at_ns in self._letters():
            whole: _Letter | None = letter
            if chunk := letter.chunk:
                pieces = sets.setdefault(chunk.sha256, {})
                pieces[chunk.number] = letter.chunk_base64
                whole = _joined(sets.pop(chunk.sha256), chunk.sha256) if len(pieces) >= chunk.count else None
            if whole and whole.subject_base64:
                yield whole, sent_at_ns
            else:
                self.incomplete.add(delivery_id(letter))

    def _letters(self) -> Iterator[tuple[_Letter, int]]:
        sequence, self.others = self._stream.first, 0
        while sequence <= self._stream.last:
            message = self._nats.run(next_message(self._nats.connection, self._stream.name, sequence, self._subject))
            if message is None or message.stream_sequence > self._stream.last:
                return
            sequence, letter = message.stream_sequence + 1, _parse(message.body)
            if letter is None or (letter.stream, letter.consumer) not in self._sources:
                self.others += 1
            elif letter.reason == EXCLUDED:
                yield letter, message.jetstream_at_ns


def _joined(pieces: dict[int, bytes], digest: str) -> _Letter | None:
    body = b"".join(piece for _, piece in sorted(pieces.items()))
    return _parse(body) if sha256(body).hexdigest() == digest else None
