"""Runs a command with probes, and perhaps a mutation: `python -m campaign.launcher NOTES MUTATION run CONFIG`."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

from nats_sinks.admission import routes
from nats_sinks.cli.main import main
from nats_sinks.daemon.runner import Runner
from nats_sinks.daemon.source import Source


def _note(path: Path, number: int) -> None:
    """Save a number in one write of a fixed size, so that a kill cannot tear it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.pwrite(descriptor, b"%20d" % number, 0)
    finally:
        os.close(descriptor)


def note_syncs(notes: Path) -> None:
    """Keep how much of each segment is synced, which is what a power cut spares."""
    real = os.fsync

    def fsync(descriptor: int) -> None:
        path, size = Path(f"/proc/self/fd/{descriptor}").readlink(), os.fstat(descriptor).st_size
        real(descriptor)
        if path.suffix == ".jsonl":
            _note(notes / path.name, size)

    patch.object(os, "fsync", fsync).start()


def note_tasks(notes: Path) -> None:
    real = Runner.run

    async def count() -> None:
        while True:
            _note(notes / f"tasks-{os.getpid()}", len(asyncio.all_tasks()))
            await asyncio.sleep(0.25)

    async def run(self: Runner, **options: Any) -> None:
        counter = asyncio.create_task(count())
        try:
            await real(self, **options)
        finally:
            counter.cancel()

    patch.object(Runner, "run", run).start()


def ack_first() -> None:
    real = Source._commit

    async def commit(self: Source, batch: Any, outlet: Any) -> None:
        await self._acker.ack(batch)
        await real(self, batch, outlet)

    patch.object(Source, "_commit", commit).start()


def no_sync() -> None:
    patch.object(os, "fsync", lambda descriptor: None).start()


def ignore_holds() -> None:
    patch("nats_sinks.audit.retention.scope.Scopes.covers", lambda *_: False).start()


def erase_early() -> None:
    patch("nats_sinks.audit.retention.schedule.Schedule.has_expired", lambda *_: True).start()


def ignore_followers() -> None:
    patch("nats_sinks.audit.retention.plan.followed_size", lambda *_: 2**63).start()


def forget_old_routes() -> None:
    patch("nats_sinks.daemon.placement._recorded", lambda *_: set()).start()


def trust_unmarked() -> None:
    real = routes._matches
    patch.object(routes, "_matches", lambda route, marking, *rest: real(route, marking or "PUBLIC", *rest)).start()


if __name__ == "__main__":
    note_syncs(Path(sys.argv[1]))
    note_tasks(Path(sys.argv[1]))
    if sys.argv[2] != "none":
        globals()[sys.argv[2].replace("-", "_")]()
    main(sys.argv[3:], prog_name="nats-sink")
