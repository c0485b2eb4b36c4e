"""The messages that a trial stores."""

from nats_sinks.admission.admit import Admission
from nats_sinks.common.strictjson import encode
from nats_sinks.config.model import Config
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import Record

STREAM = "TRIAL"
TRACKS = 4
REFUSED_PRIORITY = "refused"


def _delivery(sequence: int, at_ns: int, body: bytes, headers: dict[str, str]) -> Delivery:
    block = "NATS/1.0\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items()) + "\r\n"
    at_ns += sequence
    return Delivery(b"trial.events", block.encode(), body, STREAM, sequence, at_ns, "trial", sequence, at_ns)


def _headers(message_id: str, **metadata: object) -> dict[str, str]:
    return {"Nats-Msg-Id": message_id, "Nats-Sinks-Mission-Metadata": encode(metadata).decode()}


class Samples:
    def __init__(self, config: Config) -> None:
        self._admit = Admission(config).admit

    def ordinary(self, number: int, at_ns: int, *, sequence: int | None = None, priority: str = "low") -> Record:
        """A body of 256 bytes, with an id and two lineage fields. Under another `sequence` it is a duplicate."""
        headers = _headers(f"m-{number}", track_id=f"T-{number % TRACKS}", tenant="trial", unit=f"u-{number}-")
        headers["Nats-Sinks-Priority"] = priority
        return self._admit(_delivery(sequence or number, at_ns, b'{"text":"%b"}' % (b"x" * 245), headers))

    def awkward(self, first_sequence: int, at_ns: int) -> list[Record]:
        """Values on both sides of each size at which Oracle binds or stores them in another way."""
        bodies = [b"", b"\xff\0", b'{"a":"\\u0000"}', '{ "é😀" : "\\u00e9\'" }'.encode()]
        bodies += [b'"%b"' % ("é".encode() * (size // 2)) for size in (3990, 4010, 32_760, 32_780, 300_000)]
        headers = [_headers(f"a-{n}") for n in range(len(bodies))]
        headers[0] = _headers("é" * 400, track_id="é" * 256, mission_id=["one", "two"])
        headers[-1] = _headers("long", note="é" * 3000)
        return [
            self._admit(_delivery(first_sequence + n, at_ns, body, each))
            for n, (body, each) in enumerate(zip(bodies, headers, strict=True))
        ]
