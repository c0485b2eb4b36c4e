"""Reads a JetStream object store, a chunk at a time. nats-py's reader buffers whatever the server sends."""

import secrets
from base64 import b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator
from hashlib import sha256
from typing import Any

import msgspec

from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.errors import CustodyError, NatsUnavailable
from nats_sinks.jetstream.connection import ApiError, Connection
from nats_sinks.jetstream.publisher import Message, header_block
from nats_sinks.jetstream.streams import STREAM_NOT_FOUND

_NO_MESSAGE = 10037
_MAX_NAME_BYTES = 2048  # It travels in a subject.


class ObjectInfo(msgspec.Struct):
    nuid: str
    size: int = 0
    chunks: int = 0
    deleted: bool = False


def small_object(bucket: str, name: str, content: bytes) -> list[Message]:
    """The two messages that put an object of one chunk."""
    nuid, digest = secrets.token_hex(11), urlsafe_b64encode(sha256(content).digest()).decode()
    info = {
        "name": name,
        "bucket": bucket,
        "nuid": nuid,
        "size": len(content),
        "chunks": 1,
        "digest": f"SHA-256={digest}",
    }
    about = f"$O.{bucket}.M.".encode() + urlsafe_b64encode(name.encode())
    return [
        Message(f"$O.{bucket}.C.{nuid}".encode(), b"", content),
        Message(about, header_block([("Nats-Rollup", "sub")]), msgspec.json.encode(info)),
    ]


class Bucket:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self.name = connection, name

    async def require(self) -> None:
        try:
            await self._connection.api(f"STREAM.INFO.OBJ_{self.name}")
        except ApiError as error:
            if error.code != STREAM_NOT_FOUND:
                raise
            advice = f"Create it (`nats object add {self.name}`), or fix artifacts.bucket"
            raise CustodyError(f"The object store {self.name} does not exist. {advice}.") from None

    async def _message(self, request: dict[str, Any]) -> dict[str, Any] | None:
        try:
            message: dict[str, Any] = (await self._connection.api(f"STREAM.MSG.GET.OBJ_{self.name}", request))[
                "message"
            ]
        except ApiError as error:
            if error.code == _NO_MESSAGE:
                return None
            raise NatsUnavailable(str(error)) from None  # A missing bucket is no manifest's fault.
        return message

    async def info(self, name: str) -> ObjectInfo | None:
        """Return an object's description, or None until it is complete: the description is written last."""
        if len(raw := name.encode()) > _MAX_NAME_BYTES:
            return None
        message = await self._message({"last_by_subj": f"$O.{self.name}.M.{urlsafe_b64encode(raw).decode()}"})
        try:
            info = msgspec.json.decode(b64decode(message["data"]), type=ObjectInfo) if message else None
        except (*NOT_JSON, KeyError):
            return None
        return info if info and not info.deleted and info.nuid.isalnum() else None

    async def chunks(self, info: ObjectInfo) -> AsyncIterator[bytes]:
        """Yield an object's chunks. It ends early if the object is replaced or deleted meanwhile."""
        sequence = 1
        for _ in range(info.chunks):
            message = await self._message({"seq": sequence, "next_by_subj": f"$O.{self.name}.C.{info.nuid}"})
            if message is None:
                return
            sequence = message["seq"] + 1
            yield msgspec.convert(message.get("data", ""), bytes)
