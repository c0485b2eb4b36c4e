"""The commands that are timed on a store, each from its start to its exit."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.contenders import OUR_PROGRAM, Job
from benchmarks.process import Process
from benchmarks.report import Figures
from benchmarks.shapes import mission_metadata

_PATIENCE_SECONDS = 1_800
NEW_FILE = "<new file>"
_READ_RECORDS = "import sys, nats_sinks as api; print(sum(1 for _ in api.read_records(api.load_config(sys.argv[1]))))"
_RARE_TIME = mission_metadata(50)["event_time"]

SCANS = {
    "verify": ["verify"],
    "export-jsonl": ["export"],
    "export-wire": ["export", "--format", "wire"],
    "export-csv": ["export", "--format", "csv"],
    "export-parquet": ["export", "--format", "parquet", "--output", NEW_FILE],
    "export-rare-value": ["export", "--where", f"metadata.event_time={_RARE_TIME}"],
    # Every record has this word, and none has it at this path, so all are parsed and judged.
    "export-common-value": ["export", "--where", "body.note=observation"],
    "coverage": ["coverage", "--offline"],
    "recover": ["recover"],
    "retention-plan": ["retention", "plan"],
    "report": ["report", "--offline", "--output", NEW_FILE],
}


class Command(NamedTuple):
    words: list[str]
    prints: str | None = None  # proof that it did the work; with none, its output goes to /dev/null


def ours(job: Job, *words: str, prints: str | None = None) -> Command:
    return Command([OUR_PROGRAM, *words, str(job.config_path)], prints)


def scans(job: Job) -> dict[str, Command]:
    """Return the commands that read every record."""
    api = Command([sys.executable, "-c", _READ_RECORDS, str(job.config_path)], str(job.earlier))
    return {name: ours(job, *words) for name, words in SCANS.items()} | {"read_records": api}


def sought(job: Job) -> dict[str, str]:
    """A value for each field that is looked up."""
    near_end = job.earlier * 99 // 100
    return {"track_id": mission_metadata(near_end)["track_id"], "message_id": f"event-{near_end:010}"}


def lineage(job: Job, field: str, value: str) -> Command:
    options = ["--field", field, "--value", value, "--limit", "25", "--format", "json"]
    return ours(job, "query-lineage", *options, prints="stream_sequence")


def grep(job: Job, value: str) -> Command:
    # Its output is kept: into /dev/null, grep stops at the first match.
    return Command(["grep", "-F", value, *map(str, sorted(job.output.glob("*.jsonl")))], value)


def run(name: str, command: Command, scratch: Path) -> Figures:
    with TemporaryDirectory(dir=scratch) as directory:
        words = [f"{directory}/output" if word == NEW_FILE else word for word in command.words]
        started = time.perf_counter()
        with Process(name, words, Path(directory), discard_output=command.prints is None) as process:
            process.wait_for_success(_PATIENCE_SECONDS)
            seconds = time.perf_counter() - started
        if command.prints and command.prints not in process.output():
            raise process.failure(f"did not print {command.prints}")
    return {"command_ms": 1000 * seconds, "cpu_seconds": process.cpu_seconds, "peak_rss_mb": process.peak_rss / 1e6}
