"""Takes custody of the objects that manifests name, before the manifests commit and apart from all else."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from nats_sinks.config.protection import ArtifactsConfig
from nats_sinks.daemon.intake import Intake
from nats_sinks.daemon.retry import Retrier
from nats_sinks.daemon.tasks import Tasks
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.objects import Bucket, ObjectInfo
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.packed import pack
from nats_sinks.records.record import Artifact, DeliveryId, Record, delivery_id
from nats_sinks.store.artifact_files import ArtifactFiles, Download

MISSING = "artifact_missing"

_DOWNLOADS = 4
_WRITE_BYTES = 2 * 2**20
_MAX_HELD_BYTES = 32 * 2**20
_OVERHEAD_BYTES = 4096

Fault = tuple[str, str]


class Fetcher:
    def __init__(self, connection: Connection, config: ArtifactsConfig) -> None:
        self.bucket, self.files = Bucket(connection, config.bucket), ArtifactFiles(config.directory)
        self._downloads = asyncio.Semaphore(_DOWNLOADS)
        self._missing = MISSING, f"the object store {config.bucket} does not have the object that the manifest names"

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
            return "artifact_mismatch", "the object's size is not the manifest's"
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
                return "artifact_mismatch", "the object's SHA-256 is not the manifest's"
        return None


def _weight(delivery: Delivery) -> int:
    return len(delivery.headers) + len(delivery.body) + _OVERHEAD_BYTES


class Manifests:
    """Holds each manifest until its object is settled, then passes it on to the intake."""

    def __init__(
        self,
        fetcher: Fetcher,
        wait_seconds: float,
        dead_letter_subject: str | None,
        intake: Intake,
        tasks: Tasks,
        retrier: Retrier,
        is_recorded: Callable[[Delivery], Awaitable[bool]],
    ) -> None:
        self._fetcher, self._wait_seconds, self._intake, self._tasks = fetcher, wait_seconds, intake, tasks
        self._retrier, self._is_recorded = retrier, is_recorded
        self._dead_letter_subject = dead_letter_subject
        self._held: dict[DeliveryId, Delivery] = {}
        self._bytes = 0

    def take_out(self, deliveries: list[Delivery], records: list[Record]) -> tuple[list[Delivery], list[Record]]:
        """Keep the manifests, and return the other messages."""
        others: tuple[list[Delivery], list[Record]] = [], []
        for delivery, record in zip(deliveries, records, strict=True):
            if record.artifact:
                self._hold(delivery, record, record.artifact)
            else:
                others[0].append(delivery)
                others[1].append(record)
        return others

    def _hold(self, delivery: Delivery, record: Record, artifact: Artifact) -> None:
        """Those that do not fit are let go without an ACK, and so come again: no other message waits for them."""
        if delivery_id(delivery) not in self._held and self._bytes < _MAX_HELD_BYTES:
            self._held[delivery_id(delivery)] = delivery
            self._bytes += _weight(delivery)
            self._tasks.start(self._settle(delivery, record, artifact))

    def held(self) -> list[Delivery]:
        return list(self._held.values())

    async def _settle(self, delivery: Delivery, record: Record, artifact: Artifact) -> None:
        async def fetch() -> Fault | None:
            return await self._fetcher.fetch(artifact)

        # A redelivery's verdict stands, and must not bring back an object that was erased.
        if not await self._is_recorded(delivery):
            deadline, pause = time.monotonic() + self._wait_seconds, 0.1
            while (fault := await self._retrier(fetch)) and fault[0] == MISSING and time.monotonic() < deadline:
                await asyncio.sleep(min(pause := min(2 * pause, 2), deadline - time.monotonic()))
            if fault:
                record.quarantine(*fault, self._dead_letter_subject)
                record.artifact = record.series = None
        self._intake.add(pack([delivery], [record]))
        del self._held[delivery_id(delivery)]
        self._bytes -= _weight(delivery)
