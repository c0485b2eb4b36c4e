"""The demo's streams and events. All of it is synthetic."""

import random
import time
from collections.abc import Iterator

import orjson

from nats_sinks.common.times import format_time
from nats_sinks.config.model import Config
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.publisher import Message, header_block, publish

STREAM = "MISSION"
SUBJECTS = "mission.synthetic.>"
DEAD_LETTER_SUBJECT = "rejects.mission"
TRACK = "TRACK-9001"
EVENTS = 1000
_BAD = {200: "confidence", 500: "json", 800: "marking"}
BAD_EVENTS = len(_BAD)


def _events() -> Iterator[Message]:
    chance, start_ns = random.Random(1), time.time_ns() - EVENTS * 10**9
    for number in range(EVENTS):
        fault, family = _BAD.get(number), chance.choice(["radar", "camera", "buoy"])
        metadata = {
            "profile": "sensor-event-custody",
            "profile_version": 1,
            "source": {
                "source_system": f"synthetic-{family}-{chance.randint(1, 4)}",
                "sensor_family": family,
                "confidence": 7 if fault == "confidence" else round(chance.uniform(0.5, 1), 2),
            },
            "mission_id": "SYNTHETIC-1",
            "track_id": f"TRACK-{9001 + number % 200}",
        }
        headers = [
            ("Nats-Msg-Id", f"synthetic-{number}"),
            ("Nats-Time-Stamp", format_time(start_ns + number * 10**9)),
            ("Nats-Sinks-Classification", "PUBLIC"),
            *([("Nats-Sinks-Classification", "INTERNAL")] if fault == "marking" else []),
            ("Nats-Sinks-Labels", "synthetic;demo"),
            ("Nats-Sinks-Mission-Metadata", orjson.dumps(metadata).decode()[: -1 if fault == "json" else None]),
        ]
        body = {"synthetic": True, "bearing": chance.randrange(360), "range_m": chance.randrange(100, 9000)}
        yield Message(f"mission.synthetic.{family}".encode(), header_block(headers), orjson.dumps(body))


async def fill_stream(config: Config) -> None:
    async with Connection(config.nats) as connection:
        for name, subject in (STREAM, SUBJECTS), ("REJECTS", DEAD_LETTER_SUBJECT):
            await connection.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [subject]})
        await publish(connection, _events())
