"""Publishes exact bytes to JetStream, many at a time, and waits for the receipts."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any, NamedTuple

from nats.aio.msg import Msg

from nats_sinks.common.strictjson import decode
from nats_sinks.errors import CustodyError, NatsUnavailable
from nats_sinks.jetstream.connection import REQUEST_SECONDS, Connection

_WINDOW = 512


class Message(NamedTuple):
    subject: bytes
    headers: bytes
    """The whole block from `NATS/1.0`, or empty."""
    body: bytes


def header_block(headers: Iterable[tuple[str, str]]) -> bytes:
    lines = [f"{name}: {value}" for name, value in headers]
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("a header cannot hold a line break")
    return "\r\n".join(["NATS/1.0", *lines, "", ""]).encode() if lines else b""


def _command(message: Message, reply: bytes) -> bytes:
    subject, headers, body = message
    if not headers:
        return b"PUB %b %b %d\r\n%b\r\n" % (subject, reply, len(body), body)
    return b"HPUB %b %b %d %d\r\n%b%b\r\n" % (
        subject,
        reply,
        len(headers),
        len(headers) + len(body),
        headers,
        body,
    )


async def publish_unconfirmed(connection: Connection, messages: Sequence[Message]) -> None:
    """Return once the server has taken the messages. No stream need have kept them."""
    commands = b"".join(_command(each, b"") for each in messages)
    await connection.publish_all(commands, [each.subject.decode() for each in messages])


async def publish(connection: Connection, messages: Iterable[Message]) -> list[int]:
    """Return each message's stream sequence. For one that the stream dropped as a repeat, the first one's."""
    return [receipt["seq"] for receipt in await publish_for_receipts(connection, messages)]


async def publish_to_subscribers(connection: Connection, messages: Iterable[Message]) -> None:
    """Publish where no stream confirms. It raises if the server says that nobody listens."""
    inbox = connection.client.new_inbox()
    answers = await connection.client.subscribe(inbox)
    await connection.flush()
    await connection.send_and_wait(b"".join(_command(each, inbox.encode()) for each in messages), "the messages")
    for _ in range(answers.pending_msgs):
        if ((await answers.next_msg()).headers or {}).get("Status") == "503":
            raise CustodyError("No stream keeps a subject that was published to, and nobody listens. Create a stream.")
    await answers.unsubscribe()


async def publish_for_receipts(connection: Connection, messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Return each message's receipt: its `seq`, and `duplicate` if the stream dropped it as a repeat."""
    receipts: asyncio.Queue[Msg] = asyncio.Queue()
    inbox = connection.client.new_inbox()
    subscription = await connection.client.subscribe(f"{inbox}.*", cb=receipts.put)
    await connection.flush()
    confirmed: list[dict[str, Any]] = []
    for window in batched(messages, _WINDOW, strict=False):
        if (largest := max(len(each.headers) + len(each.body) for each in window)) > connection.max_payload:
            raise CustodyError(
                f"A message of {largest} bytes is above the server's max_payload, {connection.max_payload}."
            )
        connection.send(b"".join(_command(each, f"{inbox}.{n}".encode()) for n, each in enumerate(window)))
        try:
            async with asyncio.timeout(6 * REQUEST_SECONDS):
                answers = [await receipts.get() for _ in window]
        except TimeoutError:
            raise NatsUnavailable(
                f"NATS at {connection.address} did not confirm a message. {connection.denied or ''}"
            ) from None
        for answer in sorted(answers, key=lambda answer: int(answer.subject.rpartition(".")[2])):
            if not answer.data:
                raise CustodyError("No stream keeps a subject that was published to. Create one that does.")
            if error := (receipt := decode(answer.data)).get("error"):
                raise CustodyError(f"JetStream refused a message: {error.get('description')}.")
            confirmed.append(receipt)
    await subscription.unsubscribe()
    return confirmed
