"""For `verify`: finds an object that is not as it was uploaded, and an outline that is not its segment's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from nats_sinks.records.record import Entry, Notice
from nats_sinks.store.storage import Span
from nats_sinks_file.cold.bucket import Gone
from nats_sinks_file.cold.outline import deliveries_of
from nats_sinks_file.cold.stub import STUB, ColdSegment, beside, require_bucket_of
from nats_sinks_file.folder import Folder
from nats_sinks_file.segment_file import Segment
from nats_sinks_file.segments import LogFiles


class BucketCheck:
    """Checks the segments of a span. It finds nothing in a store that has no cold tier."""

    def __init__(self, folder: Folder, span: Span) -> None:
        self._folder, self._span, self._files = folder, span, LogFiles(folder, span.log)
        self._segment: Segment | None = None
        self._cold: ColdSegment | None = None
        self._misleading: list[ColdSegment] = []

    def take(self, entries: Sequence[Entry]) -> None:
        """Give it entries of one batch."""
        if not (entries and self._folder.bucket):
            return
        start, stop = entries[0].log_index, entries[-1].log_index + 1
        if (segment := self._files.segment_of(start)) != self._segment:
            self._segment, self._cold = segment, self._folder.cold_segment(segment)
        if (cold := self._cold) and (outline := cold.outline) and cold not in self._misleading:
            notices = {entry.log_index: entry.kind for entry in entries if isinstance(entry, Notice)}
            is_right = outline.deliveries(start, stop) in (None, list(deliveries_of(entries)))
            if not (is_right and notices.items() <= outline.kinds.items()):
                self._misleading.append(cold)

    def finish(self) -> Iterator[str]:
        for cold in filter(self._is_current, self._misleading):
            stub = beside(cold.path, STUB)
            yield f"{stub.name} is not the outline of its segment. Delete it, and run `nats-sink recover CONFIG`"
        for segment in self._files.within(self._span.start, self._span.stop) if self._folder.bucket else ():
            found = self._folder.cold_segment(segment)
            if found and (fault := self._fault(segment, found)) and self._is_current(found):
                advice = "`nats-sink recover CONFIG` mends that if a sound copy is left"
                yield f"{found.pin.url}/{found.pin.name} {fault}. {advice}"

    def _fault(self, segment: Segment, cold: ColdSegment) -> str | None:
        bucket, pin = require_bucket_of(cold.pin, self._folder.bucket), cold.pin
        if not pin.sha256:
            return "was not uploaded by nats-sink"
        # What is only in the bucket was read from there just now.
        if fault := bucket.fault(pin.object, pin.sha256, read=not segment.is_cold or bool(cold.end)):
            return fault
        with suppress(Gone):
            if cold.end and cold.end != b"".join(bucket.chunks(pin.object, max(0, pin.size - len(cold.end)), pin.size)):
                return "does not end as its `.end` file here does. Delete that"
        return None

    def _is_current(self, cold: ColdSegment) -> bool:
        """Say whether no erasure has come since the stub was read."""
        now = self._folder.cold_segment(Segment(0, cold.path))
        return now is not None and now.pin == cold.pin
