"""A gateway that publishes signed readings from a synthetic buoy, and keeps each until it has a signed receipt."""

import json
import os
from contextlib import suppress
from pathlib import Path

import nats

from nats_sinks import CustodyError, sign_message, verify_receipt

SUBJECT = "mission.synthetic.buoy"
METADATA = {"profile": "sensor-event-custody", "profile_version": 1, "source": {"source_system": "synthetic-buoy"}}


def record(outbox: Path, event_id: str, celsius: float) -> None:
    with (outbox / f"{event_id}.json").open("xb") as file:
        file.write(json.dumps({"synthetic": True, "celsius": celsius}).encode())
        file.flush()
        os.fsync(file.fileno())


async def report(url: str, key: bytes, outbox: Path, custody_key: str, wait_seconds: float = 10) -> None:
    """Publish all that is in the outbox, and delete what custody confirms. The rest stays, for the next call."""
    waiting = {path.stem: path for path in outbox.glob("*.json")}
    async with await nats.connect(url) as client:
        jetstream = client.jetstream()
        for event_id, path in waiting.items():
            headers = {
                "Nats-Msg-Id": event_id,  # A retry under the same id is dropped by the stream.
                "Nats-Sinks-Classification": "PUBLIC",
                "Nats-Sinks-Mission-Metadata": json.dumps(METADATA | {"event_id": event_id}),
            }
            body = path.read_bytes()
            signed = sign_message(SUBJECT, body, headers, key=key, key_id="buoy-1")
            await jetstream.publish(SUBJECT, body, headers=signed)
        # A stream keeps the receipts, so those that came while the gateway was off are read too.
        receipts = await jetstream.subscribe(f"receipts.{SUBJECT}", ordered_consumer=True)
        with suppress(TimeoutError):
            while waiting:
                message = await receipts.next_msg(wait_seconds)
                with suppress(CustodyError):  # Whoever may publish there can send something else.
                    receipt = verify_receipt(message.data, custody_key)
                    event_id = receipt.message_id or ""
                    if event_id in waiting and receipt.confirms(SUBJECT, event_id, waiting[event_id].read_bytes()):
                        waiting.pop(event_id).unlink()
