"""Takes erased records out of every file of the store."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from msgspec.structs import astuple

from nats_sinks.common.durable import replace_file, sync_directory
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.commit import COMMIT_PREFIX
from nats_sinks.ledger.tree import leaf_hashes
from nats_sinks.records.record import TOMBSTONE_PREFIX, Record, Tombstone, decode_entry, delivery_id
from nats_sinks.store import runs
from nats_sinks.store.log import Erasure
from nats_sinks_file import compression, recovery
from nats_sinks_file.cold.local import LocalFiles
from nats_sinks_file.folder import Folder
from nats_sinks_file.indexer import Indexer, remove_index
from nats_sinks_file.segment_file import Segment, SegmentFile
from nats_sinks_file.segments import LogFiles, entry_index, read_lines
from nats_sinks_file.shrinker import shrunk

_MARKER = "erasing"
_CHUNK_BYTES = 2**20
_DELIVERY = re.compile(rb',"stream":("(?:[^"\\]|\\.)*"),"stream_sequence":([0-9]+),')


def erase(folder: Folder, log: str, erasures: Sequence[Erasure], index: Indexer) -> None:
    """Each segment is replaced whole, so a crash leaves every record either as it was or erased."""
    directory = folder.path
    compression.finish_after_crash(folder)
    for twin in compression.differing_twins(folder):
        raise IntegrityError(
            f"{twin} differs from its plain twin, and could keep what is erased. Move one of them out."
        )
    # The tails first: while the record is there, the next run will come back for them.
    for name in recovery.tails_set_aside(directory):
        _scrub_tail(directory / name, [each.record for each in erasures])
    if (directory / recovery.SET_ASIDE).exists():
        sync_directory(directory / recovery.SET_ASIDE)  # An earlier run may have scrubbed one, and died before this.
    index.save(now=True)  # It must not end at a commit that a run takes in.
    # The bucket is read before the marker is set: after a fault there, the next writer must not need it for a rebuild.
    with LocalFiles(folder).erasing(log, (each.tombstone.log_index for each in erasures)) as supersede:
        replace_file(marker := directory / f"{log}.{_MARKER}", [])
        files = LogFiles(folder, log)
        replaced: set[int] = set()
        for segment, some in groupby(erasures, lambda each: files.segment_of(each.tombstone.log_index)):
            tombstones = {each.tombstone.log_index: each.tombstone for each in some}
            supersede(segment, max((each.receipt for each in tombstones.values()), key=astuple))
            content = _chunks(shrunk(_with_tombstones(segment, tombstones, replaced)))
            replace_file(segment.path, compression.compressed(content) if segment.is_compressed else content)
        recovery.remove_partial_files(folder)  # A compressed copy that is being made has the records still.
        index.forget([each.record for each in erasures if each.record.log_index in replaced], files)
    sync_directory(directory)  # Else the index's journal, which has the erased hashes, could outlast the marker.
    marker.unlink()


def finish_after_crash(folder: Folder) -> None:
    """The index may still know what was erased, so it is rebuilt."""
    for marker in folder.ending_in(f".{_MARKER}"):
        remove_index(folder.path, marker.stem)
        sync_directory(folder.path)
        marker.unlink()


def _with_tombstones(segment: Segment, tombstones: dict[int, Tombstone], replaced: set[int]) -> Iterator[bytes]:
    with segment.open(_CHUNK_BYTES) as file:
        while lines := file.readlines(_CHUNK_BYTES):
            for position, index in enumerate(map(entry_index, lines)):
                if index is not None and (tombstone := tombstones.get(index)):
                    if leaf_hashes([lines[position][:-1]]) == [tombstone.leaf_hash]:
                        lines[position] = encode(tombstone) + b"\n"
                        replaced.add(index)
                    elif not lines[position].startswith((TOMBSTONE_PREFIX, runs.PREFIX)):  # Else it was done first.
                        raise IntegrityError(f"Entry {index} of {file.path} changed while it was being erased.")
            if segment.is_compressed and any(0 in line for line in lines):  # Or zeros would replace the damaged frame.
                raise IntegrityError(f"{file.path} is damaged. `nats-sink verify CONFIG` says where.")
            yield from lines


def _chunks(lines: Iterator[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for line in lines:
        chunk += line
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _messages_in(line: bytes) -> set[object]:
    """A whole line is read exactly: a recreated stream repeats sequences, and a body can quote one."""
    return {delivery_id(entry)} if isinstance(entry := decode_entry(line), Record) else set(_DELIVERY.findall(line))


def _scrub_tail(path: Path, records: Sequence[Record]) -> None:
    """A tail has earlier copies of records. A fragment that names no message goes if any of its neighbours does."""
    erased: set[object] = {(encode(record.stream), b"%d" % record.stream_sequence) for record in records}
    erased.update(map(delivery_id, records))
    with SegmentFile(path) as file:
        if any(_messages_in(line) & erased for line in read_lines(file)):
            file.seek(0)
            kept = (line.removesuffix(b"\n") + b"\n" for line in read_lines(file) if _may_stay(line, erased))
            replace_file(path, kept)


def _may_stay(line: bytes, erased: set[object]) -> bool:
    names = _messages_in(line)
    return not names & erased and 0 not in line and (bool(names) or line.startswith(COMMIT_PREFIX))
