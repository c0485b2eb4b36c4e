"""Synthetic messages, and the shapes that need no config. To add one, add a row to SHAPES."""

import json
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from nats_sinks import Record

SUBJECT_ROOT = "bench"
TRACKS = 1_000
FAMILIES = ("radar", "acoustic", "optical", "weather")

Headers = Callable[[int], bytes]  # message number -> the whole header block, or nothing
Body = Callable[[int, int], bytes]  # message number, wanted size -> the body

_POOL = 1 << 20
_NOISE = random.Random(0).randbytes(2 * _POOL)
_WORDS = ("buoy", "swell", "north", "drift", "calm", "signal", "harbor", "tide", "fog", "steady", "gust")
_PROSE = " ".join(random.Random(0).choices(_WORDS, k=_POOL // 2))


def _offset(number: int) -> int:
    return number * 7919 % _POOL


def mission_metadata(number: int, confidence: float | None = None) -> dict[str, Any]:
    track = number * 7919 % TRACKS  # a prime stride, so that neighbours are on different tracks
    seconds, millis = divmod(number, 1000)
    clock = f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{millis:03}"
    return {
        "profile": "sensor-event-custody",
        "profile_version": 1,
        "source": {
            "source_system": f"gateway-{track % 16:02}",
            "sensor_family": FAMILIES[track % len(FAMILIES)],
            "confidence": (50 + number % 50) / 100 if confidence is None else confidence,
        },
        "mission_id": f"M-{track % 10:03}",
        "track_id": f"TRACK-{9000 + track}",
        "correlation_id": f"C-{number // 10:08}",
        "event_time": f"2026-01-01T{clock}Z",
    }


def header_block(number: int, metadata: bytes, more: bytes = b"") -> bytes:
    return (
        b"NATS/1.0\r\n"
        b"Nats-Msg-Id: event-%010d\r\n"
        b"Nats-Sinks-Priority: %b\r\n"
        b"Nats-Sinks-Classification: PUBLIC\r\n"
        b"Nats-Sinks-Labels: synthetic;sensor\r\n"
        b"Nats-Sinks-Mission-Metadata: %b\r\n%b\r\n"
    ) % (number, b"routine" if number % 10 else b"urgent", metadata, more)


def valid_headers(number: int) -> bytes:
    return header_block(number, orjson.dumps(mission_metadata(number)))


def spaced_headers(number: int) -> bytes:
    metadata = mission_metadata(number)
    return header_block(number, _spaced(metadata), f"Nats-Time-Stamp: {metadata['event_time']}\r\n".encode())


def _spaced(value: object) -> bytes:
    return json.dumps(value).encode()


def half_invalid_headers(number: int) -> bytes:
    # Well-formed JSON that breaks the profile: we quarantine it, and the peers can still finish.
    return header_block(number, orjson.dumps(mission_metadata(number, confidence=1.5 if number % 2 else None)))


def compact_body(number: int, size: int, dumps: Callable[[Any], bytes] = orjson.dumps) -> bytes:
    """A JSON event, padded with text to exactly `size` bytes unless its fields alone are longer."""
    event = {
        "sequence": number,
        "kind": "observation",
        "position": {"lat": (5_900_000 + number % 99_991) / 1e5, "lon": (1_000_000 + number % 89_989) / 1e5},
        "speed": number % 400 / 10,
        "valid": number % 7 != 0,
        "fault": None,
        "samples": [number * step % 1024 for step in (3, 5, 7, 11, 13, 17)],
        "note": "",
    }
    room = max(0, size - len(dumps(event)))
    event["note"] = _PROSE[_offset(number) : _offset(number) + room]
    return dumps(event)


def pretty_body(number: int, size: int) -> bytes:
    return compact_body(number, size, lambda event: orjson.dumps(event, option=orjson.OPT_INDENT_2))


def spaced_body(number: int, size: int) -> bytes:
    return compact_body(number, size, _spaced)


def binary_body(number: int, size: int) -> bytes:
    return _NOISE[_offset(number) : _offset(number) + size]


@dataclass(frozen=True)
class Shape:
    headers: Headers = valid_headers
    body: Body = compact_body
    subjects: int = len(FAMILIES)
    config: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # merged into ours, by section
    rejected_share: float = 0
    peer_has_features: bool = False  # mq-bridge detects duplicates, validates, compresses and encrypts too
    took_effect: Callable[[Record], object] = lambda _: True  # asked of the first record

    def message(self, number: int, size: int) -> tuple[bytes, bytes, bytes]:
        """Subject, header block and body; `size` counts the last two."""
        headers = self.headers(number)
        subject = f"{SUBJECT_ROOT}.sensor.{number % self.subjects}".encode()
        return subject, headers, self.body(number, max(0, size - len(headers)))


SHAPES = {
    "default": Shape(),
    "no-headers": Shape(headers=lambda _: b""),
    "binary": Shape(body=binary_body),
    "pretty": Shape(body=pretty_body),
    "spaced": Shape(spaced_headers, spaced_body, took_effect=lambda record: record.created_at_ns),
    "many-subjects": Shape(subjects=50_000),
    "half-rejected": Shape(headers=half_invalid_headers, rejected_share=0.5),
}
