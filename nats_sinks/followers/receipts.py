"""Tells publishers what became of their messages."""

import time
from collections.abc import Sequence
from functools import partial

from nats_sinks.common import subjects
from nats_sinks.common.retry import Retrier
from nats_sinks.config.followers import ReceiptsConfig
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError
from nats_sinks.followers.chunks import Chunk, RecordFollower
from nats_sinks.jetstream import permissions
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.publisher import Message, header_block, publish, publish_unconfirmed
from nats_sinks.jetstream.streams import StreamInfo, stream_info
from nats_sinks.ledger.note import Signer
from nats_sinks.ledger.receipt import Receipt, sign_receipt
from nats_sinks.records.record import Record, Ref

_ID_PREFIX = "nats_sinks.receipt:"
_NO_SUBJECT = "_"
_MAX_SUBJECT_BYTES = 2048  # The server hangs up on a protocol line of 4 kB.
_LOOK_SECONDS = 5.0


def receipt_subject(prefix: str, record: Record) -> str:
    """An excluded message's record has no subject, and some others cannot be published to."""
    subject = f"{prefix}.{record.subject}"
    is_usable = subjects.is_literal(subject) and subject.isprintable() and not record.subject_base64
    return subject if is_usable and len(subject.encode()) <= _MAX_SUBJECT_BYTES else f"{prefix}.{_NO_SUBJECT}"


def receipt_of(log: str, record: Record, signer: Signer) -> bytes:
    receipt = Receipt(
        message_id=record.message_id,
        subject=record.subject,
        stream=record.stream,
        stream_sequence=record.stream_sequence,
        jetstream_at_ns=record.jetstream_at_ns,
        status=record.status,
        reason=record.reason,
        payload_sha256=record.payload_sha256,
        record=str(Ref(log, record.log_index)),
        original=str(record.original) if record.original else None,
        stored_at_ns=record.stored_at_ns,
        key=signer.verifier.label,
    )
    return sign_receipt(receipt, signer)


async def find_keepers(connection: Connection, name: str, prefix: str, config: Config) -> list[StreamInfo]:
    """Return the streams that keep receipts. Raises if we may not publish them, or would receive them ourselves."""
    pattern = f"{prefix}.>"
    permission = permissions.Permission(pattern, "for receipts", example=f"{prefix}.{_NO_SUBJECT}")
    await permissions.require(connection, permission)
    names = (await connection.api("STREAM.NAMES", {"subject": pattern})).get("streams") or []
    keepers = {each: await stream_info(connection, each) for each in names}
    for source in config.whole.by_source():
        if stream := keepers.get(source.nats.stream):
            info = await Consumer(connection, source).lookup()  # One that is only bound has filters of its own.
            if any(subjects.overlap(each, pattern) for each in (info.filters if info else source.filters) or [">"]):
                raise ConfigError(
                    f"followers.{name}.subject: the stream {stream.name} keeps {pattern}, and its consumer "
                    f"{source.nats.consumer} would receive the receipts. Choose another subject, or set a filter."
                )
    return list(keepers.values())


class ReceiptFollower(RecordFollower):
    """It has a connection of its own, so that nothing that the server makes of a receipt can touch an ACK."""

    def __init__(self, name: str, options: ReceiptsConfig, config: Config, retrier: Retrier) -> None:
        super().__init__(name, config, retrier)
        self._config, self._prefix = config, options.subject
        self._connection: Connection | None = None
        self._signer: Signer | None = None
        self._keepers: Sequence[StreamInfo] = ()
        self._looked_at = -float("inf")

    async def send(self, chunk: Chunk) -> dict[int, str]:
        try:
            return await self._publish(await self._connected(), chunk)
        except Exception:
            await self._disconnect()
            raise

    async def _connected(self) -> Connection:
        if self._connection and not self._connection.connected:
            await self._disconnect()
        if self._connection is None:
            self._connection = await Connection(self._config.nats, reads_content=True).__aenter__()
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            self._keepers = await find_keepers(self._connection, self.name, self._prefix, self._config)
            self._looked_at = time.monotonic()
        return self._connection

    async def _publish(self, connection: Connection, chunk: Chunk) -> dict[int, str]:
        kept, loose, refused = [], [], {}
        for position, message in (await self._thread.once(partial(self._messages, chunk))).items():
            keeper = self._keeper_of(message.subject.decode())
            most = min(connection.max_payload, (keeper and keeper.limit("max_msg_size")) or connection.max_payload)
            if len(message.headers) + len(message.body) > most:
                refused[position] = f"its receipt is above the limit of {most} bytes for a message"
            elif keeper:
                kept.append(message)
            else:
                loose.append(message)
        if kept:
            await publish(connection, kept)
        if loose:
            await publish_unconfirmed(connection, loose)
        return refused

    def _keeper_of(self, subject: str) -> StreamInfo | None:
        for stream in self._keepers:
            if any(subjects.matches(pattern, subject) for pattern in stream.config.get("subjects") or ()):
                return stream
        return None

    def _messages(self, chunk: Chunk) -> dict[int, Message]:
        state = self._tail.store.state
        if (signer := self._signer or state.signer()) is None:
            raise ConfigError(f"The signing key {state.key_file} is missing. Restore it.")
        self._signer, messages = signer, {}
        for position, record in enumerate(map(Record.parse, chunk.lines)):
            # A stream that sources another, or renames subjects, could bring receipts back. Those get none.
            if not (record.message_id or "").startswith(_ID_PREFIX):
                receipt_id = f"{_ID_PREFIX}{self.name}:{chunk.log}:{record.log_index}:{record.stored_at_ns}"
                headers = header_block([("Nats-Msg-Id", receipt_id)])
                subject = receipt_subject(self._prefix, record).encode()
                messages[position] = Message(subject, headers, receipt_of(chunk.log, record, signer))
        return messages

    async def _disconnect(self) -> None:
        connection, self._connection, self._looked_at = self._connection, None, -float("inf")
        if connection:
            await connection.__aexit__()

    async def close(self) -> None:
        await self._disconnect()
        await super().close()
