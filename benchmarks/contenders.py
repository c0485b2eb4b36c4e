"""How each contender is configured and started, and how its output is counted."""

import sys
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from benchmarks.backlog import CONSUMER, STREAM, SUBJECTS
from benchmarks.peers import peer_bin
from benchmarks.shapes import Shape, binary_body
from nats_sinks_file.segment_file import SegmentFile

US = "nats-custody"
_BODY_SCHEMA = {
    "type": "object",
    "required": ["sequence", "kind"],
    "properties": {"sequence": {"type": "integer"}, "kind": {"type": "string"}, "speed": {"type": "number"}},
}
OUR_PROGRAM = str(Path(sys.executable).with_name("nats-sink"))


@dataclass(frozen=True)
class Job:
    """What a contender is told about one run."""

    port: int
    directory: Path
    shape: Shape
    size: int
    drain: bool
    database: Mapping[str, Any] = field(default_factory=dict)  # a `sink` section to use in place of files
    earlier: int = 0  # the stream's sequences start beyond this

    @property
    def url(self) -> str:
        return f"nats://127.0.0.1:{self.port}"

    @property
    def output(self) -> Path:
        return self.directory / "output"

    @property
    def config_path(self) -> Path:
        return self.directory / "config.json"

    def write_config(self, config: Mapping[str, Any]) -> str:
        path = self.config_path
        path.touch(0o600)  # it can hold a password
        path.write_bytes(orjson.dumps(config))
        return str(path)


@dataclass(frozen=True)
class Contender:
    command: Callable[[Job], list[str]]
    count_written: Callable[[Path], int] | None  # None: it stores nothing
    max_messages: int = sys.maxsize  # a slow contender drains only the start of the backlog
    exits_when_drained: bool = False
    repeat_stalled_turns: bool = False


def _sink_config(job: Job) -> dict[str, dict[str, Any]]:
    return {
        "nats": {"url": job.url, "stream": STREAM, "consumer": CONSUMER, "subject": SUBJECTS},
        "sink": dict(job.database) or {"type": "file", "directory": str(job.output)},
    }


def _count_lines(paths: Iterable[Path], prefix: bytes) -> int:
    count = 0
    for path in paths:
        with SegmentFile(path, 1 << 20) as lines:
            count += sum(line.startswith(prefix) for line in lines)
    return count


def our_config(job: Job) -> str:
    """Write our config for a job, and return its path."""
    config = _sink_config(job) | {"ledger": {"state_directory": str(job.directory / "state")}}
    for section, keys in job.shape.config.items():
        config.setdefault(section, {}).update(keys)
    return job.write_config(config)


def _our_command(job: Job) -> list[str]:
    return [OUR_PROGRAM, "run", our_config(job), *(["--drain"] if job.drain else [])]


def _our_records(output: Path) -> int:
    return _count_lines(output.rglob("*.jsonl*"), b'{"schema":"nats_sinks.file.message.v1"')


def _nats_sinks_command(job: Job) -> list[str]:
    config = _sink_config(job)
    if not job.database:
        config["sink"]["fsync"] = True
    return [str(peer_bin("nats-sinks", "0.4.3") / "nats-sink"), "run", job.write_config(config)]


def _nats_sinks_records(output: Path) -> int:
    return sum(path.stat().st_size > 0 for path in output.rglob("*.json"))  # one file per message


def _mq_bridge_command(job: Job) -> list[str]:
    # Among the fastest settings in a sweep of format, batch size and concurrency, at 780 B and 64 kB.
    # Prefetch keeps its default: other values gained no more than the noise.
    batch_size, concurrency = (1_024, 2) if job.size < 8_192 else (128, 1)
    # `json` would spell a binary body as an array of numbers. `raw` drops the headers, and is no faster.
    file_format = "normal" if job.shape.body is binary_body else "json"
    job.output.mkdir()
    source: dict[str, Any] = {"url": job.url, "stream": STREAM, "subject": SUBJECTS}
    target: dict[str, Any] = {"path": str(job.output / "messages.jsonl"), "format": file_format, "fsync": "batch"}
    middlewares = []
    if job.shape.peer_has_features:
        seen = {"store": f"sled://{job.directory}/seen", "ttl_seconds": 86_400, "key": "${metadata:Nats-Msg-Id}"}
        middlewares = [{"deduplication": seen}, {"transform": {"schema": _BODY_SCHEMA}}]
        target |= {"compression": "zstd", "encryption": {"cipher": "aes256gcm", "key": b64encode(bytes(32)).decode()}}
    route = {
        "input": {"nats": source, "middlewares": middlewares},
        "output": {"file": target},
        "batch_size": batch_size,
        "concurrency": concurrency,
    }
    # The wheel has no command of its own. Python only starts the route, which then runs in Rust.
    script = "import sys, mq_bridge; mq_bridge.Route.from_file(sys.argv[1]).run()"
    return [str(peer_bin("mq-bridge", "1.2.0") / "python"), "-c", script, job.write_config(route)]


def _mq_bridge_records(output: Path) -> int:
    return _count_lines(output.glob("*.jsonl"), b"{")


def _limit_command(job: Job) -> list[str]:
    return [sys.executable, "-m", "benchmarks.limit", str(job.port), str(job.size)]


CONTENDERS = {
    US: Contender(_our_command, _our_records, exits_when_drained=True),
    "nats-sinks": Contender(_nats_sinks_command, _nats_sinks_records, max_messages=3_000),
    # Now and then mq-bridge stops pulling for half a minute. Counting such a turn would flatter us.
    "mq-bridge": Contender(_mq_bridge_command, _mq_bridge_records, repeat_stalled_turns=True),
    "limit": Contender(_limit_command, None),
}
