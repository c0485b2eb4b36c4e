"""Targets for what the product keeps or hands over: compressed and cold segments, erasures, state files, packages."""

import io
import shutil
import struct
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch
from zipfile import ZipFile
from zlib import crc32

import zstandard

from nats_sinks.audit.package import layout
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import CustodyError
from nats_sinks.ledger.note import Verifier
from nats_sinks.ledger.receipt import open_receipt
from nats_sinks.records.record import Ref, Tombstone, decode_entry
from nats_sinks.store import receipts, runs
from nats_sinks.store.cursors import Refusal, cursors_of
from nats_sinks_file import frames
from nats_sinks_file.folder import Folder
from nats_sinks_file.segments import LogFiles, first_entry_index
from tests.audit.offline import OfflineSite, snapshot, tracked
from tests.evidence.helpers import invoke, run
from tests.released.make import SIGNER, use_sample_key
from tests.support.site import message

RELEASED = Path(__file__).parents[1] / "released"
_PACKAGE = (RELEASED / "package-v1/case.zip").read_bytes()
_RECEIPT = (RELEASED / "followers-v1/receipt.json").read_bytes().strip()
_OBJECT, _STUB = (next(RELEASED.glob(f"cold-v1/*/*{suffix}")) for suffix in (".zst", ".cold"))
_PIN, _, _OUTLINE = _STUB.read_bytes().partition(b"\n")
_WITH_RUNS = next(RELEASED.glob("runs-v1/store/*.jsonl")).read_bytes().splitlines()
_LOG_WITH_RUNS = next(RELEASED.glob("runs-v1/store/*.jsonl")).name.partition(".")[0]


@cache
def _scratch():
    return tempfile.TemporaryDirectory()


def scratch(name):
    (path := Path(_scratch().name, name)).parent.mkdir(parents=True, exist_ok=True)
    return path


def _compressed(content):
    return b"".join(frames.compress([content], first_entry_index))


def _with_its_checksum(data):
    """Or nearly every edit of the table would be caught by that alone."""
    count = int.from_bytes(data[-12:-8], "little")
    return data[:-8] + struct.pack("<I", crc32(data[-12 - 16 * count : -12])) + data[-4:]


def compressed_segments(data):
    """Any bytes read as some content, by any way in. What is not blanked as damage is what zstd itself gives."""
    for content in data, _with_its_checksum(data):
        source = SimpleNamespace(size=len(content), close=lambda: None)
        source.read_at = lambda size, offset, content=content: content[offset : offset + size]
        file = frames.Frames(source)
        whole = file.read_at(min(file.size, 2**22), 0)
        assert file.read_at(100, len(whole) // 2) == whole[len(whole) // 2 :][:100] or file.size > len(whole)
        for index in 0, 3, 2**63:
            assert all(0 <= offset <= file.size for offset in file.bounds(index))
            assert 0 <= file.offset_of(index) <= len(content)
        if 0 not in whole:
            reader = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(content), read_across_frames=True)
            assert reader.read(len(whole)) == whole


def erasures(data):
    """A line is a run that has each of its entries once, or stays as it is. A receipt allows a bounded number."""
    if (lines := runs.unpack(data)) != [data]:
        tombstones = list(map(decode_entry, lines))
        assert all(isinstance(each, Tombstone) for each in tombstones)
        first = tombstones[0].log_index
        assert [each.log_index for each in tombstones] == list(range(first, first + len(lines)))
        assert runs.unpack(data, first + 1, first + 2) == lines[1:2]
    entry = decode_entry(data)
    assert len(receipts.items_of(entry, _LOG_WITH_RUNS)) <= max(receipts.MAX_RANGE_RECORDS, len(data))
    if isinstance(entry, Tombstone):
        check = receipts.TombstoneCheck(lambda ref: None)
        check.add(_LOG_WITH_RUNS, [(entry, data)])
        assert check.uncovered() == [Ref(_LOG_WITH_RUNS, entry.log_index)]


def cold_stubs(data):
    """Whatever a stub says, a reader gets an answer or our own error, and no line that the object lacks."""
    pin, _, outline = data.partition(b"\n")
    stub = scratch(f"cold/{_STUB.name}")
    stub.write_bytes(pin + b"\n" + zstandard.compress(outline))
    content = _OBJECT.read_bytes()
    bucket = SimpleNamespace(url="s3://sample/years/of", chunks=lambda version, start, end: [content[start:end]])
    files = LogFiles(Folder(stub.parent, bucket), stub.name.partition(".")[0])
    with suppress(CustodyError):
        list(files.deliveries(0, 5))
        list(files.narrowed_to_notices(0, 5, ["store", "hold"]))
        list(files.holes({}))
        files.stop_of(files.segment_of(0))
        for index in range(6):
            files.commit_before(index)
            list(files.batches(index, index + 1))
        assert all(0 in line or line in zstandard.decompress(content) for line in files.lines(0, 5))


def signed_receipts(data):
    """Only ValueError, and only what was signed opens."""
    with suppress(ValueError):
        open_receipt(data, [Verifier.parse((RELEASED / "followers-v1/signing.pub").read_text())])
        assert data == _RECEIPT


def _files_of(package):
    with ZipFile(io.BytesIO(package)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}


def _passes(package):
    (path := scratch("case.zip")).write_bytes(package)
    result = invoke("verify-proof", path, "--key", SIGNER.verifier, code=None)
    assert ("OK: " in result.output) == (result.exit_code == 0)
    assert result.exit_code == 0 or result.output.startswith("FAILED: ")
    return result.exit_code == 0


def zips(data):
    """A zip file fails, or has just the files that were signed."""
    if _passes(data):
        assert _files_of(data) == _files_of(_PACKAGE)


def packages(data):
    """The first line names a file, and the rest replaces it. The packager signs that, and cannot prove more by it."""
    name, _, content = data.partition(b"\n")
    files, name = _files_of(_PACKAGE), name.decode(errors="replace")
    if name not in files or name == layout.SIGNATURE:
        return
    listed = {each: files[each] for each in files if each not in (layout.SIGNATURE, layout.DIGESTS)} | {name: content}
    digests = "".join(f"{sha256(each).hexdigest()}  {key}\n" for key, each in listed.items()).encode()
    listed.setdefault(layout.DIGESTS, digests)
    listed[layout.SIGNATURE] = SIGNER.sign(layout.statement(sha256(listed[layout.DIGESTS]).hexdigest()))
    with ZipFile(package := io.BytesIO(), "w") as archive:
        for key, each in listed.items():
            archive.writestr(key, each)
    passes = _passes(package.getvalue())
    if content == files[name] or name.startswith(layout.ARTIFACTS):
        assert passes == (content == files[name])


@cache
def _site():
    """A compressed segment with a run, a hold, a follower, and what incremental commands remember."""
    site = OfflineSite(scratch("site/any").parent)
    use_sample_key(site)
    site.configure(sink={"compression": "zstd"}, retention={"rules": [{"subject": "events.old", "keep": "0s"}]})
    site.write([message(b"old")._replace(subject=b"events.old")] * 33, tracked(3))
    run(site, "hold add", "--where", "track_id=T-1", "--until", "2030-01-01", "--authority", "A", "--reason", "R")
    with patch("nats_sinks.audit.retention.eraser._MANY_RECORDS", 1), _as_if_large():
        run(site, "retention apply", "--yes")
    run(site, "archive")
    site.write(tracked(2, 4))
    site.configure(followers={"web": {"type": "http", "url": "http://127.0.0.1:1/"}})
    with site.open() as store:
        [(log, head)], cursors = store.reader().heads.items(), cursors_of(site.config, "default")["web"]
    cursors.move(log, head.size, head.checkpoint)
    cursors.add_refusals(log, [Refusal(f"{log}:36", "EVENTS", 35, "it is too large", 1)])
    return site, snapshot(site.directory)


def _as_if_large():
    return patch("nats_sinks.audit.memory.ZONE", 1)


_PLACES = [
    "store/*.jsonl.zst",
    "state/logs/*.json",
    "state/holds/*/*.json",
    "state/followers/web/*.json",
    "state/followers/web/*.refused.jsonl",
    "state/verified/*.json",
    "state/retention/*.json",
]
_COMMANDS = [
    ["verify", "--incremental"],
    ["export"],
    ["query-lineage", "--where", "track_id=T-1"],
    ["coverage", "--offline"],
    ["followers"],
    ["hold list"],
    ["retention apply", "--yes"],
]


def _place(pattern):
    return min(_site()[0].directory.glob(pattern))


def site_files(data):
    """The first line names a file of a store or its state, and the rest replaces it. No command has a traceback."""
    pattern, _, content = data.partition(b"\n")
    if (pattern := pattern.decode(errors="replace")) not in _PLACES:
        return
    site, sound = _site()
    for folder in site.store, site.state:
        shutil.rmtree(folder)
    for name, each in sound.items():
        (site.directory / name).parent.mkdir(0o700, parents=True, exist_ok=True)
        (site.directory / name).touch(0o600)
        (site.directory / name).write_bytes(each)
    _place(pattern).write_bytes(_compressed(content) if pattern.endswith(".zst") else content)
    with _as_if_large():
        for command in _COMMANDS:
            run(site, *command, code=None)


def _site_seeds():
    for pattern in _PLACES:
        content = _site()[1][_place(pattern).relative_to(_site()[0].directory)]
        yield b"%b\n%b" % (pattern.encode(), zstandard.decompress(content) if pattern.endswith(".zst") else content)


def _erasure_seeds():
    lines = [line for line in _WITH_RUNS if line.startswith(runs.PREFIX) or b'"kind":"erasure"' in line]
    tombstone = decode_entry(runs.unpack(next(line for line in lines if line.startswith(runs.PREFIX)))[0])
    return [*lines, encode(tombstone)]


def seeds():
    with patch.object(frames, "FRAME_BYTES", 200):
        in_several_frames = _compressed(b"\n".join(_WITH_RUNS[:4]) + b"\n")
    return {
        compressed_segments: [_OBJECT.read_bytes(), in_several_frames, _compressed(b"a\n")],
        erasures: _erasure_seeds(),
        cold_stubs: [_PIN + b"\n" + zstandard.decompress(_OUTLINE)],
        signed_receipts: [_RECEIPT],
        zips: [_PACKAGE],
        packages: [
            b"%b\n%b" % (name.encode(), content)
            for name, content in _files_of(_PACKAGE).items()
            if not name.endswith((".html", ".txt", ".csv", layout.SIGNATURE))
        ],
        site_files: _site_seeds,
    }
