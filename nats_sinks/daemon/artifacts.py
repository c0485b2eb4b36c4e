"""Takes custody of the objects that manifests name, before the manifests commit and apart from all else."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from nats_sinks.common.retry import Retrier
from nats_sinks.config.protection import ArtifactsConfig
from nats_sinks.daemon.in_flight import InFlight
from nats_sinks.daemon.tasks import Tasks
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.objects import Bucket, ObjectInfo
from nats_sinks.records.batch import Batch, Derive
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import Artifact, Record
from nats_sinks.store.artifact_files import ArtifactFiles, Download

MISSING = "artifact_missing"

_DOWNLOADS = 4
_WRITE_BYTES = 2 * 2**20


class Fault(NamedTuple):
    """Why a manifest is quarantined."""

    reason: str
    detail: str


class Fetcher:
    def __init__(self, connection: Connection, config: ArtifactsConfig) -> None:
        self.bucket, self.files = Bucket(connection, config.bucket), ArtifactFiles(config.directory)
        self._downloads = asyncio.Semaphore(_DOWNLOADS)
        self._missing = Fault(
            MISSING, f"the object store {config.bucket} does not have the object that the manifest names"
        )

    async def start(self) -> None:
        await self.bucket.require()
        self.files.prepare()

    async def fetch(self, artifact: Artifact, *, dry_run: bool = False) -> Fault | None:
        """Make the object durable, or return the manifest's fault. Any other fault is raised.

        A dry run writes nothing, and goes by the object's presence and size.
        """
        if dry_run and self.files.fault(artifact) is None:
            return None
        if not dry_run and await asyncio.to_thread(self.files.claim, artifact):
            return None
        if (info := await self.bucket.info(artifact.name)) is None:
            return self._missing
        if artifact.size not in (None, info.size):
            return Fault("artifact_mismatch", "the object's size is not the manifest's")
        if dry_run:
            return None
        async with self._downloads:
            return await self._download(info, artifact.sha256)

    async def _download(self, info: ObjectInfo, sha256: str) -> Fault | None:
        # Even when cancelled, the thread ends before the file closes: it must not write to a reused descriptor.
        with Download(self.files) as download, ThreadPoolExecutor(1) as disk:
            run = asyncio.get_running_loop().run_in_executor
            chunks: list[bytes] = []
            async for chunk in self.bucket.chunks(info):
                chunks.append(chunk)
                if sum(map(len, chunks)) >= _WRITE_BYTES or len(chunks) >= 256:
                    await run(disk, download.write, chunks)
                    chunks = []
            await run(disk, download.write, chunks)
            if download.size != info.size:
                return self._missing
            if not await run(disk, download.keep, sha256):
                return Fault("artifact_mismatch", "the object's SHA-256 is not the manifest's")
        return None


class Manifests:
    """Settles each manifest's object, and then passes the manifest on. All share one retrier."""

    def __init__(
        self,
        fetcher: Fetcher,
        *,
        wait_seconds: float,
        dead_letter_subject: str | None,
        in_flight: InFlight,
        store: int,
        derive: Derive,
        tasks: Tasks,
        retrier: Retrier,
        is_recorded: Callable[[Delivery], Awaitable[bool]],
    ) -> None:
        self._fetcher, self._wait_seconds, self._dead_letter_subject = fetcher, wait_seconds, dead_letter_subject
        self._in_flight, self._store, self._derive, self._tasks = in_flight, store, derive, tasks
        self._retrier, self._is_recorded = retrier, is_recorded
        self._asking_store = asyncio.Lock()

    def take_out(self, deliveries: list[Delivery], records: list[Record]) -> tuple[list[Delivery], list[Record]]:
        """Keep the manifests, and return the other messages."""
        other_deliveries, other_records = [], []
        for delivery, record in zip(deliveries, records, strict=True):
            if record.artifact is None:
                other_deliveries.append(delivery)
                other_records.append(record)
            elif self._in_flight.hold_manifest(delivery):
                self._tasks.start(self._settle(delivery, record, record.artifact))
        return other_deliveries, other_records

    async def _settle(self, delivery: Delivery, record: Record, artifact: Artifact) -> None:
        async with self._asking_store:  # So that a commit waits behind one of these lookups at most.
            recorded = await self._is_recorded(delivery)
        # A redelivery's verdict stands, and must not bring back an object that was erased.
        if not recorded and (fault := await self._fetch_patiently(artifact)):
            record.quarantine(fault.reason, fault.detail, self._dead_letter_subject)
            record.artifact = record.series = None
        self._in_flight.fetched(delivery, Batch.of([record], self._derive, [delivery]), self._store)

    async def _fetch_patiently(self, artifact: Artifact) -> Fault | None:
        """Fetch an object, and give one that is missing `wait_seconds` to arrive."""
        deadline, pause = time.monotonic() + self._wait_seconds, 0.2
        while True:
            fault = await self._retrier(partial(self._fetcher.fetch, artifact))
            if fault is None or fault.reason != MISSING or time.monotonic() >= deadline:
                return fault
            await asyncio.sleep(min(pause, deadline - time.monotonic()))
            pause = min(2 * pause, 2)
